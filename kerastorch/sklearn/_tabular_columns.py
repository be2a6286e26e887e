"""Reading pandas and polars frames and arrays as columns of three kinds: number, date and text."""

import datetime
import decimal
import numbers
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array

from kerastorch.sklearn._inputs import DatasetRows, Inputs, as_plain

Kind = Literal["number", "date", "text"]
_DAY = np.timedelta64(86_400, "s")
_NUMBERS = (numbers.Real, np.bool_, decimal.Decimal)


@dataclass
class RawColumn:
    name: str
    kind: Kind
    values: NDArray[np.float64]  # Numbers, days since 1970, or places in `texts`. NaN is missing.
    texts: list[str] = field(default_factory=list)
    untyped: bool = False  # From an array of text, where a number can only be written as text.

    def as_written(self) -> "RawColumn":
        """Return an untyped column as numbers, if that is what all of its texts spell."""
        if self.untyped:
            with suppress(ValueError):
                spelled = np.array([float(text.strip() or "nan") for text in self.texts])
                return RawColumn(self.name, "number", spelled[self.values.astype(np.int64)])
        return self

    def as_text(self) -> "RawColumn":
        """Return numbers as categories. One missing value makes pandas turn codes into floats."""
        if self.kind == "text":
            return self
        distinct, places = np.unique(self.values, return_inverse=True)
        values = np.where(np.isnan(self.values), np.nan, places)
        return RawColumn(self.name, "text", values, [_text(value) for value in distinct.tolist()])


@dataclass
class RawTable:
    columns: list[RawColumn]
    folds: NDArray[Any] | None = None  # For each row, the member that validates on it.

    def __len__(self) -> int:
        return len(self.columns[0].values)

    def take(self, index: NDArray[Any]) -> "RawTable":
        return RawTable([replace(one, values=one.values[index]) for one in self.columns])


def read_table(X: Any) -> RawTable:
    if sparse.issparse(X):
        raise TypeError(
            "X is sparse, but a table must be dense. Pass the columns as they were before any "
            "one-hot encoding, or X.toarray(), or use TorchClassifier or TorchRegressor."
        )
    if isinstance(X, Mapping | Inputs | DatasetRows) or type(X).__name__ == "LazyFrame":
        kind = "Dataset or a list of records" if isinstance(X, DatasetRows) else type(X).__name__
        raise TypeError(
            f"X is a {kind}, but must be one table in memory. Put its columns in a pandas or "
            "polars DataFrame."
        )
    library = next((name for name in ("pandas", "polars") if _is_frame(X, name)), None)
    if library is None or 0 in X.shape:
        array = check_array(_unwrapped(X), dtype=None, ensure_all_finite=False, input_name="X")
        return RawTable([_from_array(str(index), column) for index, column in enumerate(array.T)])
    if library == "pandas":
        return RawTable([_from_pandas(repr(name), column) for name, column in X.items()])
    return RawTable([_from_polars(repr(column.name), column) for column in X.get_columns()])


def _unwrapped(X: Any) -> Any:
    if isinstance(X, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    # NumPy would turn every cell of a list into text for the sake of one.
    return np.array(X, dtype=object) if isinstance(X, list | tuple) else as_plain(X)


def _is_frame(X: Any, library: str) -> bool:
    return isinstance(X, getattr(sys.modules.get(library), "DataFrame", ()))


def _from_pandas(name: str, column: Any) -> RawColumn:
    if column.dtype.kind in "biuf":
        return RawColumn(name, "number", column.to_numpy(np.float64, na_value=np.nan))
    if column.dtype.name.startswith("period"):
        column = column.dt.to_timestamp()
    if getattr(column.dtype, "tz", None) is not None:
        column = column.dt.tz_localize(None)  # People act by the local clock.
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return _from_array(name, column.to_numpy())
    cells = np.where(np.asarray(column.isna()), np.array(None), np.asarray(column.astype(object)))
    return (_from_texts if column.dtype.name == "category" else _from_cells)(name, cells.tolist())


def _from_polars(name: str, column: Any) -> RawColumn:
    polars = sys.modules["polars"]
    if column.dtype.is_numeric() or column.dtype == polars.Boolean:
        return RawColumn(name, "number", column.cast(polars.Float64).to_numpy())
    if column.dtype == polars.Datetime:
        return _from_array(name, column.dt.replace_time_zone(None).to_numpy())
    return _from_cells(name, column.to_list())


def _from_array(name: str, array: NDArray[Any]) -> RawColumn:
    if array.dtype.kind == "M":
        return RawColumn(name, "date", (array - np.datetime64(0, "s")) / _DAY)
    if array.dtype.kind == "m":
        return RawColumn(name, "number", array / _DAY)
    if array.dtype.kind in "Oc":
        return _from_cells(name, array.tolist())
    if array.dtype.kind in "biuf":
        return RawColumn(name, "number", array.astype(np.float64))
    cells = [one.decode("latin-1") if type(one) is bytes else str(one) for one in array.tolist()]
    return replace(_from_texts(name, cells), untyped=True)


def _from_cells(name: str, cells: list[Any]) -> RawColumn:
    """Read Python objects, by the types of those that are not missing."""
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    types = set(map(type, cells))
    if odd := [one for one in types if one.__hash__ is None or issubclass(one, complex)]:
        raise TypeError(
            f"Column {name} holds a {odd[0].__name__}, but each cell of the argument must be a "
            "string, a number, a boolean or a date. Split the column into such columns, or drop it."
        )
    cells = [None if cell is absent or cell != cell else cell for cell in cells]
    types = set(map(type, cells)) - {type(None)}
    if all(one is not np.timedelta64 and issubclass(one, _NUMBERS) for one in types):
        return RawColumn(name, "number", np.array(cells, dtype=np.float64))
    if all(issubclass(one, datetime.date | np.datetime64) for one in types):
        local = [c.replace(tzinfo=None) if getattr(c, "tzinfo", None) else c for c in cells]
        return _from_array(name, np.array(local, dtype="datetime64[us]"))
    if all(issubclass(one, datetime.timedelta | np.timedelta64) for one in types):
        return _from_array(name, np.array(cells, dtype="timedelta64[us]"))
    if types == {datetime.time}:
        hours = [c and c.hour + c.minute / 60 + c.second / 3600 for c in cells]
        return RawColumn(name, "number", np.array(hours, dtype=np.float64))
    return _from_texts(name, cells)


def _from_texts(name: str, cells: list[Any]) -> RawColumn:
    spelled = {cell: _text(cell) for cell in set(cells) - {None}}
    texts = sorted(set(spelled.values()))
    places = {text: place for place, text in enumerate(texts)}
    table = {None: np.nan, **{cell: places[text] for cell, text in spelled.items()}}
    return RawColumn(name, "text", np.array([table[cell] for cell in cells], np.float64), texts)


def _text(cell: Any) -> str:
    """Spell equal values alike: 1, 1.0 and True are one category."""
    if isinstance(cell, numbers.Integral):
        return str(int(cell))
    if isinstance(cell, _NUMBERS):
        return str(int(float(cell)) if float(cell).is_integer() else float(cell))
    return str(cell)
