"""Saving the model as it trains."""

import math
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from kerastorch._base.files import PathLike, as_path, check_writable, model_path, weights_path
from kerastorch._base.messages import check_count, suggest
from kerastorch.callbacks._base import Callback, ModelLike, report
from kerastorch.callbacks._monitor import Monitor, check_monitor


def check_save_freq(save_freq: Any) -> None:
    if save_freq != "epoch":
        check_count("save_freq, unless it is 'epoch',", save_freq)


class ModelCheckpoint(Callback):
    """Save the model after each epoch, or every `save_freq` batches.

    `filepath` may hold `{epoch}` and `{batch}`, both counted from 1, and any log key, as in
    `"{epoch:02d}-{val_loss:.2f}.h5"`. With `save_best_only`, it saves only when `monitor` is the
    best so far for this model, over all its fits and restarts, and beats any
    `initial_value_threshold`.
    """

    changes_logs_or_data = False

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Literal["epoch"] | int = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        self.filepath, self.monitor, self.verbose, self.mode = filepath, monitor, verbose, mode
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.save_freq, self.initial_value_threshold = save_freq, initial_value_threshold
        self.best: float | None = None
        self._best_path: Path | None = None
        self._check()

    def _check(self) -> None:
        check_monitor(self.monitor, self.mode)
        check_save_freq(self.save_freq)
        (weights_path if self.save_weights_only else model_path)(self.filepath)
        watched = [*self._keys(), *([self.monitor] if self.save_best_only else [])]
        if self.save_freq != "epoch" and (late := [k for k in watched if k.startswith("val_")]):
            raise ValueError(
                f"ModelCheckpoint saves every {self.save_freq} batches, but {late[0]!r} is known "
                "only after an epoch. Use save_freq='epoch', or a training value such as 'loss'."
            )

    def _keys(self) -> list[str]:
        fields = string.Formatter().parse(str(as_path(self.filepath)))
        return [key for _, key, _, _ in fields if key is not None]

    def idle_hooks(self) -> list[Any]:
        return [ModelCheckpoint.on_train_batch_end] if self.save_freq == "epoch" else []

    def set_model(self, model: ModelLike) -> None:
        if getattr(self, "model", model) is not model:
            self.best = self._best_path = None
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._check()
        self._known, self._has_read_file = list(self.fit_state.log_keys), False
        if self.save_best_only:
            self._monitor = Monitor(self)
        unknown = [] if self.fit_state.sees_only_log_keys(self) else self._keys()
        self._path(dict.fromkeys(unknown, _Anything()))
        if self.model.worker_rank == 0:
            # Only as far as the first field, since the folders after it are not known yet.
            fixed = re.split(r"[{}]", str(as_path(self.filepath)))[0]
            check_writable(fixed if fixed == str(as_path(self.filepath)) else f"{fixed}_")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.save_freq != "epoch" and self.fit_state.total_batches % int(self.save_freq) == 0:
            rate = self.model.learning_rate
            self._save(self.fit_state.epoch, batch + 1, {**logs, "learning_rate": rate})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.save_freq == "epoch":
            self._save(epoch, self.params["steps"] or 0, logs)

    def _save(self, epoch: int, batch: int, logs: Mapping[str, Any]) -> None:
        path = self._path({**logs, "epoch": epoch + 1, "batch": batch})
        value, note, news = None, None, "saving"
        if self.save_best_only:
            if (value := self._monitor.read(logs)) is None:
                return
            self._consider_file(path)
            rivals = (self.best, self.initial_value_threshold)
            if not all(self._monitor.beats(value, rival) for rival in rivals):
                report(self, epoch, f"{self.monitor} did not improve")
                return
            note = {"owner": self._owner(), "best": value}
            news = f"{self.monitor} is {value:.5g}; saving"
        report(self, epoch, f"{news} to {path}")
        if self.model.worker_rank == 0:
            self.fit_state.save(path, self.save_weights_only, note)
        self.best, self._best_path = value, path if self.save_best_only else None

    def _consider_file(self, path: Path) -> None:
        """Take up the score of a file that this model wrote before it was saved and loaded."""
        if not self._has_read_file:
            self._has_read_file, note = True, self._own_note(path)
            if note and self._monitor.beats(note["best"], self.best):
                self.best, self._best_path = note["best"], path

    def _path(self, logs: Mapping[str, Any]) -> Path:
        # In an epoch with no validation, a validation value is "nan".
        values = {**dict.fromkeys(self._known, math.nan), "epoch": 1, "batch": 1, **logs}
        for key in self._keys():
            if key not in values:
                raise ValueError(
                    f"ModelCheckpoint's filepath holds {{{key}}}, but this run has only "
                    f"{list(values)}.{suggest(key, values)} For a brace itself, write it twice."
                )
        return Path(str(as_path(self.filepath)).format_map(values))

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "path": self._best_path, "filepath": str(self.filepath)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._best_path = state["best"], state["path"]
        if self._best_path is not None and state["filepath"] != str(self.filepath):
            # The old file is no longer ours to write. The best model goes under the new name.
            path = as_path(self.filepath)
            fits = not self._keys() and path.suffix == self._best_path.suffix
            self._best_path = path if fits else None

    @property
    def best_path(self) -> Path | None:
        """Under `save_best_only`, the file of the best model so far."""
        return self._best_path

    def wrote(self, path: Path) -> bool:
        """Say whether this training wrote the file as its best."""
        return self._own_note(path) is not None

    def _own_note(self, path: Path) -> dict[str, Any] | None:
        """Return a file's note, if it shows that this training wrote the file as its best."""
        note = self.fit_state.read_note(path)
        return note if isinstance(note, dict) and note.get("owner") == self._owner() else None

    def _owner(self) -> list[str]:
        return [self.fit_state.training_id, self.monitor]


class _Anything:
    """Stands in for a log value of unknown type, in any format."""

    def __format__(self, specification: str) -> str:
        return ""
