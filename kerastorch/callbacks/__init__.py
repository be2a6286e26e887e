"""Objects that `fit`, `evaluate` and `predict` call as they go, with Keras's hooks."""

from kerastorch.callbacks._base import Callback, LambdaCallback
from kerastorch.callbacks._csv_logger import CSVLogger
from kerastorch.callbacks._history import History
from kerastorch.callbacks._rates import LearningRateScheduler, ReduceLROnPlateau
from kerastorch.callbacks._stopping import EarlyStopping, TerminateOnNaN

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "ReduceLROnPlateau",
    "TerminateOnNaN",
]
