"""Numbers and dates, from the text that people and spreadsheets write.

Each kind has two conventions: a decimal point or a comma, and the day or the month first. A cell is
parsed under both, and the training rows decide which one the column follows.
"""

import re
import unicodedata
import zoneinfo
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

import numpy as np
import pandas as pd

from kerastorch.preprocessing._table_cells import Cells, Flags, Floats
from kerastorch.preprocessing._table_units import CURRENCY, FEW, MULTIPLES, PLAIN, STRAY

Rule = dict[str, Any]  # What was decided about a column, as plain data.
DAY = 86_400.0
USUAL_CENTURY = -365 * DAY  # Years of two digits are from 1969 on, as in pandas.
_CENTURY = 36_525 * DAY
NUMBER_FORMATS = {"1,234.5": ".", "1.234,5": ","}

_BLANK = re.compile(
    r"[\W_]*|#.*[!?]|#n/?[av]|err:\d+|-?1\.#\w+|[\W_]*(n\W?[ad]|na[nt]|null|none|nil|missing|unk"
    r"|unknown|undefined|tb[acd]|error|pending|blank|empty|no data|not [a-z]+)[\W_]*|\\n",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"([^\d.,]*|Rs\. ?)([.,]?\d(?:[\d.,' ]*\d)?\.?)([eE][+-]?\d+)?(\D*[23]?)")
_DIGITS = re.compile(r"(\d*|[1-9]\d{0,2}((,\d\d)*|([,' ]\d{3})*)[,' ]\d{3})(\.\d*)?")
_DURATION = re.compile(
    r"-?\d+ days?(,? \+?\d+:\d\d:[\d.]+)?|-?P(?=.*\d)[-\d.DTHMS]+|(\d+ ?(days?|hr?|m|min|s) ?){2,}"
)
_CLOCK = r"(\d{1,2})[:h](\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
_TIME = re.compile(_CLOCK, re.IGNORECASE)
_MOMENT = re.compile(
    rf"(.+?)(?:(?:t|,? |,? at ){_CLOCK} ?(z|utc|gmt|[a-z]{{2,3}}t)? ?(?:([+-])(\d\d):?(\d\d)?)?)?"
)
_FILLERS = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\b(of|de)\b")
_MONTHS = (  # In English, German, French and Spanish.
    "january february march april may june july august september october november december "
    "januar februar märz april mai juni juli august september oktober november dezember "
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre "
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre"
)
_MONTH = {name[:n]: str(i % 12 + 1) for i, name in enumerate(_MONTHS.split()) for n in (3, 4, 10)}
_MONTH |= {"mrz": "3"}
del _MONTH["jui"]
_MONTH |= {f"q{i + 1}": str(3 * i + 1) for i in range(4)}
# A date's fields are a year (Y), a month's name (b) or a small number (n). Each shape has its
# meaning with the day first, and with the month first.
_SHAPES = {
    "nnY": ("dmY", "mdY"),
    "nnn": ("dmy", "mdy"),
    **{shape: (shape.replace("n", "d").replace("b", "m"),) * 2 for shape in ("nbY", "bnY", "Ybn")},
    **{shape: (re.sub("[nb]", "m", shape),) * 2 for shape in ("bY", "Yb", "nY", "Yn")},
    **{"Ynn": ("Ymd",) * 2, "nbn": ("dmy",) * 2, "bnn": ("mdy",) * 2},
    **{"bn": ("my",) * 2, "Ywn": ("GVu",) * 2},
}
_PUNCTUATION = str.maketrans("\u2212\u2013\u2019", "--'", "\0\u200b\u200e\u200f\ufeff")
_SWAP = str.maketrans(".,", ",.")
_SHORT_MONTH = re.compile(r"\s*([^\W\d]{3})-(\d\d)\s*")  # A spreadsheet's Jan-24.


