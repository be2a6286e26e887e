"""A `Dataset` as `X`: its inputs are read a batch at a time, and its targets once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from kerastorch._base.isolation import seeded
from kerastorch._base.tree import describe

_CPU = torch.device("cpu")


class Samples(Dataset[Any]):
    """Some rows of a dataset. It gives each one's inputs, and then its entry in each of `extra`."""

    def __init__(self, dataset: Any, rows: Any = None, extra: tuple[Any, ...] = ()) -> None:
        self._dataset, self._extra = dataset, extra
        self._rows = np.arange(len(dataset)) if rows is None else rows
        self.shape = (len(self._rows),)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._parts(index)[0], *(column[index] for column in self._extra)

    def _parts(self, index: int) -> tuple[Any, ...]:
        item = self._dataset[int(self._rows[index])]
        parts = tuple(item) if isinstance(item, tuple | list) else (item,)
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                "A dataset's sample must be x, (x, y) or (x, y, sample_weight), but got "
                f"{describe(item)}. Put several inputs in a dict or a tuple of their own."
            )
        return parts

    def take(self, index: NDArray[Any]) -> "Samples":
        return Samples(self._dataset, self._rows[index])

    def joined(self, *extra: Any) -> "Samples":
        return Samples(self._dataset, self._rows, tuple(one for one in extra if one is not None))

    def stacked(self, count: int) -> Any:
        """Return the first inputs as one batch."""
        with seeded(0, _CPU):  # Reading may draw random augmentations.
            batch = default_collate([self._parts(row)[0] for row in range(min(count, len(self)))])
        return tuple(batch) if isinstance(batch, list) else batch

    def targets(self, y: Any, weight: Any) -> tuple[Any, Any]:
        """Return `y` and `weight`, or in place of `None` the samples' own, if they have them."""
        given = [y, weight]
        with seeded(0, _CPU):
            width = len(self._parts(0))
            if wanted := [place for place in range(width - 1) if given[place] is None]:
                tails = [self._parts(row)[1:] for row in range(len(self))]
        for place in wanted:
            values = (tail[place] for tail in tails)
            given[place] = np.array([v.tolist() if torch.is_tensor(v) else v for v in values])
        if width == 3 and weight is None and given[1].dtype.kind != "f":
            raise ValueError(
                "A sample's third entry is its sample_weight, but here it is no float. If it is "
                "the label, nest the inputs: ((a, b), label)."
            )
        return given[0], given[1]


def as_samples(X: Any) -> Any:
    """Return a dataset as `Samples`, and anything else as it is."""
    if isinstance(X, DataLoader | IterableDataset):
        raise TypeError(
            f"X is {describe(X)}, but an estimator needs rows that it can count and pick. Pass "
            "arrays or a map-style Dataset, such as loader.dataset, or use kerastorch.Model."
        )
    if isinstance(X, Samples) or not (isinstance(X, Dataset) or _is_list_of_samples(X)):
        return X
    samples = Samples(X)
    if not len(samples):
        raise ValueError("The dataset has no rows. Pass at least one sample.")
    return samples


def _is_list_of_samples(X: Any) -> bool:
    """scikit-learn's splits hand a dataset's rows on as a list."""
    if not isinstance(X, list) or not X or not isinstance(X[0], tuple | Mapping):
        return False
    if isinstance(X[0], Mapping):
        return True
    first, *rest = X[0] or [()]
    if isinstance(first, np.ndarray):  # Unless they are the rows of an array with three axes.
        return any(np.shape(part) != first.shape for part in rest)
    return isinstance(first, Mapping) or any(map(torch.is_tensor, _flat(first)))


def _flat(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]
