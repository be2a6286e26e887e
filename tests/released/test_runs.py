"""A seeded fit gives the logs and the weights that it gave in the release."""

import pytest

from tests.released.records import assert_matches, recorded
from tests.released.runs import RUNS


@pytest.mark.filterwarnings("ignore:.*is emulated")
@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_repeats_the_released_one(name):
    assert_matches(RUNS[name](), recorded("runs")[name], name)
