"""A simulation of machines and gateways around a server, under faults.

Each step is one action of a caller, a machine, a gateway, the network, the clock or the store.
"""

import random
from collections import Counter
from itertools import accumulate
from pathlib import Path

from moorage import Placement, Workload
from tests.simulation import checks
from tests.simulation.server import Server
from tests.simulation.world import SERVICE, Gateway, Machine

TENANTS = (None, None, "acme", "bolt")
OWNERS_OF_NODES = (None, None, None, None, "acme", "bolt")
OWNERS = ("admin", "ops", "roll")
CROWDED = 24
RULES = (
    *[{}] * 4,
    {"selector": "zone=0"},
    {"labels": {"app": "a"}, "anti_affinity": {}},
    {"labels": {"app": "b"}, "spread": {"topology": "zone"}},
    {"labels": {"app": "c"}, "soft_anti_affinity": {}, "soft_spread": {"topology": "zone"}},
    {"soft_affinity": {"selector": "app", "topology": "zone", "weight": 2}},
)


class MachineSimulation:
    def __init__(self, seed, folder, reload_every, **classes):
        rng = self.rng = random.Random(seed)
        self.now, self.steps, self.reload_every = 1_000.0, 0, reload_every
        self.history, self.causes, self.messages, self.told_to_go = (
            checks.History(),
            Counter(),
            [],
            set(),
        )
        self.confirmed = set()
        self.machines = {
            f"n{i}": Machine(f"n{i}", rng, tenant, rng.choice(("runs", "runs", "lists", "none")))
            for i, tenant in enumerate(OWNERS_OF_NODES)
        }
        self.gateways = [Gateway("g0"), Gateway("g1")]
        self.speakers = [*self.machines.values(), *self.gateways]
        options = {"clock": lambda: self.now, **self.settings()}
        self.server = Server(Path(folder, "fleet.db"), options, self.stored, **classes)
        self.call = self.server.call
        for machine in self.machines.values():
            self.call("put_node", machine.node)
        self.call("put_tenant", "acme", tenancy="either", quota={"cpu": 16})
        self.call("put_tenant", "bolt", tenancy="dedicated", locked=True)
        self.server.commit()
        self.checked, self.drained, self.asleep = None, (None, []), set()

    def settings(self):
        return {
            "strategy": self.rng.choice(("binpack", "spread", "least-loaded", "score", "tight"))
        }

    def actions(self):
        return {
            self.submit: 10, self.gang: 1, self.verb: 9, self.runtime: 10, self.send: 16,
            self.deliver: 16, self.progress: 8, self.request: 5, self.commit: 16, self.time_passes: 4,
            self.hold: 1.2, self.move: 0.5, self.mishap: 0.3, self.mend: 1.2, self.store_fails: 0.2,
        }  # fmt: skip

    def run(self, steps):
        """Each seed leans on some actions and nearly leaves out others, which finds more than a mean."""
        weights = self.actions()
        totals = list(
            accumulate(each * self.rng.choice((0.3, 1, 1, 2)) for each in weights.values())
        )
        for action in self.rng.choices(list(weights), cum_weights=totals, k=steps):
            self.steps += 1
            action()
            self.check()
            if not self.steps % self.reload_every:
                self.check_the_store()
        self.settle()
        self.check_the_store()

    def check(self):
        server = self.server
        if (version := (server.leader, server.state.journal.last)) != self.checked:
            self.checked = version
            checks.accounts(server.state, self.machines, self.asleep)
        checks.world(self.history, self.machines)
        if not server.leader.is_dirty:  # until then, no caller is told anything
            if self.drained[0] != (version := (server.leader, server.calls)):
                self.drained = version, checks.said_to_be_drained(server.fleet, server.state)
            checks.drained(self.drained[1], server.state, self.machines, self.gateways)

    def check_the_store(self):
        server = self.server
        self.time_passes(0)
        self.commit()
        server.store.prune(float("inf"), self.history.last)
        checks.reloaded(server.fleet, server.loaded().fleet)

    def stored(self, batch, changes):
        for change, event in zip(changes, batch.events, strict=True):
            self.history.take(change, event)
            self.causes[change.cause] += 1
            value = change.value
            if isinstance(value, Placement) and value.state == "ended":
                is_explained = value.node or value.id in self.told_to_go
                assert is_explained, "lost from the queue"
                machine, is_unconfirmed = (
                    self.machines.get(value.node),
                    value.id not in self.confirmed,
                )
                # A runtime keeps to a lease, and stops what it could not confirm.
                if (
                    machine
                    and not machine.has_agent
                    and (change.cause == "expired" or is_unconfirmed)
                ):
                    machine.processes.pop(value.id, None)
            elif change.cause == "confirmed":
                self.confirmed.add(value.id)

    # Callers

    def workload(self):
        rng = self.rng
        tenant = rng.choice(TENANTS)
        life = {
            "wait": rng.random() < 0.5,
            "priority": rng.choice((0, 0, 5)),
            "movable": rng.random() < 0.4,
        }
        life |= {
            "ttl": rng.choice((None, None, 30, 200)),
            "time_limit": rng.choice((None, None, 60)),
        }
        if tenant is None and rng.random() < 0.3:
            life |= {"service": SERVICE, "port": 80}
        size = {"cpu": rng.choice((1, 2, 7)), "memory": rng.choice(("2Gi", "12Gi"))}
        size["gpu"] = rng.choice((0, 0, 0.3, 0.5, 1, 2))
        rule = rng.choice(RULES) if tenant is None else {}
        return Workload(f"w{rng.randrange(40)}", tenant=tenant, **size, **life, **rule)

    def submit(self):
        if len(self.server.state.placements) < CROWDED:
            self.call("place", self.workload())

    def gang(self):
        before, one = set(self.server.state.placements), self.workload()
        members = [one.named(f"g{self.steps}-{i}") for i in range(3)]
        self.call("place_all", members if len(before) < CROWDED else [])
        placed = [(each.tenant, each.name) in self.server.state.placements for each in members]
        assert len(set(placed)) == 1, "half a gang"

    def known(self):
        return self.rng.choice([*self.history.placements.values(), None])

    def on(self, verb, placement, *arguments, **options):
        def is_its_own(answer):
            assert answer is None or answer.tenant == placement.tenant, (
                "an answer about another tenant"
            )

        self.call(
            verb, placement.workload, *arguments, tenant=placement.tenant, id=placement.id,
            then=is_its_own, **options,
        )  # fmt: skip

    def verb(self):
        if placement := self.known():
            verb = self.rng.choice(
                ("renew", "renew", "pause", "resume", "resume", "stop", "finish", "finish")
            )
            if verb == "finish":
                self.finish(placement)
            else:
                self.told_to_go.update([placement.id] * (verb == "stop"))
                self.on(verb, placement)

    def finish(self, placement):
        """A runtime says that a process is gone only once it has reached the machine and stopped it."""
        machine = self.machines.get(placement.node)
        if machine and not machine.has_agent:
            if not machine.is_connected:
                return
            machine.processes.pop(placement.id, None)
            machine.tried.add(placement.id)
        self.told_to_go.add(placement.id)
        self.on("release" if machine else "stop", placement)

    def runtime(self, placement=None):
        placement = placement or self.known()
        machine = placement and self.machines.get(placement.node)
        if not machine or machine.has_agent or not (machine.is_connected and machine.is_on):
            return
        if placement.state == "stopping":
            self.finish(placement)
        elif placement.state == "reserved" and self.is_booked(placement):
            if placement.id not in machine.tried:
                machine.tried.add(placement.id)
                machine.processes[placement.id] = placement
            self.on("confirm", placement)

    def is_booked(self, placement):
        now = self.server.state.placements.get((placement.tenant, placement.workload))
        return now is not None and now.id == placement.id

    def move(self):
        if placement := self.known():
            self.on("move", placement, self.rng.choice(list(self.machines)))

    def hold(self):
        rng, name = self.rng, self.rng.choice(list(self.machines))
        if (roll := rng.random()) < 0.3:
            deadline = rng.choice((None, None, self.now + 40, "40s"))
            self.call("drain", name, owner=rng.choice(OWNERS), deadline=deadline)
        elif roll < 0.35:
            limits = {"max_unavailable": 2, "max_per": {"zone": 1}, "idle_first": True}
            options = rng.choice(({}, {"deadline": 40}, limits))
            self.call("roll", rng.sample(list(self.machines), 3), owner="roll", **options)
        elif roll < 0.4:
            self.call("update_node", name, labels={"kernel": rng.choice(("new", None))})
        else:
            self.call("undrain", name, owner=rng.choice(OWNERS), force=rng.random() < 0.5)

    # Machines, gateways and the network

    def send(self):
        speaker = self.rng.choice(self.speakers)
        if speaker not in self.machines.values() or (speaker.is_on and speaker.is_connected):
            self.messages.append(speaker.beat())
            if self.rng.random() < 0.7:
                self.deliver(-1)

    def deliver(self, index=None):
        """Any message may come late, twice or never, and its answer may be lost."""
        if self.messages:
            index = self.rng.randrange(len(self.messages)) if index is None else index
            roll = self.rng.random()
            call, report, then = self.messages[index] if roll < 0.1 else self.messages.pop(index)
            if roll < 0.9:
                self.call(*call, **report, then=then if roll < 0.8 else None)
            del self.messages[:-20]

    def progress(self):
        machine = self.rng.choice(list(self.machines.values())[: len(OWNERS_OF_NODES)])
        machine.can_pause = self.rng.random() < 0.7
        if machine.starting:
            id, placement = machine.starting.popitem()
            if self.rng.random() < 0.9:
                machine.processes[id] = placement
        elif machine.has_agent and machine.processes and self.rng.random() < 0.05:
            machine.processes.popitem()

    def request(self):
        gateway = self.rng.choice(self.gateways[:2])
        if gateway.workers and len(gateway.open) < 3 and self.rng.random() < 0.5:
            gateway.open.append(self.rng.choice(gateway.workers))
        elif gateway.open:
            gateway.open.pop(0)

    def mishap(self):
        machine, roll = self.rng.choice(list(self.machines.values())), self.rng.random()
        if roll < 0.6:
            machine.is_connected = False
        else:
            machine.switch_off()
            if roll < 0.8:
                self.call("fence", machine.name)
                self.commit()

    def mend(self):
        machine = self.rng.choice(list(self.machines.values()))
        machine.is_on = machine.is_connected = True

    # Time and the store

    def time_passes(self, seconds=None):
        self.now += self.rng.choice((0.5, 0.5, 1, 1, 2, 12)) if seconds is None else seconds
        self.call("tick")

    def commit(self):
        is_dirty = self.server.leader.is_dirty
        self.server.commit()
        if is_dirty:
            self.history.check_equals(self.server.state)

    def store_fails(self):
        """Before the write, or after it and before anyone has heard."""
        self.server.commit(lands=self.rng.random() < 0.5, is_heard=False)
        self.history.check_equals(self.server.state)

    def settle(self):
        """With no more faults, every drain ends. Once they are lifted, so does the queue."""
        self.messages.clear()
        self.call("cancel_rollout", "roll")
        for name in ("n0", "n5"):
            self.call("drain", name)
        fleet = self.server.fleet
        for machine in self.machines.values():
            machine.is_on = machine.is_connected = True
        held = list(self.server.state.held)
        self.until(
            lambda: all(fleet.drain_status(n).state == "drained" for n in held),
            "a drain never ends",
        )
        for name in held:
            self.call("undrain", name, force=True)
        self.until(lambda: not fleet.placements(), "the queue never empties")

    def until(self, is_done, otherwise):
        for _ in range(10 * CROWDED):
            for machine in self.machines.values():
                machine.processes |= machine.starting
                machine.starting = {}
            for speaker in self.speakers:
                getattr(speaker, "open", []).clear()
                call, report, then = speaker.beat()
                self.call(*call, **report, then=then)
            self.commit()
            self.check()
            for placement in list(self.history.placements.values()):
                if placement.state in ("running", "paused"):
                    self.finish(placement)
                else:
                    self.runtime(placement)
            self.time_passes(1)
            self.commit()
            self.check()
            if is_done():
                return
        raise AssertionError(otherwise)
