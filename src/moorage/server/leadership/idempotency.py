"""Replies to calls that had an `Idempotency-Key`, so that a repeat is answered and not done again.

Each is stored in the same commit as what its call did.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable

import msgspec

from moorage.formats import wire
from moorage.model.errors import Conflict
from moorage.model.frozen import EMPTY
from moorage.store.base import Row

KIND = "reply"
KEPT_SECONDS = 3_600
KEPT_BYTES = 48 * 2**20
_OVERHEAD = 250  # bytes that an entry takes besides its body


class StoredReply(msgspec.Struct, array_like=True, gc=False):
    request: str  # a hash of it
    body: str
    expires: float


def fingerprint(*parts: str | bytes) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else part.encode(errors="replace"))
        hashed.update(b"\0")
    return hashed.hexdigest()


class ReplyCache:
    """A key is `OWNER/KEY`. When full, it evicts the oldest reply of the owner that has most bytes."""

    def __init__(self, save: Callable[[Row], None], clock: Callable[[], float]) -> None:
        self._save, self._clock = save, clock
        self._kept: dict[str, OrderedDict[str, StoredReply]] = {}  # by owner, oldest first
        self._bytes: Counter[str] = Counter()
        self._total = 0
        self.last_position = 0  # each new row has a higher one, so a standby can read on from it

    def load(self, row: Row) -> None:
        self._keep(row.key, wire.decode_whole(row.value or "", StoredReply))
        self.last_position = max(self.last_position, row.position)

    def find(self, key: str, request: str) -> StoredReply | None:
        reply = self._kept.get(_owner(key), EMPTY).get(key)
        if reply is not None and reply.request != request:
            raise Conflict("this Idempotency-Key was used for another request; use a new one")
        return reply

    def add(self, key: str, request: str, body: bytes) -> None:
        now = self._clock()
        reply = StoredReply(request, body.decode(), now + KEPT_SECONDS)
        self._keep(key, reply)
        position = self.last_position = max(int(now * 1e6), self.last_position + 1)
        self._save(Row(KIND, key, position, reply.expires, msgspec.json.encode(reply).decode()))
        self.trim()

    def trim(self) -> None:
        while self._total > KEPT_BYTES:
            self._save(
                Row(KIND, self._drop_oldest(self._bytes.most_common(1)[0][0]), 0, None, None)
            )

    def forget_expired(self) -> None:
        """The store drops these rows by itself."""
        now = self._clock()
        for owner, replies in list(self._kept.items()):
            while replies and next(iter(replies.values())).expires < now:
                self._drop_oldest(owner)

    def _keep(self, key: str, reply: StoredReply) -> None:
        owner = _owner(key)
        if owner not in self._kept:
            self._kept[owner] = OrderedDict()
        if earlier := self._kept[owner].pop(key, None):  # a standby may not yet have dropped it
            self._count(owner, -len(earlier.body) - _OVERHEAD)
        self._kept[owner][key] = reply
        self._count(owner, len(reply.body) + _OVERHEAD)

    def _drop_oldest(self, owner: str) -> str:
        key, reply = self._kept[owner].popitem(last=False)
        self._count(owner, -len(reply.body) - _OVERHEAD)
        if not self._kept[owner]:
            del self._kept[owner], self._bytes[owner]
        return key

    def _count(self, owner: str, size: int) -> None:
        self._bytes[owner] += size
        self._total += size


def _owner(key: str) -> str:
    return key.rpartition("/")[0]
