"""What must hold after a fault, judged from the API server's objects alone, with none of Moorage's code."""

from collections import Counter, defaultdict

from tests.kube.objects import HOST

GROUP, SIZE = "kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/pod-group-total-count"
POD_GROUP, WITHIN = "scheduling.x-k8s.io/pod-group", "kueue.x-k8s.io/podset-required-topology"
LWS = "leaderworkerset.sigs.k8s.io/"
KINDS = (
    "Pod",
    "Node",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "ResourceClaim",
    "ResourceSlice",
    "PodGroup",
)


class Objects:
    """Those of one case. Each attribute is by name."""

    def __init__(self, items):
        by_kind = defaultdict(dict)
        for item in items:
            by_kind[item["kind"]][item["metadata"]["name"]] = item
        self.pods, self.nodes, self.volumes, self.volume_claims, *rest = map(
            by_kind.__getitem__, KINDS
        )
        self.claims, self.slices, self.groups = rest
        self.bound = {name: pod for name, pod in self.pods.items() if node_of(pod)}

    def claims_of(self, pod):
        made = pod.get("status", {}).get("resourceClaimStatuses", [])
        names = (
            own.get("resourceClaimName") for own in pod["spec"].get("resourceClaims", []) + made
        )
        return [self.claims[name] for name in names if name in self.claims]

    def devices_of(self, pod):
        return {_device(result) for claim in self.claims_of(pod) for result in _results(claim)}

    def is_overfull(self, node, pods):
        room = int(self.nodes[node]["status"]["allocatable"]["cpu"])
        return sum(_cpu(pod) for pod in pods if node_of(pod) == node) > room


def node_of(pod):
    return pod["spec"].get("nodeName")


def condition(pod, kind):
    return next((c for c in pod.get("status", {}).get("conditions", ()) if c["type"] == kind), {})


def violations(before, now, *, is_over=True):
    """Until it `is_over`, only what may not be so even for a moment. Every gang must have had room."""
    found = [*_of_nodes(now), *_of_volumes(now), *_of_devices(now)]
    if is_over:
        found += [*_of_gangs(now), *_of_evictions(before, now), *_left_behind(now)]
    return found


def _of_nodes(now):
    for node in now.nodes:
        if now.is_overfull(node, now.bound.values()):
            yield f"the node {node} is booked twice"


def _of_volumes(now):
    users = defaultdict(set)
    for name, claim in now.volume_claims.items():
        users[claim["spec"].get("volumeName")].add(name)
    for name, volume in now.volumes.items():
        if len((users[name] | {volume["spec"].get("claimRef", {}).get("name")}) - {None}) > 1:
            yield f"the volume {name} is booked twice"
    kept = Counter(own["spec"].get("claimRef", {}).get("name") for own in now.volumes.values())
    yield from (f"the claim {name} has two volumes" for name in kept if name and kept[name] > 1)
    for name, pod in now.bound.items():
        for mount in pod["spec"].get("volumes", ()):
            claim = now.volume_claims[mount["persistentVolumeClaim"]["claimName"]]
            volume = now.volumes.get(claim["spec"].get("volumeName"))
            if not (volume and _reaches(volume["spec"]["nodeAffinity"]["required"], pod)):
                yield f"{name} is bound without its volume"


def _of_devices(now):
    takes = defaultdict(list)
    for result in (result for claim in now.claims.values() for result in _results(claim)):
        takes[_device(result)].append(result.get("consumedCapacity"))
    for own in (own["spec"] for own in now.slices.values()):
        for device in own["devices"]:
            shares = takes[own["pool"]["name"], device["name"]]
            if len(shares) > 1 and (
                None in shares
                or any(
                    sum(int(share[key]) for share in shares) > int(whole["value"])
                    for key, whole in device["capacity"].items()
                )
            ):
                yield f"the device {device['name']} is booked twice"
    for name, pod in now.bound.items():
        for claim in now.claims_of(pod):
            is_there = _results(claim) and _reaches(
                claim["status"]["allocation"]["nodeSelector"], pod
            )
            if not (is_there and name in _consumers(claim)):
                yield f"{name} is bound without its device"


def _of_gangs(now):
    for name, pods in _gangs(now.bound.values()).items():
        said = pods[0]["metadata"].get("annotations", {})
        size = said.get(SIZE) or said.get(f"{LWS}size") or now.groups[name]["spec"]["minMember"]
        if len(pods) < int(size):
            yield f"the gang {name} is partly bound"
        labels = (now.nodes[node_of(pod)]["metadata"]["labels"] for pod in pods)
        if len({own.get(said.get(WITHIN)) for own in labels}) > 1:
            yield f"the gang {name} is in two domains"


def _of_evictions(before, now):
    """A pod, or a gang, was needed if it could not be put back beside the pods that had a right to stay."""
    gone = [pod for name, pod in before.pods.items() if name not in now.pods]
    for unit in [*_gangs(gone).values(), *([pod] for pod in gone if not _gang_of(pod))]:
        staying = [
            pod
            for name, pod in now.bound.items()
            if name in before.bound or pod["spec"]["priority"] > unit[0]["spec"]["priority"]
        ]
        taken = {device for pod in staying for device in now.devices_of(pod)}
        if not any(
            now.is_overfull(node_of(pod), staying + unit) or before.devices_of(pod) & taken
            for pod in filter(node_of, unit)
        ):
            yield f"{unit[0]['metadata']['name']} was evicted for nothing"


def _left_behind(now):
    for name, pod in now.pods.items():
        if condition(pod, "DisruptionTarget").get("status") == "True":
            yield f"{name} is still marked as a victim"
    for name, claim in now.claims.items():
        if _results(claim) and not (_consumers(claim) and _consumers(claim) <= now.bound.keys()):
            yield f"the claim {name} keeps a device for a pod that has no node"


def _gang_of(pod):
    labels = pod["metadata"].get("labels", {})
    return labels.get(GROUP) or labels.get(POD_GROUP) or labels.get(f"{LWS}group-key")


def _gangs(pods):
    gangs = defaultdict(list)
    for pod in filter(_gang_of, pods):
        gangs[_gang_of(pod)].append(pod)
    return gangs


def _reaches(selector, pod):
    """Of a selector of one node, by its name or its host name."""
    (term,) = selector["nodeSelectorTerms"]
    (rule,) = term.get("matchFields") or term["matchExpressions"]
    assert rule["key"] in (HOST, "metadata.name")
    return node_of(pod) in rule["values"]


def _results(claim):
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def _consumers(claim):
    return {own["name"] for own in claim["status"].get("reservedFor", ())}


def _device(result):
    return result["pool"], result["device"]


def _cpu(pod):
    return sum(int(own["resources"]["limits"]["cpu"]) for own in pod["spec"]["containers"])
