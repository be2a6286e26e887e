"""What stands beside a number: the units that convert into each other, and currencies."""

import re
from collections import Counter
from typing import Any

import numpy as np

from kerastorch.preprocessing._table_cells import Cells, Floats

FEW = 20  # With no more distinct numbers than this, a column may well hold codes.
STRAY = 0.05
CURRENCY = re.compile(
    r"[A-Z]{0,2}\$|[£¤¥฿\u20a0-\u20c0元円]|\b(USD|EUR|GBP|JPY|CHF|[CAH][AUK]D|CNY|INR|[SND][EOK]K"
    r"|PLN|BRL|MXN|ZAR|Rs|kr|zł|Kč)\b\.?"
)
# Each group's first mark may stand for any of the others.
_SIGNS = (
    "$ USD CAD AUD HKD MXN BRL, € EUR, £ GBP, ¥ JPY CNY 元 円, ₹ INR Rs, kr SEK NOK DKK, zł PLN"
)
_SIGN = {mark: marks[0] for marks in map(str.split, _SIGNS.split(",")) for mark in marks}


def _sizes(**sizes: float) -> dict[str, float]:
    return {unit: size for units, size in sizes.items() for unit in units.split("_")}


MULTIPLES = _sizes(k_thousand=1e3, m_mn_mio_million=1e6, b_bn_billion=1e9)
# The parser gives "12:30" the unit ":", and "12:30:00" the unit "::". Both are in hours. Among
# minutes or seconds the first may be either, so it converts only into days.
_TIME = _sizes(s_sec_second=1 / 3600, m_min_minute=1 / 60, h_hr_hour=1, d_day=24, wk_week=168)
_TIME |= _sizes(mo_month=730.5, y_yr_year=8766) | {"::": 1, "ms": 1 / 3.6e6}
_FAMILIES = (
    MULTIPLES,
    _TIME,
    _sizes(mg=1e-3, g=1, kg=1e3, oz=28.349523125, lb=453.59237),
    _sizes(mm=1e-3, cm=0.01, m=1, km=1e3, in_inch=0.0254, ft=0.3048, mi_mile=1609.344),
    _sizes(ml=1, cl=10, l=1e3),
    _sizes(b=1, kb=1e3, mb=1e6, gb=1e9, tb=1e12),
)
PLAIN = dict.fromkeys(("day", "%", ":", "::"), 1.0)  # What a column with no unit may hold.


def learn_units(cells: Cells, values: Floats, units: dict[int, str]) -> dict[str, Any]:
    """Return the column's `unit`, and as `scales` what a cell of each unit is multiplied by."""
    rows, none = Counter[str](), {"unit": "", "scales": {}}
    for place, unit in units.items():
        rows[unit] += cells.counts[place]
    if not rows or np.isnan(values).all():
        return none
    unit = rows.most_common(1)[0][0]
    unit = "day" if ":" in unit and "day" in rows else unit
    sizes = np.nan_to_num(np.abs(values))
    marked = sizes[[place for place, one in units.items() if one == unit]]
    bare = np.delete(sizes, [*units, *np.flatnonzero(np.isnan(values))])
    if ":" in unit:  # Beside 1:02:03, 59:10 is minutes.
        short, long = ([sizes[p] for p, one in units.items() if one == u] for u in (":", "::"))
        is_minutes = short and long and max(long) < 25 <= max(short) < 100
        return none | {"scales": {":": 1 / 60} if is_minutes else {}}
    if unit == "%" and len(bare) > 2 and bare.max() <= 1 < np.median(marked):  # 0.45 beside 45%.
        return none | {"scales": {"%": 0.01}}
    families = [one for one in _FAMILIES if unit in one]
    if len(families) > 1:  # Only its neighbours tell whether "m" is metres, minutes or millions.
        families = [one for one in families if len(rows.keys() & one) > 1]
        families += [MULTIPLES] * bool(len(bare) and np.median(bare) > 2000 * np.median(marked))
    family = max(families, key=lambda one: sum(map(rows.__getitem__, one)), default={unit: 1.0})
    family = family | {":": 1} if unit == "day" else family
    places = [place for place, one in units.items() if one in family]
    is_measure = len(places) > FEW or any(re.search(r"\d[\s.,]", cells.texts[p]) for p in places)
    if not (is_measure or unit in PLAIN):  # It is a code's letter, as in "2A".
        return none
    # 987 beside 1.2k is what it says. But 55 among 40k to 90k has only lost its letter.
    is_literal = (
        len(bare) and not marked.min() <= np.median(bare) <= marked.max() < 9 * marked.min()
    )
    if family is MULTIPLES and (is_literal or len(rows.keys() & family) > 1):
        return none | {"scales": dict(family)}
    share = cells.counts[places].sum() / (cells.counts @ ~np.isnan(values))
    # Where few cells name a unit, it may be because theirs is another.
    is_alike = share > STRAY and len(bare) > FEW and 0.25 < (bare < np.median(marked)).mean() < 0.75
    if share <= 0.5 and not is_alike:
        return none
    return {"unit": unit, "scales": {one: size / family[unit] for one, size in family.items()}}


def one_currency(name: Any, texts: list[str], known: list[str]) -> list[str]:
    """Return the marks of a currency that are `known` or in the texts, which must all agree."""
    found = CURRENCY.finditer(re.sub(r"\d+", " ", " ".join(texts)))
    marks = {re.sub(r".*\$", "$", one[0]).rstrip(".") for one in found}.union(known)
    codes = {mark for mark in marks if len(mark) == 3}
    if len(codes) > 1 or len({_SIGN.get(mark, mark) for mark in marks}) > 1:
        raise ValueError(
            f"Column {name!r} has amounts in several currencies, {sorted(marks)}"
            f"{', with those of training' if known else ''}. Convert them to one, or fit with "
            f"column_types={{{name!r}: 'number'}} to read the amounts as they stand."
        )
    return sorted(marks)
