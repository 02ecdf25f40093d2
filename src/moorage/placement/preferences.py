"""What narrows the nodes that pass every filter, before the strategy chooses among them.

Each score keeps only its best rows, so a later one breaks the ties of those before it. In order:
the tenant's own nodes, the sum of weights, soft taints, soft spread, and linked GPUs.
"""

import numpy as np

from moorage.model.quantities import DEVICE
from moorage.model.workload import WorkloadSpec
from moorage.placement.affinity.counts import CountByDomain
from moorage.placement.affinity.index import AffinityIndex, signed_weights
from moorage.placement.arrays import Ints, Mask
from moorage.placement.columns import Columns
from moorage.placement.filters.nodes import Tenancy, count_untolerated


def apply_to(
    columns: Columns, affinity: AffinityIndex, spec: WorkloadSpec, tenancy: Tenancy
) -> bool:
    """False if `narrow` would keep every row."""
    return bool(
        _has_weights(affinity, spec)
        or spec.soft_spread
        or tenancy.mode == "either"
        or columns.soft_tainted
        or (columns.grouped and spec.request.get("gpu", 0) > DEVICE)
    )


def narrow(
    columns: Columns, affinity: AffinityIndex, spec: WorkloadSpec, tenancy: Tenancy, rows: Ints
) -> Ints:
    """Those of `rows` that are best by the first score, then by the next."""
    if tenancy.mode == "either":
        rows = _best(rows, columns.traits["tenant"].among([tenancy.tenant])[rows])
    if _has_weights(affinity, spec):
        rows = _best(rows, _weights(columns, affinity, spec, rows))
    if columns.soft_tainted:
        rows = _best(rows, -count_untolerated(columns, spec.tolerations, soft=True)[rows])
    if spec.soft_spread:
        rows = _best(rows, -_excess_skew(columns, affinity, spec, rows))
    if columns.grouped and (gpu := spec.request.get("gpu", 0)) > DEVICE:
        rows = _best(rows, columns.linked_gpu[rows] >= gpu)
    return rows


def _best(rows: Ints, scores: Ints | Mask) -> Ints:
    best: Ints = rows[scores == scores.max()]
    return best


def _has_weights(affinity: AffinityIndex, spec: WorkloadSpec) -> bool:
    return bool(
        spec.prefer
        or spec.warm
        or spec.soft_affinity
        or spec.soft_anti_affinity
        or (affinity.weighted_rules and affinity.weights_for(spec))
    )


def _weights(columns: Columns, affinity: AffinityIndex, spec: WorkloadSpec, rows: Ints) -> Ints:
    """One sum, so that a heavy `prefer` can outweigh a soft affinity, and the other way round."""
    weights = np.zeros(len(rows), np.int64)
    for preference in spec.prefer:
        weights += preference.weight * columns.labels.select(preference.selector)[rows]
    for name in spec.warm:
        if name in columns.cached:
            weights += columns.cached[name].codes[rows] > 0
    for term, weight in signed_weights(spec):
        members = affinity.group(spec.tenant, term.selector).members
        weights += weight * CountByDomain(columns, term.topology, [members]).at(rows)
    for topology, of_placed in affinity.weights_for(spec):
        weights += CountByDomain(columns, topology, [of_placed]).at(rows)
    return weights


def _excess_skew(columns: Columns, affinity: AffinityIndex, spec: WorkloadSpec, rows: Ints) -> Ints:
    """By how many workloads each row would break the soft spreads.

    The skew is measured from the emptiest domain of `rows`, since a domain that is full cannot
    catch up. Nodes without the label are one more domain, or they would always look the emptiest.
    """
    excess = np.zeros(len(rows), np.int64)
    for rule in spec.soft_spread:
        staying = affinity.group(spec.tenant, rule.selector).staying()
        counts = CountByDomain(columns, rule.topology, staying).at(rows, count_outside=True)
        excess += np.maximum(counts - (counts.min() + rule.max_skew - 1), 0)
    return excess
