"""A simulation of deployments: updates, drains, scaling and preemption, under faults.

python -m tests.simulation.run --kind deployments --seeds 0:100 --steps 2000
"""

import random
from collections import Counter
from pathlib import Path

from moorage import Deployment, Exit, Node, Traffic, Workload
from tests.simulation import checks
from tests.simulation.deployment_checks import Replicas
from tests.simulation.server import Server

ADDRESSES = {
    "n0": "10.0.0.1",
    "n1": "10.0.0.1",
    "n2": "10.0.0.2",
    "n3": "10.0.0.3",
    "n4": "10.0.0.4",
}
SHAPES = {
    "single": {"port": "auto", "cpu": 1},
    "fixed": {"port": 20_001, "cpu": 1},  # which is in the range for `auto` too
    "gang": {"port": "auto", "cpu": 1},
}
GRACE = 40


class Machine:
    """A process that is `good` becomes ready, one that `hangs` never does, and one that `exits` does so."""

    def __init__(self, name, on_stop):
        self.name, self._on_stop = name, on_stop
        self.is_connected, self.seen, self.asked = True, 0, 0
        self.processes, self.ready, self.exits, self.tried = {}, set(), {}, set()

    def beat(self):
        self.asked += 1
        asked, unready = self.asked, self.processes.keys() - self.ready
        report = {
            "workloads": [f"moorage-{id}" for id in self.processes],
            "unready": {f"moorage-{id}": "is loading" for id in unready},
            "exits": {f"moorage-{id}": exit for id, exit in self.exits.items()},
            "seen": self.seen,
        }
        return ("heartbeat", self.name), report, lambda told: asked == self.asked and self.act(told)

    def act(self, assignments):
        self.seen = assignments.last_change
        self.exits = {p.id: self.exits[p.id] for p in assignments.placements if p.id in self.exits}
        for placement in assignments.placements:
            if placement.state == "reserved" and placement.id not in self.tried:
                self.tried.add(placement.id)
                self.processes[placement.id] = placement
            elif placement.state == "stopping" and placement.id in self.processes:
                self._on_stop(placement)
                self.exit(placement.id, -15)

    def exit(self, id, status):
        del self.processes[id]
        self.exits[id] = Exit(status, ("bye",))

    def progress(self, id):
        match self.processes[id].request.to_dict()["command"][0]:
            case "good":
                self.ready.add(id)
            case "exits":
                self.exit(id, 1)


class Gateway:
    def __init__(self, name, machines):
        self.name, self._machines, self.seen, self.asked = name, machines, 0, 0
        self.workers, self.open = [], []  # endpoints, and those with the id of the process

    def nodes(self):
        return {worker.node for worker in (*self.workers, *(worker for worker, _ in self.open))}

    def process_of(self, worker):
        machine = self._machines[worker.node]
        own = (
            p
            for p in machine.processes.values()
            if (p.workload, p.port) == (worker.workload, worker.port)
        )
        return next((process.id for process in own if process.id in machine.ready), None)

    def beat(self):
        self.asked += 1
        asked, counts = self.asked, Counter((w.workload, w.node) for w, _ in self.open)
        healthy = {(w.workload, w.node) for w in self.workers if self.process_of(w)}
        known = dict.fromkeys([*((w.workload, w.node) for w in self.workers), *counts])
        traffic = [Traffic(*worker, counts[worker], worker in healthy) for worker in known]
        report = {"traffic": traffic, "seen": self.seen, "queued": {}}
        return (
            ("gateway_heartbeat", self.name, "chat"),
            report,
            lambda told: asked == self.asked and self.act(told),
        )

    def act(self, service):
        self.workers, self.seen = service.workers, service.last_change


class DeploymentActions:
    """What callers, `runners` and `chat_gateways` do about deployments."""

    def deployment(self, name, program):
        rng = self.rng
        worker = {"command": [program, rng.randrange(3)], "grace": GRACE, "preemptible": True}
        serving = SHAPES[name] | {
            "service": "chat",
            "metadata": {"gateway/cap": rng.choice((1, 2))},
        }
        members = [worker | serving | {"name": "head"}, worker | {"name": "tail", "cpu": 1}]
        return Deployment(
            name,
            **{"gang": {"members": members}} if name == "gang" else {"workload": worker | serving},
            replicas=rng.choice((0, 1, 2, 2, 3, {"min": 1, "max": 3, "in_flight": 1, "quiet": 20})),
            ready={"within": 60},
            update=rng.choice(
                ({}, {}, {"surge": 2}, {"surge": 0, "unavailable": 1}, {"unavailable": 1})
            ),
        )

    def apply(self):
        program = self.rng.choice(("good", "good", "good", "good", "exits", "hangs"))
        self.call("apply", deployments=[self.deployment(self.rng.choice(list(SHAPES)), program)])

    def change_a_deployment(self):
        rng, name = self.rng, self.rng.choice(list(SHAPES))
        workloads = [
            p.workload
            for p in self.replicas.live.values()
            if p.node in self.runners and not p.tenant
        ] or ["none"]
        self.call(
            *rng.choice(
                (
                    ("restart", name),
                    ("rollback", name),
                    ("scale", name, rng.randrange(4)),
                    ("stop", rng.choice(workloads)),
                    ("move", rng.choice(workloads), rng.choice(list(self.runners))),
                    *[("remove_deployment", name)] * (rng.random() < 0.3),
                )
            )
        )

    def load(self):
        machine = self.rng.choice(list(self.runners.values()))
        if loading := sorted(machine.processes.keys() - machine.ready):
            machine.progress(self.rng.choice(loading))

    def crash(self):
        machine = self.rng.choice(list(self.runners.values()))
        if machine.processes:
            machine.exit(self.rng.choice(sorted(machine.processes)), self.rng.choice((0, -9)))

    def chat(self):
        gateway = self.rng.choice(self.chat_gateways)
        if gateway.workers and len(gateway.open) < 4 and self.rng.random() < 0.5:
            worker = self.rng.choice(gateway.workers)
            gateway.open += [(worker, id) for id in [gateway.process_of(worker)] if id]
        elif gateway.open:
            gateway.open.pop(0)

    def stopped(self, placement):
        is_in_use = any(
            placement.id
            in (*map(gateway.process_of, gateway.workers), *(id for _, id in gateway.open))
            for gateway in self.chat_gateways
        )
        # One that never served can be reached only by a silent gateway, at an earlier one's address.
        is_in_use &= placement.was != "reserved"
        assert not is_in_use or self.now >= placement.stop_by, (
            f"a request was cut: {placement.workload}, {placement.cause}"
        )

    def converge(self):
        self.call("apply", deployments=[self.deployment(name, "good") for name in SHAPES])
        for own in self.server.fleet.deployments():
            if (
                own.state == "stalled"
            ):  # by three crashes, of the very revision that was applied again
                self.call("restart", own.name)
        for _ in range(600):
            for speaker in self.speakers:
                getattr(speaker, "open", []).clear()
                for id in list(speaker.processes) if speaker.name in self.runners else ():
                    speaker.progress(id)
                call, report, then = speaker.beat()
                self.call(*call, **report, then=then)
            self.time_passes(1)
            self.server.commit()
            running = {id for machine in self.runners.values() for id in machine.processes}
            states = {own.state for own in self.server.fleet.deployments()}
            if self.replicas.have_converged(running) and states == {"ready"}:
                return
        raise AssertionError(
            f"the replicas never converge: {[d.cause for d in self.server.fleet.deployments()]}"
        )


