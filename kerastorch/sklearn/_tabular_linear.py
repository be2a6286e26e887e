"""The regularised linear model that each member starts from, all fitted at once.

One solver serves every loss and any fold, also one that lacks a class. Fitting scikit-learn's
models for every member and penalty would take longer than training the network.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

Array = NDArray[Any]
_PENALTIES = (1e4, 1e3, 100.0, 20.0, 4.0, 1.0, 0.2, 0.02, 1e-3)
_WHITENED = 400  # More columns than that cost more to decorrelate than it saves.
_SPARSE_ROWS, _SPARSE_LEVELS = 50, 20  # A column of many small levels gets a penalty of its own.
_SELECTIONS = 4  # Each shrinks the effects that chance explains further towards 0.
_ROUNDING = 0.1  # Of the corner of the quantile loss, in standard deviations of the target.
_LARGE = 50_000  # Rows. Above that, a solve gets fewer iterations.
_CELLS = 2**18  # How many outputs are computed at a time.


@dataclass
class LinearProblem:
    """Encoded rows, and for each the weight that each member trains or validates on it with."""

    numbers: Array
    levels: Array
    n_levels: int
    y: Array  # Class numbers for cross-entropy, else a column for each output.
    n_outputs: int
    loss: str
    weight: Array  # One column, or one for each output.
    trains: Array  # Booleans, a column for each member. The other rows are its validation data.
    groups: list[Array]  # The levels of each category, or the words of a text.
    quantile: float = 0.5


@dataclass
class LinearFit:
    """The last two axes of the effects and the bias are the members and the outputs."""

    numbers: Array
    levels: Array
    bias: Array
    loss: float  # The mean on the validation rows.

    def outputs(self, numbers: Array, levels: Array, member: int | None = None) -> Array:
        """Return one member's outputs, or the mean of all."""
        slopes, effects, bias = (
            part.mean(-2) if member is None else part[..., member, :]
            for part in (self.numbers, self.levels, self.bias)
        )
        effects = np.vstack([0 * bias, effects])
        return np.asarray(numbers @ slopes + bias + sum(effects[column] for column in levels.T))

    def held_out(self, problem: LinearProblem) -> Array:
        """Return each row's outputs by a member that did not train on it, where there is one."""
        members = problem.trains.argmin(1)
        outputs = np.empty((len(members), problem.n_outputs))
        for member in np.unique(members):
            rows = members == member
            outputs[rows] = self.outputs(problem.numbers[rows], problem.levels[rows], member)
        return outputs


