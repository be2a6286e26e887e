"""The user's rows: their order, their index, their groups, and copies of a few of their inputs."""

import copy
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import describe, leaves
from kerastorch._data.loaders import for_prediction, rows_to_predict
from kerastorch._data.readers import _is_from, is_array, is_frame
from kerastorch._data.sources import DataArguments
from kerastorch._data.wrappers import changed
from kerastorch._devices.device import CPU

Positions = NDArray[np.int64]


def in_order(asked: DataArguments) -> tuple[DataArguments, Positions | None]:
    """Return the data with its shuffling undone, and which rows it picks, if not all."""
    x, options, sampler = asked.x, dict(asked.loader_options or {}), None
    if isinstance(x, DataLoader):
        x = for_prediction(x)
        sampler = getattr(x.batch_sampler, "sampler", x.batch_sampler)
        if x.batch_sampler is not None and x.collate_fn is not default_collate:
            x = changed(x, collate_fn=_InPlace(x.collate_fn))
    if options.get("collate_fn") is not None:
        options["collate_fn"] = _InPlace(options["collate_fn"])
    options.pop("in_order", None)
    for name in filter(options.get, ("batch_sampler", "sampler")):
        count = len(next(filter(is_array, leaves(x)), x) if asked.is_arrays() else x)
        sampler = options[name] = rows_to_predict(options[name], count)
    rows = None
    if isinstance(sampler, Sized) and not isinstance(sampler, SequentialSampler):
        drawn = [np.ravel(one) for one in sampler]  # type: ignore[attr-defined]
        rows = np.concatenate(drawn) if drawn and drawn[0].dtype.kind in "iu" else None
    return replace(asked, x=x, loader_options=options), rows


class _InPlace:
    """A `collate_fn` that is refused if it moves rows in its first batches, or ever drops some."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self._trials_left = collate, 4

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list):  # A dataset's __getitems__ has joined them already.
            return self._collate(samples)
        singles, count = [], len(samples)
        self._trials_left -= 1
        # A collator may write to its samples, or need several.
        with suppress(Exception), keeping_random_state(CPU):
            tried = samples if self._trials_left >= 0 else ()
            singles = [leaves(self._collate([copy.deepcopy(one)])) for one in tried]
        batch = self._collate(samples)
        moves = any(
            _is_moved(one, rows) for one, *rows in zip(leaves(batch), *singles, strict=False)
        )
        sizes = [one.shape[:2] for one in leaves(batch) if torch.is_tensor(one) and one.ndim]
        is_short = sizes and all(count not in size for size in sizes) and min(sizes)[0] < count
        if moves or is_short:
            did = "changes the order of its" if moves else f"gives fewer rows than its {count}"
            fix = "Use batch_size=1, or do not sort" if moves else "Pass a Subset of those it keeps"
            raise ValueError(
                f"The collate_fn {did} samples, so report cannot match the rows with the "
                f"dataset's. {fix}."
            )
        return batch


def _is_moved(whole: Any, rows: list[Any]) -> bool:
    """Say whether these are its rows in another order, by their maxima, which padding leaves."""
    with suppress(AttributeError, RuntimeError, TypeError):
        found = whole.reshape(len(whole), -1).amax(1).tolist()
        expected = [row.max().item() for row in rows]
        return bool(found != expected and sorted(found) == sorted(expected))
    return False


def labels_of(asked: DataArguments) -> Any:
    """Return the pandas index of the inputs or the targets, or None."""
    found = (one for part in (asked.x, asked.y) for one in _parts(part))
    return next(
        (one.index for one in found if _is_from(one, "pandas", "Series", "DataFrame")), None
    )


def index_of(labels: Any, count: int, picked: Positions | None) -> Any:
    """Return each row's label, or else its position in the data."""
    import pandas

    if picked is not None and len(picked) == count:
        return pandas.Index(picked) if labels is None else labels[picked]
    return labels if labels is not None and len(labels) == count else pandas.RangeIndex(count)


def _parts(data: Any) -> list[Any]:
    if isinstance(data, Mapping):
        return list(data.values())
    is_several = isinstance(data, tuple | list) and len(data) and is_array(data[0])
    return list(data) if is_several else [data]


def grouping_columns(by: Any, x: Any, labels: Any) -> list[Any]:
    """Return `by` as a list of pandas series."""
    import pandas

    if by is None:
        return []
    names = list(x.columns) if is_frame(x) else list(x) if isinstance(x, Mapping) else []
    if isinstance(by, str) and by not in names:
        known = f"has the columns {names}" if names else f"is {describe(x)}, with no columns"
        raise ValueError(f"by is {by!r}, but x {known}. Pass a name, or one value for each row.")
    listed = [by] if isinstance(by, str) else by
    if isinstance(listed, list) and all(isinstance(one, str) and one in names for one in listed):
        by = {name: x[name] for name in listed}
    elif is_frame(by):
        by = {name: by[name] for name in by.columns}
    elif not isinstance(by, Mapping):
        by = {getattr(by, "name", None) or "by": by}
    columns = []
    for name, values in by.items():
        if _is_from(values, "pandas", "Series") and labels is not None:
            # By label, as in pandas, so that a column of the whole table serves any part of it.
            is_known = values.index.is_unique and labels.isin(values.index).all()
            values = values.loc[labels] if is_known else values
        elif not _is_from(values, "pandas", "Series", "Categorical", "Index"):
            values = values.numpy(force=True) if torch.is_tensor(values) else values
            values = np.asarray(values, None if is_array(values) else object)
            if values.size != (len(values) if values.ndim else None):
                raise ValueError(f"by must be one value a row, but has the shape {values.shape}.")
            values = values.ravel()
        columns.append(pandas.Series(values, name=name, copy=True).infer_objects())
    return columns


def lined_up(column: Any, count: int, picked: Positions | None) -> Any:
    """Return one of those with a value for each row of the report, in its order."""
    if picked is not None and len(column) > picked.max():
        column = column.iloc[picked]
    if len(column) != count:
        raise ValueError(
            f"by has {len(column)} values, but the data has {count} rows. Pass one for each, "
            "in the order of the arrays or of the dataset."
        )
    return column.reset_index(drop=True)


def copy_of_row(inputs: Any, row: int, count: int) -> Any:
    """Return one sample of `count`, sharing no memory with the others. None if that cannot be."""
    if isinstance(inputs, Mapping):
        return {key: copy_of_row(one, row, count) for key, one in inputs.items()}
    if isinstance(inputs, tuple | list):
        if len(inputs) == count and not all(_is_column(one, count) for one in inputs):
            return _copied(inputs[row])
        return tuple(copy_of_row(one, row, count) for one in inputs)
    if not is_array(inputs) or tuple(inputs.shape[:1]) != (count,):
        return None
    if is_frame(inputs):
        rows = getattr(inputs, "iloc", inputs)[row : row + 1]
        return rows.to_dicts()[0] if hasattr(rows, "to_dicts") else rows.to_dict("records")[0]
    if hasattr(inputs, "tocsr"):
        return inputs.tocsr()[[row]].toarray()[0]
    return _copied(getattr(inputs, "iloc", inputs)[row])


def _is_column(value: Any, count: int) -> bool:
    """Say whether this is one of several inputs, such as a list of sentences, and not a sample."""
    is_listed = isinstance(value, tuple | list) and len(value) == count
    if is_array(value):
        return tuple(value.shape[:1]) == (count,)
    return is_listed and isinstance(value[0], str)


def _copied(value: Any) -> Any:
    if torch.is_tensor(value):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray | np.generic | list):
        value = np.array(value)
        return value.item() if value.shape in ((), (1,)) else value
    return value
