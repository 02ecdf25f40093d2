"""What kube-scheduler's VolumeZone plugin does with the same labels."""

import pytest

from tests.kube.in_memory import InMemory, node, pod

ZONE, OLD = "topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"


@pytest.mark.parametrize(
    ("volume", "labels", "fits"),
    [
        ({ZONE: "a__b"}, {ZONE: "b"}, True),
        ({ZONE: "b"}, {}, True),
        ({OLD: "b"}, {ZONE: "b"}, True),
        ({OLD: "b"}, {OLD: "a", ZONE: "b"}, False),
        ({ZONE: "b"}, {OLD: "a"}, False),
        ({ZONE: "b"}, {"topology.kubernetes.io/region": "r"}, False),
    ],
)
def test_a_volume_keeps_a_pod_in_its_zone(volume, labels, fits):
    claim = {"spec": {"volumeName": "x"}, "status": {"phase": "Bound"}, "metadata": {"name": "x"}}
    cluster = InMemory(
        node(labels=labels),
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **claim},
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "x", "labels": volume},
        },
        pod("p", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "x"}}]),
    )
    assert bool(cluster.binds()) == fits
