"""Checkpoints and backups, which the callbacks reach through their model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerastorch._files import LoadError
from kerastorch._messages import warn
from kerastorch._saving import loading, names, snapshot, variables
from kerastorch._saving.decode import Decoder
from kerastorch._saving.variables import Digests
from kerastorch._saving.weights import save_weights
from kerastorch._saving.writing import save_model

if TYPE_CHECKING:
    from kerastorch._model import Model


@dataclass
class Store:
    model: Model

    def save_checkpoint(self, path: Path, weights_only: bool, note: Any) -> None:
        if weights_only:
            save_weights(self.model.module, path, note)
        else:
            save_model(self.model, path, note)

    def read_note(self, path: Path) -> Any:
        """Return the note that a checkpoint was saved with, or None if there is none."""
        try:
            return Decoder(path).get("note")
        except (LoadError, OSError):
            return None

    def signature(self) -> Any:
        rate = self.model._state.compiled().updater.rate_asked
        return snapshot.signature(self.model) | {"rate": {} if rate is None else {"": repr(rate)}}

    def digests(self) -> Digests:
        return variables.digests(self.model)

    def variables(self, at_start: Digests) -> Any:
        return variables.gather(self.model, at_start)

    def set_variables(self, saved: Any) -> None:
        variables.put_back(self.model, saved, same_run=True)

    def back_up(self, path: Path, signature: Any, digests: Digests, place: dict[str, Any]) -> None:
        """`signature` and `digests` are from when the fit began, and `place` is the run's state."""
        save_model(self.model, path, signature, place, digests)

    def resume(self, path: Path, own: Any, digests: Digests) -> None:
        """Put a backup into the model and into its `fit`, which began with the signature `own`."""
        run, decoder = self.model._state.run, Decoder(path)
        assert run is not None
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
        if not run.feed.has_data_of(place["workers"][0]["feed"]):
            raise ValueError(
                f"The backup {path} is of a run on other data, or on another split of it. Seed "
                f"what shuffles or splits it. {fix} To train that model on this data, use "
                "Model.load."
            )
        # No refusal, since a script may set it from a search that comes out otherwise each time.
        if own["rate"] and (change := snapshot.difference(decoder.get("note"), own, "rate")):
            warn(f"The run goes on at the rate in the backup {path} ({change}). {fix}")
        loading.restore(self.model, decoder, then=lambda: run.load_state_dict(place))
        for name, (_, values, _) in decoder.get("variables").items():
            for key in values:  # Training has changed it, whatever this process began with.
                digests.pop((name, key), None)
