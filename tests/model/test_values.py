import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage import Fleet, InvalidInput, Node, Unplaceable, Workload
from moorage.formats.entries import field_names
from tests import random_fleets

junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["cpu", "1Gi", "a=b"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["cpu", "selector", "key", "topology", "weight", "operator", 1]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=4,
)


@given(st.randoms(use_true_random=False))
def test_values_survive_plain_data_repr_and_pickle(rng):
    node = random_fleets.as_node(random_fleets.node(rng, "n"))
    workload = random_fleets.as_workload(random_fleets.workload(rng, "w", fancy=0.4))
    for value in (node, workload):
        assert type(value)(**value.to_dict()) == value
        assert eval(repr(value)) == value
        assert {pickle.loads(pickle.dumps(value)), value} == {value}


@pytest.mark.parametrize("kind", [Node, Workload])
@given(value=junk)
def test_any_junk_in_any_field_is_refused_by_name_or_reads_back(kind, value):
    for field in field_names(kind):
        try:
            built = kind(**{"name": "x", field: value})
        except InvalidInput as error:
            built, blamed = None, error.path[0]
        assert blamed == field if built is None else kind(**built.to_dict()) == built


@pytest.mark.parametrize("name", ["", " a", "a\nb", "\x1b[31m", "x" * 254, None])
def test_a_name_is_one_line_of_text(name):
    with pytest.raises(InvalidInput, match=r"^name: "):
        Workload(name)


def test_values_are_not_changed_through_what_built_them_or_what_they_show():
    labels = {"zone": "a"}
    node = Node("n", labels=labels)
    labels["zone"] = "b"
    with pytest.raises(TypeError):
        node.labels["zone"] = "c"
    with pytest.raises(AttributeError):
        node.name = "m"
    assert node.labels == {"zone": "a"}


def test_a_refusal_can_cross_a_process_boundary():
    with pytest.raises(Unplaceable) as caught:
        Fleet().place(Workload("w"))
    assert pickle.loads(pickle.dumps(caught.value)).refusal == caught.value.refusal
