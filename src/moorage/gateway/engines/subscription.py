"""One connection to an engine's ZeroMQ sockets: its live events, and the replay of those missed."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NoReturn

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from moorage.gateway.engines.cache_view import CacheView
from moorage.gateway.engines.dialect import EventPorts, NoEvents

CONNECT_SECONDS = 5
REPLAY_SECONDS = 2  # for each batch
IDLE_SECONDS = 5  # then it asks for a replay, since no later batch would show that one is missing
MAX_MESSAGE = 16 * 2**20
MAX_WAITING = 1_000  # messages

_END_OF_REPLAY = 2**64 - 1


@cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def _socket(kind: int, host: str) -> Any:
    socket = _context().socket(kind)
    socket.linger, socket.maxmsgsize, socket.rcvhwm = 0, MAX_MESSAGE, MAX_WAITING
    socket.heartbeat_ivl, socket.heartbeat_timeout = 5_000, 20_000  # a dead host closes nothing
    socket.ipv6 = ":" in host
    return socket


def _address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _batch(frames: list[bytes]) -> tuple[int, bytes] | None:
    """Its number and its payload are the last two frames, in every release, live or replayed."""
    is_batch = len(frames) >= 2 and len(frames[-2]) == 8
    return (int.from_bytes(frames[-2]), frames[-1]) if is_batch else None


async def run(
    host: str, ports: EventPorts, begin: Callable[[], CacheView], check: Callable[[CacheView], None]
) -> NoReturn:
    """Calls `begin` once it is connected, and `check` around each batch. It ends in `NoEvents`."""
    try:
        with ExitStack() as stack:
            live = stack.enter_context(_socket(zmq.SUB, host))
            monitor = stack.enter_context(
                live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            )
            stack.callback(live.disable_monitor)
            live.subscribe(b"")
            live.connect(_address(host, ports.live))
            if not await _is_connected(monitor):
                raise NoEvents(f"nothing publishes on its port {ports.live}")
            reader = _Reader(live, host, ports.replay, begin(), check)
            tasks = [asyncio.create_task(reader.run()), monitor.recv_multipart()]
            for task in tasks:
                stack.callback(task.cancel)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
    except zmq.ZMQError as error:
        raise NoEvents(f"its events cannot be reached: {error}") from None
    raise NoEvents("its events have stopped")


async def _is_connected(monitor: Any) -> bool:
    if not await monitor.poll(1_000 * CONNECT_SECONDS):
        return False
    event = parse_monitor_message(await monitor.recv_multipart())["event"]
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


class _Reader:
    def __init__(
        self,
        live: Any,
        host: str,
        replay: int | None,
        view: CacheView,
        check: Callable[[CacheView], None],
    ) -> None:
        self._live, self._host, self._replay_port = live, host, replay
        self._view, self._check = view, check

    async def run(self) -> None:
        view = self._view
        await self._replay()
        while True:
            self._check(view)
            if not await self._live.poll(1_000 * IDLE_SECONDS):
                await self._replay()
            elif batch := _batch(await self._live.recv_multipart()):
                if batch[0] > view.next:
                    await self._replay()
                self._receive(batch)
            await asyncio.sleep(0)  # requests go on while events pour in

    def _receive(self, batch: tuple[int, bytes]) -> None:
        self._check(self._view)
        self._view.receive(*batch)

    async def _replay(self) -> None:
        """An engine drops what a reader cannot take at once, so a gap is asked for again."""
        while self._replay_port and await self._replay_once(self._replay_port):
            pass

    async def _replay_once(self, port: int) -> bool:
        """Whether it gave some batches, but not all."""
        view, count = self._view, 0
        with _socket(zmq.DEALER, self._host) as socket:
            socket.connect(_address(self._host, port))
            await socket.send_multipart(
                [b"", (start := min(view.next, _END_OF_REPLAY)).to_bytes(8)]
            )
            while await socket.poll(1_000 * REPLAY_SECONDS):
                batch = _batch(await socket.recv_multipart())
                if batch is None or batch[0] == _END_OF_REPLAY or batch[0] < view.next:
                    return False
                if count and batch[0] > view.next:
                    break
                self._receive(batch)
                count += 1
                await asyncio.sleep(0)
        return view.next > start
