"""Training that survives a kill."""

import os
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from torch.nn.parameter import is_lazy

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import (
    LoadError,
    PathLike,
    as_path,
    check_writable,
    mirror,
    remove_unfinished,
)
from kerastorch._base.messages import warn
from kerastorch._base.termination import putting_off_sigterm
from kerastorch.callbacks._base import Callback, say
from kerastorch.callbacks._checkpoint import ModelCheckpoint

_SPARE = "kerastorch-best-"
_IN_LONG_EPOCHS = Every(minutes=30)  # A run by steps may be all one epoch.


class BackupAndRestore(Callback):
    """Back the run up after each epoch or every `save_freq`, and resume from the backup.

    Run the same script again after a crash, and `fit` goes on at the batch where the backup was
    made, with the data order, random states, running metrics, callbacks and history of that moment.
    Give each `fit` a `backup_dir` of its own. When a fit finishes, its backup is removed, unless
    `delete_checkpoint=False`. `double_checkpoint` also keeps the backup before the latest, in
    case the disk damages that one.

    `save_freq` is an `Every` or a number of batches. Under `max_steps`, "epoch" also means every
    30 minutes. `TimeLimit`, `fit_state.pause()` and SIGTERM each get a backup at the end of the
    step. The signal then takes its usual course.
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

    def _files(self) -> list[Path]:
        folder = as_path(self.backup_dir)
        return [folder / "kerastorch-backup.h5", folder / "kerastorch-backup-previous.h5"]

    def _spares(self) -> list[tuple[ModelCheckpoint, Path]]:
        """Say where each best checkpoint is kept too: in a rerun, an earlier fit may replace it.

        The score is in the name, or a kill could pair one backup with the spare of the next.
        """
        folder = as_path(self.backup_dir)
        found = [one for one in self.fit_state.callbacks if isinstance(one, ModelCheckpoint)]
        return [(one, folder / f"{_SPARE}{index}.{one.best}") for index, one in enumerate(found)]

    def _put_best_files_back(self) -> None:
        for index, (checkpoint, spare) in enumerate(self._spares()):
            if checkpoint.best_path and not checkpoint.wrote(checkpoint.best_path):
                # The backup before a damaged one has only that one's. Version 0.1 named no score.
                plain = spare.with_name(f"{_SPARE}{index}")
                found = (spare, *spare.parent.glob(f"{plain.name}.*"))
                mirror(next(filter(Path.exists, found), plain), checkpoint.best_path)

    def _remove_spares(self, but: Collection[Path] = ()) -> None:
        folder = as_path(self.backup_dir)
        for path in set(folder.glob(f"{_SPARE}[0-9]*")).difference(but):
            if re.fullmatch(rf"{_SPARE}\d+(\.-?([\d.e+-]+|inf))?", path.name):
                path.unlink(missing_ok=True)
        for index in range(len(self._spares())):
            remove_unfinished(folder / f"{_SPARE}{index}")

    def _structure(self) -> dict[str, Any]:
        """Describe what a rerun builds, and a backup has to fit."""
        tensors = self.model.module.state_dict(keep_vars=True).items()
        shapes = {k: None if is_lazy(v) else getattr(v, "shape", None) for k, v in tensors}
        groups = [group for one in self.model.optimizers.values() for group in one.param_groups]
        return {**shapes, "the optimizer's groups": [len(group["params"]) for group in groups]}

    def idle_hooks(self) -> list[Any]:
        return [] if self._counts_batches() else [BackupAndRestore.on_train_batch_end]

    def _counts_batches(self) -> bool:
        return not isinstance(self.save_freq, str | Every)

    def on_train_begin(self, logs: Any = None) -> None:
        state, latest = self.fit_state, self._files()[0]
        self._due, self._resumed_from = False, None
        self._backups, self._built = state.open_backups(), self._structure()
        self._made_folder = not latest.parent.exists()
        if self.model.worker_rank == 0:
            check_writable(latest)
        if isinstance(self.save_freq, Every):
            state.call_every(self.save_freq, self._back_up_soon)
        elif self.save_freq == "epoch" and state.max_steps is not None:
            state.call_every(_IN_LONG_EPOCHS, self._back_up_soon)
        state.call_at_pause(self._pause)
        self._undo = ExitStack()
        self._signals = self._undo.enter_context(
            putting_off_sigterm(self._on_signal, state.loaders)
        )
        found = state.gather([path for path in self._files() if path.exists()])[0]
        for path in found:
            try:
                self._backups.restore(path)
            except LoadError as error:
                if path is found[-1]:
                    raise LoadError(
                        f"{error} If training changed the model's structure, go on from "
                        f"Model.load({str(path)!r}). To start again, delete the file."
                    ) from error
                warn(f"{error} Resuming from the backup before it.")
                if self.model.worker_rank == 0:
                    path.unlink()  # Or the next backup would keep it in place of the sound one.
                continue
            if self.model.worker_rank == 0:
                self._put_best_files_back()
            self._resumed_from = path if state.batch else None
            if self.params.get("verbose"):
                place = f"epoch {state.epoch + 1}, batch {state.batch + 1}"
                say(self.model, f"Resuming at {place}, from {path}.")
            return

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
        if self.save_freq == "epoch" or self._due or self._keeps_the_end():
            self._back_up()

    def _keeps_the_end(self) -> bool:
        """Say whether the run is over and its backup stays, so that a rerun can skip it all."""
        if self.delete_checkpoint or not isinstance(self.save_freq, Every):
            return False
        state = self.fit_state
        is_last = state.step == state.max_steps or state.epoch >= self.params["epochs"]
        return any(state.gather(is_last or self.model.stop_training))

    def on_train_end(self, logs: Any = None) -> None:
        # A signal is about to end the script, before it has saved what it trained.
        if not self.delete_checkpoint or self._signals or self.model.worker_rank > 0:
            return
        for path in reversed(self._files()):
            path.unlink(missing_ok=True)
            remove_unfinished(path)
        self._remove_spares()
        if self._made_folder:
            with suppress(OSError):  # Someone else's files are in it.
                as_path(self.backup_dir).rmdir()

    def release_resources(self) -> None:
        if "_backups" in vars(self) and not self.fit_state.is_fitting:
            del self._backups  # It holds the run, and so the data.
            vars(self).pop("_undo", ExitStack()).close()

    def _back_up(self) -> None:
        (latest, previous), self._due = self._files(), False
        if self.model.worker_rank == 0:
            self._warn_of_new_structure(latest)
            for checkpoint, spare in self._spares():
                if checkpoint.best_path is not None:
                    mirror(checkpoint.best_path, spare)
            if self.double_checkpoint and latest.exists():
                os.replace(latest, previous)
        self._backups.write(latest)
        if self.model.worker_rank == 0:
            self._remove_spares(but=[spare for _, spare in self._spares()])

    def _warn_of_new_structure(self, path: Path) -> None:
        built, now = self._built, self._structure()
        changed = [k for k in now if k not in built or built[k] not in (None, now[k])]
        self._built = now
        if changed:
            warn(
                f"Training has changed {changed[0]}, so this backup will not fit the model that "
                f"the script builds. To resume, fit Model.load({str(path)!r}) in its place."
            )
