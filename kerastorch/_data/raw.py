"""Data that a preprocessor has yet to turn into tensors."""

from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from kerastorch._base.tree import describe, leaves, named_leaves, with_leaves
from kerastorch._data.readers import (
    BLOCK_BYTES,
    ArrayReader,
    Rows,
    StoredReader,
    TensorReader,
    _is_from,
    _is_sparse,
    as_reader,
    blocks_of,
    is_array,
    is_frame,
)

_OBJECT_BYTES = 256  # A guess at a sentence's size, or a cell's.
_MOST_KEPT = 2**28  # Bytes of results that are kept, rather than made again in each epoch.


def as_raw(value: Any) -> Any:
    """Return a list or a series as a NumPy array that has lost no value, and the rest as it is."""
    if _is_from(value, "pandas", "Series", "Index") or _is_from(value, "polars", "Series"):
        array = np.asarray(value.to_numpy())
        if array.dtype.kind != "f" or str(value.dtype).lower().startswith("float"):
            return array
        value = value.to_list()  # Integers with a gap, which floats would round.
    if not isinstance(value, list | tuple | range):
        return value
    if len(value) and isinstance(value[0], torch.Tensor):
        return torch.stack([torch.as_tensor(one) for one in value])
    array = np.array(value, dtype=object)
    kinds = set(map(type, array.flat))
    if not all(issubclass(kind, Real | np.bool_) for kind in kinds):
        return array
    numbers = np.array(value)
    is_rounded = numbers.dtype.kind == "f" and any(issubclass(kind, Integral) for kind in kinds)
    return array if is_rounded and (np.abs(numbers) > 2**53).any() else numbers


class RawReader:
    """Hands out some rows of an array, a frame or a list, which may hold anything."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.values = name, as_raw(value)
        if not (is_array(self.values) and len(getattr(self.values, "shape", ()))):
            raise TypeError(
                f"{name} must be an array, tensor, frame or list with one entry a sample, but got "
                f"{describe(value)}. Put a single sample in a list."
            )
        self.shape: tuple[int, ...] = tuple(self.values.shape)
        dtype = getattr(self.values, "dtype", None)
        is_object = getattr(dtype, "kind", None) == "O"
        item_bytes = _OBJECT_BYTES if is_object else getattr(dtype, "itemsize", 8)
        self.row_bytes = max(1, int(np.prod(self.shape[1:])) * item_bytes)
        self._numbers: ArrayReader | None = None
        is_stored = _is_from(value, "h5py", "Dataset") or isinstance(value, np.memmap)
        if torch.is_tensor(self.values) or _is_sparse(value) or np.ma.is_masked(value):
            self._numbers = as_reader(name, self.values, lambda _, frame: frame)
        elif not (is_stored or is_frame(value)):
            self.values = np.asarray(self.values)
        self.in_ram = not (is_stored or _is_sparse(value))

    def take(self, rows: Rows) -> Any:
        if self._numbers is not None:
            return self._numbers.take(rows)
        index, values = rows if isinstance(rows, slice) else rows.numpy(), self.values
        if is_frame(values):
            return getattr(values, "iloc", values)[index]
        if isinstance(values, np.ndarray):
            return np.array(values[index], order="C")  # A copy, which a user's code may write to.
        values = values.asstr() if values.dtype.kind == "O" else values
        if isinstance(index, slice):
            return values[index]
        unique, inverse = np.unique(index, return_inverse=True)  # As h5py needs them.
        return values[unique][inverse]

    def blocks(self, rows: range | torch.Tensor | None = None) -> Iterator[Any]:
        rows = range(self.shape[0]) if rows is None else rows
        return map(self.take, blocks_of(rows, self.row_bytes))


def preprocess(preprocessor: Any, rows: Any, name: str) -> Any:
    """Return the result for some rows, or an error that says where in the data they are."""
    try:
        return preprocessor(rows)
    except (ValueError, TypeError) as error:
        error.args = (f"In {name}: {error}",)
        raise


class _Results:
    """What a preprocessor gives for the latest rows, since each of its tensors has a reader."""

    def __init__(self, preprocessor: Any, raw: RawReader) -> None:
        self.preprocessor, self.raw = preprocessor, raw
        self._latest: tuple[Rows | None, list[torch.Tensor | None]] = None, []

    def of(self, rows: Rows) -> Any:
        taken = self.raw.take(rows)
        result = preprocess(self.preprocessor, taken, self.raw.name)
        found = leaves(result)
        if not found or not all(torch.is_tensor(t) and t.shape[:1] == (len(taken),) for t in found):
            raise TypeError(
                f"{type(self.preprocessor).__name__}.transform must return tensors with one entry "
                f"a row, but gave {describe(result)} for {len(taken)} rows."
            )
        return result

    def take(self, rows: Rows, index: int) -> torch.Tensor:
        if self._latest[0] is not rows or self._latest[1][index] is None:
            self._latest = rows, leaves(self.of(rows))
        found = self._latest[1]
        values, found[index] = found[index], None
        return values  # type: ignore[return-value]


class PreprocessedReader(StoredReader):
    """One tensor of a preprocessor's result, which is made when its rows are asked for."""

    def __init__(self, name: str, first: torch.Tensor, results: _Results, index: int) -> None:
        super().__init__(name, first)
        self._results, self._index = results, index
        self.shape = (results.raw.shape[0], *self.shape[1:])
        self.row_bytes = max(self.row_bytes, results.raw.row_bytes)
        if not results.preprocessor.fixed_shape:
            self.row_bytes = BLOCK_BYTES  # So that each batch is read by itself.

    def take(self, rows: Rows) -> torch.Tensor:
        return self._results.take(rows, self._index)

    def blocks_to_check(self) -> Iterator[tuple[int, torch.Tensor]]:
        start = 0
        for block in self.blocks() if self._results.raw.in_ram else ():
            yield start, block
            start += len(block)


