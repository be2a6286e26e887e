"""From columns to what `TabularEnsemble` takes: standardised numbers, and numbered levels.

What is learned is plain data. scikit-learn's fitted transformers could be saved only by pickle.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import rankdata

from kerastorch.preprocessing._table_records import Column
from kerastorch.sklearn._tabular_gaps import gaps_can_matter, guessed, learn_guesses

Encoding = dict[str, Any]
_FARTHEST = 1e6  # In standard deviations. It keeps sums of squares finite in float32.
_GAP = (5, 50)  # In ranges: the least gap that sets values apart, and the most that it must be.
_CYCLES = {1: 364, 2: 364, 3: 1}  # The days from the first date to the last that a part needs.
_FREQUENT_ROWS, _FREQUENT_LEVELS = 10, 256  # The hidden layers would memorise rarer levels.
_WORD_ROWS = 4  # A word needs so many times a level's rows, or words would crowd the levels out.
_MOSTLY_KNOWN = 0.9  # Of a category's rows. With fewer, held-out errors include unknown levels.
_FEW_VALUES = 32  # The network has a bin for each of so many.
_JUMPS = 1.5  # Chance gives a median squared jump of 0.45 to 1 times the noise.
_ROUGH = 0.2  # Values in no order give 0.9 times the variance of their means, and a curve about 0.


def learn_encoding(columns: list[Column], y: NDArray[Any], is_format_2: bool = False) -> Encoding:
    """Learn each column's scale or levels. Level 0 stands for all that were seen once or never.

    A fit that format 2 began guesses no missing numbers, and marks them all.
    """
    numbers: list[dict[str, Any]] = []
    categories: list[dict[str, Any]] = []
    # An indicator for each of the commonest classes, or else ranks, which no outlier sways.
    targets = y[:, None] == np.argsort(-np.bincount(y))[:8] if y.ndim == 1 else rankdata(y, axis=0)
    unlearnable, parts = set(_partial_cycles(columns)), list(_parts(columns))
    for place, part in enumerate(parts):
        if place in unlearnable:
            continue
        source: dict[str, Any] = {"part": place}
        if part.kind == "number":
            scaling = _learn_scaling(part.values, y)
            if scaling["scale"] > 0:
                numbers.append({"part": place, "scaling": scaling})
            if not _acts_as_code(part.values, targets):
                source["scaling"] = scaling
                if not (is_format_2 or gaps_can_matter(np.isnan(part.values), targets)):
                    continue
        part = _as_category(part, source)
        # The first count is of the missing values, which are a level too.
        counts = np.bincount(np.nan_to_num(part.values + 1).astype(np.int64).ravel())
        if part.kind == "text":
            source["width"], counts[0] = part.values.shape[1], 0
        kept = np.flatnonzero((counts > 1) & (counts < len(y)))
        counts = counts // _WORD_ROWS if part.kind == "text" else counts
        if len(kept):
            texts = [part.texts[index - 1] if index else None for index in kept.tolist()]
            categories.append({**source, "texts": texts, "counts": counts[kept]})
    counts = np.concatenate([np.zeros(0, np.int64), *(one["counts"] for one in categories)])
    numbered = np.argsort(np.argsort(-counts, kind="stable")) + 1  # The most frequent first.
    for one in categories:
        one["levels"], numbered = np.split(numbered, [len(one["texts"])])
    unmarked = _unmarked(numbers, categories)
    return {
        "kinds": [one.kind for one in columns],
        "rows": len(y),
        "numbers": numbers,
        "guesses": None if is_format_2 else learn_guesses(_usual(numbers, parts, len(y)), unmarked),
        "categories": categories,
        "n_levels": len(counts),
        "n_frequent": min(int((counts >= _FREQUENT_ROWS).sum()), _FREQUENT_LEVELS),
    }


def sources(encoding: Encoding) -> NDArray[Any]:
    """Return the place of the original column of each encoded number, and then each category."""
    entries = [*encoding["numbers"], *encoding["categories"]]
    parts = [one["part"] for one in entries for _ in range(one.get("width", 1))]
    return np.asarray(column_of_parts(encoding)[parts])


def encode(encoding: Encoding, columns: list[Column]) -> dict[str, NDArray[Any]]:
    parts, rows = list(_parts(columns)), len(columns[0].values)
    numbers = np.empty((rows, len(encoding["numbers"])), np.float32)
    for index, one in enumerate(encoding["numbers"]):
        values, scaling = parts[one["part"]].values, one["scaling"]
        values = np.where(_is_ordinary(values, scaling), values, scaling["median"])
        values = values.clip(scaling["floor"], scaling["ceiling"])
        numbers[:, index] = (values - scaling["mean"]) / scaling["scale"]
    if (guesses := encoding.get("guesses")) is not None:
        usual = _usual(encoding["numbers"], parts, rows)
        gaps = np.nonzero(np.isnan(usual))
        found = guessed(guesses, usual, *gaps).clip(*usual_ends(encoding["numbers"])[:, gaps[1]])
        numbers[gaps] = np.where(np.isnan(found), numbers[gaps], found)
    levels = [np.empty((rows, 0), np.int64)]
    for one in encoding["categories"]:
        part = _as_category(parts[one["part"]], one)
        known = dict(zip(one["texts"], one["levels"].tolist(), strict=True))
        table = np.array([known.get(text, 0) for text in (None, *part.texts)])
        levels.append(table[np.nan_to_num(part.values + 1).astype(np.int64)])
    return {"numbers": numbers, "levels": np.column_stack(levels)}


def has_stray_gap(encoding: Encoding, columns: list[Column]) -> NDArray[Any]:
    """Say for each row whether it lacks a number that the training rows seldom lacked."""
    return np.asarray(_stray_gaps(encoding, columns)[1].any(1))


def _stray_gaps(encoding: Encoding, columns: list[Column]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the numbers as `_usual` gives them, and which of them are gaps that no level marks."""
    numbers = encoding["numbers"]
    usual = _usual(numbers, list(_parts(columns)), len(columns[0].values))
    return usual, np.isnan(usual) & np.array(_unmarked(numbers, encoding["categories"]), bool)


