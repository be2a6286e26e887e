"""Conformal prediction intervals: held-out errors, in units of a model of their size."""

from typing import Any

import numpy as np
from scipy import special

from kerastorch.sklearn._tabular_linear import Array, LinearFit, LinearProblem, fit_linear

Noise = dict[str, Any]  # Plain data, so that a file can hold it.
_FOLDS, _KNOTS, _MOST_ROWS = 4, 17, 5000


def learn_noise(
    x: dict[str, Array], n_frequent: int, predicted: Array, errors: Array, weight: Array
) -> Noise:
    """Learn how large the errors of each target are, from rows that their predictor held out."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weight))[:_MOST_ROWS]
    x = {name: value[rows] for name, value in x.items()}
    predicted, errors, weight = predicted[rows], errors[rows], weight[rows] / weight[rows].mean()
    noise = {
        "knots": np.quantile(predicted, np.linspace(0, 1, _KNOTS), 0),
        "n_frequent": n_frequent,
    }
    numbers, levels = _features(noise, x, predicted)
    size = abs(errors).mean(0) + 1e-30
    trains = (np.arange(len(rows)) % _FOLDS)[:, None] != np.arange(_FOLDS)
    problem = LinearProblem(
        numbers,
        levels,
        n_frequent,
        abs(errors) / size,
        len(size),
        "poisson",
        weight[:, None],
        trains,
        [],
    )
    fit = fit_linear(problem)
    logs = fit.held_out(problem)  # Fitted sizes would make the errors look more even than they are.
    limits = np.quantile(logs, [0.01, 1], 0)
    scores = errors / np.exp(logs.clip(*limits))
    return noise | {"fit": vars(fit), "limits": limits, "scores": scores, "weight": weight}


def margins(
    noise: Noise, x: dict[str, Array], predicted: Array, doubt: Array, coverage: float
) -> Array:
    """Return what to add to each prediction for the lower and the upper end, along a last axis.

    `doubt` is the variance that unknown cells add to the held-out errors'.
    """
    logs = LinearFit(**noise["fit"]).outputs(*_features(noise, x, predicted))
    count = len(noise["scores"])
    upper = min((1 + coverage) / 2 * (count + 1) / count, 1)
    ends = np.stack([quantile(noise["scores"], noise["weight"], q) for q in (1 - upper, upper)])
    found = np.exp(logs.clip(*noise["limits"]))[..., None] * ends.T
    wider = np.sqrt(found**2 + doubt[..., None] * special.ndtri((1 + coverage) / 2) ** 2)
    return np.asarray(found + [-1, 1] * (wider - abs(found)))


def quantile(values: Array, weight: Array, level: float) -> Array:
    """Return each column's lowest value that has the share `level` of the weight at or below it.

    `np.quantile` takes weights only from NumPy 2 on.
    """
    order = values.argsort(0)
    weights = np.take_along_axis(weight.reshape(len(values), -1), order, 0)
    below = weights.cumsum(0, dtype=np.float64)
    places = ((below / below[-1] >= level) & (below > 0)).argmax(0)
    return np.asarray(np.take_along_axis(values, order, 0)[places, np.arange(values.shape[1])])


def _features(noise: Noise, x: dict[str, Array], predicted: Array) -> tuple[Array, Array]:
    """Noise may grow with a number, with its distance from the middle, or with the prediction."""
    places = np.linspace(-2, 2, _KNOTS)
    ranks = [np.interp(*pair, places) for pair in zip(predicted.T, noise["knots"].T, strict=True)]
    numbers = np.column_stack([x["numbers"].clip(-3, 3), *ranks])
    # The prediction says more than any one column, so a larger scale spares it most of the penalty.
    own = np.column_stack([3 * np.array(ranks).T, np.arcsinh(predicted)])
    levels = np.where(x["levels"] <= noise["n_frequent"], x["levels"], 0)
    return np.column_stack([numbers, abs(numbers) - 0.8, own]).astype(np.float32), levels
