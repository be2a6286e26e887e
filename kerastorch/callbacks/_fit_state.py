"""What a callback can know of the training, and do to it, besides calling the model."""

import math
import zlib
from collections.abc import Callable, Container
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader

from kerastorch._base.every import Every
from kerastorch._base.files import PathLike, as_path
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._data.batch import Batch
from kerastorch._devices.shards import is_sharded
from kerastorch._engine.learner import Learner
from kerastorch._engine.run import Run
from kerastorch._saving import Backups, SavedModel, read_note, save_model, save_weights
from kerastorch._saving.gate import non_finite
from kerastorch._saving.snapshot import describe_loss
from kerastorch.callbacks._stopwatch import Stopwatch

T = TypeVar("T")


class FitState:
    """A callback's `self.fit_state`, for the length of a call. Nothing is worked out unless read.

    In `evaluate` and `predict`, what belongs to one fit is there only if `is_fitting`.
    """

    def __init__(self, model: object, learner: Learner) -> None:
        self._subject, self._learner = SavedModel(model, learner), learner
        self._non_finite: set[str] | None = None  # The weights that were so from the start.
        self._had_finite_loss = self._is_abandoned = False
        self._ended: tuple[Batch, Any] | None = None  # With its outputs, during a batch-end hook.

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
    def step(self) -> int:
        """How many steps this fit has done, across resumes. Accumulated batches make one step."""
        return self._run.steps_done

    @property
    def max_steps(self) -> int | None:
        return self._run.max_steps

    @property
    def ends_epoch(self) -> bool:
        """Whether the epoch's batches are over, so that `on_epoch_end` is next or under way."""
        return self._run.ends_epoch

    @property
    def batch_loss(self) -> float | None:
        """The loss of this worker's latest batch, or `None` before the epoch's first."""
        latest = self._run.step.tracker.latest.get("loss")
        return None if latest is None else float(latest[0])

    @property
    def inputs(self) -> Any:
        """In a batch-end hook, this worker's inputs of that batch, as the step got them."""
        return self._ended_batch("inputs")[0].x

    @property
    def targets(self) -> Any:
        """In a batch-end hook, that batch's targets as the step got them, or `None`."""
        return self._ended_batch("targets")[0].y

    @property
    def outputs(self) -> Any:
        """In a batch-end hook, the module's output for that batch, from before the update.

        It has no gradient. In `predict` it is `logs["outputs"]`.
        """
        if (outputs := self._ended_batch("outputs")[1]) is None:
            raise RuntimeError(
                "fit_state.outputs is the y_pred that a step passes to compute_loss or "
                "compute_metrics, but this step passed none. Call self.compute_metrics(x, y, "
                "y_pred) in it, or keep what the callback needs in an attribute of the model."
            )
        has_graph = any(getattr(one, "requires_grad", False) for one in leaves(outputs))
        return map_tensors(Tensor.detach, outputs) if has_graph else outputs

    def _ended_batch(self, name: str) -> tuple[Batch, Any]:
        if self._ended is None:
            raise RuntimeError(
                f"fit_state.{name} is known only in on_train_batch_end and on_test_batch_end, and "
                "with one worker in on_predict_batch_end. Read it there, and keep what you need."
            )
        return self._ended

    @property
    def gradient_norm(self) -> float | None:
        """That of the latest update, before any clipping, or `None` if there was none."""
        updater = self._run.step.updater
        updater.is_watched = True
        return updater.gradient_norm()

    def read_logs(self) -> dict[str, Any]:
        """Return the epoch's running means, the rate, and any validation of this very step.

        All workers must make the call.
        """
        run = self._run
        validated = run.validated if run.validated_at == run.steps_done else {}
        return {**run.step.tracker.results(), **validated, "learning_rate": run.last_rate()}

    def end_interval(self) -> None:
        """Say that the running means were logged. On an endless stream they then start again.

        All workers must make the call.
        """
        self._run.end_interval()

    def call_every(self, every: Every, function: Callable[[], None]) -> None:
        """From `on_train_begin`: have `function` called so often, after any validation of a step.

        Unlike a batch hook, it costs the steps in between nothing.
        """
        if not isinstance(every, Every):
            raise TypeError(f"call_every takes one such as Every(steps=50), but got {every!r}.")
        self._run.clock.add(every, function)

    def call_before_next_batch(self, function: Callable[[], None]) -> None:
        """Have `function` called once, when the callbacks are done and training goes on."""
        self._run.before_next_batch.append(function)

    def watch_for_divergence(self) -> None:
        """From `on_train_begin`: get ready for `has_diverged`. Any number of callbacks may."""
        if self._note_start not in self._run.before_next_batch:
            self.call_before_next_batch(self._note_start)  # By then a backup has been restored.

    def _note_start(self) -> None:
        self._non_finite, self._had_finite_loss = non_finite(self._learner.module), self.step > 0

    def has_diverged(self, *, by_loss: bool = True) -> bool:
        """Say whether training has made a weight NaN or infinite. If `is_sharded`, all must ask.

        Args:
            by_loss: Also count this worker's latest loss, where that has ceased to be finite.
                Weights can be finite, and yet so large that every output overflows.
        """
        if self._non_finite is None:
            return False
        loss = self.batch_loss if by_loss else None
        is_lost = loss is not None and not math.isfinite(loss)
        self._had_finite_loss |= loss is not None and not is_lost
        # Under loss scaling, a batch that overflows is skipped, and training goes on.
        is_news = self._had_finite_loss and not any(self._run.step.updater.scalers.values())
        is_lost &= is_news or bool(self._run.model.stop_training)
        is_lost = any(self.gather(is_lost)) if self.is_sharded else is_lost
        return bool(non_finite(self._learner.module) - self._non_finite) or is_lost

    def basis_of(self, key: str) -> str | None:
        """Return a text that is equal in two runs only if their values of a log key compare.

        It stands for the loss and the data that the value is over, and is `None` for a stream.
        """
        run, setup = self._run, self._learner.compiled()
        names = [name for name in run.sources() if name and key.startswith(name)]
        found = [run.fingerprint(name) for name in sorted(names, key=len)[-1:] or run.sources()]
        checksums = [one and one["checksum"] for one in found]
        steps = [one.steps for one in run.validations if one.prefix in names]
        smoothing = setup.settings.label_smoothing
        loss = [describe_loss(self._subject), setup.objective.weights(), smoothing]
        basis = repr([checksums, steps, loss if key.endswith("loss") else None])
        return None if None in checksums else f"{zlib.crc32(basis.encode()):08x}"

    def pause(self) -> None:
        """Write a backup at the end of this step, and return from `fit` with `history.paused`."""
        if not self.can_pause:
            raise RuntimeError(
                "pause() needs a backup to go on from. Add BackupAndRestore('backup') to the "
                "callbacks, or set model.stop_training to end the run for good."
            )
        self._run.clock.pause_asked = True

    def abandon(self) -> None:
        """Stop training for good: even if it has diverged, its backup is not kept for a rerun."""
        self._is_abandoned = self._run.model.stop_training = True

    @property
    def is_abandoned(self) -> bool:
        return self._is_abandoned

    @property
    def can_pause(self) -> bool:
        return bool(self._run.clock.back_up)

    def call_at_pause(self, back_up: Callable[[], None]) -> None:
        """From `on_train_begin`: let the run pause, and name what then writes the backup."""
        self._run.clock.back_up.append(back_up)

    def start_stopwatch(self) -> Callable[[], dict[str, float]]:
        """From `on_train_begin`: return a function that gives the seconds so far, by their use."""
        return Stopwatch(self._run).read

    @property
    def loaders(self) -> list[DataLoader[Any]]:
        """The `DataLoader`s that this fit reads itself, those that it has built among them."""
        sources = (self._run.cursor.source, *(one.source for one in self._run.validations))
        found = (getattr(source, "data", None) for source in sources)
        return [loader for loader in found if isinstance(loader, DataLoader)]

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `compile`."""
        return dict(vars(self._learner.compiled().settings))

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of `fit` that shape the training, with the `batch_size` in force."""
        return dict(self._run.arguments)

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
        drivers = self._learner.compiled().updater.drivers.values()
        return [(one.scheduler, one.keeps_changes) for one in drivers]

    @property
    def callbacks(self) -> list[Any]:
        """Those of this fit, in the order in which they are called."""
        return list(self._run.hooks.callbacks)  # type: ignore[attr-defined]

    @property
    def has_validation(self) -> bool:
        return bool(self._run.validations)

    @property
    def validation_freq(self) -> Every | Container[int]:
        """An `Every`, or the epochs that are validated, counted from 1."""
        return self._run.validation_freq

    @property
    def validated_step(self) -> int | None:
        """The step of the latest validation."""
        return self._run.validated_at

    def validates(self, epoch: int) -> bool:
        """Say whether this epoch, counted from 0, is due a validation. Under `Every`, any is."""
        run, freq = self._run, self.validation_freq
        is_open = isinstance(freq, Every) or run.max_steps is not None
        return self.has_validation and (is_open or epoch + 1 in freq)  # type: ignore[operator]

    @property
    def log_keys(self) -> dict[str, str | None]:
        """The keys that are known in advance, each with whether "min" or "max" is better."""
        keys: dict[str, str | None] = dict(self._run.step.log_keys())
        for one in self._run.validations:
            keys.update({one.prefix + key: way for key, way in one.step.log_keys().items()})
        return {**keys, "learning_rate": None}

    @property
    def absent_keys(self) -> list[str]:
        """The losses that validation cannot log, since the module gives none in eval mode."""
        return [
            f"{one.prefix}loss" for one in self._run.validations if not one.step.options.has_loss
        ]

    def sees_only_log_keys(self, callback: object) -> bool:
        """Say whether nothing can add to `log_keys` before `callback` gets an epoch's logs."""
        run = self._run
        steps = [run.step, *(one.step for one in run.validations)]
        added = run.hooks.may_change_logs(callback)  # type: ignore[attr-defined]
        return all(step.knows_keys() for step in steps) and not added

    @property
    def is_sharded(self) -> bool:
        """If so, every worker must take part in running or saving the model."""
        return is_sharded(self._learner.module)

    def gather(self, value: T) -> list[T]:
        """Return every worker's `value`, by rank. All of them must make the call."""
        return self._learner.strategy.workers.gather(value)

    def change_weights(self, change: Callable[[], None]) -> None:
        """Call `change` while no other thread predicts. Every worker gets worker 0's buffers."""
        self._learner.lock.exclusive(change)
        self._learner.strategy.synchronize(self.modules.values(), parameters=False)

    def save(
        self,
        path: PathLike,
        weights_only: bool = False,
        note: Any = None,
        *,
        trainable_only: bool = False,
    ) -> None:
        """Save from this worker alone, or if `is_sharded` from all, of which worker 0 writes.

        The file also keeps the plain data `note`. Weights that have diverged do not replace
        finite ones: that is a `ValueError`.
        """
        learner, only = self._learner, trainable_only
        with learner.gathered(state=not (weights_only or only)):
            if learner.strategy.workers.rank > 0 and self.is_sharded:
                return
            if weights_only or only:
                save_weights(learner, path, note, trainable_only=only)
            else:
                save_model(self._subject, path, note)

    def read_note(self, path: PathLike) -> Any:
        """Return the note that a file was saved with, or `None`."""
        return read_note(as_path(path))

    def open_backups(self) -> Backups:
        """Return what writes and restores backups of this fit. Call it from `on_train_begin`."""
        return Backups(self._subject, self._run)
