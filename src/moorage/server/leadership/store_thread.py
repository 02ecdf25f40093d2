"""Runs a store's methods, which block, one at a time beside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from moorage.model.errors import Unavailable
from moorage.store.base import Store

T = TypeVar("T")

TIMEOUT = 8.0
LOAD_TIMEOUT = 600.0


class StoreThread:
    def __init__(self, store: Store) -> None:
        self._store, self._thread = store, ThreadPoolExecutor(1, "store")

    async def call(self, method: Callable[..., T], *args: Any, timeout: float = TIMEOUT) -> T:
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.get_running_loop().run_in_executor(self._thread, method, *args)
        except TimeoutError:
            raise Unavailable(f"{self._store.name} did not answer in {timeout:g} s") from None

    async def close(self) -> None:
        with suppress(Unavailable):
            await self.call(self._store.close, timeout=2)
        self._thread.shutdown(wait=False)
