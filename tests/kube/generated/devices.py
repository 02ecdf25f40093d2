"""Random devices, and the resource claims of pods.

No selector can fail to evaluate. There kube-scheduler gives up on the pod, and Moorage only on the node.

With consumable capacity on, kube-scheduler 1.34 checks the nth device of a request against the capacity
of the nth device of its slice, and panics if there is none. So where GPUs can be shared, each device
has a slice of its own and each request is for one device. Other clusters are judged with the gate off.
"""

from tests.kube import objects as new
from tests.kube.generated.draft import CLUSTER, ZONES
from tests.kube.objects import GPU_DRIVER

OWN = f'device.attributes["{GPU_DRIVER}"]'
MEMORY = f'device.capacity["{GPU_DRIVER}"].memory'
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
GIB_OF = {"h100": 80, "a100": 40, "l4": 24}
IS_GPU = f'device.driver == "{GPU_DRIVER}"'
IS_NIC = 'device.driver.endsWith("-nic.example.com")'
IS_LARGE = f"{MEMORY}.compareTo(quantity('40Gi')) >= 0"


def _version(device):
    return tuple(map(int, device["driverVersion"].split(".")))


# Each expression with its feature, and with its meaning in Python, by which an allocation is audited.
SELECTORS = {
    f'{OWN}.model == "h100"': ("attribute", lambda d: d["model"] == "h100"),
    f'{OWN}.model in ["a100", "l4"]': ("attribute", lambda d: d["model"] != "h100"),
    f'{OWN}.model.matches("^[ah]1")': ("attribute", lambda d: d["model"] != "l4"),
    f'{OWN}.numa < 1 || {OWN}.model.startsWith("l")': (
        "attribute",
        lambda d: d["numa"] == 0 or d["model"] == "l4",
    ),
    IS_LARGE: ("quantity", lambda d: d["model"] != "l4"),
    f"{MEMORY}.isGreaterThan(quantity('42G'))": ("quantity", lambda d: d["model"] != "l4"),
    f"{MEMORY}.isLessThan(quantity('80Gi'))": ("quantity", lambda d: d["model"] != "h100"),
    f"{OWN}.driverVersion.isGreaterThan(semver('9.2.0'))": (
        "semver",
        lambda d: _version(d) > (9, 2, 0),
    ),
    f"{OWN}.driverVersion.compareTo(semver('9.10.0')) <= 0": (
        "semver",
        lambda d: _version(d) <= (9, 10, 0),
    ),
    f"{OWN}.driverVersion.major() == 9": ("semver", lambda d: _version(d)[0] == 9),
    f"has({OWN}.nvlink) && {OWN}.nvlink": ("has", lambda d: d.get("nvlink", False)),
    f'!("nvlink" in {OWN})': ("has", lambda d: "nvlink" not in d),
    'has(device.attributes["resource.kubernetes.io"].pcieRoot)': ("has", lambda d: PCIE_ROOT in d),
    f"{OWN}.?nvlink.orValue(true)": ("optional", lambda d: d.get("nvlink", True)),
    'device.attributes["none.example.com"].?size.orValue(0) == 0': ("optional", lambda d: True),
    f'cel.bind(g, {OWN}, g.numa == 1 && g.model != "l4")': (
        "bind",
        lambda d: d["numa"] == 1 and d["model"] != "l4",
    ),
}
MEANINGS = {expression: meaning for expression, (_, meaning) in SELECTORS.items()} | {
    IS_GPU: lambda d: d["driver"] == GPU_DRIVER,
    IS_NIC: lambda d: d["driver"] != GPU_DRIVER,
}


