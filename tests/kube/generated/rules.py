"""Random nodes, and the ordinary rules of pods."""

from tests.kube.cluster import container
from tests.kube.generated.draft import CLUSTER, ZONES
from tests.kube.objects import HOST, item, present

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
EFFECTS = "NoSchedule", "NoExecute", "PreferNoSchedule"
APPS, DISKS = ("web", "db", "cache"), ("ssd", "hdd")


def namespaces(scope):
    return [
        item("v1", "Namespace", name, labels={scope.named("team"): team})
        for name, team in zip(scope.namespaces, "xy", strict=True)
    ]


def node(scope, name):
    labels = {CLUSTER: scope.name, HOST: name, scope.host_key: name}
    labels["generation"] = str(scope.randint(1, 4))
    if scope.chance(90):
        labels[scope.zone_key] = scope.choice(ZONES)
    if scope.chance(80):
        labels["disk"] = scope.choice(DISKS)
    room = {
        "cpu": scope.choice(["2", "3500m", "8"]),
        "memory": scope.choice(["4Gi", "8G", "16Gi"]),
        "ephemeral-storage": "10Gi",
        "pods": "2" if scope.chance(12) else "110",
    }
    for resource in ("nvidia.com/gpu", "example.com/fpga"):
        if scope.chance(50):
            room[resource] = scope.choice("124")
    spec = {"taints": []}
    if scope.chance(20):
        taint = {"key": "dedicated", "value": scope.choice("ab"), "effect": scope.choice(EFFECTS)}
        spec["taints"].append(taint)
    if scope.chance(6):
        spec = cordoned(spec, True)
    status = {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    return item("v1", "Node", name, labels=labels, spec=spec, status=status)


def cordoned(spec, is_on):
    """With the taint that the node lifecycle controller would add."""
    taints = [taint for taint in spec.get("taints", ()) if taint["key"] != CORDON["key"]]
    return {"unschedulable": is_on, "taints": taints + [CORDON] * is_on}


def add_basics(scope, pod):
    pod.labels = {scope.named("app"): scope.choice(APPS), "version": scope.choice("12")}
    pod.spec["nodeSelector"] = {CLUSTER: scope.name}
    pod.spec["containers"] = [container(cpu=scope.choice(["0", "100m", "250m"]), memory="64Mi")]


def add_resources(scope, pod):
    pod.features.add("large requests")
    amounts = {
        "cpu": ["500m", "1", "2", "3500m"],
        "memory": ["1Gi", "3Gi", "4Gi", "7.5G"],
        "ephemeral-storage": ["4Gi", "7Gi"],
        "gpu": [1, 2],
        "example.com/fpga": [1, 2],
    }

    def another(name, **fields):
        chosen = scope.choices(list(amounts), [5, 4, 1, 1, 1], k=scope.randint(1, 2))
        return container(name, **fields, **{key: scope.choice(amounts[key]) for key in chosen})

    pod.spec["containers"].append(another("large"))
    if scope.chance(30):
        pod.features.add("init containers and sidecars")
        pod.spec["initContainers"] = [
            another(f"init-{index}", restartPolicy=scope.choice([None, "Always"]))
            for index in range(scope.randint(1, 2))
        ]


def add_node_selector(scope, pod):
    pod.features.add("node selector")
    key, values = scope.choice([("disk", DISKS), (scope.zone_key, ZONES), (HOST, scope.nodes)])
    pod.spec["nodeSelector"][key] = scope.choice(values)


def _rule(key, operator, values=None):
    return present(key=key, operator=operator, values=values)


def _node_term(scope):
    among = scope.choice(["In", "NotIn"])
    if scope.chance(15):
        return {"matchFields": [_rule("metadata.name", among, [scope.choice(scope.nodes)])]}
    rules = [
        _rule(scope.zone_key, among, scope.some(ZONES)),
        _rule("disk", among, scope.some(DISKS)),
        _rule("disk", scope.choice(["Exists", "DoesNotExist"])),
        _rule("generation", scope.choice(["Gt", "Lt"]), [scope.choice("23")]),
    ]
    return {"matchExpressions": scope.some(rules)}


def _affinity(pod, kind):
    return pod.spec.setdefault("affinity", {}).setdefault(kind, {})


def add_node_affinity(scope, pod):
    if scope.chance(70):
        pod.features.add("node affinity, required")
        terms = [_node_term(scope) for _ in range(scope.randint(1, 3))]
        _affinity(pod, "nodeAffinity")[REQUIRED] = {"nodeSelectorTerms": terms}
    else:
        pod.features.add("node affinity, preferred")
        wish = {"weight": scope.randint(1, 100), "preference": _node_term(scope)}
        _affinity(pod, "nodeAffinity")[PREFERRED] = [wish]


def add_tolerations(scope, pod):
    pod.features.add("tolerations")
    effect = scope.choice([None, *EFFECTS])
    pod.spec["tolerations"] = [
        present(key="dedicated", value=scope.choice("ab"), effect=effect)
        if scope.chance(50)
        else present(key="dedicated", operator="Exists", effect=effect)
    ]
    if scope.chance(15):
        pod.features.add("tolerations, of a cordon")
        pod.spec["tolerations"].append(scope.choice([{}, CORDON]) | {"operator": "Exists"})


def add_host_port(scope, pod):
    pod.features.add("host ports")
    port = present(
        containerPort=80,
        hostPort=scope.choice([80, 80, 80, 81]),
        protocol=scope.choice(["TCP", "TCP", "UDP"]),
        hostIP=scope.choice([None, None, "0.0.0.0", "10.0.0.1", "10.0.0.2"]),
    )
    pod.spec["containers"][0]["ports"] = [port]


def _pod_selector(scope, pod):
    """Each needs the cluster's own label, or a rule over all namespaces would reach other clusters."""
    key = scope.named("app")
    if scope.chance(65):
        return {"matchLabels": {key: pod.labels[key] if scope.chance(50) else scope.choice(APPS)}}
    rule = _rule(key, scope.choice(["In", "NotIn"]), scope.some(APPS))
    return {"matchExpressions": [*scope.choice([[], [rule]]), _rule(key, "Exists")]}


def _pod_term(scope, pod):
    term = {
        "labelSelector": _pod_selector(scope, pod),
        "topologyKey": scope.choice([HOST, scope.zone_key]),
    }
    if scope.chance(20):
        term["namespaces"] = scope.some(scope.namespaces)
    if scope.chance(25):
        team = {"matchLabels": {scope.named("team"): scope.choice("xy")}}
        term["namespaceSelector"] = scope.choice([{}, team])
    if len(term) > 2:
        pod.features.add("pod rules across namespaces")
    if scope.chance(12):
        term[scope.choice(["matchLabelKeys", "mismatchLabelKeys"])] = ["version"]
    return term


def _add_pod_rule(scope, pod, kind, feature):
    terms = [_pod_term(scope, pod) for _ in range(scope.choice([1, 1, 1, 2]))]
    if scope.chance(65):
        pod.features.add(f"{feature}, required")
        _affinity(pod, kind)[REQUIRED] = terms
    else:
        pod.features.add(f"{feature}, preferred")
        _affinity(pod, kind)[PREFERRED] = [
            {"weight": scope.randint(1, 100), "podAffinityTerm": term} for term in terms
        ]


def add_affinity(scope, pod):
    _add_pod_rule(scope, pod, "podAffinity", "pod affinity")


def add_anti_affinity(scope, pod):
    _add_pod_rule(scope, pod, "podAntiAffinity", "pod anti-affinity")


def add_spread(scope, pod):
    rules = pod.spec["topologySpreadConstraints"] = []
    for key in scope.some([scope.zone_key, scope.choice([HOST, scope.host_key])]):
        is_hard = scope.chance(70)
        pod.features.add("spread, hard" if is_hard else "spread, soft")
        policies = present(
            # To ignore the node selector would count the hostnames of other clusters.
            nodeAffinityPolicy=scope.choice([None, "Honor"] + ["Ignore"] * (key != HOST)),
            nodeTaintsPolicy=scope.choice([None, "Honor", "Ignore"]),
            minDomains=scope.randint(2, 4) if is_hard and scope.chance(20) else None,
            matchLabelKeys=["version"] if scope.chance(15) else None,
        )
        if policies:
            pod.features.add("spread, with policies")
        rule = {
            "topologyKey": key,
            "maxSkew": scope.choice([1, 1, 2]),
            "whenUnsatisfiable": "DoNotSchedule" if is_hard else "ScheduleAnyway",
            "labelSelector": _pod_selector(scope, pod),
        }
        rules.append(rule | policies)


PERCENT_OF_PODS = {
    add_resources: 22,
    add_node_selector: 8,
    add_node_affinity: 15,
    add_tolerations: 25,
    add_host_port: 18,
    add_affinity: 13,
    add_anti_affinity: 18,
    add_spread: 22,
}
