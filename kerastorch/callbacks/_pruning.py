"""Ending the trials of an Optuna study that are not promising."""

import os
from typing import Any

from kerastorch._base.tree import describe
from kerastorch.callbacks._base import Callback, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor
from kerastorch.metrics._resolve import direction_of


class OptunaPruning(Callback):
    """Report a value to an Optuna trial, and stop the trial when the study's pruner says so.

    A pruned fit ends as it would after early stopping: its backup is removed, and its trackers'
    runs are marked as finished. Then `fit` raises `optuna.TrialPruned`, which Optuna catches. A
    trial whose weights or loss have become NaN or infinite is pruned too.

    Optuna keeps one value for each step, so in a trial with several fits, give this callback to
    only one of them. To train on a list of devices, the study needs a storage other than the
    default, in-memory one.

    Args:
        trial: The trial that Optuna has passed to your objective function.
        monitor: The log key to report, usually the one that your objective returns. It is reported
            after each epoch, or with `validation_freq=Every(...)` after each validation, against
            the step. A key that improves in the opposite direction to the study's is an error.

    Example:
        >>> import optuna, torch, kerastorch as kt
        >>> from kerastorch.callbacks import OptunaPruning
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> def objective(trial):
        ...     model = kt.Model(torch.nn.Linear(4, 1))
        ...     rate = trial.suggest_float("rate", 1e-4, 1e-1, log=True)
        ...     model.compile("adam", "mse", learning_rate=rate)
        ...     pruning = OptunaPruning(trial, "val_loss")
        ...     history = model.fit(
        ...         x, y, epochs=3, validation_split=0.25, callbacks=[pruning], verbose=0
        ...     )
        ...     return history.history["val_loss"][-1]
        >>> study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
        >>> study.optimize(objective, n_trials=4)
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
