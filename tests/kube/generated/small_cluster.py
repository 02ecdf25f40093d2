"""A cluster of two to five nodes and a run of pods for it, all from one seed."""

from tests.kube.generated import rules
from tests.kube.generated.devices import Devices
from tests.kube.generated.draft import PodDraft, Scope
from tests.kube.generated.volumes import Storage
from tests.kube.objects import item

KINDS_OF_RULE = "rules", "volumes", "devices"


class SmallCluster:
    def __init__(self, seed, kinds=KINDS_OF_RULE):
        self.seed, self.scope = seed, Scope(seed)
        self.name = self.scope.name
        self._has_rules = "rules" in kinds
        makers = {"volumes": Storage, "devices": Devices}
        self._parts = {
            make(self.scope): self.scope.choice([15, 40, 70])  # the percent of pods that use it
            for kind, make in makers.items()
            if kind in kinds
        }

    def objects(self):
        scope = self.scope
        yield from rules.namespaces(scope)
        yield from (rules.node(scope, name) for name in scope.nodes)
        for part in self._parts:
            yield from part.objects()
        for index in range(scope.randint(0, 4)):  # by another scheduler, which kept to no rule
            pod = self._draft(f"theirs-{index}")
            pod.spec["nodeName"] = scope.choice(scope.nodes)
            yield item("v1", "Pod", pod.name, pod.namespace, pod.labels, spec=pod.spec)

    def next_pod(self, name):
        parts = [part for part, percent in self._parts.items() if self.scope.chance(percent)]
        pod = self._draft(name, 0.6 ** len(parts))  # or nearly all of these would be refused
        for part in parts:
            part.add_to(pod)
        return pod

    def _draft(self, name, strictness=1):
        scope = self.scope
        pod = PodDraft(name, scope.namespaces[scope.chance(25)])
        rules.add_basics(scope, pod)
        for add, percent in rules.PERCENT_OF_PODS.items():
            if self._has_rules and scope.chance(percent * strictness):
                add(scope, pod)
        return pod
