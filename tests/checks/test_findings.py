"""Each mistake gets its finding, and a sound network gets none, from `check` or from `fit`."""

import pytest

from tests.checks.networks import FAULTY, SOUND

REFUSED = [name for name, (*_, refused) in FAULTY.items() if refused]


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_found_at_its_layer_and_the_advice_clears_it(name):
    build, kind, where, _ = FAULTY[name]
    model, x, y = build(fixed=False)
    findings = model.check(x, y)
    assert [(one.kind, one.where) for one in findings] == [(kind, where)], findings
    assert where in findings[0].message
    model, x, y = build(fixed=True)
    assert model.check(x, y) == []


@pytest.mark.parametrize("name", SOUND)
def test_a_network_that_only_looks_wrong_raises_no_alarm(name):
    model, x, y = SOUND[name]()
    assert model.check(x, y) == []
    model.fit(x, y, batch_size=8, verbose=0)