def tidy(text: str) -> str:
    """Return text with single spaces, and with one spelling for what looks the same."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    return " ".join(text.split())


@dataclass
class Parsed:
    """A column's distinct cells, as numbers or as seconds, under each of the two conventions."""

    cells: Cells
    first: Floats
    second: Floats
    units: dict[int, str] = field(default_factory=dict)  # By place, for cells such as "12 kg".
    offsets: Floats | None = None  # Seconds ahead of UTC, or NaN.

    @property
    def failed(self) -> Flags:
        return np.isnan(self.first) & np.isnan(self.second)

    @property
    def ambiguous(self) -> Flags:
        return (self.first < self.second) | (self.first > self.second)

    def votes(self) -> tuple[int, int]:
        """Count the rows that only the first convention can read, and only the second."""
        counts, first, second = self.cells.counts, np.isnan(self.first), np.isnan(self.second)
        return int(counts @ (second & ~first)), int(counts @ (first & ~second))

    def values(self, second: bool) -> Floats:
        usual, other = (self.second, self.first) if second else (self.first, self.second)
        return np.where(np.isnan(usual), other, usual)

    def texts_read(self) -> list[str]:
        return [tidy(self.cells.texts[place]) for place in np.flatnonzero(~self.failed)]

    def strays(self) -> tuple[Flags, Flags]:
        """Return which cells are neither values nor a way to say "none", and which have digits."""
        strays, digits = self.failed, np.zeros(len(self.first), bool)
        for place in np.flatnonzero(strays):
            text = tidy(self.cells.texts[place])
            strays[place] = not _BLANK.fullmatch(text)
            digits[place] = strays[place] and any(map(str.isdigit, text))
        return strays, digits


def parse_numbers(cells: Cells) -> Parsed:
    texts = cells.texts
    point = pd.to_numeric(np.array(texts, object), errors="coerce").astype(np.float64)
    has_point = np.array(["." in text for text in texts]) & ~cells.is_number
    parsed = Parsed(cells, point, np.where(has_point, np.nan, point))
    may_group = has_point & np.array([text.rstrip()[-4:-3] == "." for text in texts])
    for place in np.flatnonzero(np.isnan(point) | may_group).tolist():
        if len(texts[place]) < 60 and (found := _number(tidy(texts[place]))):
            parsed.first[place], parsed.second[place], unit = found
            parsed.units |= {place: unit} if unit else {}
    return parsed


def _number(text: str) -> tuple[float, float, str] | None:
    """Return a cell's value with a decimal point and with a decimal comma, and its unit."""
    if text.lower() in ("true", "false"):
        return (float(len(text) == 4),) * 2 + ("",)
    if ":" in text and (match := _TIME.fullmatch(text)):
        return (_seconds(*match.groups()) / 3600,) * 2 + (":" * text.count(":"),)
    if _DURATION.fullmatch(text):
        length = pd.to_timedelta(text, errors="coerce")
        return (np.nan if pd.isna(length) else length / pd.Timedelta(days=1),) * 2 + ("day",)
    if "-" in text:  # Accounts write a dash for no cents, as in "12.-", and for no money.
        text = re.sub(r"(?<=\d[.,])-+(?!\d)", "0", text)
        text = text.replace("-", "0") if text != CURRENCY.sub("", text).strip() == "-" else text
    if not (match := _NUMBER.fullmatch(text)):
        return None
    before, digits, exponent, after = match.groups("")
    scale, unit = 1.0, ""
    if before or after:
        affix, is_money = CURRENCY.subn("", f"{before} | {after}")
        before, _, unit = affix.replace(" ", "").lower().partition("|")
        if before == "(" and unit.endswith(")"):
            before, unit = "-", unit[:-1]
        elif not before and (unit == "-" or after.strip() in ("CR", "DR")):  # Credit and debit.
            before, unit = "+" if unit == "dr" else "-", ""
        is_item = bool(unit) and digits.endswith(".")  # Of a list, as in "2. Married".
        if before not in ("", "+", "-") or unit[:1] in ("+", "-") or is_item:
            return None
        scale = -1.0 if before == "-" else 1.0
        unit = unit[:-1] if len(unit) > 2 and unit.endswith("s") else unit
        if is_money and (unit in MULTIPLES or unit == "mm"):
            scale, unit = scale * MULTIPLES.get(unit, 1e6), ""
    point, comma = (
        scale * float(re.sub("[,' ]", "", one) + exponent) if _DIGITS.fullmatch(one) else np.nan
        for one in (digits, digits.translate(_SWAP))
    )
    return point, comma, unit


