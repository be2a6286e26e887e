"""One small adapter for each kind of array. Each hands out copies of some of its rows."""

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerastorch._base.tree import describe
from kerastorch._devices.transfer import send

Rows = slice | torch.Tensor
ReadFrame = Callable[[str, Any], NDArray[Any]]
BLOCK_BYTES = 2**20  # How much is read at a time, unless one batch is more.


def _is_from(value: Any, package: str, *classes: str) -> bool:
    # If the package has not been imported, the value cannot be one of its objects.
    module = sys.modules.get(package)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def _is_sparse(value: Any) -> bool:
    return _is_from(value, "scipy.sparse", "spmatrix", "sparray")


def is_frame(value: Any) -> bool:
    return _is_from(value, "pandas", "DataFrame") or _is_from(value, "polars", "DataFrame")


def is_array(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray | torch.Tensor)
        or _is_sparse(value)
        or (hasattr(value, "__array__") and hasattr(value, "__len__"))
    )


def is_numbers(value: Any) -> bool:
    """Say whether `value` is a (nested) list of plain values, rather than of arrays."""
    if not isinstance(value, list | tuple | range):
        return False
    while isinstance(value, list | tuple | range) and len(value):
        value = value[0]
    if isinstance(value, list | tuple | range | numbers.Number | np.generic | str):
        return True
    return getattr(value, "ndim", None) == 0


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """Wrap an array, copying only what torch cannot share."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int64)  # Torch can do little with uint16 and wider.
    elif dtype.kind == "f" and dtype.itemsize > 8:
        dtype = np.dtype(np.float64)
    elif dtype.kind == "c" and dtype.itemsize > 16:
        dtype = np.dtype(np.complex128)
    array = np.require(array, dtype, ["C", "A", "W", "E"])
    # An axis of length 1 counts as contiguous whatever its stride, and torch refuses negative ones.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def as_rows(rows: range | torch.Tensor) -> Rows:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def blocks_of(rows: range | torch.Tensor, row_bytes: int) -> Iterator[Rows]:
    step = max(1, BLOCK_BYTES // row_bytes)
    return (as_rows(rows[start : start + step]) for start in range(0, len(rows), step))


class ArrayReader:
    """An array that is read when its rows are asked for: NumPy, a memmap, an h5py dataset."""

    in_ram = True

    def __init__(self, name: str, values: Any) -> None:
        self.name, self.values = name, values
        self.shape: tuple[int, ...] = tuple(values.shape)
        self.row_bytes = max(1, math.prod(self.shape[1:]) * values.dtype.itemsize)

    def take(self, rows: Rows) -> torch.Tensor:
        if isinstance(rows, slice):
            return from_numpy(np.array(self.values[rows], order="C"))
        return from_numpy(self.values[rows.numpy()])

    def blocks_to_check(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the rows that may hold NaN and are cheap to read, each block with its start."""
        start = 0
        for block in self.blocks() if self.in_ram else ():
            yield start, block
            start += len(block)

    def blocks(self) -> Iterator[torch.Tensor]:
        return map(self.take, blocks_of(range(self.shape[0]), self.row_bytes))


class StoredReader(ArrayReader):
    in_ram = False

    def take(self, rows: Rows) -> torch.Tensor:
        if isinstance(rows, slice) or isinstance(self.values, np.ndarray):
            return super().take(rows)
        # h5py reads only rising indices, each once.
        unique, inverse = np.unique(rows.numpy(), return_inverse=True)
        return from_numpy(self.values[unique][inverse])

    def unpacks_again(self) -> bool:
        """Say whether rows that are read out of order cost a compressed chunk each."""
        if not getattr(self.values, "compression", None) or self.values.chunks[0] == 1:
            return False
        cache: int = self.values.id.get_access_plist().get_chunk_cache()[1]
        return self.shape[0] * self.row_bytes > cache


