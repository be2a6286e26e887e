"""Callbacks that change the learning rate."""

import inspect
from collections.abc import Callable
from typing import Any

from kerastorch._base.messages import check_count, check_number
from kerastorch.callbacks._base import Callback, report, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor, monitor_args
from kerastorch.optimizers._groups import set_group_rate


def _refuse_scheduler(callback: Callback, unless_it_keeps_changes: bool) -> None:
    for scheduler, keeps_changes in callback.fit_state.schedulers:
        if not (unless_it_keeps_changes and keeps_changes):
            raise ValueError(
                f"{type(callback).__name__} changes the learning rate, but the scheduler "
                f"{type(scheduler).__name__} would set it again. Keep one of the two. "
                "(ReduceLROnPlateau does work beside kerastorch.schedules.)"
            )


@monitor_args
class ReduceLROnPlateau(Callback):
    """Reduce the learning rate when a monitored value has stopped improving.

    It applies to every parameter group of every optimizer. With one of `kerastorch.schedules`, a
    reduction scales the rest of the schedule. It also works with torch schedulers that start from
    the current rate, such as `StepLR`. With a scheduler that would undo the reduction, such as
    `LambdaLR` or one of `optimizers.schedules`, `fit` raises an error before training.

    Args:
        factor: The number that the rate is multiplied by, between 0 and 1.
        patience: How many epochs in a row may fail to improve. With `patience=3`, the rate is
            reduced after the third, which is one epoch sooner than in torch's scheduler of this
            name. With `validation_freq=Every(...)`, `patience` and `cooldown` count validations
            instead of epochs.
        verbose: 1 prints each decision, and 0 nothing.
        cooldown: How many epochs to wait after a reduction. As in Keras, the last epoch of the
            cooldown already counts against the patience.
        min_lr: The rate below which no group is reduced.

    Attributes:
        best: The best value of `monitor` in this fit, or `None` before the first.
        wait: How much of the patience is used up.
        cooldown_counter: How much of the cooldown is left.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import ReduceLROnPlateau
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=0.1)
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> # No epoch can improve by this much, so the rate is halved after every second one.
        >>> halve = ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=100)
        >>> model.fit(x, y, epochs=6, callbacks=[halve], verbose=0).history["learning_rate"]
        [0.1, 0.1, 0.1, 0.05, 0.05, 0.025]
    """

    changes_logs_or_data = False

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        self.monitor, self.factor, self.patience, self.verbose = monitor, factor, patience, verbose
        self.mode, self.min_delta, self.cooldown, self.min_lr = mode, min_delta, cooldown, min_lr
        self._reset()

    def _reset(self) -> None:
        if hasattr(self.monitor, "param_groups"):
            raise TypeError(
                "This ReduceLROnPlateau is a callback, and takes no optimizer. "
                "Pass ReduceLROnPlateau() to fit(callbacks=[...])."
            )
        check_monitor(self.monitor, self.mode, self.min_delta)
        check_number("factor", self.factor, positive=True, below=1)
        check_number("min_lr", self.min_lr)
        check_count("patience", self.patience, 0)
        check_count("cooldown", self.cooldown, 0)
        self.best: float | None = None
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset()
        self._monitor = Monitor(self, self.min_delta)
        _refuse_scheduler(self, unless_it_keeps_changes=True)

    def on_validation_result(self, logs: Any = None) -> None:
        if validates_by_clock(self):
            self._judge(self.fit_state.epoch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not validates_by_clock(self):
            self._judge(epoch, logs)

    def _judge(self, epoch: int, logs: Any) -> None:
        if (value := self._monitor.read(logs)) is None:
            return
        report(self, epoch, self._monitor.describe(value, self.best))
        # As in Keras, the epoch in which the cooldown runs out counts again.
        self.cooldown_counter = max(0, self.cooldown_counter - 1)
        if self._monitor.beats(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self._cut(epoch)

    def _cut(self, epoch: int) -> None:
        groups = [group for one in self.model.optimizers.values() for group in one.param_groups]
        before = self.model.learning_rate
        above = [group for group in groups if float(group["lr"]) > self.min_lr]
        for group in above:
            set_group_rate(group, max(float(group["lr"]) * self.factor, self.min_lr))
        self.wait, self.cooldown_counter = 0, self.cooldown
        if above:
            now = self.model.learning_rate
            report(self, epoch, f"the learning rate is now {now:.3g}, down from {before:.3g}")

    def state_dict(self) -> dict[str, Any]:
        names = ("monitor", "best", "wait", "cooldown_counter")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("monitor", self.monitor) == self.monitor:
            vars(self).update({name: state[name] for name in self.state_dict() if name in state})


class LearningRateScheduler(Callback):
    """Set the learning rate before each epoch, from a function of the epoch.

    It sets `model.learning_rate`, so several parameter groups keep their proportions. It cannot be
    combined with a scheduler in `compile`. To change the rate after each update, use one of
    `kerastorch.schedules` instead.

    Args:
        schedule: A function that returns the new rate. It is called as `schedule(epoch, rate)`
            with the current rate, or as `schedule(epoch)` if it takes one argument. Epochs are
            counted from 0.
        verbose: 1 prints each new rate, and 0 nothing.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import LearningRateScheduler
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=0.1)
        >>> decay = LearningRateScheduler(lambda epoch, rate: rate if epoch < 2 else rate / 2)
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> model.fit(x, y, epochs=4, callbacks=[decay], verbose=0).history["learning_rate"]
        [0.1, 0.1, 0.05, 0.025]
    """

    changes_logs_or_data = False

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        if not callable(schedule):
            raise TypeError(
                f"schedule must be a function (epoch, rate) -> rate, but got {schedule!r}. "
                "Schedulers and kerastorch.schedules go to compile(scheduler=...)."
            )
        self.schedule, self.verbose = schedule, verbose

    def on_train_begin(self, logs: Any = None) -> None:
        _refuse_scheduler(self, unless_it_keeps_changes=False)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        arguments: tuple[Any, ...] = (epoch, self.model.learning_rate)
        try:
            inspect.signature(self.schedule).bind(*arguments)
        except TypeError:
            arguments = (epoch,)
        rate = self.schedule(*arguments)
        rate = rate.item() if hasattr(rate, "item") else rate
        check_number(f"What the schedule returns for epoch {epoch}", rate)
        self.model.learning_rate = rate
        report(self, epoch, f"the learning rate is {float(rate):.3g}")
