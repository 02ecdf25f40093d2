"""A mapping that cannot change, so that it can be shared and used as a key."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

V = TypeVar("V")
H = TypeVar("H", bound=Hashable)


class FrozenMap(dict[str, V]):
    """A real dict underneath: reads run at C speed, and it prints and encodes as a dict."""

    __slots__ = ("_hash",)
    _hash: int

    def __hash__(self) -> int:  # type: ignore[override]
        try:
            return self._hash
        except AttributeError:
            self._hash = hash(frozenset(self.items()))
            return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenMap, (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


EMPTY: FrozenMap[Any] = FrozenMap()


@lru_cache(maxsize=8_192)
def _first_seen(value: Hashable) -> Any:
    return value


def shared(value: H) -> H:
    """An equal value that was seen lately, or else this one. Large fleets repeat a few of them."""
    first: H = _first_seen(value)
    return first
