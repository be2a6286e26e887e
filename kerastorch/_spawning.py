"""`fit` on a list of devices: the job that each worker runs, and what the caller takes back."""

import io
import multiprocessing
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.fitting import FitArguments, fit
from kerastorch._assembly.sharded import check_settings
from kerastorch._base.messages import warn
from kerastorch._base.random import get_random_state, set_random_state
from kerastorch._base.termination import putting_off_sigterm
from kerastorch._base.tree import named_leaves
from kerastorch._base.undo import refill
from kerastorch._devices import launch, shards, transport
from kerastorch._devices.blocks import distribute
from kerastorch._devices.workers import Workers
from kerastorch._saving import SavedModel, variables
from kerastorch.callbacks import BackupAndRestore, Callback, History
from kerastorch.callbacks._history import without_model
from kerastorch.callbacks._list import as_callbacks


def fit_on_workers(
    assemble: Callable[[Any], Assembly], model: Any, arguments: FitArguments
) -> History:
    learner, callbacks = assemble(model).learner, as_callbacks(arguments.callbacks)
    learner.check_trainable()
    check_settings(learner)
    learner.compiled().updater.flush()
    for callback in callbacks:
        callback.set_model(model)  # Here, where it can tell this model from one it served before.
    job = _Job(assemble, model, arguments, get_random_state(learner.device))
    backs_up = any(isinstance(one, BackupAndRestore) for one in callbacks)
    passing_on = _passing_sigterm_on() if backs_up else nullcontext()
    with passing_on, TemporaryDirectory(prefix="kerastorch-") as name:
        folder = Path(name)
        try:
            transport.pack(job, folder / "job")
        except transport.UNPICKLABLE as error:
            raise TypeError(f"{error}. {launch.PICKLE_FIX}") from error
        try:
            launch.run_workers(folder, learner.devices)
        finally:
            # Also after Ctrl-C or an error: the epochs that were trained are not lost.
            if (folder / "results.0").exists():
                job.take_back(folder / "results.0")
    if own := next((one for one in callbacks if isinstance(one, History)), None):
        learner.history = without_model(own)
    history: History = model.history
    return history


@contextmanager
def _passing_sigterm_on() -> Iterator[None]:
    """Outlive a SIGTERM until the workers have backed up. They would end with this process."""
    others = set(multiprocessing.active_children())

    def pass_on() -> None:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()

    with putting_off_sigterm(pass_on) as received:
        try:
            yield
        except KeyboardInterrupt:  # In a worker, that is the signal's usual course.
            if not received:
                raise


