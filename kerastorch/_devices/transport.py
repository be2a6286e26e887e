"""What a process sends to the workers that it starts, and what it takes back.

These files are pickles, but they never leave a private temporary folder.
"""

import mmap
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kerastorch._devices import shards

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


def _open_memmap(filename: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    whole = np.memmap(filename, dtype=np.uint8, mode="r")
    return np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)


def _open_hdf5(filename: str, name: str) -> Any:
    import h5py

    # The caller has the file open, perhaps for writing, which locks it.
    return h5py.File(filename, "r", locking=False)[name]


def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


class _Pickler(pickle.Pickler):
    """Sends arrays that live on disk by name, since they may not fit in memory."""

    def reducer_override(self, value: Any) -> Any:
        if shards.is_shard(value):  # The receiver fills it with every worker's slice.
            return _blank, (tuple(value.shape), value.dtype)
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
