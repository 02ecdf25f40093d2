"""A real fleet and the oracle, given the same random commands and held to the same answers."""

import re
from contextlib import contextmanager
from itertools import count

import pytest
from msgspec import structs

from moorage import Conflict, Fleet, NodeState, Placement, Unplaceable
from moorage.formats import read_fleet, write_fleet
from tests import invariants, random_fleets
from tests.oracle import Oracle, matches
from tests.random_fleets import GI, IMAGES, TENANTS, as_node, as_workload, quantities
from tests.tight_oracle import TightOracle

STRATEGIES = ("binpack", "spread", "manual", "least-loaded", "score", "tight", "most-cpu")
RESOURCES = ("cpu", "memory", "disk", "gpu", "fpga")


def most_cpu(nodes, workload):
    return nodes.free("cpu")


class Twins:
    def __init__(self, profile, strategy, fancy=0.15):
        self.fleet = Fleet(
            profile=profile, strategy=most_cpu if strategy == "most-cpu" else strategy
        )
        self.oracle = (TightOracle if strategy == "tight" else Oracle)(profile, strategy)
        self.fancy = fancy
        self.numbers = count()
        self.node_numbers = count()
        self.ids = set()
        self.followed, self.last_change = {}, 0

    def new_workload(self, rng):
        return random_fleets.workload(rng, f"w{next(self.numbers)}", self.fancy)

    @contextmanager
    def unchanged(self):
        before = invariants.snapshot(self.fleet)
        yield
        assert invariants.snapshot(self.fleet) == before

    @contextmanager
    def raises(self, error):
        with self.unchanged(), pytest.raises(error) as caught:
            yield caught

    def same_place(self, placement, expected):
        found = placement.node, placement.gpus, placement.gpu_share, placement.state
        assert found == (expected["on"], expected["gpus"], expected["share"], expected["state"])

    def is_new(self, placement):
        assert placement.id not in self.ids
        self.ids.add(placement.id)
        self.oracle.learn(self.oracle.placed[placement.tenant, placement.workload])

    # Placing and asking

    def place(self, rng):
        given = self.new_workload(rng)
        workload, expected = as_workload(given), self.oracle.book(given)
        if expected is None:
            with self.raises(Unplaceable) as caught:
                self.fleet.place(workload)
            refusal = caught.value
            assert (refusal.code, refusal.reasons, refusal.retryable) == self.oracle.refusal(given)
            assert refusal.checked == len(self.oracle.nodes)
            hidden = self.oracle.nodes.keys() - {n["name"] for n in self.oracle.visible(given)}
            assert not (hidden - {given["node"]}) & set(re.findall(r"\w+", refusal.message))
            return
        placement = self.fleet.place(workload)
        self.same_place(placement, expected)
        self.is_new(placement)
        with self.unchanged():
            assert self.fleet.place(as_workload(given)) == placement

    def place_gang(self, rng):
        gang = [self.new_workload(rng) for _ in range(rng.choice((2, 3)))]
        by_size = sorted(gang, key=lambda w: [-w["wants"][r] for r in ("gpu", "memory", "cpu")])
        before = dict(self.oracle.placed)
        # With an affinity that only members can meet, the search first tries them all in one domain.
        is_together = any(
            any(matches(selector, other["labels"]) for other in gang)
            and not self.oracle.census(member, selector, None)
            for member in gang
            for selector, _ in member["affinity"]
        )
        fits = False
        for order in (gang, by_size):
            fits |= all(self.oracle.book(member) for member in order)
            if fits and not is_together:
                booked = self.fleet.place_all(map(as_workload, gang))
                for placement in sorted(booked, key=lambda placement: placement.id):
                    self.same_place(
                        placement, self.oracle.placed[placement.tenant, placement.workload]
                    )
                    self.is_new(placement)
                return
            self.oracle.placed = dict(before)
        before_search = invariants.snapshot(self.fleet)
        try:
            booked = self.fleet.place_all(map(as_workload, gang))
        except Unplaceable:
            assert not fits
            assert invariants.snapshot(self.fleet) == before_search
            return
        # The search found an arrangement that neither order gives. Each step of it must be allowed.
        by_name = {member["name"]: member for member in gang}
        for placement in sorted(booked, key=lambda placement: placement.id):
            expected = self.oracle.book(by_name[placement.workload], on=placement.node)
            self.same_place(placement, expected)
            self.is_new(placement)

    def ask(self, rng):
        given, oracle = self.new_workload(rng), self.oracle
        workload = as_workload(given)
        verdicts = {node["name"]: oracle.verdict(node, given) for node in oracle.visible(given)}
        ready = [node for node in oracle.visible(given) if node["status"] == "ready"]
        ready.sort(key=lambda node: -oracle.score(node, given))
        with self.unchanged():
            explanation, ranked = self.fleet.explain(workload), self.fleet.rank(workload)
        assert explanation.verdicts == verdicts
        assert [(each.node, each.score, each.fits) for each in ranked] == [
            (n["name"], pytest.approx(oracle.score(n, given)), verdicts[n["name"]] == "fits")
            for n in ready
        ]
        if expected := oracle.book(given):
            del oracle.placed[given["tenant"], given["name"]]
            self.same_place(explanation.placement, expected)
            assert self.fleet.peek(workload) == explanation.placement
        else:
            assert explanation.refusal.code == oracle.refusal(given)[0]

    def count_capacity(self, rng, limit=12):
        given, before = self.new_workload(rng), dict(self.oracle.placed)
        copies = 0
        while copies < limit and self.oracle.book(given | {"name": f"copy{copies}"}):
            copies += 1
        self.oracle.placed = before
        with self.unchanged():
            assert self.fleet.capacity(as_workload(given), limit=limit) == copies

    # A workload's life

    def pick_placed(self, rng):
        return rng.choice(list(self.oracle.placed.values())) if self.oracle.placed else None

    def advance(self, rng):
        if not (placed := self.pick_placed(rng)):
            return
        natural = {"reserved": "confirm", "running": "pause", "paused": "resume"}
        verb = random_fleets.sometimes(
            rng, 0.2, lambda: rng.choice(("confirm", "pause", "resume", "stop"))
        ) or natural.get(placed["state"], "stop")
        sources, target = {
            "confirm": (["reserved"], "running"),
            "pause": (["running"], "paused"),
            "resume": (["paused"], "running"),
            "stop": (["reserved", "running", "paused", "lost"], "stopping"),
        }[verb]
        command = getattr(self.fleet, verb)
        if placed["state"] not in (*sources, target):
            with self.raises(Conflict):
                command(placed["name"], tenant=placed["tenant"])
        elif verb == "resume" and placed["state"] == "paused" and not self.may_resume(placed):
            self.resume_elsewhere(placed)
        else:
            placed["state"] = target
            self.same_place(command(placed["name"], tenant=placed["tenant"]), placed)

    def may_resume(self, placed):
        node = self.oracle.nodes[placed["on"]]
        more = {r: placed["wants"][r] - self.oracle.charge(placed, r) for r in RESOURCES[:3]}
        admitted = all(self.oracle.admits(node, r, amount) for r, amount in more.items() if amount)
        return admitted and node["status"] == "ready"

    def resume_elsewhere(self, placed):
        name, tenant = placed["name"], placed["tenant"]
        with self.raises(Unplaceable):
            self.fleet.resume(name, tenant=tenant)
        del self.oracle.placed[tenant, name]
        if expected := self.oracle.book(placed, "running"):
            moved = self.fleet.resume(name, tenant=tenant, elsewhere=True)
            self.same_place(moved, expected)
            self.is_new(moved)
        else:
            self.oracle.placed[tenant, name] = placed
            with self.raises(Unplaceable):
                self.fleet.resume(name, tenant=tenant, elsewhere=True)

    def release(self, rng):
        if placed := self.pick_placed(rng):
            name, tenant = placed["name"], placed["tenant"]
            with self.raises(Conflict):
                self.fleet.release(name, tenant=tenant, id=-1)
            del self.oracle.placed[tenant, name]
            assert self.fleet.release(name, tenant=tenant).state == "ended"
            with self.unchanged():
                assert self.fleet.release(name, tenant=tenant) is None

    # Nodes and tenants

    def pick_node(self, rng):
        return rng.choice(list(self.oracle.nodes.values())) if self.oracle.nodes else None

    def join(self, rng):
        given = random_fleets.node(rng, f"n{next(self.node_numbers)}")
        condition = {
            "status": "ready",
            "missed_beats": 0,
            "cached": [],
            "holds": set(),
            "untracked": {},
        }
        self.oracle.nodes[given["name"]] = given | condition
        self.fleet.put_node(as_node(given))

    def redeclare(self, rng):
        if node := self.pick_node(rng):
            given = random_fleets.node(rng, node["name"])
            strangers = [w for w in self.oracle.on(node) if w["tenant"] != given["tenant"]]
            if strangers and given["tenant"] not in (None, node["tenant"]):
                with self.raises(Conflict):
                    self.fleet.put_node(as_node(given))
                return
            node.update(given)
            for placed in self.oracle.on(node):
                if placed["gpu_memory"] and node["gpu_memory"]:
                    share = -(-1000 * placed["gpu_memory"] // node["gpu_memory"])
                    placed["share"] = max(placed["share"], share)
            node["untracked"] = {r: n for r, n in node["untracked"].items() if r in node["has"]}
            self.fleet.put_node(as_node(given))

    def leave(self, rng):
        if node := self.pick_node(rng):
            for placed in self.oracle.on(node):
                with self.raises(Conflict):
                    self.fleet.remove_node(node["name"])
                del self.oracle.placed[placed["tenant"], placed["name"]]
            del self.oracle.nodes[node["name"]]
            self.fleet.remove_node(node["name"], force=True)

    def report(self, rng):
        if node := self.pick_node(rng):
            used = {"cpu": rng.choice((0, 3000, 40000)), "memory": rng.choice((0, 7, 70)) * GI}
            news = {
                "status": rng.choice(("ready",) * 5 + ("unresponsive", "down")),
                "missed_beats": rng.choice((0, 2, 30)),
                "cached": random_fleets.some(rng, 0.7, lambda: rng.choice(IMAGES)),
            }
            for placed in self.oracle.on(node) if news["status"] != node["status"] else ():
                if news["status"] == "down" and placed["state"] not in ("lost", "stopping"):
                    placed.update(state="lost", was=placed["state"])
                elif news["status"] == "ready" and placed["state"] == "lost":
                    placed["state"] = placed["was"]
            node.update(news)
            self.oracle.report_used(node, used)
            self.fleet.report(node["name"], used=quantities(used), **news)

    def hold(self, rng):
        if node := self.pick_node(rng):
            owner = min(node["holds"]) if node["holds"] else rng.choice(("ann", "bot"))
            node["holds"] ^= {owner}
            verb = self.fleet.drain if owner in node["holds"] else self.fleet.undrain
            verb(node["name"], owner=owner)

    def set_tenant(self, rng):
        name, locked = rng.choice(TENANTS), rng.choice((False, True))
        tenancy = rng.choice(("shared", "dedicated", "either"))
        self.oracle.tenants[name] = tenancy, locked
        self.fleet.put_tenant(name, tenancy=tenancy, locked=locked)

    # What must hold throughout

    def check(self):
        invariants.check(self.fleet)
        states = self.fleet.nodes()
        assert [state.name for state in states] == list(self.oracle.nodes)
        for state, node in zip(states, self.oracle.nodes.values(), strict=True):
            for resource in RESOURCES:
                assert state.free.get(resource, 0) == self.oracle.free(node, resource)
            devices = self.oracle.devices(node)
            assert list(state.devices[: len(devices)]) == devices
        self.check_the_changes_tell_everything()

    def check_the_changes_tell_everything(self):
        for change in self.fleet.changes(self.last_change):
            assert change.number == self.last_change + 1
            self.last_change, value = change.number, change.value
            key = type(value), value.id if isinstance(value, Placement) else value.name
            self.followed[key] = value
            if change.cause == "removed" or getattr(value, "state", None) == "ended":
                del self.followed[key]

        def own(value):
            """A node's balances also move with its workloads, which have their own records."""
            if isinstance(value, NodeState):
                return value.node, value.status, value.holds, value.cached, value.untracked
            return value

        listed = self.fleet.nodes() + self.fleet.placements() + self.fleet.tenants()
        assert {own(value) for value in self.followed.values()} == set(map(own, listed))

    def check_it_reads_back(self, path):
        write_fleet(self.fleet, path)
        copy = read_fleet(path)
        assert copy.nodes() == self.fleet.nodes()
        assert copy.tenants() == self.fleet.tenants()
        assert [
            structs.replace(each, id=0, booked_change=0, was=None) for each in copy.placements()
        ] == [
            structs.replace(each, id=0, booked_change=0, was=None)
            for each in self.fleet.placements()
        ]
