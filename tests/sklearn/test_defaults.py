"""Spelling out what a default means changes nothing, and `model_class` changes what it should."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import linear_model
from torch import nn

from kerastorch import Model
from kerastorch.schedules import StepDecay
from kerastorch.sklearn import TorchClassifier, TorchRegressor, TorchTransformer
from tests.sklearn.networks import Net, blobs
from tests.sklearn.parts import Autoencoder, Ridge, linear

# More rows than one batch, and targets far from 0, or some defaults could not show.
X, LABELS = blobs(rows=210)
X = X.astype(np.float32)
TARGETS = {TorchClassifier: LABELS, TorchRegressor: 150 + 20 * X[:, 0]}
# Their defaults are plain values, which have no other spelling.
LITERAL = {"epochs", "shuffle", "warm_start", "allow_nan", "jit_compile", "precision"}
LITERAL |= {"gradient_accumulation_steps", "verbose", "check_module"}


def mlp(n_features, n_outputs):
    return nn.Sequential(nn.Linear(n_features, 128), nn.ReLU(), nn.Linear(128, n_outputs))


def spellings(cls, device):
    both = [
        {"module__width": 128, "module__depth": 1, "module__activation": "relu"},
        {"optimizer": torch.optim.Adam, "optimizer__weight_decay": 0},
        {"learning_rate": 0.001},
        {"learning_rate": {"*": 0.001}},
        {"metrics": [], "callbacks": [], "validation_split": 0},
        {"callbacks": {}},
        {"batch_size": 200},
        {"scheduler": StepDecay(1, 1.0), "scheduler_interval": "epoch"},
        {"global_clipnorm": 1e9},
        {"clipvalue": 1e9},
        {"device": device},
        {"random_state": np.random.RandomState(0)},
        {"model_class": Model},
    ]
    if cls is TorchClassifier:
        own = [{"loss": loss} for loss in ("cross_entropy", nn.CrossEntropyLoss())]
        own += [
            {"module": mlp},
            {"from_logits": True},
            {"class_weight": dict.fromkeys(range(3), 1)},
        ]
    else:
        own = [{"loss": loss} for loss in ("mse", nn.MSELoss, nn.MSELoss(), nn.functional.mse_loss)]
        own += [{"scale_target": True}, {"module": mlp, "scale_target": True}]
        own += [{"from_logits": False}]
    return both + own


@pytest.mark.parametrize("cls", TARGETS)
@pytest.mark.sweep
def test_spelling_out_each_default_gives_the_defaults_result(cls, device):
    def result(**given):
        estimator = cls(**{"epochs": 2, "random_state": 0, **given}).fit(X, TARGETS[cls])
        return getattr(estimator, "predict_proba", estimator.predict)(X)

    expected, spelt = result(), spellings(cls, device)
    assert set(cls().get_params(deep=False)) <= LITERAL.union(*spelt)
    for given in spelt:
        assert_allclose(result(**given), expected, rtol=1e-4, err_msg=str(given))


def test_spelling_out_the_transformers_defaults_gives_their_result():
    regressor = TorchRegressor(Autoencoder, epochs=1, random_state=0)
    assert set(TorchTransformer(regressor).get_params(False)) == {
        "estimator",
        "layer",
        "reconstruct",
        "random_state",
    }
    spelt = TorchTransformer(regressor, "encoder", reconstruct=True, random_state=0)
    assert_allclose(spelt.fit_transform(X), TorchTransformer(regressor).fit_transform(X))


def test_a_model_class_with_a_penalty_finds_what_ridge_regression_does():
    y = X[:, 0] + X[:, 1]
    regressor = TorchRegressor(linear, optimizer="lbfgs", model_class=Ridge, batch_size=210)
    assert regressor.get_params()["model_class__alpha"] == 0
    regressor.set_params(model_class__alpha=0.5, epochs=2).fit(X, y)
    expected = linear_model.Ridge(0.5 * len(X)).fit(X, y).predict(X)
    assert_allclose(regressor.predict(X), expected, atol=1e-3)
    with pytest.raises(ValueError, match="model_class__alpha has changed"):
        regressor.set_params(model_class__alpha=1).partial_fit(X, y)


def test_a_model_class_may_have_a_step_of_its_own_and_no_device_argument(device):
    class Stepper(Model):
        def __init__(self, module):
            super().__init__(module, "cpu")

        def train_step(self, batch):
            x, y = batch
            self.update(error := nn.functional.cross_entropy(self.module(x), y))
            return {"error": error}

    given = {"epochs": 2, "random_state": 0}
    classifier = TorchClassifier(Net, model_class=Stepper, **given).fit(X, LABELS)
    expected = TorchClassifier(Net, **given).fit(X, LABELS).predict_proba(X)
    assert_allclose(classifier.predict_proba(X), expected, atol=1e-5)
    assert (classifier.n_iter_, classifier.model_.device) == (2, device)
    with pytest.raises(TypeError, match="subclass of kerastorch.Model"):
        TorchClassifier(model_class=Net).fit(X, LABELS)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("lr", "learning_rate"),
        ("criterion", "loss"),
        ("max_epochs", "epochs"),
        ("max_iter", "epochs"),
        ("weight_decay", "optimizer__weight_decay"),
    ],
)
def test_another_librarys_parameter_is_answered_with_ours(theirs, ours):
    with pytest.raises(TypeError, match=f"called '{ours}'.$"):
        TorchClassifier(**{theirs: 1})
    with pytest.raises(ValueError, match=f"called '{ours}'"):
        TorchRegressor().set_params(**{theirs: 1})
