"""The reference's tables of loss and metric strings agree with what `compile` accepts."""

import re

import pytest

from kerastorch import losses, metrics
from kerastorch.losses._resolve import NAMES as LOSS_NAMES
from kerastorch.metrics._resolve import NAMES as METRIC_NAMES


@pytest.mark.parametrize(
    ("module", "accepted"),
    [(losses, set(LOSS_NAMES)), (metrics, {*METRIC_NAMES, "top_3_accuracy"})],
    ids=["losses", "metrics"],
)
def test_a_modules_table_lists_exactly_the_strings_that_compile_accepts(module, accepted):
    first_cells = re.findall(r'^\| (".*?) \|', module.__doc__, re.MULTILINE)
    assert set(re.findall(r'"(\w+)"', " ".join(first_cells))) == accepted
