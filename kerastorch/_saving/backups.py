"""Backups: a whole model, with the place that its fit has reached."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerastorch._base.files import LoadError, Location, PathLike, as_path
from kerastorch._base.messages import warn
from kerastorch._engine.run import Run
from kerastorch._saving import loading, names, snapshot, variables
from kerastorch._saving.decode import Decoder
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.writing import save_model


def backup_files(folder: PathLike) -> tuple[Location, Location]:
    """Return where the latest backup goes, and the one before it."""
    folder = as_path(folder)
    return folder / "kerastorch-backup.h5", folder / "kerastorch-backup-previous.h5"


def read_run(path: Location) -> Mapping[str, Any] | None:
    """Return a backup's place in its run, or None if there is no such backup to be read."""
    with suppress(LoadError, FileNotFoundError, NotADirectoryError):
        place: Mapping[str, Any] = Decoder(path).get("run")
        return place
    return None


class Backups:
    """Made before training, so that it knows the model and the data as a rerun will build them."""

    def __init__(self, subject: SavedModel, run: Run) -> None:
        self._subject, self._run = subject, run
        run.cursor.take_fingerprint()
        asked = run.step.updater.rate_asked
        rate = {} if asked is None else {"": repr(asked)}
        self._signature = snapshot.signature(subject) | {"rate": rate}
        self._digests = variables.digests(subject)

    def can_write(self) -> bool:
        """Say whether a backup would be whole now. Half-accumulated gradients are not in it."""
        return self._run.step.updater.is_between_updates()

    def write(self, path: Path) -> None:
        """Every worker must call it, and worker 0 writes."""
        place = self._run.state_dict()
        with self._run.learner.gathered(True, place):
            if self._run.step.strategy.workers.rank == 0:
                save_model(self._subject, path, self._signature, place, self._digests)

    def restore(self, path: Path) -> None:
        """Put a backup into the model and its fit, from `on_train_begin` or `on_epoch_begin`."""
        run, own = self._run, self._signature
        decoder = Decoder(path, device=run.learner.device)
        fix = "Give each fit a backup_dir of its own, or delete the file to start again."
        if "run" not in decoder:
            raise ValueError(f"{path} is a saved model, not a backup. {fix}")
        place = decoder.get("run")
        # Training may change the signature, and this model may be fresh or the interrupted one.
        kinds = [kind for kind in own if kind != "rate"]
        saved = [decoder.get("note"), decoder.get("signature")]
        if any(decoder.versions.get(name, v) != v for name, v in names.versions().items()):
            own, *saved = map(snapshot.without_settings, (own, *saved))
        differences = [snapshot.difference(one, own, *kinds) for one in saved]
        if all(differences):
            raise ValueError(f"The backup {path} is of a different model ({differences[0]}). {fix}")
        if place["epoch"] + bool(place["batches_done"]) > run.epochs:
            raise ValueError(f"The backup {path} has gone past epochs={run.epochs}. {fix}")
        if not run.cursor.has_data_of(place["workers"][0]["feed"]):
            raise ValueError(
                f"The backup {path} is of a run on other data, or on another split of it. Seed "
                f"what shuffles or splits it. {fix} To train that model on this data, use "
                "Model.load."
            )
        # No refusal, since a script may set it from a search that comes out otherwise each time.
        if own["rate"] and (change := snapshot.difference(decoder.get("note"), own, "rate")):
            warn(f"The run goes on at the rate in the backup {path} ({change}). {fix}")
        loading.restore(self._subject, decoder, then=lambda: run.load_state_dict(place))
        for name, (_, values, _) in decoder.get("variables").items():
            for key in values:  # Training has changed it, whatever this process began with.
                self._digests.pop((name, key), None)
