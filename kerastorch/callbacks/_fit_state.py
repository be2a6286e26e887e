"""What a callback can know of the training, and do to it, besides calling the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from kerastorch._engine.learner import Learner
from kerastorch._engine.run import Run
from kerastorch._saving import Backups, Subject, read_note, save_model, save_weights

T = TypeVar("T")


class FitState:
    """A callback's `self.fit_state`, for the length of a call. Nothing is worked out unless read.

    In `evaluate` and `predict`, what belongs to one fit is there only if `is_fitting`.
    """

    def __init__(self, model: object, learner: Learner) -> None:
        self._subject, self._learner = Subject(model, learner), learner

    @property
    def _run(self) -> Run:
        if not isinstance(run := self._learner.run, Run):
            raise RuntimeError("This is known only during fit(). Ask fit_state.is_fitting first.")
        return run

    @property
    def is_fitting(self) -> bool:
        return self._learner.run is not None

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 0. In `on_epoch_end` it is the next one."""
        return self._run.epoch

    @property
    def batch(self) -> int:
        """How many batches of that epoch are done."""
        return self._run.batches_done

    @property
    def total_batches(self) -> int:
        """Trained on since `compile`, over all fits and restarts."""
        return self._learner.compiled().updater.counters.batches_done

    @property
    def total_updates(self) -> int:
        """Fewer than `total_batches` when gradients accumulate or overflow."""
        return self._learner.compiled().updater.updates_done()

    @property
    def last_learning_rate(self) -> float | None:
        """That of the epoch's latest update. `model.learning_rate` is that of the next."""
        return self._learner.compiled().updater.rate_used

    @property
    def training_id(self) -> str:
        """Names this training. It survives saving and loading, and `compile` starts a new one."""
        return self._learner.training_id

    @property
    def modules(self) -> dict[str, nn.Module]:
        """All that is trained: the module under "", and each loss that is one under its log key."""
        return self._learner.modules()

    @property
    def schedulers(self) -> list[tuple[Any, bool]]:
        """Each scheduler, and whether a rate that a callback sets outlasts its next step."""
        schedulings = self._learner.compiled().updater.schedulings.values()
        return [(one.scheduler, one.keeps_changes) for one in schedulings]

    @property
    def callbacks(self) -> list[Any]:
        """Those of this fit, in the order in which they are called."""
        return list(self._run.hooks.callbacks)  # type: ignore[attr-defined]

    @property
    def has_validation(self) -> bool:
        return self._run.validation is not None

    def validates(self, epoch: int) -> bool:
        """Say whether validation follows this epoch, counted from 0."""
        return self._run.validation is not None and epoch + 1 in self._run.validation.epochs

    @property
    def log_keys(self) -> dict[str, str | None]:
        """The keys that are known in advance, each with whether "min" or "max" is better."""
        objective = self._run.step.objective
        keys: dict[str, str | None] = dict.fromkeys(["loss", *objective.loss_keys()], "min")
        keys.update({tracked.key: tracked.metric.direction for tracked in objective.metrics})
        if self.has_validation:
            keys.update({f"val_{key}": direction for key, direction in keys.items()})
        return {**keys, "learning_rate": None}

    def sees_only_log_keys(self, callback: object) -> bool:
        """Say whether nothing can add to `log_keys` before `callback` gets an epoch's logs."""
        run = self._run
        steps = [run.step, *([run.validation.step] if run.validation else [])]
        # Another metric than ours may give a dict.
        known = all(tracked.metric._mergeable for tracked in run.step.objective.metrics)
        added = run.hooks.may_change_logs(callback)  # type: ignore[attr-defined]
        return known and all(step.is_default for step in steps) and not added

    def gather(self, value: T) -> list[T]:
        """Return every worker's `value`, by rank. All of them must make the call."""
        return self._learner.strategy.workers.gather(value)

    def change_weights(self, change: Callable[[], None]) -> None:
        """Call `change` while no other thread predicts. Every worker gets worker 0's buffers."""
        self._learner.turns.alone(change)
        self._learner.strategy.synchronize(self.modules.values(), parameters=False)

    def save(self, path: Path, weights_only: bool = False, note: Any = None) -> None:
        """Save from this worker alone. An HDF5 file also keeps the plain data `note`."""
        if weights_only:
            save_weights(self._learner.module, path, note)
        else:
            save_model(self._subject, path, note)

    def read_note(self, path: Path) -> Any:
        """Return the note that a file was saved with, or `None`."""
        return read_note(path)

    def open_backups(self) -> Backups:
        """Return what writes and restores backups of this fit. Call it from `on_train_begin`."""
        return Backups(self._subject, self._run)
