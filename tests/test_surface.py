"""What is public can never be taken back. `surface.txt` lists it, so that a change is a choice.

To add to it on purpose: python -m tests.test_surface > tests/surface.txt
"""

import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import typer
from typer.testing import CliRunner

from moorage.cli import build_app
from moorage.server.routes import API
from moorage.server.settings import FLEET, Settings

PUBLIC_MODULES = (
    "moorage",
    "moorage.client",
    "moorage.formats",
    "moorage.routing",
    "moorage.slurm",
)


def signature(function):
    plain = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in plain.parameters.values()]
    return plain.replace(parameters=parameters, return_annotation=plain.empty)


def python_names():
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{path}{signature(value)}" if inspect.isfunction(value) else path
            for member, part in getattr(value, "__dict__", {}).items():
                if inspect.isfunction(part) and (member == "__init__" or member[0] != "_"):
                    yield f"{path}.{member}{signature(part)}"
                elif isinstance(part, classmethod) and member[0] != "_":
                    yield f"{path}.{member}{signature(getattr(value, member))}"
                elif member == "code" and isinstance(part, str):
                    yield f"{path}.code = {part}"
                elif member[0] != "_":
                    yield f"{path}.{member}"


def command_lines(command, path):
    words = (
        w
        for p in command.params
        for w in (
            [p.metavar or p.name.upper()] if p.opts[0][0] != "-" else p.opts + p.secondary_opts
        )
    )
    yield " ".join([path, *words])
    for name, child in getattr(command, "commands", {}).items():
        yield from command_lines(child, f"{path} {name}")


def routes():
    for route in API:
        yield f"{route.method} {route.path} ?{'&'.join(route.query)} for {', '.join(route.roles)}"


def surface():
    return [
        *sorted(python_names()),
        *sorted(routes()),
        f"settings: {' '.join([*Settings.__struct_fields__[:-1], *FLEET])}",
        *command_lines(typer.main.get_command(build_app()), "$ moorage"),
    ]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_importing_the_library_loads_no_command_line_or_file_code():
    code = "import sys; from moorage import Fleet; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in loaded
    assert not {
        "typer",
        "rich",
        "yaml",
        "sqlite3",
        "uvicorn",
        "httpx",
        "matplotlib",
        "moorage.cli",
    } & set(loaded)


if __name__ == "__main__":
    print("\n".join(surface()))


def test_a_command_that_needs_no_fleet_starts_without_numpy():
    with_fleet = {"demo", "place", "explain", "rank", "capacity", "plan", "replay", "kube", "slurm"}
    code = f"""if True:
        import sys, moorage.client, moorage.routing, moorage.agent.loop, moorage.gateway.serving
        from moorage.cli import COMMANDS, build_app
        build_app(COMMANDS.keys() - {with_fleet})
        print(*sys.modules)"""
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_help_is_the_same_whichever_commands_are_loaded():
    listed, loaded = (
        CliRunner().invoke(app, ["--help"]).output for app in (build_app(()), build_app())
    )
    assert listed == loaded
