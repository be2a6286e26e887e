"""Long lists of logs as arrays, or each checkpoint would cost more than the one before."""

from itertools import chain, islice
from typing import Any

import numpy as np

_FEWEST = 32
_TYPES = (float, int, bool, np.float64, np.float32, np.int64)
_CODES = {kind: code for code, kind in enumerate(_TYPES)}


def pack(rows: list[Any]) -> tuple[Any, ...] | None:
    """Return the distinct lists of keys, which of them each row has, and all values and types.

    None if `rows` is short, or is not dicts of numbers. No step here loops in Python over rows.
    """
    if len(rows) < _FEWEST or set(map(type, rows)) != {dict}:
        return None
    values = list(chain.from_iterable(map(dict.values, rows)))
    try:
        codes = np.frombuffer(bytes(map(_CODES.__getitem__, map(type, values))), np.uint8)
        numbers = np.array(values, np.float64)
    except (KeyError, OverflowError):
        return None
    whole = (codes == _CODES[int]) | (codes == _CODES[np.int64])
    if (np.abs(numbers[whole]) >= 2**53).any():
        return None
    keys = list(map(tuple, rows))
    layouts = {layout: place for place, layout in enumerate(dict.fromkeys(keys))}
    if not all(type(key) is str for layout in layouts for key in layout):
        return None
    return tuple(layouts), np.array(list(map(layouts.get, keys)), np.int32), numbers, codes


def unpack(layouts: Any, chosen: Any, numbers: Any, codes: Any) -> list[dict[str, Any]]:
    pairs = zip(codes.tolist(), numbers.tolist(), strict=True)
    values = (_TYPES[code](number) for code, number in pairs)
    keys = (layouts[place] for place in chosen.tolist())
    return [dict(zip(names, islice(values, len(names)), strict=True)) for names in keys]
