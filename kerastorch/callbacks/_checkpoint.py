"""Saving the model as it trains."""

import math
import re
import string
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from torch import nn

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import (
    Location,
    PathLike,
    as_path,
    check_writable,
    mirror,
    model_path,
    stamp,
    weights_path,
)
from kerastorch._base.messages import check_count, suggest
from kerastorch._saving.gate import NonFiniteError, discard, holds_weights_of, set_aside
from kerastorch.callbacks._base import Callback, ModelLike, report, validates_by_clock
from kerastorch.callbacks._monitor import Monitor, check_monitor, monitor_args, ranks_alike


class _Score(TypedDict, total=False):
    """The note in a best checkpoint. Earlier releases wrote only the first two keys."""

    owner: list[str]  # The training's id, and the monitor.
    best: float
    mode: str
    basis: str | None  # See `FitState.basis_of`.


def _as_score(note: Any) -> _Score:
    """Return an empty one for a file with no note, or with someone else's."""
    is_ours = isinstance(note, dict) and isinstance(note.get("owner"), list)
    score: _Score = note if is_ours and isinstance(note.get("best"), float) else {}
    return score


def _is_better(note: Any, other: Any) -> bool:
    """Say whether one file is known to be better than another, on the same key and data."""
    one, two = _as_score(note), _as_score(other)
    scales = [(s.get("owner", [])[1:], s.get("mode"), s.get("basis")) for s in (one, two)]
    if one.get("basis") is None or scales[0] != scales[1]:
        return False
    return one["best"] > two["best"] if one.get("mode") == "max" else one["best"] < two["best"]


