"""The arguments and options that several commands share."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.profiles import PROFILES

SHORTEST_TOKEN = 8
SELECTOR_HELP = "Of nodes, such as 'zone in (a,b)'."

FleetPath = Annotated[
    Path,
    Argument(metavar="FLEET", help="YAML, JSON, CSV, TSV or kubectl output. - is standard input."),
]
WorkloadsPath = Annotated[Path, Argument(metavar="WORKLOADS", help="A file of workloads.")]
ProfileName = Annotated[
    str | None, Option("--profile", metavar="NAME", help=f"One of {', '.join(PROFILES)}.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, Option(metavar="IMAGE", help="Draw the curves: PNG, SVG or PDF.")]
AllRows = Annotated[bool, Option("--all", help="Print every row of a long table.")]
Selector = Annotated[str | None, Option(help=SELECTOR_HELP)]
Pairs = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeat it.")]


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals or key in found:
            shown = fields.quote(key if option == "--env" else text)  # its value may be a secret
            raise InvalidInput(f"expected KEY=VALUE, each key once, not {shown}", (option,))
        found[key] = value
    return found


def names(given: Iterable[str] | None) -> list[str]:
    """Of an option that may be repeated, or given several names with commas."""
    return [name.strip() for text in given or () for name in text.split(",")]


def profile(name: str | None) -> str | None:
    return fields.optional("--profile", fields.choice, name, PROFILES, "profile")


def secret_in(variable: str) -> str | None:
    """A token that the user has chosen for a program to accept."""
    secret = os.environ.get(variable, "").strip() or None
    if secret is not None and not (secret.isascii() and len(secret) >= SHORTEST_TOKEN):
        raise InvalidInput(f"{variable} must be at least {SHORTEST_TOKEN} ASCII characters")
    return secret
