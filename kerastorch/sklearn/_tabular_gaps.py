"""Missing numbers: what the other columns say that they are, and whether the gap says anything."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Guesses = dict[str, NDArray[Any]]
_PARTNERS, _SAMPLE, _MOST_NUMBERS = 4, 2000, 2000
_RIDGE = 0.01
_LEAST_GAIN, _CHANCE = 0.02, 15  # Of a partner: as a share of the variance, and as a chi-square.
_DISTRUST, _SPARED = 0.95, 0.05  # The weight that such a row loses, and at most all rows together.
_RARE, _CLEAR = 0.01, 3  # A share of the rows, and a difference in standard errors.


def learn_guesses(numbers: NDArray[Any], is_wanted: list[bool]) -> Guesses | None:
    """Regress each wanted column on the few that explain it best.

    `numbers` are standardised, and have NaN for their gaps.
    """
    if not 1 < (count := numbers.shape[1]) <= _MOST_NUMBERS:
        return None
    few = np.nan_to_num(numbers[:: 1 + len(numbers) // _SAMPLE]).astype(np.float64)
    covariance = few.T @ few / len(few) + _RIDGE * np.eye(count)
    # A column with no partner is its own, so its guess is missing whenever it is.
    partners, slopes = np.arange(count)[:, None].repeat(_PARTNERS, 1), np.zeros((count, _PARTNERS))
    spreads = np.ones(count)  # Of each guess's error.
    for place in np.flatnonzero(is_wanted).tolist():
        if chosen := _best_partners(covariance, place, len(few)):
            partners[place] = np.resize(chosen, _PARTNERS)
            among = covariance[np.ix_(chosen, chosen)]
            slopes[place, : len(chosen)] = np.linalg.solve(among, covariance[chosen, place])
            spreads[place] = (few[:, place] - few[:, partners[place]] @ slopes[place]).std()
    return {"partners": partners, "slopes": slopes, "spreads": spreads}


def _best_partners(covariance: NDArray[Any], place: int, rows: int) -> list[int]:
    """Choose by forward selection, which is a Cholesky factorisation with pivoting."""
    chosen: list[int] = []
    factor = np.zeros((0, len(covariance)))
    while len(chosen) < _PARTNERS:
        left = (covariance.diagonal() - (factor**2).sum(0)).clip(_RIDGE)
        gains = (covariance[place] - factor[:, place] @ factor) ** 2 / left
        gains[[place, *chosen]] = 0
        if gains[best := int(gains.argmax())] < max(_LEAST_GAIN, _CHANCE * left[place] / rows):
            break
        chosen.append(best)
        factor = np.vstack(
            [factor, (covariance[best] - factor[:, best] @ factor) / left[best] ** 0.5]
        )
    return chosen


def guessed(
    guesses: Guesses, numbers: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]
) -> NDArray[Any]:
    """Return the guesses for some cells of `numbers`. One is NaN if a partner is missing too."""
    partners = numbers[rows[:, None], guesses["partners"][columns]]
    return np.asarray((partners * guesses["slopes"][columns]).sum(1))


def gaps_can_matter(is_missing: NDArray[Any], targets: NDArray[Any]) -> bool:
    """Say whether a column has more than a stray gap here and there, unrelated to the targets."""
    if (count := is_missing.sum()) < 2:
        return False
    apart = abs(targets[is_missing].mean(0) - targets.mean(0)) * count**0.5
    return bool(count >= _RARE * len(targets) or (apart > _CLEAR * targets.std(0)).any())


def row_weights(is_guessed: NDArray[Any]) -> NDArray[Any]:
    """Return how much each row is to count in a regression.

    Where the noise is small, a row with a wrong guess is an outlier, and does more harm than good.
    """
    return np.asarray(1 - is_guessed * _DISTRUST * min(1, _SPARED / is_guessed.mean()))
