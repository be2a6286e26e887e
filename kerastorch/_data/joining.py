"""Joining batches of outputs into NumPy arrays, with no second copy of the result."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from kerastorch._base.tree import _children, describe, leaves, map_leaves, with_batch_axis
from kerastorch._data.samples import is_records
from kerastorch._devices.precision import at_least_float32

_ONE_SAMPLE = "If x is a single sample, keep its first axis: x[:1] rather than x[0]. "


def _as_array(leaf: Any, size: int, copy: bool) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    leaf = at_least_float32(with_batch_axis(leaf, size))
    leaf = leaf if leaf.layout is torch.strided else leaf.to_dense()
    # Forcing takes four operators, which a prediction of one row notices.
    is_plain = leaf.is_cpu and leaf.dtype is torch.float32 and not leaf.is_neg()
    array = leaf.numpy(force=leaf.requires_grad or not is_plain)
    return array.copy() if copy else array


def as_numpy(output: Any, size: int, copy: bool = False) -> Any:
    """Return one batch's output as arrays, without the scalar loss that some modules add."""
    if isinstance(output, Tensor):
        return _as_array(output, size, copy)
    if isinstance(output, Mapping) and getattr(output.get("loss"), "ndim", None) == 0:
        output = {key: value for key, value in output.items() if key != "loss"}
    # In a list with a mapping for the one sample, the list is the batch's axis.
    whole = {id(leaf) for leaf in _in_records(output)} if size == 1 else set()
    return map_leaves(lambda leaf: _as_array(leaf, size * (id(leaf) not in whole), copy), output)


def _in_records(value: Any) -> list[Any]:
    if type(value) is list and len(value) == 1 and is_records(value):
        return leaves(value)
    return [leaf for _, child in _children(value) or () for leaf in _in_records(child)]


def _items(value: Any) -> Any:
    return value if type(value) in (list, tuple) else ()


def _cannot_join(name: str, problem: str, fix: str = "") -> ValueError:
    return ValueError(
        f"predict joins the batches' outputs row by row, but {name} {problem}. {fix}Use "
        "iter_predict to get the batches one at a time, or override predict_step to return only "
        "what you need."
    )


def is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def _is_left_out(leaf: Any) -> bool:
    is_scalar = isinstance(leaf, numbers.Number) or getattr(leaf, "shape", None) == ()
    return is_scalar or is_cache(leaf)


def _has_rows(leaf: Any, size: int) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.shape[:1] == (size,)


class _Place:
    """Stands for one joined value in the output's nesting."""

    def __init__(self, name: str) -> None:
        self.name = name


