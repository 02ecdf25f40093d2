"""What a workload runs, what it writes, and how it exits. No shell ever reads any of it."""

import re
import shlex
from typing import Any, Literal

from msgspec import Struct

from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, quote
from moorage.model.frozen import FrozenMap

RunMode = Literal["process", "container"]

LAST_LINES = 20
LINE = 300  # characters that are kept of one of those

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,252}")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
# To podman these are not images, but files of the host.
_TRANSPORT = re.compile(r"(dir|oci|sif|tarball|containers-storage|docker-daemon|\w+-archive):")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Exit(Struct, frozen=True, gc=False):
    """A `status` below 0 is the number of the signal that ended it. None is one that is not known."""

    status: int | None = None
    last_lines: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.status is None:
            return "ended with no known status"
        return (
            f"was killed by signal {-self.status}"
            if self.status < 0
            else f"exited with {self.status}"
        )


class Log(Struct, frozen=True):
    """Part of a workload's output, as it wrote it. `next` is the offset after it."""

    text: str
    next: int
    is_over: bool


def command(value: object) -> tuple[str, ...]:
    """A list of arguments, or text that is split as a shell would split it."""
    if isinstance(value, str):
        try:
            value = shlex.split(_any_text(value))
        except ValueError as error:
            raise InvalidInput(f"{str(error).lower()}; check its quotes") from None
    arguments = fields.items(value, _any_text)
    if arguments and not arguments[0]:
        raise InvalidInput("must start with a program")
    return arguments


def image(value: object) -> str:
    name = fields.name(value, limits.TEXT)
    if not _IMAGE.fullmatch(name) or _TRANSPORT.match(name):
        raise InvalidInput(f"expected an image like vllm/vllm-openai:v0.11, not {quote(name)}")
    return name


def env(value: object) -> FrozenMap[str]:
    """No error quotes a value, since it may be a secret."""
    if not (value is None or hasattr(value, "items")):
        raise InvalidInput("expected a mapping of NAME: value")
    return fields.mapping(value, _variable, lambda _, item: _any_text(item))


def _variable(value: object) -> str:
    if not (isinstance(value, str) and _VARIABLE.fullmatch(value)):
        shown = str(value).partition("=")[0]
        raise InvalidInput(f"{quote(shown)} cannot be a variable's name; use letters, digits and _")
    if value.startswith("MOORAGE_"):
        raise InvalidInput(f"{value} starts with MOORAGE_, which is for the agent's own variables")
    return value


def _any_text(value: object) -> str:
    """It may have lines, as a script or a certificate does."""
    if not isinstance(value, str | int | float):
        raise InvalidInput(f"expected text, not a {type(value).__name__}; put it in quotes")
    text = value if isinstance(value, str) else fields.text(value)
    if len(text) > limits.ARGUMENT:
        raise InvalidInput(f"is over the limit of {limits.ARGUMENT:,} characters")
    if _NOT_TEXT.search(text):
        raise InvalidInput("has a character that no program can be given; remove it")
    return str(text)


def printable(line: str) -> str:
    """Without colours, and with any other control code spelled out, so that no terminal acts on it."""
    plain = _ESCAPE_SEQUENCE.sub("", line)
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in plain)


def exit_of(value: Any) -> Exit:
    if not isinstance(value, Exit):
        raise InvalidInput(f"expected an Exit, not {quote(value)}")
    lines = field("last_lines", fields.items, value.last_lines, str, LAST_LINES)
    return Exit(
        fields.optional("status", fields.whole, value.status, -255, 255),
        tuple(printable(line[:LINE])[:LINE] for line in lines),
    )
