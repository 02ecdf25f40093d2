"""Tenants, and which nodes their workloads may use."""

from typing import Literal, get_args

from msgspec import Struct

from moorage.model import fields

Tenancy = Literal["shared", "dedicated", "either"]


class Tenant(Struct, frozen=True):
    """`tenancy` is the default for a tenant's workloads, and their only choice if `locked`."""

    name: str
    tenancy: Tenancy = "shared"
    locked: bool = False


def tenancy(value: object) -> Tenancy:
    known: tuple[Tenancy, ...] = get_args(Tenancy)
    return fields.choice(value, known, "tenancy")