@monitor_args
class ModelCheckpoint(Callback):
    """Save the model during training: at regular intervals, or whenever it is the best so far.

    Open a checkpoint with `load_model`, or with `load_weights` if it holds only weights. To resume
    an interrupted run automatically, use `BackupAndRestore`.

    A folder that cannot be written is reported before the first epoch. A model whose weights or
    loss have become NaN or infinite never replaces a file.

    Args:
        filepath: A path or an fsspec URL. For a whole model it ends in `.h5`, `.hdf5` or `.keras`.
            It may contain the format fields `{epoch}`, `{batch}` and `{step}`, all counted from 1,
            and any log key, as in `"run/{epoch:02d}-{val_loss:.2f}.h5"`. A character in a value
            that would change the folder, such as a slash, is replaced by an underscore.
        verbose: 1 prints each decision, and 0 nothing.
        save_best_only: Whether to save only when `monitor` is strictly better than ever before.
            With `validation_freq=Every(...)`, that is decided after each validation.
        save_weights_only: Whether to save only the weights, as `save_weights` does. The extension
            then chooses the format, and may also be `.safetensors`, `.pt` or `.pth`.
        save_freq: How often to save: `"epoch"`, a number of batches counted across epochs, or an
            `Every`. If a `val_` key is monitored or is in `filepath`, leave this at `"epoch"`, or
            use an `Every` that is a multiple of `validation_freq`.
        initial_value_threshold: With `save_best_only`, a value that `monitor` must beat before
            anything is saved.
        keep: How many files to keep: the latest ones, or with `save_best_only` the best ones. By
            default, none is deleted. `filepath` needs a field such as `{step}`. A file is deleted
            only after its successor is complete, and only if this callback wrote it and nothing
            has replaced it since. A resumed run knows the files that its backup lists.
        trainable_only: Whether to save only the weights that training changes, such as a LoRA
            adapter, as `save_weights(trainable_only=True)` does. It implies `save_weights_only`.

    Attributes:
        best: With `save_best_only`, the best value of `monitor` so far. Otherwise `None`.

    Example:
        >>> import tempfile, torch, kerastorch as kt
        >>> from kerastorch.callbacks import ModelCheckpoint
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     best = ModelCheckpoint(folder + "/best.h5", save_best_only=True)
        ...     recent = ModelCheckpoint(folder + "/{epoch:02d}.h5", keep=2)
        ...     history = model.fit(
        ...         x, y, epochs=3, validation_split=0.25, callbacks=[best, recent], verbose=0
        ...     )
        ...     best_model = kt.load_model(best.best_path)
        >>> [path.name for path in recent.kept_paths]
        ['03.h5', '02.h5']

    **The best file is never lost.** With `save_best_only`, each file records its score. A later
    `fit` of the same model has to beat that score, also after a resume or after loading the file,
    as long as there was no new `compile` and the validation data is the same.

    Any other run starts without a score, so it may find a file at `best.h5` that it did not write.
    It overwrites that file only if the file has the same weights, or is known to be worse on the
    same `monitor`, loss and validation data. Otherwise it renames the file `best.previous.h5`. If
    that name holds a file that is not known to be worse, it uses `best.previous.2.h5`, and so on.
    Scores on a stream or on randomly augmented data are never treated as comparable. Delete these
    files yourself when you no longer need them.
    """

    changes_logs_or_data = False
    keep: int | None = None
    trainable_only = False
    _batches_seen = 0
    _kept: tuple[dict[str, Any], ...] = ()  # Under `keep`: the best or the latest first.
    _written: tuple[str, Any] | None = None  # The last best file, and its stamp.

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
        self._best_path: Location | None = None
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
            self.best = self._best_path = self._written = None
            self._batches_seen, self._kept = 0, ()
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._check()
        self._check_clocks()
        if isinstance(self.save_freq, Every) and not self.save_freq.epochs:
            self.fit_state.call_every(self.save_freq, self._save_step)
        self._known, self._has_read_file = list(self.fit_state.log_keys), False
        self.fit_state.watch_for_divergence()
        if self.save_best_only:
            self._monitor = Monitor(self)
            self._written = None  # The last fit's score may be of other data.
            writes = self.model.worker_rank == 0
            self._basis = self.fit_state.basis_of(self.monitor) if writes else None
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
        value, news, is_best = None, "saving", False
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
            news = f"{news}; saving"
        # A good score is better evidence than one batch's loss. A new name costs no older file.
        is_lost = self.fit_state.has_diverged(by_loss=value is None)
        is_lost = is_lost and bool(self.save_best_only or self.keep or self._agreed(path.exists()))
        if is_lost or not self._agreed(self._write(path, value)):
            report(self, epoch, "the model has diverged, and is not saved")
            return
        report(self, epoch, f"{news} to {path}")
        if is_best or not self.save_best_only:
            self.best, self._best_path = value, path if is_best else None
        if self.keep is not None:
            self._keep(path, value)

    def _write(self, path: Location, value: float | None) -> bool:
        """Say whether the gate let it through."""
        state, is_first = self.fit_state, self.model.worker_rank == 0
        note = None if value is None else self._score(value)
        if note is not None and is_first:
            self._make_way(path, note, self.model.module)
        try:
            if is_first or state.is_sharded:
                state.save(path, self.save_weights_only, note, trainable_only=self.trainable_only)
        except NonFiniteError:
            return False
        if note is not None and is_first:
            self._written = str(path), stamp(path)
        return True

    def _score(self, value: float) -> _Score:
        owner, mode = [self.fit_state.training_id, self.monitor], self._monitor.direction
        return {"owner": owner, "best": value, "mode": mode, "basis": self._basis}

    def _make_way(self, path: Location, new: _Score, module: nn.Module | None = None) -> None:
        """Set a file aside, unless it is known that its successor's score or weights cover it."""
        if (found := stamp(path)) is None or self._written == (str(path), found):
            return
        old = _as_score(self.fit_state.read_note(path))
        is_ours = self._is_of_this_training(old) and self._ranks_with(old)
        if is_ours and "best" in new and not self._monitor.beats(old["best"], new["best"]):
            return
        is_tied = "best" in old and old["best"] == new.get("best")
        if is_tied and module is not None and holds_weights_of(path, module):
            return
        if not _is_better(new, old):
            set_aside(path, _is_better)

    def _put_back(self, spare: Location) -> None:
        """After a resume, make `best_path` this training's best again, from a backup's copy."""
        path, read = self._best_path, self.fit_state.read_note
        if path is None or not self.save_best_only or stamp(path) == stamp(spare):
            return
        if not self._is_of_this_training(_as_score(read(path))):
            self._make_way(path, _as_score(read(spare)))
            mirror(spare, path)

    def _is_of_this_training(self, score: _Score) -> bool:
        return score.get("owner") == [self.fit_state.training_id, self.monitor]

    def _ranks_with(self, score: _Score) -> bool:
        """Say whether an earlier score of this training may be set against those of this fit."""
        bases = {score.get("basis"), self._basis} - {None}
        return len(bases) < 2 and ranks_alike(self, score)

    def _agreed(self, value: Any) -> Any:
        """Sharded workers save together, so all must decide as worker 0 does."""
        return self.fit_state.gather(value)[0] if self.fit_state.is_sharded else value

    def _ranks(self, value: float, path: Location) -> bool:
        """Say whether a value is among the best `keep`, and would replace no better file."""
        ahead = [one for one in self._kept if not self._monitor.beats(value, one["value"])]
        return len(ahead) < (self.keep or 0) and all(one["path"] != str(path) for one in ahead)

    def _keep(self, path: Location, value: float | None) -> None:
        kept = [one for one in self._kept if one["path"] != str(path)]
        place = (
            0 if value is None else sum(not self._monitor.beats(value, k["value"]) for k in kept)
        )
        kept.insert(place, {"path": str(path), "value": value, "stamp": stamp(path)})
        self._kept = tuple(kept[: self.keep])
        for one in kept[self.keep :] if self.model.worker_rank == 0 else ():
            if stamp(old := as_path(one["path"])) == one["stamp"]:
                discard(old, self.model.module)

    def _consider_file(self, path: Location) -> None:
        """Take up the score of a file that this model wrote before it was saved and loaded."""
        if not self._has_read_file:
            self._has_read_file, score = True, _as_score(self.fit_state.read_note(path))
            counts = self._is_of_this_training(score) and self._ranks_with(score)
            best = self._agreed(score["best"] if counts else None)
            if best is not None and self._monitor.beats(best, self.best):
                self.best, self._best_path = best, path

    def _path(self, logs: Mapping[str, Any]) -> Location:
        # In an epoch with no validation, a validation value is "nan".
        values = {**dict.fromkeys(self._known, math.nan), "epoch": 1, "batch": 1, "step": 1, **logs}
        for key in self._keys():
            if key not in values:
                raise ValueError(
                    f"ModelCheckpoint's filepath holds {{{key}}}, but this run has only "
                    f"{list(values)}.{suggest(key, values)} For a brace itself, write it twice."
                )
        return as_path(_Fields().vformat(str(as_path(self.filepath)), (), values))

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "path": self._best_path,
            "filepath": str(self.filepath),
            "monitor": self.monitor,
            "mode": self.mode,
            "batches_seen": self._batches_seen,
            "kept": list(self._kept),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        seen = state.get("batches_seen")
        self._batches_seen = self.fit_state.total_batches if seen is None else seen
        self._written = None  # It may be better than the best that the backup knows.
        if self.save_best_only and not ranks_alike(self, state):
            return  # Its scores are of something else.
        self.best, self._best_path = state["best"], state["path"]
        self._kept = tuple(state.get("kept", ())) if state["filepath"] == str(self.filepath) else ()
        if self._best_path is not None and state["filepath"] != str(self.filepath):
            # The old file is no longer ours to write. The best model goes under the new name.
            path = as_path(self.filepath)
            fits = not self._keys() and path.suffix == self._best_path.suffix
            self._best_path = path if fits else None

    @property
    def best_path(self) -> Location | None:
        """With `save_best_only`, the path of the best model so far. Otherwise `None`."""
        return self._best_path

    @property
    def kept_paths(self) -> list[Location]:
        """With `keep`, the paths of the kept files, starting with the best or the latest."""
        return [as_path(one["path"]) for one in self._kept]


class _Fields(string.Formatter):
    """Takes a field's whole name for a key. `str.format` would cut `mAP@0.5` at the dot."""

    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return kwargs[field_name], field_name

    def format_field(self, value: Any, format_spec: str) -> str:
        """Keep a value, such as the text `../x`, from changing the folder."""
        return re.sub(r"[/\\:\0]|^~|^\.*$", "_", format(value, format_spec))


class _Anything:
    """Stands in for a log value of unknown type, in any format."""

    def __format__(self, specification: str) -> str:
        return ""
