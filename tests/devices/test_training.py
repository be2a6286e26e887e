"""Training on an accelerator gives the CPU's results."""

import copy
import inspect
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.devices.twins import assert_trained_alike, on_both
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table

pytestmark = pytest.mark.accelerator


def test_auto_is_torchs_accelerator_whatever_its_kind(device):
    module = mlp().to(device)
    assert kt.Model(module).device == module[0].weight.device == device
    assert kt.Model(mlp()).module[0].weight.device == device


def test_a_number_names_a_device_of_the_accelerator(device):
    assert kt.Model(mlp(), 0).device == kt.Model(mlp(), device.type).device == device


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)],
)
def test_a_named_optimizer_trains_as_a_plain_loop_does(name, kind, precision, device):
    (x, y), module = table(), mlp()
    reference = copy.deepcopy(module).to(device)

    def loss(rows):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision != "float32"):
            output = reference(x[rows].to(device))
        return functional.cross_entropy(output.float(), y[rows].to(device))

    plain_loop(reference, kind(reference.parameters(), lr=0.01, weight_decay=0), loss, 20, 8, 2)
    options = {"learning_rate": 0.01, "weight_decay": 0, "precision": precision}
    model = compiled(module, name, "cross_entropy", **options)
    model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert model.device == device
    assert_same_weights(module, reference)


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
def test_every_update_goes_through_the_optimizers_own_step(name):
    """A profile function sees the call without a hook, which could itself change the route."""
    model, steps = compiled(mlp(), name, "cross_entropy"), []
    code = inspect.unwrap(type(model.optimizer).step).__code__
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: steps.append(event == "call" and frame.f_code is code))
    try:
        model.fit(*table(), batch_size=4, verbose=0)
    finally:
        sys.setprofile(before)
    assert sum(steps) == 5


@pytest.mark.parametrize("changed", ["x", "y", "validation"])
@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.clone], ids=["numpy", "tensor"])
def test_a_callback_that_changes_the_data_in_place_is_obeyed_on_every_device(kind, changed):
    def run(device, factor=10):
        x, y, held_out = (kind(torch.randn(20, width)) for width in (4, 1, 4))
        data = {"x": x, "y": y, "validation": held_out}

        def scale(epoch, logs):
            data[changed] *= factor

        model = kt.Model(mlp(1), device)
        model.compile("sgd", "mae")
        callbacks = [LambdaCallback(on_epoch_end=scale)]
        model.fit(x, y, 4, 3, 0, callbacks=callbacks, validation_data=(held_out, y))
        return model

    on_cpu, on_device = on_both(run)
    assert_trained_alike(on_cpu, on_device)
    kt.set_random_seed(0)
    assert run("auto", factor=1).history.history != on_device.history.history


STRAYS = {
    "number": lambda: 0.0,
    "cpu tensor": lambda: torch.tensor(0.25),
    "cpu float64 tensor": lambda: torch.tensor(0.25, dtype=torch.float64),
    "numpy scalar": lambda: np.float64(0.5),
    "numpy array": lambda: np.array(0.5),
}


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("source", ["metric", "step"])
def test_a_value_that_is_only_sometimes_on_the_device_is_averaged(source, stray, turn):
    def sometimes(y_pred, y_true):
        return STRAYS[stray]() if y_true[0] % 2 == turn else y_true.mean()

    class Logging(kt.Model):
        def train_step(self, batch):
            return {**super().train_step(batch), "sometimes": sometimes(*batch)}

    kind, metrics = (kt.Model, [sometimes]) if source == "metric" else (Logging, None)
    model = compiled(nn.Linear(1, 1), "sgd", "mse", metrics, cls=kind)
    y = np.repeat([2.0, 3, 4, 5], 2)[:, None]
    history = model.fit(y, y, batch_size=2, shuffle=False, verbose=0).history
    values = [float(STRAYS[stray]()) if value % 2 == turn else value for value in (2, 3, 4, 5)]
    assert model.device.type != "cpu"
    assert history["sometimes"] == pytest.approx([np.mean(values)])


@pytest.mark.parametrize("route", ["arrays", "list", "loader"])
def test_a_batch_with_an_expanded_tensor_trains(route):
    def run(device):
        x, y = torch.randn(8, 1).expand(8, 4), torch.tensor(1).expand(8)
        data = {
            "arrays": (x, y),
            "list": ([(x[:4], y[:4]), (x[4:], y[4:])],),
            "loader": (DataLoader([0, 1], collate_fn=lambda _: (x, y)),),
        }
        model = kt.Model(mlp(), device)
        model.compile("sgd", "cross_entropy")
        model.fit(*data[route], epochs=2, verbose=0)
        return model

    assert_trained_alike(*on_both(run))


@pytest.mark.parametrize("route", ["arrays", "loader", "generator"])
def test_batches_that_are_temporaries_arrive_whole(route):
    """On MPS, a non-blocking copy reads its source after the call has returned."""

    def run(device):
        x, y = torch.randn(24, 4, dtype=torch.float64), torch.arange(24) % 3
        data = {
            "arrays": (x.numpy(), y.numpy()),
            "loader": (DataLoader(TensorDataset(x, y), 8),),
            "generator": (((x[start::3] * 2, y[start::3] + 0) for start in range(3)),),
        }
        model = kt.Model(mlp(), device)
        model.compile("sgd", "cross_entropy", ["accuracy"])
        model.fit(*data[route], verbose=0)
        return model, model.predict(x, batch_size=5, verbose=0)

    (on_cpu, expected), (on_device, found) = on_both(run)
    assert_trained_alike(on_cpu, on_device)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_data_that_is_already_on_the_device_trains_alike():
    def run(place):
        model = kt.Model(mlp(), place)
        model.compile("adam", "cross_entropy", ["accuracy", "f1", "auc"])
        x, y, weight = (part.to(model.device) for part in (*table(30), torch.rand(30)))
        model.fit(x, y, 8, 2, 0, sample_weight=weight, validation_split=0.2)
        return model

    assert_trained_alike(*on_both(run))


class Text(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words = nn.Embedding(9, 4, sparse=kind == "sparse")
        self.recurrent = (nn.LSTM if kind == "lstm" else nn.GRU)(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))

    def forward(self, tokens):
        states = self.recurrent(self.words(tokens))[0]
        return self.head(states[:, -1] + self.attention(states, states, states)[0].mean(1))


@pytest.mark.parametrize("kind", ["lstm", "gru", "sparse"])
def test_a_text_model_trains_alike(kind):
    def run(device):
        model = kt.Model(Text(kind), device)
        model.compile("sgd", "cross_entropy", ["accuracy"])
        model.fit(torch.randint(9, (16, 3)), torch.arange(16) % 3, 8, 2, 0)
        return model

    assert_trained_alike(*on_both(run))
