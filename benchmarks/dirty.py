"""Dirty copies of a table, which a reader should make the same sense of as the clean one."""

import io

import numpy as np
import pandas as pd

DIRT = ("stray cells", "separators", "currency", "dates as text", "case and spaces")
_STRAYS = ["?", " ", "#DIV/0!", "-", "n.a.", "#VALUE!", "see note"]
_DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"]
_SEPARATORS = [",.", ".,", "\u00a0,", "'."]
_MONEY = ["${}", "{} €", "£ {}", "USD {}"]


def dirty(X, kind, seed=0):
    """Return `X` with one kind of `DIRT`, as `read_csv` gives it. Other columns stay as they are.

    Only "stray cells" loses anything: in each column of numbers or dates, one cell in 400.
    """
    rng, change = np.random.default_rng(seed), _CHANGES[DIRT.index(kind)]
    changed = {name: change(column, rng) for name, column in X.items()}
    changed = {name: cells for name, cells in changed.items() if cells is not None}
    X = X.copy()
    if changed:
        text = pd.DataFrame(changed).assign(_row=0).to_csv(index=False)  # No line is then blank.
        for name, (_, column) in zip(changed, pd.read_csv(io.StringIO(text)).items(), strict=False):
            X[name] = column.set_axis(X.index)
    return X


def _stray_cells(column, rng):
    if column.dtype.kind not in "fiuM":
        return None
    cells = np.array(column.astype(object))
    places = rng.choice(len(cells), max(len(cells) // 400, 1), replace=False)
    cells[places] = rng.choice(_STRAYS, len(places))
    return cells


def _grouped(column, separators, pattern="{}"):
    if column.dtype.kind not in "fiu":
        return None
    signs = str.maketrans(",.", separators)
    return [None if pd.isna(v) else pattern.format(f"{v:,}".translate(signs)) for v in column * 1.0]


def _separators(column, rng):
    return _grouped(column, _SEPARATORS[rng.integers(len(_SEPARATORS))])


def _currency(column, rng):
    return _grouped(column, ",.", _MONEY[rng.integers(len(_MONEY))])


def _dates_as_text(column, rng):
    if column.dtype.kind != "M":
        return None
    has_time = (column.dropna() != column.dropna().dt.normalize()).any()
    pattern = _DATES[rng.integers(len(_DATES))] + " %H:%M:%S" * bool(has_time)
    return column.dt.strftime(pattern).tolist()


def _case_and_spaces(column, rng):
    if column.dtype.kind != "O":
        return None
    changes = [str, str, str, str.upper, str.lower, " {}".format, "{} ".format]
    picks = rng.integers(len(changes), size=len(column))
    return [changes[i](v) if isinstance(v, str) else v for i, v in zip(picks, column, strict=True)]


_CHANGES = (_stray_cells, _separators, _currency, _dates_as_text, _case_and_spaces)
