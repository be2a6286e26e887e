"""A seeded fit gives the logs and the weights that it gave when it was first released."""

import pytest
from sklearn.datasets import load_diabetes

from kerastorch.sklearn import TabularRegressor
from tests.released.records import assert_as_released, cases
from tests.released.runs import RUNS

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("release", "name"), cases("runs"))
def test_a_seeded_run_repeats_the_released_one(release, name):
    assert_as_released(RUNS[name](), release, "runs", name)


def test_a_tabular_fit_that_is_long_enough_to_average_repeats_the_released_one():
    X, y = load_diabetes(return_X_y=True)
    regressor = TabularRegressor(epochs=12, members=2, width=8, device="cpu", random_state=0)
    losses = regressor.fit(X[:120], y[:120]).history_["val_loss"][::4]
    assert losses == pytest.approx([0.6537994, 0.7011538, 0.8153968], rel=1e-3)