class DeploymentSimulation(DeploymentActions):
    def __init__(self, seed, folder, reload_every, **classes):
        rng = self.rng = random.Random(seed)
        self.now, self.steps, self.reload_every = 1_000.0, 0, reload_every
        self.causes, self.messages, self.replicas = Counter(), [], Replicas(ADDRESSES)
        self.runners = {name: Machine(name, self.stopped) for name in ADDRESSES}
        self.chat_gateways = [Gateway(name, self.runners) for name in ("g0", "g1")]
        self.speakers = [*self.runners.values(), *self.chat_gateways]
        options = {
            "clock": lambda: self.now,
            "strategy": rng.choice(("binpack", "spread", "tight")),
        }
        self.server = Server(Path(folder, "fleet.db"), options, self.stored, **classes)
        self.call = self.server.call
        own = {
            "cpu": 6,
            "ports": "20000-20005",
            "runner": "process",
            "agent": "runs",
            "heartbeat": True,
        }
        self.call("apply", nodes=[Node(name, address=at, **own) for name, at in ADDRESSES.items()])
        self.server.commit()

    def run(self, steps):
        weights = {
            self.apply: 1, self.change_a_deployment: 0.7, self.job: 0.3, self.hold: 0.6, self.send: 30,
            self.deliver: 5, self.load: 12, self.chat: 8, self.server.commit: 25,
            self.time_passes: 5, self.crash: 0.3, self.cut_off: 0.2, self.store_fails: 0.2,
        }  # fmt: skip
        leaning = [weight * self.rng.choice((0.3, 1, 1, 2)) for weight in weights.values()]
        for action in self.rng.choices(list(weights), leaning, k=steps):
            self.steps += 1
            action()
            if not self.steps % self.reload_every:
                self.time_passes(0)
                self.server.commit()
                checks.reloaded(self.server.fleet, self.server.loaded().fleet)
        self.settle()

    def stored(self, _, changes):
        for change in changes:
            self.replicas.take(change)
            self.causes[change.cause] += 1
            if change.cause == "stopping":
                self.causes[f"stopping: {getattr(change.value, 'cause', '')}"] += 1

    # Callers

    def job(self):
        urgent = {"cpu": 6, "priority": 1, "wait": True, "time_limit": 30, "command": "good"}
        self.call("place", Workload(f"job-{self.rng.randrange(4)}", **urgent))

    def hold(self):
        name = self.rng.choice(list(ADDRESSES))
        if self.rng.random() < 0.4:
            self.call("drain", name, deadline=self.rng.choice((None, None, "30s")))
        else:
            self.call("undrain", name)

    # The world

    def send(self):
        if getattr(speaker := self.rng.choice(self.speakers), "is_connected", True):
            self.messages.append(speaker.beat())
            if self.rng.random() < 0.85:
                self.deliver(-1)

    def deliver(self, index=None):
        """Any message may come late or never, and its answer may be lost."""
        if self.messages:
            call, report, then = self.messages.pop(index or self.rng.randrange(len(self.messages)))
            if (roll := self.rng.random()) < 0.95:
                self.call(*call, **report, then=then if roll < 0.9 else None)
            del self.messages[:-5]

    def cut_off(self):
        for machine in self.runners.values():
            machine.is_connected = self.rng.random() < 0.8

    def time_passes(self, seconds=None):
        self.now += self.rng.choice((0.2, 0.5, 0.5, 1, 1, 8)) if seconds is None else seconds
        self.call("tick")

    def store_fails(self):
        self.server.commit(lands=self.rng.random() < 0.5, is_heard=False)

    def settle(self):
        """With no more faults, what is declared comes to run, and nothing else."""
        self.messages.clear()
        for name in ADDRESSES:
            self.call("undrain", name)
        self.converge()
