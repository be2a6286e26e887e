"""Keras's compile, fit, evaluate, predict, save and load, on any PyTorch module."""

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
