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
    """The state of the current call, which a callback reads as `self.fit_state`.

    The built-in callbacks use nothing else, so yours can do whatever they do. A value is computed
    only when you read it. In a plain `evaluate` or `predict`, `is_fitting` is `False`, and reading
    something that belongs to a fit, such as `step`, raises a `RuntimeError`.

    In the three batch-end hooks, `inputs`, `targets` and `outputs` are the tensors that the step
    used on this worker: on the device, and after any preprocessor. They are not copied, and are not
    kept after the hook.

    The model creates this object at the start of each call, so you never construct one yourself.

    Example:
        >>> import torch, kerastorch as kt
        >>> class CountSamples(kt.callbacks.Callback):
        ...     seen = 0
        ...
        ...     def on_train_batch_end(self, batch, logs=None):
        ...         self.seen += len(self.fit_state.inputs)
        ...
        ...     def on_epoch_end(self, epoch, logs=None):
        ...         print(f"step {self.fit_state.step}: {self.seen} samples")
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(50, 4), torch.randn(50, 1)
        >>> history = model.fit(x, y, epochs=2, callbacks=[CountSamples()], verbose=0)
        step 2: 50 samples
        step 4: 100 samples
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
        """Whether a `fit` is in progress. It is `True` during that fit's validation too."""
        return self._learner.run is not None

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0. In `on_epoch_end` it is already the next one."""
        return self._run.epoch

    @property
    def batch(self) -> int:
        """The number of batches done in the current epoch. In `on_epoch_end` it is 0 again."""
        return self._run.batches_done

    @property
    def step(self) -> int:
        """The number of steps that this fit has done, including those before a resume.

        A step is one batch, or with gradient accumulation, the batches of one update.
        """
        return self._run.steps_done

    @property
    def max_steps(self) -> int | None:
        """The `max_steps` argument of `fit`, or `None` if it was not given."""
        return self._run.max_steps

    @property
    def ends_epoch(self) -> bool:
        """Whether the epoch's batches are done, so that `on_epoch_end` is running or comes next."""
        return self._run.ends_epoch

    @property
    def batch_loss(self) -> float | None:
        """The loss of this worker's latest batch alone, or `None` before the epoch's first."""
        latest = self._run.step.tracker.latest.get("loss")
        return None if latest is None else float(latest[0])

    @property
    def inputs(self) -> Any:
        """In a batch-end hook, the inputs of that batch.

        In `predict` with several workers, `inputs`, `targets` and `outputs` are not available.
        """
        return self._ended_batch("inputs")[0].x

    @property
    def targets(self) -> Any:
        """In a batch-end hook, the targets of that batch, or `None` if it has none."""
        return self._ended_batch("targets")[0].y

    @property
    def outputs(self) -> Any:
        """In a batch-end hook, the module's output for that batch, from before the update.

        It is detached from the graph. A custom step provides it by passing it to `compute_loss` or
        `compute_metrics`. In `predict`, it is the same as `logs["outputs"]`. With `jit_compile`,
        any batch-end hook of yours makes the compiled step return its outputs, read or not.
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
        """The global gradient norm of the latest update, before clipping, or `None` before one."""
        updater = self._run.step.updater
        updater.is_watched = True
        return updater.gradient_norm()

    def read_logs(self) -> dict[str, Any]:
        """Return the logs as they stand now. With several workers, all must call it.

        Returns:
            The epoch's running means and `learning_rate`, with the `val_` keys if this very step
            was validated.
        """
        run = self._run
        validated = run.validated if run.validated_at == run.steps_done else {}
        return {**run.step.tracker.results(), **validated, "learning_rate": run.last_rate()}

    def end_interval(self) -> None:
        """Declare that you have logged the running means. With several workers, all must call it.

        If the run is one long epoch of a stream, the means then start again, so that they follow
        the recent steps. In any other run it has no effect.
        """
        self._run.end_interval()

    def call_every(self, every: Every, function: Callable[[], None]) -> None:
        """Have a function called at regular intervals in this fit. Call it in `on_train_begin`.

        The function runs at the end of a step, after any validation of that step. Unlike a batch
        hook, it does not slow the steps in between.

        Args:
            every: The interval, such as `Every(steps=50)` or `Every(minutes=5)`.
            function: A function that takes no arguments.
        """
        if not isinstance(every, Every):
            raise TypeError(f"call_every takes one such as Every(steps=50), but got {every!r}.")
        self._run.clock.add(every, function)

    def call_before_next_batch(self, function: Callable[[], None]) -> None:
        """Have a function called once, just before the next training batch.

        Args:
            function: A function that takes no arguments. It is not called if training ends first.
        """
        self._run.before_next_batch.append(function)

    def watch_for_divergence(self) -> None:
        """Start the tracking that `has_diverged` needs. Call it in `on_train_begin`."""
        if self._note_start not in self._run.before_next_batch:
            self.call_before_next_batch(self._note_start)  # By then a backup has been restored.

    def _note_start(self) -> None:
        self._non_finite, self._had_finite_loss = non_finite(self._learner.module), self.step > 0

    def has_diverged(self, *, by_loss: bool = True) -> bool:
        """Return whether training has made a weight or the loss NaN or infinite.

        It is always `False` unless `watch_for_divergence` was called. Weights that were not finite
        at the start, such as a mask, do not count. If `is_sharded`, all workers must call it.

        Args:
            by_loss: Whether to consider this worker's latest loss as well as the weights. Weights
                can be finite, and yet so large that every output overflows.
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
        """Return a fingerprint of the data and the loss on which a logged value is computed.

        Use it to decide whether scores from two runs can be compared.

        Args:
            key: A log key, such as `"val_loss"`.

        Returns:
            A string that two runs share only if they compute that key on the same data and, for a
            loss, with the same loss function. `None` if the data cannot be identified, as for a
            stream.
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
        """Write a backup at the end of this step, and make `fit` return with `history.paused` set.

        It needs a `BackupAndRestore` among the callbacks. Running the script again continues the
        fit. With several workers, the pause may come up to 32 steps later.
        """
        if not self.can_pause:
            raise RuntimeError(
                "pause() needs a backup to go on from. Add BackupAndRestore('backup') to the "
                "callbacks, or set model.stop_training to end the run for good."
            )
        self._run.clock.pause_asked = True

    def abandon(self) -> None:
        """Stop training for good, so that the backup is removed even if the run has diverged."""
        self._is_abandoned = self._run.model.stop_training = True

    @property
    def is_abandoned(self) -> bool:
        """Whether a callback has called `abandon`."""
        return self._is_abandoned

    @property
    def can_pause(self) -> bool:
        """Whether `pause` is possible, which it is once a `BackupAndRestore` has begun."""
        return bool(self._run.clock.back_up)

    def call_at_pause(self, back_up: Callable[[], None]) -> None:
        """Allow this run to pause, for a backup callback of your own. Call it in `on_train_begin`.

        Args:
            back_up: A function without arguments that writes the backup when the run pauses.
        """
        self._run.clock.back_up.append(back_up)

    def start_stopwatch(self) -> Callable[[], dict[str, float]]:
        """Start timing the fit, as `Timing` does. Call it in `on_train_begin`.

        Returns:
            A function that returns the seconds spent so far, in a dict with the keys `"data"`,
            `"step"`, `"validation"` and `"callback"`.
        """
        return Stopwatch(self._run).read

    @property
    def loaders(self) -> list[DataLoader[Any]]:
        """The training and validation `DataLoader` objects, including those that `fit` built."""
        sources = (self._run.cursor.source, *(one.source for one in self._run.validations))
        found = (getattr(source, "data", None) for source in sources)
        return [loader for loader in found if isinstance(loader, DataLoader)]

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `compile`, as a dict."""
        return dict(vars(self._learner.compiled().settings))

    @property
    def arguments(self) -> dict[str, Any]:
        """Some of the arguments of `fit`, as a dict.

        It has `initial_epoch`, `class_weight`, `validation_split` and the `batch_size` in effect,
        and `shuffle` if `fit` decides the order of the data.
        """
        return dict(self._run.arguments)

    @property
    def total_batches(self) -> int:
        """The number of batches trained on since `compile`, over all fits and resumes."""
        return self._learner.compiled().updater.counters.batches_done

    @property
    def total_updates(self) -> int:
        """The number of optimizer updates since `compile`, over all fits and resumes.

        It is less than `total_batches` if gradients are accumulated, or overflow in float16.
        """
        return self._learner.compiled().updater.updates_done()

    @property
    def last_learning_rate(self) -> float | None:
        """The rate of the epoch's latest update, or `None` before its first.

        `model.learning_rate` is the rate of the next update.
        """
        return self._learner.compiled().updater.rate_used

    @property
    def training_id(self) -> str:
        """An id that survives saving and loading the model. Each `compile` starts a new one."""
        return self._learner.training_id

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The modules that train, by name. The network is under `""`.

        A loss that is a module is under its log key.
        """
        return self._learner.modules()

    @property
    def schedulers(self) -> list[tuple[Any, bool]]:
        """A list with a pair for each scheduler.

        A pair holds the scheduler, and whether a rate that you set survives its next step.
        """
        drivers = self._learner.compiled().updater.drivers.values()
        return [(one.scheduler, one.keeps_changes) for one in drivers]

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks of this fit, in the order in which they are called."""
        return list(self._run.hooks.callbacks)  # type: ignore[attr-defined]

    @property
    def has_validation(self) -> bool:
        """Whether this fit has validation data."""
        return bool(self._run.validations)

    @property
    def validation_freq(self) -> Every | Container[int]:
        """An `Every`, or a container of the epochs that are validated, counted from 1."""
        return self._run.validation_freq

    @property
    def validated_step(self) -> int | None:
        """The step of the latest validation, or `None` before the first."""
        return self._run.validated_at

    def validates(self, epoch: int) -> bool:
        """Return whether `validation_freq` calls for a validation in an epoch.

        With an `Every` or with `max_steps`, any epoch may have one, so it is `True` whenever there
        is validation data.

        Args:
            epoch: The index of the epoch, counted from 0.
        """
        run, freq = self._run, self.validation_freq
        is_open = isinstance(freq, Every) or run.max_steps is not None
        return self.has_validation and (is_open or epoch + 1 in freq)  # type: ignore[operator]

    @property
    def log_keys(self) -> dict[str, str | None]:
        """The log keys that are known before training, each with the direction that is better.

        The direction is `"min"`, `"max"`, or `None` if it is not known.
        """
        keys: dict[str, str | None] = dict(self._run.step.log_keys())
        for one in self._run.validations:
            keys.update({one.prefix + key: way for key, way in one.step.log_keys().items()})
        return {**keys, "learning_rate": None}

    @property
    def absent_keys(self) -> list[str]:
        """The validation losses that cannot be logged, as the module gives no loss in eval mode."""
        return [
            f"{one.prefix}loss" for one in self._run.validations if not one.step.options.has_loss
        ]

    def sees_only_log_keys(self, callback: object) -> bool:
        """Return whether the logs that a callback gets are sure to have no keys beyond `log_keys`.

        It is `False` if a custom step, a metric or an earlier callback might add one.

        Args:
            callback: The callback that reads the logs, usually `self`.
        """
        run = self._run
        steps = [run.step, *(one.step for one in run.validations)]
        added = run.hooks.may_change_logs(callback)  # type: ignore[attr-defined]
        return all(step.knows_keys() for step in steps) and not added

    @property
    def is_sharded(self) -> bool:
        """Whether the model is sharded, so that all workers must run or save it together."""
        return is_sharded(self._learner.module)

    def gather(self, value: T) -> list[T]:
        """Collect a value from every worker. All workers must call it.

        Args:
            value: This worker's value, which must be picklable.

        Returns:
            The values of all workers, in the order of their ranks.
        """
        return self._learner.strategy.workers.gather(value)

    def change_weights(self, change: Callable[[], None]) -> None:
        """Change the weights at a moment when no other thread is using the model.

        Afterwards, every worker gets the buffers of worker 0, so all workers must call it.

        Args:
            change: A function without arguments that makes the change.
        """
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
        """Save a checkpoint, optionally with a note of your own.

        Call it from one worker only. If `is_sharded`, all workers must call it, and worker 0
        writes.

        Args:
            path: A path or an fsspec URL.
            weights_only: Whether to save only the weights, as `save_weights` does.
            note: Plain data to store in the file, which `read_note` returns.
            trainable_only: Whether to save only the weights that training changes.

        Raises:
            ValueError: If weights that are NaN or infinite would replace finite ones in the file.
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
        """Return the note that `save` stored in a file, or `None` if there is no file or no note.

        Args:
            path: A path or an fsspec URL.
        """
        return read_note(as_path(path))

    def open_backups(self) -> Backups:
        """Prepare to write and restore backups of this fit. Call it in `on_train_begin`.

        This is what `BackupAndRestore` is built on.

        Returns:
            An object with four methods. `can_write()` says whether the run is between two updates,
            as a backup must be. `write(path)` and `restore(path)` must be called by all workers.
            `close()` must be called when the fit has ended.
        """
        return Backups(self._subject, self._run)
