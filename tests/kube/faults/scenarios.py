"""Small clusters with exactly enough room, and rivals for it.

Pods named `main...` are to be bound. Those named `early...` rank below them and wait from the start. Those
named `late...` arrive during the fault, never preempt, and rank above them, or equal to a preemptor.
"""

from tests.kube import objects as new
from tests.kube.cluster import container
from tests.kube.faults.invariants import GROUP, LWS, POD_GROUP, SIZE, WITHIN

SHARED = [
    new.priority_class("lower", 0, preemptionPolicy="Never"),
    new.priority_class("main", 10),
    new.priority_class("equal", 10, preemptionPolicy="Never"),
    new.priority_class("higher", 20, preemptionPolicy="Never"),
    new.device_class(),
]
SCENARIOS = {}


class Case:
    """One copy of a scenario, on nodes and in a namespace of its own."""

    def __init__(self, scenario, name):
        self.scenario, self.name = scenario, name
        self.first, self.late = [new.item("v1", "Namespace", name)], []
        self.workers = []  # made once `main-0` is bound
        self.victims = 0  # how many the preemptor needs
        self.is_slow = False  # victims end and volumes are made only once scheduling has resumed
        SCENARIOS[scenario](self)

    def own(self, name):
        return f"{self.name}.{name}"

    def _add(self, item):
        (self.late if item["metadata"]["name"].startswith("late") else self.first).append(item)

    def node(self, name, cpu, gpus=0, shared_memory=None, **labels):
        name = self.own(name)
        ready = [{"type": "Ready", "status": "True"}]
        status = {"allocatable": {"cpu": str(cpu), "pods": "110"}, "conditions": ready}
        labels |= {"case": self.name, new.HOST: name}
        self._add(new.item("v1", "Node", name, labels=labels, status=status))
        shared = {"capacity": {"memory": shared_memory}, "allowMultipleAllocations": True}
        devices = [new.device(f"gpu-{n}", **(shared if shared_memory else {})) for n in range(gpus)]
        if devices:
            self._add(new.resource_slice(name, devices, name))

    def spec(self, cpu, priority=None):
        return new.present(
            schedulerName="moorage",
            containers=[container(cpu=cpu)],
            nodeSelector={"case": self.name},
            priorityClassName=priority,
        )

    def pod(self, name, cpu, on=None, group=({}, {}), disk=None, gpu=None, **spec):
        """`disk` is the class of a volume, and `gpu` the request of a claim. Both are its own."""
        ranks = {"early": "lower", "main": "main", "late": "equal" if self.victims else "higher"}
        spec = (
            self.spec(cpu, ranks.get(name.partition("-")[0]))
            | spec
            | new.present(nodeName=on and self.own(on))
        )
        if disk:
            self._add(new.volume_claim(name, self.own(disk), namespace=self.name))
            spec["volumes"] = new.mounts(name)
        if gpu:
            self._add(new.resource_claim(name, gpu, namespace=self.name))
            spec["resourceClaims"] = new.claims(name)
        self._add(new.item("v1", "Pod", name, self.name, *group, spec=spec))

    def disks(self, *nodes):
        """Of the class `local`, one on each."""
        self._add(new.storage_class(self.own("local"), new.NO_PROVISIONER))
        for node in nodes:
            on = {new.HOST: self.own(node)}
            self._add(new.volume(self.own(f"disk-{node}"), self.own("local"), on=on))

    def provisioned(self):
        self._add(new.storage_class(self.own("made")))

    def template(self):
        self._add(new.claim_template("gpu", namespace=self.name))
        return new.claims(templates=["gpu"])

    def rivals(self, cpu, **needs):
        self.pod(f"early-{len(self.late)}", cpu, **needs)
        self.pod(f"late-{len(self.late)}", cpu, **needs)


def scenario(build):
    SCENARIOS[build.__name__.replace("_", "-")] = build
    return build


def also_slow(build):
    def slow(case):
        case.is_slow = True
        build(case)

    slow.__name__ = f"{build.__name__}_slow"
    scenario(slow)
    return build


def gang(name, size, **annotations):
    return {GROUP: name}, {SIZE: str(size)} | annotations


GPU = new.request()


