"""Replies to calls that had an `Idempotency-Key`, so that a repeat is answered and not done again.

Each is stored in the same commit as what its call did.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from moorage.model.errors import Conflict
from moorage.store.base import Row

KIND = "reply"
KEPT_SECONDS = 3_600
KEPT_BYTES = 48 * 2**20
_OVERHEAD = 250  # bytes that an entry takes besides its body


class Remembered(msgspec.Struct, array_like=True, gc=False):
    request: str  # a hash of it
    status: int
    body: str
    expires: float


def fingerprint(*parts: str | bytes) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else part.encode(errors="replace"))
        hashed.update(b"\0")
    return hashed.hexdigest()


class Replies:
    def __init__(self, save: Callable[[Row], None], clock: Callable[[], float]) -> None:
        self._save, self._clock = save, clock
        self._kept: OrderedDict[str, Remembered] = OrderedDict()
        self._bytes = 0

    def load(self, row: Row) -> None:
        self._keep(row.key, msgspec.json.decode(row.value or "", type=Remembered))

    def find(self, key: str, request: str) -> Remembered | None:
        reply = self._kept.get(key)
        if reply is not None and reply.request != request:
            raise Conflict("this Idempotency-Key was used for another request; use a new one")
        return reply

    def add(self, key: str, request: str, status: int, body: bytes) -> None:
        now = self._clock()
        reply = Remembered(request, status, body.decode(), now + KEPT_SECONDS)
        self._keep(key, reply)
        self._save(
            Row(KIND, key, int(now * 1_000), reply.expires, msgspec.json.encode(reply).decode())
        )
        while self._bytes > KEPT_BYTES or next(iter(self._kept.values())).expires < now:
            oldest, gone = self._kept.popitem(last=False)
            self._bytes -= len(gone.body) + _OVERHEAD
            self._save(Row(KIND, oldest, 0, None, None))
            if not self._kept:
                break

    def _keep(self, key: str, reply: Remembered) -> None:
        self._kept[key] = reply
        self._bytes += len(reply.body) + _OVERHEAD
