"""How a tabular estimator trains its networks: what "auto" comes to, and the callbacks."""

import math
from collections.abc import Callable
from typing import Any, cast

from kerastorch.callbacks import Callback, EarlyStopping, WeightAveraging
from kerastorch.callbacks._stopping import copy_weights
from kerastorch.networks import TabularEnsemble

_TOLERANCE = 1.5  # About one standard error of the held-out loss, times the root of the rows.
_FALLING = 0.6  # The share of the epochs, at their end, in which the learning rate falls.


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def resolved(params: dict[str, Any], rows: int) -> dict[str, Any]:
    """Return `params` with each "auto" replaced by its value for so many rows.

    A small table is limited by overfitting, and a large one by time.
    """
    largeness = min(max(math.log10(rows / 5000), 0), 1)
    values = {
        "batch_size": min(max(rows // 12, 16), 512),
        "epochs": min(max(round(100 * (3000 / rows) ** 0.82), 6), 100),
        "patience": 6,
        "dropout": 0.1 * (1 - largeness),
        "learning_rate": 0.03 * 2**largeness,
        "weight_decay": 0.04 / 4**largeness,
    }
    params = params | {name: value for name, value in values.items() if is_auto(params[name])}
    return params | {"optimizer__weight_decay": params["weight_decay"]}


def training_callbacks(
    params: dict[str, Any], rows: int, has_folds: bool, is_format_2: bool
) -> list[Callback]:
    """Return the callbacks that run before the user's."""
    values = resolved(params, rows)
    steps = math.ceil(rows / values["batch_size"])
    # The average is over about an epoch and a half, but never much of the run.
    span = max(steps * min(1.5, values["epochs"] / (12 if is_format_2 else 16)), 1)
    # Rows that all members hold out validate the average itself, so its best epoch is the best.
    stopping: Callback = _Stopping(values["patience"], _TOLERANCE / math.sqrt(rows) * has_folds)
    if is_format_2:  # A backup finds a callback by the name of its class.
        stopping = EarlyStopping(patience=values["patience"], restore_best_weights=True)
    falling = [_FallingRate(steps * values["epochs"])] * is_auto(params["learning_rate"])
    return [*falling, _Averaging(decay=1 - 1 / span), stopping]


class Blending(Callback):
    """Sets the shares of the blend in each epoch, so that a checkpoint is a whole model."""

    def __init__(self, blend: Callable[[], None]) -> None:
        self.blend = blend

    def on_test_begin(self, logs: Any = None) -> None:
        """Validate the networks alone, as a fit without callbacks does."""
        for one in cast(TabularEnsemble, self.model.module)._added:
            one.share.zero_()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.blend()


class _FallingRate(Callback):
    """Lowers the rate along a line, by factors, so that what the user's callbacks do stays."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if 0 < (left := self.steps - self.fit_state.total_updates) < _FALLING * self.steps:
            for group in self.model.optimizer.param_groups:
                group["lr"] *= left / (left + 1)


class _Averaging(WeightAveraging):
    """Keeps its bias towards the first weights, since those are the fitted linear model."""

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._mass = 1.0

    def on_train_end(self, logs: Any = None) -> None:
        """Do not warn that nothing was averaged: `epochs=0` asks for the linear model."""


class _Stopping(EarlyStopping):
    """Keeps the last epoch whose loss is within the share `tolerance` of the best.

    A row is validated by one member. When that starts to overfit, the average of all still gains
    for a while, since it cancels much of what each has memorised.
    """

    def __init__(self, patience: int, tolerance: float) -> None:
        super().__init__(patience=patience, restore_best_weights=True)
        self.tolerance = tolerance

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.wait and self.best and logs["val_loss"] <= self.best * (1 + self.tolerance):
            self._best_weights = {k: copy_weights(v) for k, v in self.fit_state.modules.items()}
