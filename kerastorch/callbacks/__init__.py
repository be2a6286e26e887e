"""Callbacks: objects that stop, save, log or adjust a run while it trains.

Pass them in a list to `fit`, `evaluate` or `predict`. Those that Keras also has take Keras's
arguments. To write your own, subclass `Callback`, or pass functions to `LambdaCallback`.

Example:
    >>> import torch, kerastorch as kt
    >>> from kerastorch.callbacks import EarlyStopping, ReduceLROnPlateau
    >>> model = kt.Model(torch.nn.Linear(4, 3))
    >>> model.compile("adam", "cross_entropy", ["accuracy"])
    >>> x, y = torch.randn(90, 4), torch.arange(90) % 3
    >>> callbacks = [ReduceLROnPlateau(patience=2), EarlyStopping(patience=5)]
    >>> history = model.fit(x, y, epochs=3, validation_split=0.2, callbacks=callbacks, verbose=0)
    >>> sorted(history.history)
    ['accuracy', 'learning_rate', 'loss', 'val_accuracy', 'val_loss']

Callbacks read the logs, and a `monitor` argument names one of their keys:

- `loss`, the name of each metric and, for several outputs, `<output>_loss`. These cover the
  epoch's training batches, during which the weights were changing.
- The same keys with the prefix `val_`, measured on the validation data. For an entry of
  `validation_sets`, the prefix is `val_<name>_`.
- `learning_rate`, which is the rate of the epoch's last update.
- Anything that an earlier callback has added in `on_epoch_end` or `on_validation_result`.

A frequency can always be an `Every`, such as `Every(steps=500)` or `Every(minutes=10)`. A step
is one batch, or with gradient accumulation, the batches of one optimizer update.
"""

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
