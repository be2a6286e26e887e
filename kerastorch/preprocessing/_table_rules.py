"""Deciding, once, how each column of a table is read, and then reading it so."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr

from kerastorch._base.messages import suggest
from kerastorch.preprocessing import _table_parsing as parsing
from kerastorch.preprocessing._table_cells import Cells, Floats, has_names
from kerastorch.preprocessing._table_levels import (
    Levels,
    Targets,
    are_sentences,
    find_words,
    folded,
    learn_levels,
    learn_words,
    told_apart,
)
from kerastorch.preprocessing._table_parsing import DAY, NUMBER_FORMATS, Parsed, Rule
from kerastorch.preprocessing._table_records import Column
from kerastorch.preprocessing._table_units import learn_units, one_currency

_KINDS = ("number", "category", "date", "text", "ignore")
_UNKNOWN = "\0unknown"
_ANSWERS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_ANY_DATE = (-20 * 365 * DAY, 90 * 365 * DAY)  # For a column of numbers that is said to be dates.


def learn(frame: pd.DataFrame, column_types: Any, target: Any) -> list[Rule]:
    names = [name if isinstance(name, str | int) else str(name) for name in frame.columns.tolist()]
    if repeated := frame.columns[frame.columns.duplicated()].tolist():
        raise ValueError(f"Several columns are named {repeated[0]!r}. Give each its own name.")
    if target is not None and len(target) != len(frame):
        raise ValueError(
            f"There are {len(target)} targets for {len(frame)} rows. Pass one for each."
        )
    asked = _checked_types(column_types, names)
    table = [Cells(name, series) for name, (_, series) in zip(names, frame.items(), strict=True)]
    plain: Targets = None if target is None else cache(lambda: _as_columns(target, len(frame)))
    rules, values = zip(*(_learn(one, asked.get(one.name), plain) for one in table), strict=True)
    targets = plain and cache(lambda: _with_residuals(plain(), table, rules, values))
    for cells, rule, found in zip(table, rules, values, strict=True):
        if rule["kind"] == "category":
            rule |= learn_levels(cells, targets)
            found = Levels(rule).find(cells)[cells.places]
        elif rule["kind"] == "text":
            rule |= learn_words(cells)
            found = np.where([bool(one.strip()) for one in cells.texts], 0.0, np.nan)[cells.places]
        gaps = cells.series.isna().to_numpy() if found is None else np.isnan(found)
        rule |= {"missing": int(gaps.sum()), "is_named": has_names(frame)}
        if found is not None and (reason := _why_unused(rule, found)):
            rule |= {"used": False, "reason": reason}
    return list(rules)


def _checked_types(column_types: Any, names: list[Any]) -> Mapping[Any, str]:
    if not isinstance(column_types, Mapping | None):
        raise TypeError(
            f"column_types must be a dict, such as {{'zip': 'category'}}, but got {column_types!r}."
        )
    known = set(names)
    for name, kind in (column_types or {}).items():
        if name not in known:
            raise ValueError(
                f"column_types names {name!r}, but the table's columns are {names[:20]}."
                f"{suggest(str(name), map(str, names))}"
            )
        if not isinstance(kind, str) or not (kind in (*_KINDS, *NUMBER_FORMATS) or "%" in kind):
            raise ValueError(
                f"column_types gives {name!r} the type {kind!r}, but it must be one of {_KINDS}, a "
                "date format such as '%d/%m/%Y', or '1,234.5' or '1.234,5' for numbers written so."
                f"{suggest(str(kind), _KINDS)}"
            )
    return column_types or {}


def _learn(cells: Cells, asked: str | None, targets: Targets) -> tuple[Rule, Floats | None]:
    """Return a column's rule, without any levels, and its values if it has numbers or dates."""
    rule: Rule = {"name": cells.name, "kind": asked, "unparsed": 0, "levels": [], "used": True}
    rule["reason"] = "column_types says so" if asked else ""
    if asked == "ignore" or cells.series.isna().all():
        reason = rule["reason"] if asked == "ignore" else "it has no values"
        return rule | {"kind": "ignore", "used": False, "reason": reason}, None
    values, is_date = None, asked == "date" or "%" in (asked or "")
    if not asked and cells.numbers is not None:
        is_date = parsing.are_compact_dates(cells.numbers)
        # 987 and 1.234 side by side: whole numbers that are larger than all with a fraction.
        thousands = _may_be_thousands(cells.numbers)
        above = np.unique(cells.numbers[cells.numbers > thousands.max(initial=99)])
        if thousands.min(initial=2) < 2 and len(above) >= 5 and above.max() < 1000:
            raise _lost_thousands(
                cells, thousands[0], f"If not, pass column_types={{{cells.name!r}: 'number'}}."
            )
    if asked in (None, "number", *NUMBER_FORMATS) and not is_date:
        values = _learn_numbers(cells, rule, asked, targets)
    if values is None and (is_date or not (asked or rule["kind"])):
        values = _learn_dates(cells, rule, asked)
    if values is not None and asked and np.isnan(values).all():
        raise ValueError(
            f"column_types gives {cells.name!r} the type {asked!r}, but none of its cells can be "
            f"read so: it holds {cells.example(cells.counts > 0)}. Correct the type."
        )
    if values is None and not rule["kind"]:
        rule["kind"] = "text" if are_sentences(cells) else "category"
    return rule, values


