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

import numpy as np
import torch
from torch import nn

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
from kerastorch._saving import SavedModel, generators, variables
from kerastorch.callbacks import BackupAndRestore, Callback, History
from kerastorch.callbacks._history import without_model
from kerastorch.callbacks._list import as_callbacks
from kerastorch.exceptions import AdviceWarning

_AS_IN_A_BACKUP = (int, float, np.ndarray, torch.Tensor, torch.Generator, *generators.KINDS)
_SLICES_MISSING = (
    "The sharded workers did not all hand back their slices of one update, so the model is as it "
    "was before this fit. BackupAndRestore keeps such a run."
)


def fit_on_workers(
    assemble: Callable[[Any], Assembly], model: Any, arguments: FitArguments
) -> History:
    learner, callbacks = assemble(model).learner, as_callbacks(arguments.callbacks)
    learner.check_trainable()
    check_settings(learner)
    learner.compiled().updater.flush()
    if learner.shard:  # Or each worker would open the whole model on its device.
        learner.lock.exclusive(learner.move, learner.devices, learner.strategy.workers)
    for callback in callbacks:
        for value in vars(callback).values():
            if isinstance(value, str | Path) and str(value).startswith("memory:/"):
                raise ValueError(
                    f"{type(callback).__name__} would write {value} in a worker process, and it "
                    "would be lost when that ends. Use a folder or a bucket, or one device."
                )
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
        except BaseException as error:  # The epochs that were trained are not lost.
            if not job.take_back(folder / "results.0"):
                error.args = (f"{error}\n{_SLICES_MISSING}",)  # It keeps its class.
            raise
        if not job.take_back(folder / "results.0"):
            raise RuntimeError(_SLICES_MISSING)
        job.report_left_behind()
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
        # Those in attributes, in the order in which they are met.
        self._shards: dict[str, torch.Tensor] = {}
        self._left_behind: dict[str, bool] = {}  # By attribute: whether it is a container.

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
        attributes: dict[str, dict[str, Any]] = {}
        self._shards = {}
        for key, now in self._attributes().items():
            before, attributes[key] = self._before[2].get(key, {}), {}
            for name, (value, pickled) in now.items():
                in_place = name in before and before[name][0] is value
                if not in_place or before[name][1] != pickled:
                    attributes[key][name] = (
                        pickled,
                        in_place,
                        isinstance(value, list | dict | set),
                    )
        weights, state = learner.module.state_dict(), learner.state_dict()
        leaves = named_leaves([weights, state]) if learner.shard else ()
        self._shards |= {name: one for name, one in leaves if shards.is_shard(one)}
        own = {
            "slices": {name: shards.local(one).cpu() for name, one in self._shards.items()},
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

    def take_back(self, path: Path) -> bool:
        """Put the results, if any, into the caller's model. Return False if slices are missing."""
        if not path.exists():
            return True
        results = None
        try:
            results = transport.unpack(path)
            if results["shards"] and not self._join(results, path):
                return False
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
        return True

    def report_left_behind(self) -> None:
        """A file or a lock is of no use outside its process, but a container may hold results."""
        for name, is_container in self._left_behind.items():
            if is_container:
                raise TypeError(
                    f"The model is trained, but {name} holds something that cannot be pickled, so "
                    "what the workers put there is lost. Keep only plain data and tensors in it."
                )
            warn(f"{name} cannot be pickled, so it stays in worker 0.", AdviceWarning)

    def _join(self, results: dict[str, Any], path: Path) -> bool:
        """Fill the sharded tensors in worker 0's results, if all their slices are there."""
        ranks = range(1, len(self._assemble(self._model).learner.devices))
        paths = [path.with_suffix(f".{rank}") for rank in ranks]
        everyones = [results, *(transport.unpack(one) for one in paths if one.exists())]
        if [one["updates"] for one in everyones] != [results["updates"]] * (len(paths) + 1):
            return False
        for name, blank in results["shards"].items():
            slices = [one["slices"].pop(name) for one in everyones]
            blank.copy_(slices[0] if slices[0].shape == blank.shape else torch.cat(slices))
        return True

    def _take(self, results: dict[str, Any]) -> None:
        learner, shared = self._assemble(self._model).learner, self._shared() | results["shards"]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return shared[name]

        learner.widen_like(results["weights"], learner.module.state_dict(keep_vars=True))
        learner.module.load_state_dict(results["weights"])
        variables.put_back(SavedModel(self._model, learner), results["variables"], same_run=True)
        learner.history = None  # The last fit's record stays as it is.
        learner.load_state_dict(results["state"])
        set_random_state(results["random"], learner.device)
        for key, holder in self._holders().items():
            for name, (pickled, in_place, is_container) in results["attributes"][key].items():
                if pickled is None:
                    self._left_behind[f"{type(holder).__name__}.{name}"] = is_container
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

    def _holders(self) -> dict[str, Any]:
        """Name the objects whose attributes training may change."""
        layers = self._assemble(self._model).learner.module.named_modules()
        callbacks = {f"callback {index}": one for index, one in enumerate(self._callbacks)}
        return {"model": self._model, **callbacks, **{f":{name}": one for name, one in layers}}

    def _attributes(self) -> dict[str, dict[str, tuple[Any, bytes | None]]]:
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

        return {
            key: {
                name: (value, pickled(value))
                for name, value in vars(holder).items()
                if _is_handed_back(holder, name, value)
            }
            for key, holder in self._holders().items()
        }


def _is_handed_back(holder: object, name: str, value: object) -> bool:
    if callable(value) and hasattr(value, "__name__"):
        return False
    # A layer's numbers, arrays and generators come back as a backup's do, in place. Its private
    # names are torch's tables, and what sharding has added.
    is_covered = name.startswith("_") or isinstance(value, _AS_IN_A_BACKUP)
    return not (isinstance(holder, nn.Module) and is_covered)
