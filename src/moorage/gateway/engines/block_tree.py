"""One engine's cached blocks, by its ids for them, with the gateway's keys for their tokens. No I/O.

A block's keys follow from its parent's. A gateway that subscribes late meets blocks whose parent it
never saw, and a hit is not reported, so it never will. Such orphans are kept until a prompt that was
sent to the worker shows what comes before them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from moorage.gateway.body import block_keys
from moorage.gateway.body.block_keys import BYTES_PER_TOKEN, PACKED_BLOCK
from moorage.gateway.engines.events import BlockId, BlockRemoved, BlockStored

MAX_BLOCKS = 500_000
MAX_TOKENS = 8_000_000


class Prompt(NamedTuple):
    """`root` is the key before its first block: that of its adapter, if it has one."""

    tokens: bytes
    root: int
    keys: list[int]


class _Block(Struct, gc=False):
    """`tokens` is all its own while it is an orphan, and then those that have filled no key yet."""

    parent: BlockId | None
    tokens: bytes
    size: int
    extra: bytes = b""
    last_key: int | None = None  # None for an orphan
    keys: tuple[int, ...] = ()


class BlockTree:
    """`stored` and `removed` gather the keys that come and go, for the caller to take."""

    def __init__(self) -> None:
        self.stored: list[int] = []
        self.removed: list[int] = []
        self.block_size = block_keys.TOKENS_PER_KEY
        self._blocks: dict[BlockId, _Block] = {}
        self._orphans: dict[BlockId | None, set[BlockId]] = {}  # by parent
        self._group: int | None = None  # hybrid models report the same tokens in several
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._blocks) > MAX_BLOCKS or self._bytes > MAX_TOKENS * BYTES_PER_TOKEN

    def keys(self) -> list[int]:
        return [key for block in self._blocks.values() for key in block.keys]

    def store(self, event: BlockStored, recent: Iterable[Prompt]) -> None:
        """Raises `OverflowError` for a token that is none."""
        if not (event.is_of_whole_prompt and self._is_followed(event)):
            return
        tokens, size = block_keys.pack(event.token_ids), event.block_size * BYTES_PER_TOKEN
        if not 0 <= len(event.block_hashes) * size - len(tokens) < size:
            return  # some of its blocks are left out, and it does not say which
        self.block_size, parent = event.block_size, event.parent_block_hash
        has_extra = event.extra_keys or event.cache_salt
        for number, block_id in enumerate(event.block_hashes):
            if block_id not in self._blocks:
                part = tokens[number * size : (number + 1) * size]
                block = _Block(parent, part, len(part), event.extra(number) if has_extra else b"")
                self._add(block_id, block, event.lora_name)
            parent = block_id
        if event.block_hashes and self._blocks[event.block_hashes[0]].last_key is None:
            root = block_keys.of_text(event.lora_name)
            self._adopt(
                event.block_hashes[0], tokens, (sent for sent in recent if sent.root == root)
            )

    def remove(self, event: BlockRemoved) -> None:
        """A block that was stored twice goes with its first copy: a hit can be reported as a store."""
        for block_id in event.block_hashes if self._is_followed(event) else ():
            if block := self._blocks.pop(block_id, None):
                self._bytes -= block.size + len(block.extra)
                self.removed += block.keys
                if block.last_key is None:
                    self._orphans[block.parent].remove(block_id)
                    if not self._orphans[block.parent]:
                        del self._orphans[block.parent]

    def _is_followed(self, event: BlockStored | BlockRemoved) -> bool:
        if self._group is None and isinstance(event, BlockStored) and event.is_on_gpu:
            self._group = event.group_idx
        return event.is_on_gpu and event.group_idx in (None, self._group)

    def _add(self, block_id: BlockId, block: _Block, adapter: str | None) -> None:
        parent = None if block.parent is None else self._blocks.get(block.parent)
        self._blocks[block_id] = block
        self._bytes += block.size + len(block.extra)
        if block.parent is None:
            self._link(block_id, block_keys.of_text(adapter), b"")
        elif parent is not None and parent.last_key is not None:
            self._link(block_id, parent.last_key, parent.tokens)
        else:
            self._orphans.setdefault(block.parent, set()).add(block_id)

    def _link(self, block_id: BlockId, key: int, rest: bytes) -> None:
        """Work out the keys of a block, and of the orphans under it."""
        pending = [(block_id, key, rest)]
        while pending:
            block_id, key, rest = pending.pop()
            block = self._blocks[block_id]
            key = block_keys.of(block.extra, key) if block.extra else key
            tokens = rest + block.tokens
            block.keys = tuple(block_keys.of_tokens(tokens, key))
            block.last_key = key = block.keys[-1] if block.keys else key
            block.tokens = rest = tokens[len(block.keys) * PACKED_BLOCK :]
            self.stored += block.keys
            if block_id in self._orphans:
                pending += [(child, key, rest) for child in self._orphans.pop(block_id)]

    def _adopt(self, orphan: BlockId, tokens: bytes, recent: Iterable[Prompt]) -> None:
        """Find its place in a prompt. All before it is cached too, and is taken to go with its parent."""
        places: dict[bytes, Prompt] = {}  # by all that comes before it
        for sent in recent:
            at = sent.tokens.find(tokens[:PACKED_BLOCK])
            is_aligned = at > 0 and not at % (self.block_size * BYTES_PER_TOKEN)
            if is_aligned and tokens.startswith(sent.tokens[at : at + len(tokens)]):
                places[sent.tokens[:at]] = sent
        if len(places) != 1:
            return
        ((before, prompt),) = places.items()
        at = len(before)
        unseen = self._blocks[orphan].parent
        while unseen is not None and (above := self._blocks.get(unseen)) and at > 0:
            at, unseen = at - above.size, above.parent
            if not (above.size and prompt.tokens.startswith(above.tokens, at)):
                return
        if unseen is not None and at > 0:
            self._blocks[unseen] = _Block(None, prompt.tokens[:at], at)
            self._bytes += at
            self._link(unseen, prompt.root, b"")
