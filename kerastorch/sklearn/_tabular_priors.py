"""The prior of a Gaussian process: a Matérn 3/2 kernel plus a linear one, scaled for each column.

The marginal likelihood sets the scales without held-out rows. scikit-learn's process maximises it
on all rows at once, which takes minutes for a few thousand.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from kerastorch.sklearn._tabular_linear import Array

_STEPS, _RATE, _BATCH = 32, 0.35, (96, 192)  # Of Adam. A batch grows from one size to the other.
_PULL = 0.15  # On the logarithm of each column's scale, towards that of all columns.
_LEAST_NOISE = 3e-4  # In the target's variance. It keeps a kernel matrix definite in float32.
_TAIL = 0.5  # Below 1, high frequencies are drawn more often, and weigh less.


@dataclass
class Prior:
    curved: Array  # The inverse length scale of each feature.
    straight: Array  # The standard deviation of its slope.
    variance: float  # Of the Matérn kernel.
    noise: float

    def draw_waves(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return frequencies from the Matérn kernel's spectrum, Student's t, and their sizes."""
        squares = special.chdtri(3 * _TAIL, (np.arange(count) + 0.5) / count)
        weights = squares ** (1.5 * (1 - _TAIL))
        frequencies = rng.normal(size=(len(self.curved), count)) * self.curved[:, None]
        sizes = np.sqrt(self.variance * weights / weights.sum())
        return (frequencies / np.sqrt(squares)).astype(np.float32), sizes.astype(np.float32)


def learn_prior(
    features: Array, groups: Array, y: Array, weight: Array, rng: np.random.Generator
) -> Prior:
    """Raise the marginal likelihood by Adam's steps on batches of the rows.

    The features with one number in `groups` have one scale. `y` is standardised, in float32.
    """
    count, rows = groups.max() + 1, len(y)
    # The logarithms of each group's own two scales, of the two that all share, and of the standard
    # deviations of the Matérn kernel and the noise.
    at = np.r_[np.zeros(2 * count), [-0.5 - np.log(count) / 2] * 2, -0.5, -0.7]
    first, second = np.zeros((2, len(at)))

    def prior() -> Prior:
        scales = np.exp(at[:-4].reshape(2, -1) + at[-4:-2, None]).astype(np.float32)[:, groups]
        variance, noise = np.exp(2 * at[-2:]).tolist()
        return Prior(scales[0], scales[1], variance, noise + _LEAST_NOISE)

    for step, size in enumerate(np.geomspace(*_BATCH, _STEPS).astype(int), 1):
        now = prior()
        batch = _draw_batch(features, now.curved, size, rng)
        try:
            by_feature, others = _gradient(features[batch], y[batch], weight[batch], now)
        except linalg.LinAlgError:
            at[-1] = np.log(4 * now.noise) / 2
            continue
        own = np.array([np.bincount(groups, one) for one in by_feature])
        slope = np.r_[own.ravel(), own.sum(1), others] * (rows / len(batch))
        slope += _PULL * at * np.r_[np.ones(2 * count), 0, 0, 1, 0]
        first, second = 0.7 * first + 0.3 * slope, 0.95 * second + 0.05 * slope**2
        change = first / (1 - 0.7**step) / (np.sqrt(second / (1 - 0.95**step)) + 1e-8)
        at -= _RATE * min(1, 2 * (_STEPS + 1 - step) / _STEPS) * change
    return prior()


def _draw_batch(features: Array, scales: Array, size: int, rng: np.random.Generator) -> Array:
    """Return rows from all over the table, and as many close together, which show fine detail."""
    if len(features) <= size:
        return np.arange(len(features))
    drawn = rng.permutation(len(features))[: 16 * size]
    distances = (features[drawn] - features[drawn[-1]]) ** 2 @ scales**2
    distances[: size // 2] = -1
    return drawn[np.argpartition(distances, size)[:size]]


def _gradient(features: Array, y: Array, weight: Array, prior: Prior) -> tuple[Array, Array]:
    """Differentiate the negative log likelihood by the logarithms of the prior's scales."""
    curved, straight = features * prior.curved, features * prior.straight
    distances = (-2 * curved) @ curved.T
    squares = distances.diagonal() / -2
    distances += squares
    distances += squares[:, None]
    distances = np.sqrt(np.abs(distances, out=distances), out=distances)
    decay = np.exp(-distances) * prior.variance
    matern = decay * distances + decay
    # With a copy, numpy takes the general product, which is faster than the symmetric one here.
    covariance = straight @ straight.T.copy() + matern + 1
    covariance.flat[:: len(y) + 1] += prior.noise / weight
    factor = linalg.cholesky(covariance.T, overwrite_a=True, check_finite=False)
    inverse = linalg.lapack.spotri(factor, overwrite_c=True)[0]
    inverse = inverse + inverse.T
    inverse.flat[:: len(y) + 1] /= 2
    solved = inverse @ y
    outer = inverse * y.shape[1] - np.dot(solved, solved.T.copy())
    decay *= outer
    by_curved = (curved * (decay @ curved)).sum(0) - decay.sum(0) @ curved**2
    by_straight = (straight * (outer @ straight)).sum(0)
    by_noise = (prior.noise - _LEAST_NOISE) * (outer.diagonal() / weight).sum()
    return np.array([by_curved, by_straight]), np.array([np.vdot(outer, matern), by_noise])
