"""Simulated machines, and a runtime that pretends to start and stop what is placed on them."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from moorage.client import AsyncClient
from moorage.model.deployments import Deployment
from moorage.model.errors import Conflict, NotFound
from moorage.model.node import Node
from moorage.model.records import Placement
from moorage.model.workload import Workload

SERVICE = "chat"
WORKERS = 6
JOBS = 100  # that run at once, about

_KINDS: dict[str, tuple[int, dict[str, Any]]] = {  # how many in each rack, and what they have
    "h100": (4, {"cpu": 96, "memory": "1Ti", "gpu": 8}),
    "l4": (4, {"cpu": 32, "memory": "128Gi", "gpu": 4}),
    "cpu": (4, {"cpu": 64, "memory": "256Gi"}),
}
_JOBS: dict[str, tuple[int, dict[str, Any]]] = {  # how common, and what they want
    "tune": (3, {"cpu": 8, "memory": "48Gi", "gpu": 1, "selector": "gpu_model=L4"}),
    "embed": (6, {"cpu": 4, "memory": "12Gi", "gpu": 0.25, "selector": "gpu_model=L4"}),
    "notebook": (4, {"cpu": 2, "memory": "16Gi", "gpu": 0.5, "selector": "gpu_model=L4"}),
    "sandbox": (6, {"cpu": 8, "memory": "16Gi", "selector": "!gpu_model"}),
}


def _nodes() -> Iterator[Node]:
    for zone in "abc":
        for kind, (many, room) in _KINDS.items():
            labels = {"rack": f"rack-{zone}", "simulated": "true"}
            labels |= {"gpu_model": kind.upper()} if "gpu" in room else {}
            for number in range(1, many + 1):
                name = f"{kind}-{zone}{number}"
                yield Node(name, labels=labels, address="127.0.0.1", heartbeat=False, **room)


class Machines:
    def __init__(
        self,
        client: AsyncClient,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        listen: Callable[[int], Awaitable[asyncio.Server]],
    ) -> None:
        """`listen` starts a worker on a port."""
        self._client, self._spawn, self._listen = client, spawn, listen
        self._workers: dict[int, asyncio.Server] = {}  # by the id of their placement
        self._random, self._numbers = random.Random(7), count(1)

    async def start(self) -> None:
        self._spawn(self._run_runtime())
        for node in _nodes():
            await self._client.put_node(node)
        await self._deploy()
        for _ in range(JOBS - 25):
            await self._submit(self._random.uniform(5, 90))
        self._spawn(self._keep_submitting())

    async def _deploy(self) -> None:
        worker = {"cpu": 4, "memory": "32Gi", "gpu": 1, "selector": "gpu_model=L4"}
        worker |= {"service": SERVICE, "port": "auto", "env": {"MODEL": str(next(self._numbers))}}
        await self._client.apply(
            deployments=[Deployment(SERVICE, workload=worker, replicas=WORKERS)]
        )

    async def update_service(self, say: Callable[[str], None]) -> None:
        await self._deploy()
        say(f"updating {SERVICE} to a new model")
        while (now := await self._client.deployment(SERVICE)).state != "ready":
            await asyncio.sleep(0.5)
        say(f"{SERVICE} is at revision {now.revision}")

    async def drain_one(self, say: Callable[[str], None]) -> None:
        workers = (await self._client.service(SERVICE)).workers
        node = self._random.choice(workers).node
        status = await self._client.drain(node, reason="kernel upgrade")
        say(f"draining {node}, which has {len(status.blockers)} blockers")
        while (await self._client.drain_status(node)).state == "draining":
            await asyncio.sleep(0.5)
        if (await self._client.drain_status(node)).state == "drained":
            say(f"{node} is drained, and may be switched off")
            await asyncio.sleep(10)
            await self._client.undrain(node)
        say(f"{node} is back in service")

    async def _submit(self, seconds: float) -> None:
        (kind,) = self._random.choices(list(_JOBS), [weight for weight, _ in _JOBS.values()])
        name, wanted = f"{kind}-{next(self._numbers)}", _JOBS[kind][1]
        await self._client.place(
            Workload(name, time_limit=seconds, wait=True, movable=True, **wanted)
        )

    async def _keep_submitting(self) -> None:
        while True:
            counts = (await self._client.summary()).workloads
            if counts["running"] + counts["queued"] < JOBS:
                await self._submit(self._random.uniform(30, 90))
            await asyncio.sleep(0.25)

    async def _run_runtime(self) -> None:
        async for change in self._client.follow(after=0):
            own = change.value
            if (
                isinstance(own, Placement)
                and own.state in ("reserved", "stopping")
                and not own.finishing
            ):
                self._spawn(self._carry_out(own))

    async def _carry_out(self, placement: Placement) -> None:
        await asyncio.sleep(self._random.uniform(0.3, 1.5))
        verb: Callable[..., Awaitable[object]]
        verb = self._client.confirm if placement.state == "reserved" else self._client.release
        if placement.state == "stopping" and (worker := self._workers.pop(placement.id, None)):
            worker.close()
        elif placement.state == "reserved" and placement.port and placement.id not in self._workers:
            try:
                self._workers[placement.id] = await self._listen(placement.port)
            except OSError:  # something else has the port, so its replacement gets another
                verb = self._client.release
        if placement.cause == "preempted":
            verb = partial(self._client.release, cause="preempted")
        with suppress(Conflict, NotFound):
            await verb(placement.workload, tenant=placement.tenant, id=placement.id)
