"""Random storage, and the volumes of pods."""

from tests.kube import objects as new
from tests.kube.generated.draft import CLUSTER, ZONES

ONCE, MANY, ONE_POD = "ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"


class Storage:
    """Four classes: `local` has only existing volumes, `dynamic` provisions and has a few too,
    `metered` reports its capacity, and `immediate` binds a claim only to a volume that is meant for it.
    """

    def __init__(self, scope):
        self._scope = scope
        self._drivers = {
            kind: scope.named(f"{kind}.example.com") for kind in ("dynamic", "metered")
        }
        self._claims = {namespace: [] for namespace in scope.namespaces}  # with their features
        self._has_topology = {kind: scope.chance(50) for kind in self._drivers}
        self._has_limits = scope.chance(60)

    def objects(self):
        scope = self._scope
        yield new.storage_class(scope.named("local"), new.NO_PROVISIONER)
        yield new.storage_class(scope.named("immediate"), self._drivers["dynamic"], "Immediate")
        for kind, driver in self._drivers.items():
            terms = [self._topology_term() for _ in range(scope.randint(1, 2))]
            terms = terms[:1] if terms[0] == terms[-1] else terms
            allowed = terms if self._has_topology[kind] else None
            yield new.storage_class(scope.named(kind), driver, allowedTopologies=allowed)
            yield new.csi_driver(driver, reports_capacity=kind == "metered")
        for index in range(scope.randint(1, 4)):
            yield self._capacity(index)
        # No two are of one size: kube-scheduler would take either, and its next claim may then fail.
        for size in scope.sample(range(1, 13), scope.randint(4, 8)):
            kind = "local" if scope.chance(80) else "dynamic"
            yield self._volume(scope.named(f"disk-{size}"), kind, size, self._offered_modes())
        for node in scope.nodes:
            if self._has_limits and scope.chance(85):
                yield self._csi_node(node)

    def _topology_term(self):
        labels = self._scope.somewhere() | self._scope.choice([{}, {}, {"disk": ["ssd"]}])
        rules = [{"key": key, "values": sorted(values)} for key, values in labels.items()]
        return {"matchLabelExpressions": rules}

    def _capacity(self, index):
        scope = self._scope
        node, zone = {new.HOST: scope.choice(scope.nodes)}, {scope.zone_key: scope.choice(ZONES)}
        return new.storage_capacity(
            f"room-{index}",
            scope.named("metered"),
            scope.choice([None, "2Gi", "5Gi", "20Gi", "20Gi"]),
            scope.choice([node, node, zone, zone, {CLUSTER: scope.name}, {}, None]),
            scope.namespaces[0],
            maximumVolumeSize=scope.choice([None, None, "3Gi", "8Gi"]),
        )

    def _offered_modes(self):
        return self._scope.choice([[ONCE], [ONCE], [ONCE, MANY], [ONCE, MANY], [ONE_POD]])

    def _volume(self, name, kind, size, modes, **spec):
        scope = self._scope
        spec.setdefault("volumeMode", "Block" if scope.chance(8) else "Filesystem")
        volume = new.volume(
            name,
            scope.named(kind),
            f"{size}Gi",
            scope.somewhere() if scope.chance(80) else None,
            modes,
            self._drivers["dynamic"],
            {"tier": scope.choice(["gold", "gold", "tin"])},
            **spec,
        )
        if "nodeAffinity" in volume["spec"]:
            terms = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
            if scope.chance(20):
                terms += new.node_selector(scope.somewhere())["nodeSelectorTerms"]
            if scope.chance(40):
                del volume["spec"]["csi"]
                volume["spec"]["local"] = {"path": f"/mnt/{name}"}
        return volume

    def _csi_node(self, node):
        limits = [None, 1, 1, 2, 3]
        drivers = [
            new.csi_node(node, self._scope.choice(limits), driver)["spec"]["drivers"][0]
            for driver in self._drivers.values()
        ]
        return new.csi_node(node) | {"spec": {"drivers": drivers}}

    def add_to(self, pod):
        scope, volumes = self._scope, pod.spec.setdefault("volumes", [])
        earlier = self._claims[pod.namespace]
        unused = list(earlier)
        for index in range(scope.choice([1, 1, 1, 2, 2, 3])):
            name = f"{pod.name}-v{index}"
            if unused and scope.chance(30):
                name, features = unused.pop(scope.randrange(len(unused)))
                pod.features.add("volumes: shared claim")
                volumes += new.mounts(name)
            elif scope.chance(25):
                claim, features = self._unbound_claim(name, pod.namespace)
                pod.features.add("volumes: ephemeral")
                template = {"volumeClaimTemplate": {"spec": claim["spec"]}}
                volumes.append({"name": f"v{index}", "ephemeral": template})
            else:
                objects, features = self._lasting_claim(name, pod.namespace)
                pod.needs += objects
                earlier.append((name, features))
                volumes += new.mounts(name)
            pod.features |= {f"volumes: {feature}" for feature in features}
        if len(volumes) > 1:
            pod.features.add("volumes: several")
        if self._has_limits:
            pod.features.add("volumes: under attach limits")

    def _lasting_claim(self, name, namespace):
        scope = self._scope
        if scope.chance(4):
            claim = new.volume_claim(name, scope.named("immediate"), namespace=namespace)
            return [claim], {"unbound Immediate"}
        if scope.chance(70):
            claim, features = self._unbound_claim(name, namespace)
            if "provisioned" in features and scope.chance(10):
                claim["metadata"]["annotations"] = {new.SELECTED_NODE: scope.choice(scope.nodes)}
                features.add("node already selected")
            return [claim], features
        modes, own = [scope.choice([ONCE, MANY, ONE_POD, ONE_POD])], scope.named(name)
        meant_for = {"namespace": namespace, "name": name}
        volume = self._volume(
            own, "immediate", 1, modes, claimRef=meant_for, volumeMode="Filesystem"
        )
        claim = new.volume_claim(name, scope.named("immediate"), "1Gi", modes, namespace)
        return [claim, volume], {"bound", *({ONE_POD} & {*modes})}

    def _unbound_claim(self, name, namespace):
        scope, spec = self._scope, {}
        kind = scope.choice(["local", "local", "dynamic", "dynamic", "metered"])
        features = {"existing" if kind == "local" else "provisioned"}
        mode = scope.choices([ONCE, MANY, ONE_POD], [6, 2, 1])[0]
        features |= {mode} - {ONCE}
        if kind == "metered":
            features.add("storage capacity")
        if self._has_topology.get(kind):
            features.add("allowedTopologies")
        if kind == "local" and scope.chance(25):
            spec["selector"] = {"matchLabels": {"tier": scope.choice(["gold", "tin"])}}
            features.add("selector")
        if scope.chance(6):
            spec["volumeMode"] = "Block"
            features.add("Block")
        size = f"{scope.choice([1, 1, 2, 3, 5, 8])}Gi"
        return new.volume_claim(name, scope.named(kind), size, [mode], namespace, **spec), features
