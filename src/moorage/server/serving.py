"""Runs a server: its socket, its logs, its first token, and a graceful stop."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog
import uvicorn
import uvloop

from moorage import listening
from moorage.client import saved_tokens
from moorage.model.access import digest, new_secret
from moorage.server.app import Application
from moorage.server.external import sync, systems
from moorage.server.http.connections import IDLE_SECONDS, Connections
from moorage.server.http.limits import Limits
from moorage.server.leadership.elector import LeaderElector
from moorage.server.leadership.leader_state import LeaderState
from moorage.server.settings import Settings
from moorage.store import open_store

STOP_SECONDS = 5
OWN_FILES = 128
MOST_UNCOMMITTED = 2_000  # changes, before a busy tenant is held to its share

log = structlog.get_logger()


def serve(settings: Settings, admin_secret: str | None, *, new_admin: bool) -> None:
    """Until SIGTERM or SIGINT. `admin_secret` is for a new store, or `new_admin`."""
    # A call's objects live until its commit. An earlier collection would only promote them.
    gc.set_threshold(20_000)
    store = open_store(settings.db)
    external_systems = systems.from_settings(settings)
    listening.trusting(settings.tls_ca)
    listening.serving_tls(settings.tls_cert, settings.tls_key)
    with listening.listen(*settings.listen) as listener:
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.tls_cert else "http"
        url = listening.url_of(scheme, host, port)
        everywhere = host in ("0.0.0.0", "::")
        advertised = settings.advertise or (
            f"{scheme}://{socket.gethostname()}:{port}" if everywhere else url
        )

        async def first_token(leader: LeaderState) -> None:
            nonlocal new_admin
            if new_admin or not any(leader.tokens):
                secret = admin_secret or new_secret()
                # Saved before it is stored: a crash between the two must not lock everyone out.
                path = saved_tokens.save(
                    url, secret, store=store.identity, required=admin_secret is None
                )
                leader.tokens.add(digest(secret), name="admin", role="admin")
                await leader.wait_committed()
                new_admin = False
                log.info("made an administrator's token", saved_in=path)
            elif (kept := saved_tokens.of_store(store.identity)) and leader.tokens.find(kept):
                # Another store may have been served at this address since.
                saved_tokens.save(url, kept, store=store.identity, required=False)

        async def on_started_leading(leader: LeaderState) -> None:
            await first_token(leader)
            await sync.run_all(leader, external_systems)

        if scheme == "http" and not saved_tokens.is_loopback(host):
            log.warning("tokens will cross the network in the clear; set tls_cert and tls_key")
        log.info("listening", url=url)
        uvloop.run(_run(LeaderElector(settings, store, advertised, on_started_leading), listener))


def _most_connections(wanted: int) -> int:
    """Each agent and each wait keeps one open, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - OWN_FILES, 10))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`_run` handles signals: open streams must be told to end before uvicorn waits for them."""
        yield


async def _run(elector: LeaderElector, listener: socket.socket) -> None:
    settings = elector.settings
    connections = Connections(_most_connections(settings.max_connections))
    limits = Limits(
        connections.most,
        settings.tenant_calls,
        settings.tenant_share,
        lambda: elector.leader is not None and elector.leader.uncommitted > MOST_UNCOMMITTED,
    )
    elector.metrics.connections.set_function(lambda: connections.count)
    elector.metrics.open_calls.set_function(lambda: limits.total_open)
    application = Application(elector, limits)
    server = _Server(
        uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            http=connections.protocol(),
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
    )

    def stop(_: object = None) -> None:
        server.should_exit = True
        elector.begin_shutdown()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    electing = asyncio.create_task(elector.run())
    electing.add_done_callback(stop)
    await asyncio.wait(
        [electing, asyncio.create_task(elector.leader_known.wait())],
        timeout=1,
        return_when="FIRST_COMPLETED",
    )
    sweeping = asyncio.create_task(connections.close_overdue())
    await server.serve([listener])
    sweeping.cancel()
    await application.close()
    electing.cancel()
    with suppress(asyncio.CancelledError):
        await electing
    log.info("stopped")
