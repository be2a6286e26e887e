"""Samples with their targets and weights, and the split that holds some of them out."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils import check_array

from kerastorch._base.stratifying import held_out_first
from kerastorch.sklearn._copying import copied
from kerastorch.sklearn._inputs import take_rows


@dataclass
class Rows:
    x: Any
    y: NDArray[Any]  # One class index a sample, or else a column for each label or target.
    weight: NDArray[Any] | None

    def take(self, index: NDArray[Any]) -> "Rows":
        weight = None if self.weight is None else self.weight[index]
        return Rows(take_rows(self.x, index), self.y[index], weight)


def as_weights(name: str, given: Any, count: int) -> NDArray[Any] | None:
    if given is None:
        return None
    if isinstance(given, numbers.Real):
        given = np.full(count, given)
    weight: NDArray[Any] = check_array(given, ensure_2d=False, dtype=np.float64, input_name=name)
    if weight.shape != (count,):
        raise ValueError(
            f"{name} has shape {weight.shape}, but must hold one weight for each of the {count} "
            "samples."
        )
    if weight.min() < 0:
        raise ValueError(f"{name} holds {weight.min()}, but weights must be 0 or more.")
    return weight


def check_no_gaps(name: str, values: Any) -> None:
    """A gap among text cannot be sorted, or in a list would become the text "nan"."""
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    if kind in "US" or not (isinstance(values, list | tuple) or hasattr(values, "__array__")):
        return
    cells = np.asarray(values)
    if cells.dtype.kind in "OUS":
        cells = np.asarray(values, dtype=object)
        gaps: Any = [place for place, cell in enumerate(cells.flat) if _is_gap(cell)]
    else:  # NaN among the numbers of y is left to check_array.
        gaps = np.flatnonzero(cells != cells) if name == "groups" else []
    if len(gaps) and cells.ndim:
        raise ValueError(
            f"{name} contains NaN or another missing value, first in row "
            f"{np.unravel_index(gaps[0], cells.shape)[0]}. Drop such rows, or fill them in."
        )


def _is_gap(cell: Any) -> bool:
    is_nan = isinstance(cell, float | np.floating) and math.isnan(cell)
    return is_nan or cell is None or type(cell).__name__ in ("NAType", "NaTType")


def check_some_weight(name: str, weight: NDArray[Any] | None) -> None:
    if weight is not None and not weight.any():
        raise ValueError(
            f"Every weight of the {name} samples is zero, so none of them would count. "
            "Give at least one a weight above zero."
        )


def hold_out(rows: Rows, asked: Any, groups: Any, shuffle: bool, seed: int) -> tuple[Rows, Rows]:
    """Return the rows to train on and those to validate on, by a share or by a splitter."""
    count = len(rows.y)
    if groups is not None and np.shape(groups) != (count,):
        raise ValueError(
            f"groups has shape {np.shape(groups)}, but must hold one group for each of the {count} "
            "samples."
        )
    if is_splitter(asked):
        training, validation = _by_splitter(rows, asked, groups, seed)
        return rows.take(training), rows.take(validation)
    wanted, stratify = math.ceil(count * asked - 1e-9), False
    generator = np.random.default_rng(seed)
    order, spare = np.arange(count)[::-1], count - 1
    if groups is not None:
        _, group = np.unique(np.asarray(groups), return_inverse=True)
        turns = generator.permutation(group.max() + 1)
        if not shuffle:  # The group that ends last goes first.
            turns[group] = order
        order = np.argsort(turns[group], kind="stable")
        wanted = int((turns[group] <= turns[group][order[max(wanted, 1) - 1]]).sum())
    elif shuffle:
        stratify = rows.y.ndim == 1
        classes = rows.y if stratify else np.zeros(count, dtype=np.int64)
        order, spare = held_out_first(classes, generator.permutation(count))
    if not 0 < wanted <= spare:
        raise ValueError(
            f"validation_split={asked} holds out {wanted} of n_samples={count}"
            f"{', in whole groups' * (groups is not None)}, but at least one must be held out, and "
            f"one{' of each class' * stratify} left to train on. Change it, or add data."
        )
    return rows.take(np.sort(order[wanted:])), rows.take(np.sort(order[:wanted]))


def is_splitter(value: Any) -> bool:
    return hasattr(value, "split") and not isinstance(value, str | bytes | type)


def with_groups_request(routing: Any) -> Any:
    """Ask for `groups` where the user has not said, or a search by groups would refuse to start."""
    for method in (routing.fit, routing.partial_fit):
        if method.requests.get("groups", False) is None:
            method.add_request(param="groups", alias=True)
    return routing


def is_routed() -> bool:
    """Say whether `groups` may have come unasked, from a search that has its own use for them."""
    return bool(get_config()["enable_metadata_routing"])


def _by_splitter(rows: Rows, splitter: Any, groups: Any, seed: int) -> tuple[Any, Any]:
    splitter = copied(splitter)
    if getattr(splitter, "random_state", 0) is None:
        splitter.random_state = seed
    routing = getattr(splitter, "get_metadata_routing", None)
    needs_groups = routing and routing().consumes("split", ["groups"])
    if routing and not needs_groups and is_routed():
        groups = None
    if groups is None and needs_groups:
        raise ValueError(
            f"validation_split is a {type(splitter).__name__}, but fit was given no groups. Pass "
            "fit(X, y, groups=...). In a search, also turn on enable_metadata_routing."
        )
    y = rows.y[:, 0] if rows.y.shape[1:] == (1,) else rows.y
    splits = iter(splitter.split(rows.x, y, groups))
    # The first split of a time series trains on little, and leaves the latest rows unused.
    chosen = list(splits)[-1] if isinstance(splitter, TimeSeriesSplit) else next(splits, ((), ()))
    training, validation = (np.arange(len(y))[list(part)] for part in chosen)
    if not (len(training) and len(validation)):
        raise ValueError(
            f"validation_split={splitter!r} gives {len(training)} rows to train on and "
            f"{len(validation)} to validate on, but each needs at least one."
        )
    return training, validation