def _seconds(hour: Any, minute: Any, second: Any, half: Any) -> float:
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    return hours * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))


def convert_units(parsed: Parsed, rule: Rule) -> Parsed:
    """Put each cell in the column's unit. One that has no such value is no number."""
    scales = ({} if rule["unit"] else PLAIN) | rule.get("scales", {})
    for values in (parsed.first, parsed.second):
        values[list(parsed.units)] *= [scales.get(one, np.nan) for one in parsed.units.values()]
    return parsed


def are_numbers(parsed: Parsed) -> bool:
    """Say whether the cells that are no numbers are slips and remarks, rather than other codes."""
    counts, (strays, digits) = parsed.cells.counts, parsed.strays()
    distinct, rows = int((~parsed.failed).sum()), int(counts @ (strays | ~parsed.failed))
    allowed = max(STRAY * rows, 1)
    if distinct > FEW:
        return bool(strays.sum() <= min(allowed, distinct / 4))
    has_code = (counts[digits] > (1 if rows > FEW else 0)).any()
    return bool(distinct and counts @ strays <= min(allowed, rows / 5) and not has_code)


def learn_decimal(parsed: Parsed, is_asked: bool) -> str | None:
    """Return the column's decimal sign, or None if no cell shows it and none needs it."""
    cells, ambiguous, (point, comma) = parsed.cells, parsed.ambiguous, parsed.votes()
    if not ambiguous.any() or min(point, comma) < STRAY * max(point, comma):
        return "," if comma > point else "." if point else None
    text = " ".join(cells.texts[place] for place in np.flatnonzero(ambiguous))
    # Those who write 1,234 for a fraction would not write 987 beside it, nor for a price.
    has_whole, is_money = (parsed.first == parsed.second).any(), CURRENCY.search(text)
    text = CURRENCY.sub("", text)
    if not (point or comma):
        if "." not in text and (has_whole or is_money or is_asked):
            return "."
        if "," not in text and is_money and has_whole:
            return ","
        if "," not in text and (not is_money or is_money[0] in "$£"):
            return "."
    raise _unclear_number(parsed, ambiguous, "and the other cells do not settle it")


def number_values(parsed: Parsed, rule: Rule) -> Floats:
    """Return the number in each distinct cell."""
    is_comma, votes, ambiguous = rule["decimal"] == ",", parsed.votes(), parsed.ambiguous
    values = parsed.values(is_comma)
    if rule["decimal"] is None:
        # Training had plain numbers. Their sizes can tell what "1,234" is.
        grouped = ambiguous & (np.abs(parsed.first) > np.abs(parsed.second))
        large = np.abs(parsed.first) <= 10 * rule["largest"]
        small = rule["has_thousandths"] & (np.abs(parsed.second) >= rule["smallest"] / 10)
        if (unclear := grouped & (large == small)).any():
            raise _unclear_number(parsed, unclear, "and the sizes in training do not settle it")
        values = np.where(grouped & small, parsed.second, values)
        ambiguous &= ~grouped
    if ambiguous.any() and votes[not is_comma] > votes[is_comma] and not rule["is_given"]:
        raise _unclear_number(parsed, ambiguous, "and other cells are not written as in training")
    if rule["largest"] <= 1 and "%" not in rule.get("scales", {}):  # Shares, or booleans.
        values[[place for place, unit in parsed.units.items() if unit == "%"]] /= 100
    return values


def _unclear_number(parsed: Parsed, which: Flags, why: str) -> ValueError:
    name = parsed.cells.name
    return ValueError(
        f"Column {name!r} holds {parsed.cells.example(which)}, where the separator may mark "
        f"thousands or decimals, {why}. Fit with column_types={{{name!r}: '1,234.5'}} or "
        f"{{{name!r}: '1.234,5'}} to say how it is written, or convert the column to numbers."
    )


