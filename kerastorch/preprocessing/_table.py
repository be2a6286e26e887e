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
    """Reads a raw table, as `read_csv` gives it, into what a network takes.

    Each column's kind is decided from its values, once, when the table is adapted. Later tables
    are read by those rules, whatever their dtypes, and their columns go by name.

    Numbers are standardised. A missing one is 0, and a column that had gaps gets an indicator of
    them. A date is a standardised trend, with the sine and cosine of each cycle that training spans
    twice: the day, the week and the year. Free text is an indicator for each common word.

    Args:
        column_types: Overrules the reading of some columns. It maps a name to "number", "category",
            "date", "text" or "ignore", to a date format such as "%d/%m/%Y", or to "1,234.5" or
            "1.234,5" for numbers that are written so.
        categories: With "one_hot" the result is one float matrix, with an indicator for each of a
            column's commonest 1,000 levels. With "ids" it is `(numbers, ids)`, with a column of ids
            for each category. No two columns share an id, so one `Embedding` serves them all, and
            0 stands for a level that training did not have.

    Attributes:
        columns_: For each column's name, how it was read. It prints as a table.
        width: The number of columns in the float matrix.
        n_ids: With "ids", how many rows the `Embedding` needs.
        n_categories: With "ids", how many columns `ids` has.

    Example:
        >>> rows = [{"price": "$1,200", "town": "Bath"}, {"price": "$800", "town": "Ayr"}]
        >>> table = Table().adapt(rows)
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
        self._check_adapted()
        return describe_columns(self.rules)

    def adapt(self, data: Any, *, part: Any = None, target: Any = None) -> "Table":
        """Decide how each column is read, and return this table.

        Args:
            data: A pandas or polars frame, an array, a list of rows or of dicts, or batches.
            part: As for `Preprocessor.adapt`.
            target: The rows' targets, which `fit` passes if it is given arrays. They
                show whether spellings such as "Aa" and "aa" are
                different categories. Without them, case counts only in such short or mixed codes.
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
