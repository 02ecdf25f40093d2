import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage import Fleet, InvalidInput, Node, Workload
from moorage.model.selectors import selector

LABELS = {"board": "rpi", "rack": 7, "ssd": True, "model": "Tesla V100", "blank": ""}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("board=rpi", True),
        ("board == rpi", True),
        ("board=x86", False),
        ("env!=prod", True),
        ("env notin (prod)", True),
        ("board notin (rpi, x86)", False),
        ("board in (x86,rpi), rack=7", True),
        ("board", True),
        ("!board", False),
        ("!env", True),
        ("rack>3", True),
        ("rack<7", False),
        ("board>3", False),
        ("env<3", False),
        ("ssd=true", True),
        ("blank=", True),
        ("env=", False),
        ("", True),
        ({"rack": 7, "ssd": True}, True),
        ({"model": ["T4", "Tesla V100"]}, True),
        ({"rack": "07"}, False),
    ],
)
def test_selectors_match_as_in_kubernetes(text, matches):
    node = Node("n", labels=LABELS)
    assert selector(text).matches(node.labels) == matches
    assert Fleet([node]).rank(Workload("w", selector=text))[0].fits == matches


@pytest.mark.parametrize(
    "text",
    [
        "a in (x",
        "a in ()",
        "a in x",
        "a=b c=d",
        "=b",
        "a=b,",
        "a,,b",
        "a>x",
        "a>=3",
        "a===b",
        "a=b&&c",
        'a="b"',
        "!a=b",
    ],
)
def test_a_bad_selector_is_refused_with_the_forms_that_exist(text):
    with pytest.raises(InvalidInput, match=r"selector: cannot read .* a in \(x,y\)"):
        Workload("w", selector=text)


def test_selectors_that_say_the_same_are_equal():
    assert selector("b in (y,x), a=1") == selector({"a": 1, "b": ["x", "y"]})


@given(st.text("ab =!,()<>1in", max_size=20))
def test_any_text_is_refused_or_reads_back(text):
    try:
        parsed = selector(text)
    except InvalidInput:
        return
    assert selector(parsed.written()) == parsed
