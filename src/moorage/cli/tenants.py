"""`moorage tenant`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text
from typer import Argument, Option

from moorage.cli import display, options, remote
from moorage.model import fields, quantities, selectors
from moorage.model import tenant as tenancies
from moorage.model.errors import InvalidInput
from moorage.model.fields import field
from moorage.model.sharing import TenantShare
from moorage.model.tenant import STANDARD_KEYS, WORKLOADS, Tenant

if TYPE_CHECKING:
    from moorage.client import Client

app = typer.Typer(help="A server's tenants.", no_args_is_help=True)

AMOUNTS = "RESOURCE=AMOUNT"


@app.command("set")
def set_tenant(
    name: Annotated[str, Argument(metavar="NAME")],
    tenancy: Annotated[str | None, Option(help="shared, dedicated or either.")] = None,
    locked: Annotated[
        bool | None, Option("--locked/--unlocked", help="Its workloads cannot choose.")
    ] = None,
    quota: Annotated[
        list[str] | None,
        Option(metavar=AMOUNTS, help="Such as gpu=8 or workloads=100; gpu= lifts it."),
    ] = None,
    selector: Annotated[
        str | None, Option(help="The quota is for these nodes only, such as gpu_model=H100.")
    ] = None,
    guarantee: Annotated[
        list[str] | None, Option(metavar=AMOUNTS, help="What it can always have; gpu= lifts it.")
    ] = None,
    weight: Annotated[
        str | None, Option(metavar="N", help="Its part of idle room. Default: 1.")
    ] = None,
    parent: Annotated[
        str | None, Option(metavar="TENANT", help="Whose limits bound it and its siblings.")
    ] = None,
    max_priority: Annotated[
        str | None, Option(metavar="N", help="A higher priority counts as this.")
    ] = None,
    min_run_time: Annotated[
        str | None, Option(metavar="TIME", help="Its workloads are not preempted before this.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Change a tenant's settings. Those not given stay, and an empty value clears one."""
    limits, guaranteed = _amounts("--quota", quota), _amounts("--guarantee", guarantee)
    node_class = str(field("--selector", selectors.selector, selector))
    if selector is not None and not (node_class and limits):
        raise InvalidInput("names the nodes that a --quota is for; give both", ("--selector",))
    changes = options.given(tenancy=tenancy, locked=locked) | _checked(
        weight=weight, parent=parent, max_priority=max_priority, min_run_time=min_run_time
    )
    with remote.client() as client:
        declared = {tenant.name: tenant for tenant in client.tenants()}
        current = declared.get(name, Tenant(name))
        if node_class:
            own = _merged(current.node_quotas.get(node_class, {}), limits)
            changes["node_quotas"] = _merged(current.node_quotas, {node_class: own})
        else:
            changes["quota"] = _merged(current.quota, limits)
        if guaranteed:
            changes["guarantee"] = _merged(current.guarantee, guaranteed)
        kept = options.given(
            tenancy=current.tenancy, locked=current.locked, quota={**current.quota}
        )
        tenant = client.put_tenant(name, **kept | changes)
        from moorage.fleet.tenants import settings as tenant_settings

        for made in tenant_settings.new_parents(declared, tenant):
            display.warn(tenant_settings.new_parent_warning(made.name, declared.keys() - {name}))
        for warning in _warnings(client, tenant):
            display.warn(warning)
    if as_json:
        return remote.print_json({"tenants": [tenant]})
    row = [
        tenant.name,
        _settings_text(tenant),
        _written_text(tenant.guarantee),
        _quota_text(tenant),
    ]
    return _print_filled(["tenant", "settings", "guarantee", "quota"], [row])


def _amounts(flag: str, given: list[str] | None) -> dict[str, str]:
    amounts = options.pairs(flag, given)
    field(flag, quantities.amounts, {key: value for key, value in amounts.items() if value})
    return amounts


def _checked(**given: str | None) -> dict[str, Any]:
    """The flags that were given, as `put_tenant` takes them. An empty one becomes its default."""
    texts = {key: text or None for key, text in options.given(**given).items()}
    try:
        parsed = tenancies.parse("example", **texts)
    except InvalidInput as error:
        raise InvalidInput(error.cause, (f"--{error.path[0]}".replace("_", "-"),)) from None
    return {key: getattr(parsed, key) for key in texts}


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """An empty value removes its key. Inner mappings are copied, so that they can be sent."""
    return {
        key: dict(value) if isinstance(value, Mapping) else value
        for key, value in {**old, **new}.items()
        if value not in ("", {})
    }


