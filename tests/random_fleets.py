"""Random nodes and workloads as plain dicts for the oracle, and the same as Moorage's values."""

from fractions import Fraction

from moorage import Node, Workload

GI = 2**30
TENANTS = ("acme", "bolt")
EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
NODE_LABELS = {"zone": "abc", "rack": "123x"}
WORKLOAD_LABELS = {"app": ("web", "db"), "tier": "12"}
IMAGES = ("ubuntu", "llama", "cuda")


def sometimes(rng, chance, make, otherwise=None):
    """Hypothesis shrinks draws towards 0, and so towards `otherwise`."""
    return make() if rng.randrange(100) >= 100 - 100 * chance else otherwise


def some(rng, chance, make):
    return sometimes(rng, chance, lambda: [make() for _ in range(rng.choice((1, 1, 2)))], [])


def labels(rng, vocabulary):
    chosen = {key: sometimes(rng, 0.8, lambda v=v: rng.choice(v)) for key, v in vocabulary.items()}
    return {key: value for key, value in chosen.items() if value}


def requirement(rng, vocabulary):
    key = rng.choice(list(vocabulary))
    operator = rng.choice(("in", "in", "in", "notin", "exists", "absent", ">", "<"))
    if operator in "<>":
        return key, operator, [rng.choice("12")]
    return key, operator, [rng.choice(vocabulary[key]) for _ in range(rng.choice((1, 2)))]


def node(rng, name):
    has = {
        "cpu": sometimes(rng, 0.97, lambda: rng.choice((2, 8, 16, 32)) * 1000),
        "memory": sometimes(rng, 0.97, lambda: rng.choice((8, 32, 64)) * GI),
        "disk": sometimes(rng, 0.7, lambda: rng.choice((0, 60, 200)) * GI),
        "gpu": sometimes(rng, 0.6, lambda: rng.choice((1, 2, 4)) * 1000),
        "fpga": sometimes(rng, 0.3, lambda: rng.choice((1, 3))),
    }
    return {
        "name": name,
        "has": {resource: amount for resource, amount in has.items() if amount is not None},
        "gpu_memory": rng.choice((0, 16 * GI, 24 * GI)),
        "labels": labels(rng, NODE_LABELS),
        "taints": some(
            rng, 0.15, lambda: (rng.choice("pq"), rng.choice(("", "v")), rng.choice(EFFECTS))
        ),
        "tenant": sometimes(rng, 0.2, lambda: rng.choice(TENANTS)),
        "reserved": sometimes(rng, 0.2, lambda: {"cpu": 500, "memory": GI}, {}),
        "overcommit": sometimes(
            rng, 0.2, lambda: {"cpu": Fraction(7, 3), "memory": Fraction(5, 4)}, {}
        ),
        "max_starting": sometimes(rng, 0.15, lambda: rng.choice((1, 2))),
        "max_workloads": sometimes(rng, 0.1, lambda: 3),
    }


def workload(rng, name, fancy=0.15):
    """`fancy` is the chance of each rule. With few rules, shapes repeat and the caches are used."""
    wants = {
        "cpu": rng.choice((500, 4000, 0)),
        "memory": rng.choice((GI + 1, 9 * GI)),
        "disk": sometimes(rng, fancy, lambda: 20 * GI, 0),
        "gpu": sometimes(rng, 0.3, lambda: rng.choice((300, 500, 1000, 2000)), 0),
        "fpga": sometimes(rng, fancy / 2, lambda: 1, 0),
    }
    tenant = sometimes(rng, 2 * fancy, lambda: rng.choice(TENANTS))
    tenancies = (
        ("shared", "either", "dedicated") if tenant else ("shared", "either") * 9 + ("dedicated",)
    )

    def selector(vocabulary):
        return [requirement(rng, vocabulary) for _ in range(rng.choice((1, 1, 2)))]

    def term():
        return selector(WORKLOAD_LABELS), rng.choice((None, "zone", "rack"))

    def toleration():
        key = rng.choice((None, "p", "q"))
        return key, key and rng.choice((None, "", "v")), rng.choice((None, *EFFECTS))

    return {
        "name": name,
        "wants": wants,
        "gpu_memory": 0
        if wants["gpu"]
        else sometimes(rng, fancy, lambda: rng.choice((5, 16, 20)) * GI, 0),
        "labels": labels(rng, WORKLOAD_LABELS),
        "tenant": tenant,
        "tenancy": sometimes(rng, 0.5, lambda: rng.choice(tenancies)),
        "node": sometimes(rng, fancy / 3, lambda: f"n{rng.randrange(6)}"),
        "selector": sometimes(rng, 2 * fancy, lambda: selector(NODE_LABELS), []),
        "tolerations": some(rng, fancy, toleration),
        "affinity": some(rng, fancy / 2, term),
        "anti_affinity": some(rng, fancy, term),
        "spread": some(
            rng, fancy, lambda: (*term(), rng.choice((1, 2)), rng.choice((False, True)))
        ),
        "soft_affinity": some(rng, fancy / 2, lambda: (*term(), rng.choice((1, 2, 5)))),
        "soft_anti_affinity": some(rng, fancy, lambda: (*term(), rng.choice((1, 2, 5)))),
        "soft_spread": some(rng, fancy, lambda: (*term(), rng.choice((1, 1, 2)))),
        "prefer": some(rng, fancy, lambda: (selector(NODE_LABELS), rng.choice((1, 5, -2)))),
        "warm": some(rng, fancy, lambda: rng.choice(IMAGES)),
    }


def quantities(amounts):
    return {r: f"{n}m" if r in ("cpu", "gpu") else n for r, n in amounts.items()}


def _resource_fields(amounts):
    given = quantities(amounts)
    return {"extended": {"fpga": given.pop("fpga")} if "fpga" in given else None, **given}


def _selector_text(selector):
    def text(key, operator, values):
        if operator in ("in", "notin"):
            return f"{key} {operator} ({', '.join(values)})"
        return {"exists": key, "absent": f"!{key}"}.get(operator, f"{key}{operator}{values[0]}")

    return ", ".join(text(*each) for each in selector)


def _rules(rules, *names):
    return [dict(zip(names, (_selector_text(rule[0]), *rule[1:]), strict=True)) for rule in rules]


def as_node(given):
    same = ("gpu_memory", "labels", "tenant", "overcommit", "max_starting", "max_workloads")
    return Node(
        given["name"],
        **_resource_fields(given["has"]),
        **{field: given[field] for field in same},
        taints=[f"{key}={value}:{effect}" for key, value, effect in given["taints"]],
        reserved=quantities(given["reserved"]),
    )


def as_workload(given):
    return Workload(
        given["name"],
        **_resource_fields(given["wants"]),
        **{
            field: given[field]
            for field in ("gpu_memory", "labels", "tenant", "tenancy", "node", "warm")
        },
        selector=_selector_text(given["selector"]),
        tolerations=[
            {
                "key": key,
                "value": value,
                "effect": effect,
                "operator": "Exists" if value is None else "Equal",
            }
            for key, value, effect in given["tolerations"]
        ],
        affinity=_rules(given["affinity"], "selector", "topology"),
        anti_affinity=_rules(given["anti_affinity"], "selector", "topology"),
        spread=_rules(given["spread"], "selector", "topology", "max_skew", "strict"),
        soft_affinity=_rules(given["soft_affinity"], "selector", "topology", "weight"),
        soft_anti_affinity=_rules(given["soft_anti_affinity"], "selector", "topology", "weight"),
        soft_spread=_rules(given["soft_spread"], "selector", "topology", "max_skew"),
        prefer=_rules(given["prefer"], "selector", "weight"),
    )
