"""Two simulated teams that share the H100s."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any

from moorage.client import AsyncClient
from moorage.model.gangs import Gang
from moorage.model.workload import Workload

H100 = "gpu_model=H100"
GUARANTEE = 32  # GPUs, which is one of the three racks
RACK = 4  # nodes


class Teams:
    def __init__(self, client: AsyncClient) -> None:
        self._client, self._numbers = client, count(1)

    async def keep_training(self, say: Callable[[str], None]) -> None:
        for team in ("nlp", "vision"):
            await self._client.put_tenant(team, guarantee={"gpu": GUARANTEE})
        while True:
            await self._borrow_and_reclaim(say)

    async def _borrow_and_reclaim(self, say: Callable[[str], None]) -> None:
        client = self._client
        await client.place_each(
            self._job("nlp", "tune", gpu=8, time_limit=20 + 2 * number, preemptible=True)
            for number in range(11)
        )
        (share,) = await client.shares(tenant="nlp")
        say(f"nlp borrows {share.borrowed.get('gpu', 0) // 1_000} idle GPUs")
        await asyncio.sleep(8)

        claim = await self._gang("vision", "train")
        say(f"vision claims a rack of its guarantee, for {claim}")
        await self._until_placed(claim, "vision")
        say(f"{claim} runs, and nlp's jobs on that rack wait again")

        waiting = await self._gang("vision", "sweep")
        say(f"{waiting} is past that guarantee, so it waits for a rack, and short jobs backfill")
        while (await client.gang(waiting, tenant="vision")).state == "queued":
            await client.place(self._job("vision", "eval", gpu=8, time_limit=2, preemptible=True))
            await asyncio.sleep(3)
        say(f"{waiting} runs")
        while await client.placements(tenant="nlp"):
            await asyncio.sleep(2)

    def _job(self, team: str, kind: str, **fields: Any) -> Workload:
        name = f"{kind}-{next(self._numbers)}"
        return Workload(name, tenant=team, selector=H100, wait=True, **fields)

    async def _gang(self, team: str, kind: str) -> str:
        is_borrowed = kind == "sweep"
        members = [
            self._job(
                team, kind, gpu=8, time_limit=45, preemptible=is_borrowed, priority=int(is_borrowed)
            )
            for _ in range(RACK)
        ]
        gang = Gang(f"{kind}-{next(self._numbers)}", members, within="rack", wait=True)
        return (await self._client.place_gang(gang)).name

    async def _until_placed(self, gang: str, team: str) -> None:
        while (await self._client.gang(gang, tenant=team)).state == "queued":
            await asyncio.sleep(0.5)
