"""Keras's compile, fit, evaluate, predict, save and load, on any PyTorch module."""

from typing import TYPE_CHECKING

from kerastorch import (
    _legacy,
    callbacks,
    losses,
    metrics,
    models,
    optimizers,
    regularizers,
    schedules,
    typing,
    utils,
)
from kerastorch._base.every import Every
from kerastorch._base.left_out import explain_missing
from kerastorch._base.random import set_random_seed
from kerastorch._devices.device import capabilities as device_capabilities
from kerastorch._model import Model
from kerastorch._saving import LoadError
from kerastorch._tools import keras_names
from kerastorch._tools.rate_finder import RateSweep

load_model = Model.load
_legacy.install(
    {"_random": {"set_random_seed": set_random_seed}, "_rate_finder": {"RateSweep": RateSweep}}
)

__version__ = "0.1.0"
__all__ = [
    "Every",
    "LoadError",
    "Model",
    "RateSweep",
    "callbacks",
    "device_capabilities",
    "load_model",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "regularizers",
    "schedules",
    "set_random_seed",
    "typing",
    "utils",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = explain_missing(__name__, keras_names.ADVICE)
