"""Runs a gateway: its socket, where its workers come from, and a graceful stop."""

import asyncio
import gc
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

import structlog
import uvloop

from moorage import listening
from moorage.gateway.connection import ClientConnection
from moorage.gateway.discovery import file_watcher, instance_id, service_watcher
from moorage.gateway.discovery.service_watcher import ServiceWatcher
from moorage.gateway.http import sockets
from moorage.gateway.keys.key_file import ApiKeys
from moorage.gateway.proxy import Proxy
from moorage.gateway.settings import Settings
from moorage.gateway.upstream import targets

FIRST_CHECK_SECONDS = 1

log = structlog.get_logger()


def serve(settings: Settings) -> None:
    """Until SIGTERM or SIGINT."""
    tls = listening.serving_tls(settings.tls_cert, settings.tls_key)
    sockets.raise_file_limit(2 * settings.max_connections + 1_000)
    with ExitStack() as stack:
        listener = stack.enter_context(listening.listen(*settings.listen))
        proxy, port, watchers = Proxy(settings), listener.getsockname()[1], []
        if settings.service:
            name = settings.name or f"{socket.gethostname()}:{port}"
            instance = stack.enter_context(instance_id.instance(name))
            watchers = service_watcher.watchers(proxy, name, instance)
        uvloop.run(_run(proxy, listener, tls, watchers))


async def _run(
    proxy: Proxy,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    watchers: list[ServiceWatcher],
) -> None:
    loop, settings, signals = asyncio.get_running_loop(), proxy.settings, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.set)
    # Operators send SIGHUP to reload, which happens by itself. From a terminal it means stop.
    loop.add_signal_handler(signal.SIGHUP, signals.set if sys.stderr.isatty() else lambda: None)
    tasks: list[asyncio.Task[None]] = []

    def start_task(loop_forever: Coroutine[Any, Any, None]) -> None:
        tasks.append(asyncio.create_task(loop_forever))
        tasks[-1].add_done_callback(lambda _: signals.set())  # only a bug ends one

    start_task(proxy.run_ticks())
    if settings.keys:
        start_task(
            file_watcher.load(settings.keys, ApiKeys, lambda keys: setattr(proxy, "keys", keys))
        )
    if watchers:
        await service_watcher.start(watchers)
        for watcher in watchers:
            start_task(watcher.run())
    elif settings.workers_file:
        start_task(
            file_watcher.load(
                settings.workers_file, lambda p: targets.from_file(p, settings), proxy.backends.set
            )
        )
    else:
        proxy.backends.set(targets.from_flags(settings))
    await _until(lambda: not proxy.backends.unchecked, FIRST_CHECK_SECONDS)

    gc.freeze()
    gc.set_threshold(10_000)
    handshake = settings.client_timeout if tls else None
    url = listening.url_of("https" if tls else "http", *listener.getsockname()[:2])
    server = await loop.create_server(
        lambda: ClientConnection(proxy),
        sock=listener,
        backlog=4_096,
        ssl=tls,
        ssl_handshake_timeout=handshake,
        ssl_shutdown_timeout=settings.stream_timeout if tls else None,
    )
    log.info("listening", url=url, policy=settings.policy)
    await signals.wait()

    signals.clear()
    server.close()
    await _drain_connections(proxy, signals)
    if proxy.usage_log:
        proxy.usage_log.close()
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    await asyncio.gather(*(watcher.sign_off() for watcher in watchers))
    log.info("stopped")


async def _drain_connections(proxy: Proxy, again: asyncio.Event) -> None:
    """Let requests finish, until --stop-timeout or a second signal."""

    def is_over() -> bool:
        for connection in list(proxy.connections):
            connection.close_if_idle()
        return not proxy.connections or again.is_set()

    proxy.is_stopping = True
    log.info("stopping", in_flight=len(list(proxy.in_flight())))
    await _until(is_over, proxy.settings.stop_timeout)
    proxy.backends.set([])
    for connection in list(proxy.connections):
        connection.abort()


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    end = monotonic() + seconds
    while not condition() and monotonic() < end:
        await asyncio.sleep(0.02)
