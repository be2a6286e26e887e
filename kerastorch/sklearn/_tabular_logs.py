"""Which numbers and targets a Gaussian process sees as logarithms, as in `Kernels.logs`."""

import numpy as np
import torch
from scipy import linalg

from kerastorch.networks._kernels import logged
from kerastorch.sklearn._tabular_linear import Array

# How far the logarithm's origin is from the least value, over how far the median is. Mildest first.
_OFFSETS = (10, 3, 1, 0.3, 0.1, 0.03)
_SKEW = 0.3  # A logarithm has to take away so much.


def least_skewed(values: Array) -> Array:
    logs, tried = _candidates(values)
    tried = (tried - tried.mean(0)) / (tried.std(0) + 1e-30)
    skews = abs((tried * tried * tried).mean(0))
    return np.asarray(logs[:, (skews + _SKEW * (logs[0] != 0)).argmin()])


def best_explained(features: Array, y: Array) -> Array:
    """Choose each target's logarithm by the likelihood of a linear model, as Box and Cox do.

    A process can bend by itself, so it gets the next milder one.
    """
    features = features.astype(np.float64)
    factor = linalg.cho_factor(features.T @ features + np.eye(features.shape[1]))
    chosen = []
    for column in y.T:
        logs, tried = _candidates(column)
        mean = tried.mean(0)
        errors = tried - mean - features @ linalg.cho_solve(factor, features.T @ (tried - mean))
        in_own_units = np.r_[1, np.exp(mean[1:]) / abs(logs[0, 1:])]
        best = (errors.std(0) * in_own_units).argmin()
        chosen.append(logs[:, best - 1 if best and logs[0, best - 1] == logs[0, best] else 0])
    return np.column_stack(chosen)


def _candidates(values: Array) -> tuple[Array, Array]:
    """Return no logarithm and then those for a tail on either side, and `values` under each."""
    values, found = values.astype(np.float64), [(0.0, 0.0)]
    for sign in (1, -1) if len(np.unique(values)) > 4 else ():
        above = sign * values - (least := (sign * values).min())
        usual = float(np.median(above[above > 0]))
        found += [
            (sign / usual, offset - least / usual)
            for offset in _OFFSETS
            if offset * usual > 1e-4 * max(abs(least), 1e-4)  # Float32 has to tell the two apart.
        ]
    logs = np.array(found).T
    return logs, logged(torch.from_numpy(values[:, None]), torch.from_numpy(logs)).numpy()