def _warnings(client: "Client", tenant: Tenant) -> Iterator[str]:
    offered = [resource for resource, total in client.summary().allocatable.items() if total]
    limited = [r for quota in (tenant.quota, *tenant.node_quotas.values()) for r in quota]
    for resources, effect in (
        (dict.fromkeys(r for r in limited if r not in STANDARD_KEYS), "its quota limits nothing"),
        (tenant.guarantee, "its guarantee gives nothing"),
    ):
        for resource in resources:
            if resource not in offered:
                guess = "" if resource in STANDARD_KEYS else fields.guess(resource, offered)
                yield f"no node has {resource}{guess}, so {effect} yet"
    for selector in tenant.node_quotas:
        if not client.nodes(selector=selector):
            yield f"no node matches {selector}, so the quota for it limits nothing yet"
    shares = client.shares(tenant=tenant.name) if tenant.guarantee else []
    if any(share.is_shrunk for share in shares) and set(tenant.guarantee) <= set(offered):
        now = _amounts_text(shares[0].guaranteed) or "nothing"
        yield f"the guarantees add up to more than the fleet has, so this one is {now} for now"


@app.command("list")
def list_tenants(as_json: options.AsJson = False) -> None:
    """List tenants, with what each uses, is guaranteed, borrows and has queued."""
    with remote.client() as client:
        tenants, shares = client.tenants(), client.shares()
    if as_json:
        return remote.print_json({"tenants": tenants, "shares": shares})
    if not shares:
        return display.say("no tenants")
    declared = {tenant.name: tenant for tenant in tenants}
    shared = {resource for share in shares for resource in (*share.guaranteed, *share.quota)}
    rows = [
        _row(share, declared, shared)
        for share in sorted(shares, key=lambda share: share.name or "")
    ]
    headings = ["tenant", "used", "guaranteed", "borrowed", ">queued", "quota", "settings"]
    _print_filled(headings, rows)
    if any(share.is_shrunk for share in shares):
        display.say("The guarantees add up to more than the fleet has, so they are shrunk.", "red")
    return None


def _row(share: TenantShare, tenants: Mapping[str, Tenant], shared: set[str]) -> list[display.Cell]:
    """Where any resources are guaranteed or limited, `used` has only those."""
    tenant = tenants.get(share.name or "")
    used = {r: n for r, n in share.used.items() if (r in shared if shared else r != WORKLOADS)}
    guaranteed: display.Cell = _amounts_text(share.guaranteed) or "-"
    if share.is_shrunk and tenant is not None:
        now = _amounts_text(share.guaranteed) or "nothing"
        full = _full_guarantee(tenant, tenants)
        is_known = full and full.keys() >= share.guaranteed.keys()
        guaranteed = Text(
            f"{now} of {_amounts_text(full)}" if is_known else f"{now}, shrunk", "red"
        )
    return [
        share.name or "(no tenant)",
        _amounts_text(used) or "-",
        guaranteed,
        _amounts_text(share.borrowed) or "-",
        f"{share.queued:,}",
        _quota_text(tenant) if tenant else _amounts_text(share.quota) or "none",
        "" if tenant is None else _settings_text(tenant).removeprefix("shared").removeprefix(", "),
    ]


def _full_guarantee(tenant: Tenant, tenants: Mapping[str, Tenant]) -> Counter[str]:
    """A parent's is at least the sum of its children's, which its own token cannot see."""
    children = (child for child in tenants.values() if child.parent == tenant.name)
    total = sum((_full_guarantee(child, tenants) for child in children), Counter[str]())
    return total | Counter(quantities.amounts(tenant.guarantee))


def _print_filled(headings: Sequence[str], rows: Sequence[Sequence[display.Cell]]) -> None:
    """Without the columns that are empty in every row."""
    filled = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    display.print_table([headings[i] for i in filled], ([row[i] for i in filled] for row in rows))


def _settings_text(tenant: Tenant) -> str:
    parts: Iterable[object] = (
        tenant.tenancy,
        tenant.locked and "locked",
        tenant.weight != 1 and f"weight {tenant.weight:g}",
        tenant.parent and f"in {tenant.parent}",
        tenant.max_priority is not None and f"max priority {tenant.max_priority}",
        tenant.min_run_time and f"min run time {display.duration_text(tenant.min_run_time)}",
    )
    return ", ".join(str(part) for part in parts if part)


def _quota_text(tenant: Tenant) -> str:
    by_class = (f"{_written_text(own)} on {nodes}" for nodes, own in tenant.node_quotas.items())
    return "; ".join(filter(None, (_written_text(tenant.quota), *by_class))) or "none"


def _written_text(amounts: Mapping[str, str | int]) -> str:
    """Standard resources have their units already. An extended one is a bare number."""
    return ", ".join(
        f"{n if r in STANDARD_KEYS else quantities.describe(r, int(n))} {r}"
        for r, n in amounts.items()
    )


def _amounts_text(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{quantities.describe(r, n)} {r}" for r, n in amounts.items() if n)
