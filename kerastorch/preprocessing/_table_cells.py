"""Any kind of table as a pandas frame, and a column of it as the cells that were written."""

import datetime
import decimal
import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array

from kerastorch._base.tree import describe

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
_POSITIONS = "position in an array"
_NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


def as_frame(table: Any) -> pd.DataFrame:
    """Return a frame, an array, a list of rows or of dicts, or a dict, as a pandas frame."""
    if sparse.issparse(table):
        raise TypeError(
            "X is sparse, but a table must be dense. Pass the columns as they were before any "
            "one-hot encoding, or X.toarray()."
        )
    if type(table).__name__ == "LazyFrame" or isinstance(table, torch.utils.data.Dataset):
        raise TypeError(
            f"X is {describe(table)}, but must be one table in memory. Put its columns in a pandas "
            "or polars DataFrame."
        )
    if hasattr(table, "get_columns"):
        table = pd.DataFrame({one.name: _from_polars(one) for one in table.get_columns()})
    elif isinstance(table, Mapping):
        is_row = not any(np.ndim(one) for one in table.values())
        table = pd.DataFrame([table], dtype=object) if is_row else pd.DataFrame(dict(table))
    elif is_records(table):
        table = pd.DataFrame(list(table), dtype=object)  # Or a gap would make floats of long ids.
    if isinstance(table, pd.DataFrame) and table.size:
        return table
    if isinstance(table, np.ma.MaskedArray):
        table = np.where(np.ma.getmaskarray(table), np.array(None), table.data)
    elif isinstance(table, list | tuple):
        table = np.array(table, dtype=object)  # NumPy would make text of all cells for one's sake.
    elif isinstance(table, torch.Tensor):
        table = (table.cpu().double() if table.is_floating_point() else table).numpy(force=True)
    array = check_array(table, dtype=None, ensure_all_finite=False, input_name="X")
    array = array.astype(object) if array.dtype.kind in "SUT" else array
    names = pd.RangeIndex(array.shape[1], name=_POSITIONS)
    return pd.DataFrame(array, None, names, object if array.dtype.kind == "O" else None, False)


def has_names(frame: pd.DataFrame) -> bool:
    """Say whether the table came with names. A frame's may be numbers too."""
    return bool(frame.columns.name != _POSITIONS)


def joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return frames[0] if len(frames) == 1 else pd.concat(frames)


def is_records(table: Any) -> bool:
    is_list = isinstance(table, list | tuple) or getattr(table, "ndim", 0) == 1
    first = next(iter(table), None) if is_list else None
    # A dict of nothing but arrays is a batch.
    return isinstance(first, Mapping) and not all(
        hasattr(one, "shape") and one.shape for one in first.values()
    )


def _from_polars(column: Any) -> pd.Series:
    """Convert one column. polars's own `to_pandas` needs pyarrow."""
    if zone := getattr(column.dtype, "time_zone", None):
        instants = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(instants).dt.tz_localize("UTC").dt.tz_convert(zone)
    is_exact = column.dtype.is_float() or (column.dtype.is_integer() and not column.null_count())
    if is_exact or str(column.dtype).startswith(("Date", "Duration")):
        return pd.Series(column.to_numpy())
    is_declared = str(column.dtype).startswith(("Categorical", "Enum"))
    return pd.Series(column.to_list(), dtype="category" if is_declared else object)


class Cells:
    """One column. Text is parsed once for each distinct cell, however many rows hold it."""

    def __init__(self, name: Any, series: pd.Series) -> None:
        self.name, self.is_declared = name, series.dtype.name == "category"
        if series.dtype.name.startswith("period"):
            series = series.dt.to_timestamp()
        self.series = series.astype(object) if self.is_declared else series

    def __len__(self) -> int:
        return len(self.series)

    @cached_property
    def numbers(self) -> Floats | None:
        """The values, if no cell is anything but a number, a boolean or missing."""
        series = self.series
        if series.dtype.kind in "biuf":
            return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
        if series.dtype == object:
            present = series.notna().to_numpy()
            if pd.api.types.infer_dtype(series[present]) in _NUMERIC:
                return np.where(present, series, np.nan).astype(np.float64)
        return None

    @cached_property
    def _distinct(self) -> tuple[NDArray[np.intp], list[str], Flags]:
        series = self.series
        if series.dtype.kind in "Oc" and pd.api.types.infer_dtype(series) != "string":
            # One by one, since hashing would take True for 1, and two zones' clocks for one.
            series = pd.Series([self._hashable(cell) for cell in series], dtype=object)
        places, cells = pd.factorize(series)
        cells = [*map(self._hashable, cells.tolist()), ""]  # The last stands for missing cells.
        is_number = np.array([not isinstance(cell, str) for cell in cells])
        return places % len(cells), list(map(_spelled, cells)), is_number

    @property
    def places(self) -> NDArray[np.intp]:
        """For each row, the place of its cell in `texts`."""
        return self._distinct[0]

    @property
    def texts(self) -> list[str]:
        """The distinct cells. The last is empty."""
        return self._distinct[1]

    @property
    def is_number(self) -> Flags:
        """Which of `texts` were numbers, and so have lost their spelling."""
        return self._distinct[2]

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        """How many rows hold each of `texts`."""
        return np.bincount(self.places, minlength=len(self.texts))

    def example(self, which: Flags) -> str:
        """Return the commonest of some of `texts`, for a message."""
        place = np.argmax((self.counts + 1) * which)
        return self.texts[place] if self.is_number[place] else repr(self.texts[place][:60])

    def _hashable(self, cell: Any) -> Any:
        """Return a number or None as it is, and any other cell as the text of a file."""
        if isinstance(cell, str):
            return str(cell)
        if type(cell).__hash__ is None or isinstance(cell, complex):
            raise TypeError(
                f"Column {self.name!r} holds a {type(cell).__name__}, but each cell of the "
                "argument must be a string, a number, a boolean or a date. Split the column into "
                f"such columns, or pass column_types={{{self.name!r}: 'ignore'}}."
            )
        if pd.isna(cell) is True or cell is pd.NaT:
            return None
        if isinstance(cell, datetime.timedelta | np.timedelta64):
            return str(pd.Timedelta(cell))
        if isinstance(cell, numbers.Real | decimal.Decimal) and not isinstance(cell, bool):
            return cell
        return cell.decode("latin-1") if isinstance(cell, bytes) else str(cell)


def _spelled(cell: Any) -> str:
    """Spell equal numbers alike: one missing value makes pandas turn whole numbers into floats."""
    if isinstance(cell, str):
        return cell
    is_whole = isinstance(cell, numbers.Integral) or float(cell).is_integer()
    return str(int(cell) if is_whole else float(cell))
