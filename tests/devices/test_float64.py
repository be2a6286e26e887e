"""What was made in float64 works on every accelerator, or the error names the dtype."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import kerastorch as kt
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.devices.twins import assert_trained_alike, no_accelerator, on_both
from tests.sklearn.networks import blobs
from tests.support.plain import Echo, compiled, mlp

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize("asked", ["auto", "cpu"])
@pytest.mark.parametrize("kind", [TorchClassifier, TorchRegressor])
def test_a_default_estimator_fitted_on_the_cpu_opens_on_the_device(kind, asked, device):
    X, y = blobs()
    with no_accelerator():
        fitted = kind(epochs=2, random_state=0, device=asked).fit(X, y)
        expected = fitted.predict(X)
    assert next(fitted.model_.module.parameters()).dtype == torch.float64
    opened = pickle.loads(pickle.dumps(fitted)).set_params(device="auto")
    np.testing.assert_allclose(opened.predict(X), expected, atol=1e-4)
    assert opened.partial_fit(X, y).model_.device == device


@pytest.mark.parametrize("kind", [TorchClassifier, TorchRegressor])
def test_a_default_estimator_fitted_on_the_device_survives_a_pickle(kind, device):
    X, y = blobs()
    fitted = kind(epochs=2, random_state=0).fit(X, y)
    opened = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_allclose(opened.predict(X), fitted.predict(X), atol=1e-4)
    assert opened.partial_fit(X, y).model_.device == fitted.model_.device == device


@pytest.mark.parametrize("way", ["load", "to", "new"])
def test_a_float64_model_works_or_is_refused_by_its_dtype(way, device, tmp_path):
    x, model = torch.randn(5, 4), kt.Model(mlp().double(), "cpu")
    expected = model.predict(x, verbose=0)
    model.save(tmp_path / "model.h5")
    ways = {
        "load": lambda: kt.Model.load(tmp_path / "model.h5", device),
        "to": lambda: model.to(device),
        "new": lambda: kt.Model(model.module, device),
    }
    try:
        arrived, refusal = ways[way](), ""
    except (kt.LoadError, TypeError, ValueError) as error:
        arrived, refusal = None, str(error)
    if arrived is None:
        with pytest.raises(TypeError):
            torch.ones(1, dtype=torch.float64, device=device)
        assert "float64" in refusal
        assert "damaged" not in refusal
    else:
        assert arrived.device == device
        np.testing.assert_allclose(arrived.predict(x, verbose=0), expected, atol=1e-5)


@pytest.mark.parametrize("argument", ["pos_weight", "weight"])
def test_a_losss_weights_may_come_from_numpy(argument):
    def run(device):
        model = kt.Model(mlp(), device)
        loss = nn.BCEWithLogitsLoss(**{argument: torch.from_numpy(np.array([1.0, 2, 3]))})
        model.compile("sgd", loss)
        model.fit(np.random.randn(8, 4), np.random.rand(8, 3).round(), 4, verbose=0)
        return model

    assert_trained_alike(*on_both(run))


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss])
def test_a_losss_class_weights_may_come_from_numpy(kind):
    scores, y, weights = torch.randn(8, 3), torch.arange(8) % 3, np.array([1.0, 2, 3])
    expected = kind(weight=torch.tensor(weights).float())(scores, y).item()
    for device in ("cpu", "auto"):
        model = kt.Model(nn.PReLU(init=1.0), device)
        model.compile("adam", kind(weight=torch.tensor(weights)))
        assert model.train_on_batch(scores, y) == pytest.approx(expected, abs=1e-6)


def test_numpys_sample_and_class_weights_need_no_float64():
    def run(device):
        model = kt.Model(mlp(), device)
        model.compile("sgd", "cross_entropy", weighted_metrics=["accuracy", "f1", "auc"])
        x, y = np.random.randn(12, 4), np.arange(12) % 3
        model.fit(x, y, 4, verbose=0, sample_weight=np.random.rand(12))
        model.fit(x, y, 4, verbose=0, class_weight=dict(enumerate(np.array([1.0, 2, 3]))))
        return model

    assert_trained_alike(*on_both(run))


def test_r2_of_targets_far_from_zero_keeps_its_digits():
    y = (1e4 + np.random.randn(64)).astype(np.float32)
    output = y + np.random.randn(64).astype(np.float32) / 2
    found = compiled(Echo(), "sgd", "mse", ["r2"]).evaluate(output, y, 16, 0)[1]
    assert found == pytest.approx(r2_score(y.astype(float), output.astype(float)), abs=1e-5)