class SparseReader(ArrayReader):
    in_ram = False  # Not in its dense form.

    def take(self, rows: Rows) -> torch.Tensor:
        return from_numpy(self.values[rows if isinstance(rows, slice) else rows.numpy()].toarray())

    def blocks_to_check(self) -> Iterator[tuple[int, torch.Tensor]]:
        bad = np.flatnonzero(~np.isfinite(self.values.data))
        for row in np.searchsorted(self.values.indptr, bad, "right").tolist():
            yield row - 1, self.take(slice(row - 1, row))


class TensorReader(ArrayReader):
    def take(self, rows: Rows) -> torch.Tensor:
        values: torch.Tensor = self.values
        if isinstance(rows, slice) and values.layout == torch.strided:
            # A copy, or an in-place first layer would write into the user's data.
            return values[rows].clone(memory_format=torch.contiguous_format)
        if isinstance(rows, slice):
            rows = torch.arange(rows.start, rows.stop)
        return values.index_select(0, send(rows, values.device)).to_dense()


def _not_numbers(name: str, dtype: Any) -> TypeError:
    if name.removeprefix("Column ").rpartition(" of ")[2].startswith("y"):
        fix = "For class labels, pass Model(net, target_preprocessor=preprocessing.Labels())."
    elif name.startswith("Column "):
        fix = "Drop it, or pass Model(net, preprocessor=preprocessing.Table())."
    else:
        fix = (
            "For sentences, pass Model(net, preprocessor=preprocessing.Text()). "
            "preprocessing.Lookup() is for categories."
        )
    return TypeError(f"{name} holds {dtype} values, but a network needs numbers. {fix}")


def _numeric(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "O" and not any(isinstance(item, str | bytes) for item in array.flat):
        try:
            array = np.array([np.nan if item is None else item for item in array.tolist()])
            array = array.astype(np.float64) if array.dtype.kind == "O" else array
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} is an object array whose entries are not numbers of one shape. "
                "Pad its rows to one length, or use a Dataset with a collate_fn."
            ) from None
    if array.dtype.kind not in "biufc":
        raise _not_numbers(name, "text" if array.dtype.kind in "OSU" else array.dtype)
    return array


def from_series(name: str, series: Any) -> NDArray[Any]:
    if _is_from(series, "pandas", "Series") and series.dtype.kind in "biuf" and series.hasnans:
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))
    return _numeric(name, np.asarray(series.to_numpy()))


def as_reader(name: str, value: Any, read_frame: ReadFrame) -> ArrayReader:
    if isinstance(value, torch.Tensor):
        value = value.detach() if value.layout == torch.strided else value.detach().to_sparse_coo()
    elif _is_sparse(value):
        return SparseReader(name, value.tocsr())
    elif is_frame(value):
        value = read_frame(name, value)
    elif _is_from(value, "pandas", "Series") or _is_from(value, "polars", "Series"):
        value = from_series(name, value)
    elif isinstance(value, np.memmap) or _is_from(value, "h5py", "Dataset"):
        if value.dtype.kind not in "biufc":
            raise _not_numbers(name, value.dtype)
        return StoredReader(name, value)
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.where(value.mask, np.nan, value.data)
    elif is_array(value) or is_numbers(value):
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(
                f"The rows of {name} differ in length. Pad them to one length, "
                "or use a Dataset with loader_options={'collate_fn': ...}."
            ) from None
        value = _numeric(name, value)
    if not getattr(value, "ndim", 0):
        raise TypeError(
            f"{name} must be an array, tensor, frame or list with one entry a sample, but got "
            f"{describe(value)}."
        )
    return (
        TensorReader(name, value) if isinstance(value, torch.Tensor) else ArrayReader(name, value)
    )


def as_readers(name: str, value: Any, read_frame: ReadFrame) -> Any:
    """Return `value` with the same nesting, and an `ArrayReader` for each array in it."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {
            key: as_readers(f"{name}[{key!r}]", item, read_frame) for key, item in value.items()
        }
    # A tuple is several arrays, also when they are written as lists.
    several = isinstance(value, tuple) and value and not isinstance(value[0], numbers.Number)
    if several or (isinstance(value, list) and not is_numbers(value)):
        items = [as_readers(f"{name}[{i}]", item, read_frame) for i, item in enumerate(value)]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    return as_reader(name, value, read_frame)
