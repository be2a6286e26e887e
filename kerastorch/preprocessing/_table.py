"""`Table`. Its other modules need pandas, and so are imported on first use."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._data.raw import RawReader, as_raw
from kerastorch._data.readers import is_array
from kerastorch.preprocessing._base import Preprocessor
from kerastorch.preprocessing._table_records import Column, ColumnInfos, describe_columns

_MOST_INDICATORS = 1000  # For one column, since each takes four bytes of every row.
_YEAR = 365.2425


class Table(Preprocessor):
    """Turn a raw table, as `pandas.read_csv` returns it, into a network's input.

    A table is a pandas or polars frame, a list of dicts, a dict of columns, an array or a list of
    rows. The kind of each column is decided from its values, once, when the preprocessor is
    adapted. Later tables are read by the same rules, whatever their dtypes, so a row gets the same
    result alone, in any batch, and through CSV or JSON. Print `columns_` to see the decisions.

    Later tables are matched by column name, in any order, and a name may differ in case and spaces.
    Extra columns are ignored, and it is an error if a column that is used is absent. If either
    table has no names, columns are matched by position.

    **Numbers** may be written as `12,345.50`, `12.345,5`, `12 345`, `$12.00`, `12 EUR`, `$1.2M`,
    `45%` or `12 kg`. `(12.00)`, `12-` and `12.00 CR` are negative. Booleans, times of day (in
    hours) and durations (in days) are numbers too. Common units of mass, length, volume, time and
    bytes are converted to the column's most frequent one. Two currencies in one column are an
    error, unless `column_types` says "number". A number is standardized, and a missing one becomes
    0. A column with missing values in training also gets an indicator of them.

    **Dates** may be date or period objects, or be written as `2024-01-31T08:00Z`, `31/01/2024`,
    `1/31/24 8:00 PM`, `31 Jan 2024` (also in German, French and Spanish), `2024-01`, `Jan-24`,
    `2024Q1`, `2024-W05` or `20240131`. They are read in the time zone that training had, or each in
    its own if there was none. Two-digit years get the centuries that put the training dates closest
    together, ending by 2050. A date becomes a standardized number, with the sine and cosine of the
    day, the week and the year, for each cycle that training spans twice.

    **Text** is a column whose cells have several words and rarely repeat. It becomes an indicator
    for each of its 1,000 most frequent words.

    **Categories** are everything else, including codes such as `01` or `2A`, ids that are too long
    for a float, and a pandas categorical of integers that repeat. Spellings that differ only in
    case or spaces are merged, unless the target differs between them, as it may for the genotypes
    `AA`, `Aa` and `aa`. A code is still recognized if a later file has turned `01` into 1 or `NA`
    into a missing value. An unknown level is not an error, but a number in a column of names is.

    A stray cell among numbers or dates, such as `?` or `#DIV/0!`, counts as missing. If most cells
    of a later column cannot be read, that is an error. So is an ambiguous column, such as
    `03/04/2024` where no day is above 12, `1,234` with no other clue to the decimal mark, or
    `1.234` beside `987`. The error names the column and says what to pass.

    Args:
        column_types: A dict that overrides how some columns are read. A key is a column's name, or
            its position in an array. A value is one of these:

            - "number", "category", "date" or "text". Numbers that are declared to be dates are read
              as timestamps, years, months such as 202401, or spreadsheet day numbers.
            - "ignore", to leave the column out.
            - A date format such as "%d/%m/%Y". Later tables may still hold ISO dates.
            - "1,234.5" or "1.234,5", for numbers with a decimal point or a decimal comma.

        categories: With "one_hot", the result is one float matrix of `width` columns, with an
            indicator for each of a category's 1,000 most frequent levels. With "ids", it is a pair
            `(numbers, ids)`, where `ids` has a column for each category. No two columns share an
            id, so one embedding serves them all. Id 0 is an unknown level.

    Attributes:
        n_ids: With `categories="ids"`, the number of rows that the embedding needs.
        n_categories: With `categories="ids"`, the number of columns of `ids`.

    Example:
        >>> from kerastorch.preprocessing import Table
        >>> rows = [{"price": "$1,200", "town": "Bath"}, {"price": "$800", "town": "Ayr"}]
        >>> table = Table().adapt(rows)
        >>> table.columns_
        column  kind      missing  unparsed  levels  used  reason
        price   number    0        0                 yes
        town    category  0        0         2       yes
        >>> table([{"town": " BATH", "price": 1400}])
        tensor([[2., 0., 1.]])
    """

    takes = "frames"

    def __init__(
        self,
        column_types: Mapping[Any, str] | None = None,
        categories: Literal["one_hot", "ids"] = "one_hot",
    ) -> None:
        check_choice("categories", categories, ["one_hot", "ids"])
        self.column_types = (
            dict(column_types) if isinstance(column_types, Mapping) else column_types
        )
        self.categories = categories

    @property
    def columns_(self) -> ColumnInfos:
        """A dict from each column's name to a record of how it was read, which prints as a table.

        A record has these fields:

        - `kind` is "number", "category", "date", "text" or "ignore".
        - `missing` counts the training rows with no value, including the unparsed ones.
        - `unparsed` counts the cells that could not be read as a number or a date.
        - `levels` lists the categories, or the words of a text.
        - `used` is false if the column is empty, constant or a unique id. Later tables may then
          lack it.
        - `reason` says why the column is not used, or what else was notable about it.
        """
        self._check_adapted()
        return describe_columns(self.rules)

    def adapt(self, data: Any, *, part: Any = None, target: Any = None) -> "Table":
        """Decide how each column is read. This holds the whole table in memory.

        Args:
            data: The training table, or a `Dataset`, a `DataLoader` or an iterable of batches.
            part: Which part of each sample or batch to read, as for `Preprocessor.adapt`.
            target: The targets of the rows, which `fit` passes when it is given arrays. They show
                whether spellings such as "Aa" and "aa" are different categories. Without them, case
                matters in short or mixed-case codes, and not in words.

        Returns:
            The preprocessor itself.
        """
        self._target = target
        try:
            return super().adapt(self._gather(data), part=part)
        finally:
            vars(self).pop("_target", None)

    def reset_state(self) -> None:
        self._blocks_seen: list[Any] = []  # A column's kind is a matter of all its cells.

    def update_state(self, rows: Any) -> None:
        self._blocks_seen.append(rows)

    def finish(self) -> None:
        from kerastorch.preprocessing._table_cells import joined

        frame = joined(vars(self).pop("_blocks_seen"))
        self._decide(frame, vars(self).pop("_target", None))
        self.features = [_learn_features(column) for column in self._columns(frame)]
        numbers, ids = self._encoded(frame.iloc[:1])
        self.width, self.n_categories = numbers.shape[1], ids.shape[1]
        pairs = zip(self.rules, self.features, strict=True)
        self.n_ids = 1 + sum(len(f.get("kept", ())) for r, f in pairs if r["kind"] == "category")
        if not numbers.size + ids.size:
            raise ValueError(
                "The table has no column to learn from. Pass more rows, or column_types, if it is "
                f"misread:\n{describe_columns(self.rules)}"
            )

    def transform(self, rows: Any) -> Tensor | tuple[Tensor, Tensor]:
        numbers, ids = map(torch.from_numpy, self._encoded(rows))
        return (numbers, ids) if self.categories == "ids" else numbers

    def _gather(self, x: Any) -> Any:
        from kerastorch.preprocessing._table_cells import is_records

        return self._read(x) if isinstance(x, Mapping) or is_records(x) else x

    def _note_targets(self, y: Any, rows: Any) -> None:
        if is_array(y := as_raw(y)) and len(y.shape) in (1, 2):
            self._target = RawReader("y", y).take(torch.as_tensor(rows, device="cpu"))

    def _read(self, rows: Any) -> Any:
        from kerastorch.preprocessing._table_cells import as_frame

        return as_frame(rows)

    def _decide(self, frame: Any, target: Any) -> None:
        """Learn the rules. The tabular estimators stop here, and encode `_columns` in their way."""
        from kerastorch.preprocessing._table_rules import learn

        self.rules = learn(frame, self.column_types, target)

    def _columns(self, frame: Any) -> list[Column]:
        from kerastorch.preprocessing._table_rules import read

        return read(frame, self.rules, self._indexes)

    @cached_property
    def _indexes(self) -> dict[int, Any]:
        return {}

    def _encoded(self, frame: Any) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        count, first_id = len(frame), 1
        numbers, ids = [np.zeros((count, 0), np.float32)], [np.zeros((count, 0), np.int64)]
        for column, learned in zip(self._columns(frame), self.features, strict=True):
            if "kept" not in learned:
                numbers += [one[:, None] for one in _numbers(column.values, learned)]
                continue
            kept = learned["kept"]
            as_ids = column.kind == "category" and self.categories == "ids"
            kept = kept if as_ids else kept[:_MOST_INDICATORS]
            rank = np.full(len(column.texts) + 1, -1)
            rank[kept] = np.arange(len(kept))
            ranks = rank[_places(column)]
            if as_ids:
                ids.append(np.where(ranks < 0, 0, ranks + first_id))
                first_id += len(kept)
            else:
                hot = np.zeros((count, len(kept) + 1), np.float32)
                np.put_along_axis(hot, ranks, 1.0, 1)
                numbers.append(hot[:, :-1])
        return np.hstack(numbers, dtype=np.float32), np.hstack(ids)


def _places(column: Column) -> NDArray[np.int64]:
    """Return a row of places for each row, where 0 is a missing value."""
    return np.nan_to_num(column.values + 1).astype(np.int64).reshape(len(column.values), -1)


def _learn_features(column: Column) -> dict[str, Any]:
    known = column.values[np.isfinite(column.values)]
    if not len(known):
        return {}
    if column.kind in ("category", "text"):
        counts = np.bincount(_places(column).ravel())
        counts[0] *= column.kind == "category"
        return {"kept": np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]}
    size = np.abs(known).max() or 1.0  # Dividing first keeps the squares finite.
    cycles = [
        days for days in (1.0, 7.0, _YEAR) if column.kind == "date" and np.ptp(known) >= 2 * days
    ]
    return {
        "mean": float((known / size).mean() * size),
        "scale": float((known / size).std() * size) if known.min() < known.max() else 1.0,
        "has_gaps": len(known) < len(column.values),
        "cycles": [days for days in cycles if np.ptp(known % days) > 1e-6],
    }


def _numbers(values: NDArray[Any], learned: dict[str, Any]) -> Iterator[NDArray[Any]]:
    if not learned:
        return
    known = np.isfinite(values)
    values = np.where(known, values, learned["mean"])
    yield ((values - learned["mean"]) / learned["scale"]).clip(-1e30, 1e30)
    for days in learned["cycles"]:
        angle = values % days * (2 * np.pi / days)
        yield from (np.sin(angle) * known, np.cos(angle) * known)
    if learned["has_gaps"]:
        yield ~known
