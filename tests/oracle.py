"""The placement rules, written plainly: one node at a time, every sum taken afresh, no NumPy.

It shares no code with the engine. Nodes and workloads are the dicts that `tests.random_fleets`
makes, with amounts in Moorage's units and selectors as lists of (key, operator, values).
"""

from collections import Counter
from fractions import Fraction
from math import ceil, floor

GI = 2**30
PROFILES = {
    "strict": {},
    "shared-cpu": {"admission": {"cpu": "ceiling"}},
    "sandbox": {
        "reserved": {"cpu": 4000, "memory": 8 * GI, "disk": 30 * GI},
        "overcommit": {"cpu": Fraction(3, 2)},
        "paused": {"cpu": 0, "memory": Fraction(1, 2), "disk": Fraction(2, 3)},
        "admission": {"cpu": "soft"},
    },
}
LOCATING = ("tenancy", "health", "pin", "selector")
MATCHING = ("pin", "selector", "taint", "affinity", "anti_affinity", "spread")


def matches(selector, labels):
    def holds(key, operator, values):
        value = labels.get(key)
        number = int(value) if value is not None and value.isdigit() else None
        return {
            "in": lambda: value in values,
            "notin": lambda: value not in values,
            "exists": lambda: value is not None,
            "absent": lambda: value is None,
            ">": lambda: number is not None and number > int(values[0]),
            "<": lambda: number is not None and number < int(values[0]),
        }[operator]()

    return all(holds(*requirement) for requirement in selector)


def best_of(nodes, merit):
    merits = list(map(merit, nodes))
    return [node for node, own in zip(nodes, merits, strict=True) if own == max(merits)]