@scenario
def mixed_gang(case):
    """Only 4 + 2 and 3 + 2 fit, so members that are placed in turn can block each other."""
    for rack in ("r1", "r2"):
        case.node(f"{rack}-a", 6, rack=rack)
        case.node(f"{rack}-b", 5 if rack == "r1" else 4, rack=rack)
    case.first.append(new.pod_group("main", 4, namespace=case.name))
    for index, cpu in enumerate((2, 2, 3, 4)):
        case.pod(f"main-{index}", cpu, group=({POD_GROUP: "main"}, {WITHIN: "rack"}))
    case.rivals(2, nodeSelector={"case": case.name, "rack": "r1"})


@scenario
def gang_with_claims(case):
    for node in "ab":
        case.node(node, 4, gpus=1)
    case.disks("a")
    case.provisioned()
    for index, disk in enumerate(("local", "made")):
        case.pod(f"main-{index}", 3, group=gang("main", 2), disk=disk, gpu=GPU)
    case.rivals(1, gpu=GPU, disk="local")
    case.pod("late-large", 2)


@scenario
def existing_volume(case):
    for node in "ab":
        case.node(node, 2)
    case.disks("a", "b")
    for index in range(2):
        case.pod(f"main-{index}", 1, disk="local")
    case.rivals(1, disk="local")


@scenario
@also_slow
def provisioned_volume(case):
    for node in "ab":
        case.node(node, 2)
    case.provisioned()
    for index in range(2):
        case.pod(f"main-{index}", 2, disk="made")
    case.rivals(2)


@scenario
def template_claim(case):
    case.node("a", 8, gpus=2)
    claims = case.template()
    for index in range(2):
        case.pod(f"main-{index}", 1, resourceClaims=claims)
    case.rivals(1, gpu=GPU)


@scenario
def shared_claim(case):
    case.node("a", 3, gpus=1)
    case.node("b", 3)
    case.first.append(new.resource_claim("both", namespace=case.name))
    for index in range(2):
        case.pod(f"main-{index}", 1, resourceClaims=new.claims("both"))
    case.rivals(1, gpu=GPU)


@scenario
def consumable_share(case):
    case.node("a", 8, gpus=1, shared_memory="80")
    half = new.request(capacity={"requests": {"memory": "40"}})
    for index in range(2):
        case.pod(f"main-{index}", 1, gpu=half)
    case.rivals(1, gpu=half)


@scenario
@also_slow
def one_victim(case):
    """It is evicted with no mark before."""
    case.victims = 1
    for index, node in enumerate("ab"):
        case.node(node, 1)
        case.pod(f"victim-{index}", 1, on=node)
    case.pod("main", 1)
    case.rivals(1)


@scenario
@also_slow
def preemption(case, labels=None):
    """Either node will do, and their pods are of alternating ages."""
    case.victims = 3
    for node in "ab":
        case.node(node, 3)
    for index, node in enumerate("abbaab"):
        case.pod(f"victim-{index}", 1, on=node, group=(labels, {}))
    case.pod("main", 3)
    case.rivals(1)


@scenario
@also_slow
def preemption_under_budget(case):
    preemption(case, labels := {"app": "victim"})
    case.first.append(new.disruption_budget("half", labels, case.name, minAvailable=3))


@scenario
@also_slow
def gang_preempts_gang(case):
    """Either gang will do. It goes whole, though two of its three nodes are enough."""
    case.victims = 3
    for index, node in enumerate("abcdef"):
        case.node(node, 2)
        case.pod(f"victim-{index}", 2, on=node, group=gang(f"victim-{index % 2}", 3))
    for index in range(2):
        case.pod(f"main-{index}", 2, group=gang("main", 2))
    case.rivals(2)


@scenario
@also_slow
def victims_with_devices(case):
    case.victims = 2
    for node in "ab":
        case.node(node, 8, gpus=2)
    for index, node in enumerate("abba"):
        case.pod(f"victim-{index}", 1, on=node, gpu=GPU)
    case.pod("main", 1, gpu=new.request(count=2))
    case.rivals(1, gpu=GPU)


@scenario
def leader_and_workers(case):
    case.node("a", 3)
    case.node("b", 2)
    case.first.append(new.leader_worker_set("set", 3, case.spec(2, "main"), namespace=case.name))
    for index, cpu in enumerate((1, 2, 2)):
        labels = {f"{LWS}name": "set", f"{LWS}group-key": "main", f"{LWS}worker-index": str(index)}
        case.pod(f"main-{index}", cpu, group=(labels, {f"{LWS}size": "3"}))
    case.first, case.workers = case.first[:-2], case.first[-2:]
    case.rivals(1)
