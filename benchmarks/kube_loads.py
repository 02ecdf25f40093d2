"""The objects of the Kubernetes benchmarks. A load is what the cluster has, and the pods that wait."""

import uuid

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
ZONES, APPS = 3, 10
DEVICES, DRIVER = "resource.k8s.io/v1", "gpu.nvidia.com"
PRIORITIES = {"low": 100, "normal": 1_000, "high": 10_000}
MACHINE = {"cpu": "64", "memory": "512Gi"}
SMALL = {"cpu": "100m", "memory": "128Mi"}


def item(version, kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | fields


def node(name, room, labels=None):
    status = {
        "allocatable": room | {"pods": "110"},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return item("v1", "Node", name, {HOST: name} | (labels or {}), status=status)


def pod(name, wanted, labels=None, **spec):
    resources = {"limits": wanted}
    if claims := spec.get("resourceClaims"):
        resources["claims"] = [{"name": claim["name"]} for claim in claims]
    container = {"name": "c", "image": "none", "resources": resources}
    return item("v1", "Pod", name, labels, spec={"containers": [container]} | spec)


def zoned_nodes(count, room=MACHINE):
    return [node(f"n{i}", room, {ZONE: f"z{i % ZONES}"}) for i in range(count)]


def priority_classes():
    return [
        item("scheduling.k8s.io/v1", "PriorityClass", name, value=value)
        for name, value in PRIORITIES.items()
    ]


def plain_fleet(nodes=5_000, pods=3_000):
    machines = [node(f"n{i}", MACHINE) for i in range(nodes)]
    return machines, [pod(f"p{i}", SMALL) for i in range(pods)]


def soft_rules(nodes, pods):
    """The replicas of `APPS` apps, in turn. Each would be spread over zones, and alone on its node."""

    def replica(i):
        labels = {"app": f"app{i % APPS}"}
        peers = {"labelSelector": {"matchLabels": labels}}
        spread = peers | {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
        apart = {"weight": 100, "podAffinityTerm": peers | {"topologyKey": HOST}}
        affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
        return pod(f"p{i}", SMALL, labels, topologySpreadConstraints=[spread], affinity=affinity)

    return zoned_nodes(nodes), [replica(i) for i in range(pods)]


def resource_claims(nodes, pods):
    """Each pod has a claim for one GPU of at least 64 GiB. One node in four has smaller GPUs."""

    def gpu(machine, index):
        is_small = machine % 4 == 3
        strings = {
            "type": "gpu",
            "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{machine}.{index}')}",
            "brand": "Nvidia",
            "productName": "NVIDIA A100-SXM4-40GB" if is_small else "NVIDIA H100 80GB HBM3",
            "architecture": "Ampere" if is_small else "Hopper",
            "pcieBusID": f"0000:{0x18 + 0x10 * index:02x}:00.0",
            "resource.kubernetes.io/pcieRoot": f"pci0000:{0x10 + 0x20 * (index // 2):02x}",
        }
        versions = {
            "cudaComputeCapability": "8.0.0" if is_small else "9.0.0",
            "driverVersion": "570.133.20",
            "cudaDriverVersion": "12.8.0",
        }
        attributes = {key: {"string": value} for key, value in strings.items()}
        attributes |= {key: {"version": value} for key, value in versions.items()}
        capacity = {"memory": {"value": "40Gi" if is_small else "80Gi"}}
        return {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity}

    def resource_slice(i):
        pool = {"name": f"n{i}", "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": f"n{i}", "pool": pool}
        spec["devices"] = [gpu(i, index) for index in range(8)]
        return item(DEVICES, "ResourceSlice", f"n{i}", spec=spec)

    def selecting(expression):
        return {"selectors": [{"cel": {"expression": expression}}]}

    is_gpu = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
    is_large = f"device.capacity['{DRIVER}'].memory.compareTo(quantity('64Gi')) >= 0"
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu"} | selecting(is_large)}
    claim = {"devices": {"requests": [request]}}
    return [
        item(DEVICES, "DeviceClass", "gpu", spec=selecting(is_gpu)),
        *zoned_nodes(nodes),
        *map(resource_slice, range(nodes)),
        *(item(DEVICES, "ResourceClaim", f"p{i}", spec=claim) for i in range(pods)),
    ], [
        pod(f"p{i}", SMALL, resourceClaims=[{"name": "gpu", "resourceClaimName": f"p{i}"}])
        for i in range(pods)
    ]


def volume_claims(nodes, pods):
    """Each pod has an unbound claim. There are as many volumes, each within reach of one zone."""
    disk = {"storageClassName": "disk", "accessModes": ["ReadWriteOnce"]}
    claim = disk | {"resources": {"requests": {"storage": "100Gi"}}}
    static = {
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }

    def volume(i):
        in_zone = {"key": ZONE, "operator": "In", "values": [f"z{i % ZONES}"]}
        spec = disk | {
            "capacity": {"storage": "100Gi"},
            "csi": {"driver": "disk.example.com", "volumeHandle": f"v{i}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}},
        }
        return item("v1", "PersistentVolume", f"v{i}", spec=spec)

    def mounting(name):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        return pod(name, SMALL, volumes=volumes)

    return [
        item("storage.k8s.io/v1", "StorageClass", "disk", **static),
        *zoned_nodes(nodes),
        *map(volume, range(pods)),
        *(item("v1", "PersistentVolumeClaim", f"p{i}", spec=claim) for i in range(pods)),
    ], [mounting(f"p{i}") for i in range(pods)]


def preemption(nodes, pods):
    """Two low pods fill each node. Of four that wait, three need one victim and the last needs two."""
    half = {"cpu": "32", "memory": "256Gi"}
    victims = [
        pod(f"low{i}", half, priorityClassName="low", nodeName=f"n{i // 2}")
        for i in range(2 * nodes)
    ]
    waiting = [
        pod(f"p{i}", MACHINE if i % 4 == 3 else half, priorityClassName="high") for i in range(pods)
    ]
    return [*priority_classes(), *zoned_nodes(nodes), *victims], waiting
