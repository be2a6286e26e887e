"""Training that survives a kill."""

import re
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any, Literal

from torch.nn.parameter import is_lazy

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import (
    LoadError,
    Location,
    PathLike,
    as_path,
    list_folder,
    mirror,
    remove,
    remove_unfinished,
)
from kerastorch._base.messages import warn
from kerastorch._base.termination import putting_off_sigterm
from kerastorch._saving.backups import DamagedBackupError, backup_files
from kerastorch._saving.gate import NonFiniteError, discard
from kerastorch._saving.locks import lock_folder
from kerastorch.callbacks._base import Callback, say
from kerastorch.callbacks._checkpoint import ModelCheckpoint
from kerastorch.exceptions import FileWarning

_SPARE = "kerastorch-best-"
_IN_LONG_EPOCHS = Every(minutes=30)  # A run by steps may be all one epoch.


class BackupAndRestore(Callback):
    """Back up a run as it trains, and resume from the backup when the script runs again.

    After a crash or a kill, run the same script again. `fit` continues at the batch where the
    backup was made, with the weights, optimizer, data order, random states, running metrics,
    callbacks and history of that moment. On a CPU, the run ends with the weights and history of an
    uninterrupted one, bit for bit. On a GPU that also needs `set_random_seed(seed,
    deterministic=True)`.

    `TimeLimit`, `fit_state.pause()` and SIGTERM each cause a backup at the end of the current
    step. SIGTERM then ends the process, or calls the handler that you had set. It is deferred only
    for a `fit` in the main thread, and the job scheduler must allow enough time for one step and
    one backup before it sends SIGKILL.

    A run whose weights or loss have become NaN or infinite keeps its last healthy backup. To
    continue from there, lower `model.learning_rate` before `fit` or add gradient clipping, and run
    the script again.

    Args:
        backup_dir: A folder or an fsspec URL, which every machine of the run must be able to see.
            Give each `fit` its own. On a disk, a second run is refused while the first is alive.
            At a URL, or on a file system without locks, the newest run takes over, and the older
            one stops with an error at its next backup.
        save_freq: How often to back up: `"epoch"`, a number of batches, or an `Every` such as
            `Every(minutes=10)`. With `fit(max_steps=...)`, `"epoch"` also backs up every 30
            minutes. With gradient accumulation, a backup waits for the next optimizer update.
        double_checkpoint: Whether to keep the previous backup too, and resume from it if the
            latest one is damaged.
        delete_checkpoint: Whether to remove the backup when the fit finishes. Other files in the
            folder are never touched. With `False`, a finished fit skips to its end when the script
            runs again. Use that in a script with several fits, or to queue more jobs than the run
            needs.

    Example:
        >>> import tempfile, torch, kerastorch as kt
        >>> folder = tempfile.TemporaryDirectory()
        >>> def script(epochs):
        ...     kt.set_random_seed(0)
        ...     model = kt.Model(torch.nn.Linear(4, 1))
        ...     model.compile("sgd", "mse", learning_rate=0.1)
        ...     backup = kt.callbacks.BackupAndRestore(folder.name, delete_checkpoint=False)
        ...     trained = []
        ...     note = kt.callbacks.LambdaCallback(on_epoch_end=lambda n, logs: trained.append(n))
        ...     x, y = torch.randn(64, 4), torch.randn(64, 1)
        ...     model.fit(x, y, epochs=epochs, callbacks=[backup, note], verbose=0)
        ...     return trained
        >>> script(epochs=2)
        [0, 1]
        >>> script(epochs=5)  # The first two epochs come from the backup.
        [2, 3, 4]
        >>> folder.cleanup()

    **What a backup holds.** It is a complete model file, which `load_model` can open. Resuming also
    restores the attributes that training has changed on the module, on a loss module or on a
    `Model` subclass: numbers, strings, tensors, NumPy arrays, random generators, and containers of
    numbers and tensors. Your own callback resumes through its `state_dict` and `load_state_dict`.
    In an epoch that is resumed halfway, `on_epoch_begin` is called a second time, and its effects
    on the model and on that state are undone.

    **If the script has changed.** An edit either takes effect from the backup onwards, or raises an
    error that names it. The error changes no weight and keeps the backup.

    - These take effect: `epochs`, `max_steps`, the options of `kerastorch.schedules`, clipping,
      accumulation, `loss_weights`, which layers are frozen, and a number, string or list on the
      module or the model that training does not change. So does `model.learning_rate`, which is
      still scaled by whatever a schedule or a plateau has done to the rate.
    - These are refused: the layers and their buffers, the loss, the metrics, the optimizer, its
      options and its scheduler, the training or validation data, `validation_steps`, and a tensor
      that training leaves alone, such as a frozen weight. In the middle of an epoch, so are
      `batch_size`, `shuffle` and the number of batches.
    - Another seed is refused, so the runs of a loop over seeds cannot take each other's backup.
      A seed of a million or more is assumed to be random or read from a clock, and is ignored.
    - `initial_epoch` and the initial weights no longer matter, as the run is past them. A run that
      has already finished refuses a new number, which could have no effect.
    - In a script that sets no seed, a module's tensors and arrays may be random. The backup's
      tensors are then used, except that a changed one is refused if it clearly is not random: a
      few short decimals, or a rising or falling sequence. A changed NumPy array or list of eight
      or more numbers is refused too.
    - Each callback takes the state of the one that had its class, file and `monitor`. With a new
      `monitor` or `mode`, it starts without a best score. If `EarlyStopping` had ended the run,
      more `patience`, a smaller `min_delta` or another `monitor` lets it continue.
    - A new release of torch or of another library does not prevent resuming. Layers are then
      compared only by their class and shape.
    - If training itself changes the layers, as pruning does, the backup gives a `FileWarning`.
      Resume by calling `fit` on `load_model(path_of_the_backup)`.

    **A script with several fits.** Give each its own `backup_dir`, and pass
    `delete_checkpoint=False`. End the script if a fit returns with `history.paused`, because the
    next one would back up half-trained weights, and is refused. The backup folder also keeps a copy
    of a fit's best checkpoint, and puts it back if an earlier fit has taken that file's name.

    **How data is compared.** Arrays are compared by their values, and very large ones by a sample
    of rows. A `Dataset` is compared by its length, its `targets` and the repeatable parts of 32
    samples, so one that augments at random or has moved to another folder still resumes. Streams
    and lists of batches are not compared.

    **Which data resumes exactly.** Arrays, a `Dataset` and a `DataLoader` do. A stream does if a
    new one yields the same batches. A loader or a stream is read again up to the position of the
    backup, which takes time. Random augmentation inside `persistent_workers` is not repeated
    exactly. Neither is a random generator in a closure or in the validation data, or a Keras
    `Sequence` that reshuffles itself.
    """

    changes_logs_or_data = False
    hook_order = 1  # A backup holds what the others have done.

    def __init__(
        self,
        backup_dir: PathLike,
        save_freq: Literal["epoch"] | int | Every = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        if backup_dir == "":
            raise ValueError("backup_dir is empty. Name a folder, such as 'backup'.")
        as_path(backup_dir)
        check_frequency("save_freq", save_freq, "epoch")
        self.backup_dir, self.save_freq = backup_dir, save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint

    def idle_hooks(self) -> list[Any]:
        return [] if self._counts_batches() else [BackupAndRestore.on_train_batch_end]

    def _counts_batches(self) -> bool:
        return not isinstance(self.save_freq, str | Every)

    def _take_lock(self, logs: Any = None) -> None:
        """Called before any callback's `on_train_begin`."""

        def take() -> None:
            self._made_folder = not as_path(self.backup_dir).exists()
            self._lock = lock_folder(as_path(self.backup_dir))

        self._has_begun = self._is_spent = False
        self._on_worker_zero(take)

    def _on_worker_zero(self, function: Callable[[], None]) -> None:
        """Have every worker fail if `function` does, or the others would wait for ever."""
        problem = None
        try:
            if self.model.worker_rank == 0:
                function()
        except Exception as error:
            problem = str(error)
            raise
        finally:
            problem = self.fit_state.gather(problem)[0]
        if problem is not None:
            raise RuntimeError(problem)

    def on_train_begin(self, logs: Any = None) -> None:
        state = self.fit_state
        self._due = self._has_failed = self._is_damaged = False
        self._resumed_from: Location | None = None
        self._mirrored: list[Location] = []
        self._backups, self._built = state.open_backups(), self._structure()
        state.watch_for_divergence()
        if isinstance(self.save_freq, Every):
            state.call_every(self.save_freq, self._back_up_soon)
        elif self.save_freq == "epoch" and state.max_steps is not None:
            state.call_every(_IN_LONG_EPOCHS, self._back_up_soon)
        state.call_at_pause(self._pause)
        self._undo = ExitStack()
        self._undo.callback(self._backups.close)
        self._signals = self._undo.enter_context(
            putting_off_sigterm(self._on_signal, state.loaders)
        )
        found = state.gather([path for path in backup_files(self.backup_dir) if path.exists()])[0]
        if found:
            self._resume(*found)
        self._has_begun = True

    def _resume(self, path: Location, previous: Location | None = None) -> None:
        state = self.fit_state
        try:
            self._backups.restore(path)
        except DamagedBackupError as error:
            if previous is None:
                raise LoadError(f"{error} To start again, delete the file.") from error
            warn(f"{error} Resuming from the backup before it.", FileWarning)
            self._is_damaged = True
            return self._resume(previous)
        except LoadError as error:
            raise LoadError(
                f"{error} If training changed the model's structure, go on from "
                f"Model.load({str(path)!r}). To start again, delete the file."
            ) from error
        if self.model.worker_rank == 0:
            self._put_best_files_back()
        self._resumed_from = path if state.batch else None
        if self.params.get("verbose"):
            place = f"epoch {state.epoch + 1}, batch {state.batch + 1}"
            say(self.model, f"Resuming at {place}, from {path}.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # The other callbacks have just begun this epoch for the second time. Undo that, or one
        # that cuts the rate each epoch would have cut it twice.
        if self._resumed_from is not None:
            self._backups.restore(self._resumed_from)
            self._resumed_from = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._counts_batches():
            self._due |= self.fit_state.total_batches % self.save_freq == 0  # type: ignore[operator]
            if self._due:
                self._back_up_soon()

    def _back_up_soon(self) -> None:
        state, self._due = self.fit_state, True
        # A run that is stopping has yet to close its epoch, which a resumed one would not do.
        may_write = self._backups.can_write() and not state.ends_epoch
        if may_write and not any(state.gather(self.model.stop_training)):
            self._back_up()

    def _on_signal(self) -> None:
        if self.fit_state.is_fitting:
            self.fit_state.pause()

    def _pause(self) -> None:
        self._back_up()
        # A worker that left now could bring worker 0 down in mid-write.
        self.fit_state.gather(None)
        if self.params.get("verbose"):
            say(self.model, f"Paused after step {self.fit_state.step}. Run again to go on.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        state = self.fit_state
        is_last = state.step == state.max_steps or state.epoch >= self.params["epochs"]
        is_last = any(state.gather(is_last or self.model.stop_training))
        # A backup that stays has to be of the end, so that a rerun can skip it all.
        if self.save_freq == "epoch" or self._due or (is_last and not self.delete_checkpoint):
            self._back_up()
        elif is_last:  # Before EarlyStopping puts sound weights back.
            self._has_failed = any(state.gather(state.has_diverged()))

    def on_train_end(self, logs: Any = None) -> None:
        self._has_failed &= not self.fit_state.is_abandoned
        if self._has_failed and self.params.get("verbose"):
            say(self.model, f"The run has diverged, so its backup stays in {self.backup_dir}.")
        # A signal is about to end the script, before it has saved what it trained.
        stays = self._has_failed or not self.delete_checkpoint or self._signals
        self._on_worker_zero(lambda: None if stays else self._remove_backup())

    def _remove_backup(self) -> None:
        self._lock.check()
        for path in reversed(backup_files(self.backup_dir)):
            if self.fit_state.is_abandoned:
                remove(path)
            elif not discard(path, self.model.module):
                return
            remove_unfinished(path)
        self._remove_spares()
        self._is_spent = True

    def release_resources(self) -> None:
        if self.fit_state.is_fitting:  # A callback has called evaluate or predict.
            return
        vars(self).pop("_backups", None)  # It holds the run, and so the data.
        # Last, since a signal that was put off may end the process.
        with vars(self).pop("_undo", ExitStack()):
            if lock := vars(self).pop("_lock", None):
                lock.release(self._has_begun)
                if self._is_spent and self._made_folder:
                    with suppress(OSError):  # Someone else's files are in it.
                        as_path(self.backup_dir).rmdir()

    def _back_up(self) -> None:
        state, self._due = self.fit_state, False
        self._has_failed = any(state.gather(state.has_diverged()))
        if self._has_failed:
            return
        self._on_worker_zero(self._make_way)
        with suppress(NonFiniteError):  # The gate knows the old file, so it sees more than we do.
            self._backups.write(backup_files(self.backup_dir)[0])
            self._is_damaged = False
            spares = [spare for one, spare in self._spares() if one.best_path is not None]
            if self.model.worker_rank == 0 and spares != self._mirrored:
                self._remove_spares(but=spares)
                self._mirrored = spares

    def _make_way(self) -> None:
        latest, previous = backup_files(self.backup_dir)
        self._lock.check()
        self._warn_of_new_structure(latest)
        for checkpoint, spare in self._spares():
            if checkpoint.best_path is not None and spare not in self._mirrored:
                mirror(checkpoint.best_path, spare)
        if self.double_checkpoint and not self._is_damaged:
            mirror(latest, previous)

    def _spares(self) -> list[tuple[ModelCheckpoint, Location]]:
        """Say where each best checkpoint is kept too: in a rerun, an earlier fit may replace it.

        The score is in the name, or a kill could pair one backup with the spare of the next.
        """
        folder = as_path(self.backup_dir)
        found = [one for one in self.fit_state.callbacks if isinstance(one, ModelCheckpoint)]
        return [(one, folder / f"{_SPARE}{index}.{one.best}") for index, one in enumerate(found)]

    def _spares_in_folder(self, index: str = r"\d+") -> list[Location]:
        pattern = rf"{_SPARE}{index}(\.-?([\d.e+-]+|inf))?"  # Format 1 named no score.
        found = list_folder(as_path(self.backup_dir))
        return [path for path in found if re.fullmatch(pattern, path.name)]

    def _put_best_files_back(self) -> None:
        for index, (checkpoint, spare) in enumerate(self._spares()):
            # The backup before a damaged one has only that one's.
            if found := self._spares_in_folder(str(index)):
                checkpoint._put_back(spare if spare in found else found[0])

    def _remove_spares(self, but: Collection[Location] = ()) -> None:
        for path in self._spares_in_folder():
            if path not in but:
                remove(path)
        for index in range(len(self._spares())):
            remove_unfinished(as_path(self.backup_dir) / f"{_SPARE}{index}")

    def _structure(self) -> dict[str, Any]:
        """Describe what a rerun builds, and a backup has to fit."""
        tensors = self.model.module.state_dict(keep_vars=True).items()
        shapes = {k: None if is_lazy(v) else getattr(v, "shape", None) for k, v in tensors}
        groups = [group for one in self.model.optimizers.values() for group in one.param_groups]
        return {**shapes, "the optimizer's groups": [len(group["params"]) for group in groups]}

    def _warn_of_new_structure(self, path: Location) -> None:
        built, now = self._built, self._structure()
        changed = [k for k in now if k not in built or built[k] not in (None, now[k])]
        self._built = now
        if changed:
            warn(
                f"Training has changed {changed[0]}, so this backup will not fit the model that "
                f"the script builds. To resume, fit Model.load({str(path)!r}) in its place.",
                FileWarning,
            )
