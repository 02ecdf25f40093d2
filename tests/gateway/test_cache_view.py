"""A worker's cache events, from their bytes to the router's hits."""

import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.gateway.body import block_keys, prompts
from moorage.gateway.engines import block_tree, sglang, vllm
from moorage.gateway.engines.block_tree import Prompt
from moorage.gateway.engines.cache_view import CacheView
from moorage.routing import Router, Worker


class Followed:
    def __init__(self, dialect=vllm.DIALECT):
        self.router, self.adapters = Router([Worker("w")], policy="prefix-aware"), set()
        self.view = CacheView(self.router, "w", dialect.events, self.adapters)

    def publish(self, *events, number=None, time=None):
        number = self.view.next if number is None else number
        self.view.receive(number, msgspec.msgpack.encode([time or number, events]))

    def hits(self, tokens, adapter=None):
        with self.router.acquire(prefix=prompt(tokens, adapter).keys) as permit:
            return 16 * permit.cache_hits


def prompt(tokens, adapter=None):
    packed, root = block_keys.pack(tokens), block_keys.of_text(adapter)
    return Prompt(packed, root, block_keys.of_tokens(packed, root))


def stored(ids, tokens, parent=None, **more):
    size = len(tokens) // len(ids)
    fields = {"block_hashes": ids, "parent_block_hash": parent, "token_ids": list(tokens)}
    return {"type": "BlockStored", **fields, "block_size": size, **more}


def removed(ids, **more):
    return {"type": "BlockRemoved", "block_hashes": ids, **more}


def test_keys_are_the_same_in_every_process():
    assert prompt(range(32)).keys == [8773583392624668237, 10421089986442883640]
    assert prompts.model_and_blocks(b'{"model": "m", "prompt": "hello"}', 256)[1] == [
        9598703235918580313
    ]


