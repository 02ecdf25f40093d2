"""On small random fleets, the searches for room and for victims agree with trying everything."""

import os
import random
from collections import Counter

import pytest

from moorage import Fleet, Gang, Node, Unplaceable, Workload
from tests.fleet import exhaustive
from tests.fleet.exhaustive import Host, Member, Tenants, Unit

SEEDS = range(int(os.environ.get("MOORAGE_TEST_SEEDS", "300")))
STRATEGIES = ("binpack", "spread", "tight", "manual")


def random_hosts(rng, count, unlabelled=0.1):
    hosts = []
    for index in range(count):
        block = rng.randrange(3)
        labels = {"block": f"b{block}", "rack": f"r{block}{rng.randrange(3)}"}
        labels["zone"] = rng.choice("xy")
        if index and rng.random() < unlabelled:
            del labels[rng.choice(("block", "rack"))]
        hosts.append(Host(f"n{index}", rng.choice((2, 4, 4, 8)), rng.choice((8, 12)), labels))
    return hosts


def random_member(rng):
    return Member(
        gpu=rng.choice((1, 2, 2, 3, 4)),
        cpu=rng.choice((1, 1, 3, 5)),
        zone=rng.choice((None,) * 6 + ("x",)),
        apart=rng.choice((None,) * 8 + ("node", "rack")),
    )


def fleet_of(rng, hosts, **options):
    nodes = [Node(host.name, gpu=host.gpu, cpu=host.cpu, labels=host.labels) for host in hosts]
    return Fleet(nodes, strategy=rng.choice(STRATEGIES), **options)


def gang_of(members, within=None, near=(), **fields):
    workloads = []
    for index, member in enumerate(members):
        rules = {"selector": member.zone and f"zone={member.zone}", "labels": {"job": "j"}}
        if member.apart:
            rules["anti_affinity"] = {} if member.apart == "node" else {"topology": member.apart}
        workloads.append(Workload(f"g.{index}", gpu=member.gpu, cpu=member.cpu, **rules, **fields))
    return Gang("g", workloads, within=within, near=near)


def hosts_of(gang, hosts, members, within):
    """Checks that its placements keep to every rule."""
    by_name, chosen = {host.name: host for host in hosts}, []
    for placement, member in zip(gang.placements, members, strict=True):
        assert exhaustive.allows(chosen, by_name[placement.node], member, within)
        chosen.append((by_name[placement.node], member))
    return [host for host, _ in chosen]


@pytest.mark.parametrize("shapes", [1, 3])
def test_a_gang_is_refused_only_if_it_has_no_room_or_the_search_says_that_it_gave_up(shapes):
    outcomes = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts, kinds = random_hosts(rng, rng.randint(2, 6)), [*map(random_member, [rng] * shapes)]
        members = rng.choices(kinds, k=rng.randint(2, 6))
        within = rng.choice((None, None, "block", "rack", "zone"))
        request = gang_of(members, within, rng.choice(((), (), ["block", "rack"])))
        try:
            hosts_of(fleet_of(rng, hosts).place_gang(request), hosts, members, within)
            outcomes["placed"] += 1
        except Unplaceable as refusal:
            if refusal.proven or len(set(members)) == 1:
                assert not exhaustive.fits(hosts, members, within), f"seed {seed}"
            outcomes["proven" if refusal.proven else "gave up"] += 1
    assert min(outcomes["placed"], outcomes["proven"]) > len(SEEDS) / 5
    assert outcomes["gave up"] < len(SEEDS) / 50


@pytest.mark.parametrize("apart", [None, "node", "rack"])
def test_near_uses_the_fewest_domains_at_each_level(apart):
    """A rule that keeps members in different racks is counted exactly only where each is in one block."""
    levels = [["rack"], ["block", "rack"], ["block", "rack"], ["zone", "block", "rack"]]
    for seed in SEEDS:
        rng = random.Random(seed)
        hosts = random_hosts(rng, rng.randint(4, 9), unlabelled=0 if apart == "rack" else 0.1)
        member = Member(gpu=rng.choice((2, 3, 4)), cpu=rng.choice((1, 5)), apart=apart)
        members, within = [member] * rng.randint(2, 7), rng.choice((None, None, "zone"))
        near = rng.choice(levels[:-1] if apart == "rack" else levels)
        ways = exhaustive.assignments(hosts, members, within)
        if fewest := min((exhaustive.domains(way, near) for way in ways), default=None):
            gang = fleet_of(rng, hosts).place_gang(gang_of(members, within, near))
            used = exhaustive.domains(hosts_of(gang, hosts, members, within), near)
            assert used == fewest, f"seed {seed}"


