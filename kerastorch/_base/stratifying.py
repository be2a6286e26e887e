"""Choosing samples to hold out, in proportion from each class.

scikit-learn's stratified split refuses a class of one sample. Here that sample stays in training.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def held_out_first(classes: NDArray[Any], shuffled: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Rearrange the indices `shuffled` so that any first part is a fair share of each class.

    Also returns how many of them can be held out while each class keeps a sample.
    """
    groups = classes[shuffled]
    sizes = np.bincount(groups)
    rank = np.empty(len(groups))
    rank[np.argsort(groups, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
    # Each class is spread evenly from 0 to 1, so the lowest places are a fair share of each.
    place = np.where(rank + 1 < sizes[groups], (rank + 0.5) / sizes[groups], np.inf)
    return shuffled[np.argsort(place, kind="stable")], int(np.isfinite(place).sum())


def is_sorted_by_class(classes: NDArray[Any], cut: int) -> bool:
    """Say whether the samples' order keeps the classes apart, as chance would not.

    It does if each class is one block. It also does if a cut before the sample `cut` leaves a class
    almost all on one side, in data that has long runs or is too large for that to be luck.
    """
    sizes, count = np.bincount(classes), len(classes)
    changes = np.count_nonzero(np.diff(classes))
    expected_changes = count - np.square(sizes).sum() / count
    if changes == len(sizes) - 1:
        return bool(0 < changes < expected_changes)
    fair = 1 - cut / count
    held_out = np.bincount(classes[cut:], minlength=len(sizes)) / sizes
    is_starved = (held_out < fair / 4) & (sizes * fair >= 2)
    is_starved |= (1 - held_out < (1 - fair) / 4) & (sizes * (1 - fair) >= 2)
    # By Chernoff's bound, shuffled data gives such a share with a chance below exp(-surprise).
    held_out = held_out.clip(1e-12, 1 - 1e-12)
    surprise = sizes * (
        held_out * np.log(held_out / fair) + (1 - held_out) * np.log((1 - held_out) / (1 - fair))
    )
    is_no_luck = (surprise > 12 + np.log(len(sizes))) | (4 * changes < expected_changes)
    return bool((is_starved & is_no_luck).any())