class _Job:
    """Worker 0 hands back what a backup holds, and the attributes that training has changed.

    Of sharded tensors each worker hands back its own slices, as one that has failed cannot gather.
    """

    def __init__(
        self, assemble: Callable[[Any], Assembly], model: Any, arguments: FitArguments, random: Any
    ) -> None:
        self._assemble, self._model, self._arguments = assemble, model, arguments
        self._callbacks: list[Callback] = as_callbacks(arguments.callbacks)
        self._random = random
        self._before: Any = None
        self._shards: dict[
            str, torch.Tensor
        ] = {}  # Those in attributes, in the order in which they are met.

    def run(self, device: torch.device, workers: Workers) -> None:
        assembly = self._assemble(self._model)
        learner, subject = assembly.learner, SavedModel(self._model, assembly.learner)
        setup = learner.compiled()
        holders = [self._model, *self._callbacks, setup.updater, *self._model.optimizers.values()]
        distribute(learner.module, learner.shard, device, workers, [*holders, setup.penalty])
        learner.move([device], workers, self._model)
        set_random_state(self._random, device)
        if workers.rank == 0 or learner.shard:
            self._before = learner.history, variables.digests(subject), self._attributes()
        fit(assembly, self._arguments)

    def results(self) -> dict[str, Any] | None:
        learner = self._assemble(self._model).learner
        if self._before is None or learner.history is self._before[0]:  # Training never began.
            return None
        attributes, self._shards = [], {}
        for before, now in zip(self._before[2], self._attributes(), strict=True):
            changes = {}
            for name, (value, pickled) in now.items():
                in_place = name in before and before[name][0] is value
                if not in_place or before[name][1] != pickled:
                    changes[name] = (pickled, in_place)
            attributes.append(changes)
        weights, state = learner.module.state_dict(), learner.state_dict()
        leaves = named_leaves([weights, state]) if learner.shard else ()
        self._shards |= {name: one for name, one in leaves if shards.is_shard(one)}
        own = {
            "slices": {name: shards.local(one) for name, one in self._shards.items()},
            "updates": learner.compiled().updater.updates_done(),
        }
        if learner.strategy.workers.rank > 0:
            return own
        return own | {
            "shards": self._shards,
            "weights": weights,
            "variables": variables.gather(SavedModel(self._model, learner), self._before[1]),
            "state": state,
            "random": get_random_state(learner.device),
            "attributes": attributes,
        }

    def take_back(self, path: Path) -> None:
        results = None
        try:
            results = transport.unpack(path)
            if not results["shards"] or self._join(results, path):
                self._take(results)
        except Exception as error:
            if results and results["shards"]:  # The file has only worker 0's slices.
                transport.pack(results, path)
            kept = shutil.move(path, Path(mkdtemp(prefix="kerastorch-results-"), "results.pt"))
            raise RuntimeError(
                "The workers' results do not fit this model, as happens when training adds "
                "parameter groups or changes layers. Do that between two fits, or use torchrun. "
                f"The trained weights are torch.load({str(kept)!r}, weights_only=False)['weights']."
            ) from error

    def _join(self, results: dict[str, Any], path: Path) -> bool:
        """Fill the sharded tensors in worker 0's results, if all their slices are there."""
        ranks = range(1, len(self._assemble(self._model).learner.devices))
        paths = [path.with_suffix(f".{rank}") for rank in ranks]
        everyones = [results, *(transport.unpack(one) for one in paths if one.exists())]
        if [one["updates"] for one in everyones] != [results["updates"]] * (len(paths) + 1):
            warn(
                "The sharded workers did not all hand back their slices of one update, so the "
                "model is as it was before this fit. BackupAndRestore keeps such a run."
            )
            return False
        for name, blank in results["shards"].items():
            slices = [one["slices"].pop(name).cpu() for one in everyones]
            blank.copy_(slices[0] if slices[0].shape == blank.shape else torch.cat(slices))
        return True

    def _take(self, results: dict[str, Any]) -> None:
        learner, shared = self._assemble(self._model).learner, self._shared() | results["shards"]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return shared[name]

        learner.module.load_state_dict(results["weights"])
        variables.put_back(SavedModel(self._model, learner), results["variables"], same_run=True)
        learner.history = None  # The last fit's record stays as it is.
        learner.load_state_dict(results["state"])
        set_random_state(results["random"], learner.device)
        holders = (self._model, *self._callbacks)
        for holder, attributes in zip(holders, results["attributes"], strict=True):
            kind = type(holder).__name__
            for name, (pickled, in_place) in attributes.items():
                if pickled is None:
                    warn(f"{kind}.{name} cannot be pickled, so it stays in worker 0.")
                    continue
                old, new = vars(holder).get(name), Unpickler(io.BytesIO(pickled)).load()
                if in_place and isinstance(old, list | dict | set):
                    refill(old, new)  # The script may hold it too.
                else:
                    vars(holder)[name] = new

    def _shared(self) -> dict[str, Any]:
        """Name the objects that the caller has too. A copy would be cut off from training."""
        learner = self._assemble(self._model).learner
        shared: dict[str, Any] = {"model": self._model, "learner": learner}
        shared |= {f"callback {index}": one for index, one in enumerate(self._callbacks)}
        shared |= {f"optimizer {name}": one for name, one in self._model.optimizers.items()}
        for key, module in learner.modules().items():
            named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
            shared |= {f"{key}:{name}": value for name, value in named}
        return shared

    def _attributes(self) -> list[dict[str, tuple[Any, bytes | None]]]:
        """Pickle the attributes one at a time, so that one failure loses no other."""
        names = {id(value): name for name, value in self._shared().items()}
        found = self._shards

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                if id(value) not in names and shards.is_shard(value):
                    names[id(value)] = name = f"shard {len(found)}"
                    found[name] = value
                return names.get(id(value))

        def pickled(value: Any) -> bytes | None:
            with suppress(*transport.UNPICKLABLE):
                Pickler(file := io.BytesIO()).dump(value)
                return file.getvalue()
            return None

        return [
            {
                name: (value, pickled(value))
                for name, value in vars(holder).items()
                if not (callable(value) and hasattr(value, "__name__"))
            }
            for holder in (self._model, *self._callbacks)
        ]
