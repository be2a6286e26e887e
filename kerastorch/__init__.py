"""Keras's compile, fit, evaluate, predict, save and load, on any PyTorch module.

Start with `Model`, which wraps a `torch.nn.Module`. The subpackages `callbacks`, `losses`,
`metrics`, `optimizers`, `preprocessing`, `regularizers`, `schedules` and `utils` are imported with
this package. `kerastorch.sklearn`, `kerastorch.vision` and `kerastorch.networks` need an import of
their own. Any name that starts with an underscore is private.

Example:
    >>> import torch
    >>> import kerastorch as kt
    >>> model = kt.Model(torch.nn.Linear(4, 1))
    >>> model.compile("adam", "mse")
    >>> history = model.fit(torch.randn(64, 4), torch.randn(64), epochs=2, verbose=0)
    >>> model.predict(torch.randn(3, 4), verbose=0).shape
    (3, 1)
"""

from typing import TYPE_CHECKING

from kerastorch import (
    _migrations,
    callbacks,
    exceptions,
    losses,
    metrics,
    models,
    optimizers,
    preprocessing,
    regularizers,
    schedules,
    typing,
    utils,
)
from kerastorch._base.every import Every
from kerastorch._base.missing_names import explain_missing
from kerastorch._base.random import set_random_seed
from kerastorch._checks import keras_names
from kerastorch._checks.findings import Finding
from kerastorch._devices.device import capabilities as device_capabilities
from kerastorch._model import Model
from kerastorch._rate_finder import RateSweep
from kerastorch._report import Comparison, Report, compare
from kerastorch._saving import LoadError

load_model = Model.load
_migrations.install()

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "Every",
    "Finding",
    "LoadError",
    "Model",
    "RateSweep",
    "Report",
    "callbacks",
    "compare",
    "device_capabilities",
    "exceptions",
    "load_model",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "preprocessing",
    "regularizers",
    "schedules",
    "set_random_seed",
    "typing",
    "utils",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = explain_missing(__name__, keras_names.ADVICE)
