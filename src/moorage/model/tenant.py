"""Tenants: which nodes their workloads may use, and how much."""

from collections.abc import Mapping
from typing import Literal, get_args

from msgspec import Struct

from moorage.model import fields
from moorage.model.frozen import EMPTY

Tenancy = Literal["shared", "dedicated", "either"]

WORKLOADS = "workloads"  # in a quota, the key for their number


class Tenant(Struct, frozen=True):
    """`tenancy` is the default for a tenant's workloads, and their only choice if `locked`.

    `quota` has the most of each resource, and of `workloads`, that it may hold on nodes. Its
    quantities are as `put_tenant` takes them, so that it can be read, changed and sent again.
    """

    name: str
    tenancy: Tenancy = "shared"
    locked: bool = False
    quota: Mapping[str, str | int] = EMPTY


def tenancy(value: object) -> Tenancy:
    known: tuple[Tenancy, ...] = get_args(Tenancy)
    return fields.choice(value, known, "tenancy")


def written(tenant: Tenant) -> dict[str, object]:
    """The arguments of the `put_tenant` that gives this tenant."""
    quota = {"quota": dict(tenant.quota)} if tenant.quota else {}
    return {"name": tenant.name, "tenancy": tenant.tenancy, "locked": tenant.locked, **quota}
