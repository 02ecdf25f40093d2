import asyncio
import json
from types import SimpleNamespace

import pytest

from moorage.gateway.upstream import model_listings
from moorage.routing import Router, Worker


@pytest.mark.parametrize("bad", ["a\x00b", "a" * 100_000], ids=["control", "long"])
def test_a_listing_with_a_bad_name_is_passed_over_and_the_next_is_read(bad):
    worker, listings, told = Worker("w"), [["a"], ["a", bad], ["b"]], []
    router = Router([worker])

    async def ask(_):
        if not listings:
            raise asyncio.CancelledError
        return 200, json.dumps({"data": [{"id": name} for name in listings.pop(0)]}).encode()

    def changed(backend):
        told.append(backend.listed)
        router.listed("w", backend.listed)

    backend = SimpleNamespace(target=SimpleNamespace(worker=worker), listed=frozenset(), ask=ask)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(model_listings.follow(backend, 0, changed, ()))
    assert told == [{"a"}, {"b"}]
