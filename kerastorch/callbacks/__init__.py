"""Objects that `fit`, `evaluate` and `predict` call as they go, with Keras's hooks."""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.callbacks._averaging import WeightAveraging
from kerastorch.callbacks._backup import BackupAndRestore
from kerastorch.callbacks._base import Callback, LambdaCallback
from kerastorch.callbacks._checkpoint import ModelCheckpoint
from kerastorch.callbacks._csv_logger import CSVLogger
from kerastorch.callbacks._fit_state import FitState
from kerastorch.callbacks._history import History
from kerastorch.callbacks._logger import Logger
from kerastorch.callbacks._pruning import OptunaPruning
from kerastorch.callbacks._rates import LearningRateScheduler, ReduceLROnPlateau
from kerastorch.callbacks._stopping import EarlyStopping, TerminateOnNaN
from kerastorch.callbacks._tensorboard import TensorBoard
from kerastorch.callbacks._time_limit import TimeLimit
from kerastorch.callbacks._timing import Timing
from kerastorch.callbacks._trackers import MLflow, WandB

__all__ = [
    "BackupAndRestore",
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "FitState",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "Logger",
    "MLflow",
    "ModelCheckpoint",
    "OptunaPruning",
    "ReduceLROnPlateau",
    "TensorBoard",
    "TerminateOnNaN",
    "TimeLimit",
    "Timing",
    "WandB",
    "WeightAveraging",
]

_ADVICE = {
    "CallbackList": "Pass a plain list: fit(callbacks=[...]).",
    "OrbaxCheckpoint": "Use ModelCheckpoint, or BackupAndRestore to resume.",
    "ProgbarLogger": "Pass verbose=1 for the bar, or verbose=2 for a line an epoch.",
    "RemoteMonitor": "Subclass Logger, and send the values in log_values.",
    "SwapEMAWeights": "Use WeightAveraging.",
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
