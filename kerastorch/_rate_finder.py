"""The learning-rate range test: train at rising rates, watch the loss, and undo it all."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from kerastorch._assembly.rollback import refuse_during_training, rolled_back
from kerastorch._base.messages import check_count, check_number, warn
from kerastorch._engine.learner import Learner
from kerastorch.callbacks import Callback
from kerastorch.callbacks._base import ModelLike
from kerastorch.callbacks._plots import plot_rate_sweep
from kerastorch.exceptions import AdviceWarning

_FIT_OPTIONS = (
    "check_finite",
    "check_module",
    "class_weight",
    "loader_options",
    "sample_weight",
    "shuffle",
)
_WINDOW = 7  # Batches averaged, to see through their noise.


@dataclass(frozen=True)
class RateSweep:
    """The result of `Model.find_learning_rate`.

    Attributes:
        suggestion: A tenth of the rate at which the smoothed loss was lowest. It is a starting
            point, which a short sweep cannot make exact.
        rates: The learning rates that were tried, up to where the loss blew up. With several
            parameter groups, they are those of `model.learning_rate`.
        losses: The loss at each rate, averaged with its neighbours.
    """

    suggestion: float
    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the loss against the learning rate, and mark the suggestion.

        This needs matplotlib.

        Args:
            path: A file or URL to write. Without it, the figure belongs to pyplot, so a notebook or
                `plt.show()` displays it.

        Returns:
            The matplotlib figure.
        """
        return plot_rate_sweep(self.rates, self.losses, self.suggestion, path)


class _Sweep(Callback):
    """Each epoch is one update, so its logged loss is that update's and no running mean."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model.learning_rate = self.rates[epoch]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "loss" not in logs:
            raise ValueError(
                f"find_learning_rate watches 'loss', but train_step logs only {list(logs)}. "
                "Return the value to minimise under the key 'loss'."
            )
        if math.isfinite(logs["loss"]):
            self.losses.append(logs["loss"])
            first, last = fmean(self.losses[:_WINDOW]), fmean(self.losses[-_WINDOW:])
            self.model.stop_training = last - first > 3 * abs(first)
        else:
            self.model.stop_training = True


def find_learning_rate(
    model: ModelLike,
    learner: Learner,
    data: tuple[Any, Any, int | None],
    start: float,
    end: float,
    steps: int,
    fit_options: Mapping[str, Any],
) -> RateSweep:
    check_number("end", end, positive=True)
    check_number("start", start, positive=True, below=end)
    check_count("steps", steps, 2 * _WINDOW)
    if unknown := sorted(set(fit_options).difference(_FIT_OPTIONS)):
        raise TypeError(
            f"find_learning_rate got {unknown}. Of fit's arguments it takes {list(_FIT_OPTIONS)}."
        )
    sweep = _Sweep(np.geomspace(start, end, steps).tolist())
    updater = learner.compiled().updater
    refuse_during_training(learner, "find_learning_rate")
    learner.check_trainable()  # It may widen weights, which must come before they are set aside.
    with rolled_back(model, learner, [*data, *fit_options.values()]):
        updater.set_drivers({})
        model.fit(
            *data,
            epochs=steps,
            steps_per_epoch=updater.accumulation_steps,
            verbose=0,
            callbacks=[sweep],
            **fit_options,
        )
    return _read(sweep)


def _read(sweep: _Sweep) -> RateSweep:
    raw, half = sweep.losses, _WINDOW // 2
    if len(raw) < _WINDOW:
        raise ValueError(
            f"The loss was NaN or infinite after {len(raw)} updates, at the rate "
            f"{sweep.rates[len(raw)]:.2g}. Pass a lower start=, or check the data and the loss."
        )
    # Centred, since a trailing mean would shift the curve towards higher rates.
    losses = [fmean(raw[max(0, i - half) : i + half + 1]) for i in range(len(raw))]
    lowest = losses.index(min(losses))
    noise = float(np.median(np.abs(np.diff(raw[: 2 * _WINDOW]))))
    if fmean(raw[:_WINDOW]) - losses[lowest] <= noise:
        warn(
            "The loss fell by no more than its noise at any rate, so the suggestion means little. "
            "Try a larger batch_size, more steps, or a wider range from start to end.",
            AdviceWarning,
        )
    elif lowest == len(sweep.rates) - 1:
        warn(
            f"The loss was still falling at end={sweep.rates[-1]:.2g}. Pass a higher end.",
            AdviceWarning,
        )
    return RateSweep(float(f"{sweep.rates[lowest] / 10:.2g}"), sweep.rates[: len(raw)], losses)
