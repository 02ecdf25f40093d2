"""Which pods and groups were translated from which objects."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from moorage.formats.kubernetes.references import References
from moorage.model.frozen import shared


class Dependents:
    def __init__(self, references: References) -> None:
        self._references = references
        self._readers: dict[Hashable, set[Hashable]] = {}  # by lookup
        self._lookups: dict[Hashable, frozenset[Hashable]] = {}  # by reader

    @contextmanager
    def reading(self, reader: Hashable) -> Iterator[None]:
        """Note what is looked up meanwhile, even if that ends in an error."""
        outer, read = self._references.read, set[Hashable]()
        self._references.read = read
        try:
            yield
        finally:
            self._references.read = outer
            known = self._lookups.get(reader, frozenset())
            if not read <= known:
                self._lookups[reader] = shared(known | read)
                for lookup in read:
                    self._readers.setdefault(lookup, set()).add(reader)

    def forget(self, reader: Hashable) -> None:
        for lookup in self._lookups.pop(reader, ()):
            self._readers[lookup].remove(reader)
            if not self._readers[lookup]:
                del self._readers[lookup]

    def of(self, *lookups: Hashable) -> Iterator[Hashable]:
        for lookup in lookups:
            yield from self._readers.get(lookup, ())