class Oracle:
    def __init__(self, profile, strategy):
        self.profile = PROFILES[profile]
        self.strategy = strategy
        self.nodes = {}
        self.tenants = {}
        self.placed = {}  # by (tenant, name): a workload, with "on", "state", "gpus" and "share"

    # A node's accounts

    def setting(self, name, resource, default, node=None):
        fleet_wide = self.profile.get(name, {}).get(resource, default)
        return node[name].get(resource, fleet_wide) if node else fleet_wide

    def on(self, node, *states):
        here = [each for each in self.placed.values() if each["on"] == node["name"]]
        return [each for each in here if not states or each["state"] in states]

    def allocatable(self, node, resource):
        if resource not in node["has"]:
            return 0
        stretched = floor(node["has"][resource] * self.setting("overcommit", resource, 1, node))
        return stretched - self.setting("reserved", resource, 0, node)

    def charge(self, workload, resource):
        if resource == "gpu":
            return workload["share"] * len(workload["gpus"])
        weight = self.setting("paused", resource, 1) if workload["state"] == "paused" else 1
        return ceil(workload["wants"].get(resource, 0) * weight)

    def free(self, node, resource):
        charged = sum(self.charge(each, resource) for each in self.on(node))
        return self.allocatable(node, resource) - charged - node["untracked"].get(resource, 0)

    def devices(self, node):
        return [
            1000 - sum(each["share"] for each in self.on(node) if index in each["gpus"])
            for index in range(node["has"].get("gpu", 0) // 1000)
        ]

    def report_used(self, node, used):
        for resource, amount in used.items():
            if resource in node["has"]:
                known = sum(self.charge(w, resource) for w in self.on(node, "running", "paused"))
                node["untracked"][resource] = max(0, amount - known)

    # The filters

    def tenancy(self, workload):
        setting, locked = self.tenants.get(workload["tenant"], ("shared", False))
        return setting if locked else workload["tenancy"] or setting

    def owned_well(self, node, workload):
        if node["tenant"] is None:
            return self.tenancy(workload) != "dedicated"
        return node["tenant"] == workload["tenant"] and self.tenancy(workload) != "shared"

    def visible(self, workload):
        return [n for n in self.nodes.values() if n["tenant"] in (None, workload["tenant"])]

    def objections(self, node, workload, soft):
        return sum(
            not any(
                key in (None, taint[0]) and value in (None, taint[1]) and effect in (None, taint[2])
                for key, value, effect in workload["tolerations"]
            )
            for taint in node["taints"]
            if (taint[2] == "PreferNoSchedule") == soft
        )

    def fixed_failures(self, node, workload):
        passes = {
            "tenancy": self.owned_well(node, workload),
            "health": node["status"] == "ready" and not node["holds"],
            "pin": workload["node"] in (None, node["name"]),
            "selector": matches(workload["selector"], node["labels"]),
            "taint": not self.objections(node, workload, soft=False),
        }
        return [reason for reason, passed in passes.items() if not passed]

    def domain(self, node, topology):
        return node["name"] if topology is None else node["labels"].get(topology)

    def census(self, workload, selector, topology, but=(), unlabelled=False):
        domains = Counter(
            self.domain(self.nodes[each["on"]], topology)
            for each in self.placed.values()
            if each["tenant"] == workload["tenant"] and matches(selector, each["labels"])
            if each["state"] not in but
        )
        if not unlabelled:
            del domains[None]
        return domains

    def neighbour_failure(self, node, workload):
        for selector, topology in workload["affinity"]:
            counts, here = self.census(workload, selector, topology), self.domain(node, topology)
            founder = not counts and matches(selector, workload["labels"])
            if here is None or not (founder or counts[here]):
                return "affinity"
        for selector, topology in workload["anti_affinity"]:
            if self.census(workload, selector, topology)[self.domain(node, topology)]:
                return "anti_affinity"
        for other in self.placed.values():
            for selector, topology in other["anti_affinity"]:
                here = self.domain(node, topology)
                together = here is not None and here == self.domain(
                    self.nodes[other["on"]], topology
                )
                same_tenant = other["tenant"] == workload["tenant"]
                if together and same_tenant and matches(selector, workload["labels"]):
                    return "anti_affinity"
        for selector, topology, max_skew, strict in workload["spread"]:
            counts = self.census(workload, selector, topology, but=["stopping"])
            here = self.domain(node, topology)
            counted = {
                self.domain(each, topology)
                for each in self.visible(workload)
                if strict or not set(self.fixed_failures(each, workload)) & set(LOCATING)
            }
            lowest = min((counts[domain] for domain in counted - {None}), default=0)
            if (
                here is None
                or counts[here] + matches(selector, workload["labels"]) > lowest + max_skew
            ):
                return "spread"
        return None

    def gpu_wanted(self, node, workload):
        if not workload["gpu_memory"]:
            return workload["wants"].get("gpu", 0)
        if workload["gpu_memory"] > node["gpu_memory"]:
            return None
        return ceil(Fraction(1000 * workload["gpu_memory"], node["gpu_memory"]))

    def admits(self, node, resource, amount, empty=False):
        if resource not in node["has"]:
            return False
        mode = self.setting("admission", resource, "hard")
        if mode != "hard":
            return mode == "soft" or amount <= node["has"][resource]
        if amount > (self.allocatable(node, resource) if empty else self.free(node, resource)):
            return False
        if resource != "gpu" or empty:
            return True
        devices = self.devices(node)
        return max(devices) >= amount if amount < 1000 else devices.count(1000) >= amount // 1000

    def shortage(self, node, workload, empty=False):
        for resource, amount in workload["wants"].items():
            if amount and not self.admits(node, resource, amount, empty):
                return f"insufficient_{resource}"
        if workload["gpu_memory"]:
            share = self.gpu_wanted(node, workload)
            if share is None or not self.admits(node, "gpu", share, empty):
                return "insufficient_gpu_memory"
        return None

    def cap_failure(self, node):
        for cap, held in (
            ("max_workloads", self.on(node)),
            ("max_starting", self.on(node, "reserved")),
        ):
            if node[cap] is not None and len(held) >= node[cap]:
                return cap
        return None

    def verdict(self, node, workload):
        return (
            next(iter(self.fixed_failures(node, workload)), None)
            or self.neighbour_failure(node, workload)
            or self.shortage(node, workload)
            or self.cap_failure(node)
            or "fits"
        )

    # Choosing

    def attraction(self, node, owner, other):
        """What the soft rules of `owner` make of `other`, if one is placed and the other goes to `node`."""
        there = self.nodes[owner["on"] or other["on"]]
        return sum(
            sign * weight
            for sign, field in ((1, "soft_affinity"), (-1, "soft_anti_affinity"))
            for selector, topology, weight in owner[field]
            if owner["tenant"] == other["tenant"] and matches(selector, other["labels"])
            if self.domain(node, topology) is not None
            if self.domain(node, topology) == self.domain(there, topology)
        )

    def excess_skew(self, node, workload, nodes):
        excess = 0
        for selector, topology, max_skew in workload["soft_spread"]:
            counts = self.census(workload, selector, topology, but=["stopping"], unlabelled=True)
            lowest = min(counts[self.domain(each, topology)] for each in nodes)
            excess += max(counts[self.domain(node, topology)] + 1 - lowest - max_skew, 0)
        return excess

    def candidates(self, workload):
        newcomer = workload | {"on": None}

        def merit(node):
            preferred = sum(w for each, w in workload["prefer"] if matches(each, node["labels"]))
            warm = len(set(workload["warm"]) & set(node["cached"]))
            own = node["tenant"] is not None
            neighbours = sum(
                self.attraction(node, newcomer, other) + self.attraction(node, other, newcomer)
                for other in self.placed.values()
            )
            return own, preferred + warm + neighbours, -self.objections(node, workload, soft=True)

        fitting = [n for n in self.nodes.values() if self.verdict(n, workload) == "fits"]
        preferred = best_of(fitting, merit)
        return best_of(preferred, lambda node: -self.excess_skew(node, workload, preferred))

    def score(self, node, workload):
        allocatable, free = self.allocatable(node, "memory"), self.free(node, "memory")
        memory = 50 * Fraction(free, allocatable) if allocatable > 0 and free > 0 else 0
        cores = 25 if node["has"].get("cpu", 0) > workload["wants"].get("cpu", 0) else 0
        return max(0, memory + cores + 25 - 5 * node["missed_beats"])

    def headroom(self, node):
        def of(resource):
            allocatable = self.allocatable(node, resource)
            return Fraction(self.free(node, resource), allocatable) if allocatable > 0 else 0

        return min((of(r) for r in ("cpu", "memory", "disk") if r in node["has"]), default=1)

    def cost(self, node, workload):
        return {
            "binpack": lambda: self.free(node, "memory"),
            "spread": lambda: len(self.on(node, "reserved", "running")),
            "manual": lambda: 0,
            "least-loaded": lambda: -self.headroom(node),
            "score": lambda: -self.score(node, workload),
            "most-cpu": lambda: -self.free(node, "cpu"),
        }[self.strategy]()

    def device(self, node, share):
        return min((free, i) for i, free in enumerate(self.devices(node)) if free >= share)[1]

    def gpus(self, node, gpu):
        if 0 < gpu < 1000:
            return (self.device(node, gpu),)
        return tuple(i for i, free in enumerate(self.devices(node)) if free == 1000)[: gpu // 1000]

    def learn(self, placed):
        """A booking is there to stay."""

    def book(self, workload, state="reserved", on=None):
        """Place it, and return it with where it went. None if it fits nowhere, or not `on` that node."""
        nodes = self.candidates(workload) if on is None else [self.nodes[on]]
        nodes = [node for node in nodes if on is None or self.verdict(node, workload) == "fits"]
        node = min(nodes, key=lambda n: self.cost(n, workload), default=None)
        if node is None:
            return None
        gpu = self.gpu_wanted(node, workload)
        gpus = self.gpus(node, gpu)
        where = {"on": node["name"], "state": state, "gpus": gpus, "share": min(gpu, 1000)}
        self.placed[workload["tenant"], workload["name"]] = workload | where
        return workload | where

    def refusal(self, workload):
        """The code, the count for each reason, and whether it is retryable."""
        reasons = Counter(self.verdict(node, workload) for node in self.nodes.values())
        available = set(reasons) - {"tenancy", "health"}
        if not available:
            code = "no_dedicated_nodes" if self.tenancy(workload) == "dedicated" else "no_nodes"
        elif available <= set(MATCHING):
            code = "no_match"
        else:
            code = "throttled" if "max_starting" in available else "insufficient_resources"
        retryable = any(
            set(self.fixed_failures(node, workload)) <= {"health"}
            and not self.shortage(node, workload, empty=True)
            and all(
                self.domain(node, rule[1]) for rule in workload["affinity"] + workload["spread"]
            )
            for node in self.nodes.values()
        )
        return code, dict(reasons), retryable
