"""Joining batches of outputs into NumPy arrays, with no second copy of the result."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kerastorch._base.tree import describe, map_leaves, named_leaves, with_batch_axis, with_leaves
from kerastorch._devices.precision import at_least_float32


def _as_array(leaf: Any, size: int, copy: bool) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    leaf = at_least_float32(with_batch_axis(leaf, size))
    array = (leaf if leaf.layout is torch.strided else leaf.to_dense()).numpy(force=True)
    return array.copy() if copy else array


def as_numpy(output: Any, size: int, copy: bool = False) -> Any:
    """Return one batch's output as arrays, without the scalar loss that some modules add."""
    if isinstance(output, Tensor):
        return _as_array(output, size, copy)
    if isinstance(output, Mapping) and getattr(output.get("loss"), "ndim", None) == 0:
        output = {key: value for key, value in output.items() if key != "loss"}
    return map_leaves(lambda leaf: _as_array(leaf, size, copy), output)


def _cannot_join(name: str, problem: str) -> ValueError:
    return ValueError(
        f"predict joins the batches' outputs row by row, but {name} {problem}. Use iter_predict "
        "to get the batches one at a time, or override predict_step to return only what you need."
    )


class Joiner:
    def __init__(self, rows: int | None, module: nn.Module) -> None:
        self._expected, self._module = rows, module
        self._filled = 0
        self._shape: Any = None  # The first batch's nesting.
        self._arrays: list[NDArray[Any]] = []

    def add(self, output: Any, size: int) -> None:
        named = list(named_leaves(output, "output"))
        for name, leaf in named:
            self._check(name, leaf, size)
        end = self._filled + size
        if not self._filled:
            self._shape = map_leaves(lambda _: 0, output)
            rows = max(self._expected or 0, size)
            self._arrays = [np.empty((rows, *leaf.shape[1:]), leaf.dtype) for _, leaf in named]
        if len(named) != len(self._arrays):
            raise _cannot_join("the output", "has another nesting in a later batch")
        for index, (name, leaf) in enumerate(named):
            array = self._arrays[index]
            if leaf.dtype != array.dtype:
                wider = np.result_type(array, leaf)
                array = self._arrays[index] = array.astype(wider, copy=False)
            if leaf.shape[1:] != array.shape[1:]:
                shapes = f"{array.shape[1:]} in one batch and {leaf.shape[1:]} in another"
                raise _cannot_join(name, f"has rows of shape {shapes}")
            if end > len(array):
                array.resize((end + end // 8, *array.shape[1:]), refcheck=False)
            array[self._filled : end] = leaf
        self._filled = end

    def _check(self, name: str, leaf: Any, size: int) -> None:
        if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (size,):
            raise _cannot_join(name, f"is {describe(leaf)} for a batch of {size} rows")
        if leaf.ndim == 3 and leaf.shape[1] == size > 1 and name != "output":
            for part in self._module.modules():
                is_rnn = isinstance(part, nn.RNNBase) and leaf.shape[2] == part.hidden_size
                if is_rnn and size == part.num_layers * (1 + part.bidirectional):  # type: ignore[operator]
                    raise _cannot_join(name, "looks like a recurrent state, with layers first")

    def result(self) -> Any:
        if not self._filled:
            raise ValueError("The data to predict on gave no batches. Pass at least one sample.")
        for array in self._arrays:
            if len(array) != self._filled:
                array.resize((self._filled, *array.shape[1:]), refcheck=False)
        return with_leaves(self._shape, self._arrays)
