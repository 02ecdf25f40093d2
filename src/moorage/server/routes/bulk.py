"""Many workloads in one call and one commit. Each has its own result, and one that fails stops no other."""

from collections.abc import Iterable

from moorage.formats.bodies import Items, NamedWorkloads, Result, Workloads
from moorage.model.bulk import Named
from moorage.model.errors import MoorageError
from moorage.model.records import Placement
from moorage.server.http import problems
from moorage.server.http.calls import OWNERS, TENANT, Call, route
from moorage.server.routes.workloads import check_count, workloads_from_body


def _results(results: Iterable[Placement | MoorageError | None]) -> Items[Result]:
    return Items(
        [
            Result(problem=problems.of(own)) if isinstance(own, MoorageError) else Result(own)
            for own in results
        ]
    )


def _named(call: Call) -> list[Named]:
    check_count(call.body.workloads, "workloads")
    return [Named(own.name, call.tenant_of(own.tenant), own.id) for own in call.body.workloads]


@route("POST /v1/bulk/place", OWNERS, Items[Result], body=Workloads, query=TENANT)
def place_each(call: Call) -> Items[Result]:
    """Place each of these workloads, in order."""
    return _results(call.fleet.place_each(workloads_from_body(call)))


@route(
    "POST /v1/bulk/confirm",
    OWNERS,
    Items[Result],
    body=NamedWorkloads,
    query=TENANT,
    is_essential=True,
)
def confirm_each(call: Call) -> Items[Result]:
    """Say of each of these reserved workloads that it is running."""
    return _results(call.fleet.confirm_each(_named(call)))


@route(
    "POST /v1/bulk/release",
    OWNERS,
    Items[Result],
    body=NamedWorkloads,
    query=TENANT | {"cause": str},
    is_essential=True,
)
def release_each(call: Call) -> Items[Result]:
    """Say of each of these workloads that it is gone. One that was gone already has an empty result."""
    return _results(
        call.fleet.release_each(_named(call), cause=call.query.get("cause", "released"))
    )
