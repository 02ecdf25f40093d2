"""What a workload asks of its neighbours, and which nodes it prefers."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from moorage.model import fields, limits, selectors
from moorage.model.errors import InvalidInput
from moorage.model.selectors import Labels, Selector
from moorage.model.taints import Toleration

RuleLike = str | Mapping[str, object]

MOST_WEIGHT = 1_000_000


class AffinityTerm(Struct, frozen=True):
    """The workloads that `selector` picks, in a domain of `topology`. None is the node itself."""

    selector: Selector
    topology: str | None

    def written(self) -> dict[str, object]:
        topology = {} if self.topology is None else {"topology": self.topology}
        return {"selector": self.selector.written(), **topology}


class Spread(AffinityTerm, frozen=True):
    max_skew: int
    strict: bool

    def written(self) -> dict[str, object]:
        strict = {"strict": True} if self.strict else {}
        return {**AffinityTerm.written(self), "max_skew": self.max_skew, **strict}


class ScopedSpread(Spread, frozen=True):
    """As Kubernetes has it: only the `nodes` count, and with `tolerations` only those it tolerates.

    With fewer than `min_domains` domains, the lowest is taken to be empty.
    """

    nodes: Selector
    tolerations: tuple[Toleration, ...] | None
    min_domains: int


class WeightedTerm(AffinityTerm, frozen=True):
    """A soft affinity or anti-affinity. Each workload that it picks in a domain counts `weight`."""

    weight: int

    def written(self) -> dict[str, object]:
        return {**AffinityTerm.written(self), "weight": self.weight}


class SoftSpread(AffinityTerm, frozen=True):
    """A spread that only ranks nodes, by how far over `max_skew` their domains would be."""

    max_skew: int

    def written(self) -> dict[str, object]:
        return {**AffinityTerm.written(self), "max_skew": self.max_skew}


class Preference(Struct, frozen=True):
    selector: Selector
    weight: int

    def written(self) -> dict[str, object]:
        return {"selector": self.selector.written(), "weight": self.weight}


def term(given: object, own: Labels) -> AffinityTerm:
    parts = _parts(given, "selector", "topology")
    return AffinityTerm(_neighbours(parts, own), _topology(parts))


def spread(given: object, own: Labels) -> Spread:
    parts = _parts(given, "selector", "topology", "max_skew", "strict")
    return Spread(
        _neighbours(parts, own),
        _topology(parts),
        _max_skew(parts),
        fields.field("strict", fields.flag, parts.get("strict", False)),
    )


def weighted_term(given: object, own: Labels) -> WeightedTerm:
    parts = _parts(given, "selector", "topology", "weight")
    return WeightedTerm(_neighbours(parts, own), _topology(parts), _weight(parts, least=1))


def soft_spread(given: object, own: Labels) -> SoftSpread:
    parts = _parts(given, "selector", "topology", "max_skew")
    return SoftSpread(_neighbours(parts, own), _topology(parts), _max_skew(parts))


def preference(given: object) -> Preference:
    parts = fields.record(_parts(given, "selector", "weight"), ("selector", "weight"), ["selector"])
    return Preference(
        fields.field("selector", selectors.selector, parts["selector"]),
        _weight(parts, least=-MOST_WEIGHT),
    )


def _parts(given: object, *known: str) -> dict[str, Any]:
    """Text alone is a rule's selector."""
    return {"selector": given} if isinstance(given, str) else fields.record(given, known)


def _neighbours(parts: Mapping[str, object], own: Labels) -> Selector:
    """A rule with no selector is about the workload's peers: those with all of its labels."""
    if "selector" not in parts and not own:
        raise InvalidInput("picks no workloads; give it a selector, or give the workload labels")
    return fields.field("selector", selectors.selector, parts.get("selector", own))


def _weight(parts: Mapping[str, object], least: int) -> int:
    return fields.field("weight", fields.whole, parts.get("weight", 1), least, MOST_WEIGHT)


def _max_skew(parts: Mapping[str, object]) -> int:
    return fields.field("max_skew", fields.whole, parts.get("max_skew", 1), 1, limits.WORKLOADS)


def _topology(parts: Mapping[str, object]) -> str | None:
    if "topology" not in parts:
        return None
    return fields.field("topology", selectors.label_key, parts["topology"])
