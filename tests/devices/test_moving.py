"""Everything that a model holds goes to its device, and resumed state goes back where it was."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, Callback, LambdaCallback
from tests.support.plain import compiled, mlp, table

pytestmark = pytest.mark.accelerator


class Scaled(nn.Linear):
    """Its tensors are neither parameters nor buffers, so `Module.to` leaves them."""

    def __init__(self):
        super().__init__(4, 3)
        self.scale, self.shifts = torch.rand(3), {"input": [torch.rand(4)]}

    def forward(self, x):
        return super().forward(x + self.shifts["input"][0]) * self.scale


class Distilling(kt.Model):
    def __init__(self, module, device="auto"):
        super().__init__(module, device)
        self.teacher = mlp().requires_grad_(False).to(self.device)
        self.temperature = torch.full((3,), 2.0, device=self.device)

    def train_step(self, batch):
        return super().train_step((batch[0], self.teacher(batch[0]) / self.temperature))


def moved(model, way, device, folder):
    if way == "to":
        return model.to(device)
    model.save(folder / "model.h5")
    return type(model).load(folder / "model.h5", device, [Scaled, Distilling])


@pytest.mark.parametrize("way", ["to", "load"])
def test_a_modules_plain_tensors_follow_it_there_and_back(way, device, tmp_path):
    x, model = torch.randn(5, 4), kt.Model(Scaled(), "cpu")
    expected = model.predict(x, verbose=0)
    for place in (device, torch.device("cpu")):
        model = moved(model, way, place, tmp_path)
        assert model.module.scale.device == model.module.shifts["input"][0].device == place
        np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)


def test_a_modules_plain_tensors_go_with_it_into_a_new_model(device):
    x, module = torch.randn(5, 4), Scaled()
    expected = module(x).detach()
    np.testing.assert_allclose(kt.Model(module).predict(x, verbose=0), expected, atol=1e-5)
    assert module.scale.device == device


@pytest.mark.parametrize("way", ["to", "load"])
def test_a_subclasss_teacher_follows_the_model(way, device, tmp_path):
    x, y = torch.randn(8, 4), torch.zeros(8, 3)
    models = []
    for place in ("cpu", device):
        kt.set_random_seed(0)
        model = Distilling(mlp(), "cpu")
        model.compile("adam", "mse")
        model = moved(model, way, place, tmp_path)
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        models.append(model)
    assert model.teacher[0].weight.device == model.temperature.device == device
    torch.testing.assert_close(*(one.get_weights() for one in models))


class Totals(Callback):
    def __init__(self, device):
        self.totals = {"there": torch.zeros(2, device=device), "here": torch.zeros(2)}

    def on_train_batch_end(self, batch, logs=None):
        bias = self.model.module[0].bias.detach()[:2]
        self.totals = {
            "there": self.totals["there"] + bias,
            "here": self.totals["here"] + bias.cpu(),
        }

    def state_dict(self):
        return self.totals

    def load_state_dict(self, state):
        self.totals = state


class Sums(kt.metrics.Metric):
    def reset_state(self):
        self.here, self.there = torch.zeros(3), None

    def update_state(self, y_pred, y_true, sample_weight=None):
        self.here = self.here + y_pred.sum(0).cpu()
        self.there = y_pred.sum(0) if self.there is None else self.there + y_pred.sum(0)

    def result(self):
        return {"here": self.here.sum(), "there": self.there.sum()}


@pytest.mark.parametrize("holder", ["callback", "metric"])
def test_resumed_state_comes_back_on_the_device_that_it_was_on(holder, device, tmp_path):
    def interrupt(batch, logs):
        if batch == 3:
            raise KeyboardInterrupt

    def run(*callbacks):
        kt.set_random_seed(0)
        totals = Totals(device)
        model = compiled(mlp(), "sgd", "cross_entropy", [Sums()] if holder == "metric" else None)
        callbacks = [*callbacks, totals] if holder == "callback" else list(callbacks)
        return model.fit(*table(), 4, verbose=0, callbacks=callbacks).history, totals.totals

    with pytest.raises(KeyboardInterrupt):
        run(LambdaCallback(on_train_batch_begin=interrupt), BackupAndRestore(tmp_path, 1))
    torch.testing.assert_close(run(BackupAndRestore(tmp_path, 1)), run())


def test_a_pickled_model_trains_on_as_the_original(device):
    data, model = table(), compiled(mlp(), "adam", "cross_entropy", ["accuracy"])
    model.fit(*data, batch_size=8, verbose=0)
    copied = pickle.loads(pickle.dumps(model))
    for one in (model, copied):
        one.fit(*data, batch_size=8, shuffle=False, verbose=0)
    assert copied.device == device
    torch.testing.assert_close(copied.get_weights(), model.get_weights())
