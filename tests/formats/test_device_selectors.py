"""CEL as Kubernetes has it for devices."""

import re

import pytest

from moorage import InvalidInput
from moorage.formats.kubernetes import cel

DEVICE = {
    "driver": "d",
    "attributes": {"d": {"index": 3, "model": "H100", "firmware": cel.version("8.1.0-rc.2+b")}},
    "capacity": {"d": {"memory": cel.quantity("80Gi")}},
}
MEMORY, FIRMWARE = "device.capacity['d'].memory", 'device.attributes["d"].firmware'


@pytest.mark.parametrize(
    "expression",
    [
        f"{MEMORY} == quantity('81920Mi') && {MEMORY}.compareTo(quantity('80G')) == 1",
        f"{MEMORY}.isLessThan(quantity('1Ti')) && !{MEMORY}.isGreaterThan(quantity('80Gi'))",
        f"sign({MEMORY}.sub(quantity('81Gi'))) == -1 && {MEMORY}.add(1).asInteger() == 85899345921",
        "!quantity('1500m').isInteger() && quantity('1500m').asApproximateFloat() == 1.5",
        "isQuantity('1k') && !isQuantity('1KB') && isSemver('v1.2', true) && !isSemver('1.2')",
        f"{FIRMWARE}.isLessThan(semver('8.1.0')) && {FIRMWARE}.isLessThan(semver('8.1.0-rc.10'))",
        f"{FIRMWARE}.isGreaterThan(semver('v8', true)) && {FIRMWARE}.minor() == 1",
        "cel.bind(own, device.attributes['d'], own.index > 2 && own.model.lowerAscii() == 'h100')",
        "!has(device.attributes['other'].x) && device.capacity['other'].?x.orValue(1) == 1",
        "!('other' in device.attributes) && device.attributes[device.driver].model.matches('^H')",
    ],
)
def test_what_holds(expression):
    assert cel.Program(expression).matches(DEVICE) is True
    assert cel.Program(f"!({expression})").matches(DEVICE) is False


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("device.driver ==", "does not compile: Syntax error"),
        ("url('a').getHost() == 'a'", "does not compile: undeclared reference to 'url'"),
        ("true || " * 2_000 + "true", "over the limit of 10,240 characters"),
        ("device.attributes['d'].colour == 'red'", 'fails: Key not found in map : "colour"'),
        ("device.driver", "fails: it gives no boolean"),
        (f"{MEMORY}.isLessThan(quantity('lots'))", "is not a quantity"),
        (
            "cel.bind(l, [1,2,3,4,5,6,7,8,9,0], l.all(a, l.all(b, l.all(c, l.all(d, l.all(e, true))))))",
            "costs too much",
        ),
    ],
    ids=range(7),
)
def test_what_cannot_be_judged_is_an_error_and_no_mismatch(expression, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        cel.Program(expression).matches(DEVICE)


def test_a_selector_that_is_slow_on_every_device_is_given_up_but_not_for_one_pause(monkeypatch):
    def evaluations_at(*seconds):
        program, clock = cel.Program("true"), iter([t for took in seconds for t in (0, took)] + [0])
        monkeypatch.setattr(cel, "thread_time", lambda: next(clock))
        for count in range(len(seconds)):
            try:
                program.matches(DEVICE)
            except InvalidInput:
                return count
        return len(seconds)

    assert evaluations_at(5, *[20e-6] * 999) == 1_000
    assert evaluations_at(*[2e-3] * 1_000) == 132