class Joiner:
    def __init__(
        self,
        rows: int | None,
        module: nn.Module,
        by_sample: bool = False,
        pad_value: float | None = None,
    ) -> None:
        """`by_sample` says that a list of mappings has one a sample, whatever their shapes."""
        if not isinstance(pad_value, numbers.Real | None):
            raise TypeError(f"pad_value must be a number, but got {pad_value!r}.")
        self._expected, self._module = rows, module
        self._by_sample, self._pad_value = by_sample, pad_value
        self._filled = 0
        self._shape: Any = None  # The first batch's nesting.
        self._joined: dict[str, Any] = {}  # By place: an array, or a list with an item a sample.
        self._left_out: set[str] = set()

    def add(self, output: Any, size: int) -> None:
        found: dict[str, Any] = {}
        shape = self._take_apart(output, "output", size, found)
        for name in self._left_out.intersection(self._joined):  # It passed for a single row.
            del self._joined[name]
            self._shape = shape
        if not found:
            problem = f"is {describe(output)} for a batch of {size} rows"
            raise _cannot_join("output", problem, _ONE_SAMPLE)
        if not self._filled:
            self._shape = shape
        elif len(found) != len(self._joined):
            raise _cannot_join("the output", "has another nesting in a later batch")
        for name, part in found.items():
            if self._filled and type(self._joined.get(name)) is not type(part):
                raise _cannot_join("the output", "has another nesting in a later batch")
            if isinstance(part, list):
                self._add_items(name, part)
            else:
                self._add_rows(name, part, size)
        self._filled += size

    def _take_apart(self, value: Any, name: str, size: int, found: dict[str, Any]) -> Any:
        """Put what is to be joined in `found`, and return the nesting round it."""
        if isinstance(value, PackedSequence) and self._pad_value is not None:
            value = as_numpy(pad_packed_sequence(value, True, self._pad_value)[0], size)
        if value is None or name in self._left_out:
            return None
        if _has_rows(value, size):
            found[name] = np.asarray(value)
        elif _is_left_out(value):
            self._left_out.add(name)
            return None
        elif len(_items(value)) == size and self._is_by_sample(name, value):
            found[name] = list(value)
        elif (keys := _children(value)) is None:
            fix = "Pass pad_value= to pad it. " * isinstance(value, PackedSequence)
            fix += _ONE_SAMPLE * (name == "output" and isinstance(value, np.ndarray))
            raise _cannot_join(name, f"is {describe(value)} for a batch of {size} rows", fix)
        else:
            parts = {k: self._take_apart(v, f"{name}[{k!r}]", size, found) for k, v in keys}
            if isinstance(value, Mapping):
                kept = {k: v for k, v in parts.items() if f"{name}[{k!r}]" not in self._left_out}
                if parts and not kept:  # Such as a mapping of loss terms.
                    self._left_out.add(name)
                return kept
            if isinstance(value, list | tuple):
                plain = list if isinstance(value, list) else tuple
                return getattr(value, "_make", plain)(parts.values())
            return dataclasses.replace(value, **parts)
        return _Place(name)

    def _is_by_sample(self, name: str, items: Any) -> bool:
        if self._filled:
            return isinstance(self._joined.get(name), list)
        if self._by_sample and is_records(items):
            return True
        if isinstance(items, tuple):  # Else it is several outputs, as many as the rows by chance.
            return all(isinstance(item, str | bytes) for item in items)
        return not all(_has_rows(leaf, len(items)) for leaf in leaves(items) or [None])

    def _add_items(self, name: str, items: list[Any]) -> None:
        joined = self._joined.setdefault(name, [])
        if joined and getattr(items[0], "ndim", 0) > getattr(joined[0], "ndim", 0):
            items = [items[0][0]] if len(items) == 1 else items  # It was given a batch's axis.
        # Copies, since a module may return its input, or a buffer that it goes on to reuse.
        joined += map_leaves(lambda one: one.copy() if type(one) is np.ndarray else one, items)

    def _add_rows(self, name: str, rows: NDArray[Any], size: int) -> None:
        self._check_not_a_state(name, rows, size)
        start, end = self._filled, self._filled + size
        array = self._joined.get(name)
        if array is None:
            array = np.empty((max(self._expected or 0, size), *rows.shape[1:]), rows.dtype)
        if rows.dtype != array.dtype:
            array = array.astype(np.result_type(array, rows), copy=False)
        if rows.shape[1:] != array.shape[1:]:
            if self._pad_value is None or rows.ndim != array.ndim:
                shapes = f"{array.shape[1:]} in one batch and {rows.shape[1:]} in another"
                fix = "Pass pad_value= to pad them to the longest. " * (rows.ndim == array.ndim)
                raise _cannot_join(name, f"has rows of shape {shapes}", fix)
            shape = tuple(map(max, array.shape[1:], rows.shape[1:]))
            array, rows = (_padded(one, shape, self._pad_value) for one in (array, rows))
            array = array.astype(np.result_type(array, rows), copy=False)
        if end > len(array):
            array.resize((end + end // 8, *array.shape[1:]), refcheck=False)
        array[start:end] = rows
        self._joined[name] = array

    def _check_not_a_state(self, name: str, leaf: NDArray[Any], size: int) -> None:
        if leaf.ndim == 3 and leaf.shape[1] == size > 1 and name != "output":
            for part in self._module.modules():
                is_rnn = isinstance(part, nn.RNNBase) and leaf.shape[2] == part.hidden_size
                if is_rnn and size == part.num_layers * (1 + part.bidirectional):  # type: ignore[operator]
                    raise _cannot_join(name, "looks like a recurrent state, with layers first")

    def result(self) -> Any:
        if not self._filled:
            raise ValueError("The data to predict on gave no batches. Pass at least one sample.")
        for array in self._joined.values():
            if len(array) != self._filled:
                array.resize((self._filled, *array.shape[1:]), refcheck=False)
        return map_leaves(lambda place: self._joined[place.name], self._shape)


def _padded(array: NDArray[Any], shape: tuple[int, ...], value: float) -> NDArray[Any]:
    if array.shape[1:] == shape:
        return array
    with np.errstate(invalid="ignore"):
        fits = array.dtype.kind in "fc" or np.array(value).astype(array.dtype) == value
    dtype = array.dtype if fits else np.result_type(array, np.array([value]))
    padded = np.full((len(array), *shape), value, dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
