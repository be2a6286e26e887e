"""A Gaussian process for each member, fitted to its own rows by random Fourier features.

It finds smooth interactions in tables that are too small for the networks to.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy import linalg, optimize
from threadpoolctl import threadpool_limits

from kerastorch.networks._kernels import LARGEST_LOG, Kernels, logged
from kerastorch.sklearn._tabular_linear import Array, LinearProblem, pointwise
from kerastorch.sklearn._tabular_logs import best_explained, least_skewed
from kerastorch.sklearn._tabular_priors import learn_prior

_WAVES, _LEVELS = 384, 256
_ROWS = (20, 20_000)  # Of a member. With more, the processes add next to nothing to the networks.
_FITTED_ROWS = 10_000
_CAUTION = 0.5  # Trust is halved where the waves have had time to move by twice the noise.
_MOST_NUMBERS = 1000  # The cost grows with their square.


def suits_kernels(problem: LinearProblem) -> bool:
    fewest = (problem.trains & problem.weight.any(1, keepdims=True)).sum(0).min()
    return bool(_ROWS[0] <= fewest <= _ROWS[1] and problem.numbers.shape[1] <= _MOST_NUMBERS)


def fit_kernels(problem: LinearProblem, members: int, is_time: Array | bool = False) -> Kernels:
    """Fit the processes. Their outputs are logits, or for any other loss the targets' means.

    `is_time` marks the numbers whose later values the processes are not to be trusted with.
    """
    rng = np.random.default_rng(0)
    few = rng.permutation(np.flatnonzero(problem.trains.any(1) & problem.weight.any(1)))
    few = few[:_FITTED_ROWS]
    y, weight = problem.y[few], problem.weight[few].clip(1e-6)
    sizes = problem.numbers.shape[1], min(problem.n_levels, _LEVELS)
    kernels = Kernels(*sizes, members, min(_WAVES, 2 * len(few)), problem.n_outputs).float()
    features, units, groups = _features(kernels, problem, few)
    # numpy and SciPy each have a pool of threads, and used in turn the two get in each other's way.
    with threadpool_limits(1, "blas"):
        if "entropy" not in problem.loss:
            kernels.output_logs.copy_(torch.from_numpy(best_explained(features, y)))
            y = logged(torch.tensor(y), kernels.output_logs).numpy()
        for member, own in enumerate(np.broadcast_to(problem.trains[few].T, (members, len(few)))):
            rows = replace(problem, numbers=features[own], y=y[own], weight=weight[own])
            _fit_member(kernels, member, rows, groups, rng)
    for one in (kernels.frequencies, kernels.slopes):
        one *= torch.from_numpy(units[:, None])
    kernels.unrest *= torch.from_numpy(units[: len(kernels.unrest)] * is_time) * _CAUTION / members
    return kernels


def _features(kernels: Kernels, problem: LinearProblem, rows: Array) -> tuple[Array, Array, Array]:
    """Set how `kernels` makes its features.

    Return those of `rows` on a common scale, the factors that took them there, and their columns.
    """
    numbers, count = problem.numbers[rows], problem.numbers.shape[1]
    for place, column in enumerate(numbers.T):
        kernels.logs[:, place] = torch.from_numpy(least_skewed(column))
    features = kernels.features(torch.from_numpy(numbers), torch.from_numpy(problem.levels[rows]))
    kernels.center.copy_(features.mean(0))
    centered = (features - kernels.center).numpy()
    groups, units = np.arange(centered.shape[1]), np.ones(centered.shape[1], np.float32)
    spread = centered[:, :count].std(0)
    units[:count] = (spread > 1e-6) / spread.clip(1e-6)
    for group in problem.groups:
        places = count - 1 + group[group <= kernels.n_levels]
        # The indicators of two levels say the same thing twice.
        groups[places], units[places] = places[:1], 0.5**0.5 if len(group) == 2 else 1
    return centered * units, units, np.unique(groups, return_inverse=True)[1]


def _fit_member(
    kernels: Kernels, member: int, rows: LinearProblem, groups: Array, rng: np.random.Generator
) -> None:
    """Fit one process to `rows`, whose numbers are all of the features."""
    features, weight = rows.numbers, rows.weight.mean(1)
    targets = rows.y[:, None] == np.arange(rows.n_outputs) if rows.y.ndim == 1 else rows.y
    mean, spread = targets.mean(0), float(np.sqrt(targets.var(0).mean())) + 1e-9
    targets = ((targets - mean) / spread).astype(np.float32)
    prior = learn_prior(features, groups, targets, weight, rng)
    unrest = prior.curved[: len(kernels.unrest)] * (prior.variance / prior.noise) ** 0.5
    kernels.unrest += torch.from_numpy(unrest)
    frequencies, sizes = prior.draw_waves(kernels.frequencies.shape[2], rng)
    angles, sizes = features @ frequencies, np.r_[sizes, sizes, prior.straight]
    basis = np.hstack([np.cos(angles), np.sin(angles), features])
    basis *= sizes
    if "entropy" in rows.loss:
        found, bias = _classify(basis, rows, prior.noise, spread)
    else:
        found, bias = _regress(basis, targets, weight, prior.noise)
        found, bias = found * spread, bias * spread + mean
        # The exponential of a mean logarithm is below the mean, so match the sums of the two.
        real, fitted = (
            weight @ np.exp(one.clip(-LARGEST_LOG, LARGEST_LOG))
            for one in (rows.y, basis @ found + bias)
        )
        bias += np.where(kernels.output_logs[0].numpy(), np.log(real / fitted), 0)
    amplitudes, slopes = np.split(found * sizes[:, None], [2 * frequencies.shape[1]])
    parts = {"frequencies": frequencies, "amplitudes": amplitudes, "slopes": slopes, "bias": bias}
    for name, value in parts.items():
        kernels.get_buffer(name)[member] = torch.from_numpy(value)


def _factored(basis: Array, weight: Array, ridge: float) -> tuple[Array, Array, Array]:
    """Return the weighted mean of `basis`, the rest of it, and a factor of ridge regression."""
    mean = (weight @ basis / weight.sum()).astype(np.float32)
    basis = basis - mean
    weighted = basis * np.sqrt(weight, dtype=np.float32)[:, None]
    gram = (weighted.T @ weighted).astype(np.float64)
    gram.flat[:: len(gram) + 1] += ridge + 1e-6 * gram.diagonal()  # It was summed in float32.
    return mean, basis, linalg.cholesky(gram, check_finite=False)


def _regress(basis: Array, y: Array, weight: Array, noise: float) -> tuple[Array, Array]:
    mean, basis, factor = _factored(basis, weight, noise)
    pulls = basis.T @ (y * weight[:, None]).astype(np.float32)
    found = linalg.cho_solve((factor, False), pulls, check_finite=False).astype(np.float32)
    return found, weight @ y / weight.sum() - mean @ found


def _classify(
    basis: Array, problem: LinearProblem, noise: float, spread: float
) -> tuple[Array, Array]:
    """Fit logits under the prior that least squares has found for the standardised labels."""
    curvature = noise * spread**2  # A label's variance about its probability.
    mean, basis, factor = _factored(basis, problem.weight.mean(1), noise)
    factor, scale = factor * curvature**0.5, (curvature * problem.weight.mean(1).sum()) ** -0.5

    def moved(step: Array) -> tuple[Array, Array]:
        """Go along axes in which the loss is about equally steep."""
        step = step.reshape(-1, problem.n_outputs)
        found = linalg.solve_triangular(factor, step[1:], check_finite=False)
        return found.astype(np.float32), step[0] * scale

    def objective(step: Array) -> tuple[float, Array]:
        found, bias = moved(step)
        losses, errors, _ = pointwise(problem, (basis @ found + bias).T[:, None], problem.y)
        errors, pull = errors[:, 0].T * problem.weight, noise * curvature * found
        slope = basis.T @ errors.astype(np.float32) + pull
        slope = linalg.solve_triangular(factor, slope, "T", check_finite=False)
        loss = (losses[:, 0].T * problem.weight).sum() + np.vdot(pull, found) / 2
        return loss, np.r_[errors.sum(0) * scale, slope.ravel()]

    zero, options = np.zeros((1 + len(factor)) * problem.n_outputs), {"maxiter": 15, "ftol": 1e-4}
    result = optimize.minimize(objective, zero, jac=True, method="L-BFGS-B", options=options)
    found, bias = moved(result.x)
    return found, bias - mean @ found
