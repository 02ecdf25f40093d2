"""`moorage workload confirm` and `release`, when they are given several names."""

import typer

from moorage.cli import display, remote
from moorage.cli.workloads.placement_text import state_and_fault
from moorage.model.bulk import Named
from moorage.model.errors import InvalidInput, MoorageError
from moorage.model.records import Placement


def run(
    verb: str, names: list[str], tenant: str | None, id: int | None, as_json: bool, **given: str
) -> None:
    """Exits 1 if any has failed."""
    if id is not None:
        raise InvalidInput("goes with one name", ("--id",))
    with remote.client() as client:
        named = [Named(*remote.split_name(name, tenant)) for name in names]
        results = dict(zip(names, getattr(client, verb)(named, **given), strict=True))
    errors = {name: str(own) for name, own in results.items() if isinstance(own, MoorageError)}
    if as_json:
        placements = [own for own in results.values() if isinstance(own, Placement)]
        remote.print_json({"placements": placements, "errors": errors})
    for name, own in () if as_json else results.items():
        if name in errors:
            display.warn(f"{name}: {own}")
        else:
            display.say(f"{name} is {state_and_fault(own)}" if own else f"{name} was gone already")
    raise typer.Exit(int(bool(errors)))
