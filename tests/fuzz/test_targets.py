"""A quick, seeded pass over the fuzzer's targets, so that they stay in working order."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_spliced_seeds_are_read_or_refused_in_our_own_words(name):
    (function, seeds), rng = TARGETS[name], random.Random(0)
    for data in seeds:
        function(data)
        for _ in range(60):
            at, other = rng.randrange(len(data)), rng.choice(seeds)
            function(
                data[:at] + other[rng.randrange(len(other)) :][:8] + data[at + rng.randrange(3) :]
            )
