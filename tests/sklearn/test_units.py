"""The estimators' labels and scaling belong to their model, and so reach its files and exports."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, cross_validate
from torch import nn

from kerastorch import Model, losses
from kerastorch.callbacks import ModelCheckpoint
from kerastorch.sklearn import (
    TabularClassifier,
    TabularRegressor,
    TorchClassifier,
    TorchRegressor,
)
from tests.saving.test_export_whole import run
from tests.sklearn.networks import Constant, Net, blobs
from tests.sklearn.parts import linear
from tests.support.stacking import always_together

X, IDS = blobs(rows=60)
NAMES = np.array(["cat", "dog", "eel"])[IDS]
SIGNAL = X[:, 0] - X[:, 3] / 2
PRICES = 50_000 + 3000 * SIGNAL
SOON = {"epochs": 15, "batch_size": 15, "learning_rate": 0.05, "random_state": 0}
ONCE = {"epochs": 1, "random_state": 0}
RELEASED = Path(__file__).parents[1] / "released" / "format-2"


def ending_in(last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 1), last)


@pytest.mark.parametrize(("loss", "y"), [(None, PRICES), ("mae", 1e9 + SIGNAL), ("poisson", IDS)])
def test_a_regressors_file_and_checkpoint_load_as_a_model_in_the_units_of_y(tmp_path, loss, y):
    checkpoint = ModelCheckpoint(tmp_path / "last.h5")
    regressor = TorchRegressor(linear, loss=loss, callbacks=[checkpoint], **ONCE).fit(X, y)
    regressor.save(tmp_path / "whole.h5")
    weight, bias = regressor.model_.get_weights()
    output = (X @ weight.T + bias)[:, 0]
    expected = np.exp(output) if loss == "poisson" else output * y.std() + y.mean()
    assert_allclose(regressor.predict(X), expected, rtol=0, atol=1e-4 * y.std())
    for name in ("last.h5", "whole.h5"):
        found = Model.load(tmp_path / name, compile=False).predict(X, verbose=0)
        assert_allclose(found[:, 0], expected, rtol=0, atol=1e-4 * y.std())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({}, NAMES),
        ({"loss": "binary_cross_entropy"}, NAMES),
        ({"module": nn.Linear(4, 1)}, IDS == 1),
        ({}, 5 * IDS - 7.0),
        ({}, X[:, :2] > 0),
    ],
)
def test_a_classifiers_checkpoint_gives_its_labels(tmp_path, options, y):
    callbacks = [ModelCheckpoint(tmp_path / "last.h5")]
    classifier = TorchClassifier(**options, **SOON, callbacks=callbacks).set_params(epochs=1)
    expected = classifier.fit(X, y).predict(X)
    assert len(np.unique(expected)) > 1
    assert_array_equal(Model.load(tmp_path / "last.h5").predict_labels(X, verbose=0), expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("y", [IDS - 100, np.datetime64("2020-01-01") + IDS])
def test_labels_may_be_the_padding_value_or_dates(y):
    assert_array_equal(TorchClassifier(linear, **SOON).fit(X, y).predict(X), y)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("cls", "y"), [(TabularRegressor, PRICES), (TabularClassifier, NAMES)])
def test_a_tabular_estimators_model_sends_a_table_to_the_estimators_load(tmp_path, cls, y):
    callbacks = [ModelCheckpoint(tmp_path / "last.h5")]
    cls(members=2, callbacks=callbacks, **ONCE).fit(X, y).save(tmp_path / "whole.h5")
    for name in ("last.h5", "whole.h5"):
        model = Model.load(tmp_path / name)
        for call in (model.predict, model.predict_labels, model.predict_on_batch):
            with pytest.raises(ValueError, match=rf"{cls.__name__}\.load"):
                call(X)


@pytest.mark.cpu_only
def test_the_model_in_a_released_estimators_file_answers_as_the_estimator(tmp_path):
    with zipfile.ZipFile(RELEASED / "files.zip") as files:
        prices, names = (
            files.extract(f"saved_estimators/{name}/estimator.h5", tmp_path)
            for name in ("warm start", "class weights")
        )
    expected = TorchRegressor.load(prices).predict(X)
    assert expected.mean() > 100
    assert_allclose(Model.load(prices).predict(X, verbose=0)[:, 0], expected)
    expected = TorchClassifier.load(names).predict(X)
    assert_array_equal(Model.load(names).predict_labels(X, verbose=0), expected)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_exported_estimators_match_in_onnxruntime_on_other_batch_sizes(tmp_path):
    regressor = TorchRegressor(**ONCE).fit(X, PRICES)
    classifier = TorchClassifier(Net, **ONCE).fit(X, NAMES)
    regressor.model_.export(tmp_path / "price.onnx", X[:3])
    classifier.model_.export(tmp_path / "class.onnx", X[:3], output="probabilities")
    for x in (X[:1], X):
        assert_allclose(run(tmp_path / "price.onnx", x)[:, 0], regressor.predict(x), rtol=1e-6)
        found = run(tmp_path / "class.onnx", x.astype(np.float32))
        assert_allclose(found, classifier.predict_proba(x), atol=1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("y", [PRICES, 1000 * SIGNAL, 1e-5 * SIGNAL, 9 + SIGNAL / 4, -PRICES])
def test_a_module_of_your_own_learns_targets_on_any_scale(y):
    assert TorchRegressor(linear, **SOON).fit(X, y).score(X, y) > 0.98


def test_targets_near_1_reach_a_module_of_your_own_as_they_are():
    regressor = TorchRegressor(Constant, **ONCE).fit(X, 1 + SIGNAL)
    assert regressor.history_["loss"] == [pytest.approx(np.mean((1 + SIGNAL) ** 2))]


@pytest.mark.parametrize(("mean", "spread"), [(50_000, 3000), (0, 1000), (0, 1e-4)])
def test_a_module_that_predicts_in_the_units_of_y_goes_on_in_them(mean, spread):
    module = nn.Linear(4, 1)
    module.weight.data = spread * torch.tensor([[0.8, 0, 0, -0.4]])
    module.bias.data.fill_(1.2 * mean)
    regressor = TorchRegressor(module, epochs=0).fit(X, mean + spread * SIGNAL)
    assert_allclose(regressor.predict(X), 1.2 * mean + 0.8 * spread * SIGNAL, atol=spread / 1e4)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "options"), [(1, {}), (1e5, {}), (1e5, {"scale_target": True})])
def test_a_module_that_ends_in_softplus_learns_and_stays_positive(size, options):
    y = size * np.logaddexp(0, SIGNAL)
    regressor = TorchRegressor(ending_in(nn.Softplus()), **SOON, **options).fit(X, y)
    assert regressor.score(X, y) > 0.95
    assert regressor.predict(-50 * X).min() >= 0


@pytest.mark.parametrize(
    ("last", "y", "asked"),
    [
        (nn.Sigmoid(), PRICES, "auto"),
        (nn.Sigmoid(), PRICES, True),
        (nn.Tanh(), 3 * SIGNAL, "auto"),
        (nn.Softplus(), SIGNAL, "auto"),
        (nn.ReLU(), -PRICES, "auto"),
    ],
)
def test_a_bounded_output_that_cannot_reach_y_is_refused(last, y, asked):
    with pytest.raises(ValueError, match="cannot reach y.*scale_target"):
        TorchRegressor(ending_in(last), scale_target=asked).fit(X, y)
    TorchRegressor(ending_in(last), scale_target=False, epochs=0).fit(X, y)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("module", "y"),
    [
        (ending_in(nn.Sigmoid()), 1 / (1 + np.exp(-3 * SIGNAL)) + X[:, 1] / 20),
        (ending_in(nn.Hardtanh(0, 1e5)), PRICES),
        (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, bias=False)), 3 * SIGNAL),
        (nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)), nn.Linear(4, 1)), SIGNAL),
    ],
)
def test_an_output_that_can_reach_y_is_not_refused(module, y):
    assert TorchRegressor(module, epochs=0).fit(X, y).target_mean_ == 0


def relative(y_pred, y_true):
    return ((y_pred - y_true) / y_true).abs().mean()


class Relative(Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return relative(y_pred, y)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"loss": relative}, relative),
        ({"loss": relative, "module": Net, "scale_target": True}, relative),
        ({"model_class": Relative}, relative),
        ({"loss": "mape"}, lambda *both: 100 * relative(*both)),
        ({"loss": losses.Huber(500)}, nn.HuberLoss(delta=500)),
        ({"loss": nn.functional.smooth_l1_loss, "loss__beta": 500}, nn.SmoothL1Loss(beta=500)),
    ],
)
def test_a_loss_that_depends_on_the_units_gets_y_as_given(options, function):
    regressor = TorchRegressor(**options, learning_rate=0, **ONCE).fit(X, PRICES)
    assert abs(regressor.predict(X).mean() - 50_000) < 3000
    expected = function(torch.tensor(regressor.predict(X)), torch.tensor(PRICES)).item()
    assert regressor.history_["loss"] == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.cpu_only
def test_a_loss_of_your_own_that_takes_logarithms_keeps_them():
    def poisson(y_pred, y_true):
        return (y_pred.exp() - y_true * y_pred).mean()

    regressor = TorchRegressor(Constant, loss=poisson, optimizer="lbfgs", epochs=3)
    regressor.set_params(optimizer__line_search_fn="strong_wolfe").fit(X, 10 + IDS)
    assert_allclose(regressor.predict(X[:1]), np.log(11), rtol=1e-3)


@pytest.mark.cpu_only
def test_a_train_step_of_your_own_never_gets_y_standardised_unasked():
    class Steps(Model):
        def train_step(self, batch):
            return super().train_step(batch)

    assert TorchRegressor(model_class=Steps, **ONCE).fit(X, 1 + SIGNAL).target_mean_ == 0
    with pytest.raises(ValueError, match="train_step.*scale_target=True"):
        TorchRegressor(model_class=Steps).fit(X, PRICES)


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", [{"module__depth": 0}, {"module": linear}])
@pytest.mark.parametrize(
    "first", [PRICES[:1], [0], np.full(40, 50_000), 50_000 + SIGNAL[:40], PRICES[:2]]
)
def test_partial_fit_recovers_from_a_first_call_that_shows_no_spread(options, first):
    regressor = TorchRegressor(**options, **SOON).partial_fit(X[: len(first)], first)
    for _ in range(16):
        regressor.partial_fit(X, PRICES)
    assert regressor.score(X, PRICES) > 0.98


@pytest.mark.cpu_only
def test_an_outlier_in_a_later_call_changes_no_scaling():
    regressor = TorchRegressor().partial_fit(X, PRICES).partial_fit(X[:1], [1e9])
    assert regressor.target_scale_ == pytest.approx(PRICES.std())


@pytest.mark.parametrize("loss", [None, relative])
def test_each_stacked_fold_scales_by_its_own_training_rows(loss):
    regressor, folds = TorchRegressor(linear, loss=loss, **SOON).set_params(epochs=2), KFold(3)
    y = PRICES * np.repeat([1, 2, 5], 20)
    single = cross_validate(regressor, X, y, cv=folds, return_estimator=True)
    with always_together():  # It warns of any fit that it could not stack.
        stacked = cross_validate(regressor, X, y, cv=folds, return_estimator=True)
    for (rows, _), one, other in zip(
        folds.split(X), single["estimator"], stacked["estimator"], strict=True
    ):
        assert_allclose(
            [other.target_mean_, other.target_scale_], [[y[rows].mean()], [y[rows].std()]]
        )
        assert_allclose(other.predict(X), one.predict(X), rtol=1e-4)
