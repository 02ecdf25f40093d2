"""Every error that Moorage raises. Each has a stable `code`, and a message meant for a person."""

from collections.abc import Mapping

from msgspec import Struct

FieldPath = tuple[str | int, ...]


class MoorageError(Exception):
    """The base of all of Moorage's errors."""

    code: str = "error"


class InvalidInput(MoorageError, ValueError):
    """A value is wrong in itself. `path` leads to it, as in `("nodes", 3, "cpu")`."""

    code = "invalid_input"

    def __init__(self, cause: str, path: FieldPath = ()) -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        field = "".join(steps).removeprefix(".")
        return f"{field}: {self.cause}" if field else self.cause

    def under(self, *outer: str | int) -> "InvalidInput":
        """The same error, as seen from the value that contains this one."""
        return InvalidInput(self.cause, (*outer, *self.path))


class NotFound(MoorageError, LookupError):
    """No node or workload has that name."""

    code = "not_found"


class Conflict(MoorageError):
    """The call is well formed, and contradicts what the fleet holds."""

    code = "conflict"


class Superseded(Conflict):
    """The `id` that the call gave is not that of the name's present placement."""


class Unavailable(MoorageError):
    """A server or its store failed. Whether the call took effect is unknown; repeating it is safe."""

    code = "unavailable"


class Overloaded(Unavailable):
    """A server, or the caller's share of it, is at a limit. Nothing was changed."""

    code = "overloaded"

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Denied(MoorageError):
    """The token is missing or wrong, or its role does not allow the call."""

    code = "denied"


class Refusal(Struct, frozen=True, kw_only=True):
    """Why a workload has no node.

    `reasons` counts each of the `checked` nodes once, under the first filter that it fails.
    `retryable` is true for "full now", and false for "fits no node even when empty". `proven` is false
    only for a gang whose search gave up, so that there may be room for it.
    """

    workload: str
    code: str
    message: str
    checked: int
    reasons: Mapping[str, int]
    retryable: bool
    proven: bool = True


class Unplaceable(MoorageError):
    """A workload was refused. It has the fields of its `refusal`."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal
        self.workload = refusal.workload
        self.code = refusal.code
        self.message = refusal.message
        self.checked = refusal.checked
        self.reasons = refusal.reasons
        self.retryable = refusal.retryable
        self.proven = refusal.proven

    def __str__(self) -> str:
        return f"{self.workload}: {self.message}"
