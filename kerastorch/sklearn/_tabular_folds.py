"""Which rows of a table count, and which member holds out each of them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerastorch.preprocessing._table_records import Column
from kerastorch.sklearn._rows import Rows
from kerastorch.sklearn._tabular_encoding import are_far_out, usual_range

_MOST_COPIES = 5  # On average. With more, holding out all of a row's would leave a gap.
_BLOCKS = 4  # Of time, in each fold. So a late change is in several, and can be learned.
_SLIPS = 0.02  # The share of the rows that a code such as 99,999 may have.


def rows_that_count(rows: Rows) -> tuple[Rows, NDArray[Any], NDArray[Any]]:
    """Return the rows that have weight, with copies merged, and their places.

    The third result gives, for each of all the rows, the kept one that stands for it.

    Copies come from resampling, and one that is held out while another is trained on would reward
    memorising. But where equal inputs have different targets, or most rows repeat, the columns
    just have few values, and each row is a sample of its own.
    """
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    places = np.flatnonzero(weight)
    inputs = np.zeros(len(places), np.int64)
    for column in (one for each in rows.x.columns for one in np.atleast_2d(each.values.T)):
        values, ranks = np.unique(column[places], return_inverse=True)
        inputs = np.unique(inputs * len(values) + ranks, return_inverse=True)[1]
        if inputs.max() + 1 == len(places):
            break
    first = places[np.unique(inputs, return_index=True)[1]]
    stands_for = np.zeros(len(weight), np.int64)  # Any member has held out a row with no weight.
    if len(places) <= _MOST_COPIES * len(first) and (rows.y[first][inputs] == rows.y[places]).all():
        stands_for[places] = inputs
        places, weight = first, np.bincount(inputs, weight[places])
    else:
        stands_for[places], weight = np.arange(len(places)), weight[places]
    kept = Rows(rows.x.take(places), rows.y[places], weight)
    return replace(kept, weight=None) if (weight == 1).all() else kept, places, stands_for


def deal_folds(y: NDArray[Any], groups: Any, times: Any, count: int, seed: int) -> NDArray[Any]:
    """Return each row's fold. It has whole groups, blocks of time, or a share of each class."""
    generator = np.random.default_rng(seed)
    if groups is not None:
        names, group = np.unique(groups, return_inverse=True)
        if len(names) < 2:
            raise ValueError("groups has only one group, but one must be held out from training.")
        return np.asarray(generator.permutation(len(names))[group] % count)
    order = generator.permutation(len(y))
    if times is not None:
        ranks = np.argsort(order[np.argsort(times[order], kind="stable")])
        return np.asarray(ranks * min(_BLOCKS * count, len(y)) // len(y) % count)
    if y.ndim == 1:
        order = order[np.argsort(y[order], kind="stable")]
    return np.asarray(np.argsort(order) % count)


def read_times(columns: list[Column], name: Any) -> NDArray[Any]:
    """Return each row's time. One that is missing counts as the earliest, so is trained on."""
    names = [str(one.name) for one in columns]
    if str(name) not in names:
        raise ValueError(f"time_column is {name!r}, but X has only the columns {names[:20]}.")
    column = columns[names.index(str(name))]
    if column.kind not in ("date", "number") or len(np.unique(column.values)) < 2:
        raise ValueError(
            f"time_column is {name!r}, which must hold at least two different dates or numbers, "
            f"but is read as {column.kind!r}. Set its kind in column_types, or choose another."
        )
    return np.where(np.isnan(column.values), -np.inf, column.values)


def latest(times: NDArray[Any], share: float) -> NDArray[Any]:
    """Return which rows are in about the last `share`. Those of one time stay together."""
    distinct, counts = np.unique(times, return_counts=True)
    last = np.abs(counts.cumsum()[:-1] - (1 - share) * len(times)).argmin()
    return np.asarray(times > distinct[last])


def slipped_targets(rows: Rows) -> NDArray[Any]:
    """Return which rows have a target such as 99,999 among hundreds, that no column explains."""
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    slipped, counts = np.zeros(len(weight), bool), weight > 0
    for y in rows.y[counts].T if counts.any() else ():
        low, high = usual_range(y)
        wild = (y < low) | (high < y)
        # Several different values, such as large claims, are a real tail. 888 and 9999 are not.
        is_code = all(len(np.unique(y[side])) < 2 for side in (y < low, high < y))
        is_code |= all(re.fullmatch(r"-?(\d)\1\1+\.0", str(float(one))) for one in y[wild])
        is_rare = is_code and wild.sum() <= max(2, _SLIPS * len(y))
        columns = (one.values[counts] for one in rows.x.columns if one.values.ndim == 1)
        if wild.any() and is_rare and not any(_sets_apart(one, wild) for one in columns):
            slipped[counts] |= wild
    return slipped


def _sets_apart(values: NDArray[Any], wild: NDArray[Any]) -> bool:
    theirs, known = values[wild], np.isfinite(values)
    if not known[wild].all():
        return False
    # For one row, being the largest or the only one of its kind is mere chance.
    among = ((theirs.min() <= values) & (values <= theirs.max())).sum()
    return bool(among / 2 <= len(theirs) > 1) or are_far_out(values[known, None], wild[known])