def plausible_rows(
    encoding: Encoding, columns: list[Column], x: dict[str, NDArray[Any]], count: int
) -> tuple[NDArray[Any], Iterator[dict[str, NDArray[Any]]]]:
    """Find the rows of `x` that lack a number or a level which the training rows seldom lacked.

    Return their places, and `count` copies of them, in which such cells take values that they
    might have had. A row's copies do not depend on the other rows.
    """
    numbers, rng = encoding["numbers"], np.random.default_rng(0)
    usual, is_gap = _stray_gaps(encoding, columns)
    gaps, spreads = np.nonzero(is_gap), is_gap.astype(np.float32)
    if (guesses := encoding["guesses"]) is not None:
        is_guessed = ~np.isnan(guessed(guesses, usual, *gaps))
        spreads[gaps] = np.where(is_guessed, guesses["spreads"][gaps[1]], 1)
    places = rng.permuted(np.tile((np.arange(count) + 0.5) / count, (len(numbers), 1)), axis=1)
    others = np.zeros((count, x["levels"].shape[1]), np.int64)
    firsts = np.cumsum([0, *(one.get("width", 1) for one in encoding["categories"])])
    for first, one in zip(firsts, encoding["categories"], strict=False):
        sums = one["counts"].cumsum()
        if "width" not in one and sums[-1] >= _MOSTLY_KNOWN * encoding["rows"]:
            ranks = (rng.permutation(count) + 0.5) / count * sums[-1]
            others[:, first] = one["levels"][sums.searchsorted(ranks)]
    rows = np.flatnonzero(spreads.any(1) | ((x["levels"] == 0) & others.any(0)).any(1))
    values, levels, spreads = x["numbers"][rows], x["levels"][rows], spreads[rows]
    ends = usual_ends(numbers).astype(np.float32)
    copies = (
        {
            "numbers": np.where(spreads, (values + spreads * shift).clip(*ends), values),
            "levels": np.where(levels, levels, other),
        }
        for shift, other in zip(ndtri(places.T).astype(np.float32), others, strict=True)
    )
    return rows, copies


def _unmarked(numbers: list[dict[str, Any]], categories: list[dict[str, Any]]) -> list[bool]:
    """Say for each number whether the model has no level from which to learn what a gap means."""
    marked = {one["part"] for one in categories if "scaling" in one}
    return [one["part"] not in marked for one in numbers]


def usual_ends(numbers: list[dict[str, Any]]) -> NDArray[Any]:
    """Return the lower and the upper ends of the numbers' usual ranges, standardised."""
    low, high, mean, scale = (
        np.array([one["scaling"][key] for one in numbers], float)
        for key in ("low", "high", "mean", "scale")
    )
    return np.asarray((np.array([low, high]) - mean) / scale)


def _usual(numbers: list[dict[str, Any]], parts: list[Column], rows: int) -> NDArray[Any]:
    """Return the numbers within their usual ranges, standardised, and with NaN for the gaps."""
    found = np.empty((rows, len(numbers)), np.float32)
    for index, one in enumerate(numbers):
        scaling = one["scaling"]
        values = parts[one["part"]].values.clip(scaling["low"], scaling["high"])
        found[:, index] = (values - scaling["mean"]) / scaling["scale"]
    return found


def column_of_parts(encoding: Encoding) -> NDArray[Any]:
    """Return for each of `_parts` the place of the column that it comes from."""
    counts = [5 if kind == "date" else 1 for kind in encoding["kinds"]]
    return np.repeat(np.arange(len(counts)), counts)


def used_columns(encoding: Encoding) -> set[int]:
    return set(sources(encoding).tolist())


