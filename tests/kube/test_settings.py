import re

import pytest

from moorage import InvalidInput
from moorage.kube.settings import SettingsFile
from tests.kube.in_memory import InMemory, node, pod


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "s.yaml"),
        ("tenant: []", "did you mean 'tenants'"),
        ("tenants:\n- {name: a}\n- {name: b, guarantee: {gpu: 8}}", "[1].guarantee: needs --preempt"),
        ("tenants:\n- {name: a, quota: {gpus: 8}}", "did you mean gpu?"),
        ("tenants:\n- {name: a, parent: b}\n- {name: b, parent: a}", "cycle"),
        ("tenants:\n- {name: a, tenancy: dedicated}", "has no meaning in Kubernetes"),
        ("tenants:\n- {name: a, max_priority: high}", "line 2: tenants[0].max_priority"),
        ("default_quota: {cpu: lots}", "line 1: default_quota.cpu"),
    ],
)  # fmt: skip
def test_a_bad_file_is_refused_and_a_bad_edit_changes_nothing(file, text, cause):
    settings = SettingsFile(str(path := file("s.yaml", "default_quota: {cpu: 1}")), preempt=False)
    file("s.yaml", text)
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        SettingsFile(str(path), preempt=False)
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        settings.reload()
    assert (settings.reload(), list(settings.current.default_quota)) == (False, ["cpu"])


def test_an_edit_applies_to_the_pods_that_wait(file):
    cluster = InMemory(node(), pod("p", 2))
    settings = SettingsFile(str(file("s.yaml", "default_quota: {cpu: 1}")), preempt=False)

    def edited(text):
        file("s.yaml", text)
        assert settings.reload()
        cluster.cache.placements.tenants.apply(settings.current)
        return cluster.why("p")

    assert "default has 1 left" in edited("default_quota: {cpu: 1, gpu: 1}")
    assert "all has 1 left" in edited(
        "tenants: [{name: default, parent: all}, {name: all, quota: {cpu: 1}}]"
    )
    assert (
        edited("tenants: [{name: all, parent: default, max_priority: 1000000000}, {name: default}]")
        is None
    )
