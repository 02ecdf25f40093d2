"""Costs that must not grow, counted rather than timed."""

import gc
import sys
from itertools import count

import pytest

from moorage import Fleet, Node, Unplaceable, Workload
from moorage.placement.cache import Cache
from moorage.placement.strategies import BUILT_IN

REQUESTS = {
    "plain": {},
    "selector": {"selector": "zone in (z0,z1),!gone,index>3"},
    "anti-affinity": {"labels": {"app": "a"}, "anti_affinity": {}},
    "spread": {"labels": {"app": "b"}, "spread": {"topology": "zone"}},
    "preferences": {"prefer": "zone=z1", "warm": "image"},
    "refused": {"memory": "1Ti"},
    "no match": {"selector": "index=none"},
}


def lines_run(strategy, size, fields):
    """The lines of Python that one placement of a new shape runs."""
    nodes = [
        Node(f"n{i}", cpu=8, memory="8Gi", labels={"zone": f"z{i % 3}", "index": i}, cached="image")
        for i in range(size)
    ]
    fleet = Fleet(nodes, strategy=strategy)
    lines = count()

    def trace(frame, event, argument):
        next(lines)
        return trace

    for cpu in range(1, 7):
        workload, previous = Workload(f"w{cpu}", cpu=cpu, **fields), sys.gettrace()
        sys.settrace(trace if cpu == 6 else previous)
        try:
            fleet.place(workload)
        except Unplaceable:
            pass
        finally:
            sys.settrace(previous)
    return next(lines)


@pytest.mark.parametrize("request_kind", REQUESTS)
@pytest.mark.parametrize("strategy", BUILT_IN)
def test_no_placement_loops_over_the_nodes_in_python(strategy, request_kind):
    few, many = (lines_run(strategy, size, REQUESTS[request_kind]) for size in (30, 400))
    assert 0 < many < few + 100


def reachable(root):
    seen, pending = {id(root)}, [root]
    while pending:
        for each in gc.get_referents(pending.pop()):
            if id(each) not in seen and not callable(each):
                seen.add(id(each))
                pending.append(each)
    return len(seen)


def test_churn_leaves_nothing_behind():
    fleet, sizes = (
        Fleet(
            [Node(f"n{i}", cpu=64) for i in range(20)],
            history=10,
            keep_ended=1,
            clock=count().__next__,
        ),
        [],
    )
    for n in range(3_000):
        fleet.put_node(Node(f"x{n}", labels={f"k{n}": n}, extended={f"r{n}": 1}, cached=f"i{n}"))
        rules = {"labels": {f"job{n}": n}, "anti_affinity": {}, "selector": f"!k{n}"}
        fleet.place(Workload(f"w{n}", cpu=f"{n + 1}m", tenant=f"t{n}", **rules))
        fleet.release(f"w{n}", tenant=f"t{n}")
        fleet.remove_node(f"x{n}")
        fleet.tick()
        sizes += [reachable(fleet)] if n % 100 == 0 else []
    assert max(sizes[15:]) <= max(sizes[:15]) + 20


def test_a_cache_drops_the_least_recently_used_to_stay_within_its_bytes():
    cache = Cache(budget=100)
    cache.put("a", 1, 40)
    cache.put("b", 2, 40)
    cache.get("a")
    cache.put("c", 3, 40)
    assert ([cache.get(key) for key in "abc"], cache.size) == ([1, None, 3], 80)
