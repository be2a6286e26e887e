"""Backups: a whole model, with the place that its fit has reached."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kerastorch._base.files import LoadError, Location, PathLike, as_path
from kerastorch._engine.run import Run
from kerastorch._saving import inert, loading, names, scripts, snapshot, variables
from kerastorch._saving.decode import Decoder
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.writing import save_model

_IN_HISTORY = "See the section 'history'."
_FIX = "Give each fit a backup_dir of its own, or delete the file to start again."


def backup_files(folder: PathLike) -> tuple[Location, Location]:
    """Return where the latest backup goes, and the one before it."""
    folder = as_path(folder)
    return folder / "kerastorch-backup.h5", folder / "kerastorch-backup-previous.h5"


@inert.opening()
def read_run(path: Location) -> Mapping[str, Any] | None:
    """Return a backup's place in its run, or None if there is no such backup to be read."""
    with suppress(LoadError, FileNotFoundError, NotADirectoryError):
        place: Mapping[str, Any] = Decoder(path).get("run", dict)
        return place
    return None


class DamagedBackupError(LoadError):
    """A backup cannot be read at all, whatever the model."""


class Backups:
    """Made before training, so that it knows the model and the data as a rerun will build them."""

    def __init__(self, subject: SavedModel, run: Run) -> None:
        self._subject, self._run = subject, run
        run.cursor.take_fingerprint()
        self._signature = snapshot.signature(subject)
        self._digests = variables.digests(subject)
        self._script = scripts.record(subject, run)
        self._edits: tuple[Location, scripts.Edits] | None = None
        self._is_refused = False

    def can_write(self) -> bool:
        """Say whether a backup would be whole now. Half-accumulated gradients are not in it."""
        return self._run.step.updater.is_between_updates()

    def write(self, path: Location) -> None:
        """Every worker must call it, and worker 0 writes."""
        place = self._run.state_dict()
        with self._run.learner.gathered(True, place):
            if self._run.step.strategy.workers.rank == 0:
                scripts.update(self._script, self._subject)
                place["script"] = self._script
                self._leave_history_out(place["callbacks"])
                save_model(self._subject, path, self._signature, place, self._digests)

    def _leave_history_out(self, callbacks: list[list[Any]]) -> None:
        """It is all that grows with the run, and the file has it once already."""
        history: Any = self._run.learner.history
        keys = history.state_dict().keys()
        for entry in callbacks:
            if entry[0] == type(history).__name__ and getattr(entry[1], "keys", set)() == keys:
                entry[1] = _IN_HISTORY

    @inert.opening()
    def restore(self, path: Location) -> None:
        """Put a backup into the model and its fit, from `on_train_begin` or `on_epoch_begin`.

        Every worker must call it. An edit to the script since then takes effect, or is refused.
        """
        run, self._is_refused = self._run, True
        try:
            decoder = Decoder(path, device=run.learner.device)
        except LoadError as error:
            raise DamagedBackupError(*error.args) from error
        if "run" not in decoder:
            raise ValueError(f"{path} is a saved model, not a backup. {_FIX}")
        place = decoder.get("run", dict)
        for entry in place["callbacks"]:
            if isinstance(entry[1], str) and entry[1] == _IN_HISTORY:
                entry[1] = decoder.get("history")
        if self._edits is None or self._edits[0] != path:
            self._edits = path, self._compare(decoder, place)
        loading.restore(self._subject, decoder, then=lambda: run.load_state_dict(place))
        self._edits[1].apply(self._subject)
        run.keep_training(wake_all=True)
        self._script, self._is_refused = self._edits[1].record, False
        for name, (_, values, _) in decoder.get("variables").items():
            for key, value in values.items():
                if value is not None:  # Training has changed it, whatever this process began with.
                    self._digests.pop((name, key), None)

    def close(self) -> None:
        """Call it when the fit has ended, however it ended."""
        if not self._is_refused:  # Or the next try would take the user's edits for training's.
            scripts.note_end(self._subject, self._run)

    def _compare(self, decoder: Decoder, place: Mapping[str, Any]) -> scripts.Edits:
        """Return the edits that take effect, or raise before anything has changed."""
        run, path, workers = self._run, decoder.path, self._run.step.strategy.workers
        if change := self._other_model(decoder):
            raise ValueError(f"The backup {path} is of a different model ({change}). {_FIX}")
        if place["epoch"] + bool(place["batches_done"]) > run.epochs:
            raise ValueError(f"The backup {path} has gone past epochs={run.epochs}. {_FIX}")
        saved = place.get("script")
        if saved is None:
            edits = scripts.without_record(decoder.get("note"), self._script, run)
            if not run.cursor.has_data_of(place["workers"][0]["feed"]):
                edits.refusal = "a run on other data, or on another split of it"
        else:
            edits = scripts.compare(saved, self._script, self._subject, run, len(place["workers"]))
        if edits.names and not edits.refusal and run.would_be_over(place):
            edits.refusal = f"a finished run, so an edit cannot take effect ({edits.names[0]})"
        reorders = [name for name in edits.names if name.startswith(("batch_size:", "shuffle:"))]
        if reorders and not edits.refusal and place["batches_done"]:
            edits.refusal = (
                f"a run in the middle of an epoch, whose rows would repeat or be left out "
                f"({reorders[0]}). Use the same data and batch size, in the same order"
            )
        if refusal := workers.from_rank_zero(edits.refusal):
            raise ValueError(f"The backup {path} is of {refusal}. {_FIX}")
        return edits

    def _other_model(self, decoder: Decoder) -> str | None:
        # Training may change the signature, and this model may be fresh or the interrupted one.
        own, saved = self._signature, [decoder.get("note"), decoder.get("signature")]
        if any(decoder.versions.get(name, v) != v for name, v in names.versions().items()):
            own, *saved = map(snapshot.without_settings, (own, *saved))
        differences = [snapshot.difference(one, own, *own) for one in saved]
        if all(differences):
            return differences[0]
        losses = decoder.get("training").get("losses", {})
        for key, loss in self._run.learner.compiled().objective.modules().items():
            then, now = losses.get(key, {}).keys(), loss.state_dict().keys()
            for name in sorted(then ^ now):
                return f"{key}'s {name} is only {'here' if name in now else 'in the file'}"
        return None
