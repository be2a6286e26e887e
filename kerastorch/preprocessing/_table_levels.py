"""The levels of a category with their spellings, and the words of free text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from kerastorch.preprocessing._table_cells import Cells, Flags, Floats
from kerastorch.preprocessing._table_parsing import Rule, tidy
from kerastorch.preprocessing._text import _splitter

Targets = Callable[[], Floats] | None  # Lazy, since most tables have no spellings to compare.
MISSING = -1
# What `read_csv` makes a missing value of, so that a level cannot be told from one afterwards.
LOST_IN_FILES = frozenset("#N/A #NA -NaN -nan <NA> N/A NA NULL NaN None n/a nan null".split())  # noqa: SIM905
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:t?(\d\d:\d\d:\d\d)(?:\.0*)?)?")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_BREAK = re.compile(rf"[\s,;|]+|(?<=[{_UNSPACED}])(?=[{_UNSPACED}]{{4}})")
_CHANCE = 1e-3
_VOCABULARY, _WORDS_A_ROW = 2000, 100


def folded(text: str) -> str:
    """Return what is left of text without its case and its spaces."""
    return tidy(text).replace(" ", "").casefold()


def value_of(text: str) -> Decimal | tuple[str, ...] | None:
    """Return the number or the date that text spells, which is all that a later file may keep."""
    text = folded(text)
    if match := _ISO_DATE.fullmatch(text):
        return match.groups("00:00:00")
    return Decimal(text) if _DECIMAL.fullmatch(text) else None


def learn_levels(cells: Cells, targets: Targets) -> Rule:
    """Return the levels' names, and for each other spelling its level."""
    texts = list(cells.texts)
    if cells.is_number.any():  # pandas reads a long file in parts, so 01 may be 1 in some.
        written = _index(value_of, ((t, t) for t in np.array(texts, object)[~cells.is_number]))
        for place in np.flatnonzero(cells.is_number).tolist():
            if len(same := written.get(value_of(texts[place]), set())) == 1:
                (texts[place],) = same
    lost = {folded(text) for text in texts if text.strip() in LOST_IN_FILES}
    keys = ["" if key in lost else key for key in map(folded, texts)]
    groups = pd.factorize(np.array(keys, object))[0]
    for finer in (tidy, str):
        parts = pd.factorize(np.array([finer(text if text.strip() else "") for text in texts], "O"))
        if targets:
            apart = told_apart(cells, groups, parts[0], targets)
        else:
            apart = _case_matters(groups, texts) & (finer is tidy)
        groups = pd.factorize(np.where(apart[groups], len(texts) + parts[0], groups))[0]
    used = np.flatnonzero(cells.counts).tolist()
    names: dict[int, str] = {}
    # A gap names its group, and otherwise the commonest spelling does.
    for place in sorted(used, key=lambda p: (bool(tidy(texts[p])), -cells.counts[p], texts[p])):
        names.setdefault(groups[place], texts[place])
    levels = sorted(filter(tidy, names.values()), key=lambda name: (folded(name), name))
    places = {name: place for place, name in enumerate(levels)}
    spellings = {texts[p]: places.get(names[groups[p]], MISSING) for p in used}
    gaps = {level for text, level in spellings.items() if text.strip() in LOST_IN_FILES}
    if len(gaps) == 1 and all(map(tidy, spellings)):
        spellings[""] = gaps.pop()
    return {"levels": levels, "spellings": {k: v for k, v in spellings.items() if k not in places}}


def told_apart(
    cells: Cells, groups: NDArray[Any], parts: NDArray[Any], targets: Callable[[], Floats]
) -> Flags:
    """Say for each group of distinct cells whether its parts differ in the target beyond chance."""
    size, row_group = groups.max() + 1, groups[cells.places]
    row_part, pairs = pd.factorize(parts[cells.places] * size + row_group)
    group_of, apart = pairs % size, np.zeros(size, bool)
    freedom = np.bincount(group_of, minlength=size) - 1
    if freedom.max() < 1:
        return apart
    rows = np.bincount(row_group, minlength=size).clip(1)
    for target in (columns := targets().T):
        target = target - (np.bincount(row_group, target, size) / rows)[row_group]
        variance = np.bincount(row_group, target**2, size) / rows + 1e-12
        between = np.bincount(row_part, target) ** 2 / np.bincount(row_part)
        statistic = np.bincount(group_of, between, size) / variance
        apart |= special.chdtrc(freedom.clip(1), statistic) < _CHANCE / len(columns)
    return apart


def _case_matters(groups: NDArray[Any], texts: list[str]) -> Flags:
    """Without a target, case counts in a code such as Aa or AaBB, and not in a word."""
    apart = np.zeros(groups.max() + 1, bool)
    odd: dict[int, str] = {}
    for group, text in zip(groups.tolist(), map(tidy, texts), strict=True):
        is_plain = text in (text.lower(), text.upper(), text.title(), text.capitalize())
        is_short = 0 < len(text) <= 2 and text not in LOST_IN_FILES
        apart[group] |= is_short or (not is_plain and odd.setdefault(group, text) != text)
    return apart


