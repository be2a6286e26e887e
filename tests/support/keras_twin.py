"""The same lines, run in Keras and here from the same weights. Importing it skips without Keras."""

import inspect
import os
import warnings

import numpy as np
import pytest
import torch
from packaging.version import Version
from torch import nn

import kerastorch as kt

os.environ.setdefault("KERAS_BACKEND", "torch")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    keras = pytest.importorskip("keras")

MARKS = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")]
RECENT = pytest.mark.skipif(
    Version(keras.__version__) < Version("3.16"),
    reason="our classes follow Keras 3.16, and earlier releases differ from it",
)
ROWS = 48


class Unit(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x, dim=-1)


def _labels(x):
    return (x[..., :3] + np.random.randn(*x.shape[:-1], 3)).argmax(-1)


def _flags(x):
    return (x[..., :3] + np.random.randn(*x.shape[:-1], 3) > 0).astype("float32")


TARGETS = {
    "values": lambda x: np.exp(x[..., :3] / 2),
    "labels": _labels,
    "one_hot": lambda x: np.eye(3, dtype="float32")[_labels(x)],
    "flags": _flags,
    "flag": lambda x: _flags(x)[..., :1],
    "soft": lambda x: 0.1 + 0.8 * _flags(x),
    "padded": lambda x: np.eye(3, dtype="float32")[_labels(x)] * (x[:, :1] > 0),
    "texts": lambda x: np.stack([np.arange(ROWS) % 2 + 1, np.arange(ROWS) % 3], 1),
}
LAST_LAYERS = {
    None: nn.Identity,
    "softmax": lambda: nn.Softmax(-1),
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "unit": Unit,
}


def twins(last, outputs=3, steps=(), classes=(keras.Sequential, kt.Model)):
    """Return Keras's model and ours, with equal weights."""
    net = nn.Sequential(nn.Linear(4, outputs), LAST_LAYERS[last]())
    end = keras.layers.UnitNormalization() if last == "unit" else keras.layers.Activation(last)
    reference = classes[0]([keras.Input((*steps, 4)), keras.layers.Dense(outputs), end])
    reference.set_weights([parameter.detach().numpy().T for parameter in net.parameters()])
    return reference, classes[1](net)


def histories(loss, metrics, last, targets, weighted=False, steps=(), validates=False):
    """Return both libraries' logs of `fit` and `evaluate`. `loss` and each metric is code."""
    x = np.random.randn(ROWS, *steps, 4).astype("float32")
    y, found = TARGETS[targets](x), []
    shape = (ROWS, *steps) if y.shape[1:2] == steps else ROWS
    weight = np.random.uniform(0.2, 2, shape).astype("float32") if weighted else None
    models = twins(last, 1 if targets == "flag" else 3, steps)
    for library, model in zip((keras, kt), models, strict=True):
        made = [eval(line, {**vars(library.metrics), "torch": torch}) for line in metrics]
        for metric, line in zip(made, metrics, strict=True):
            if not isinstance(metric, str):
                metric.name = line
        model.compile(
            optimizer=library.optimizers.SGD(0.02),
            loss=eval(loss, dict(vars(library.losses))),
            **{"weighted_metrics" if weighted else "metrics": made},
        )
        if library is keras:  # Or fit builds them in a dry run, which reads uninitialized memory.
            model.compute_metrics(x, y, model(x), weight)
        options = {"sample_weight": weight, "validation_data": (x, y) if validates else None}
        run = model.fit(x, y, 24, 2, verbose=0, shuffle=False, **options)
        logs = _by_value(run.history)
        scores = model.evaluate(x, y, 24, 0, weight, return_dict=True)
        found.append(logs | _by_value({f"test_{key}": [one] for key, one in scores.items()}))
    return found


def _by_value(history):
    """Keras logs a vector under one key, and we give each of its values a key."""
    logs = {}
    for key, values in history.items():
        values = np.array([np.asarray(one, float) for one in values]).reshape(len(values), -1)
        for index, column in enumerate(values.T):
            logs[f"{key}_{index}" if values.shape[1] > 1 else key] = column
    logs.pop("learning_rate", None)
    return logs


def differing(theirs, ours):
    """Return the keys whose values are more than 0.5% apart, with those values."""
    assert theirs.keys() == ours.keys()
    close = {key: np.allclose(ours[key], theirs[key], rtol=5e-3, atol=1e-6) for key in theirs}
    return {key: (theirs[key], ours[key]) for key in theirs if not close[key]}


def classes_of(package):
    return {name for name, one in vars(package).items() if isinstance(one, type)}


def defaults(cls):
    return {name: one.default for name, one in inspect.signature(cls.__init__).parameters.items()}
