"""A seeded fit gives the logs and the weights that it gave when it was first released."""

import pytest

from tests.released.records import assert_as_released, cases
from tests.released.runs import RUNS

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("release", "name"), cases("runs"))
def test_a_seeded_run_repeats_the_released_one(release, name):
    assert_as_released(RUNS[name](), release, "runs", name)
