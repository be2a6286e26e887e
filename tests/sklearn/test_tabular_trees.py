"""The boosted trees of the tabular estimators, and their share of the prediction."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss, r2_score

from kerastorch.callbacks import Callback
from kerastorch.sklearn import TabularClassifier, TabularRegressor
from kerastorch.sklearn._tabular_blend import best_share
from kerastorch.sklearn._tabular_linear import LinearProblem
from kerastorch.sklearn._tabular_trees import boost


class Rates(Callback):
    def on_train_begin(self, logs=None):
        self.rates = []

    def on_epoch_end(self, epoch, logs=None):
        self.rates.append(self.model.optimizer.param_groups[0]["lr"])


def problem_of(X, y):
    trains = (np.arange(len(y)) % 4)[:, None] != np.arange(4)
    no_levels, weight = np.zeros((len(y), 0), np.int64), np.ones((len(y), 1))
    return LinearProblem(
        X.astype(np.float32), no_levels, 0, y[:, None], 1, "mse", weight, trains, []
    )


def outputs_of(trees, X):
    values = torch.tensor(X, dtype=torch.float32)[:, None].expand(-1, 4, -1)
    return trees(values, torch.arange(4).expand(len(X), -1))[..., 0].numpy()


def boxes(rng, rows, columns=6):
    X = rng.integers(20, size=(rows, columns)) / 20
    return X, 3.0 * ((X[:, 0] > 0.3) & (X[:, 1] < 0.6)) - 2.0 * (X[:, 2] > 0.8)


@pytest.mark.cpu_only
def test_the_trees_are_about_as_good_as_scikit_learns():
    rng = np.random.default_rng(0)
    X, y = boxes(rng, 3000, columns=40)
    noisy = y[:1500] + rng.normal(size=1500)
    trees, gained = boost(problem_of(X[:1500], noisy), np.zeros((1, 4, 1), np.float32))
    reference = HistGradientBoostingRegressor().fit(X[:1500], noisy).score(X[1500:], y[1500:])
    assert r2_score(y[1500:], outputs_of(trees, X[1500:]).mean(1)) > reference > 0.8
    assert set(np.argsort(gained)[-3:]) == {0, 1, 2}


@pytest.mark.cpu_only
def test_a_member_learns_nothing_from_the_rows_that_it_holds_out():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(400, 50)), rng.normal(size=400)
    outputs = outputs_of(boost(problem_of(X, noise), np.zeros((1, 4, 1), np.float32))[0], X)
    rows = np.arange(400)
    assert abs(np.corrcoef(noise, outputs[rows, rows % 4])[0, 1]) < 0.15
    assert np.corrcoef(noise, outputs[rows, (rows + 1) % 4])[0, 1] > 0.6


@pytest.mark.cpu_only
@pytest.mark.parametrize(("rows", "share"), [(30, 0.0), (30, 1.0), (3000, 0.7)])
def test_the_share_is_that_of_least_squares_where_the_rows_agree(rows, share):
    networks, trees, noise = np.random.default_rng(0).normal(size=(3, rows, 1))
    y = networks + share * (trees - networks) + 0.01 * noise
    assert best_share(problem_of(y, y[:, 0]), networks, trees, 0.25, 0.15) == pytest.approx(share)


@pytest.mark.cpu_only
def test_one_outlier_does_not_decide_the_share():
    y, first, second = np.random.default_rng(0).normal(size=(3, 500, 1))
    networks, trees = y + first, y + second
    networks[0] += 1000
    assert best_share(problem_of(y, y[:, 0]), networks, trees, 0.25, 0.15) == pytest.approx(
        0.5, abs=0.1
    )


@pytest.mark.parametrize("classes", [0, 2, 6])
def test_sharp_rules_on_numbers_and_categories_are_learned_in_one_epoch(classes, tmp_path):
    X, y = boxes(np.random.default_rng(0), 900)
    X = pd.DataFrame(X).add_prefix("x").assign(x2=np.where(X[:, 2] > 0.8, "high", "low"))
    if classes:
        y = y > 2 if classes == 2 else (y + 10 * (X.x3 > 0.5) * (y % 3 == 0)).astype(int)
    cls, method = (TabularClassifier, "predict_proba") if classes else (TabularRegressor, "predict")
    fitted = cls(members=3, width=8, epochs=1, random_state=0).fit(X[:600], y[:600])
    predicted = getattr(fitted, method)(X[600:])
    if classes:
        assert max(log_loss(y[600:], predicted), log_loss(y[:600], fitted.oof_prediction_)) < 0.06
    else:
        assert min(r2_score(y[600:], predicted), r2_score(y[:600], fitted.oof_prediction_)) > 0.99
    fitted.save(tmp_path / "rules.h5")
    np.testing.assert_array_equal(
        getattr(cls.load(tmp_path / "rules.h5"), method)(X[600:]), predicted
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("rate", "expected"), [("auto", [0.03, 0.03, 0.02, 0.01, 0.0008]), (0.02, [0.02] * 5)]
)
def test_only_an_automatic_learning_rate_falls(rate, expected):
    X, y = boxes(np.random.default_rng(0), 240)
    fitted = TabularRegressor(members=2, width=8, epochs=5, learning_rate=rate, callbacks=[Rates()])
    assert fitted.fit(X, y).callbacks_[0].rates == pytest.approx(expected, abs=0.001)
