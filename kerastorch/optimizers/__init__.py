"""Keras's optimizers: its arguments and defaults, over torch's classes."""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing
from kerastorch.optimizers import schedules
from kerastorch.optimizers._keras import (
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    Nadam,
    RMSprop,
)
from kerastorch.optimizers._muon import MuonWithAdamW
from kerastorch.optimizers._recipe import Optimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "MuonWithAdamW",
    "Nadam",
    "Optimizer",
    "RMSprop",
    "schedules",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = explain_missing(
        __name__,
        {
            "Lamb Lion": "Torch has none. Pass the class in timm.optim to compile().",
            "Ftrl": "Torch has none. Adagrad with regularizers={'*': L1()} is the nearest.",
            "LossScaleOptimizer": "compile(precision='mixed_float16') scales the loss by itself.",
            "ScheduleFreeAdamW": "Pass schedulefree.AdamWScheduleFree to compile().",
            "MultiOptimizer OptimizerMap": "Pass a dict by submodule: compile({'head': Adam()}).",
            "legacy": "Use the classes of kerastorch.optimizers itself.",
            "get serialize deserialize": "compile() takes names, and save() keeps the optimizer.",
        },
    )
