"""Runs the calls for the pods of a gang, or for a preemptor's victims, side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from moorage.model.errors import MoorageError

T = TypeVar("T")

AT_ONCE = 32


async def for_each(items: Sequence[T], call: Callable[[T], Awaitable[object]]) -> None:
    """Raises the first error only once every call has ended, so that no write is left under way."""
    if len(items) == 1:
        await call(items[0])
        return
    left, errors = iter(items), list[MoorageError]()

    async def work() -> None:
        for item in left:
            try:
                await call(item)
            except MoorageError as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in items[:AT_ONCE]))
    if errors:
        raise errors[0]
