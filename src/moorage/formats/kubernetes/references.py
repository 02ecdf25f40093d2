"""The objects that pods refer to, by type and key.

Each lookup is noted in `read`, so the live scheduler knows which pods to translate again after a change.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, TypeVar

from moorage.formats.kubernetes.objects import Key, Resource
from moorage.model.errors import InvalidInput

R = TypeVar("R", bound=Resource)
T = TypeVar("T")

MOST_CACHED = 4_096


class Unlisted(InvalidInput):
    """A pod needs an object of `kind` that is not there."""

    def __init__(self, cause: str, kind: type[Resource], name: str) -> None:
        super().__init__(cause)
        self.kind, self.name = kind, name


class References:
    def __init__(self) -> None:
        self.read: set[Hashable] | None = None
        self.unlisted: dict[type, str] = {}  # the kinds that we cannot see, each with what to do
        self._tables: defaultdict[type, dict[str, dict[str, Any]]] = defaultdict(dict)
        self._cache: dict[Hashable, tuple[Any, set[Hashable]]] = {}

    def put(self, item: Resource) -> None:
        self._cache.clear()
        namespace, name = key_of(item)
        self._tables[type(item)].setdefault(namespace, {})[name] = item

    def remove(self, item: Resource) -> None:
        self._cache.clear()
        (namespace, name), table = key_of(item), self._tables[type(item)]
        if table.get(namespace, {}).pop(name, None) and not table[namespace]:
            del table[namespace]

    def get(self, kind: type[R], name: str, namespace: str = "") -> R | None:
        if self.read is not None:
            self.read.add((kind, namespace, name))
        found: R | None = self._tables[kind].get(namespace, {}).get(name)
        return found

    def all(self, kind: type[R], namespace: str = "") -> Collection[R]:
        if self.read is not None:
            self.read.add((kind, namespace))
        return self._tables[kind].get(namespace, {}).values()

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Worked out once until an object changes. Its lookups are noted each time."""
        if key not in self._cache:
            if len(self._cache) >= MOST_CACHED:
                self._cache.clear()
            outer, self.read = self.read, (read := set[Hashable]())
            try:
                self._cache[key] = compute(), read
            finally:
                self.read = outer
                if outer is not None:
                    outer |= read
        value: T = self._cache[key][0]
        if self.read is not None:
            self.read |= self._cache[key][1]
        return value

    def has_any(self, *kinds: type) -> bool:
        return any(self._tables[kind] for kind in kinds)

    def require(self, kind: type[R], name: str, namespace: str = "") -> R:
        if (found := self.get(kind, name, namespace)) is None:
            why = f"; {self.unlisted[kind]}" if kind in self.unlisted else ""
            raise Unlisted(f"needs the {kind.KIND.name} {name}, which is missing{why}", kind, name)
        return found

    def __iter__(self) -> Iterator[Resource]:
        for table in self._tables.values():
            for by_name in table.values():
                yield from by_name.values()


def key_of(item: Resource) -> Key:
    """What has no namespace is under ""."""
    return item.metadata.namespace if item.KIND.is_namespaced else "", item.metadata.name


def lookups_of(item: Resource) -> tuple[Hashable, Hashable]:
    """Those that would find it, as `References.read` has them."""
    namespace, name = key_of(item)
    return (type(item), namespace, name), (type(item), namespace)
