"""What a process sends to the workers that it starts, and what it takes back.

These files are pickles, but they never leave a private temporary folder.
"""

import copy
import io
import mmap
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kerastorch._messages import warn
from kerastorch._random import get_random_state, set_random_state
from kerastorch._undo import refill
from kerastorch.callbacks._base import Callback

if TYPE_CHECKING:
    from kerastorch._model import Model

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


def _open_memmap(filename: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    whole = np.memmap(filename, dtype=np.uint8, mode="r")
    return np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)


def _open_hdf5(filename: str, name: str) -> Any:
    import h5py

    # The caller has the file open, perhaps for writing, which locks it.
    return h5py.File(filename, "r", locking=False)[name]


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class _Pickler(pickle.Pickler):
    """Sends arrays that live on disk by name, since they may not fit in memory."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            root: Any = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            if isinstance(root.base, mmap.mmap):
                offset = root.offset + _address(value) - _address(root)
                place = (value.filename, offset, value.shape, value.dtype, value.strides)
                return _open_memmap, place
        if "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].Dataset):
            value.file.flush()
            return _open_hdf5, (value.file.filename, value.name)
        return NotImplemented


def pack(value: Any, path: Path) -> None:
    pickling = SimpleNamespace(Pickler=_Pickler, __name__="pickle")
    torch.save(value, path, pickle_module=pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def unpack(path: Path, moves: dict[str, str] | None = None) -> Any:
    return torch.load(path, map_location=moves, weights_only=False)


def _shared(model: "Model", callbacks: list[Callback]) -> dict[str, Any]:
    """Name the objects that the caller has too. A copy of one would be cut off from training."""
    shared: dict[str, Any] = {"model": model, "state": model._state}
    shared |= {f"callback {index}": one for index, one in enumerate(callbacks)}
    shared |= {f"optimizer {name}": one for name, one in model.optimizers.items()}
    for key, module in model._state.modules().items():
        named = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        shared |= {f"{key}:{name}": value for name, value in named}
    return shared


class Results:
    """Made before worker 0 trains, so that only what training changes is handed back."""

    def __init__(self, model: "Model", callbacks: list[Callback]) -> None:
        self._model, self._callbacks = model, callbacks
        self._digests, self._before = model._store.digests(), self._attributes()

    def _attributes(self) -> list[dict[str, tuple[Any, bytes | None]]]:
        """Pickle the attributes one at a time, so that one failure loses no other."""
        names = {id(value): name for name, value in _shared(self._model, self._callbacks).items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> str | None:
                return names.get(id(value))

        def pickled(value: Any) -> bytes | None:
            with suppress(*UNPICKLABLE):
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

    def gather(self) -> dict[str, Any]:
        state, attributes = self._model._state, []
        for before, now in zip(self._before, self._attributes(), strict=True):
            changes = {}
            for name, (value, pickled) in now.items():
                in_place = name in before and before[name][0] is value
                if not in_place or before[name][1] != pickled:
                    changes[name] = (pickled, in_place)
            attributes.append(changes)
        return {
            "weights": state.module.state_dict(),
            "variables": self._model._store.variables(self._digests),
            "state": state.state_dict(),
            "random": get_random_state(state.device),
            "attributes": attributes,
        }


def take_results(model: "Model", callbacks: list[Callback], results: dict[str, Any]) -> None:
    state, shared = model._state, _shared(model, callbacks)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return shared[name]

    state.module.load_state_dict(results["weights"])
    model._store.set_variables(results["variables"])
    if results["state"]["history"] is not None:
        state.history = copy.copy(state.history)  # The last fit's record stays as it is.
    state.load_state_dict(results["state"])
    set_random_state(results["random"], state.device)
    for holder, attributes in zip((model, *callbacks), results["attributes"], strict=True):
        for name, (pickled, in_place) in attributes.items():
            if pickled is None:
                warn(f"{type(holder).__name__}.{name} cannot be pickled, so it stays in worker 0.")
                continue
            old, new = vars(holder).get(name), Unpickler(io.BytesIO(pickled)).load()
            if in_place and isinstance(old, list | dict | set):
                refill(old, new)  # The script may hold it too.
            else:
                vars(holder)[name] = new
