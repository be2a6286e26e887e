"""`Run`: the state of one `fit`, from which it can be taken up again."""

import math
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from kerastorch._base.random import get_random_state, set_random_state
from kerastorch._data.batch import Batch, Source
from kerastorch._data.cursor import Cursor
from kerastorch._engine.modes import keep_training
from kerastorch._engine.protocols import Hooks, Progress, Trainer
from kerastorch._engine.step import Step
from kerastorch._engine.tracker import Logs
from kerastorch.optimizers._scheduling import Scheduling


@dataclass
class Validation:
    step: Step
    source: Source
    steps: int | None
    epochs: Container[int]  # Counted from 1.


@dataclass
class Run:
    step: Step
    trainer: Trainer  # The step itself, or a compiled one round it.
    cursor: Cursor
    validation: Validation | None
    hooks: Hooks
    progress: Progress
    epochs: int
    epoch: int  # The one under way, or the next.
    batches_done: int = 0  # In that epoch.
    logs: Logs = field(default_factory=dict)  # Of the last finished epoch.

    def __post_init__(self) -> None:
        self.learner, self.model = self.step.learner, self.step.model
        self._workers = self.step.strategy.workers
        self._begins_batches = self.hooks.listens("on_train_batch_begin")
        self._by_batch = self._begins_batches or self.hooks.listens("on_train_batch_end")

    def batches(self) -> Iterator[Batch]:
        """Yield the rest of the epoch, or stop early if the model is told to."""
        # Without batch hooks, workers need not ask each other at every batch.
        may_stop = self._by_batch or self._workers.count == 1
        first, read = self.batches_done, self.step.tracker.own_results
        for index, batch in enumerate(self.cursor.epoch(first), first):
            if self._begins_batches:
                self.call("on_train_batch_begin", index, {})
            if self._by_batch or index == first:  # A callback may have thawed or replaced a layer.
                self.step.updater.check_holds(self.learner.module)
            yield batch
            self.progress.tick(index + 1, read)
            if may_stop and self.should_stop():
                return

    def batches_until_due(self) -> int:
        """Return how many batches may run before anything else has to."""
        if self._by_batch:
            return 1
        return max(1, (self.cursor.steps or sys.maxsize) - self.batches_done)

    def do_what_is_due(self) -> None:
        if self.hooks.listens("on_train_batch_end"):
            self.hooks.end_batch("on_train_batch_end", self.batches_done - 1, self.step.tracker)
            self._keep_training()

    def call(self, hook: str, *arguments: Any) -> None:
        """Call the callbacks, and go on in training mode whatever they did to the module."""
        self.hooks.call(hook, *arguments)
        self._keep_training()

    def _keep_training(self, wake_all: bool = False) -> None:
        self.learner.turns.alone(keep_training, self.learner.module, self.learner.frozen, wake_all)

    def should_stop(self) -> bool:
        return self._workers.any(bool(self.model.stop_training))

    def _steps_an_epoch(self, scheduling: Scheduling) -> int | None:
        if not scheduling.per_update:
            return 1
        batches, window = self.cursor.steps, self.step.updater.accumulation_steps
        return None if batches is None else math.ceil(batches / window)

    def begin_schedules(self) -> None:
        """Call it while the learner still has the history of the fit before."""
        updater, last = self.step.updater, self.learner.history
        goes_on = updater.counters.epochs_done and last and last.epoch[-1:] == [self.epoch - 1]
        for scheduling in updater.schedulings.values():
            each = self._steps_an_epoch(scheduling)
            if each is None:
                scheduling.begin(None if self.epoch else 0, None)
            else:
                # Earlier epochs may have had other lengths, as with partial_fit.
                done = scheduling.steps_done if goes_on else self.epoch * each
                scheduling.begin(done, done + (self.epochs - self.epoch) * each)

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the run. Every worker must call it, and each gets the same."""
        own = {"random": get_random_state(self.learner.device), "feed": self.cursor.state_dict()}
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "epochs": self.epochs,
            "steps": self.cursor.steps,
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
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
        self.logs, self.model.stop_training = dict(state["logs"]), state["stopped"]
        self.trainer.load_state_dict(state["step"])
        for scheduling in self.step.updater.schedulings.values():
            if more := (self.epochs - state["epochs"]) * (self._steps_an_epoch(scheduling) or 0):
                scheduling.lengthen(more)
        if state["scoreboard"] is not None:
            # What was beside a model on the CPU follows it. Else each tensor is back where it was.
            follows = device if state.get("device", "cpu") == "cpu" else None
            self.step.tracker.load_state_dict(state["scoreboard"], follows)
        self.hooks.load_state_dict(state["callbacks"])
        own = everyones[rank if rank < len(everyones) else 0]
        self.cursor.load_state_dict(own["feed"])
        if rank < len(everyones):
            set_random_state(own["random"], device)
        self._keep_training(wake_all=True)