def _may_be_thousands(values: Floats) -> Floats:
    """Return the fractions, if they all look as 12.345 does where the point marks thousands."""
    sizes = np.abs(values[np.isfinite(values)])
    parts = sizes[sizes % 1 > 0]
    if len(parts) < 5 or parts.min() < 1 or parts.max() >= 1000 or (parts.round(3) != parts).any():
        return parts[:0]
    return parts if (parts.round(2) != parts).mean() > 0.7 else parts[:0]


def _lost_thousands(cells: Cells, example: float, otherwise: str) -> ValueError:
    return ValueError(
        f"Column {cells.name!r} holds {example}, where it seems that the point marked thousands "
        "and was read as a decimal point. Use read_csv(path, thousands='.', decimal=','). "
        f"{otherwise}"
    )


def _learn_numbers(cells: Cells, rule: Rule, asked: str | None, targets: Targets) -> Floats | None:
    details: Rule = {"decimal": NUMBER_FORMATS.get(asked or ""), "is_given": False, "unit": ""}
    values, parsed = cells.numbers, None
    if cells.series.dtype.kind == "M" and not asked:
        return None
    if cells.series.dtype.kind == "m":
        values = cells.series.to_numpy() / np.timedelta64(1, "D")
        details |= {"unit": "day", "scales": {"day": 1, ":": 1 / 24, "::": 1 / 24}}
    elif values is None:
        parsed = parsing.parse_numbers(cells)
        details |= learn_units(cells, parsed.values(False), parsed.units)
        parsing.convert_units(parsed, details)
        if not asked and not parsing.are_numbers(parsed):
            return None
        values = parsed.values(False)[cells.places]
        if not asked and parsing.are_compact_dates(values):
            return None
    if not asked and (reason := _why_codes(cells, values, parsed, targets)):
        rule |= {"kind": "category", "reason": reason}
        return None
    if details["decimal"]:
        details["is_given"] = True
    elif parsed is not None:
        details["decimal"] = parsing.learn_decimal(parsed, bool(asked))
    if parsed is not None:
        values = parsed.values(details["decimal"] == ",")[cells.places]
        _note_strays(rule, parsed)
        if not asked:
            details["currency"] = one_currency(cells.name, parsed.texts_read(), [])
    sizes = np.abs(values[np.abs(values) < 1e300])
    rule |= details | {
        "kind": "number",
        "smallest": float(sizes.min(initial=1e300)),
        "largest": float(sizes.max(initial=0.0)),
        "is_whole": not (sizes % 1).any(),
        "has_thousandths": not np.allclose(sizes.round(2), sizes, rtol=1e-7, atol=0),
    }
    return values