def preprocessed_readers(preprocessor: Any, raw: RawReader, keeps: bool) -> Any:
    """Return a reader for each tensor of the result. With `keeps`, it is made once if it fits."""
    results, count = _Results(preprocessor, raw), raw.shape[0]
    if not count:
        raise ValueError(f"{raw.name} has no rows. Pass at least one sample.")
    first = results.of(slice(0, 1))
    named = list(named_leaves(first, raw.name))
    size = sum(one.nbytes for _, one in named)
    if not (keeps and raw.in_ram and preprocessor.fixed_shape and size * count <= _MOST_KEPT):
        readers = (PreprocessedReader(*one, results, index) for index, one in enumerate(named))
        return with_leaves(first, readers)
    blocks = [
        leaves(results.of(rows)) for rows in blocks_of(range(count), max(size, raw.row_bytes))
    ]
    joined = zip(named, zip(*blocks, strict=True), strict=True)
    return with_leaves(first, (TensorReader(name, torch.cat(parts)) for (name, _), parts in joined))


def _one_array(preprocessor: Any, data: Any, name: str) -> Any:
    if isinstance(data, Mapping) and len(data) == 1:  # What a dict sample has beside its target.
        data = next(iter(data.values()))
    first = data[0] if isinstance(data, tuple | list) and data else None
    is_several = is_array(first) and getattr(first, "ndim", 1) > 0
    is_several = is_several and (isinstance(data, tuple) or preprocessor.takes == "tensors")
    is_several = is_several or (isinstance(data, tuple) and isinstance(first, list))
    if is_several or isinstance(data, Mapping):
        raise ValueError(
            f"{name} is {describe(data)}, which means several arrays, but it has one preprocessor. "
            "Pass a dict or tuple of preprocessors in the same shape, with None for a part that "
            "needs none. If it holds one array a sample, join them with numpy.stack."
        )
    return data


def map_paired(function: Any, preprocessors: Any, data: Any, name: str, other: Any = None) -> Any:
    """Return `data` with `function(preprocessor, part, its name)` for each part that has one.

    `other(its name, part)` replaces each of the remaining parts.
    """
    if preprocessors is None or data is None:
        return data if other is None else other(name, data)
    if not isinstance(preprocessors, Mapping | tuple | list):
        return function(preprocessors, _one_array(preprocessors, data, name), name)
    if isinstance(preprocessors, Mapping):
        if not (isinstance(data, Mapping) or is_frame(data)):
            raise ValueError(
                f"The preprocessors have the keys {list(preprocessors)}, but {name} is "
                f"{describe(data)}. Pass a dict with those keys."
            )
        keys = list(data if isinstance(data, Mapping) else data.columns)
        if missing := [key for key in preprocessors if key not in keys]:
            raise ValueError(
                f"{name} lacks {missing}, for which the model has preprocessors. It has {keys}."
            )
        # A frame's other columns are no inputs, as one of them may be the target.
        keys = keys if isinstance(data, Mapping) else list(preprocessors)
        return {
            key: map_paired(function, preprocessors.get(key), data[key], f"{name}[{key!r}]", other)
            for key in keys
        }
    if not isinstance(data, tuple | list) or len(data) != len(preprocessors):
        raise ValueError(
            f"There are {len(preprocessors)} preprocessors for {name}, but it is {describe(data)}. "
            "Pass a tuple with one entry for each. None stands for a part that needs none."
        )
    parts = [
        map_paired(function, one, data[index], f"{name}[{index}]", other)
        for index, one in enumerate(preprocessors)
    ]
    return getattr(data, "_make", tuple)(parts)
