"""Gradient boosting for all members at once, each on its own rows.

Networks are poor at sharp thresholds and trees at smooth effects, so a blend beats both. Fitting
scikit-learn's boosting for each member would take longer than training the networks, and its trees
are private, so they could be neither saved without pickle nor exported.
"""

import math

import numpy as np

from kerastorch.networks._trees import Trees
from kerastorch.sklearn._tabular_linear import Array, LinearProblem, as_outputs, pointwise

_ROUNDS, _PATIENCE, _RATE, _DEPTH, _BINS = 150, 10, 0.15, 4, 32
_RIDGE = 3.0  # In rows: a leaf with so many gets half of its mean.
_SEARCHED_ROWS, _SEARCHED_COLUMNS, _SEARCHED_OUTPUTS = 512, 8, 4  # In the search for a split.
_SURVEYS = 16  # One round in so many tries all columns, and so finds those worth trying often.
_MOST_ROWS = 10_000  # With more, these small trees add next to nothing to the networks.


def boost(problem: LinearProblem, effects: Array) -> tuple[Trees, Array]:
    """Fit trees until the held-out loss stops falling.

    The trees look at the numbers, and at each category through `effects`, the linear model's effect
    of each level, of shape (levels, members, outputs). Also return what each number and category
    has gained.
    """
    rng, members = np.random.default_rng(0), effects.shape[1]
    few = rng.permutation(len(problem.y))[:_MOST_ROWS]
    y, weight = problem.y[few], problem.weight[few].T[:, None].astype(np.float32)
    trains = np.broadcast_to(problem.trains[few].T, (members, len(few)))
    training, held_out = weight * trains, weight * ~trains
    levels = (
        effects[one, :, k].T for one in problem.levels[few].T for k in range(effects.shape[2])
    )
    edges, bins = _binned([*problem.numbers[few].T[:, None], *levels], members)
    # The axes are output, member and row. The first tree only holds the best constant.
    outputs = np.zeros((problem.n_outputs, members, len(few)), np.float32)
    mean = _constant(problem, y, training)
    outputs += mean
    nodes, gains = 2**_DEPTH - 1, np.full((len(bins), members), 1e-30)
    unused = np.zeros((members, nodes), np.int64)
    trees, record = [(unused, unused, mean.repeat(nodes + 1, 2))], []
    ridge = _RIDGE * (0.25 if "entropy" in problem.loss else 1)
    while True:
        losses, slopes, curvature = pointwise(problem, outputs, y)
        record.append((losses * held_out).sum(dtype=np.float64))
        # The trees after the best stay: the members' average overfits later than each does.
        if len(record) > min(_ROUNDS, int(np.argmin(record)) + _PATIENCE):
            break
        slopes, curvature = slopes * training, (curvature * training).mean(0)
        odds = None if len(record) % _SURVEYS == 1 else np.sqrt(gains + gains.mean(0) / 50)
        columns, cuts, leaf = _grow(bins, slopes, curvature, ridge, odds, gains, rng)
        sizes, *sums = (
            np.bincount(leaf.ravel(), one.ravel(), members * (nodes + 1))
            for one in (curvature, *slopes)
        )
        values = (-_RATE * np.array(sums) / (sizes + ridge)).clip(-2, 2).astype(np.float32)
        outputs += values.take(leaf, 1)
        trees.append((columns, cuts, values.reshape(len(values), members, -1)))
    columns, cuts, values = (np.stack(part, -2) for part in zip(*trees, strict=True))
    thresholds = edges[columns, np.arange(members)[:, None, None], cuts]
    numbers, categories = np.split(gains.sum(1), [problem.numbers.shape[1]])
    gained = np.r_[numbers, categories.reshape(-1, effects.shape[2]).sum(1)]
    columns, thresholds = (
        np.concatenate(
            [one[..., 2**depth - 1 : 2 * 2**depth - 1].ravel() for depth in range(_DEPTH)]
        )
        for one in (columns, thresholds)
    )
    return Trees(columns, thresholds, np.moveaxis(values, 0, -1)), gained


def _constant(problem: LinearProblem, y: Array, weight: Array) -> Array:
    y = y == np.arange(problem.n_outputs)[:, None] if problem.loss == "cross_entropy" else y.T
    # One more row of the usual kind keeps a class that a member never sees from a logit of -inf.
    sums = (y[:, None] * weight).sum(2, keepdims=True) + y.mean(1)[:, None, None]
    return as_outputs(problem, sums / (weight.sum(2, keepdims=True) + 1))


