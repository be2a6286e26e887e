"""Ending the trials of an Optuna study that are not promising."""

import os
from typing import Any

from kerastorch._base.tree import describe
from kerastorch.callbacks._base import Callback, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor
from kerastorch.metrics._resolve import direction_of


class OptunaPruning(Callback):
    """Report `monitor` to an Optuna trial, and end the fit when the study's pruner says so.

    The fit ends as after early stopping, so its backup is removed and its trackers' runs are
    finished. Then `fit` raises `optuna.TrialPruned`. A trial that has diverged is pruned too.

    Args:
        trial: What the study has passed to your objective.
        monitor: A log key that improves in the study's direction. It is reported against the
            epoch, counted from 0, or under `validation_freq=Every(...)` against the step.
    """

    changes_logs_or_data = False
    hook_order = 100  # It raises in on_train_end, so every other callback must have ended.

    def __init__(self, trial: Any, monitor: str = "val_loss") -> None:
        check_monitor(monitor, "auto")
        if not hasattr(trial, "should_prune"):
            raise TypeError(
                f"OptunaPruning takes the trial that your objective gets, not {describe(trial)}."
            )
        self.trial, self.monitor, self._process = trial, monitor, os.getpid()

    def on_train_begin(self, logs: Any = None) -> None:
        study = getattr(self.trial, "study", None)  # A trial that is run again has none.
        storage = type(getattr(self.trial, "storage", None)).__name__
        if os.getpid() != self._process and storage == "InMemoryStorage":
            raise ValueError(
                "This fit runs in another process, which has only a copy of the study, so what "
                "it reports would be lost. Give the study a storage, or train on one device."
            )
        better = self.fit_state.log_keys.get(self.monitor) or direction_of(self.monitor)
        self.mode = study.direction.name[:3].lower() if study else better or "min"
        self._monitor, self._reason = Monitor(self), ""
        if better not in (None, self.mode):
            raise ValueError(
                f"The study is to {self.mode}imize, but {self.monitor!r} should be {better}imized, "
                "so the best trials would be pruned. Pass as monitor= the log key that your "
                "objective returns, or change the study's direction."
            )
        self.fit_state.watch_for_divergence()

    def on_validation_result(self, logs: Any = None) -> None:
        if validates_by_clock(self):
            self._report(logs, self.fit_state.step)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not validates_by_clock(self):
            self._report(logs, epoch)

    def _report(self, logs: Any, step: int) -> None:
        state, value = self.fit_state, self._monitor.read(logs)
        if value is None or self._reason:
            return
        prunes = state.has_diverged()
        if self.model.worker_rank == 0:
            self.trial.report(value, step)
            prunes = prunes or self.trial.should_prune()
        if any(state.gather(prunes)):
            self._reason = f"{self.monitor} was {value:.5g} at the trial's step {step}."
            state.abandon()

    def on_train_end(self, logs: Any = None) -> None:
        if self._reason:
            import optuna

            raise optuna.TrialPruned(self._reason)