def _why_codes(cells: Cells, values: Floats, parsed: Parsed | None, targets: Targets) -> str:
    """Say why cells that all spell numbers are categories, if they are."""
    is_long = cells.series.dtype.kind in "iu" and np.nanmax(values) > 2**53
    if is_long and cells.series.nunique() > 2 * pd.Series(values).nunique():
        return "its numbers differ only in more digits than a float has"
    if parsed is None and not cells.is_declared:
        return ""
    known = values[np.isfinite(values)]
    if not (known % 1).any() and 3 * len(np.unique(known)) <= max(len(known), 30):
        if cells.is_declared:
            return "it is a categorical of whole numbers"
        if any(re.fullmatch(r"0\d+", text) for text in cells.texts):
            return "its numbers have leading zeros"
    if parsed is not None and targets:
        # Only plain digits count, since "1,200" differs from "1200" for no reason of its own.
        is_plain = np.array([text.replace(".", "").isdigit() for text in cells.texts])
        each = np.arange(len(is_plain))
        groups = np.where(is_plain, pd.factorize(parsed.first)[0] + 1, len(each) + 1 + each)
        if 3 * len(each) <= len(cells) and told_apart(cells, groups, each, targets).any():
            return "the target tells apart spellings of one number, as of 1.1 and 1.10"
    return ""


def _learn_dates(cells: Cells, rule: Rule, asked: str | None) -> Floats | None:
    pattern = asked if "%" in (asked or "") else None
    details: Rule = {"format": pattern, "month_first": None, "span": _ANY_DATE}
    if pattern and "%d" in pattern and "%m" in pattern:
        details["month_first"] = pattern.index("%m") < pattern.index("%d")
    if cells.series.dtype.kind == "M":
        details["zone"] = parsing.learn_zone(cells, None)
        details["century"] = parsing.USUAL_CENTURY
        seconds, parsed = parsing.typed_dates(cells, details), None
    else:
        parsed = parsing.parse_dates(cells, details)
        if not asked and not parsing.are_dates(parsed):
            return None
        details["zone"] = parsing.learn_zone(cells, parsed)
        if not pattern:
            details["month_first"] = parsing.learn_order(parsed)
    if parsed is not None:
        found = parsing.date_values(parsed, details)
        seconds = found[cells.places]
        _note_strays(rule, Parsed(cells, found, found))
    with suppress(ValueError):  # There are none, which the caller reports.
        known = seconds[~np.isnan(seconds)]
        details["span"] = float(known.min()), float(known.max())
    rule |= details | {"kind": "date"}
    return seconds / DAY


def _note_strays(rule: Rule, parsed: Parsed) -> None:
    cells = parsed.cells
    unparsed = parsed.failed & np.array([bool(text) for text in cells.texts])
    rule["unparsed"] = int(cells.counts @ unparsed)
    rule["strays"] = [cells.texts[place] for place in np.flatnonzero(parsed.strays()[0])]
    if rule["unparsed"]:
        rule["reason"] = f"cells such as {cells.example(unparsed)} count as missing"


def _why_unused(rule: Rule, values: Floats) -> str:
    if rule["kind"] == "text":
        return "" if rule["levels"] else "its rows share no words"
    if np.isnan(values).all():
        return "it has no values"
    if values.min() == values.max():
        return "it has one value"
    if len(rule["levels"]) == len(values) > 20:
        rule |= {"levels": [], "spellings": {}}  # Names and addresses have no place in a file.
        return "every value is unique"
    return ""


