"""What a process sends to the workers that it starts, and what it takes back.

These files are pickles, but they never leave a private temporary folder.
"""

import copy
import mmap
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kerastorch._messages import warn
from kerastorch._random import get_random_state, set_random_state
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


def _attributes(holder: Any, model: "Model") -> dict[str, bytes | None]:
    """Pickle what an object holds, one attribute at a time, so that one failure loses no other."""
    module = model.module
    ours = [
        model,
        model._state,
        *module.modules(),
        *module.parameters(),
        *model.optimizers.values(),
    ]
    known = set(map(id, ours))
    found: dict[str, bytes | None] = {}
    for name, value in vars(holder).items():
        if id(value) not in known and not (callable(value) and hasattr(value, "__name__")):
            try:
                found[name] = pickle.dumps(value)
            except UNPICKLABLE:
                found[name] = None
    return found


def gather_results(model: "Model", callbacks: list[Callback]) -> dict[str, Any]:
    state = model._state
    return {
        "weights": state.module.state_dict(),
        "trainable": [parameter.requires_grad for parameter in state.module.parameters()],
        "state": state.state_dict(),
        "random": get_random_state(state.device),
        "attributes": [_attributes(holder, model) for holder in (model, *callbacks)],
    }


def take_results(model: "Model", callbacks: list[Callback], results: dict[str, Any]) -> None:
    state = model._state
    state.module.load_state_dict(results["weights"])
    for parameter, trainable in zip(state.module.parameters(), results["trainable"], strict=True):
        parameter.requires_grad = trainable
    if results["state"]["history"] is not None:
        state.history = copy.copy(state.history)  # The last fit's record stays as it is.
    state.load_state_dict(results["state"])
    set_random_state(results["random"], state.device)
    for holder, attributes in zip((model, *callbacks), results["attributes"], strict=True):
        for name, pickled in attributes.items():
            if pickled is None:
                warn(f"{type(holder).__name__}.{name} cannot be pickled, so it stays in worker 0.")
            else:
                vars(holder)[name] = pickle.loads(pickled)
