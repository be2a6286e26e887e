"""The state of one `fit`, from which it can be taken up again."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kerastorch._data.batch import Source
from kerastorch._data.feed import Feed
from kerastorch._loops.display import Display
from kerastorch._modes import set_mode
from kerastorch._optimizers.scheduling import Scheduling
from kerastorch._random import get_random_state, set_random_state
from kerastorch._steps.eager import Step
from kerastorch._steps.scoreboard import Logs
from kerastorch.callbacks._base import Callback
from kerastorch.callbacks._list import CallbackList, overrides

if TYPE_CHECKING:
    from kerastorch._model import Model


@dataclass
class Validation:
    step: Step
    source: Source
    steps: int | None
    epochs: Container[int]  # Counted from 1.


@dataclass
class Run:
    model: "Model"
    step: Step
    feed: Feed
    validation: Validation | None
    callbacks: CallbackList
    display: Display
    epochs: int
    epoch: int  # The one under way, or the next.
    batches_done: int = 0  # In that epoch.
    logs: Logs = field(default_factory=dict)  # Of the last finished epoch.

    def directions(self) -> dict[str, str | None]:
        """Return the log keys that are known in advance, each with what is better for it."""
        objective = self.step.objective
        keys: dict[str, str | None] = dict.fromkeys(["loss", *objective.loss_keys()], "min")
        keys.update({tracked.key: tracked.metric.direction for tracked in objective.metrics})
        if self.validation is not None:
            keys.update({f"val_{key}": direction for key, direction in keys.items()})
        return {**keys, "learning_rate": None}

    def keys_are_final(self, callback: Callback) -> bool:
        """Say whether nothing can add a log key before `callback` sees the logs."""
        steps = [self.step, *([self.validation.step] if self.validation else [])]
        if any(step.custom for step in steps):
            return False
        if not all(tracked.metric._mergeable for tracked in self.step.objective.metrics):
            return False  # Such a metric may give a dict.
        for other in self.callbacks.callbacks:
            is_ours = type(other).__module__.startswith("kerastorch.")
            for hook in ("on_epoch_end", "on_test_end"):
                if overrides(other, hook) and (not is_ours or hook in vars(other)):
                    return False
            if other is callback:
                break
        return True

    def _steps_an_epoch(self, scheduling: Scheduling) -> int | None:
        if not scheduling.per_update:
            return 1
        batches = self.feed.steps
        return None if batches is None else math.ceil(batches / self.step.updater.length)

    def begin_schedules(self) -> None:
        """Call it while the model still has the history of the fit before."""
        updater, last = self.step.updater, self.model.history
        goes_on = updater.progress.epochs_done and last and last.epoch[-1:] == [self.epoch - 1]
        for scheduling in updater.schedulings.values():
            each = self._steps_an_epoch(scheduling)
            if each is None:
                scheduling.begin(None if self.epoch else 0, None)
            else:
                # Earlier epochs may have had other lengths, as with partial_fit.
                done = scheduling.steps_done if goes_on else self.epoch * each
                scheduling.begin(done, done + (self.epochs - self.epoch) * each)

    def can_pause(self) -> bool:
        """Say whether `state_dict` is complete now. Half-accumulated gradients are not in it."""
        return self.step.updater.is_between_updates()

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the run. Every worker must call it, and each gets the same."""
        own = {"random": get_random_state(self.model.device), "feed": self.feed.state_dict()}
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "epochs": self.epochs,
            "steps": self.feed.steps,
            "stopped": self.model.stop_training,
            "logs": self.logs,
            "step": self.step.state_dict(),
            "scoreboard": self.step.scoreboard.state_dict() if self.batches_done else None,
            "callbacks": [
                [type(one).__name__, one.state_dict()] for one in self.callbacks.callbacks
            ],
            "workers": self.step.workers.gather(own),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it from `on_train_begin` or `on_epoch_begin`, once the model itself is restored."""
        model, step = self.model, self.step
        if state["batches_done"] and state["steps"] != self.feed.steps:
            raise ValueError(
                f"The backup is from the middle of an epoch of {state['steps']} batches, "
                f"but epochs now have {self.feed.steps}. Use the same data and batch size, or "
                "delete the backup to start again."
            )
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
        self.logs, model.stop_training = dict(state["logs"]), state["stopped"]
        step.load_state_dict(state["step"])
        for scheduling in step.updater.schedulings.values():
            if more := (self.epochs - state["epochs"]) * (self._steps_an_epoch(scheduling) or 0):
                scheduling.lengthen(more)
        if state["scoreboard"] is not None:
            step.scoreboard.load_state_dict(state["scoreboard"], model.device)
        saved = list(state["callbacks"])
        for callback in self.callbacks.callbacks:
            names = [name for name, _ in saved]
            if type(callback).__name__ in names:
                callback.load_state_dict(saved.pop(names.index(type(callback).__name__))[1])
        rank, everyones = step.workers.rank, state["workers"]
        own = everyones[rank if rank < len(everyones) else 0]
        self.feed.load_state_dict(own["feed"])
        if rank < len(everyones):
            set_random_state(own["random"], model.device)
        set_mode(model.module, True, model._state.frozen)