def _as_columns(target: Any, rows: int) -> Floats:
    """Return an indicator for each of the commonest classes, or numbers without their outliers."""
    array, columns = np.asarray(target.cpu().double() if torch.is_tensor(target) else target), []
    for _, series in pd.DataFrame(array.reshape(rows, -1)).iloc[:, :8].items():
        counts = series.value_counts()
        if series.dtype.kind in "fiu" and len(counts) > 8:
            columns.append(series.clip(*series.quantile([0.01, 0.99])).fillna(series.median()))
        else:
            columns += [series == name for name in counts.index[: 8 if len(counts) > 2 else 1]]
    stacked = np.column_stack(columns).astype(np.float64)
    return np.asarray((stacked - stacked.mean(0)) / (stacked.std(0) + 1e-300))


def _with_residuals(targets: Floats, table: list[Cells], rules: Any, values: Any) -> Floats:
    """Add what a linear model leaves, in which a small effect shows beside the large ones."""
    rows, blocks = np.arange(len(targets)), [sparse.csc_array((len(targets), 1))]
    for cells, rule, found in zip(table, rules, values, strict=True):
        if found is not None and (finite := np.isfinite(found)).any():
            found = found.clip(*np.quantile(found[finite], [0.01, 0.99], method="nearest"))
            found = np.nan_to_num(found - found[finite].mean())
            blocks.append(sparse.csc_array(found[:, None] / (np.linalg.norm(found) or 1.0)))
        elif rule["kind"] == "category":
            codes = pd.factorize(np.array(list(map(folded, cells.texts)), object))[0][cells.places]
            counts = np.bincount(codes)[codes]
            blocks.append(sparse.csc_array(((counts >= 5) / np.sqrt(counts), (rows, codes))))
    design = sparse.hstack(blocks, "csr")
    fitted = [design @ lsqr(design, one, damp=0.1, iter_lim=20)[0] for one in targets.T]
    return np.hstack([targets, targets - np.column_stack(fitted)])


def read(frame: pd.DataFrame, rules: list[Rule], levels: dict[int, Levels]) -> list[Column]:
    """Read each column by its rule. `levels` keeps the indexes of categories for the next call."""
    columns, series = [], [one for _, one in frame.items()]
    for place, (rule, source) in enumerate(zip(rules, _sources(frame, rules), strict=True)):
        name, kind, texts = rule["name"], rule["kind"], rule["levels"]
        cells = None if source is None else Cells(name, series[source])
        if cells is None:
            shape = (len(frame), rule["words_a_row"]) if kind == "text" else len(frame)
            values = np.full(shape, np.nan)
        elif kind == "category":
            if place not in levels:
                levels[place] = Levels(rule)
            values = levels[place].find(cells)[cells.places]
        elif kind == "text":
            values = find_words(cells, rule)[cells.places]
        else:
            values = (_numbers if kind == "number" else _dates)(cells, rule)
        columns.append(
            Column(name, kind, values, [*texts, _UNKNOWN] if kind == "category" else texts)
        )
    return columns


def _sources(frame: pd.DataFrame, rules: list[Rule]) -> list[int | None]:
    """Return where in the frame each column is, or None for one that is not used."""
    wanted, given = [str(rule["name"]) for rule in rules], list(map(str, frame.columns))
    is_counted = any(names == list(map(str, range(len(names)))) for names in (wanted, given))
    is_named = rules[0]["is_named"] and has_names(frame)
    if not is_named or (is_counted and not set(wanted) & set(given)):
        if len(wanted) != len(given):
            raise ValueError(
                f"X has {len(given)} features, but Table is expecting {len(wanted)} features as "
                "input. Columns without names go by position: pass them all, as in training."
            )
        given = wanted
    places: dict[Any, list[int]] = {}
    known = set(wanted)
    for place, name in enumerate(given):
        places.setdefault(name if name in known else (folded(name),), []).append(place)
    found = [places.get(name) or places.get((folded(name),), []) for name in wanted]
    needed = [(name, one) for name, one, r in zip(wanted, found, rules, strict=True) if r["used"]]
    if lacking := [name for name, one in needed if not one]:
        raise ValueError(
            f"X lacks the columns {lacking[:20]}, which training used."
            f"{suggest(lacking[0], set(given) - known)} Columns go by name: add or rename them. "
            "Where a value is not known, give None."
        )
    if repeated := [name for name, one in needed if len(one) > 1]:
        raise ValueError(f"Several columns are named {repeated[0]!r}. Give each its own name.")
    return [one[0] if rule["used"] else None for one, rule in zip(found, rules, strict=True)]


