"""The examples, unchanged, and a grid search: on an accelerator, with the CPU's results."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch import nn

import kerastorch as kt
from kerastorch.sklearn import TorchClassifier
from tests.devices.twins import assert_trained_alike, no_accelerator, on_both
from tests.sklearn.networks import Net, blobs

pytestmark = pytest.mark.accelerator
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_on_both(tmp_path, monkeypatch):
    """Run an example as if there were no accelerator, and then as it is. Return its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nn.Dropout, "forward", drop_by_the_cpus_numbers)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", *arguments])
        with no_accelerator():
            on_cpu = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert on_cpu["model"].device.type == "cpu"
        return on_cpu, runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run


def drop_by_the_cpus_numbers(layer, x):
    """Each device has random numbers of its own, which would hide any other difference."""
    if not layer.training:
        return x
    return x * (torch.rand(x.shape) >= layer.p).to(x.device) / (1 - layer.p)


def test_digits_trains_saves_loads_and_predicts_as_on_the_cpu(run_on_both, device):
    on_cpu, on_device = run_on_both("digits")
    assert_trained_alike(on_cpu["model"], on_device["model"], rtol=1e-3, atol=1e-3)
    assert on_device["accuracy"] == pytest.approx(on_cpu["accuracy"])

    on_device["model"].save("digits.h5")
    loaded, x = kt.load_model("digits.h5"), on_cpu["x_test"]
    assert loaded.device == device
    expected = on_cpu["model"].predict(x, verbose=0)
    np.testing.assert_allclose(loaded.predict(x, verbose=0), expected, atol=1e-3)


def test_mnist_learns_as_on_the_cpu_and_its_file_predicts_there(run_on_both, device):
    on_cpu, on_device = run_on_both("mnist", "--offline")
    assert on_device["model"].device == device
    # precision="mixed" is another dtype on each device, so rounding differs from the first step.
    assert on_device["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.01)
    assert on_device["accuracy"] > 0.85
    losses = [result["history"].history["loss"] for result in (on_device, on_cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)

    x = on_cpu["x_test"][:200]
    here, there = on_both(lambda place: kt.load_model("mnist.h5", place).predict(x, verbose=0))
    np.testing.assert_allclose(there, here, atol=0.2)


@pytest.mark.parametrize("module", [Net, None], ids=["own module", "default module"])
def test_a_grid_search_picks_and_scores_as_on_the_cpu(module, device):
    X, y = blobs()
    X = (X + np.random.randn(*X.shape)).astype(np.float32)

    def search(place):
        classifier = TorchClassifier(module, epochs=3, batch_size=16, random_state=0, device=place)
        grid = {"learning_rate": [1e-4, 0.03], "optimizer": ["adam", "adamw"]}
        options = {"scoring": "neg_log_loss", "cv": 2, "error_score": "raise"}
        return GridSearchCV(classifier, grid, **options).fit(X, y)

    on_cpu, on_device = on_both(search)
    assert on_device.best_estimator_.model_.device == device
    assert on_device.best_params_["learning_rate"] == on_cpu.best_params_["learning_rate"] == 0.03
    scores = [found.cv_results_["mean_test_score"] for found in (on_device, on_cpu)]
    np.testing.assert_allclose(*scores, rtol=1e-3)
    np.testing.assert_allclose(on_device.predict_proba(X), on_cpu.predict_proba(X), atol=1e-3)