@pytest.mark.parametrize("size", [1, 3, 16, 24, 48])
def test_any_block_size(size):
    own, ids = Followed(), [number.to_bytes(32) for number in range(96 // size)]
    own.publish(stored(ids[:1], range(size)), stored(ids[1:], range(size, 96), ids[0]))
    assert own.hits(range(100)) == 96
    own.publish(removed(ids[48 // size :]))
    assert own.hits(range(100)) == 48


@pytest.mark.parametrize(
    "more",
    [
        {"medium": "CPU"},
        {"locality": "REMOTE"},
        {"ownership": "other"},
        {"lora_name": "adapter"},
        {"cache_salt": "salt"},
        {"extra_keys": [["image", 3], None]},
        {"kv_cache_spec_kind": "sliding_window"},
        {"block_size": 8},
    ],
    ids=str,
)
def test_blocks_that_give_no_hit(more):
    own = Followed()
    own.publish(stored([1, 2], range(32)) | more)
    assert own.hits(range(32)) == 0


def test_an_adapter_has_its_own_blocks():
    own = Followed()
    own.publish(stored([1], range(16), lora_name="sql", extra_keys=[["sql"]]))
    assert (own.adapters, own.hits(range(16), "sql")) == ({"sql"}, 16)


def test_sglangs_arrays_have_a_salt_where_vllms_have_an_adapter():
    own = Followed(sglang.DIALECT)
    own.publish(["BlockStored", [-1], None, [*range(16)], 16, None, "GPU", "salt"])
    assert (own.adapters, own.hits(range(16))) == (set(), 0)
    own.publish(["BlockStored", [-2], None, [*range(16)], 16], ["Newer", 1], {"type": "Newer"})
    assert own.hits(range(16)) == 16


def test_a_block_goes_with_its_first_removal_from_its_tier_and_group():
    own, block = Followed(), stored([1], range(16), group_idx=0)
    own.publish(block, block, block | {"group_idx": 1})
    own.publish(removed([1], group_idx=1), removed([1], medium="CPU"))
    assert own.hits(range(16)) == 16
    own.publish(removed([1], group_idx=0))
    assert own.hits(range(16)) == 0


@pytest.mark.parametrize(
    ("event", "number", "time"),
    [({"type": "AllBlocksCleared"}, 1, 6), (removed([]), 0, 6), (removed([]), 2, 6), (7, 1, 6)],
    ids=["cleared", "restarted", "gap", "garbage"],
)
def test_what_empties_the_cache(event, number, time):
    own = Followed()
    own.publish(stored([1], range(16)), time=5)
    own.publish(event, number=number, time=time)
    assert own.hits(range(16)) == 0


def test_the_index_is_bounded(monkeypatch):
    monkeypatch.setattr(block_tree, "MAX_BLOCKS", 10)
    own = Followed()
    for number in range(100):
        own.publish(stored([number], range(number, number + 16), -1 if number % 2 else None))
        assert len(own.view._tree._blocks) <= 10
    assert own.view.losses == 9


def test_a_silent_source_is_distrusted_until_it_confirms_a_prompt():
    own = Followed()
    own.publish(stored([1], range(16)))
    for second in range(20):
        own.view.sent(prompt(range(second + 1, second + 17)), 0, second)
        assert own.view.is_trusted == (second < 18)
    assert [own.hits(range(500, 516)) for _ in range(2)] == [0, 16]
    own.publish(stored([2], range(20, 36)))
    assert own.view.is_trusted
    assert [own.hits(range(start, start + 16)) for start in (0, 20, 500)] == [16, 16, 0]


@pytest.mark.parametrize(
    ("starts", "adapter", "hits"), [([0], None, 32), ([0], "sql", 0), ([0, 50], None, 0)]
)
def test_an_orphan_is_adopted_only_by_the_one_prompt_that_it_can_be_of(starts, adapter, hits):
    own, tail = Followed(), [*range(100, 116)]
    for start in starts:
        own.view.sent(prompt([*range(start, start + 16), *tail]), 0, 0)
    own.publish(stored([2], tail, 1, lora_name=adapter))
    assert max(own.hits([*range(start, start + 16), *tail]) for start in starts) == hits


@pytest.mark.parametrize("seed", range(10))
def test_a_late_subscriber_never_predicts_a_false_hit(seed):
    draw, own, cache, exact = random.Random(seed), Followed(), {}, 0
    for step in range(300):
        path = [draw.randrange(2 + depth) for depth in range(draw.randrange(1, 5))]
        ids = [hash(tuple(path[: depth + 1])) for depth in range(len(path))]
        tokens = [block % 500 for block in ids for _ in range(16)]
        held = sum(block in cache for block in ids)
        predicted = own.hits(tokens)
        assert predicted <= 16 * held
        exact += predicted == 16 * held
        for block in reversed(ids):
            cache[block] = cache.pop(block, None)
        evicted = [cache.pop(block) or block for block in list(cache)[:-30]]
        if step > 50:
            own.view.sent(prompt(tokens), predicted // 16, 0)
            parent = ids[held - 1] if held else None
            new = [stored(ids[held:], tokens[16 * held :], parent)] if held < len(ids) else []
            own.publish(*new, removed(evicted))
    assert exact > 200


IDS = st.integers(-2, 6)
ANYTHING = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3) | IDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
STORES = st.builds(
    lambda ids, token, parent: stored(ids, [token] * 16 * len(ids), parent),
    st.lists(IDS, min_size=1, max_size=3),
    st.integers(0, 1),
    st.none() | IDS,
)
FIELD_NAMES = st.sampled_from([*stored([1], [1]), "extra_keys", "lora_name", "cache_salt"])
EVENTS = st.one_of(
    STORES,
    STORES,
    st.builds(removed, st.lists(IDS, max_size=3)),
    st.builds(lambda event, name, value: event | {name: value}, STORES, FIELD_NAMES, ANYTHING),
    st.builds(lambda event, tail: [*event.values(), *tail], STORES, st.lists(ANYTHING, max_size=5)),
)


@given(st.lists(EVENTS, max_size=12))
def test_any_events_leave_the_router_with_just_the_trees_keys(events):
    own = Followed()
    own.view.sent(prompt([0] * 16 + [1] * 64), 0, 0)
    for event in events:
        own.publish(event)
        assert own.router.worker("w").indexed_blocks == len(set(own.view._tree.keys()))
