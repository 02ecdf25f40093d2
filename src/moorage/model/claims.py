"""Claims on things that have an identity, such as one volume or one device, and not only an amount.

Only Kubernetes' objects make these. They have no written form, so no file, route or store has them.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Literal, get_args

from msgspec import Struct

from moorage.model.frozen import EMPTY, FrozenMap
from moorage.model.quantities import DEVICE
from moorage.model.selectors import Selector

Kind = Literal["volume", "device"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Capacity = FrozenMap[int]


class Item(Struct, frozen=True, gc=False, eq=False, kw_only=True):
    """Something that the nodes which `reach` picks can use. Those of a lower `rank` are taken first.

    With a `capacity` several claims can share it, and an empty one is never used up.
    """

    id: Hashable
    reach: Selector
    rank: float = 0
    capacity: Capacity | None = None
    attributes: FrozenMap[Hashable] = EMPTY  # for constraints
    pins: bool = False  # once taken it is on one node, as a volume that is yet to be made
    gpu: int | None = None  # its index among its node's GPUs
    unusable: str = ""  # why it is never given out


class Request(Struct, frozen=True, gc=False, cache_hash=True):
    """For `count` items, or with None for all that match.

    `needs` gives what it would use of an item's capacity, or None if the item does not match. It may
    raise `InvalidInput`, which rules out the nodes that reach that item.
    """

    name: str
    needs: Callable[[Item], Capacity | None]
    count: int | None = 1
    only_watches: bool = False  # it may have items that are in use, and uses up nothing


class Constraint(Struct, frozen=True, gc=False):
    """The items of these requests all have `attribute`, with one value or with no two alike."""

    requests: frozenset[str]
    attribute: str
    is_distinct: bool = False


class Take(Struct, frozen=True, gc=False):
    """One item of an allocation. With no `amounts` it has all of the item."""

    request: str
    item: Hashable
    amounts: Capacity | None = None
    gpu: int | None = None


class Allocation(Struct, frozen=True, gc=False, cache_hash=True):
    takes: tuple[Take, ...]
    reach: Selector  # the nodes that can use it
    node: str | None = None  # the only one of them, if an item `pins`


class Claim(Struct, frozen=True, gc=False, cache_hash=True, kw_only=True):
    """Workloads that name one shared claim get one allocation. Any other claim is its workload's own.

    Each of `requests` has its alternatives, the best first. A placement's claims have their `allocation`.
    """

    kind: Kind
    name: str
    is_shared: bool = True
    requests: tuple[tuple[Request, ...], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    allocation: Allocation | None = None


class Attachment(Struct, frozen=True, gc=False, order=True):
    """A volume that counts once against its driver's limit, on each node where it is used."""

    driver: str
    volume: str


def claimed_gpus(claims: Iterable[Claim], thousandths: int) -> tuple[int, ...]:
    """The indexes of their GPUs, if those are as many as a request of `thousandths` has. Or none."""
    takes = (take for claim in claims if claim.allocation for take in claim.allocation.takes)
    indexes = tuple(sorted({take.gpu for take in takes if take.gpu is not None}))
    return indexes if len(indexes) == -(-thousandths // DEVICE) else ()
