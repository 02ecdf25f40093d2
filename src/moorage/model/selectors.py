"""Labels, and the selectors that pick nodes and workloads by them, in Kubernetes' syntax."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote
from moorage.model.frozen import FrozenMap, shared
from moorage.model.pod_labels import NAMESPACE

Labels = FrozenMap[str]
LabelsLike = Mapping[str, str | int | bool]
SelectorLike = str | Mapping[str, object]
Operator = Literal["in", "notin", "exists", "absent", ">", "<"]

_WORD = r"[^\s=!,()<>&|\"'\u2018\u2019\u201c\u201d]+"
_KEY = re.compile(_WORD)
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_WORD})
      | (?P<key>{_WORD})(?:
            \s*+(?P<equality>==?|!=)\s*+(?P<value>{_WORD})?
          | \s*+(?P<order>[<>])\s*+(?P<bound>[+-]?[0-9]{{1,15}})
          | \s++(?P<membership>in|notin)\s*+\((?P<values>[^()]*)\)
        )?
    )\s*+(?:,(?=\s*\S)|\Z)""",
    re.VERBOSE,
)
_FORMS = "a=b, a!=b, a in (x,y), a notin (x,y), a, !a, a>3 or a<3, joined by commas"


class Requirement(Struct, frozen=True, order=True):
    """One condition on one label."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value passes. None stands for a missing label."""
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
            case ">":
                return as_number(value) > int(self.values[0])
            case "<":
                return as_number(value) < int(self.values[0])

    def __str__(self) -> str:
        match self.operator, self.values:
            case "exists", _:
                return self.key
            case "absent", _:
                return f"!{self.key}"
            case operator, (value,):
                sign = {"in": "=", "notin": "!="}.get(operator, operator)
                return f"{self.key}{sign}{value}"
        return f"{self.key} {self.operator} ({','.join(self.values)})"


class Selector(Struct, frozen=True, cache_hash=True):
    """Requirements that must all hold. With none, it picks everything.

    Only Kubernetes' node affinity has `choices`: of each, one selector must hold too.
    """

    requirements: tuple[Requirement, ...] = ()
    choices: tuple[tuple["Selector", ...], ...] = ()

    @classmethod
    def of(cls, requirements: Iterable[Requirement]) -> "Selector":
        """Sorted, so that two selectors which say the same are equal."""
        tidy = {Requirement(r.key, r.operator, tuple(sorted(set(r.values)))) for r in requirements}
        return cls(tuple(sorted(tidy)))

    def matches(self, labels: Mapping[str, str]) -> bool:
        for requirement in self.requirements:
            if not requirement.accepts(labels.get(requirement.key)):
                return False
        return not self.choices or all(
            any(option.matches(labels) for option in choice) for choice in self.choices
        )

    def __and__(self, other: "Selector") -> "Selector":
        both = Selector.of((*self.requirements, *other.requirements))
        return Selector(both.requirements, self.choices + other.choices)

    def narrowed_to(self, labels: Mapping[str, str]) -> "Selector":
        """Without `choices`, which have no written form: of each, the option that these labels match."""
        narrowed = Selector(self.requirements)
        for choice in self.choices:
            option = next((option for option in choice if option.matches(labels)), choice[0])
            narrowed &= option.narrowed_to(labels)
        return narrowed

    def written(self) -> SelectorLike:
        """As text where text can say it. A value with a space or a comma needs a mapping."""
        values = (value for requirement in self.requirements for value in requirement.values)
        if all(not value or _KEY.fullmatch(value) for value in values):
            return str(self)
        return {requirement.key: list(requirement.values) for requirement in self.requirements}

    def __str__(self) -> str:
        choices = (f"({' or '.join(map(str, choice))})" for choice in self.choices)
        return ",".join([*map(str, self.requirements), *choices])


class CrossTenantSelector(Selector, frozen=True, cache_hash=True):
    """Picks among the workloads of `tenants`, or with None of all, as a pod's rule picks in namespaces.

    Only a Kubernetes file makes one. It has no written form, so no tenant can send one to a server:
    `matches` and `written` give what it means within the rule's own tenant.
    """

    tenants: tuple[str, ...] | None = None
    includes_own: bool = True

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.includes_own and Selector.matches(self, labels)

    def picks(self, tenant: str | None, labels: Mapping[str, str]) -> bool:
        return (self.tenants is None or tenant in self.tenants) and Selector.matches(self, labels)

    def __str__(self) -> str:
        scope = () if self.includes_own else (Requirement(NAMESPACE, "in", self.tenants or ()),)
        return ",".join(map(str, (*self.requirements, *scope)))


EVERYTHING = Selector()


def as_number(value: object) -> float:
    """A label's value for `<` and `>`. NaN, which passes neither, unless it is an integer."""
    return float(value) if isinstance(value, str) and _INTEGER.fullmatch(value) else float("nan")


def label_key(value: object) -> str:
    key = fields.name(value, limits.LABEL_KEY)
    if not _KEY.fullmatch(key):
        raise InvalidInput(
            f"{quote(key)} cannot be a label's key; leave out spaces, quotes and =!,()<>&|"
        )
    return shared(key)


def labels(value: object) -> Labels:
    return shared(fields.mapping(value, label_key, _label_value))


def _label_value(key: str, value: object) -> str:
    if ":" in key and value == "":  # what YAML makes of {zone:a}
        raise InvalidInput("has no value; put a space after the colon")
    return shared(fields.text(value))


def selector(value: object) -> Selector:
    """From selector text, or from a mapping of each label to its value or its allowed values."""
    if value is None:
        return EVERYTHING
    if isinstance(value, Selector):
        return value
    if isinstance(value, str):
        return _parse_text(value)
    if not isinstance(value, Mapping):
        raise InvalidInput(f"expected text like zone=a, or a mapping of labels, not {quote(value)}")
    allowed = fields.mapping(value, label_key, _allowed_values)
    return shared(Selector.of(Requirement(key, "in", values) for key, values in allowed.items()))


def _allowed_values(_key: str, value: object) -> tuple[str, ...]:
    values = fields.items(value, fields.text)
    if not values:
        raise InvalidInput("allows no value, so nothing can match; give one")
    return values


@lru_cache(maxsize=1_024)
def _parse_text(given: str) -> Selector:
    text = fields.text(" ".join(given.split()), limits.SELECTOR)
    requirements = []
    position = 0
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        requirement = match and _requirement(match)
        if match is None or requirement is None:
            raise InvalidInput(
                f"cannot read {quote(text[position:].strip())} as a selector; write {_FORMS}"
            )
        requirements.append(requirement)
        position = match.end()
    return Selector.of(requirements)


def _requirement(match: re.Match[str]) -> Requirement | None:
    key = match["key"]
    if match["absent"]:
        return Requirement(match["absent"], "absent")
    if match["equality"]:
        negated = match["equality"] == "!="
        return Requirement(key, "notin" if negated else "in", (match["value"] or "",))
    if match["order"]:
        return Requirement(key, ">" if match["order"] == ">" else "<", (match["bound"],))
    if match["membership"]:
        values = tuple(value.strip() for value in match["values"].split(","))
        if not any(values) or not all(_KEY.fullmatch(value) for value in values if value):
            return None
        return Requirement(key, "in" if match["membership"] == "in" else "notin", values)
    return Requirement(key, "exists")
