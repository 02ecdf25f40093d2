"""The simulation of machines, with every other feature on in the same fleet.

It adds teams with guarantees, gangs, preemption, drains that are planned or of one GPU, and deployments
on four more machines. The checks of `checks.py` and `deployment_checks.py` all hold here. Those that
search every placement are too slow for so many steps, and are left to `sharing.py`.
"""

from moorage import Gang, Node, Placement, Unplaceable, Workload
from moorage.model.deployments import deployment_of
from moorage.model.workload import spec_of
from tests.simulation import checks, deployments
from tests.simulation.deployment_checks import Replicas
from tests.simulation.machines import CROWDED, OWNERS, MachineSimulation

ADDRESSES = {f"r{i}": f"10.0.0.{i + 1}" for i in range(4)}
TEAMS = tuple(checks.PARENTS)


class Runner(deployments.Machine):
    """It can also be switched off, and it pauses nothing."""

    has_agent = True

    def __init__(self, name, on_stop):
        super().__init__(name, on_stop)
        self.is_on, self.starting, self.paused = True, {}, set()
        self.node = Node(
            name, cpu=10, memory="32Gi", gpu=2, labels={"zone": int(name[1:]) % 2},
            address=ADDRESSES[name], ports="20000-20009", runner="process", allow_tenants=TEAMS,
            agent="runs", heartbeat=True,
        )  # fmt: skip

    def beat(self):
        call, report, then = super().beat()
        return call, report | {"paused": []}, then

    def act(self, assignments):
        """Only replicas take time to load."""
        if self.is_on:
            super().act(assignments)
            self.ready |= {id for id, own in self.processes.items() if not deployment_of(own)}

    def switch_off(self):
        self.is_on, self.processes, self.exits = False, {}, {}
        self.asked += 1


class EverythingSimulation(deployments.DeploymentActions, MachineSimulation):
    def __init__(self, seed, folder, reload_every, **classes):
        self.replicas = Replicas(ADDRESSES)
        super().__init__(seed, folder, reload_every, **classes)
        self.runners = {name: Runner(name, self.stopped) for name in ADDRESSES}
        self.chat_gateways = [deployments.Gateway(name, self.runners) for name in ("g2", "g3")]
        self.machines |= self.runners
        self.gateways += self.chat_gateways
        self.speakers += [*self.runners.values(), *self.chat_gateways]
        self.call("apply", nodes=[runner.node for runner in self.runners.values()])
        self.call("put_tenant", "lab", guarantee={"gpu": 8}, quota={"gpu": 12})
        for team in TEAMS:
            cap = self.rng.choice((None, 5))
            self.call("put_tenant", team, parent="lab", guarantee={"gpu": 4}, max_priority=cap)
        self.server.commit()
        self.empty = self.server.loaded().fleet

    def settings(self):
        return super().settings() | {
            "queue_order": self.rng.choice(("arrival", "fair")),
            "victim_order": self.rng.choice(("newest", "longest", "fewest")),
            "queue_aging": 300,
            "usage_half_life": 200,
        }

    def actions(self):
        actions = super().actions()
        return actions | {
            self.send: 28, self.gang_with_a_name: 2, self.in_bulk: 0.3, self.amend: 0.5,
            self.hold_some: 0.6, self.apply: 0.5, self.change_a_deployment: 0.4, self.load: 6,
            self.chat: 4, self.crash: 0.2, self.store_fails: 0.1,
        }  # fmt: skip

    def stored(self, batch, changes):
        for change in changes:
            self.replicas.take(change)
            if isinstance(own := change.value, Placement):
                self.causes[f"stopping: {own.cause}"] += change.cause == "stopping"
                self.causes["gang placed"] += change.cause == "placed" and own.gang is not None
                is_victim = own.preempted_by is not None
                assert not is_victim or spec_of(own.request).life.preemptible, (
                    "work that is not preemptible is preempted"
                )
                if own.gang or deployment_of(own):
                    self.told_to_go.add(own.id)  # what waits may end with its gang or deployment
        super().stored(batch, changes)
        gangs = {}
        for own in self.history.placements.values():
            if own.gang:
                gangs.setdefault((own.tenant, own.gang), set()).add(own.node is None)
        assert all(len(queued) == 1 for queued in gangs.values()), "a gang is partly placed"

    # Callers

    def workload(self):
        rng, plain = self.rng, super().workload().to_dict()
        if plain.get("tenant") is None and "service" not in plain and rng.random() < 0.7:
            plain["tenant"] = rng.choice(TEAMS)
            if rng.random() < 0.3:
                plain["command"] = "good"
        life = {"preemptible": rng.random() < 0.7, "grace": rng.choice((None, 5))}
        return Workload(**plain | life)

    def gang_with_a_name(self):
        rng, name = self.rng, f"gang{self.rng.randrange(4)}"
        if len(self.server.state.placements) < CROWDED:
            plain = self.workload().to_dict()
            wait, _, _ = (plain.pop(key, False) for key in ("wait", "movable", "ttl"))
            members = [
                Workload(**plain | {"name": f"{name}.{i}"}) for i in range(rng.choice((2, 3)))
            ]
            shape = rng.choice(({}, {"within": "zone"}, {"near": ["zone"]}))
            together = rng.random() < 0.8
            gang = Gang(name, members, wait=wait, stop_together=together, **shape)
            if self.fits_the_empty_fleet(gang):  # or else it might wait for ever, and rightly
                self.call("place_gang", gang)

    def fits_the_empty_fleet(self, gang):
        try:
            return bool(self.empty.peek_gang(gang))
        except Unplaceable:
            return False

    def in_bulk(self):
        if len(self.server.state.placements) < CROWDED:
            self.call("place_each", [self.workload() for _ in range(3)])

    def amend(self):
        if placement := self.known():
            if placement.state == "queued":
                self.on("set_priority", placement, self.rng.randrange(6))
            else:
                self.on("extend", placement, "30s")

    def hold_some(self):
        rng, name = self.rng, self.rng.choice(list(self.machines))
        owner, deadline = rng.choice(OWNERS), rng.choice((None, "40s"))
        if (roll := rng.random()) < 0.2:
            self.call("drain", name, owner=owner, deadline=deadline, at=self.now + 70)
        elif roll < 0.45:
            self.call("drain", name, owner=owner, deadline=deadline, gpus=[rng.randrange(2)])
        else:
            self.call("undrain", name, force=True, gpus=[0, 1])

    def settle(self):
        """Once the drains have ended and the queue has emptied, deployments converge too."""
        for name in deployments.SHAPES:
            self.call("remove_deployment", name)
        for name in self.machines:
            self.call("undrain", name, force=True, gpus=[0, 1])
            if self.server.state.node(name).planned:
                self.call("undrain", name, force=True)
        super().settle()
        self.converge()
