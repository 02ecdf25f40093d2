"""Checks a tenant's new settings against those of the other tenants."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from moorage.fleet.tenants.quotas import parsed
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote
from moorage.model.quantities import describe
from moorage.model.tenant import Tenant, check_quota

MOST_DEPTH = 8


def new_parents(tenants: Mapping[str, Tenant], new: Tenant) -> list[Tenant]:
    """The parent that `new` names, with no settings, if it was never declared."""
    is_new = new.parent != new.name and new.parent not in tenants
    return [Tenant(new.parent)] if new.parent is not None and is_new else []


def new_parent_warning(parent: str, others: Iterable[str]) -> str:
    guess = fields.guess(parent, others)
    return f"there was no tenant {quote(parent)}{guess}, so it is declared with no settings"


def check(tenants: Mapping[str, Tenant], new: Tenant, resources: Container[str]) -> None:
    """`resources` are the names that are known to be in use."""
    old = tenants.get(new.name)
    fields.field("quota", check_quota, new.quota, resources)
    fields.field("guarantee", check_quota, new.guarantee, resources)
    for selector, amounts in new.node_quotas.items():
        fields.field("node_quotas", fields.field, selector, check_quota, amounts, resources)
    for resource, amount in parsed(new.guarantee).items():
        if amount > (quota := parsed(new.quota).get(resource, amount)):
            cause = (
                f"{describe(resource, amount)} is above its quota of {describe(resource, quota)}"
            )
            raise InvalidInput(f"{cause}; lower it, or raise the quota", ("guarantee", resource))
    if new.parent is None and old is None:
        return  # it is in no tree
    after = {**tenants, **{tenant.name: tenant for tenant in (*new_parents(tenants, new), new)}}
    if new.parent != (old and old.parent):
        for name in (new.name, *(after if old else ())):
            _check_chain(after, name)
    for name in filter(None, (new.name, new.parent)):
        _check_children(after, after[name])


def check_among(others: Mapping[str, Tenant], new: Tenant, resources: Container[str]) -> None:
    """As `check`, where its children may be among the `others` already."""
    check({**others, new.name: Tenant(new.name)}, new, resources)


def _check_chain(tenants: Mapping[str, Tenant], name: str) -> None:
    chain = [name]
    while (parent := tenants[chain[-1]].parent) is not None:
        if parent in chain:
            raise InvalidInput(f"would make a cycle: {' > '.join([*chain, parent])}", ("parent",))
        chain.append(parent)
    if len(chain) > MOST_DEPTH:
        raise InvalidInput(f"a tree of tenants is limited to {MOST_DEPTH} levels", ("parent",))


def _check_children(tenants: Mapping[str, Tenant], parent: Tenant) -> None:
    total = Counter[str]()
    for child in tenants.values() if parent.guarantee or parent.quota else ():
        if child.parent == parent.name:
            total.update(parsed(child.guarantee))
    for what, limits in (("guarantee", parent.guarantee), ("quota", parent.quota)):
        for resource, most in parsed(limits).items():
            if total[resource] > most:
                raise InvalidInput(
                    f"the children of {quote(parent.name)} would be guaranteed "
                    f"{describe(resource, total[resource])}, and its {what} is {describe(resource, most)}",
                    ("guarantee", resource),
                )
