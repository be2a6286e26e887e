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
    """The base of all preprocessors. A subclass needs `transform`, and nothing else is required.

    To learn from data, write `update_state(rows)`, and `reset_state()` and `finish()` if you need
    them. Adapting calls `reset_state`, then `update_state` with one block of rows after another,
    and then `finish`. Keep totals rather than rows, since the data may be larger than memory.

    What has been learnt lives in attributes, as plain data: numbers, strings, None, tensors, NumPy
    arrays of numbers, and lists, tuples and dicts of these. Files hold the attributes, and a
    loaded preprocessor does not run `__init__`. Make anything else, such as an index or another
    library's object, a `functools.cached_property`: those are never saved, and are dropped
    whenever the state changes.

    Attributes:
        takes: What `update_state` and `transform` get, always with one entry a sample on the first
            axis. "tensors" is numbers in their own dtype, on any device: `transform` must then use
            torch operations only, and an exported program holds it. "arrays" is a NumPy array,
            of objects or strings where there is text. "frames" is the same, but leaves a pandas
            or polars frame as it is. These two stay outside an export, which takes their result.
        gives_ids: Whether the result is ids. For a target, `predict` then gives the module's
            scores, and `predict_labels` calls `inverse`. Otherwise `predict` calls `inverse`.
        fixed_shape: Whether a row's result is the same in any batch. If not, as when padding to a
            batch's longest row, `transform` gets exactly one batch at a time.
        adapted: Whether it is ready. One that has no `update_state` always is.
        width: The number of features or of ids in the result, once it is adapted.
        columns: The names of the columns, if it was adapted on a frame and does not take frames.

    Example:
        >>> class Log(Preprocessor):
        ...     def transform(self, rows):
        ...         return rows.log1p()
        ...
        ...     def inverse(self, values):
        ...         return values.expm1()
        >>> Log()([0.0, 0.0])
        tensor([0., 0.], dtype=torch.float64)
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
        return self._adapted or type(self).update_state is Preprocessor.update_state

    @property
    def width(self) -> int | None:
        self._check_adapted()
        return self._width

    @width.setter
    def width(self, value: int | None) -> None:
        self._width = value

    def reset_state(self) -> None:
        """Forget what has been learnt, and start the totals."""

    def update_state(self, rows: Any) -> None:
        """Take one block of rows into the totals."""

    def finish(self) -> None:
        """Work out the state from the totals, set `width`, and raise if the data was of no use."""

    def transform(self, rows: Any) -> Any:
        """Return a tensor, or a tuple or dict of tensors, with one entry for each of `rows`.

        It must not change the state or `rows`. The model casts floats to its own dtype afterwards.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transform(self, rows).")

    def inverse(self, values: Tensor) -> Any:
        """Undo `transform`, which a target's preprocessor must be able to do.

        With `gives_ids` it returns a NumPy array of labels. Otherwise it returns a tensor, and
        uses torch operations only, since gradients and exports go through it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inverse(self, values).")

    def adapt(self: AnyPreprocessor, data: Any, *, part: Any = None) -> AnyPreprocessor:
        """Learn from `data`, in place of whatever was learnt before, and return this preprocessor.

        Args:
            data: An array, a frame or a list; or a `Dataset`, a `DataLoader` or an iterable of
                batches, which is read once.
            part: Where in each sample or batch the rows are: an index, a key, or a tuple of
                these for nested data. The default is the `x` of `(x, y)`, and for `Labels` the `y`.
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
        """Return the result for raw rows: an array, a tensor, a frame or a list."""
        self._check_adapted()
        result = self.transform(self._read(rows))
        is_numbers = isinstance(result, np.ndarray) and result.dtype.kind in "biufc"
        return from_numpy(result) if is_numbers else result

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and what has been learnt, as plain data."""
        return {name: value for name, value in self.__getstate__().items() if not callable(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave."""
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
