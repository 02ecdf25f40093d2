"""Kubernetes objects in one line each, for `FullCluster.add` or for a listing in a file.

Keywords in camelCase go into the object as they are.
"""

HOST = "kubernetes.io/hostname"
CSI_DRIVER, GPU_DRIVER = "csi.example.com", "gpu.example.com"
NO_PROVISIONER = "kubernetes.io/no-provisioner"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
STORAGE, DEVICES = "storage.k8s.io/v1", "resource.k8s.io/v1"
COSCHEDULING, VOLCANO = "scheduling.x-k8s.io/v1alpha1", "scheduling.volcano.sh/v1beta1"
LEADER_WORKER = "leaderworkerset.x-k8s.io/v1"


def present(**fields):
    return {key: value for key, value in fields.items() if value is not None}


def item(version, kind, name, namespace=None, labels=None, annotations=None, **fields):
    metadata = present(name=name, namespace=namespace, labels=labels, annotations=annotations)
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | present(**fields)


def node_selector(labels):
    """Of nodes with all these labels. A list gives several values of which any will do."""
    rules = [
        {"key": key, "operator": "In", "values": [value] if isinstance(value, str) else value}
        for key, value in labels.items()
    ]
    return {"nodeSelectorTerms": [{"matchExpressions": rules}]}


# Volumes


def storage_class(name, provisioner=CSI_DRIVER, mode="WaitForFirstConsumer", only=None, **fields):
    """`only`: the labels, each with a list of values, of the nodes where it can provision."""
    if only:
        rules = [{"key": key, "values": values} for key, values in only.items()]
        fields["allowedTopologies"] = [{"matchLabelExpressions": rules}]
    fields |= {"provisioner": provisioner, "volumeBindingMode": mode}
    return item(STORAGE, "StorageClass", name, **fields)


def volume(
    name,
    of_class="",
    size="1Gi",
    on=None,
    modes=("ReadWriteOnce",),
    driver=CSI_DRIVER,
    labels=None,
    **spec,
):
    """`on`: the labels of the nodes that reach it."""
    spec = (
        present(
            storageClassName=of_class,
            capacity={"storage": size},
            accessModes=list(modes),
            csi={"driver": driver, "volumeHandle": name},
            nodeAffinity=on and {"required": node_selector(on)},
        )
        | spec
    )
    return item("v1", "PersistentVolume", name, labels=labels, spec=spec)


def volume_claim(
    name,
    of_class="",
    size="1Gi",
    modes=("ReadWriteOnce",),
    namespace="default",
    annotations=None,
    **spec,
):
    spec |= {
        "storageClassName": of_class,
        "accessModes": list(modes),
        "resources": {"requests": {"storage": size}},
    }
    return item("v1", "PersistentVolumeClaim", name, namespace, None, annotations, spec=spec)


def mounts(*claims):
    """A pod's `volumes`."""
    return [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]


def ephemeral(name, *claim, **spec):
    """One of a pod's `volumes`, from the arguments of `volume_claim`."""
    template = {"spec": volume_claim(name, *claim, **spec)["spec"]}
    return {"name": name, "ephemeral": {"volumeClaimTemplate": template}}


def csi_node(node, limit=None, driver=CSI_DRIVER):
    allocatable = None if limit is None else {"count": limit}
    drivers = [present(name=driver, nodeID=node, allocatable=allocatable)]
    return item(STORAGE, "CSINode", node, spec={"drivers": drivers})


def csi_driver(name=CSI_DRIVER, reports_capacity=True):
    return item(STORAGE, "CSIDriver", name, spec={"storageCapacity": reports_capacity})


def storage_capacity(name, of_class, size, on, namespace="default", **fields):
    """`on`: the labels of the nodes that it serves. With `None` it serves no node."""
    topology = None if on is None else {"matchLabels": on}
    fields |= {"storageClassName": of_class, "capacity": size, "nodeTopology": topology}
    return item(STORAGE, "CSIStorageCapacity", name, namespace, **fields)


# Devices


def _selectors(expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name="gpu", *cel, **spec):
    """With no expression, of every device of `GPU_DRIVER`."""
    spec["selectors"] = _selectors(cel or [f'device.driver == "{GPU_DRIVER}"'])
    return item(DEVICES, "DeviceClass", name, spec=spec)


def device(name, attributes=None, capacity=None, **fields):
    """Give a version as `{"version": "8.0.0"}`, and a capacity with a policy in full."""
    kinds = {bool: "bool", int: "int", str: "string"}
    fields["attributes"] = {
        key: value if isinstance(value, dict) else {kinds[type(value)]: value}
        for key, value in (attributes or {}).items()
    }
    fields["capacity"] = {
        key: value if isinstance(value, dict) else {"value": value}
        for key, value in (capacity or {}).items()
    }
    return {"name": name} | fields


def resource_slice(name, devices, node=None, driver=GPU_DRIVER, **spec):
    """A pool of its own, unless `pool` is given. Without `node`, give `allNodes` or `nodeSelector`."""
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = present(driver=driver, pool=pool, nodeName=node, devices=list(devices)) | spec
    return item(DEVICES, "ResourceSlice", name, spec=spec)


def request(name="gpu", of_class="gpu", *cel, **fields):
    """With `count=2`, `allocationMode="All"`, `capacity={"requests": ...}` and the like."""
    exactly = {"deviceClassName": of_class, "selectors": _selectors(cel)} | fields
    return {"name": name, "exactly": exactly}


def first_available(name, *requests):
    alternatives = [{"name": request["name"]} | request["exactly"] for request in requests]
    return {"name": name, "firstAvailable": alternatives}


def resource_claim(name, *requests, namespace="default", **devices):
    """With no request, of one device of the class `gpu`."""
    devices["requests"] = list(requests or [request()])
    return item(DEVICES, "ResourceClaim", name, namespace, spec={"devices": devices})


def claim_template(name, *requests, namespace="default", **devices):
    spec = {"spec": resource_claim(name, *requests, **devices)["spec"]}
    return item(DEVICES, "ResourceClaimTemplate", name, namespace, spec=spec)


def claims(*names, templates=()):
    """A pod's `resourceClaims`."""
    named = [{"name": name, "resourceClaimName": name} for name in names]
    return named + [{"name": name, "resourceClaimTemplateName": name} for name in templates]


# Priorities and gangs


def priority_class(name, value, **fields):
    return item("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def disruption_budget(name, labels, namespace="default", **spec):
    """With `minAvailable` or `maxUnavailable`."""
    spec["selector"] = {"matchLabels": labels}
    return item("policy/v1", "PodDisruptionBudget", name, namespace, spec=spec)


def pod_group(name, size, version=COSCHEDULING, namespace="default", annotations=None, **spec):
    spec["minMember"] = size
    return item(version, "PodGroup", name, namespace, None, annotations, spec=spec)


def leader_worker_set(name, size, worker, leader=None, namespace="default", **spec):
    """`worker` and `leader` are the specs of pods. No controller runs, so a test makes the pods."""
    spec["leaderWorkerTemplate"] = present(
        size=size, workerTemplate={"spec": worker}, leaderTemplate=leader and {"spec": leader}
    )
    return item(LEADER_WORKER, "LeaderWorkerSet", name, namespace, spec=spec)
