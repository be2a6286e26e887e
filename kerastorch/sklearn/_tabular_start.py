"""What a `TabularEnsemble` is told before it trains: its linear path, its bounds, where to look."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import special

from kerastorch.networks import TabularEnsemble
from kerastorch.sklearn._tabular_intervals import quantile
from kerastorch.sklearn._tabular_linear import Array, LinearProblem, fit_linear, working_errors

_REACH = 3  # From its mean, a lone number is believed so many times as far as it went in training.
_TOGETHER = 0.8  # A weaker correlation says next to nothing of what is plausible.
_NEAR, _FAR = 0.2, 1.0  # How far beyond the targets, in their range: without a trend, and with.
_CLEAR, _CHANCE = 4, 2  # In standard errors: a slope that is real, and a difference that is not.
_ROWS_A_NUMBER = 10  # With fewer, the hidden layers cannot find by themselves which ones matter.
_SAMPLE = 5000


def start(network: TabularEnsemble, problem: LinearProblem, sparsity: float) -> None:
    """Fit the linear path, and set all that follows from it. `bounds.usual` is set already."""
    bounds, seen = network.bounds, problem.numbers[problem.trains.any(1)]
    problem = replace(problem, numbers=problem.numbers.clip(*bounds.usual.cpu().numpy()))
    fit = fit_linear(problem)
    errors, weight = working_errors(problem, fit.held_out(problem))
    gain = min(math.sqrt(max(fit.loss, 0)), 1.0) if "entropy" not in problem.loss else 1.0
    if problem.loss == "quantile":  # Rounding the corner of the loss has moved it.
        shift = quantile(errors, weight, problem.quantile)
        fit.bias, gain = fit.bias + shift, float(np.average(abs(errors - shift), weights=weight))
    network.set_linear(fit.numbers, fit.levels, fit.bias, gain)
    # As in the lasso, a column has to show more than chance would in so many rows.
    network.sparsity = float(sparsity * max(fit.loss, 0) / math.sqrt(len(problem.y)))
    few = np.flatnonzero(problem.trains.any(1))[:: 1 + len(seen) // _SAMPLE]
    numbers, errors, weight = problem.numbers[few], errors[few], weight[few]
    slopes = fit.numbers.mean(1)
    found, joint, shared = _partners(problem.numbers[problem.trains.any(1)], slopes)
    found["seen"] = [seen.min(0), seen.max(0)]
    found["trend"] = shared * _steady_shares(numbers, joint, errors, weight)
    found["cancelling"] = slopes - shared
    if "entropy" not in problem.loss:
        y = problem.y[problem.trains.any(1) & problem.weight.any(1)]
        for name, margin in (("near", _NEAR * np.ptp(y, 0)), ("far", _FAR * np.ptp(y, 0))):
            limits = np.array([y.min(0) - margin, y.max(0) + margin])
            found[name] = np.log(limits.clip(1e-30)) if network.positive else limits
    for name, value in found.items():
        bounds.get_buffer(name).copy_(torch.as_tensor(np.array(value)))
    if problem.weight.mean(1).sum() < _ROWS_A_NUMBER * numbers.shape[1]:
        relevance = _relevance(numbers, errors * np.sqrt(weight), problem.trains[few])
        network.relevance[:, 0, :, 0] = torch.as_tensor(relevance, dtype=network.relevance.dtype)


def _partners(numbers: Array, slopes: Array) -> tuple[dict[str, Any], Array, Array]:
    """Find the column that moves most closely with each, and how far the two have been apart.

    Also return each column's slope with those of all the columns that move with it added in,
    and its even share of that.
    """
    few, count = numbers[:: 1 + len(numbers) // 1000], numbers.shape[1]
    spread = few.std(0) + 1e-9
    few = (few - few.mean(0)) / spread
    partner, slope = np.zeros(count, np.int64), np.zeros(count, np.float32)
    joint, sharers = slopes.copy(), np.ones((count, 1))
    for first in range(0, count, 256):  # All pairs at once would take the square in memory.
        own = np.arange(first, min(first + 256, count))
        likeness = few[:, own].T @ few / len(few)
        likeness[own - first, own] = 0
        partner[own] = abs(likeness).argmax(1)
        likeness *= abs(likeness) > _TOGETHER
        sharers[own, 0] += (likeness**2).sum(1)
        likeness /= spread[own, None]
        joint[own] += likeness * spread @ slopes
        slope[own] = likeness[own - first, partner[own]] * spread[own] ** 2 / spread[partner[own]]
    apart = numbers - numbers[:, partner] * slope
    middle = apart.mean(0)
    surprise = middle + np.where(slope, 1, _REACH) * (
        np.array([apart.min(0), apart.max(0)]) - middle
    )
    return (
        {"partner": partner, "partner_slope": slope, "surprise": surprise},
        joint,
        joint / sharers,
    )


def _steady_shares(numbers: Array, slopes: Array, errors: Array, weight: Array) -> Array:
    """Return the share of each slope that is clear of chance and holds in every third of the range.

    A step, a hump or a curve that levels off has a slope too, but says nothing of what lies beyond.
    """
    shares = np.zeros_like(slopes)
    for index, (column, slope) in enumerate(zip(numbers.T, slopes, strict=True)):
        is_clear = abs(slope) > _CLEAR * _slope(column, errors, weight)[1]
        if not is_clear.any() or len(column) < 3:
            continue
        least = abs(slope)
        for third in np.array_split(np.argsort(column, kind="stable"), 3):
            change, doubt = _slope(column[third], errors[third], weight[third])
            least = np.minimum(least, abs(slope) + np.sign(slope) * change + _CHANCE * doubt)
        shares[index] = is_clear * least.clip(0) / (abs(slope) + 1e-30)
    return shares


def _slope(x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """Return the slope of each column of `y` by least squares, and its standard error."""
    total = weight.sum(0) + 1e-30
    x, y = x[:, None] - x @ weight / total, y - (y * weight).sum(0) / total
    squares = (weight * x**2).sum(0) + 1e-9 * total
    slope = (weight * x * y).sum(0) / squares
    noise = ((weight * (y - slope * x)) ** 2).sum(0) / total
    return slope, np.sqrt(noise / squares) + 1e30 * (np.ptp(x, 0) == 0)


def _relevance(numbers: Array, errors: Array, trains: Array, bins: int = 5) -> Array:
    """Weigh each number by how surely the errors vary with it, for each member on its own rows."""
    count, width = numbers.shape
    edges = np.quantile(numbers, np.arange(1, bins) / bins, 0)
    places = sum(numbers > edge for edge in edges)
    relevance = np.ones((width, trains.shape[1]))
    for member, rows in enumerate(trains.T if trains.any(0).all() else ()):
        own = (errors[rows] - errors[rows].mean(0)) / (errors[rows].std(0) + 1e-30)
        score, used = np.zeros(width), np.zeros(width)
        for inside in (np.asarray(places)[rows] == place for place in range(bins)):
            score += ((own.T @ inside) ** 2).sum(0) / inside.sum(0).clip(1)
            used += inside.any(0)
        chance = special.chdtrc((used - 1).clip(1) * own.shape[1], score)
        weights = np.maximum(count / (_ROWS_A_NUMBER * width), 1 / (1 + 10 * width * chance))
        relevance[:, member] = weights / np.sqrt((weights**2).mean())
    return relevance