def _parts(columns: list[Column]) -> Iterator[Column]:
    """Yield the columns, with each date as a trend, a season, a time of day and a weekday."""
    for column in columns:
        days = column.values
        if column.kind == "date":
            season = 2 * np.pi * np.floor(days) / 365.2425
            for values in (days, np.sin(season), np.cos(season), (days % 1).round(8)):
                yield Column(column.name, "number", values)
            yield Column(column.name, "category", np.floor(days) % 7, list("4560123"))
        else:
            yield column


def _partial_cycles(columns: list[Column]) -> Iterator[int]:
    """Yield the places of the seasons and times of day that the dates do not go through once.

    Part of a cycle is only a second trend, which turns round when the rest of the cycle comes.
    """
    start = 0
    for column in columns:
        if column.kind == "date":
            days = column.values[~np.isnan(column.values)]
            span = np.ptp(days) if len(days) else 0
            yield from (start + part for part, cycle in _CYCLES.items() if span < cycle)
        start += 5 if column.kind == "date" else 1


def _learn_scaling(values: NDArray[Any], y: NDArray[Any]) -> dict[str, float]:
    known = np.isfinite(values)
    values, y = (values[known], y[known]) if known.any() else (np.zeros(1), y[:1])
    low, high = usual_range(values)
    if y.ndim > 1 and are_far_out(y, (values < low) | (high < values)):
        low, high = float(values.min()), float(values.max())  # Giants, and no slips.
    values = values[(low <= values) & (values <= high)]
    # Rounding errors are no spread. Dividing by the range first keeps the squares finite.
    varies = high - low > 1e-13 * max(abs(low), abs(high))
    scale = float((values / (high - low)).std() * (high - low)) if varies else 0.0
    return {
        "least": -np.inf,  # Beyond these two a value is missing, as only in files of format 2.
        "most": np.inf,
        "low": low,
        "high": high,
        "floor": low - _FARTHEST * scale,
        "ceiling": high + _FARTHEST * scale,
        "scale": scale,
        "mean": float(values.mean()),
        "median": float(np.median(values)),
    }


def are_far_out(columns: NDArray[Any], chosen: NDArray[Any]) -> bool:
    """Say whether each chosen row is, in some column, over half the others' range beyond them."""
    if not chosen.any() or chosen.all():
        return False
    low, high = columns[~chosen].min(0).astype(float), columns[~chosen].max(0).astype(float)
    beyond = np.maximum(columns[chosen] - high, low - columns[chosen])
    return bool((beyond > (high - low) / 2).any(1).all())


def usual_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return the range of finite values, without those that a wide gap sets apart, such as -999."""
    distinct = np.unique(values)
    return -_last_usual(-distinct[::-1]), _last_usual(distinct)


def _last_usual(distinct: NDArray[Any]) -> float:
    """Return the last sorted value before a gap that dwarfs the range of all those below it."""
    first = max(len(distinct) * 4 // 5, 9)  # Fewer values than that say little of the range.
    tail, start = distinct[first:], distinct[len(distinct) // 5]
    if len(tail) < 2:
        return float(distinct[-1])
    spans = tail[:-1] - start
    # The longer a tail already is, the wider the gaps that belong to it.
    allowed = (spans / (tail[0] - start)).clip(*_GAP)
    gaps = np.flatnonzero(np.diff(tail) / allowed > spans)
    return float(tail[gaps[0]] if len(gaps) else distinct[-1])


def _is_ordinary(values: NDArray[Any], scaling: dict[str, float]) -> NDArray[Any]:
    return (scaling["least"] <= values) & (values <= scaling["most"])


def _acts_as_code(values: NDArray[Any], targets: NDArray[Any]) -> bool:
    """Say whether the target jumps from one value to the next, as it does for a shop's number."""
    known = np.isfinite(values)
    distinct, level, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if not _FEW_VALUES < len(counts) <= len(level) / 2 or (distinct % 1).any():
        return False
    means = np.column_stack([np.bincount(level, one) / counts for one in targets[known].T])
    noise = ((targets[known] - means[level]) ** 2).sum() / (len(level) - len(counts))
    jumps = (np.diff(means, axis=0) ** 2).sum(1)
    beyond_chance = np.median(jumps / (1 / counts[1:] + 1 / counts[:-1])) > _JUMPS * noise
    return bool(beyond_chance and np.median(jumps) > _ROUGH * means.var(0).sum())


def _as_category(column: Column, source: dict[str, Any]) -> Column:
    """Return texts and codes as they are, and for other numbers whether they are missing."""
    if column.kind != "number":
        return column
    if "scaling" not in source:
        distinct, places = np.unique(column.values, return_inverse=True)
        texts = [str(int(one) if one.is_integer() else one) for one in distinct.tolist()]
        return Column(
            column.name, "category", np.where(np.isnan(column.values), np.nan, places), texts
        )
    values = np.where(_is_ordinary(column.values, source["scaling"]), 0.0, np.nan)
    return Column(column.name, "category", values, ["present"])