def _binned(columns: list[Array], members: int) -> tuple[Array, Array]:
    """Return edges that lie midway between values, and each value's bin.

    A column has a row of values for each member, or one for all. The last edge is above them all.
    """
    edges = np.full((len(columns), members, _BINS), np.finfo(np.float32).max)
    bins = np.empty((len(columns), members, columns[0].shape[1]), np.uint8)
    for place, column in enumerate(columns):
        for member, values in enumerate(column):
            which = member if len(column) > 1 else slice(None)
            distinct, counts = np.unique(values, return_counts=True)
            cuts = distinct[:-1] / 2 + distinct[1:] / 2
            if len(cuts) >= _BINS:
                ranks = np.arange(1, _BINS) * len(values) / _BINS
                cuts = cuts[np.unique(counts.cumsum().searchsorted(ranks).clip(0, len(cuts) - 1))]
            edges[place, which, : len(cuts)] = cuts
            bins[place, which] = cuts.searchsorted(values)
    return edges, bins


def _grow(
    bins: Array,
    slopes: Array,
    curvature: Array,
    ridge: float,
    odds: Array | None,
    gains: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """Grow one tree for each member, a level at a time, and add each split's gain to `gains`.

    Return the nodes' columns and bins, and each row's leaf, numbered across the members. Each level
    tries a few columns, drawn by `odds`, or with `None` all.
    """
    width, members, rows = bins.shape
    every = np.arange(members)
    # Rows with large errors say most, so they are drawn more often, and weigh less.
    chances = abs(slopes).sum((0, 1)) + 1e-20
    chances = (chances / chances.mean() + 0.3) * (_SEARCHED_ROWS / 1.3 / rows)
    chances = chances.clip(rows <= _SEARCHED_ROWS, 1)
    drawn = np.flatnonzero(rng.random(rows) < chances)
    slopes = slopes[..., drawn]
    if len(slopes) > _SEARCHED_OUTPUTS:  # A random projection keeps the gains about as they are.
        slopes = np.tensordot(rng.normal(size=(_SEARCHED_OUTPUTS, len(slopes))), slopes, 1)
    weights = np.concatenate([curvature[None, :, drawn], slopes]) / chances[drawn]
    node, columns, cuts = every[:, None].repeat(rows, 1), [], []
    for level in range(_DEPTH):
        tried = np.arange(width)[:, None].repeat(members, 1)
        if odds is not None:
            order = np.argsort(rng.exponential(size=odds.shape) / odds, 0)
            tried = order[: min(_SEARCHED_COLUMNS, (width + 1) // 2)]
        count, nodes = members << level, node[:, drawn]
        gain = np.concatenate(
            [
                _gains(bins[part, every].take(drawn, 2), nodes, count, weights, ridge)
                for part in np.array_split(tried, math.ceil(len(tried) / 32))
            ],
            axis=1,
        ).reshape(-1, count)
        cut, place = np.divmod(gain.argmax(0), len(tried))
        member = np.arange(count) >> level
        column = tried[place, member]
        np.add.at(gains, (column, member), gain.max(0))
        values = bins.take(((column * members + member) * rows).take(node) + np.arange(rows))
        node = 2 * node + (values > cut.astype(np.uint8).take(node))
        columns.append(column.reshape(members, -1))
        cuts.append(cut.reshape(members, -1))
    return np.hstack(columns), np.hstack(cuts), node


def _gains(bins: Array, nodes: Array, count: int, weights: Array, ridge: float) -> Array:
    """Return what a split would gain, after each bin of each column at each of `count` nodes."""
    width = len(bins)
    places = (bins.astype(np.intp) * width + np.arange(width)[:, None, None]) * count + nodes
    histograms = np.array(
        [
            np.bincount(places.ravel(), np.tile(one.ravel(), width), _BINS * width * count)
            for one in weights
        ],
        np.float32,
    )
    left = _BELOW @ histograms.reshape(len(weights), _BINS, -1)
    scores = [(one[1:] ** 2).sum(0) / (abs(one[0]) + ridge) for one in (left, left[:, -1:] - left)]
    return np.asarray((scores[0] + scores[1] - scores[0][-1]).reshape(_BINS, width, count))


_BELOW = np.tri(_BINS, dtype=np.float32)  # A product with it is several times faster than cumsum.
