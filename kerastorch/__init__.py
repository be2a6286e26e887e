"""Keras's compile, fit, evaluate, predict, save and load, on any PyTorch module."""

from kerastorch import callbacks, losses, metrics, schedules
from kerastorch._model import Model
from kerastorch._random import set_random_seed
from kerastorch._saving import LoadError

load_model = Model.load

__version__ = "0.1.0"
__all__ = [
    "LoadError",
    "Model",
    "callbacks",
    "load_model",
    "losses",
    "metrics",
    "schedules",
    "set_random_seed",
]
