"""Checks whether workloads are `ready`: often while they start, and now and then once they run."""

import http.client
import socket
import ssl
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from threading import Event, Thread

from moorage.model.records import Placement, handle, spec_in

TIMEOUT = 5  # seconds
SETTLE_SECONDS = 1  # a workload with no port is ready once it has run this long
RUNNING_SECONDS = 5  # between the checks of one that has passed
MOST_MISSED = 3  # of those, in a row
NOT_YET = "has yet to pass its ready check"


class Probe:
    def __init__(self, placement: Placement, on_change: Callable[[], None]) -> None:
        self.placement, self._on_change, self.stopped = placement, on_change, Event()
        self.failure = NOT_YET if placement.state == "reserved" else None

    def run(self) -> None:
        began, missed = time.monotonic(), 0
        pause: float = 0 if self.placement.port else SETTLE_SECONDS
        while not self.stopped.wait(pause):
            why = check(self.placement)
            missed = missed + 1 if why else 0
            if why != self.failure and (self.failure or missed >= MOST_MISSED):
                self.failure = why
                self._on_change()
            pause = (
                min(0.02 + (time.monotonic() - began) / 50, 0.5)
                if self.failure
                else RUNNING_SECONDS
            )


class Probes:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._probes = on_change, dict[str, Probe]()
        self._starting: set[str] = set()

    def follow(self, placements: Iterable[Placement], listed: Collection[str]) -> None:
        checked = (
            p for p in placements if spec_in(p).life.ready and p.state in ("reserved", "running")
        )
        wanted = {handle(placement): placement for placement in checked}
        self._starting = {
            name for name, placement in wanted.items() if placement.state == "reserved"
        }
        for name in self._probes.keys() - wanted.keys():
            self._probes.pop(name).stopped.set()
        for name in wanted.keys() & listed:
            if name not in self._probes:
                self._probes[name] = Probe(wanted[name], self._on_change)
                Thread(target=self._probes[name].run, daemon=True).start()
            self._probes[name].placement = wanted[name]

    def unready(self, listed: Collection[str]) -> dict[str, str]:
        failures = dict.fromkeys(self._starting, NOT_YET) | {
            n: p.failure for n, p in self._probes.items()
        }
        return {name: why for name, why in failures.items() if why and name in listed}


def check(placement: Placement) -> str | None:
    """Why it is not ready. It is asked where gateways will ask."""
    life, host, port = spec_in(placement).life, placement.address or "127.0.0.1", placement.port
    if port is None or life.ready is None:
        return None
    try:
        if life.ready.path is None:
            with socket.create_connection((host, port), TIMEOUT):
                return None
        with closing(_connection(host, port, life.metadata.get("gateway/scheme"))) as connection:
            connection.request("GET", life.ready.path)
            status = connection.getresponse().status
        return None if 200 <= status < 300 else f"answers {status} at {life.ready.path[:200]}"
    except ConnectionRefusedError:
        return f"does not listen on port {port}"
    except (OSError, UnicodeError, http.client.HTTPException):
        return f"does not answer on port {port}"


def _connection(host: str, port: int, scheme: str | None) -> http.client.HTTPConnection:
    if scheme != "https":
        return http.client.HTTPConnection(host, port, timeout=TIMEOUT)
    # No secret is sent, and only the status is read.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=TIMEOUT, context=unverified)