def _index(key: Callable[[str], Any], pairs: Iterable[tuple[str, Any]]) -> dict[Any, set[Any]]:
    index: dict[Any, set[Any]] = {}
    for text, level in pairs:
        index.setdefault(key(text), set()).add(level)
    index.pop(None, None)
    return index


class Levels:
    """Finds each cell's place among the levels. An unknown one has the place after the last."""

    def __init__(self, rule: Rule) -> None:
        self._names, self._gap = rule["levels"], rule["spellings"].get("", MISSING)
        self._takes_numbers = rule.get("takes_numbers", False)
        self._exact = {name: place for place, name in enumerate(self._names)} | rule["spellings"]

    @cached_property
    def _loose(self) -> dict[Callable[[str], Any], dict[Any, set[int]]]:
        return {key: _index(key, self._exact.items()) for key in (tidy, folded, value_of)}

    def find(self, cells: Cells) -> Floats:
        """Return the place of each distinct cell, or NaN for a missing one."""
        found = np.array([self._exact.get(text, np.nan) for text in cells.texts], np.float64)
        found[-1], odd = self._gap, np.zeros(len(found), bool)
        for place in np.flatnonzero((np.isnan(found) | cells.is_number) & (cells.counts > 0)):
            found[place], odd[place] = self._nearest(cells, place)
        # One "0" among names is an unknown name. A column of them holds something else.
        if (odd & cells.is_number).any() or 2 * (cells.counts @ odd) > cells.counts[:-1].sum():
            raise ValueError(
                f"Column {cells.name!r} holds {cells.example(odd)}, but in training it held "
                f"categories such as {self._names[:3]}, and no numbers. Pass the categories as "
                "they were written then, and not their codes."
            )
        return np.where(found == MISSING, np.nan, found)

    def _nearest(self, cells: Cells, place: Any) -> tuple[int, bool]:
        """Return the one level that a cell equals loosely, and whether it is a number of none."""
        text, by_value = cells.texts[place], self._loose[value_of]
        value = {"true": Decimal(1), "false": Decimal(0)}.get(folded(text), value_of(text))
        options = [self._loose[key].get(key(text), set()) for key in (tidy, folded)]
        options = [*options * (not cells.is_number[place]), by_value.get(value, set())]
        if same := next((one for one in options if len(one) == 1), None):
            return min(same), False
        if cells.is_number[place] and options[-1]:
            raise ValueError(
                f"Column {cells.name!r} holds the number {text}, which may be any of the "
                f"categories {[self._names[one] for one in sorted(options[-1])]}. Read it as text: "
                f"pandas.read_csv(path, dtype={{{cells.name!r}: str}})."
            )
        if not tidy(text) or text.strip() in LOST_IN_FILES:
            return self._gap, False
        return len(self._names), isinstance(value, Decimal) and not (
            by_value or self._takes_numbers
        )


def are_sentences(cells: Cells) -> bool:
    """Say whether the cells have more to tell by their words than as wholes."""
    rows = Counter[str]()
    lengths: list[int] = []
    for text, count in zip(cells.texts, cells.counts.tolist(), strict=True):
        if key := folded(text):
            rows[key] += count
            lengths += [len(_BREAK.findall(text.strip())) + 1] if len(lengths) < 1000 else []
    if len(rows) <= 10 or (length := np.mean(lengths)) < 2:
        return False
    is_mostly_new = 2 * sum(count == 1 for count in rows.values()) > rows.total()
    return bool(is_mostly_new or (length >= 4 and len(rows) * length > 0.75 * rows.total()))


def _words(text: str) -> set[str]:
    return set() if text.strip() in LOST_IN_FILES else set(_splitter()(text))


def learn_words(cells: Cells) -> Rule:
    """Return the words that some rows share, the commonest first."""
    rows, longest = Counter[str](), 0
    for text, count in zip(cells.texts, cells.counts.tolist(), strict=True):
        rows.update(words := dict.fromkeys(_words(text), count))
        longest = max(longest, 2 * len(words))  # Later rows may be longer.
    shared = sorted((-count, word) for word, count in rows.items() if 1 < count < len(cells))
    levels = [word for _, word in shared[:_VOCABULARY]]
    return {"levels": levels, "words_a_row": min(max(longest, 1), _WORDS_A_ROW)}


def find_words(cells: Cells, rule: Rule) -> Floats:
    """Return the places of each distinct cell's known words, padded with NaN."""
    index = {word: place for place, word in enumerate(rule["levels"])}
    known = [sorted(index[w] for w in _words(text) if w in index) for text in cells.texts]
    found = np.full((len(known), rule["words_a_row"]), np.nan)
    for row, places in zip(found, known, strict=True):
        row[: len(places)] = places[-len(row) :]  # The rarest words say the most.
    return found
