"""Checks for plain fields. They take what Python or a file gives: `3` and `"3"` mean the same."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

from moorage.model import limits
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY, FrozenMap

T = TypeVar("T")
S = TypeVar("S", bound=str)

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_WHOLE = re.compile(r"[+-]?\d{1,30}(\.\d{0,30})?([eE][+-]?\d{1,2})?", re.ASCII)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70
_brief.maxlevel = 2


def quote(value: object) -> str:
    """A user's value as an error shows it: escaped, and cut short."""
    if _is_huge(value):
        return "a huge number"
    return _brief.repr(str(value) if isinstance(value, str) else value)


def _is_huge(value: object) -> bool:
    """Python itself refuses to print an integer that is very long."""
    return isinstance(value, int) and value.bit_length() > 128


def field(key: str | int, parse: Callable[..., T], *args: Any) -> T:
    """Call `parse(*args)`, and name `key` in any error."""
    try:
        return parse(*args)
    except InvalidInput as error:
        raise error.under(key) from None


def optional(key: str, parse: Callable[..., T], value: object, *args: Any) -> T | None:
    """As `field`, for a value that may be left out."""
    return None if value is None else field(key, parse, value, *args)


def text(value: object, limit: int = limits.TEXT) -> str:
    if isinstance(value, str):
        result = str(value)
    elif isinstance(value, bool):
        result = str(value).lower()
    elif isinstance(value, (int, float, Integral, Fraction)) and not _is_huge(value):
        result = str(value)
    else:
        raise InvalidInput(f"expected text, not {quote(value)}")
    if len(result) > limit:
        raise InvalidInput(f"{quote(result)} is over the limit of {limit:,} characters")
    if not result.isprintable() and _CONTROL.search(result):
        raise InvalidInput(f"{quote(result)} has a control character; remove it")
    return result


def name(value: object, limit: int = limits.NAME) -> str:
    result = text(value, limit)
    if not result:
        raise InvalidInput("must not be empty")
    if result != result.strip():
        raise InvalidInput(f"{quote(result)} starts or ends with a space; remove it")
    return result


def whole(value: object, low: int, high: int) -> int:
    digits = text(value).strip()
    number = Decimal(digits) if _WHOLE.fullmatch(digits) else None
    if number is None or number != number.to_integral_value():
        raise InvalidInput(f"expected a whole number, not {quote(value)}")
    if not low <= number <= high:
        raise InvalidInput(f"{digits} is out of range; the limits are {low:,} to {high:,}")
    return int(number)


def flag(value: object) -> bool:
    result = _FLAGS.get(text(value).strip().lower())
    if result is None:
        raise InvalidInput(f"expected true or false, not {quote(value)}")
    return result


def choice(value: object, known: Collection[S], what: str) -> S:
    word = text(value).strip().lower()
    for option in known:
        if option.lower() == word:
            return option
    raise InvalidInput(unknown(what, value, known))


def unknown(what: str, value: object, known: Collection[str]) -> str:
    """The sentence for a word that is not one of `known`, with the likely fix."""
    return f"unknown {what} {quote(value)}{guess(value, known)}; choose from {', '.join(known)}"


def guess(value: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(value)[:100].lower(), islice(known, 10_000), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def record(value: object, known: Collection[str], required: Iterable[str] = ()) -> dict[str, Any]:
    """The fields of a mapping that may have only the `known` keys. A None counts as left out."""
    if not isinstance(value, Mapping):
        raise InvalidInput(f"expected fields such as {next(iter(known))}: ..., not {quote(value)}")
    for key in value:
        if key not in known:
            raise InvalidInput(unknown("field", key, known), (str(key)[: limits.NAME],))
    for key in required:
        if value.get(key) is None:
            raise InvalidInput(f"the field {key!r} is missing; add it")
    return {key: item for key, item in value.items() if item is not None}


def mapping(
    value: object,
    parse_key: Callable[[Any], str],
    parse: Callable[[str, Any], T],
    limit: int = limits.ITEMS,
) -> FrozenMap[T]:
    """A mapping with free keys, such as labels. `parse` is given each key and its value."""
    if value is None:
        return EMPTY
    if not isinstance(value, Mapping):
        raise InvalidInput(f"expected a mapping of key: value, not {quote(value)}")
    if len(value) > limit:
        raise InvalidInput(f"{len(value):,} entries are over the limit of {limit:,}")
    result: dict[str, T] = {}
    for given, item in value.items():
        key = parse_key(given)
        if key in result:
            raise InvalidInput(f"{quote(key)} is given twice; keep one")
        result[key] = field(key, parse, key, item)
    return FrozenMap(result) if result else EMPTY


def items(value: object, parse: Callable[[Any], T], limit: int = limits.ITEMS) -> tuple[T, ...]:
    """A list of values. One value may stand for a list of one."""
    if value is None:
        return ()
    if isinstance(value, (str, Mapping)) or not isinstance(value, Collection):
        return (parse(value),)
    if len(value) > limit:
        raise InvalidInput(f"{len(value):,} items are over the limit of {limit:,}")
    return tuple(field(index, parse, item) for index, item in enumerate(value))


def listed(key: str, values: Iterable[T]) -> list[T]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise InvalidInput(f"expected a list, not {quote(values)}", (key,))
    return list(values)


def call_text(callee: str, written: dict[str, Any]) -> str:
    """The Python call that builds a value with these fields, of which `name` comes first."""
    keywords = (f"{key}={value!r}" for key, value in written.items() if key != "name")
    return f"{callee}({', '.join([repr(written['name']), *keywords])})"
