"""`moorage settings`."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument

from moorage.cli import display, options, remote
from moorage.formats.text import yaml_json

app = typer.Typer(help="A server's settings that change decisions.", no_args_is_help=True)


@app.command()
def show(as_json: options.AsJson = False) -> None:
    """Show them. One that is not set follows the profile, or the other settings."""
    with remote.client() as client:
        _print(client.settings(), as_json)


@app.command("set")
def set_settings(
    changes: Annotated[
        list[str],
        Argument(metavar="KEY=VALUE...", help="Each as in YAML. With no value, its default."),
    ],
    as_json: options.AsJson = False,
) -> None:
    """Change some for every server. Each then loads the fleet again, as at a restart."""
    texts = options.pairs("KEY=VALUE", changes)
    values = {
        key: yaml_json.read_yaml(key, text).data if text else None for key, text in texts.items()
    }
    with remote.client() as client:
        now = client.update_settings(**values)
    _print(now if as_json else {key: now[key] for key in values}, as_json)


def _print(settings: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return display.print_json({"settings": settings})
    return display.print_table(["setting", "value"], ([k, _text(v)] for k, v in settings.items()))


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
