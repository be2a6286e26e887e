"""The index of what has changed since each release wrote its files.

A pickle names each class by the private module that it was in, and holds its attributes as they
were. The tables here say where each class is now. The modules beside this one turn old attributes
into today's, and import nothing above `_base`, so that any `__setstate__` can call them. Only
`_legacy.py`, which rebuilds a whole `Model` of format 1, needs the engine and lives above it.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

# Each table maps an old module to its names, and each name to the module and name that it has now.
# A name that maps to None is gone, and unpickles as a `Retired` record.
Moves = Mapping[str, Mapping[str, str | None]]

_NAMED_LOSSES = """NamedLoss binary_cross_entropy categorical_hinge cosine cross_entropy hinge
    kl_divergence log_cosh percentage_error poisson squared_hinge squared_log_error"""
_KERAS_LOSSES = """BinaryCrossentropy BinaryFocalCrossentropy CTC CategoricalCrossentropy
    CategoricalFocalCrossentropy CategoricalGeneralizedCrossEntropy CategoricalHinge Circle
    CosineSimilarity Hinge Huber KLDivergence LogCosh MeanAbsoluteError MeanSquaredError
    MeanAbsolutePercentageError MeanSquaredLogarithmicError Poisson SquaredHinge Tversky
    SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy"""

FORMAT_1: Moves = {
    "_callables": {"UserFunction": None},
    "_optimizers": {},
    "_optimizers.fused": {"Stepper": None},
    "_optimizers.scheduling": {"OwnScheduling": None, "TorchScheduling": None},
    "_precision": {"Precision": None},
    "_random": {"set_random_seed": "_base.random:set_random_seed"},
    "_reading": {"Reading": "losses:OutputSpec"},
    "_state": {"State": None},
    "_steps": {},
    "_steps.forward": {"Forward": None},
    "_steps.heads": {"Head": None},
    "_steps.loss_metric": {"LossMetric": None},
    "_steps.objective": {"Objective": None, "Tracked": None},
    "_steps.settings": {"Settings": None},
    "_steps.setup": {"Setup": None},
    "_steps.updater": {"Progress": None, "Updater": None},
    "_workers": {"Workers": None},
    "losses._named": dict.fromkeys(_NAMED_LOSSES.split()),
    "losses._objects": {"ObjectLoss": None},
    "losses._resolve": {"FunctionLoss": "losses._functions:FunctionLoss", "OwnLoss": None},
}


def _public(package: str, names: str) -> dict[str, str]:
    return {name: f"{package}:{name}" for name in names.split()}


FORMAT_2: Moves = {
    "metrics._keras": _public(
        "metrics",
        """BinaryAccuracy BinaryCrossentropy CategoricalAccuracy CategoricalCrossentropy
        CategoricalHinge ConcordanceCorrelation CosineSimilarity Hinge KLDivergence LogCoshError
        MeanAbsoluteError MeanAbsolutePercentageError MeanMetricWrapper MeanSquaredError
        MeanSquaredLogarithmicError PearsonCorrelation Poisson R2Score RootMeanSquaredError
        SparseCategoricalAccuracy SparseCategoricalCrossentropy SparseTopKCategoricalAccuracy
        SquaredHinge TopKCategoricalAccuracy""",
    ),
    "metrics._keras_counts": _public(
        "metrics",
        """BinaryIoU F1Score FBetaScore FalseNegatives FalsePositives MeanIoU OneHotIoU
        OneHotMeanIoU PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity
        SpecificityAtSensitivity TrueNegatives TruePositives""",
    ),
    "_tools": {},
    "_tools.rate_finder": {"RateSweep": "_rate_finder:RateSweep"},
    "losses._keras": {"Loss": "losses:Loss"},
    "losses._keras_classes": {name: f"losses:{name}" for name in _KERAS_LOSSES.split()},
    "losses._objects": {name: f"losses:{name}" for name in ("Dice", "Focal", "Quantile")},
}


class Retired:
    """Holds the attributes of an instance of a class that is gone, for a migration to read."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # A class with slots gives them second in a pair, or as a list if it is frozen.
        state = state[1] if isinstance(state, tuple) else state
        vars(self).update(state if isinstance(state, dict) else {})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def install(*, estimators: bool = False) -> None:
    """Let pickle find the old names. Those of `kerastorch.sklearn` wait until it is imported."""
    for old, names in [*FORMAT_1.items(), *FORMAT_2.items()]:
        if old.startswith("sklearn.") != estimators:
            continue
        path = f"kerastorch.{old}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name, now in names.items():
            found = _find(now) if now else type(name, (Retired,), {"__module__": path})
            setattr(module, name, found)


def _find(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(import_module(f"kerastorch.{module}"), name)
