"""Callbacks that end a run."""

import copy
import math
import numbers
from typing import Any

import torch

from kerastorch._base.messages import check_count
from kerastorch.callbacks._base import Callback, report, say, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor, monitor_args, ranks_alike


@monitor_args
class EarlyStopping(Callback):
    """Stop training when a monitored value has stopped improving.

    Each `fit` resets the callback, so one object can serve several models.

    Args:
        patience: How many epochs in a row may fail to improve. With `patience=3`, training stops
            after the third, and with 0 or 1, after the first. Epochs without validation do not
            count against a `val_` key. With `validation_freq=Every(...)`, patience counts
            validations instead of epochs.
        verbose: 1 prints each decision, and 0 nothing.
        baseline: A value that `monitor` must beat for the patience to be reset. As in Keras, an
            epoch that improves but does not beat it uses up patience, though that epoch never
            stops the run itself.
        restore_best_weights: Whether to restore the weights and buffers of the best epoch when
            training ends, whether or not it stopped early. A copy of them is kept in CPU memory.
            Weights that have become NaN or infinite are never chosen, and the optimizer's state is
            not restored. If the module's structure has changed since the best epoch, as pruning
            changes it, an error is raised and the last weights stay.
        start_from_epoch: How many epochs to ignore at the start, for example during a warm-up.

    Attributes:
        best: The best value of `monitor`, or `None` before the first.
        best_epoch: The epoch of that value, counted from 0.
        best_step: With `validation_freq=Every(...)`, the step of that value. Otherwise `None`.
        stopped_epoch: The epoch in which it stopped the run, counted from 0, or 0 if it did not.
        wait: How much of the patience is used up.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import EarlyStopping
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=0.0)  # So the loss never improves.
        >>> stop = EarlyStopping("val_loss", patience=3, restore_best_weights=True)
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> model.fit(x, y, epochs=100, validation_split=0.25, callbacks=[stop], verbose=0).epoch
        [0, 1, 2, 3]
        >>> stop.best_epoch
        0
    """

    changes_logs_or_data = False
    best_step: int | None = None  # Under `Every` only.

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        self.monitor, self.min_delta, self.patience = monitor, min_delta, patience
        self.verbose, self.mode, self.baseline = verbose, mode, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch
        self._reset()

    def _reset(self) -> None:
        check_monitor(self.monitor, self.mode, self.min_delta)
        check_count("patience", self.patience, 0)
        check_count("start_from_epoch", self.start_from_epoch, 0)
        if not isinstance(self.baseline, numbers.Real | None):
            raise TypeError(f"baseline must be a number or None, but got {self.baseline!r}.")
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.best_step = None
        self.wait = self.stopped_epoch = 0
        self._best_weights: dict[str, Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset()
        self._monitor = Monitor(self, self.min_delta)
        if self.restore_best_weights:
            self.fit_state.watch_for_divergence()

    def on_validation_result(self, logs: Any = None) -> None:
        if validates_by_clock(self):
            is_first = self.best is None and not self.wait
            self._judge(self.fit_state.epoch, self.fit_state.step, logs, is_first)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not validates_by_clock(self):
            self._judge(epoch, None, logs, epoch == 0)

    def _judge(self, epoch: int, step: int | None, logs: Any, is_first: bool) -> None:
        value = self._monitor.read(logs)
        if value is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        # A score can look good all the same: it may be from before the last update.
        keeps = self.restore_best_weights and self._monitor.beats(value, self.best)
        if keeps and self.fit_state.has_diverged(by_loss=False):
            value = math.nan
        report(self, epoch, self._monitor.describe(value, self.best))
        if self._monitor.beats(value, self.best):
            self.best, self.best_epoch, self.best_step = value, epoch, step
            if self.restore_best_weights:
                modules = self.fit_state.modules
                self._best_weights = {key: copy_weights(one) for key, one in modules.items()}
            if self._monitor.beats(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and not is_first:
            self.stopped_epoch, self.model.stop_training = epoch, True
            report(self, epoch, f"stopping early, as {self.monitor} is not improving")

    def on_train_end(self, logs: Any = None) -> None:
        if self._best_weights is None or self.best_epoch is None:
            return
        best, modules = self._best_weights, self.fit_state.modules
        for key, module in modules.items():
            then, now = _shapes(best[key]), _shapes(module.state_dict())
            if changed := [name for name in {**then, **now} if then.get(name) != now.get(name)]:
                raise RuntimeError(
                    f"restore_best_weights cannot put epoch {self.best_epoch + 1} back: the module "
                    f"has changed {', '.join(changed[:3])} since, as pruning does. It keeps the "
                    "weights of the last epoch. Pass start_from_epoch, so that only the epochs "
                    "after the change count."
                )

        def restore() -> None:
            for key, module in modules.items():
                module.load_state_dict(best[key])

        self.fit_state.change_weights(restore)
        self._best_weights = None
        if self.verbose:
            place = f"step {self.best_step}" if self.best_step else f"epoch {self.best_epoch + 1}"
            say(self.model, f"Restored the weights of {place}, the best.")

    def state_dict(self) -> dict[str, Any]:
        names = ("best", "best_epoch", "best_step", "wait", "stopped_epoch", "_best_weights")
        rule = {"patience": int(self.patience), "min_delta": float(self.min_delta)}
        return {name: getattr(self, name) for name in ("monitor", "mode", *names)} | rule

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if is_alike := ranks_alike(self, state):
            names = self.state_dict().keys() - {"mode", "patience", "min_delta"}
            vars(self).update({name: state[name] for name in names if name in state})
        if state["wait"] >= max(1, state.get("patience", math.inf)) and (
            not is_alike or self.wait < self.patience or self.min_delta < state["min_delta"]
        ):  # It stopped the run by a rule that the script has relaxed since.
            self.stopped_epoch, self.model.stop_training = 0, False


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    # Quantization resizes its buffers, and so does its load_state_dict.
    return {
        k: () if "fake_quant" in k or "activation_post_process" in k else getattr(v, "shape", ())
        for k, v in state.items()
    }


def copy_weights(module: torch.nn.Module) -> dict[str, Any]:
    # A CPU tensor moved to the CPU is the same tensor, so without copy=True the
    # best weights would go on changing.
    return {
        name: value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        for name, value in module.state_dict().items()
    }


class TerminateOnNaN(Callback):
    """Stop training after the first batch whose loss is NaN or infinite.

    It reads the loss after every batch, which makes the CPU wait for a GPU and can slow training.
    If a custom `train_step` logs no `loss`, it checks every key that has "loss" in its name.

    Args:
        raise_error: Whether to raise a `RuntimeError`. By default, `fit` ends the epoch and
            returns normally.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import TerminateOnNaN
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=1e6)  # Far too high.
        >>> x, y = torch.randn(640, 4), torch.randn(640, 1)
        >>> model.fit(x, y, epochs=100, callbacks=[TerminateOnNaN()], verbose=0).epoch
        [0]
    """

    changes_logs_or_data = False

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = logs.get("loss")
        # A custom step may log its losses under other names.
        values = [loss] if loss is not None else [v for k, v in logs.items() if "loss" in k]
        if all(map(math.isfinite, values)):
            return
        message = f"The loss is NaN or infinite at batch {batch}. Try a lower learning rate."
        if self.raise_error:
            raise RuntimeError(message)
        self.model.stop_training = True
        if self.params.get("verbose"):
            say(self.model, message)
