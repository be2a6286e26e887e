"""Whether a regressor's targets need a `Standardize`, and which one its module can follow."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kerastorch import Model
from kerastorch._base.isolation import seeded
from kerastorch.preprocessing import Standardize
from kerastorch.sklearn._copying import copied

Floats = NDArray[np.float64]
Scaling = tuple[Floats, Floats]  # What is taken off each target, and what it is then divided by.
Bounds = tuple[Floats, Floats]
_FEW_TARGETS, _FIRST_ROWS = 10, 32
_WEIGHT_SIZES = (1e3, 1e6, 30.0, 2.0) * 8  # The small ones do not overflow a deep network.


@dataclass
class TargetMoments:
    """The weighted mean and variance of each target."""

    rows: int
    weight: float
    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, y: Floats, weight: Floats | None) -> "TargetMoments":
        mean = np.average(y, 0, weight)
        total = len(y) if weight is None else float(weight.sum())
        return cls(len(y), total, mean, np.average((y - mean) ** 2, 0, weight))

    def __add__(self, other: "TargetMoments") -> "TargetMoments":
        share, gap = other.weight / (self.weight + other.weight), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        rows, weight = self.rows + other.rows, self.weight + other.weight
        return TargetMoments(rows, weight, self.mean + share * gap, variance)

    @property
    def varies(self) -> NDArray[np.bool_]:
        """A constant target has a spread of rounding errors, which must not be blown up."""
        return np.sqrt(self.variance) > 1e-13 * np.abs(self.mean)

    @property
    def scale(self) -> Floats:
        return np.where(self.varies, np.sqrt(self.variance), 1.0)

    def distance(self, centre: Any) -> Floats:
        """Return the root of the mean squared distance from `centre`."""
        return np.asarray(np.sqrt((self.mean - centre) ** 2 + self.variance))

    def are_far(self) -> bool:
        """A new network gives values of about 1, and a fit's updates take it only so far."""
        scale, spread = self.scale, np.sqrt(self.variance)
        # Among many targets, such as pixels, some hardly vary and do not matter.
        least = scale.min() if len(scale) <= _FEW_TARGETS else spread.max()
        offset = np.abs(self.mean)
        is_off = (offset > spread.clip(3)) | (self.varies & (offset > (5 * spread).clip(1)))
        return bool(is_off.any() or scale.max() > 5 or least < 0.05)

    def are_given_by(self, scores: Floats, y: Floats) -> bool:
        """Say whether a module's `scores` for `y` are in its units already, as a trained one's."""
        as_given, standardised = (
            np.mean(((one - y) / self.scale) ** 2)
            for one in (scores, scores * self.scale + self.mean)
        )
        is_large_enough = np.abs(scores).mean() > 0.1 * np.abs(y).mean()
        return bool(is_large_enough and as_given < standardised / 2)


def is_outgrown(
    scaler: Standardize | None, before: TargetMoments, now: TargetMoments, y: Floats
) -> bool:
    """Say whether the calls of `partial_fit` before that with `y` chose the scaling badly.

    Another scaling undoes some training, so after the first rows it takes most of a chunk.
    """
    mean, scale = (scaler.mean.ravel(), scaler.scale.ravel()) if scaler else (0, 1)
    is_early = before.rows < _FIRST_ROWS or not before.varies.any()
    has_moved = len(y) >= 8 and bool((np.median(np.abs(y - mean), 0) > 10 * scale).any())
    if scaler is None:
        return (is_early or has_moved) and now.are_far() and not before.are_far()
    ratio = now.distance(mean) / scale
    return has_moved or (is_early and bool(((ratio > 3) | (now.varies & (ratio < 0.05))).any()))


def bounds_of(module: nn.Module, x: Any, as_scores: Callable[[Any], Floats]) -> Bounds | None:
    """Return the least and the greatest value of each output, or None if no output has a bound.

    A copy of the module runs with huge random weights. An extreme that comes up again and again,
    as after a sigmoid or a softplus, is a bound that no training will pass.
    """
    generator, trials = np.random.default_rng(0), []
    # A module may refuse such weights, and then nothing is known against it.
    with suppress(Exception), seeded(0, torch.device("cpu")), torch.no_grad():
        model = Model(copied(module, "cpu").float(), "cpu")
        trained = [one for one in model.module.parameters() if one.requires_grad]
        for size in _WEIGHT_SIZES:
            for parameter in trained:
                parameter.normal_(generator.choice([-size, size]) / 4, size)
            scores = as_scores(model.predict(x, verbose=0))
            trials.append(np.fmin.reduce(np.stack([scores, -scores], 1)))
            if (np.fmin.reduce(trials) < -1e9).all():
                return None
        least, _, third, *_ = np.sort(np.array(trials, np.float64), 0)
        with np.errstate(invalid="ignore"):
            is_bound = np.isfinite(least) & np.isclose(least, third, 1e-4, 1e-4)
        low, high = np.where(is_bound, least, -np.inf)
        return (low, -high) if is_bound.any() else None
    return None


def about_bound(moments: TargetMoments, low: Floats, high: Floats) -> Scaling:
    """Return the scaling that leaves each bound where it is, so that a softplus stays above 0."""
    is_free, is_fixed = np.isinf(low) & np.isinf(high), np.isfinite(low) & np.isfinite(high)
    bound = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
    size = moments.distance(bound)
    scale = np.where(is_fixed | (size == 0) | ((size > 0.05) & (size < 5)), 1, size)
    mean = np.where(is_free, moments.mean, bound * (1 - scale))
    return mean, np.where(is_free, moments.scale, scale)


def is_reached(
    y: Floats, moments: TargetMoments, scaling: Scaling, low: Floats, high: Floats
) -> bool:
    """Say whether outputs from `low` to `high` can give `y`, but for some noise."""
    mean, scale = scaling
    missed = (y - y.clip(low * scale + mean, high * scale + mean)) ** 2
    return bool(missed.mean(0).sum() <= 0.1 * np.square(moments.scale).sum())
