"""Whether a request for a "decode" worker has its prompt computed by a "prefill" worker, and by which.

The prefiller is chosen by its cache, whatever the policy. A prompt that is short, or that the decoder
mostly holds, is not split. Nor is one for which no prefiller is free.
"""

from typing import NamedTuple

from moorage.routing.accounts import LOAD, WorkerAccount
from moorage.routing.cache_index import Blocks
from moorage.routing.permit import Permit
from moorage.routing.policies import ByPrefix
from moorage.routing.shortlists import MOST_SCANNED
from moorage.routing.subsets import Subset

SPLIT_TOKENS = 1_024  # uncached, past which the gateway and the replay split by default
MOSTLY_CACHED = 0.8


class Decoders(NamedTuple):
    """The policy has `chosen` one of the `candidates`, perhaps for its cache and not for its load."""

    chosen: WorkerAccount
    subset: Subset
    candidates: list[WorkerAccount]
    is_by_cache: bool

    def by_load(self) -> WorkerAccount:
        if not self.is_by_cache:
            return self.chosen
        others = self.candidates
        if len(others) > MOST_SCANNED and others is self.subset.available:
            others = [self.subset.by_load.best]
        return min([self.chosen, *(a for a in others if a.worker.role == "decode")], key=LOAD)


def grant(
    by_prefix: ByPrefix,
    decoders: Decoders,
    prefillers: Subset,
    prompt: Blocks,
    estimated: bool,
    split_over: int,
) -> Permit:
    hits = decoders.chosen.cache(estimated).match(prompt)
    is_long = len(prompt) - hits > split_over and hits < MOSTLY_CACHED * len(prompt)
    if not (is_long and prefillers.available):
        return by_prefix.grant(decoders.chosen, prompt, hits, estimated)
    decoder = decoders.by_load()
    hits = decoder.cache(estimated).match(prompt)
    permit = by_prefix.grant(decoder, prompt, hits, estimated, computes=False)
    prefiller, hits = by_prefix.choose(prefillers, prefillers.available, prompt, estimated)
    permit.prefill = by_prefix.grant(prefiller, prompt, hits, estimated, occupies=False)
    return permit


def unsplit(permit: Permit, prompt: Blocks) -> None:
    """Its prefill has failed, so count the decoder for computing the prompt itself."""
    with permit._shared.lock:
        if (account := permit._account) is not None:
            more = max(len(prompt) - permit.cache_hits, 1) - permit._queued
            permit._queued += more
            account.queued += more
            account.work += more * account.slowness