def pointwise(problem: LinearProblem, outputs: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return the loss of each output for the targets `y`, and its first and second derivative.

    The axes of `outputs` are output, member and row. The loss is half of a squared error or a
    deviance. The quantile loss has its corner rounded.
    """
    one = np.ones((1, 1, 1), outputs.dtype)
    if problem.loss == "cross_entropy":
        outputs = outputs - outputs.max(0)
        chances, right = np.exp(outputs), y == np.arange(len(outputs))[:, None, None]
        sums = chances.sum(0, keepdims=True)
        chances /= sums
        return np.log(sums) - (outputs * right).sum(0), chances - right, chances * (1 - chances)
    y = y.T[:, None].astype(outputs.dtype)
    if problem.loss == "mse":
        errors = outputs - y
        return errors**2 / 2, errors, one
    if problem.loss == "quantile":
        over, lean = outputs - y, 1 - 2 * problem.quantile
        sizes, least = np.hypot(over, _ROUNDING), _ROUNDING * math.sqrt(1 - lean**2)
        return (sizes + lean * over - least) / 2, (over / sizes + lean) / 2, one
    if problem.loss == "poisson":
        means = np.exp(outputs.clip(max=30))
        return means - y * outputs + (special.xlogy(y, y) - y), means - y, means
    if problem.loss == "gamma":
        logs = np.log(y) - outputs
        ratios = np.exp(logs.clip(max=30))
        return ratios - logs - 1, 1 - ratios, one
    odds = np.exp(-abs(outputs))
    chances = np.where(outputs > 0, 1, odds) / (1 + odds)
    return np.log(1 + odds) + outputs.clip(0) - outputs * y, chances - y, chances * (1 - chances)


def as_outputs(problem: LinearProblem, means: Array) -> Array:
    """Return means or probabilities on the scale that `pointwise` takes."""
    if problem.loss == "mse":
        return means
    logs: Array = np.log(means.clip(1e-7))
    return logs - np.log((1 - means).clip(1e-7)) if problem.loss == "binary_cross_entropy" else logs


def working_errors(problem: LinearProblem, outputs: Array) -> tuple[Array, Array]:
    """Return what is left to explain, and its weight, as for a step of Newton's method."""
    plain = replace(problem, loss="mse") if problem.loss == "quantile" else problem
    _, slopes, curvature = (one[:, 0].T for one in pointwise(plain, outputs.T[:, None], problem.y))
    curvature = np.broadcast_to(curvature + 1e-12, outputs.shape)
    return -slopes / curvature, curvature * problem.weight


def fit_linear(problem: LinearProblem) -> LinearFit:
    solver, width = _Solver(problem), problem.numbers.shape[1]
    rare = [
        g for g in problem.groups if len(g) > max(_SPARSE_LEVELS, len(problem.y) / _SPARSE_ROWS)
    ]
    penalty = np.ones(width + 1 + problem.n_levels)  # For the numbers, the bias and the levels.
    shared = np.arange(len(penalty)) != width
    penalty[width] = 1e-3  # Enough to keep the bias of an absent class finite.
    for group in rare:
        penalty[width + group], shared[width + group] = 1e6, False
    found = np.zeros((len(penalty), problem.trains.shape[1] * problem.n_outputs))
    found, loss = solver.descend(found, np.inf, penalty, shared, _PENALTIES, patience=2)
    for group in rare:
        found, loss = solver.descend(found, loss, penalty, width + group, _PENALTIES[2:-1], 1)
    found, loss = solver.select(found, loss, penalty, shared)
    found = found.reshape(len(found), problem.n_outputs, -1).swapaxes(1, 2)
    # The solver's loss is half the squared error, or half the deviance.
    each = {"cross_entropy": 1, "binary_cross_entropy": problem.n_outputs}.get(
        problem.loss, problem.n_outputs / 2
    )
    loss /= each * (problem.weight.mean(1) @ ~problem.trains).sum()
    return LinearFit(found[:width], found[width + 1 :], found[width], float(loss))


class _Solver:
    def __init__(self, problem: LinearProblem) -> None:
        self.problem, self.width = problem, problem.numbers.shape[1]
        # Level 0 has no effect, so its place is free for the bias.
        rows, columns = np.nonzero(problem.levels)
        every = np.arange(len(problem.y))
        places = np.r_[every, rows], np.r_[0 * every, problem.levels[rows, columns]]
        hot = sparse.csr_array(
            (np.ones(len(places[0])), places), (len(every), 1 + problem.n_levels)
        )
        size = max(_CELLS // (problem.trains.shape[1] * problem.n_outputs), 256)
        cuts = [slice(start, start + size) for start in range(0, len(every), size)]
        self.chunks = [(cut, hot[cut], hot[cut].T, problem.trains[cut].T.copy()) for cut in cuts]
        # Each solve starts from the one before, and on a large table training does the rest.
        self.iterations = 40 if len(every) <= _LARGE else 12
        weight = problem.weight.mean(1) * problem.trains.mean(1)
        weight = weight * (0.15 if "entropy" in problem.loss else 1)  # The loss's usual curvature.
        self.diagonal = np.r_[np.full(self.width, weight.sum()), hot.T @ weight]
        few = every[:: 1 + len(every) // 5000]
        head = problem.numbers[few, :_WHITENED]
        head = np.hstack([head, hot[few][:, : _WHITENED - head.shape[1]].toarray()])
        self.gram = (head.T * weight[few]) @ head * (len(every) / len(few))

    def descend(
        self,
        best: Array,
        least: float,
        penalty: Array,
        which: Array,
        tried: Iterable[float],
        patience: int,
    ) -> tuple[Array, float]:
        """Lower `penalty[which]` for as long as that helps, and leave it at its best."""
        found, trial, failures = best, penalty.copy(), 0
        for value in tried:
            trial[which] = value
            found = self._solve(found, trial[:, None])
            loss = self._loss(found, training=False)[0]
            failures = 0 if loss < least * (1 - 1e-4) else failures + (value < 1e3)
            if loss < least:
                best, least, penalty[:] = found, loss, trial
            if failures == patience:
                break
        return best, least

    def select(
        self, best: Array, least: float, penalty: Array, which: Array
    ) -> tuple[Array, float]:
        """Shift the penalty from large effects to small ones, for as long as that helps.

        Each member goes by its own effects. The others' have seen its validation rows.
        """
        outputs, trial = self.problem.n_outputs, penalty[:, None].repeat(best.shape[1], 1)
        for _ in range(_SELECTIONS if which.any() else 0):
            sizes = (best[which] ** 2).reshape(which.sum(), outputs, -1).sum(1) + 1e-30
            trial[which] = penalty[which, None] / np.tile(sizes / sizes.mean(0) + 1e-3, outputs)
            found = self._solve(best, trial)
            if (loss := self._loss(found, training=False)[0]) > least * 0.995:
                break
            best, least = found, loss
        return best, least

    def _solve(self, start: Array, penalty: Array) -> Array:
        """Minimise by L-BFGS, along axes in which the loss is about equally steep."""
        head, usual = len(self.gram), np.exp(np.log(penalty).mean(1))
        steepness, axes = np.linalg.eigh(self.gram + np.diag(usual[:head]))
        axes = axes / np.sqrt(steepness.clip(1e-6))
        scale = (self.diagonal + usual)[head:, None] ** -0.5

        def moved(step: Array) -> Array:
            step = step.reshape(start.shape)
            return np.asarray(start + np.vstack([axes @ step[:head], scale * step[head:]]))

        def objective(step: Array) -> tuple[float, Array]:
            at = moved(step)
            loss, slope = self._loss(at, training=True)
            pull = penalty * at
            slope += pull
            slope = np.vstack([axes.T @ slope[:head], scale * slope[head:]])
            return loss + np.vdot(pull, at) / 2, slope.ravel()

        # Beside one giant target, all that the other rows have to tell is in the last digits.
        tolerance = 1e-8 if self.problem.loss == "mse" else 1e-5
        options = {"maxiter": self.iterations, "maxcor": 5, "ftol": tolerance}
        zero = np.zeros(start.size)
        return moved(
            optimize.minimize(objective, zero, jac=True, method="L-BFGS-B", options=options).x
        )

    def _loss(self, at: Array, training: bool) -> tuple[float, Array]:
        """Return the members' summed loss on their own rows or on the others, and its gradient."""
        problem, total, slope = self.problem, 0.0, np.zeros_like(at)
        for cut, hot, hot_transposed, trains in self.chunks:
            numbers, y = problem.numbers[cut].astype(np.float64), problem.y[cut]
            outputs = numbers @ at[: self.width] + hot @ at[self.width :]
            outputs = np.ascontiguousarray(outputs.T).reshape(problem.n_outputs, -1, len(y))
            losses, errors, _ = pointwise(problem, outputs, y)
            weight = problem.weight[cut].T[:, None] * (trains == training)
            total += (losses * weight).sum()
            errors = (errors * weight).reshape(-1, len(y)).T
            slope[: self.width] += numbers.T @ errors
            slope[self.width :] += hot_transposed @ errors
        return total, slope
