"""Decodes a batch of cache events, in either of their two encodings. No I/O."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from moorage.gateway.engines.dialect import Events

UNREADABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)

BlockId = int | Annotated[bytes, Meta(max_length=64)]  # the engine's own hash, which is opaque

# Other kinds keep only a part of the prompt, such as a sliding window.
_WHOLE_PROMPT = (None, "full_attention", "mla_attention", "sink_full_attention")


class _Tiered(Struct, kw_only=True, gc=False):
    block_hashes: list[BlockId]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None

    @property
    def is_on_gpu(self) -> bool:
        """Whether it is about the cache that gives hits, and not a slower tier or another machine's."""
        return self.medium in (None, "GPU") and self.locality != "REMOTE" and not self.ownership


class BlockStored(_Tiered, kw_only=True):
    parent_block_hash: BlockId | None = None
    token_ids: list[int]
    block_size: Annotated[int, Meta(ge=1, le=2**16)]
    lora_name: Annotated[str, Meta(max_length=1_024)] | None = None
    extra_keys: list[list[Any] | None] | None = None
    cache_salt: Any = None
    kv_cache_spec_kind: str | None = None

    @property
    def is_of_whole_prompt(self) -> bool:
        return self.kv_cache_spec_kind in _WHOLE_PROMPT

    def extra(self, block: int) -> bytes:
        """What besides tokens and an adapter sets a block apart, such as an image or a salt."""
        keys = self.extra_keys[block] if self.extra_keys and block < len(self.extra_keys) else None
        others = [key for key in keys or () if key != self.lora_name]
        salt = self.cache_salt
        if isinstance(salt, dict):  # SGLang's last array encoding has a map here
            salt = salt.get("cache_salt")
        return repr((others, salt)).encode() if others or salt else b""


class BlockRemoved(_Tiered, kw_only=True):
    pass


class AllBlocksCleared(Struct):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class _Batch(Struct, array_like=True):
    time: float
    events: list[dict[str, Any] | list[Any]]


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_STORED = ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium")
_KINDS: dict[str, type[Event]] = {
    k.__name__: k for k in (BlockStored, BlockRemoved, AllBlocksCleared)
}


def decode(payload: bytes, dialect: Events) -> tuple[float, list[Event]]:
    """The engine's time, and the events of the kinds that are known. Raises one of `UNREADABLE`."""
    batch, events = _decode_batch(payload), []
    for given in batch.events:
        if isinstance(given, list):
            is_stored = given[:1] == ["BlockStored"]
            names = (
                _STORED + dialect.stored
                if is_stored
                else ("block_hashes", "medium", *dialect.removed)
            )
            given = dict(zip(("type", *names), given, strict=False))
        if kind := _KINDS.get(given.get("type", "")):
            events.append(msgspec.convert(given, kind, builtin_types=[bytes]))
    return batch.time, events