def parse_dates(cells: Cells, rule: Rule) -> Parsed:
    """Return seconds since 1970, on each cell's own clock."""
    days: dict[str, int] = {}
    day, clock = np.full(len(cells.texts), -1), np.zeros(len(cells.texts))
    offsets = np.full(len(day), np.nan)
    for place, text in enumerate(cells.texts):
        if 5 < len(text) < 60 and (match := _MOMENT.fullmatch(_date_then_time(text))):
            date, *time, zone, sign, hours, minutes = match.groups()
            day[place] = days.setdefault(date, len(days))
            clock[place] = _seconds(*time) if time[0] else 0.0
            if sign or zone in ("z", "utc", "gmt"):
                offsets[place] = _seconds(hours or 0, minutes or 0, 0, "") * int(f"{sign or ''}1")
    shapes: dict[str, dict[int, str]] = {}
    for date, place in days.items():
        shape, fields = _date_fields(date)
        shapes.setdefault(shape, {})[place] = fields
    both, is_short = np.full((2, len(days) + 1), np.nan), np.zeros(len(days) + 1, bool)
    for shape in shapes.keys() & _SHAPES.keys():
        for seconds, order in zip(both, _SHAPES[shape], strict=True):
            found = _to_datetime(list(shapes[shape].values()), "%" + " %".join(order))
            seconds[list(shapes[shape])], is_short[list(shapes[shape])] = found, "y" in order
    (first, second), is_short = both[:, day] + clock, is_short[day]
    if rule["format"]:
        # As a number, 01022024 has lost its zero, and would be the 10th.
        width = len(datetime(2000, 1, 1).strftime(rule["format"]))
        texts = [text.zfill(width) if text.isdigit() else text.strip() for text in cells.texts]
        given = _to_datetime(texts, rule["format"])
        # Cells that agree keep both readings, so that the others can show the format to be wrong.
        fits = ~np.isnan(given) & (given != (second if rule["month_first"] else first))
        first[fits] = second[fits] = given[fits]
        offsets[fits] = 0.0 if "%z" in rule["format"].lower() else np.nan
        is_short[fits] = "%y" in rule["format"]
    if "century" not in rule:  # Only while the rule is being learned.
        rule["century"] = _learn_century(np.fmin(first, second)[is_short])
    for seconds in (first, second):
        seconds[is_short] = (seconds[is_short] - rule["century"]) % _CENTURY + rule["century"]
    return Parsed(cells, first, second, offsets=offsets)


def _date_then_time(text: str) -> str:
    """Respell 20240131T080000, and "Wed Jan 31 08:00:00 UTC 2024", as `_MOMENT` expects."""
    text = tidy(text).lower()
    if text[8:9] == "t" or len(text) == 14:
        text = re.sub(r"^(\d{8})t?(\d\d)(\d\d)(\d\d)(?!\d)", r"\1 \2:\3:\4", text)
    if text[0:1].isalpha():
        text = re.sub(r"^(\D+\d\d?)( \d\d:.+)( \d{4})$", r"\1\3\2", text)
    return text