def full_fleet(rng, clock):
    """Its tenants a and b are under lab, c stands alone, and d has no guarantee."""
    hosts = random_hosts(rng, rng.randint(2, 4))
    fleet = fleet_of(
        rng, hosts, clock=clock, victim_order=rng.choice(("newest", "longest", "fewest"))
    )
    capacity, units = sum(host.gpu for host in hosts), []
    for index in range(12):
        clock.now += 1
        name, tenant, priority = f"u{index}", rng.choice("abbccd"), rng.choice((0, 0, 1))
        members = [Member(rng.choice((1, 2, 2, 4)), rng.choice((1, 3)))] * rng.choice((1, 1, 1, 2))
        life = {"tenant": tenant, "priority": priority, "preemptible": rng.random() < 0.9}
        workloads = [
            Workload(f"{name}.{i}", gpu=m.gpu, cpu=m.cpu, **life) for i, m in enumerate(members)
        ]
        if exhaustive.fits(exhaustive.left_by(hosts, units), members):
            if len(members) == 1:
                placements = [fleet.place(workloads[0])]
            else:
                placements = fleet.place_gang(Gang(name, workloads)).placements
            on_nodes = tuple((placement.node, members[0]) for placement in placements)
            units.append(Unit(name, tenant, on_nodes, life["preemptible"], priority))
    first, second = sorted(rng.sample(range(capacity // 3, capacity + 1), 2))
    guarantees = {"a": first, "b": second - first, "c": rng.randint(0, capacity - second)}
    tenants = Tenants({name: gpu for name, gpu in guarantees.items() if gpu}, {}, {})
    if rng.random() < 0.5:
        family = "bc" if rng.random() < 0.5 else "ab"
        tenants.parents.update(dict.fromkeys(family, "lab"))
        tenants.guarantees["lab"] = sum(guarantees[name] for name in family)
        if rng.random() < 0.3:
            tenants.quotas["lab"] = max(tenants.guarantees["lab"], tenants.use("lab", units))
        fleet.put_tenant("lab", quota={"gpu": tenants.quotas["lab"]} if tenants.quotas else None)
    for name in tenants.guarantees.keys() - {"lab"} | tenants.parents.keys():
        guarantee = {"gpu": guarantees[name]} if guarantees[name] else None
        fleet.put_tenant(name, guarantee=guarantee, parent=tenants.parents.get(name))
    return fleet, hosts, units, tenants


@pytest.mark.slow
def test_victims_are_enough_each_is_needed_and_a_claim_finds_some_if_there_are_any(clock):
    outcomes = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        fleet, hosts, units, tenants = full_fleet(rng, clock)
        for _ in range(3):
            kinds = [random_member(rng) for _ in range(rng.choice((1, 1, 2)))]
            members, priority = rng.choices(kinds, k=rng.randint(1, 3)), rng.choice((0, 1))
            within = rng.choice((None, None, "block", "zone"))
            request = hosts, units, tenants, "a", members, within
            found = fleet.victims(
                gang_of(members, within, tenant="a", priority=priority, preemptible=True)
            )
            names = {placement.workload.split(".")[0] for placement in found}
            victims = [unit for unit in units if unit.name in names]
            gpu, where = sum(member.gpu for member in members), f"seed {seed}"
            if not victims:
                if tenants.is_claim("a", gpu, units):
                    assert not exhaustive.borrowers_that_make_room(*request), where
                continue
            outcomes[min(len(victims), 2)] += 1
            assert len(found) == sum(len(unit.members) for unit in victims), where
            assert exhaustive.fits_without(victims, *request), where
            assert not tenants.wronged("a", victims, units), where
            for unit in victims:
                assert not exhaustive.fits_without(set(victims) - {unit}, *request), where
                assert unit.preemptible, where
                if unit.tenant == "a":
                    assert unit.priority < priority, where
                else:
                    assert any(tenants.is_claim(n, gpu, units) for n in tenants.chain("a")), where
    assert min(outcomes[1], outcomes[2]) > len(SEEDS) / 10
