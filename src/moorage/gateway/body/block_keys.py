"""Keys for the blocks of a prompt. Each covers all before it, and is the same in every process."""

import struct
from array import array
from collections.abc import Iterable
from itertools import chain

from xxhash import xxh3_64_intdigest

BYTES_PER_TOKEN = 4  # of a packed id, and roughly of text
TOKENS_PER_KEY = 16  # engines' blocks are most often a multiple of this
PACKED_BLOCK = TOKENS_PER_KEY * BYTES_PER_TOKEN


def of(data: bytes, before: int = 0) -> int:
    return xxh3_64_intdigest(data, before)


def of_text(text: str | None, before: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), before) if text else before


def of_blocks(data: bytes, size: int, before: int) -> list[int]:
    """Of each whole block of `size` bytes.

    `keys` is read while it grows, so each key seeds the next. That takes half the time of a loop.
    """
    blocks = struct.iter_unpack(f"{size}s", memoryview(data)[: len(data) - len(data) % size])
    keys = [before]
    keys.extend(map(xxh3_64_intdigest, chain.from_iterable(blocks), keys))
    return keys[1:]


def of_tokens(packed: bytes, before: int) -> list[int]:
    return of_blocks(packed, PACKED_BLOCK, before)


def pack(tokens: Iterable[int]) -> bytes:
    """Raises `OverflowError` for a number that is no token's id."""
    return array("I", tokens).tobytes()
