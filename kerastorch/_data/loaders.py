"""Undoing what a loader does for training, so that each row is scored, or predicted in order."""

import numbers
import statistics
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from kerastorch._base.tree import leaves
from kerastorch._data.wrappers import changed

_AS_LISTED = (list, tuple, range)


def is_sharded(batch_sampler: Any) -> bool:
    sampler = getattr(batch_sampler, "sampler", None)
    return isinstance(sampler, DistributedSampler) or hasattr(batch_sampler, "num_replicas")


def with_last_batch(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader that draws the same random numbers, and drops no rows."""
    changes: dict[str, Any] = {"drop_last": False} if loader.drop_last else {}
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if getattr(picker := getattr(loader, name), "drop_last", False):
        changes[name] = changed(picker, drop_last=False)
    return changed(loader, **changes) if changes else loader


def for_prediction(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader that gives each of this one's rows once, in an order that the user knows."""
    changes: dict[str, Any] = {} if loader.in_order else {"in_order": True}
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        picker, count = getattr(loader, name), len(loader.dataset)
        if type(picker) is BatchSampler:
            if (rows := rows_to_predict(picker.sampler, count)) is not picker.sampler:
                changes |= {"sampler": rows, name: changed(picker, sampler=rows)}
        elif (in_order := rows_to_predict(picker, count)) is not picker:
            changes[name] = in_order
    return changed(loader, **changes) if changes else loader


def rows_to_predict(sampler: Any, count: int) -> Iterable[Any]:
    """Return what to use in place of a sampler of `count` rows, or of batches of them."""
    if isinstance(sampler, (*_AS_LISTED, SequentialSampler)) or hasattr(sampler, "__array__"):
        return sampler  # type: ignore[no-any-return]
    if type(sampler) is SubsetRandomSampler:
        return [int(row) for row in sampler.indices]
    if type(sampler) is RandomSampler:
        return range(len(sampler.data_source))
    if isinstance(sampler, WeightedRandomSampler | DistributedSampler):
        return range(count)
    drawn = list(islice(sampler, count + 1))  # It may be endless.
    is_batched = all(isinstance(one, list) or getattr(one, "ndim", 0) for one in drawn)
    keys = [key for batch in drawn for key in batch] if is_batched else drawn
    if not all(isinstance(key, numbers.Integral) or hasattr(key, "__index__") for key in keys):
        # Keys such as a map's tiles have no order but the sampler's.
        return drawn if iter(sampler) is sampler else sampler
    rows = [int(key) for key in keys]
    if all(first < second for first, second in pairwise(rows)) and not is_sharded(sampler):
        return drawn
    if not is_sharded(sampler) and set(rows) != set(range(count)):
        raise ValueError(
            f"This {type(sampler).__name__} picks {len(set(rows))} of {count} rows in an order of "
            "its own, so the predictions could not be matched with them. Pass the dataset "
            "without the sampler, or torch.utils.data.Subset(dataset, rows) for some rows."
        )
    if not is_batched:
        return range(count)
    return BatchSampler(range(count), statistics.median_low(map(len, drawn)), drop_last=False)


class InOrder:
    """A `collate_fn` that is refused if it sorts the samples of its first batches.

    It is never called for a trial, since it may record the samples that it is given.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self._trials_left = collate, 4

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list) or len(samples) < 2 or not self._trials_left:
            return self._collate(samples)
        self._trials_left -= 1
        before = list(map(id, samples))
        given = [_maxima(field) for field in zip(*map(leaves, samples), strict=False)]
        batch = self._collate(samples)
        made = [_maxima(one) for one in leaves(batch) if torch.is_tensor(one)]
        if any(sorted(one) == list(range(len(before))) for one in made):
            self._trials_left = 0  # The batch has its rows' places, so the order can be undone.
            return batch
        # Two fields of zeros and ones may be each other's permutation by chance.
        lost = [sorted(one) for one in given if len(set(one)) > 2 and one not in made]
        after = list(map(id, samples))
        is_sorted_in_place = after != before and sorted(after) == sorted(before)
        if is_sorted_in_place or any(one not in given and sorted(one) in lost for one in made):
            raise ValueError(
                "The collate_fn changes the order of its samples, so the predictions would not be "
                "in the order of the data. Use batch_size=1, or do not sort: torch's "
                "pack_padded_sequence takes enforce_sorted=False."
            )
        return batch


def _maxima(rows: Any) -> list[float]:
    """Return each row's largest number, which padding leaves as it is. Text gives none."""
    with suppress(AttributeError, RuntimeError, TypeError, ValueError):
        return [float(np.float32(row.max().item() if hasattr(row, "max") else row)) for row in rows]
    return []
