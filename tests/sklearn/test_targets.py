"""The scaling of `y`, the units of metrics, and modules with more outputs than targets."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import metrics
from torch import nn

from kerastorch import losses
from kerastorch.metrics import MAE
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Constant, Net, blobs
from tests.sklearn.parts import pinball

X = blobs()[0]
PRICES = 150 + 20 * X[:, 0]
NOISE = np.zeros((101, 1)), np.linspace(100, 200, 101)
SETTLED = {"epochs": 120, "learning_rate": 0.05, "random_state": 0}


class Spread(Constant):
    def forward(self, x):
        mean, log_variance = super().forward(x).split(1, 1)
        return mean, log_variance.exp()


def worst(y_pred, y_true):
    return y_true.amax(1)


def own_gaussian(y_pred, y_true):
    return ((y_pred[:, :1] - y_true) ** 2 / y_pred[:, 1:].exp() + y_pred[:, 1:]).mean()


@pytest.mark.parametrize(
    "loss", ["mse", "mae", "huber", "quantile", nn.MSELoss(), nn.L1Loss, nn.functional.mse_loss]
)
@pytest.mark.parametrize("scale_target", ["auto", True])
@pytest.mark.sweep
def test_a_loss_of_the_error_alone_trains_on_standardised_targets(loss, scale_target):
    regressor = TorchRegressor(loss=loss, scale_target=scale_target, **QUICK).fit(X, PRICES)
    assert regressor.score(X, PRICES) > 0.8


@pytest.mark.parametrize(
    "loss", [losses.MeanAbsolutePercentageError(), losses.Poisson(), losses.Sum("mse", "mape")]
)
def test_loss_objects_that_need_a_true_zero_get_targets_near_1_as_they_are(loss):
    assert TorchRegressor(loss=loss, epochs=0).fit(X, X[:, 0] + 5).target_mean_ == 0


def test_going_on_with_a_loss_of_logarithms_is_refused():
    regressor = TorchRegressor().partial_fit(X, PRICES)
    with pytest.raises(ValueError, match="a logarithm.*scale_target=False"):
        regressor.set_params(loss="poisson").partial_fit(X, PRICES)


@pytest.mark.parametrize("y", [PRICES, np.c_[PRICES, 1e7 + X[:, 1]]])
def test_metrics_are_in_the_units_of_y(y):
    asked = ["mape", MAE(), "r2", "huber", worst, metrics.median_absolute_error]
    regressor = TorchRegressor(metrics=asked, epochs=2).fit(X, y, X_val=X, y_val=y)
    regressor = pickle.loads(pickle.dumps(regressor)).set_params(warm_start=True, learning_rate=0.1)
    predicted = regressor.fit(X, y, X_val=X, y_val=y).predict(X)
    expected = {
        "mape": 100 * metrics.mean_absolute_percentage_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r2": metrics.r2_score(y, predicted),
        "huber": nn.HuberLoss()(torch.tensor(predicted), torch.tensor(y)).item(),
        "worst": y.reshape(90, -1).max(1).mean(),
        "median_absolute_error": metrics.median_absolute_error(y, predicted),
    }
    logged = {key: regressor.history_[f"val_{key}"][-1] for key in expected}
    assert logged == pytest.approx(expected, rel=1e-4, abs=0.02)


@pytest.mark.parametrize(
    "given",
    [
        {"module": Constant(3), "loss": pinball, "scale_target": True},
        {"module__n_outputs": 3, "module__depth": 0, "loss": pinball},
        {"module__depth": 0, "loss": losses.Quantile([0.1, 0.5, 0.9])},
    ],
)
@pytest.mark.sweep
def test_quantiles_get_a_column_each_in_the_units_of_y(given):
    regressor = TorchRegressor(**given, **SETTLED).fit(*NOISE)
    assert_allclose(regressor.predict([[0]]), [[110, 150, 190]], atol=2.5)
    with pytest.raises(ValueError, match="3 columns.*scoring"):
        regressor.score(*NOISE)


@pytest.mark.sweep
def test_a_mean_and_a_variance_come_back_in_the_units_of_y():
    regressor = TorchRegressor(Spread(2), loss=nn.GaussianNLLLoss(), scale_target=True, **SETTLED)
    assert_allclose(regressor.fit(*NOISE).predict([[0]]), [[150, NOISE[1].var()]], rtol=0.02)
    assert regressor.score(*NOISE) == pytest.approx(0, abs=0.01)


@pytest.mark.sweep
def test_outputs_of_unknown_meaning_are_given_as_they_are_and_never_rescaled():
    regressor = TorchRegressor(Constant(2), loss=own_gaussian, **SETTLED)
    y = np.linspace(0, 2, 101)
    predicted = regressor.fit(NOISE[0], y).predict([[0]])
    assert_allclose(predicted, [[1, np.log(y.var())]], atol=0.05)
    with pytest.raises(ValueError, match="not all in the units of y"):
        regressor.set_params(scale_target=True).fit(*NOISE)


@pytest.mark.parametrize("loss", ["mae", nn.MSELoss()])
def test_a_loss_that_compares_elements_does_not_take_more_outputs(loss):
    with pytest.raises(ValueError, match="gives 3 outputs a sample, but y has 1"):
        TorchRegressor(Net(4, 3), loss=loss).fit(X, X[:, 0])


@pytest.mark.parametrize(
    ("last", "loss", "fix"),
    [
        (nn.Softmax(1), nn.NLLLoss, "log_softmax"),
        (nn.Identity(), nn.NLLLoss(), "log_softmax"),
        (nn.Softmax(1), nn.CrossEntropyLoss(), "Remove the final softmax"),
        (nn.Sigmoid(), nn.BCEWithLogitsLoss(), "Remove the final sigmoid"),
    ],
)
def test_a_loss_object_that_would_give_false_probabilities_is_refused(last, loss, fix):
    with pytest.raises(ValueError, match=fix):
        TorchClassifier(nn.Sequential(nn.Linear(4, 3), last), loss=loss, random_state=0).fit(
            *blobs()
        )


@pytest.mark.parametrize("y", [["cat", "dog"], np.array(["2020-01-01", "2021-01-01"], "M8[D]")])
def test_labels_and_dates_are_no_targets_for_a_regressor(y):
    with pytest.raises(ValueError, match=f"such as '{y[0]}', but a regressor needs numbers"):
        TorchRegressor().fit([[0], [1]], y)


@pytest.mark.parametrize(
    "column",
    [
        ["a", "b", np.nan, "a"],
        np.array(["a", "b", None, "a"]),
        pd.Series(["a", "b", None, "a"], dtype="string"),
        pd.Series(["a", "b", None, "a"], dtype="category"),
        pd.Series([True, False, None, True], dtype="boolean"),
    ],
)
def test_a_missing_label_or_group_is_an_error_that_names_its_row(column):
    x, labels = np.eye(4), ["a", "b", "nan", "a"]
    with pytest.raises(ValueError, match=r"^y contains NaN.*row 2"):
        TorchClassifier(epochs=1).fit(x, column)
    with pytest.raises(ValueError, match=r"^groups contains NaN.*row 2"):
        TorchClassifier(epochs=1, validation_split=0.2).fit(x, labels, groups=column)
    assert TorchClassifier(epochs=1).fit(x, labels).classes_.tolist() == ["a", "b", "nan"]
