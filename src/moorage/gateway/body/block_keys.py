"""Keys for the blocks of a prompt. Each covers all before it, and is the same in every process."""

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

BYTES_PER_TOKEN = 4  # of a packed id, and roughly of text
TOKENS_PER_KEY = 16  # engines' blocks are most often a multiple of this
PACKED_BLOCK = TOKENS_PER_KEY * BYTES_PER_TOKEN


def of(data: bytes, before: int = 0) -> int:
    return xxh3_64_intdigest(data, before)


def of_text(text: str | None, before: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), before) if text else before


def chain(data: bytes, end: int, size: int, key: int) -> list[int]:
    """A key for each block of `size` bytes that starts before `end`. `key` is the one before them."""
    return [key := xxh3_64_intdigest(data[at : at + size], key) for at in range(0, end, size)]


def of_tokens(packed: bytes, before: int) -> list[int]:
    """Of the whole blocks only."""
    return chain(packed, len(packed) - PACKED_BLOCK + 1, PACKED_BLOCK, before)


def pack(tokens: Iterable[int]) -> bytes:
    """Raises `OverflowError` for a number that is no token's id."""
    return array("I", tokens).tobytes()
