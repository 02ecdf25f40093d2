"""A short batch of `differential.py`, which says how to run a long one."""

from tests.kube.differential import Comparison, Tally


def test_a_pod_is_placed_exactly_when_and_where_kube_scheduler_would(full_cluster, tmp_path):
    tally = Tally()
    full_cluster.schedule("--strategy", "tight")
    Comparison(full_cluster, tmp_path, tally).run(seeds=range(25), rounds=6)
    print(tally)
    assert not tally.disagreements, "\n".join(tally.disagreements)
    assert min(tally.pods["placed"], tally.pods["refused"]) >= 40
    assert not tally.pods["skipped"]