def _learn_century(seconds: Floats) -> float:
    """Return where the years of two digits begin, so that the dates lie closest together."""
    if not len(known := np.unique(seconds[~np.isnan(seconds)])):
        return USUAL_CENTURY
    gaps = np.diff(known, append=known[0] + _CENTURY)
    last = known[gaps.argmax()]
    last -= _CENTURY * (last > 0.8 * _CENTURY)  # Training does not end after 2050.
    return float(last + gaps.max() // 2 - _CENTURY)


def _date_fields(date: str) -> tuple[str, str]:
    """Return a date's shape, and its fields as numbers between spaces."""
    if match := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", date):
        return "Ynn", " ".join(match.groups())
    if match := re.fullmatch(r"(\d{4})-?w(\d\d)", date):
        return "Ywn", f"{match[1]} {match[2]} 1"
    if re.fullmatch(r"\d+\.\d|\d{4}\.\d+|(?!(\d\d\.){2}\d\d)(\d\d?\.){2}\d\d?", date):
        return "", ""  # A number, or a version such as 1.2.10.
    fields = re.findall(r"q\d|\d+|[a-zäéû]+|[^-/., 年月日]", _FILLERS.sub("", date))
    shape = "".join(
        "b" if one in _MONTH else {1: "n", 2: "n", 4: "Y"}.get(len(one) * one.isdigit(), "?")
        for one in fields
    )
    if len(fields) == 2 and not re.search(r"(18|19|20)\d\d|^[a-zäéû]{3}-\d\d$", date):
        return "", ""
    return shape, " ".join(_MONTH.get(one, one) for one in fields)


def _to_datetime(texts: list[str], pattern: str) -> Floats:
    return _since_1970(pd.to_datetime(texts, format=pattern, errors="coerce", utc=True))


def _since_1970(moments: Any) -> Floats:
    """Return the seconds that the moments' own clock shows."""
    local = pd.DatetimeIndex(moments).tz_localize(None).to_numpy()
    return np.asarray((local - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


def are_dates(parsed: Parsed) -> bool:
    counts, (strays, digits) = parsed.cells.counts, parsed.strays()
    distinct, allowed = int((~parsed.failed).sum()), max(STRAY * len(parsed.cells), 1)
    texts = parsed.cells.texts
    if short := [match.groups() for match in map(_SHORT_MONTH.fullmatch, texts) if match]:
        months, years = map(set, zip(*short, strict=True))
        if max(years) <= "31" and len(years) > min(FEW, 2 * len(months)):  # They are days.
            return False
    if distinct > FEW:  # Some of a spreadsheet's dates may have lost their format.
        strays &= [not re.fullmatch(r"[2-5]\d{4}(\.\d+)?", text) for text in texts]
        digits &= strays
    has_codes = digits.sum() > max(STRAY * distinct, 1) and counts @ digits > allowed
    return bool(distinct > 2 * strays.sum() and strays.sum() <= allowed and not has_codes)


def are_compact_dates(values: Floats) -> bool:
    """Say whether numbers are all dates such as 20240131, or moments such as 20240131080000."""
    values = values[~np.isnan(values)]
    if len(values) and 1e13 < values.min() <= values.max() < 1e14:
        values = values // 1e6
    if not len(values) or values.min() < 19000101 or values.max() > 20991231 or (values % 1).any():
        return False
    return not np.isnan(_to_datetime([f"{one:.0f}" for one in np.unique(values)], "%Y%m%d")).any()


def learn_order(parsed: Parsed) -> bool | None:
    """Say whether the month is first, or return None if no cell shows it and none needs it."""
    cells, ambiguous, (day, month) = parsed.cells, parsed.ambiguous, parsed.votes()
    if ambiguous.any() and min(day, month) >= STRAY * max(day, month):
        raise _unclear_date(parsed, "and the other cells do not settle it")
    short = [re.match(r"\s*(\d\d)\D\d\d\D([0-2]\d|3[01])\b", text) for text in cells.texts]
    if day > month and all(one or lost for one, lost in zip(short, parsed.failed, strict=True)):
        starts, ends = ({one[end] for one in short if one} for end in (1, 2))
        if len(ends) > max(len(starts), FEW):  # The last field varies as a day does.
            raise ValueError(
                f"Column {cells.name!r} holds {cells.example(~parsed.failed)}, which may begin "
                f"with the year or the day. Fit with column_types={{{cells.name!r}: '%y/%m/%d'}} "
                f"or {{{cells.name!r}: '%d/%m/%y'}}, with the column's own separator."
            )
    return month > day if day or month else None


def _unclear_date(parsed: Parsed, why: str) -> ValueError:
    name, example = parsed.cells.name, parsed.cells.example(parsed.ambiguous)
    mark, year = re.findall(r"\d(\D+)\d+\D+(\d+)", example)[0]
    end = "%Y" if len(year) == 4 else "%y"
    return ValueError(
        f"Column {name!r} holds {example}, where the day or the month may come first, {why}. Fit "
        f"with column_types={{{name!r}: '%d{mark}%m{mark}{end}'}} or "
        f"{{{name!r}: '%m{mark}%d{mark}{end}'}}, or convert the column with pandas.to_datetime."
    )


def learn_zone(cells: Cells, parsed: Parsed | None) -> str | float | None:
    """Return the name of the column's time zone, or its seconds ahead of UTC, or None."""
    first = cells.series.iloc[int(cells.series.notna().argmax())]
    zone = getattr(first, "tzinfo", None)
    if zone is None and parsed is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if parsed is None:
        local, utc = _since_1970(cells.series), _since_1970(cells.series.dt.tz_convert("UTC"))
        parsed = Parsed(cells, local, local, offsets=(local - utc).round())
    assert parsed.offsets is not None
    known = ~np.isnan(parsed.offsets) & ~parsed.failed
    local, offsets = parsed.values(False)[known], parsed.offsets[known]
    if len(set(offsets)) == 2:
        # A file has lost the zone's name. Without summer time, midnight could move a day back.
        some = slice(None, None, 1 + len(local) // 500)
        for name in sorted(zoneinfo.available_timezones()):
            if (on_clock((local - offsets)[some], name) == local[some]).all():
                return name
    return float(offsets.max()) if len(offsets) else None


def on_clock(instants: Floats, zone: str | float) -> Floats:
    """Return what a zone's clock shows at so many seconds since 1970 in UTC."""
    tz = zone if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    whole = np.floor(np.nan_to_num(instants).clip(-9e9, 9e9))
    moments = pd.to_datetime(whole.astype(np.int64), unit="s", utc=True).tz_convert(tz)
    return np.asarray(instants + (_since_1970(moments) - whole))


def typed_dates(cells: Cells, rule: Rule) -> Floats:
    """Return a column of pandas's dates as seconds on the clock of training."""
    moments = pd.DatetimeIndex(cells.series)
    if moments.tz is None or rule["zone"] is None:
        return _since_1970(moments)
    return on_clock(_since_1970(moments.tz_convert("UTC")), rule["zone"])


def date_values(parsed: Parsed, rule: Rule) -> Floats:
    """Return each distinct cell as seconds on the clock of training."""
    month_first, votes = rule["month_first"], parsed.votes()
    if parsed.ambiguous.any():
        if month_first is None:
            raise _unclear_date(parsed, "and the dates in training were written otherwise")
        if votes[not month_first] > votes[month_first]:
            expected = repr(rule["format"]) if rule["format"] else "in training"
            raise _unclear_date(parsed, f"and other cells are not written as {expected}")
    values, offsets = parsed.values(bool(month_first)), parsed.offsets
    assert offsets is not None
    counted = parsed.failed & np.array([_is_count(text) for text in parsed.cells.texts])
    if counted.any():
        counts = np.array(parsed.cells.texts, object)[counted].astype(np.float64)
        values[counted], offsets[counted] = _from_counts(counts, *rule["span"])
    if rule["zone"] is None or np.isnan(offsets).all():
        return values
    return np.where(np.isnan(offsets), values, on_clock(values - offsets, rule["zone"]))


def _is_count(text: str) -> bool:
    return bool(re.fullmatch(r" *-?\d{4,}(\.\d+)? *", text))


def _from_counts(counts: Floats, first: float, last: float) -> tuple[Floats, Floats]:
    """Read numbers as whatever puts them nearest the dates of training, and give their offsets.

    That is a year, a month such as 202401, a spreadsheet's day, or the seconds to nanoseconds
    since 1970 that JSON holds.
    """
    years = _to_datetime([f"{one * 100 + 1 if one < 1e4 else one:06g}" for one in counts], "%Y%m")
    options = np.stack([years, ((counts - 25_569) * DAY).round(3), *counts / 1e3 ** np.c_[0:4]])
    options[2:, np.abs(counts) < 1e5] = np.nan
    away = np.nan_to_num(np.abs(options - (first + last) / 2), nan=np.inf)
    best, each = away.argmin(0), np.arange(len(counts))
    is_near = away[best, each] < last - first + 3650 * DAY
    return np.where(is_near, options[best, each], np.nan), np.where(best < 2, np.nan, 0.0)
