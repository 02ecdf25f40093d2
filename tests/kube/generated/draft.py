"""What the generators share: a small cluster's names and dice, and a pod in the making."""

import random
import re
from dataclasses import dataclass, field

from tests.kube.objects import HOST

CLUSTER = "example.com/cluster"
ZONES = "abc"


def cluster_of(item):
    """The name of the small cluster that an object belongs to, if any."""
    own, claim = item["metadata"], item.get("spec", {}).get("claimRef", {})
    found = re.match(r"c\d+(?=-)", own.get("namespace") or claim.get("namespace") or own["name"])
    return found and found[0]


class Scope(random.Random):
    """Many small clusters share one API server. Every name begins with the cluster's own.

    So do the keys of topology, since a spread or an affinity counts every node that has its key.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.name = f"c{seed}"
        self.namespaces = self.named("main"), self.named("side")
        self.zone_key, self.host_key = self.named("zone"), self.named("host")
        self.has_shares = self.chance(35)  # of GPUs, by consumable capacity
        self.nodes = [self.named(f"n{index}") for index in range(self.randint(2, 5))]

    def named(self, name):
        return f"{self.name}-{name}"

    def chance(self, percent):
        return self.random() * 100 < percent

    def some(self, choices, most=2):
        return self.sample(choices, self.randint(1, min(most, len(choices))))

    def somewhere(self):
        """The labels of a node or two, or of a zone or two."""
        if self.chance(50):
            return {HOST: self.some(self.nodes)}
        return {self.zone_key: self.some(ZONES)}


@dataclass
class PodDraft:
    name: str
    namespace: str
    labels: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)
    needs: list = field(default_factory=list)  # objects to create before the pod
    features: set = field(default_factory=set)
