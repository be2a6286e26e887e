"""`Preprocessor`: the contract, and the reading of rows that all preprocessors share."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kerastorch._base.messages import suggest
from kerastorch._base.tree import describe
from kerastorch._data.batch import unpack
from kerastorch._data.frames import is_numbered
from kerastorch._data.raw import RawReader, as_raw
from kerastorch._data.readers import from_numpy, is_array, is_frame
from kerastorch._data.sources import is_in_memory
from kerastorch._data.wrappers import keeping_generators

AnyPreprocessor = TypeVar("AnyPreprocessor", bound="Preprocessor")


class Preprocessor:
    """The base class of all preprocessors.

    To write your own, subclass it and define `transform`. A preprocessor for targets also needs
    `inverse`. To learn from data, define `update_state`, and `reset_state` and `finish` if you need
    them. Adapting calls `reset_state`, then `update_state` for each block of rows, and then
    `finish`. Keep running totals rather than rows, since the data may be larger than memory.

    Keep what is learned in attributes, as plain data: numbers, strings, `None`, tensors, numeric
    NumPy arrays, and lists, tuples and dicts of these. Files store the attributes, and loading does
    not call `__init__`. Make anything else, such as another library's object, a
    `functools.cached_property`. Those are never saved, and are rebuilt after the state changes. As
    with a module, your class must be imported or passed in `custom_objects` when the model is
    loaded.

    Attributes:
        takes: The form in which `update_state` and `transform` get their rows. With "tensors", the
            default, they get a tensor in the data's own dtype, on any device. `transform` must then
            use only torch operations, and becomes part of an exported model. With "arrays" they get
            a NumPy array, which may hold strings or objects. "frames" is the same, except that a
            pandas or polars frame arrives unchanged. These two stay outside an exported model,
            which takes their result.
        gives_ids: Whether the result is ids. For a target, `predict` then returns the module's
            scores, and `predict_labels` calls `inverse`. Otherwise `predict` calls `inverse`.
        fixed_shape: Whether a row's result is the same in any batch. Set it to `False` if not, as
            when you pad to the batch's longest row. `transform` then gets one batch at a time.
        columns: The column names, if it was adapted to a frame and `takes` is not "frames". Later
            frames are matched by name: extra columns are ignored, and a missing one is an error.

    Example:
        >>> from kerastorch.preprocessing import Preprocessor
        >>> class DivideByPeak(Preprocessor):
        ...     def reset_state(self):
        ...         self.peak = 0.0
        ...
        ...     def update_state(self, rows):
        ...         self.peak = max(self.peak, rows.abs().max().item())
        ...
        ...     def transform(self, rows):
        ...         return rows / self.peak
        ...
        ...     def inverse(self, values):
        ...         return values * self.peak
        >>> DivideByPeak().adapt([1.0, -4.0])([2.0]).tolist()
        [0.5]
    """

    takes: Literal["tensors", "arrays", "frames"] = "tensors"
    gives_ids = False
    fixed_shape = True
    columns: list[str] | None = None
    _adapted = False
    _by_estimator = False  # An estimator has made it for its targets.
    _width: int | None = None
    # Where a target's loss has found it in the output, for a model that is loaded without the loss.
    _layout: dict[str, Any] | None = None

    @property
    def adapted(self) -> bool:
        """Whether it is ready to use, which one that has no `update_state` always is."""
        return self._adapted or type(self).update_state is Preprocessor.update_state

    @property
    def width(self) -> int | None:
        """The number of features or ids in the result, for sizing a network's first layer.

        Reading it before the preprocessor is adapted raises a `RuntimeError`.
        """
        self._check_adapted()
        return self._width

    @width.setter
    def width(self, value: int | None) -> None:
        self._width = value

    def reset_state(self) -> None:
        """Forget what was learned. Adapting calls this first."""

    def update_state(self, rows: Any) -> None:
        """Learn from one block of rows. Adapting calls this for each block.

        Args:
            rows: The block, in the form that `takes` names, with the samples on the first axis.
        """

    def finish(self) -> None:
        """Compute the final state from the totals, and set `width`. Adapting calls this last."""

    def transform(self, rows: Any) -> Any:
        """Transform a block of rows. To apply a preprocessor to raw data, call the object itself.

        An override must give the same result each time, and must change neither the state nor
        `rows`. The model casts floats to its own dtype afterwards.

        Args:
            rows: The block, in the form that `takes` names, with the samples on the first axis.

        Returns:
            A tensor, a NumPy array, or a tuple or dict of tensors, with one entry for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transform(self, rows).")

    def inverse(self, values: Tensor) -> Any:
        """Undo `transform`. Only a preprocessor for targets needs this.

        Args:
            values: Transformed targets, or the module's predictions of them.

        Returns:
            With `gives_ids`, a NumPy array of labels. Otherwise a tensor, computed with torch
            operations only, because gradients and exports go through it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inverse(self, values).")

    def adapt(self: AnyPreprocessor, data: Any, *, part: Any = None) -> AnyPreprocessor:
        """Learn from `data`, and discard whatever was learned before.

        `fit` does this for you. Call it yourself if you need `width` to build the network, if you
        train with `train_on_batch`, or if the data is a generator or a stream that may never end.
        Pass only the training rows.

        Args:
            data: An array, a frame or a list. It may also be a `Dataset`, a `DataLoader` or an
                iterable of batches, which is read once.
            part: Which part of each sample or batch to read, as an index, a key, or a tuple of
                these for nested data. The default is the `x` of `(x, y)`, or the `y` for `Labels`.

        Returns:
            The preprocessor itself.
        """
        before = self.__getstate__()
        try:
            with keeping_generators(data):
                self._begin()
                for rows in self._blocks(data, part):
                    self._update(rows)
            self._finish()
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def __call__(self, rows: Any) -> Any:
        """Apply the preprocessor to raw data.

        Args:
            rows: An array, a tensor, a frame or a list, with the samples on the first axis.

        Returns:
            A tensor, or a tuple or dict of tensors, with one entry for each row.
        """
        self._check_adapted()
        result = self.transform(self._read(rows))
        is_numbers = isinstance(result, np.ndarray) and result.dtype.kind in "biufc"
        return from_numpy(result) if is_numbers else result

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the learned state, as a dict of plain data."""
        return {name: value for name, value in self.__getstate__().items() if not callable(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the settings and the learned state.

        Args:
            state: A dict that `state_dict` returned.
        """
        functions = {name: value for name, value in self.__getstate__().items() if callable(value)}
        self.__dict__ = functions | dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def _begin(self) -> None:
        self.__dict__ = self.__getstate__()
        self._adapted, self._rows_seen = False, 0
        vars(self).pop("columns", None)
        self.reset_state()

    def _update(self, rows: Any, weight: Tensor | None = None) -> None:
        if is_frame(rows) and self.takes != "frames" and self.columns is None:
            self.columns = [str(name) for name in rows.columns]
        if len(rows := self._read(rows)):
            self._rows_seen += len(rows)
            if weight is not None and weight.shape[:1] == (len(rows),) and not weight.all():
                rows = self._counted(rows, weight.cpu() != 0)
            if len(rows):
                self.update_state(rows)

    def _counted(self, rows: Any, counts: Tensor) -> Any:
        """Leave out the targets with a weight of 0, which may be any placeholder."""
        return RawReader("y", rows).take(counts.reshape(len(rows), -1).any(1).nonzero()[:, 0])

    def _finish(self) -> None:
        if not vars(self).pop("_rows_seen"):
            raise ValueError(f"{type(self).__name__} got no rows to adapt to. Pass at least one.")
        self.finish()
        self.__dict__ = self.__getstate__()
        self._adapted = True

    def _check_adapted(self) -> None:
        if not self.adapted:
            raise RuntimeError(
                f"This {type(self).__name__} has not been adapted yet. Call the model's fit(), "
                "load saved weights, or call its adapt(data) with the training rows."
            )

    def _gather(self, x: Any) -> Any:
        """Return a model's whole `x`, as one array or frame if it is rows in a form of our own."""
        return x

    def _note_targets(self, y: Any, rows: Any) -> None:
        """Hear, before they are read, which of the targets belong to the rows to adapt to."""

    def _default_part(self, batch: Any) -> Any:
        return unpack(batch)[0]

    def _blocks(self, data: Any, part: Any) -> Iterator[Any]:
        is_samples = isinstance(data, Dataset) or hasattr(data, "__getitems__")
        is_rows = is_in_memory(data) and not is_samples
        if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or is_samples):
            is_rows = True  # For the reader to refuse.
        path = () if part is None else part if isinstance(part, tuple) else (part,)
        for batch in [data] if is_rows else DataLoader(data, 256) if is_samples else data:
            is_pair = isinstance(batch, tuple | list) and len(batch) and not is_rows
            if is_pair and part is None and (is_array(batch[0]) or _is_nested(batch[0])):
                batch = self._default_part(batch)
            for key in path:
                batch = batch[key]
            is_line = isinstance(batch, str) and not is_rows  # As a text file gives them.
            yield from RawReader("The data", [batch] if is_line else batch).blocks()

    def _read(self, rows: Any) -> Any:
        """Return raw rows in the form that `takes` names."""
        if is_frame(rows) and self.takes == "frames":
            return rows
        if is_frame(rows):
            columns = [as_raw(column) for column in self._in_order(rows)]
            is_mixed = len({column.dtype for column in columns}) > 1
            is_exact = all(column.dtype.kind in "biuf" for column in columns)
            is_exact = is_exact and self.takes == "tensors" and not self.gives_ids
            rows = np.stack(columns, 1, dtype=object if is_mixed and not is_exact else None)
        elif not isinstance(rows, Tensor) and (type(rows) is not np.ndarray or not rows.ndim):
            reader = RawReader("The data", rows)
            rows = reader.take(slice(0, reader.shape[0]))
        if isinstance(rows, Tensor):
            return rows if self.takes == "tensors" else rows.numpy(force=True)
        return self._as_tensor(rows) if self.takes == "tensors" else rows

    def _in_order(self, frame: Any) -> list[Any]:
        series = frame.get_columns() if hasattr(frame, "get_columns") else None
        series = series or [column for _, column in frame.items()]
        names = [str(name) for name in frame.columns]
        wanted = self.columns or names
        is_sole = self.gives_ids and len(wanted) == len(names) == 1
        if wanted == names or is_sole or is_numbered(wanted) or is_numbered(names):
            return series
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(
                f"The frame lacks the columns {missing}, to which {type(self).__name__} was "
                f"adapted.{suggest(missing[0], set(names) - set(wanted))} Columns go by name: add "
                "or rename them, or pass frame.to_numpy() to go by position."
            )
        if repeated := [name for name in wanted if names.count(name) * wanted.count(name) > 1]:
            raise ValueError(f"Several columns are named {repeated[0]!r}. Give each its own name.")
        return [series[names.index(name)] for name in wanted]

    def _as_tensor(self, rows: Any) -> Tensor:
        if rows.dtype.kind == "O":
            values = [np.nan if is_missing(one) else one for one in rows.flat]
            if odd := [one for one in values if not isinstance(one, int | float | np.number)]:
                odd = [one for one in odd if isinstance(one, str) or not hasattr(one, "__float__")]
            rows = np.array(odd[:1], object) if odd else np.array(values).reshape(rows.shape)
            rows = rows.astype(np.float64) if rows.dtype.kind == "O" and not odd else rows
        if rows.dtype.kind not in "biufc":
            raise TypeError(
                f"This {type(self).__name__} takes numbers, but got {describe(rows.flat[0])}: "
                f"{str(rows.flat[0])[:40]!r}. Text is for sentences, Lookup for categories, and "
                "Table for a frame of mixed columns."
            )
        return from_numpy(rows)


def is_missing(value: Any) -> bool:
    """Say whether `value` is None, NaN, or pandas's NA or NaT."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _is_nested(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping)
