"""An afternoon on a small shared cluster. Each line is worked out from a real `Fleet`'s answers."""

from collections.abc import Iterator

from moorage.fleet.fleet import Fleet
from moorage.model.deployments import Deployment
from moorage.model.errors import Unplaceable
from moorage.model.gangs import Gang
from moorage.model.node import Node
from moorage.model.records import Placement
from moorage.model.workload import Workload

HOUR = 3_600


def chapters() -> dict[str, list[str]]:
    return {
        "Teams borrow idle GPUs, and get their own back": list(_borrowing()),
        "A gang waits for a rack, while small jobs backfill": list(_backfill()),
        "A service is updated, and never has too few replicas": list(_update()),
        "A drain says when a machine may be switched off": list(_drain()),
    }


class _Cluster:
    """Two racks of two nodes, with a clock that is moved by hand."""

    def __init__(self) -> None:
        self.now = 0.0
        nodes = (
            Node(f"{rack}{number}", cpu=64, gpu=8, labels={"rack": rack})
            for rack in "ab"
            for number in (1, 2)
        )
        self.fleet = Fleet(nodes, strategy="tight", clock=lambda: self.now)

    def run(self, workload: Workload) -> Placement:
        self.fleet.place(workload)
        self.settle()
        return self.fleet.placement(workload.name, tenant=workload.tenant)

    def settle(self) -> None:
        """What a runtime does: start all that is reserved, and stop all that is asked to."""
        while any(own.state in ("reserved", "stopping") for own in self.fleet.placements()):
            self.step()

    def step(self) -> None:
        for own in self.fleet.placements():
            if own.state == "reserved":
                self.fleet.confirm(own.workload, tenant=own.tenant)
            elif own.state == "stopping" and own.cause == "preempted":
                self.fleet.release(own.workload, tenant=own.tenant, cause="preempted")
            elif own.state == "stopping":
                self.fleet.release(own.workload, tenant=own.tenant)
        self.fleet.tick()

    def shares(self) -> str:
        return " ".join(
            f"{own.name} has {own.used.get('gpu', 0) // 1_000} GPUs, "
            f"{own.borrowed.get('gpu', 0) // 1_000} borrowed."
            for own in self.fleet.shares()
        )


def _gang(tenant: str | None = None) -> Gang:
    members = [Workload(f"train.{rank}", gpu=8, tenant=tenant) for rank in range(2)]
    return Gang("train", members, within="rack", wait=True)


def _nodes_of_gang(fleet: Fleet, tenant: str | None = None) -> str:
    return " and ".join(str(own.node) for own in fleet.gang("train", tenant=tenant).placements)


def _borrowing() -> Iterator[str]:
    fleet = (cluster := _Cluster()).fleet
    for team in ("nlp", "vision"):
        fleet.put_tenant(team, guarantee={"gpu": 16})
    for number in range(4):
        cluster.run(Workload(f"tune-{number}", gpu=8, tenant="nlp", preemptible=True, wait=True))
    yield "Each team is guaranteed 16 of the 32 GPUs."
    yield cluster.shares()
    fleet.place_gang(_gang("vision"))
    victims = [own.workload for own in fleet.placements() if own.state == "stopping"]
    yield f"vision asks for a rack, so {' and '.join(victims)} are asked to stop, and queue again."
    cluster.settle()
    yield f"Its gang runs on {_nodes_of_gang(fleet, 'vision')}."
    yield cluster.shares()


def _backfill() -> Iterator[str]:
    fleet = (cluster := _Cluster()).fleet
    for node, hours in (("a1", 2), ("b1", 9), ("b2", 9)):
        cluster.run(Workload(f"on-{node}", gpu=8, node=node, time_limit=hours * HOUR))
    start = fleet.place_gang(_gang()).expected_start or 0
    yield f"Only a2 is free, and a gang needs a whole rack. It is to start in {start / HOUR:g} h."
    for hours in (5, 1):
        try:
            job = cluster.run(Workload(f"job-{hours}", gpu=1, time_limit=hours * HOUR))
            yield f"A job of {hours} h runs on {job.node} meanwhile."
        except Unplaceable as refusal:
            yield f"A job of {hours} h is refused: {refusal.message}."
    cluster.now = start
    fleet.release_each(["job-1", "on-a1"])
    yield f"After {start / HOUR:g} h the gang starts, on {_nodes_of_gang(fleet)}."


def _update() -> Iterator[str]:
    fleet = (cluster := _Cluster()).fleet
    ready: list[int] = []
    for model in ("first", "second"):
        workload = {"gpu": 1, "env": {"MODEL": model}}
        fleet.apply(deployments=[Deployment("chat", workload=workload, replicas=4)])
        ready = []
        while (now := fleet.deployment("chat")).state != "ready":
            ready.append(now.ready)
            cluster.step()
    yield f"chat has {now.wanted} replicas, and is given a new model."
    yield f"After {len(ready)} steps all are at revision {now.revision}."
    yield f"At no step were fewer than {min(ready)} ready."


def _drain() -> Iterator[str]:
    fleet = (cluster := _Cluster()).fleet
    cluster.run(Workload("notebook", gpu=1, movable=True))
    node = str(cluster.run(Workload("tune", gpu=2, time_limit="3h")).node)
    status = fleet.drain(node, reason="kernel upgrade")
    yield f"{node} is {status.state}. It waits for {' and '.join(b.name for b in status.blockers)}."
    cluster.settle()
    (moved,) = (own for own in fleet.placements() if own.node != node)
    (left,) = fleet.drain_status(node).blockers
    hours = (left.deadline or 0) / HOUR
    yield f"The notebook moves to {moved.node}. {left.name} cannot, and has {hours:g} h left."
    fleet.release(left.name)
    yield f"Once that has ended, {node} is {fleet.drain_status(node).state}."
