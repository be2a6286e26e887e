"""What a `Table` gives: columns as they were read, and an account of how."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Column:
    """A column as it was read. NaN is missing.

    `values` are numbers, or a date's days since 1970, or places in `texts`. A category's last text
    stands for all unknown ones. Free text has a second axis, with the places of a row's words.
    """

    name: Any
    kind: str
    values: NDArray[np.float64]
    texts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ColumnInfo:
    """How one column was read in training.

    Attributes:
        kind: "number", "category", "date", "text" or "ignore".
        missing: How many rows had no value, with those that are `unparsed`.
        unparsed: How many cells held something that is no number, or no date.
        levels: The categories, or the words of a text.
        used: Whether the model looks at the column. If not, later tables may lack it.
        reason: Why it is not used, or else what was remarkable about it, if anything.
    """

    kind: str
    missing: int
    unparsed: int
    levels: list[str]
    used: bool
    reason: str


class ColumnInfos(dict[Any, ColumnInfo]):
    """A `ColumnInfo` for each column's name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [["column", *ColumnInfo.__dataclass_fields__]]
        for name, info in self.items():
            fields = vars(info) | {
                "levels": len(info.levels) or "",
                "used": "yes" * info.used or "no",
            }
            rows.append([str(name), *map(str, fields.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_columns(rules: list[dict[str, Any]]) -> ColumnInfos:
    fields = ColumnInfo.__dataclass_fields__
    return ColumnInfos(
        (rule["name"], ColumnInfo(**{name: copy(rule[name]) for name in fields})) for rule in rules
    )
