"""Device selectors: CEL, with Kubernetes' quantities and versions.

The runtime has no types of ours, so each of those two is bytes: `q` and a fraction, or `v` and a version.
"""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache, lru_cache
from importlib.util import find_spec
from time import thread_time
from typing import Any

from moorage.model import quantities
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote

MOST_CHARACTERS = 10_240
# A selector is given up once it has taken `SPARE_SECONDS` of CPU more than this for each device.
SECONDS_EACH, SPARE_SECONDS = 100e-6, 0.25

_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(?:-([\w.-]+))?(?:\+[\w.-]+)?", re.ASCII)
# In Kubernetes a domain that a device lacks is an empty map.
_DOMAIN = re.compile(r"""(\.\s*(?:attributes|capacity)\s*)\[([^\[\]?][^\[\]]*)\]""")


def quantity(text: str) -> bytes:
    return _as_quantity(quantities.kubernetes(text))


def version(text: str) -> bytes:
    if not _VERSION.fullmatch(text):
        raise InvalidInput(f"{quote(text)} is not a semantic version")
    return b"v" + text.partition("+")[0].encode()


def _as_quantity(amount: Fraction) -> bytes:
    return f"q{amount}".encode()


def _amount(value: bytes | int) -> Fraction:
    return Fraction(value if isinstance(value, int) else value[1:].decode())


def _order(value: bytes) -> Any:
    if value[:1] == b"q":
        return _amount(value)
    numbers, _, prerelease = value[1:].decode().partition("-")
    parts = [
        (0, int(part), "") if part.isdecimal() else (1, 0, part) for part in prerelease.split(".")
    ]
    return *map(int, numbers.split(".")), not prerelease, parts


def _compare(a: bytes, b: bytes) -> int:
    first, second = _order(a), _order(b)
    return int(first > second) - int(first < second)


def _normalized(text: str, should_normalize: bool) -> bytes:
    short = re.fullmatch(r"v?(\d+)(?:\.(\d+))?(?:\.(\d+)(.*))?", text) if should_normalize else None
    numbers = short and ".".join(str(int(number or 0)) for number in short.groups()[:3])
    return version(f"{numbers}{short[4] or ''}" if short else text)


def _is_valid(parse: Callable[..., bytes]) -> Callable[..., bool]:
    def check(*arguments: object) -> bool:
        try:
            return bool(parse(*arguments))
        except InvalidInput:
            return False

    return check


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity(string) bytes": quantity,
    "isQuantity(string) bool": _is_valid(quantity),
    "semver(string) bytes": version,
    "semver(string,bool) bytes": _normalized,
    "isSemver(string) bool": _is_valid(version),
    "isSemver(string,bool) bool": _is_valid(_normalized),
    "bytes.compareTo(bytes) int": _compare,
    "bytes.isGreaterThan(bytes) bool": lambda a, b: _compare(a, b) > 0,
    "bytes.isLessThan(bytes) bool": lambda a, b: _compare(a, b) < 0,
    "bytes.add(bytes) bytes": lambda a, b: _as_quantity(_amount(a) + _amount(b)),
    "bytes.add(int) bytes": lambda a, b: _as_quantity(_amount(a) + b),
    "bytes.sub(bytes) bytes": lambda a, b: _as_quantity(_amount(a) - _amount(b)),
    "bytes.sub(int) bytes": lambda a, b: _as_quantity(_amount(a) - b),
    "sign(bytes) int": lambda a: _compare(a, b"q0"),
    "bytes.isInteger() bool": lambda a: _amount(a).denominator == 1,
    "bytes.asInteger() int": lambda a: int(a[1:]),
    "bytes.asApproximateFloat() double": lambda a: float(_amount(a)),
    "bytes.major() int": lambda a: _order(a)[0],
    "bytes.minor() int": lambda a: _order(a)[1],
    "bytes.patch() int": lambda a: _order(a)[2],
}


@cache
def _environment() -> Any:
    if find_spec("cel_expr_python") is None:
        raise InvalidInput("device selectors need the extra kube; install Moorage as '.[kube]'")
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

    overloads: dict[str, list[Any]] = {}
    for declaration, function in _FUNCTIONS.items():
        signature, result = declaration.split()
        overload = cel.Overload(signature=signature, return_type=cel.Type(result), impl=function)
        overloads.setdefault(re.split(r"\.|\(.*", signature)[-2], []).append(overload)
    return cel.NewEnv(
        variables={"device": cel.Type("map<string,dyn>")},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[cel.FunctionDecl(name, own) for name, own in overloads.items()],
    )


class Program:
    """Its methods raise `InvalidInput`."""

    def __init__(self, expression: str) -> None:
        self._name, self._spare = f"the selector {quote(expression)}", SPARE_SECONDS
        if len(expression) > MOST_CHARACTERS:
            raise InvalidInput(f"{self._name} is over the limit of {MOST_CHARACTERS:,} characters")
        try:
            self._compiled = _environment().compile(
                _DOMAIN.sub(r"\1[?\2].orValue(dyn({}))", expression)
            )
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:\d+:\d+: ", "", str(error).splitlines()[0])
            raise InvalidInput(f"{self._name} does not compile: {cause[:200]}") from None

    def matches(self, device: Mapping[str, Any]) -> bool:
        if self._spare < 0:
            raise InvalidInput(f"{self._name} costs too much")
        started = thread_time()
        try:
            result = self._compiled.eval(data={"device": device})
        except RuntimeError:  # the runtime's own limit on loops
            self._spare = -1
            return self.matches(device)
        took = min(thread_time() - started, SPARE_SECONDS / 10)  # one pause must not use it all up
        self._spare = min(self._spare + SECONDS_EACH - took, SPARE_SECONDS)
        try:
            value, is_error = result.value(), result.type().name() == "ERROR"
        except RuntimeError:  # a type that Python has nothing for, such as an optional
            value, is_error = None, False
        if isinstance(value, bool):
            return value
        cause = str(value).partition(": ")[2][:200] if is_error else "it gives no boolean"
        raise InvalidInput(f"{self._name} fails: {cause}")


program = lru_cache(maxsize=1_024)(Program)
