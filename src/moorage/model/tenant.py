"""Tenants: which nodes their workloads may use, and how much."""

import difflib
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Literal, get_args

from msgspec import UNSET, Struct, structs, to_builtins

from moorage.model import fields, life, limits, quantities, selectors
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional
from moorage.model.frozen import EMPTY, FrozenMap
from moorage.model.quantities import STANDARD

Tenancy = Literal["shared", "dedicated", "either"]

QUOTA_EXCEEDED = "quota_exceeded"  # the code of such a refusal
WORKLOADS = "workloads"  # in a quota, the key for their number
STANDARD_KEYS = (*STANDARD, WORKLOADS)

_SET_TOGETHER = frozenset(("tenancy", "locked", "quota"))


class Tenant(Struct, frozen=True):
    """`tenancy` is the default for a tenant's workloads, and their only choice if `locked`.

    `quota` has the most of each resource, and of `workloads`, that it may hold on nodes. Its
    quantities are as `put_tenant` takes them, so that it can be read, changed and sent again.
    `docs/sharing.md` describes the other fields.
    """

    name: str
    tenancy: Tenancy = "shared"
    locked: bool = False
    quota: Mapping[str, str | int] = EMPTY
    guarantee: Mapping[str, str | int] = EMPTY
    weight: float = 1
    parent: str | None = None
    max_priority: int | None = None
    min_run_time: float | None = None
    node_quotas: Mapping[str, Mapping[str, str | int]] = EMPTY  # by a selector of nodes

    def __post_init__(self) -> None:
        """Freeze the mappings, so that they hash."""
        by_class = {selector: FrozenMap(quota) for selector, quota in self.node_quotas.items()}
        structs.force_setattr(self, "quota", FrozenMap(self.quota))
        structs.force_setattr(self, "guarantee", FrozenMap(self.guarantee))
        structs.force_setattr(self, "node_quotas", FrozenMap(by_class))


def priority_cap(tenant: str | None, tenants: Mapping[str, Tenant]) -> int | None:
    settings = tenants.get(tenant or "")
    return None if settings is None else settings.max_priority


def priority_of(tenant: str | None, asked: int, tenants: Mapping[str, Tenant]) -> int:
    """A workload's priority, up to its tenant's cap."""
    cap = priority_cap(tenant, tenants)
    return asked if cap is None else min(asked, cap)


def tenancy(value: object) -> Tenancy:
    known: tuple[Tenancy, ...] = get_args(Tenancy)
    return fields.choice(value, known, "tenancy")


def parse(
    name: object,
    tenancy: object = "shared",
    locked: object = False,
    quota: object = None,
    guarantee: object = None,
    weight: object = None,
    parent: object = None,
    max_priority: object = None,
    min_run_time: object = None,
    node_quotas: object = None,
) -> Tenant:
    return Tenant(
        field("name", fields.name, name),
        field("tenancy", fields.choice, tenancy, get_args(Tenancy), "tenancy"),
        field("locked", fields.flag, locked),
        field("quota", _amounts, quota),
        field("guarantee", _guarantee, guarantee),
        optional("weight", _weight, weight) or 1,
        optional("parent", fields.name, parent),
        optional("max_priority", fields.whole, max_priority, -limits.PRIORITY, limits.PRIORITY),
        field("min_run_time", life.patience, min_run_time or 0) or None,
        field(
            "node_quotas", fields.mapping, node_quotas, _node_class, lambda _, own: _amounts(own)
        ),
    )


def updated(old: Tenant, given: Mapping[str, object]) -> Tenant:
    """After a `put_tenant` with these arguments, of which those that were left out are `UNSET`."""
    named = {key: value for key, value in given.items() if value is not UNSET}
    reset = _SET_TOGETHER if named.keys() <= _SET_TOGETHER else ()
    kept = {key: value for key, value in structs.asdict(old).items() if key not in reset}
    return parse(**kept | named)


def _amounts(given: object) -> Mapping[str, str | int]:
    return quantities.write_all(quantities.amounts(given))


def _guarantee(given: object) -> Mapping[str, str | int]:
    amounts = quantities.amounts(given)
    if WORKLOADS in amounts:
        raise InvalidInput("is no resource of a node, so only a quota can have it", (WORKLOADS,))
    return quantities.write_all({resource: n for resource, n in amounts.items() if n})


def _weight(given: object) -> float:
    with suppress(ValueError):
        if 0.001 <= (weight := float(fields.text(given, 64))) <= 1_000_000:
            return weight
    raise InvalidInput(f"expected a number from 0.001 to 1,000,000, not {fields.quote(given)}")


def _node_class(given: object) -> str:
    if not (selector := selectors.selector(fields.text(given))).requirements:
        raise InvalidInput("picks every node; give a selector such as gpu_model=H100, or use quota")
    return str(selector)


def check_quota(quota: Iterable[str], known: Container[str] = ()) -> None:
    """Refuse a key that is a slip for a standard one, since it would limit nothing.

    Any other key is an extended resource. Those that are `known` to be in use are never slips.
    """
    for key in quota:
        if key not in STANDARD_KEYS and key not in known and (meant := _meant(key)):
            raise InvalidInput(
                f"no node has this resource, so it would limit nothing; did you mean {meant}?",
                (key,),
            )


def _meant(key: str) -> str | None:
    word = key.lower().removeprefix("requests.").removeprefix("limits.").removesuffix("s")
    if word in STANDARD_KEYS:
        return word
    # Only long names are matched loosely: one letter turns gpu into tpu or vgpu, which are real.
    close = difflib.get_close_matches(word, ("memory", WORKLOADS), n=1, cutoff=0.81)
    return next(iter(close), None)


def written(tenant: Tenant) -> dict[str, object]:
    """The arguments of the `put_tenant` that gives this tenant."""
    given, usual = to_builtins(tenant), to_builtins(Tenant(""))
    always = "name", "tenancy", "locked"
    return {key: value for key, value in given.items() if key in always or value != usual[key]}
