"""A deterministic simulation of a full cluster that tenants share, on the server's commit path.

Callers submit workloads and gangs, and a runtime confirms and stops them, late or never. While a
preemption is under way, a fault follows many of its steps.
"""

import random
from collections import Counter
from pathlib import Path

from moorage import Gang, Node, Placement, Workload
from tests.fleet.exhaustive import Host, Member, Tenants
from tests.simulation import checks, sharing_checks
from tests.simulation.server import Server
from tests.simulation.sharing_checks import Request, View, job_name

CROWDED = 10  # jobs in the queue
FAULTS = ("restart", "lost commit", "node down", "node held", "preemptor released")
STAGES = ("chosen", "stopping", "partly gone", "booked")
ROUNDS = 40  # that a fleet may need to come to rest


class SharingSimulation:
    def __init__(self, seed, folder, reload_every, **classes):
        rng = self.rng = random.Random(seed)
        self.now, self.steps, self.reload_every = 1_000.0, 0, reload_every
        self.history, self.causes, self.requests = checks.History(), Counter(), {}
        self.gpu_seconds = Counter()  # by a placement's tenant and id
        self.order = ("arrival", "fair")[seed % 2]
        self.hosts = [
            Host(f"n{i}", rng.choice((4, 4, 8)), 16, {"rack": f"r{i % 2}"})
            for i in range(rng.choice((4, 5)))
        ]
        self.limits = rng.choice(((None, None, 40, 150), (None, 20, 40, 90, 150), (20, 40, 150)))
        options = {
            "clock": lambda: self.now,
            "strategy": rng.choice(("binpack", "spread", "tight")),
            "queue_order": self.order,
            "victim_order": rng.choice(("newest", "longest", "fewest")),
            "queue_aging": 300,
            "usage_half_life": 200,
        }
        self.server = Server(Path(folder, "fleet.db"), options, self.stored, **classes)
        for host in self.hosts:
            node = Node(host.name, gpu=host.gpu, cpu=host.cpu, labels=host.labels)
            self.server.call("put_node", node)
        self.tenants = self.declare_tenants()
        self.server.commit()
        self.view = View(self)

    def declare_tenants(self):
        """One seed in four has no guarantees. The tenant d, and work with no tenant, never have one."""
        rng, capacity = self.rng, sum(host.gpu for host in self.hosts)
        tenants = Tenants({}, {}, {"c": capacity // 2} if rng.random() < 0.3 else {})
        if rng.random() < 0.75:
            tenants.guarantees.update({name: capacity // rng.choice((3, 4, 6)) for name in "abc"})
        if tenants.guarantees and rng.random() < 0.5:
            tenants.parents.update(a="lab", b="lab")
            tenants.guarantees["lab"] = tenants.guarantees["a"] + tenants.guarantees["b"]
            if rng.random() < 0.3:
                tenants.quotas["lab"] = tenants.guarantees["lab"] + 4
        self.capped = rng.choice((None, "a", "d"))
        for name in ("lab", *"abcd"):
            self.server.call(
                "put_tenant",
                name,
                guarantee={"gpu": tenants.guarantees[name]} if name in tenants.guarantees else None,
                quota={"gpu": tenants.quotas[name]} if name in tenants.quotas else None,
                parent=tenants.parents.get(name),
                weight=rng.choice((1, 2)),
                max_priority=5 if name == self.capped else None,
            )
        return tenants

    def run(self, steps):
        weights = {
            self.submit: 10, self.confirm: 10, self.stop_one: 8, self.finish: 2.5,
            self.time_passes: 5, self.reprioritize: 0.5, self.maintain: 0.5, self.mend: 1.5,
        }  # fmt: skip
        leaning = [weight * self.rng.choice((0.5, 1, 2)) for weight in weights.values()]
        for action in self.rng.choices(list(weights), leaning, k=steps):
            self.steps += 1
            before = self.view
            action()
            stage = self.stage(before)
            if self.rng.random() < (0.01 if stage is None else 0.25):
                self.fault(stage)
            self.commit()
            if not self.steps % self.reload_every:
                self.call("tick")
                self.check_the_store()
        self.settle()

    def call(self, verb, *arguments, **options):
        """Every command is checked by itself, before it is committed."""
        before, last = self.view, self.server.fleet.last_change()
        if before.now != self.now and verb != "tick":
            raise AssertionError("time passes only with a tick")
        self.server.call(verb, *arguments, **options)
        self.view = View(self)
        sharing_checks.command(before, self.server.fleet.changes(last), self.view)

    def commit(self):
        if self.server.leader.is_dirty:
            self.server.commit()
            self.history.check_equals(self.server.state)

    def check_the_store(self):
        self.commit()
        checks.reloaded(self.server.fleet, self.server.loaded().fleet)
        sharing_checks.hours_add_up(self.server.store, self.gpu_seconds, self.history.placements)

    def stored(self, batch, changes):
        for change, event in zip(changes, batch.events, strict=True):
            self.history.take(change, event)
            self.causes[change.cause] += 1
            if isinstance(change.value, Placement) and change.cause == "placed":
                self.causes["gang placed"] += change.value.gang is not None
                self.causes["backfilled"] += change.value.deadline is not None

    # Callers

    def submit(self):
        rng = self.rng
        if len(self.view.queued) < CROWDED:
            shapes = [Member(rng.choice((1, 2, 2, 4)), rng.choice((1, 1, 6))) for _ in range(2)]
            count = rng.choice((1, 1, 1, 1, 2, 3))
            members = rng.choices(shapes, k=count) if rng.random() < 0.2 else shapes[:1] * count
            self.place(
                Request(
                    tenant=rng.choice(("a", "a", "b", "b", "c", "c", "d", "d", None)),
                    members=members,
                    within=rng.choice((None, "rack")) if count > 1 else None,
                    preemptible=rng.random() < 0.75,
                    priority=rng.choice((0, 0, 0, 1, 2)),
                    time_limit=rng.choice(self.limits),
                    grace=rng.choice((None, 5)),
                    wait=rng.random() < 0.85,
                )
            )

    def place(self, request):
        name = f"j{len(self.requests)}"
        self.requests[name], life = request, request._asdict()
        members, within = life.pop("members"), life.pop("within")
        if len(members) == 1:
            return self.call(
                "place", Workload(name, gpu=members[0].gpu, cpu=members[0].cpu, **life)
            )
        workloads = [
            Workload(f"{name}.{index}", gpu=member.gpu, cpu=member.cpu, **life)
            for index, member in enumerate(members)
        ]
        return self.call("place_gang", Gang(name, workloads, within=within))

    def on(self, verb, placement, *arguments, **options):
        self.call(verb, placement.workload, *arguments, tenant=placement.tenant, **options)

    def those(self, *states):
        """On nodes that the runtime can reach, or queued."""
        placements = self.view.placements
        return [p for p in placements if p.state in states and p.node not in self.view.down]

    def some(self, *states, count=1):
        found = self.those(*states)
        return self.rng.sample(found, min(count, len(found)))

    def confirm(self):
        for placement in self.some("reserved", count=2):
            self.on("confirm", placement)

    def stop_one(self):
        for placement in self.some("stopping"):
            self.gone(placement, ends_for_good=self.rng.random() < 0.1)

    def gone(self, placement, *, ends_for_good=False):
        now = next((p for p in self.view.placements if p.id == placement.id), None)
        if now is not None:
            is_victim = now.cause == "preempted" and not ends_for_good
            self.on("release", now, cause="preempted" if is_victim else "released")

    def finish(self):
        for placement in self.some("running", "queued"):
            has_failed = placement.node and self.rng.random() < 0.2
            self.on("release", placement, cause="failed" if has_failed else "released")

    def reprioritize(self):
        for placement in self.some("queued"):
            self.on("set_priority", placement, self.rng.randrange(3))

    def advance(self, seconds):
        self.commit()
        for p in self.history.placements.values():
            if p.node:
                self.gpu_seconds[p.tenant, p.id] += seconds * p.request.resources["gpu"] // 1_000
        self.now += seconds
        self.call("tick")

    def time_passes(self):
        self.advance(self.rng.choice((1, 1, 2, 5, 15)))
        if self.rng.random() < 0.5:
            self.call("tick")
            sharing_checks.guarantees_are_won_back(self.view)

    def maintain(self):
        at, deadline = self.now + self.rng.choice((10, 60, 200)), self.rng.choice((None, "10s"))
        self.call("drain", self.rng.choice(self.hosts).name, at=at, deadline=deadline)

    def mend(self, name=None):
        name = name or self.rng.choice(self.hosts).name
        if name in self.view.down:
            self.call("report", name, status="ready")
        if name not in self.view.closes_at or self.view.closes_at[name] <= self.now:
            self.call("undrain", name, force=True)

    # Faults

    def stage(self, before):
        """How far the last command has taken a preemption, if one was under way."""
        now = self.view
        if now.victims.keys() - before.victims.keys():
            return "chosen"
        if (before.promised - now.promised) & now.units.keys():
            return "booked"
        if not now.promised:
            return None
        return "partly gone" if before.victims.keys() - now.victims.keys() else "stopping"

    def fault(self, stage):
        fault, view = self.rng.choice(FAULTS), self.view
        self.causes[f"{fault} when {stage}"] += 1
        preemptors = [p for p in view.placements if job_name(p) in view.promised]
        if stage == "booked":
            preemptors = [p for p in view.placements if p.booked_at == self.now and p.queued_at]
        nodes = [p.node for p in (*view.victims.values(), *preemptors) if p.node]
        node = self.rng.choice(nodes or [host.name for host in self.hosts])
        if fault in ("restart", "lost commit"):
            self.server.commit(lands=fault == "restart", is_heard=False)
            self.history.check_equals(self.server.state)
            self.view = View(self)
            if self.rng.random() < 0.5:  # or else a caller comes before the first tick
                self.call("tick")
                if fault == "restart":
                    sharing_checks.promises_survive(view, self.view)
        elif fault == "node down":
            self.call("report", node, status="down")
            if self.rng.random() < 0.3:
                self.call("fence", node)
        elif fault == "node held":
            self.call("drain", node, deadline=self.rng.choice((None, "20s")))
        elif preemptors:
            self.on("release", self.rng.choice(preemptors))

    # With no more faults

    def settle(self):
        for host in self.hosts:
            self.call("report", host.name, status="ready")
            self.call("undrain", host.name, force=True)
        self.come_to_rest()
        self.serve_the_queue_under_load()
        self.check_the_store()

    def come_to_rest(self):
        """With no new work and no time passing, preemption ends."""
        for _ in range(ROUNDS):
            self.call("tick")
            if not self.those("stopping", "reserved"):
                return sharing_checks.guarantees_are_won_back(self.view)
            for placement in self.those("stopping"):
                self.gone(placement)
            for placement in self.those("reserved"):
                self.on("confirm", placement)
        raise AssertionError("preemption goes round in a loop")

    def serve_the_queue_under_load(self):
        """Each job that could run on the empty fleet starts, though small borrowers keep coming."""
        awaited = {name for name in self.view.queued if sharing_checks.could_run(self.view, name)}
        for _ in range(5 * ROUNDS):
            awaited &= self.view.queued.keys()
            if not awaited:
                return
            while len(self.view.queued.keys() - awaited) < 2:
                limit = self.rng.choice(self.limits)
                self.place(Request("d", [Member(1, 1)], time_limit=limit))
            for placement in self.those("reserved"):
                self.on("confirm", placement)
            for placement in sorted(self.those("running"), key=lambda p: p.booked_at)[:2]:
                self.on("release", placement)
            self.advance(10)
            for placement in self.those("stopping"):
                self.gone(placement)
            awaited &= self.view.queued.keys()
        raise AssertionError(f"{sorted(awaited)} starve")
