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
