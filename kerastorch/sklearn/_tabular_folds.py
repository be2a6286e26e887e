"""Which rows of a table count, and which member of the ensemble validates on each."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerastorch.sklearn._rows import Rows

_MOST_COPIES = 5  # On average. With more, holding out all of a row's would leave a gap.


def rows_that_count(rows: Rows) -> tuple[Rows, NDArray[Any]]:
    """Return the rows that have weight, with copies merged, and their places.

    Copies come from resampling, and one that is held out while another is trained on would reward
    memorising. But where equal inputs have different targets, or most rows repeat, the columns
    just have few values, and each row is a sample of its own.
    """
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    places = np.flatnonzero(weight)
    inputs = np.zeros(len(places), np.int64)
    for column in rows.x.columns:
        values, ranks = np.unique(column.values[places], return_inverse=True)
        inputs = np.unique(inputs * len(values) + ranks, return_inverse=True)[1]
        if inputs.max() + 1 == len(places):
            break
    first = places[np.unique(inputs, return_index=True)[1]]
    if len(places) <= _MOST_COPIES * len(first) and (rows.y[first][inputs] == rows.y[places]).all():
        places, weight = first, np.bincount(inputs, weight[places])
    else:
        weight = weight[places]
    kept = Rows(rows.x.take(places), rows.y[places], weight)
    return replace(kept, weight=None) if (weight == 1).all() else kept, places


def deal_folds(y: NDArray[Any], groups: Any, count: int, seed: int) -> NDArray[Any]:
    """Return each row's fold. Groups stay whole, and without them classes are shared out evenly."""
    generator = np.random.default_rng(seed)
    if groups is not None:
        names, group = np.unique(groups, return_inverse=True)
        if len(names) < 2:
            raise ValueError("groups has only one group, but one must be held out from training.")
        return np.asarray(generator.permutation(len(names))[group] % count)
    order = generator.permutation(len(y))
    if y.ndim == 1:
        order = order[np.argsort(y[order], kind="stable")]
    return np.asarray(np.argsort(order) % count)
