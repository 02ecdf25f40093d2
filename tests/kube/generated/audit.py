"""Checks the volumes and devices that a bound pod was given. The API server checks none of this."""

from collections import Counter

from tests.kube.generated.devices import MEANINGS
from tests.kube.objects import GPU_DRIVER

_UNITS = {"Gi": 2**30, "Mi": 2**20, "Ki": 2**10, "": 1}


def _bytes(quantity):
    number = quantity.rstrip("GMKi")
    return int(number) * _UNITS[quantity[len(number) :]]


def _selects(selector, node):
    """The generators, and an allocation, use no operator but `In`."""
    own = node["metadata"]
    values = own["labels"] | {"metadata.name": own["name"]}
    return selector is None or any(
        all(values.get(rule["key"]) in rule["values"] for rules in term.values() for rule in rules)
        for term in selector["nodeSelectorTerms"]
    )


def faults(objects, pod):
    node = objects["Node", pod["spec"]["nodeName"]]
    for claim in objects.volume_claims(pod):
        yield from (f"{claim['metadata']['name']} {f}" for f in _of_volume(objects, claim, node))
    devices = _devices(objects)
    for claim in objects.resource_claims(pod):
        found = _of_resource_claim(objects, devices, claim, pod, node)
        yield from (f"{claim['metadata']['name']} {fault}" for fault in found)
    yield from _overbooked(objects, devices)


def _of_volume(objects, claim, node):
    asked = claim["spec"]
    if not asked.get("volumeName"):
        yield "is unbound"
        return
    volume = objects["PersistentVolume", asked["volumeName"]]
    if not _is_within_reach(volume, node):
        yield "has a volume that the node cannot reach"
    if not _is_asked_for(volume, asked):
        yield "has a volume that it did not ask for"


def has_rival_claims(objects, pod, node):
    """Whether one claim may take the volume that another needs, though it had a choice."""
    free = [
        volume
        for volume in objects.of_kind("PersistentVolume")
        if "claimRef" not in volume["spec"] and _is_within_reach(volume, node)
    ]
    choices = [
        {volume["metadata"]["name"] for volume in free if _is_asked_for(volume, claim["spec"])}
        for claim in objects.volume_claims(pod)
        if not claim["spec"].get("volumeName")
    ]
    return any(one & other and one - other for one in choices for other in choices)


def lacks_gpus(objects, node):
    """Whether its pods were bound with more GPUs than its device plugin offers."""
    pods = (pod["spec"] for pod in objects.of_kind("Pod") if pod["spec"].get("nodeName") == node)
    limits = (
        own["resources"].get("limits", {})
        for spec in pods
        for own in spec["containers"] + spec.get("initContainers", [])
    )
    offered = objects["Node", node]["status"]["allocatable"].get("nvidia.com/gpu", 0)
    return sum(int(own.get("nvidia.com/gpu", 0)) for own in limits) > int(offered)


def _is_within_reach(volume, node):
    return _selects(volume["spec"].get("nodeAffinity", {}).get("required"), node)


def _is_asked_for(volume, asked):
    given, labels = volume["spec"], volume["metadata"].get("labels", {})
    return (
        all(given[key] == asked[key] for key in ("storageClassName", "volumeMode"))
        and _bytes(given["capacity"]["storage"])
        >= _bytes(asked["resources"]["requests"]["storage"])
        and set(given["accessModes"]) >= set(asked["accessModes"])
        and labels.items() >= asked.get("selector", {}).get("matchLabels", {}).items()
    )


def _devices(objects):
    """Each with its slice's spec, and with its attributes as `MEANINGS` reads them."""
    found = {}
    for spec in (item["spec"] for item in objects.of_kind("ResourceSlice")):
        for device in spec.get("devices") or ():
            if device["name"] != "old":
                values = {key: next(iter(v.values())) for key, v in device["attributes"].items()}
                where = {"slice": spec, "values": values | {"driver": spec["driver"]}}
                found[spec["pool"]["name"], device["name"]] = device | where
    return found


def _of_resource_claim(objects, devices, claim, pod, node):
    status, wanted = claim["status"], claim["spec"]["devices"]
    if pod["metadata"]["uid"] not in (user["uid"] for user in status.get("reservedFor", ())):
        yield "is not reserved for the pod"
        return
    results = status["allocation"]["devices"]["results"]
    if any((result["pool"], result["device"]) not in devices for result in results):
        yield "has a device that is not on offer"
        return
    given = [(result, devices[result["pool"], result["device"]]) for result in results]
    for other in objects.of_kind("Node"):
        reaches = all(_reaches(other, device["slice"]) for _, device in given)
        if _selects(status["allocation"].get("nodeSelector"), other) != reaches:
            yield f"has a nodeSelector that is wrong about {other['metadata']['name']}"
        if other is node and not reaches:
            yield "has a device that the node cannot reach"
    for request in wanted["requests"]:
        yield from _of_request(objects, request, given)
    for rule in wanted.get("constraints", ()):
        name = rule["matchAttribute"].removeprefix(f"{GPU_DRIVER}/")
        values = {
            device["values"].get(name)
            for result, device in given
            if "requests" not in rule or result["request"].split("/")[0] in rule["requests"]
        }
        if len(values) > 1 or None in values:
            yield f"has devices that differ in {name}"


def _reaches(node, slice_spec):
    name = node["metadata"]["name"]
    return slice_spec.get("nodeName", name) == name and _selects(
        slice_spec.get("nodeSelector"), node
    )


def _of_request(objects, request, given):
    name = request["name"]
    choices = {f"{name}/{choice['name']}": choice for choice in request.get("firstAvailable", ())}
    choices = choices or {name: request["exactly"]}
    own = [(result, device) for result, device in given if result["request"] in choices]
    if len({result["request"] for result, _ in own}) != 1:
        yield f"has no devices for {name}, or those of two alternatives"
        return
    asked = choices[own[0][0]["request"]]
    if len(own) != asked.get("count", len(own)):
        yield f"has {len(own)} devices for {name}"
    of_class = objects["DeviceClass", asked["deviceClassName"]]["spec"]["selectors"]
    expressions = [
        selector["cel"]["expression"] for selector in of_class + asked.get("selectors", [])
    ]
    least = _bytes(asked.get("capacity", {}).get("requests", {}).get("memory", "0"))
    for result, device in own:
        if not all(MEANINGS[text](device["values"]) for text in expressions if text in MEANINGS):
            yield f"has {device['name']}, which {name} does not select"
        elif least and _memory_taken(result, device) < least:
            yield f"has too little of {device['name']}"


def _memory_taken(result, device):
    if device.get("allowMultipleAllocations"):
        return _bytes(result["consumedCapacity"]["memory"])
    return _memory(device)


def _memory(device):
    """A device with no capacity counts as 1, and is taken whole."""
    return _bytes(device.get("capacity", {}).get("memory", {"value": "1"})["value"])


def _overbooked(objects, devices):
    taken = Counter()
    for claim in objects.of_kind("ResourceClaim"):
        for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", ()):
            if (key := (result["pool"], result["device"])) in devices:
                taken[key] += _memory_taken(result, devices[key])
    for key, amount in taken.items():
        if amount > _memory(devices[key]):
            yield f"{'/'.join(key)} is overbooked"
