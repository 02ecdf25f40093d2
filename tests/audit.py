"""Load for a server under faults, and the audit of its accounts afterwards."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from threading import Event

from moorage import Node, Placement, Unavailable, Unplaceable, Workload
from moorage.client import Client
from moorage.server.leadership.stored_state import StoredState
from moorage.server.settings import Settings
from moorage.store import open_store
from tests import invariants
from tests.services import ADMIN, eventually

NODES = [Node(f"n{i}", cpu=16, memory="64Gi", gpu=4, heartbeat=False) for i in range(4)]


class Load:
    """Threads that keep a small fleet nearly full, and note all that is acknowledged to them."""

    def __init__(self, urls):
        self.urls = urls
        self.placed = {}  # acknowledged, by name
        self.released = set()
        self.unknown = set()  # a call about it got no answer
        self.answers = []  # when each placement was acknowledged
        self.stop = Event()

    def work(self, seed):
        """Two of the threads try again until they get an answer, and two give up at once."""
        rng, own, full = random.Random(seed), [], False
        with Client(self.urls, ADMIN, timeout=2, retry_for=30 if seed < 2 else 0) as client:
            for number in count():
                if self.stop.wait(0.002):
                    return
                leaving = own and (full or len(own) > 7)
                name = own.pop(rng.randrange(len(own))) if leaving else f"w{seed}-{number}"
                full = False
                try:
                    if leaving:
                        assert client.release(name, id=self.placed[name].id).state == "ended"
                        self.released.add(name)
                    else:
                        request = Workload(
                            name, cpu=rng.choice((1, 3)), gpu=rng.choice((0, 0.4, 1))
                        )
                        self.placed[name] = client.place(request)
                        self.answers.append(time.monotonic())
                        own.append(name)
                except Unplaceable:
                    full = True
                except Unavailable:
                    self.unknown.add(name)
                    time.sleep(0.3)

    def goes_on(self, within=30):
        """Wait for twenty more placements."""
        target = len(self.answers) + 20
        eventually(lambda: len(self.answers) >= target, within)


@contextmanager
def under_load(*servers):
    for node in NODES:
        servers[0].admin.put_node(node)
    load = Load([server.url for server in servers])
    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(load.work, seed) for seed in range(4)]
        try:
            load.goes_on()
            yield load
        finally:
            load.stop.set()
        for worker in workers:
            worker.result()


def audit(server, load):
    """Nothing acknowledged is lost, nothing is booked twice, and the store says the same."""
    live = {each.workload: each for each in server.admin.placements()}
    for name, placement in load.placed.items():
        if name not in load.unknown:
            assert live.get(name) == (None if name in load.released else placement)
    assert live.keys() <= load.placed.keys() | load.unknown
    assert len({each.id for each in load.placed.values()}) == len(load.placed)

    changes = server.admin.changes(0)
    assert [change.number for change in changes] == list(range(1, len(changes) + 1))
    _never_overbooked(changes)
    assert all(changes[each.id - 1].value == each for each in load.placed.values())
    placings = Counter(change.value.workload for change in changes if change.cause == "placed")
    assert set(placings.values()) == {1}

    with closing(open_store(server.db)) as store:
        stored = StoredState(Settings(), store.load()).fleet
    invariants.check(stored)
    assert stored.placements() == list(live.values())


def _never_overbooked(changes):
    """At every moment of the history, and not only at its end."""
    cpu, devices = Counter(), Counter()
    for change in changes:
        if isinstance(placement := change.value, Placement):
            sign = -1 if placement.state == "ended" else 1
            cpu[placement.node] += sign * placement.request.resources["cpu"]
            devices.update(
                {(placement.node, i): sign * placement.gpu_share for i in placement.gpus}
            )
            assert 0 <= cpu[placement.node] <= 16_000
            assert all(0 <= share <= 1_000 for share in devices.values())
