"""Saving the model as it trains."""

import math
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import PathLike, as_path, check_writable, model_path, weights_path
from kerastorch._base.messages import check_count, suggest
from kerastorch.callbacks._base import Callback, ModelLike, report, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor


def _stamp(path: Path) -> list[int] | None:
    """Tell the file that we wrote from one that someone has since put in its place."""
    with suppress(OSError):
        found = path.stat()
        return [found.st_size, found.st_mtime_ns]
    return None


class ModelCheckpoint(Callback):
    """Save the model after each epoch, or every `save_freq`: an `Every` or a number of batches.

    `filepath` may hold `{epoch}`, `{batch}` and `{step}`, all counted from 1, and any log key, as
    in `"{epoch:02d}-{val_loss:.2f}.h5"`. With `save_best_only`, it saves only when `monitor` is the
    best so far for this model, over all its fits and restarts, and beats any
    `initial_value_threshold`. Under `validation_freq=Every(...)`, it then looks at each validation.

    `keep=n` keeps the latest `n` files, or under `save_best_only` the best `n`. It deletes only
    files that it wrote, and only after it has written a newer one. `trainable_only` saves the
    weights alone, without the frozen ones.
    """

    changes_logs_or_data = False
    keep: int | None = None
    trainable_only = False
    _batches_seen = 0
    _kept: tuple[dict[str, Any], ...] = ()  # Under `keep`: the best or the latest first.

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Literal["epoch"] | int | Every = "epoch",
        initial_value_threshold: float | None = None,
        *,
        keep: int | None = None,
        trainable_only: bool = False,
    ) -> None:
        self.keep, self.trainable_only = keep, trainable_only
        self.filepath, self.monitor, self.verbose, self.mode = filepath, monitor, verbose, mode
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.save_freq, self.initial_value_threshold = save_freq, initial_value_threshold
        self.best: float | None = None
        self._best_path: Path | None = None
        self._check()

    def _check(self) -> None:
        check_monitor(self.monitor, self.mode)
        check_frequency("save_freq", self.save_freq, "epoch")
        check_count("keep", self.keep, optional=True)
        (weights_path if self.save_weights_only or self.trainable_only else model_path)(
            self.filepath
        )
        if self.keep is not None and not self._keys():
            raise ValueError(
                f"keep={self.keep} needs a name for each file, but {str(self.filepath)!r} has no "
                "field. Add one, as in 'run/{step}.h5'."
            )
        if self._counts_batches() and (late := self._validation_keys()):
            raise ValueError(
                f"ModelCheckpoint saves every {self.save_freq} batches, but {late[0]!r} is known "
                "only after an epoch. Use save_freq='epoch', or a training value such as 'loss'."
            )

    def _check_clocks(self) -> None:
        """Refuse to judge or name a file by the validation of other weights."""
        own, theirs = self.save_freq, self.fit_state.validation_freq
        if not isinstance(own, Every) or not (late := self._validation_keys()):
            return
        if not isinstance(theirs, Every):
            agree = bool(own.epochs)
        else:
            pairs = ((own.steps, theirs.steps), (own.epochs, theirs.epochs))
            agree = any(ours and other and ours % other == 0 for ours, other in pairs)
        if not agree:
            raise ValueError(
                f"ModelCheckpoint has save_freq={own}, but {late[0]!r} is known only after a "
                "validation. Leave save_freq out, or make it a multiple of validation_freq."
            )

    def _counts_batches(self) -> bool:
        return not isinstance(self.save_freq, str | Every)

    def _follows_validation(self) -> bool:
        wants_it = self.save_best_only or bool(self._validation_keys())
        return self.save_freq == "epoch" and wants_it and validates_by_clock(self)

    def _validation_keys(self) -> list[str]:
        watched = [*self._keys(), *([self.monitor] if self.save_best_only else [])]
        return [key for key in watched if key.startswith("val_")]

    def _keys(self) -> list[str]:
        fields = string.Formatter().parse(str(as_path(self.filepath)))
        return [key for _, key, _, _ in fields if key is not None]

    def idle_hooks(self) -> list[Any]:
        return [] if self._counts_batches() else [ModelCheckpoint.on_train_batch_end]

    def set_model(self, model: ModelLike) -> None:
        if getattr(self, "model", model) is not model:
            self.best = self._best_path = None
            self._batches_seen, self._kept = 0, ()
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._check()
        self._check_clocks()
        if isinstance(self.save_freq, Every) and not self.save_freq.epochs:
            self.fit_state.call_every(self.save_freq, self._save_step)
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
        self._batches_seen += 1
        if self._counts_batches() and self._batches_seen % self.save_freq == 0:  # type: ignore[operator]
            rate = self.model.learning_rate
            self._save(self.fit_state.epoch, batch + 1, {**logs, "learning_rate": rate})

    def on_validation_result(self, logs: Any = None) -> None:
        if self._follows_validation():
            self._save(self.fit_state.epoch, self.fit_state.batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        period = 1 if self.save_freq == "epoch" else getattr(self.save_freq, "epochs", None)
        if period and (epoch + 1) % period == 0 and not self._follows_validation():
            self._save(epoch, self.params["steps"] or 0, logs)

    def _save_step(self) -> None:
        state, reads_logs = self.fit_state, set(self._keys()) - {"epoch", "batch", "step"}
        logs = state.read_logs() if reads_logs or self.save_best_only else {}
        self._save(state.epoch, state.batch, logs)

    def _save(self, epoch: int, batch: int, logs: Mapping[str, Any]) -> None:
        logs = self._agreed(dict(logs))
        path = self._path({"step": self.fit_state.step, **logs, "epoch": epoch + 1, "batch": batch})
        value, note, news, is_best = None, None, "saving", False
        if self.save_best_only:
            if (value := self._monitor.read(logs)) is None:
                return
            self._consider_file(path)
            rival = self.initial_value_threshold if self.best is None else self.best
            passes = self._monitor.beats(value, self.initial_value_threshold)
            is_best = passes and self._monitor.beats(value, self.best)
            news = self._monitor.describe(value, rival)
            if not (is_best or (passes and self._ranks(value, path))):
                report(self, epoch, news)
                return
            note, news = {"owner": self._owner(), "best": value}, f"{news}; saving"
        report(self, epoch, f"{news} to {path}")
        if self.model.worker_rank == 0 or self.fit_state.is_sharded:
            only = self.trainable_only
            self.fit_state.save(path, self.save_weights_only, note, trainable_only=only)
        if is_best or not self.save_best_only:
            self.best, self._best_path = value, path if is_best else None
        if self.keep is not None:
            self._keep(path, value)

    def _agreed(self, value: Any) -> Any:
        """Sharded workers save together, so all must decide as worker 0 does."""
        return self.fit_state.gather(value)[0] if self.fit_state.is_sharded else value

    def _ranks(self, value: float, path: Path) -> bool:
        """Say whether a value is among the best `keep`, and would replace no better file."""
        ahead = [one for one in self._kept if not self._monitor.beats(value, one["value"])]
        return len(ahead) < (self.keep or 0) and all(one["path"] != str(path) for one in ahead)

    def _keep(self, path: Path, value: float | None) -> None:
        kept = [one for one in self._kept if one["path"] != str(path)]
        place = (
            0 if value is None else sum(not self._monitor.beats(value, k["value"]) for k in kept)
        )
        kept.insert(place, {"path": str(path), "value": value, "stamp": _stamp(path)})
        self._kept = tuple(kept[: self.keep])
        for one in kept[self.keep :] if self.model.worker_rank == 0 else ():
            if _stamp(old := Path(one["path"])) == one["stamp"]:
                old.unlink(missing_ok=True)

    def _consider_file(self, path: Path) -> None:
        """Take up the score of a file that this model wrote before it was saved and loaded."""
        if not self._has_read_file:
            self._has_read_file, note = True, self._agreed(self._own_note(path))
            if note and self._monitor.beats(note["best"], self.best):
                self.best, self._best_path = note["best"], path

    def _path(self, logs: Mapping[str, Any]) -> Path:
        # In an epoch with no validation, a validation value is "nan".
        values = {**dict.fromkeys(self._known, math.nan), "epoch": 1, "batch": 1, "step": 1, **logs}
        for key in self._keys():
            if key not in values:
                raise ValueError(
                    f"ModelCheckpoint's filepath holds {{{key}}}, but this run has only "
                    f"{list(values)}.{suggest(key, values)} For a brace itself, write it twice."
                )
        return Path(_Fields().vformat(str(as_path(self.filepath)), (), values))

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "path": self._best_path,
            "filepath": str(self.filepath),
            "monitor": self.monitor,
            "batches_seen": self._batches_seen,
            "kept": list(self._kept),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        seen = state.get("batches_seen")
        self._batches_seen = self.fit_state.total_batches if seen is None else seen
        if self.save_best_only and state.get("monitor", self.monitor) != self.monitor:
            return  # Its scores are of something else.
        self.best, self._best_path = state["best"], state["path"]
        self._kept = tuple(state.get("kept", ())) if state["filepath"] == str(self.filepath) else ()
        if self._best_path is not None and state["filepath"] != str(self.filepath):
            # The old file is no longer ours to write. The best model goes under the new name.
            path = as_path(self.filepath)
            fits = not self._keys() and path.suffix == self._best_path.suffix
            self._best_path = path if fits else None

    @property
    def best_path(self) -> Path | None:
        """Under `save_best_only`, the file of the best model so far."""
        return self._best_path

    @property
    def kept_paths(self) -> list[Path]:
        """Under `keep`, the files that are kept, with the best or the latest first."""
        return [Path(one["path"]) for one in self._kept]

    def wrote(self, path: Path) -> bool:
        """Say whether this training wrote the file as its best."""
        return self._own_note(path) is not None

    def _own_note(self, path: Path) -> dict[str, Any] | None:
        """Return a file's note, if it shows that this training wrote the file as its best."""
        note = self.fit_state.read_note(path)
        return note if isinstance(note, dict) and note.get("owner") == self._owner() else None

    def _owner(self) -> list[str]:
        return [self.fit_state.training_id, self.monitor]


class _Fields(string.Formatter):
    """Takes a field's whole name for a key. `str.format` would cut `mAP@0.5` at the dot."""

    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return kwargs[field_name], field_name


class _Anything:
    """Stands in for a log value of unknown type, in any format."""

    def __format__(self, specification: str) -> str:
        return ""
