"""Long lists of logs as arrays, or each checkpoint would cost more than the one before."""

from array import array
from itertools import islice
from typing import Any

import numpy as np

FEWEST = 32
_TYPES = (float, int, bool, np.float64, np.float32, np.int64)
_CODES = {kind: code for code, kind in enumerate(_TYPES)}


class Packer:
    """Packs one list that grows from file to file, working only on its new rows."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._layouts: dict[tuple[str, ...], int] = {}
        self._chosen, self._numbers, self._codes = array("i"), array("d"), array("B")

    def pack(self, rows: list[Any]) -> tuple[Any, ...] | None:
        """Return the distinct lists of keys, which of them each row has, and all values and types.

        None unless each row is a dict of numbers that a float64 holds exactly.
        """
        if not self._begins(rows):
            self._start()
        for row in rows[len(self._rows) :]:
            if type(row) is not dict or not all(map(_is_plain, row, row.values())):
                return None
            self._rows.append(dict(row))
            self._chosen.append(self._layouts.setdefault(tuple(row), len(self._layouts)))
            self._numbers.extend(map(float, row.values()))
            self._codes.extend(_CODES[type(value)] for value in row.values())
        return tuple(self._layouts), *map(np.array, (self._chosen, self._numbers, self._codes))

    def _begins(self, rows: list[Any]) -> bool:
        try:
            return rows[: len(self._rows)] == self._rows
        except (ValueError, RuntimeError):  # An array has taken the place of a number.
            return False


def _is_plain(key: Any, value: Any) -> bool:
    is_whole = type(value) in (int, np.int64)
    return type(key) is str and type(value) in _CODES and (not is_whole or abs(int(value)) < 2**53)


def unpack(layouts: Any, chosen: Any, numbers: Any, codes: Any) -> list[dict[str, Any]]:
    pairs = zip(codes.tolist(), numbers.tolist(), strict=True)
    values = (_TYPES[code](number) for code, number in pairs)
    keys = (layouts[place] for place in chosen.tolist())
    return [dict(zip(names, islice(values, len(names)), strict=True)) for names in keys]
