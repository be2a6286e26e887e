"""Refusing a third entry of a sample that is no weight: the sample's index, or its label.

Weights may be integers too, as counts and masks are. But counts repeat, and indices never do.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from kerastorch._data.wrappers import datasets_in, keeping_generators

_MOST_READS = 4096  # Of a dataset's samples, to see whether its integers ever repeat.
_MOST_WATCHED = 2**17


def _integers(weight: Any) -> list[int] | None:
    """Return the entry's values, if it has one integer for each sample."""
    if type(weight) is int:
        return [weight]
    is_integer = str(getattr(weight, "dtype", "")).removeprefix("torch.") in ("int64", "int32")
    if not is_integer or any(size != 1 for size in weight.shape[1:]):
        return None
    values: list[int] = weight.reshape(-1).tolist()
    return values


class _Distinct:
    """Integers that have not repeated so far."""

    def __init__(self) -> None:
        self.values: set[int] = set()
        self._low, self._high = 2**63, -(2**63)

    def add(self, values: list[int] | None) -> bool:
        """Say whether these are new integers too."""
        if not values:
            return False
        expected = len(self.values) + len(values)
        self.values.update(values)
        self._low, self._high = min(self._low, *values), max(self._high, *values)
        return len(self.values) == expected

    def repeats_due(self) -> float:
        """Return how many pairs would be equal among as many numbers drawn from this range."""
        return len(self.values) ** 2 / (2 * (self._high - self._low + 1))

    def check(self, least: int) -> None:
        """Refuse what chance cannot explain, and `least` or more numbers that count from 0."""
        counts_rows = self._low == 0 and self._high + 1 == len(self.values) >= least
        if counts_rows or self.repeats_due() >= 10:
            raise ValueError(
                "A sample's third entry is its sample_weight, but here it holds another integer "
                f"for each sample, from {self._low} to {self._high}, as an index does. Return "
                "(x, y), or nest it with the inputs or targets that need it: (x, (y, index)). "
                "If they are weights, make them floats."
            )


def check_not_indices(weights: Iterable[Any]) -> None:
    """`weights` has the third entries of all the data, and is read only as far as need be."""
    seen = _Distinct()
    for weight in weights:
        if not seen.add(_integers(weight)):
            return
        if seen.repeats_due() >= 64:
            break
    if seen.values:
        seen.check(least=3)


def check_not_labels(x: Any, y: Any, weight: Any, second_input: str | None) -> None:
    """Refuse `(input, second input, labels)`, where `forward` could do without that input."""
    if second_input is None or not all(isinstance(part, Tensor) for part in (x, y, weight)):
        return
    if weight.dtype not in (torch.int64, torch.int32) or y.ndim < 2 or y.shape[1] < 2:
        return
    is_mask = y.shape == x.shape[:2] and _is_padding_mask(y) and not _is_padding_mask(weight)
    # Classes count from 0, and a sample that occurred 0 times would not be in the data.
    is_twin = (y.shape, y.dtype) == (x.shape, x.dtype) and weight.ndim == 1 and not y.equal(x)
    if is_mask or (is_twin and weight.min() == 0):
        raise ValueError(
            "A sample's third entry is its sample_weight, but here it holds integers, and the "
            f"second entry looks like forward's input {second_input!r}. If the third holds the "
            f"labels, nest the inputs: ((x, {second_input}), labels). If it holds weights, make "
            "them floats."
        )


def _is_padding_mask(values: Tensor) -> bool:
    """Say whether each row is ones and then zeros, or each row is zeros and then ones."""
    if values.ndim != 2 or not ((values == 0) | (values == 1)).all() or not values.any(1).all():
        return False
    steps = values.long().diff()
    return bool((steps <= 0).all() or (steps >= 0).all())


class StreamWeights:
    """Watches a stream's third entries, until they have shown themselves to be weights."""

    def __init__(self, data: Any, second_input: str | None) -> None:
        self._data, self._second_input = data, second_input
        self._seen = _Distinct()

    def go_on_after(self, x: Any, y: Any, weight: Any) -> bool:
        """Check a batch, and say whether the next needs checking too."""
        is_first = not self._seen.values
        if is_first:
            check_not_labels(x, y, weight, self._second_input)
        if not self._seen.add(_integers(weight)):
            return False
        # A shuffled batch shows little, so look where the samples come from, before any update.
        if is_first and (datasets := list(filter(_is_indexable, datasets_in(self._data)))):
            # One whose keys are not its row numbers cannot be read so.
            with keeping_generators(self._data), suppress(LookupError, TypeError):
                for dataset in reversed(datasets):
                    check_not_indices(islice(_third_entries(dataset), _MOST_READS))
            return False
        self._seen.check(least=8)
        return len(self._seen.values) < _MOST_WATCHED


def _is_indexable(data: Any) -> bool:
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        return False
    return hasattr(data, "__len__")


def _third_entries(dataset: Any) -> Iterator[Any]:
    for index in range(len(dataset)):
        sample = dataset[index]
        yield sample[2] if isinstance(sample, tuple | list) and len(sample) == 3 else None