def _numbers(cells: Cells, rule: Rule) -> Floats:
    if cells.series.dtype.kind == "m":
        return np.asarray(cells.series.to_numpy() / np.timedelta64(1, "D"))
    if (values := cells.numbers) is None:
        parsed = parsing.convert_units(parsing.parse_numbers(cells), rule)
        if rule.get("currency"):
            one_currency(cells.name, parsed.texts_read(), rule["currency"])
        if rule["is_whole"] and rule["largest"] == 1:
            answers = np.array([_ANSWERS.get(folded(text), np.nan) for text in cells.texts])
            parsed.first = parsed.second = np.where(parsed.failed, answers, parsed.values(False))
        _check_kind(parsed, rule)
        return parsing.number_values(parsed, rule)[cells.places]
    finite = values[np.isfinite(values)]
    # In these ways a file changes a number into another that looks sound.
    is_odd = rule["smallest"] > 1 or (rule["largest"] > 10 and len(finite) >= 20)
    if rule["unit"] == "%" and is_odd and (finite % 1).any() and np.abs(finite).max() <= 1:
        raise ValueError(
            f"Column {cells.name!r} held percentages in training, and seems to hold shares "
            f"such as {finite[0]} now. Multiply it by 100."
        )
    if rule["unit"] == "day" and (np.abs(finite) > 1000 * max(rule["largest"], 1)).any():
        raise ValueError(
            f"Column {cells.name!r} held durations in training, and holds {finite.max():g} now, "
            "which cannot be days. Write JSON with date_format='iso', or use pandas.to_timedelta."
        )
    if rule["decimal"] == "," and cells.series.dtype.kind == "f":  # 950.000 has become 950.0.
        small = finite[(np.abs(finite) >= 1) & (np.abs(finite) < min(rule["smallest"] / 10, 1000))]
        if len(small := small[np.abs(small) <= rule["largest"] / 500]):
            raise _lost_thousands(cells, small[0], "Training had no number nearly as small.")
    if rule["is_whole"] and rule["largest"] >= 1000:
        parts = np.abs(finite[finite % 1 > 0])
        is_sure = rule["decimal"] == "," or parts.max(initial=0) < rule["smallest"] / 10
        is_sure &= bool(((parts >= 1) & (parts.round(3) == parts)).all())
        if len(parts if is_sure else _may_be_thousands(finite)):
            raise _lost_thousands(cells, parts[0], "Training had only whole numbers.")
    return values


def _dates(cells: Cells, rule: Rule) -> Floats:
    if cells.series.dtype.kind == "M":
        return parsing.typed_dates(cells, rule) / DAY
    seconds = parsing.date_values(parsing.parse_dates(cells, rule), rule)
    _check_kind(Parsed(cells, seconds, seconds), rule)
    return seconds[cells.places] / DAY


def _check_kind(parsed: Parsed, rule: Rule) -> None:
    """A stray cell is missing. But where most are, the column holds something else."""
    cells, (strays, digits) = parsed.cells, parsed.strays()
    if strays.any():
        strays &= ~pd.Index(cells.texts, object).isin(rule.get("strays", []))
    count = cells.counts @ strays
    if count > cells.counts @ ~parsed.failed and (count >= 5 or (strays & digits).any()):
        raise ValueError(
            f"Column {cells.name!r} holds cells such as {cells.example(strays)}, but in training "
            f"it held {rule['kind']}s. Write them as they were then, or give None for a value that "
            "is not known."
        )
