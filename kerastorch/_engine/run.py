"""`Run`: the state of one `fit`, from which it can be taken up again."""

import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from kerastorch._base.every import Every
from kerastorch._base.random import get_random_state, set_random_state
from kerastorch._data.batch import Batch, Source
from kerastorch._data.cursor import Cursor
from kerastorch._data.fingerprints import Fingerprint, fingerprint
from kerastorch._engine.clock import Clock
from kerastorch._engine.protocols import Hooks, Progress, Trainer
from kerastorch._engine.step import Step
from kerastorch._engine.tracker import Logs
from kerastorch.optimizers._groups import get_rate
from kerastorch.optimizers._scheduling import SchedulerDriver

_CLOCK = ("steps_before", "steps_settled", "validated", "validated_at", "ends_interval")


@dataclass
class Validation:
    step: Step
    source: Source
    steps: int | None
    prefix: str = "val_"


@dataclass
class Run:
    step: Step
    trainer: Trainer  # The step itself, or a compiled one round it.
    cursor: Cursor
    validations: list[Validation]
    validation_freq: Every | Container[int]  # Or the epochs, counted from 1.
    hooks: Hooks
    progress: Progress
    epochs: int
    epoch: int  # The one under way, or the next.
    max_steps: int | None = None
    repeats: bool = False  # Only `max_steps` ends the run, and `epochs` is a bound.
    batches_done: int = 0  # In that epoch.
    steps_before: int = 0  # Those of this fit's earlier epochs.
    steps_settled: int = 0  # Up to this step, all that was due has been done.
    ends_epoch: bool = False  # The epoch's batches are over.
    logs: Logs = field(default_factory=dict)  # Of the last finished epoch.
    validated: Logs = field(default_factory=dict)  # What the epoch's latest validation logged.
    validated_at: int | None = None  # The step of the latest validation.
    ends_interval: bool = False  # The running means start again before the next batch.
    arguments: dict[str, Any] = field(default_factory=dict)  # Those of `fit` that loggers record.
    timed: Callable[[str], AbstractContextManager[Any]] = nullcontext
    watched: Callable[[Iterator[Batch]], Iterator[Batch]] = iter
    before_next_batch: list[Callable[[], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.learner, self.model = self.step.learner, self.step.model
        self._workers = self.step.strategy.workers
        self.window = self.step.updater.accumulation_steps
        self.is_first_fit = self.learner.history is None
        self._fingerprints: dict[str, Fingerprint | None] = {}
        self._has_called = False
        self._begins_batches = self.hooks.listens("on_train_batch_begin")
        self._by_batch = self._begins_batches or self.hooks.listens("on_train_batch_end")
        self._batch: Any = None  # The one under way, if a hook is to see it.
        self.clock, freq = Clock(self._workers), self.validation_freq
        self.validation_alarm = self.clock.add(freq) if isinstance(freq, Every) else None

    @property
    def steps_done(self) -> int:
        """An epoch's last window may be short, and counts once it has been applied."""
        whole, rest = divmod(self.batches_done, self.window)
        return self.steps_before + whole + bool(rest and self.ends_epoch)

    def steps_left(self) -> int:
        return sys.maxsize if self.max_steps is None else self.max_steps - self.steps_done

    def is_over(self) -> bool:
        if self.batches_done:  # A resumed epoch has to be closed, whatever else holds.
            return False
        return self.epoch >= self.epochs or self.steps_left() <= 0 or self.should_stop()

    def may_be_endless(self) -> bool:
        """Say whether the run may be all one epoch, of a stream that does not end."""
        needs_no_end = self.max_steps is not None or self.epoch + 1 == self.epochs
        return needs_no_end and self.cursor.steps is None and not self.steps_before

    def end_interval(self) -> None:
        """Note that the running means were reported. Since step 1, they would lag ever more."""
        self.ends_interval = self.may_be_endless()

    def would_be_over(self, state: Mapping[str, Any]) -> bool:
        """Say whether a resume from this `state_dict` would leave nothing to train."""
        steps = state.get("clock", {}).get("steps_before", 0)
        is_done = state["epoch"] >= self.epochs or steps >= (self.max_steps or math.inf)
        return not state["batches_done"] and bool(is_done or state["stopped"])

    def sources(self) -> dict[str, Source]:
        """Return the training data under "", and each validation set under its prefix."""
        return {"": self.cursor.source, **{one.prefix: one.source for one in self.validations}}

    def fingerprint(self, name: str) -> Fingerprint | None:
        """Return that of one of the `sources`. First ask before a callback may rewrite it."""
        if name not in self._fingerprints:
            self._fingerprints[name] = fingerprint(self.sources()[name], self.learner.device)
        return self._fingerprints[name]

    def epoch_length(self) -> int | None:
        """Return the batches that this epoch will have, as far as one can tell."""
        if self.max_steps is None or (self.cursor.steps is None and self.steps_before):
            return self.cursor.steps
        left = (self.max_steps - self.steps_before) * self.window
        return min(left, self.cursor.steps or left)

    def batches(self) -> Iterator[Batch]:
        """Yield the rest of the epoch, or stop early if the model is told to."""
        # Without batch hooks, workers need not ask each other at every batch.
        may_stop = self._by_batch or self._workers.count == 1
        first, read = self.batches_done, self.step.tracker.local_results
        batches = self.watched(self.cursor.epoch(first))
        if self.hooks.listens("on_train_batch_end"):
            batches = map(self._hold, batches)
        for index, batch in enumerate(batches, first):
            if self._begins_batches:
                self.call("on_train_batch_begin", index, {})
            if self._has_called:  # A callback may have thawed or replaced a layer.
                self.step.updater.check_holds(self.learner.module)
                self._has_called = False
            yield batch
            self.progress.tick(index + 1, read)
            if may_stop and self.should_stop():
                return

    def _hold(self, batch: Batch) -> Batch:
        self._batch = batch
        return batch

    def batches_until_due(self) -> int:
        """Return how many batches may run before anything else has to."""
        if self._by_batch:
            return 1
        steps = min(self.steps_left(), self.clock.steps_until_due(self.steps_done))
        until = steps * self.window - self.batches_done % self.window
        return max(1, min(until, (self.cursor.steps or sys.maxsize) - self.batches_done))

    def end_batches(self) -> None:
        if self.hooks.listens("on_train_batch_end"):
            index, batch, self._batch = self.batches_done - 1, self._batch, None
            self.hooks.end_batch("on_train_batch_end", index, self.step.tracker, batch)
            self.keep_training()

    def is_between_steps(self) -> bool:
        """Say whether a step has just ended, other than the epoch's last, which closes it."""
        is_last = self.batches_done == self.cursor.steps or self.steps_left() <= 0
        is_new = self.steps_done > self.steps_settled and not self.batches_done % self.window
        return is_new and not is_last

    def call(self, hook: str, *arguments: Any) -> None:
        """Call the callbacks, and go on in training mode whatever they did to the module."""
        self.hooks.call(hook, *arguments)
        self.keep_training()

    def keep_training(self, wake_all: bool = False) -> None:
        self._has_called = True
        self.learner.lock.exclusive(self.learner.keep_training, wake_all)

    def last_rate(self) -> float:
        updater = self.step.updater
        used = updater.rate_used
        return get_rate(updater.optimizers[updater.names[0]]) if used is None else used

    def should_stop(self) -> bool:
        return self._workers.any(bool(self.model.stop_training))

    def _length(self, driver: SchedulerDriver, epochs: int, max_steps: int | None) -> int | None:
        """Return how often a schedule will move from this epoch to an end, if that is known."""
        each, ahead = math.ceil((self.cursor.steps or 0) / self.window), epochs - self.epoch
        left = None if max_steps is None else max_steps - self.steps_before
        if driver.per_update:
            return min(ahead * each, sys.maxsize if left is None else left) if each else left
        if left is not None and each:
            return min(ahead, math.ceil(left / each))
        return None if self.repeats else ahead

    def begin_schedules(self) -> None:
        """Call it while the learner still has the history of the fit before."""
        updater, last = self.step.updater, self.learner.history
        goes_on = updater.counters.epochs_done and last and last.epoch[-1:] == [self.epoch - 1]
        for driver in updater.drivers.values():
            each = math.ceil((self.cursor.steps or 0) / self.window) if driver.per_update else 1
            ahead = self._length(driver, self.epochs, self.max_steps)
            if ahead is None:
                driver.begin(None if self.epoch else 0, None)
            else:
                # Earlier epochs may have had other lengths, as with partial_fit.
                counts = goes_on or (self.epoch and not each)
                done = driver.steps_done if counts else self.epoch * each
                driver.begin(done, done + ahead)

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the run. Every worker must call it, and each gets the same."""
        own = {"random": get_random_state(self.learner.device), "feed": self.cursor.state_dict()}
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "epochs": self.epochs,
            "max_steps": self.max_steps,
            "clock": {name: getattr(self, name) for name in _CLOCK},
            "steps": self.cursor.steps,
            "validation_taken": {one.prefix: one.source.taken for one in self.validations},
            "stopped": self.model.stop_training,
            "logs": self.logs,
            "step": self.trainer.state_dict(),
            "scoreboard": self.step.tracker.state_dict() if self.batches_done else None,
            "device": self.learner.device.type,
            "callbacks": self.hooks.state_dict(),
            "workers": self._workers.gather(own),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it from `on_train_begin` or `on_epoch_begin`, once the learner is restored."""
        device, rank, everyones = self.learner.device, self._workers.rank, state["workers"]
        if state["batches_done"] and state["steps"] != self.cursor.steps:
            raise ValueError(
                f"The backup is from the middle of an epoch of {state['steps']} batches, "
                f"but epochs now have {self.cursor.steps}. Use the same data and batch size, or "
                "delete the backup to start again."
            )
        each = math.ceil((state["steps"] or 0) / self.window)
        clock = state.get("clock", {"steps_before": state["epoch"] * each})
        reached = clock["steps_before"] + math.ceil(state["batches_done"] / self.window)
        if self.max_steps is not None and reached > self.max_steps:
            raise ValueError(
                f"The backup is from step {reached}, past max_steps={self.max_steps}. Raise that, "
                "or delete the backup to start again."
            )
        vars(self).update(clock)
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
        self.logs, self.model.stop_training = dict(state["logs"]), state["stopped"]
        self.trainer.load_state_dict(state["step"])
        for driver in self.step.updater.drivers.values():
            then = self._length(driver, state["epochs"], state.get("max_steps"))
            now = self._length(driver, self.epochs, self.max_steps)
            if then is not None and now is not None and now != then:
                driver.lengthen(now - then)
        if state["scoreboard"] is not None:
            # What was beside a model on the CPU follows it. Else each tensor is back where it was.
            follows = device if state.get("device", "cpu") == "cpu" else None
            self.step.tracker.load_state_dict(state["scoreboard"], follows)
        self.hooks.load_state_dict(state["callbacks"])
        for one in self.validations:
            one.source.catch_up(state.get("validation_taken", {}).get(one.prefix, 0))
        own = everyones[rank if rank < len(everyones) else 0]
        self.cursor.load_state_dict(own["feed"])
        if rank < len(everyones):
            set_random_state(own["random"], device)
        self.keep_training(wake_all=True)
