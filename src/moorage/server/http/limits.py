"""Limits on the calls that are open, and each tenant's share of the server's time.

One event loop runs every call, so the time that one takes is time that all others wait. A caller that
has taken more than its share lately is busy, and its calls wait in line. They are run when it has earned
more time, or whenever no other caller's call is under way. So a tenant that is alone has the whole server.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Hashable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Generic, TypeVar

from moorage.model.access import Token
from moorage.model.errors import Overloaded, Unavailable

T = TypeVar("T")

BURST_SECONDS = 0.02  # that a caller can take beyond its share before it is busy
MOST_DEBT_SECONDS = 0.25  # for time that nobody else wanted
LONG_CALL_SECONDS = 0.001
MOST_WAIT_SECONDS = 4  # that a caller's line would take to run. A client's try ends after 5
MOST_WAITING_BYTES = 64 * 2**20
REFUSALS_PER_SECOND = 500  # of one caller. More are answered late, to slow one that never pauses
CALLS_PER_NODE = 32
RESERVED = 0.1  # of the connections, for administrators, heartbeats and releases


class TooManyCalls(Overloaded):
    """The caller's own doing: 429. A plain `Overloaded` is the whole server's: 503."""


class Account:
    """The time that one caller has taken."""

    def __init__(self, share: float) -> None:
        self._share, self._debt, self._at = share, 0.0, monotonic()
        self.served = 0.0  # orders the busy callers: see `Limits._run_line`
        self.cost = 0.0  # of its recent calls, on average
        self.line: deque[asyncio.Future[None]] = deque()
        self.waiting_bytes = 0
        self.refused_until = 0.0
        self.slow_work = asyncio.Lock()

    def debt(self) -> float:
        now = monotonic()
        self._debt, self._at = max(self._debt - self._share * (now - self._at), 0), now
        return self._debt

    def charge(self, seconds: float) -> None:
        self._debt = min(self.debt() + seconds, max(seconds, MOST_DEBT_SECONDS))
        self.served += seconds
        self.cost += (seconds - self.cost) / 8


class Limits:
    """While `is_behind`, commits lag, so a busy caller gets only its share."""

    def __init__(
        self, connections: int, tenant_calls: int, share: float, is_behind: Callable[[], bool]
    ) -> None:
        self.most_open, self.tenant_calls = math.ceil(connections * (1 - RESERVED)), tenant_calls
        self.refusals_left = math.ceil(connections * RESERVED / 2)  # that can be answered late
        self.open: Counter[Hashable] = Counter()  # calls and streams, by caller
        self.total_open = 0
        self.under_way = 0  # calls that have not had to wait, and are not held for a change
        self._share, self._is_behind = share, is_behind
        self._accounts: dict[Hashable, Account] = {}
        self._in_line: set[Account] = set()
        self._served = 0.0  # that of the last account whose call was run from the line
        self._runner: asyncio.Task[None] | None = None

    def ticket(self, caller: Token, *, is_essential: bool) -> "Ticket":
        """A tenant's essential calls are counted and charged apart, so they wait behind no other."""
        owner = caller.tenant or (caller.id,)
        account = None
        if caller.tenant or caller.role == "read-only":
            key = owner, is_essential or caller.role == "node"
            account = self._accounts.get(key) or self._accounts.setdefault(
                key, Account(self._share)
            )
        if caller.role == "admin":
            return Ticket(self, owner, account, math.inf, is_essential=True)
        if is_essential:
            return Ticket(self, (owner, True), account, self.most_open / 2, is_essential=True)
        if caller.role == "node":
            return Ticket(self, (caller.id,), account, CALLS_PER_NODE)
        return Ticket(self, owner, account, self.tenant_calls)

    def passing_on(self, *, is_essential: bool) -> "Ticket":
        """On a standby, which cannot tell callers apart, and needs a second file for each call."""
        if not is_essential and self.total_open >= self.most_open / 2:
            raise Unavailable("this standby has too many calls open; try the leader")
        return Ticket(self, None, None, math.inf)

    def join_line(self, account: Account) -> asyncio.Future[None]:
        if not account.line:
            account.served = max(account.served, self._served)
        account.line.append(turn := asyncio.get_running_loop().create_future())
        self._in_line.add(account)
        if self._runner is None:
            self._runner = asyncio.create_task(self._run_line())
        return turn

    async def _run_line(self) -> None:
        """One call in each turn of the event loop, of the caller that has been served least."""
        while self._in_line:
            is_free = not (self.under_way or self._is_behind())
            due = [own for own in self._in_line if is_free or own.debt() <= BURST_SECONDS]
            if not due:
                await asyncio.sleep(0.001)
                continue
            account = min(due, key=lambda own: own.served)
            turn, self._served, began = account.line.popleft(), account.served, monotonic()
            if not account.line:
                self._in_line.remove(account)
            if not turn.done():
                turn.set_result(None)
            await asyncio.sleep(0)
            # A call that came meanwhile takes a few turns to be accepted, read and begun.
            for _ in range(4 if monotonic() - began > LONG_CALL_SECONDS else 0):
                await asyncio.sleep(0)
        self._runner = None