class Devices:
    """GPUs on nodes and in a zone, and NICs that every node reaches."""

    def __init__(self, scope):
        self._scope = scope
        self._percent_shared = scope.choice([50, 100]) if scope.has_shares else 0
        self._claims = {namespace: [] for namespace in scope.namespaces}  # with their features
        self._nic_driver = scope.named("nic.example.com")

    def objects(self):
        scope = self._scope
        yield new.device_class(scope.named("gpu"), IS_GPU)
        yield new.device_class(scope.named("large"), IS_GPU, IS_LARGE)
        yield new.device_class(scope.named("nic"), IS_NIC, f'device.driver == "{self._nic_driver}"')
        for node in scope.nodes:
            yield from self._pool(node, scope.choice([0, 1, 2, 2, 4, 4, 6]), nodeName=node)
        if scope.chance(35):
            zones = new.node_selector({scope.zone_key: scope.some(ZONES)})
            yield from self._pool(scope.named("fabric"), scope.randint(1, 3), nodeSelector=zones)
        nics = [
            new.device(f"nic-{n}", {PCIE_ROOT: f"pci{n % 2}"}) for n in range(scope.randint(1, 3))
        ]
        # Rarely of all nodes, since then every other small cluster has to look through them.
        own = {"nodeSelector": new.node_selector({CLUSTER: scope.name})}
        where = {"allNodes": True} if scope.chance(15) else own
        yield from self._slices(scope.named("nics"), nics, driver=self._nic_driver, **where)

    def _slices(self, name, devices, **spec):
        parts = [devices]
        if len(devices) > 1 and self._scope.has_shares:
            parts = [[device] for device in devices]
        elif len(devices) > 1 and self._scope.chance(25):
            parts = [devices[:1], devices[1:]]
        pool = {"name": name, "generation": 2, "resourceSliceCount": len(parts)}
        for index, part in enumerate(parts):
            yield new.resource_slice(f"{name}-{index}", part, pool=pool, **spec)

    def _pool(self, name, count, **where):
        scope = self._scope
        models = scope.some(list(GIB_OF))
        count = min(count, 2) if scope.has_shares else count  # or they would never fill up
        gpus = [self._gpu(f"gpu-{index}", scope.choice(models)) for index in range(count)]
        yield from self._slices(name, gpus, **where)
        if scope.chance(15):
            outdated = {"name": name, "generation": 1, "resourceSliceCount": 1}
            yield new.resource_slice(
                f"{name}-old", [self._gpu("old", "h100")], pool=outdated, **where
            )

    def _gpu(self, name, model):
        scope = self._scope
        attributes = new.present(
            model=model,
            numa=scope.randint(0, 1),
            driverVersion={"version": scope.choice(["9.2.0", "9.10.0", "10.0.1"])},
            nvlink=scope.choice([None, True, True, False]),
            **{PCIE_ROOT: scope.choice([None, "pci0", "pci0", "pci1"])},
        )
        memory = {"value": f"{GIB_OF[model]}Gi"}
        if not scope.chance(self._percent_shared):
            return new.device(name, attributes, {"memory": memory})
        policies = [
            None,
            {"default": "8Gi", "validRange": {"min": "8Gi", "step": "8Gi"}},
            {"default": "4Gi", "validRange": {"min": "4Gi", "max": "20Gi"}},
            {"default": "10Gi", "validValues": ["10Gi", "20Gi"]},
        ]
        memory |= new.present(requestPolicy=scope.choice(policies))
        return new.device(name, attributes, {"memory": memory}, allowMultipleAllocations=True)

    def add_to(self, pod):
        scope, entries = self._scope, pod.spec.setdefault("resourceClaims", [])
        earlier = self._claims[pod.namespace]
        unused = list(earlier)
        for index in range(scope.choice([1, 1, 1, 1, 2])):
            name = f"{pod.name}-d{index}"
            if unused and scope.chance(30):
                name, features = unused.pop(scope.randrange(len(unused)))
                pod.features.add("devices: shared claim")
                entries += new.claims(name)
            elif scope.chance(50):
                template, features = self._claim(new.claim_template, name, pod.namespace)
                pod.features.add("devices: template")
                pod.needs.append(template)
                entries += new.claims(templates=[name])
            else:
                claim, features = self._claim(new.resource_claim, name, pod.namespace)
                earlier.append((name, features))
                pod.needs.append(claim)
                entries += new.claims(name)
            pod.features |= {f"devices: {feature}" for feature in features}
        if len(entries) > 1:
            pod.features.add("devices: several claims")
        if scope.has_shares:
            pod.features.add("devices: among shareable GPUs")

    def _claim(self, build, name, namespace):
        scope, features, requests, constraints = self._scope, set(), [], []
        # All devices that fail a constraint are an error to kube-scheduler, as a selector's is.
        is_matched = scope.chance(20)
        for index in range(scope.choice([1, 2] if is_matched else [1, 1, 1, 2])):
            if scope.chance(18):
                features.add("firstAvailable")
                choices = [
                    self._request(f"s{n}", features, is_matched) for n in range(scope.randint(2, 3))
                ]
                requests.append(new.first_available(f"r{index}", *choices))
            else:
                requests.append(self._request(f"r{index}", features, is_matched))
        if is_matched:
            features.add("matchAttribute")
            attribute = scope.choice([f"{GPU_DRIVER}/numa", f"{GPU_DRIVER}/model", PCIE_ROOT])
            only = ["r0"] if scope.chance(25) else None
            constraints.append(new.present(matchAttribute=attribute, requests=only))
        return build(name, *requests, namespace=namespace, constraints=constraints), features

    def _request(self, name, features, is_matched):
        scope, fields = self._scope, {}
        kind = scope.choices(["gpu", "large", "nic", "missing"], [70, 17, 12, 1])[0]
        if not (scope.has_shares or is_matched) and scope.chance(12):
            features.add("All")
            fields["allocationMode"] = "All"
        elif not scope.has_shares and scope.chance(50 if is_matched else 22):
            features.add("count")
            fields["count"] = scope.choice([2, 2, 2, 3])
        if kind in ("nic", "missing"):
            features.add("network-attached" if kind == "nic" else "missing class")
            return new.request(name, scope.named(kind), **fields)
        if scope.has_shares and scope.chance(65):
            features.add("capacity request")
            fields["capacity"] = {"requests": {"memory": f"{scope.choice([3, 10, 12, 20, 30])}Gi"}}
        expressions = scope.sample(list(SELECTORS), scope.choice([0, 0, 1, 1, 1, 2]))
        features.update(f"CEL {SELECTORS[expression][0]}" for expression in expressions)
        return new.request(name, scope.named(kind), *expressions, **fields)