class Ticket:
    """One call's or stream's place. An essential one is refused only past its owner's `most`."""

    __slots__ = ("_account", "_is_essential", "_is_under_way", "_limits", "_most", "_owner")

    def __init__(
        self,
        limits: Limits,
        owner: Hashable,
        account: Account | None,
        most: float,
        *,
        is_essential: bool = False,
    ) -> None:
        self._limits, self._owner, self._account, self._most = limits, owner, account, most
        self._is_essential, self._is_under_way = is_essential, False

    def __enter__(self) -> None:
        self._limits.open[self._owner] += 1
        self._limits.total_open += 1

    def __exit__(self, *_: object) -> None:
        limits = self._limits
        self.set_under_way(False)
        limits.total_open -= 1
        if left := limits.open.pop(self._owner) - 1:
            limits.open[self._owner] = left

    def set_under_way(self, is_under_way: bool) -> None:
        self._limits.under_way += is_under_way - self._is_under_way
        self._is_under_way = is_under_way

    def _is_busy(self) -> bool:
        account = self._account
        return account is not None and (bool(account.line) or account.debt() > BURST_SECONDS)

    async def check(self) -> None:
        """Raises `Overloaded` if the call may not be opened. So one that is refused is never counted."""
        limits, account = self._limits, self._account
        if (count := limits.open[self._owner]) >= self._most:
            await self._refuse(f"this caller has {count:,} calls and streams open", 1)
        if self._is_essential:
            return
        if limits.total_open >= limits.most_open:
            raise Overloaded("the server has too many calls open; nothing was changed", 1)
        if account is not None and account.line:
            wait = len(account.line) * account.cost
            if wait > MOST_WAIT_SECONDS or account.waiting_bytes > MOST_WAITING_BYTES:
                await self._refuse("this caller is over its share of the server's time", wait / 2)

    async def _refuse(self, why: str, seconds: float) -> None:
        if (account := self._account) is not None and self._limits.refusals_left:
            now = monotonic()
            delay = min(max(account.refused_until - now, 0), MOST_WAIT_SECONDS)
            account.refused_until = now + delay + 1 / REFUSALS_PER_SECOND
            self._limits.refusals_left -= 1
            try:
                await asyncio.sleep(delay)
            finally:
                self._limits.refusals_left += 1
        raise TooManyCalls(f"{why}; nothing was changed", min(math.ceil(seconds), 10) or 1)

    async def begin(self, size: int = 0) -> None:
        """Once the whole call has arrived."""
        self.set_under_way(True)
        await self.turn(size)

    async def turn(self, size: int = 0) -> None:
        """Wait, if the caller is busy. `size` is the bytes that the call holds meanwhile."""
        if (account := self._account) is not None and self._is_busy():
            self.set_under_way(False)
            account.waiting_bytes += size
            try:
                await self._limits.join_line(account)
            finally:
                account.waiting_bytes -= size

    def charge(self, seconds: float) -> None:
        if self._account is not None:
            self._account.charge(seconds)

    def charging(self, work: Awaitable[T]) -> Awaitable[T]:
        """For a call that may be held: only the time for which it runs is charged."""
        self.set_under_way(False)
        return work if self._account is None else _Timed(work, self._account.charge)

    async def stream(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        with self:
            while (chunk := await self.charging(anext(chunks, None))) is not None:
                yield chunk
                await self.turn()

    @asynccontextmanager
    async def in_a_thread(self) -> AsyncIterator[None]:
        """A caller does one such thing at a time, and is charged all the time that it takes."""
        async with (self._account or Account(1)).slow_work:
            await self.turn()
            began = monotonic()
            try:
                yield
            finally:
                self.charge(monotonic() - began)


class _Timed(Generic[T]):
    """Awaits `work`, and reports the length of each step that it takes."""

    def __init__(self, work: Awaitable[T], report: Callable[[float], None]) -> None:
        self._work, self._report = work, report

    def __await__(self) -> Generator[Any, Any, T]:
        steps = self._work.__await__()
        step: Callable[[Any], Any] = steps.send
        given = None
        while True:
            began = monotonic()
            try:
                awaited = step(given)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self._report(monotonic() - began)
            try:
                step, given = steps.send, (yield awaited)
            except BaseException as error:
                step, given = steps.throw, error
