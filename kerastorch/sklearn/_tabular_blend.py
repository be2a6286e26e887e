"""How much the networks, the Gaussian processes and the trees each count in a prediction."""

from dataclasses import replace

import numpy as np

from kerastorch.networks._kernels import Kernels
from kerastorch.networks._tabular import TabularEnsemble
from kerastorch.networks._trees import Trees
from kerastorch.sklearn._tabular_linear import Array, LinearProblem, as_outputs, pointwise

_PRIORS = {Kernels: (0.45, 0.25), Trees: (0.2, 0.15)}  # Each share's mean and standard deviation.


def set_shares(
    network: TabularEnsemble, problem: LinearProblem, rows: Array, means: list[Array]
) -> None:
    """Set the shares that the held-out `rows` bear out, given each kind's `means` for them."""
    held_out, blend = replace(problem, y=problem.y[rows], weight=problem.weight[rows]), means[0]
    for one, own in zip(network._added, means[1:], strict=True):
        one.share.fill_(share := best_share(held_out, blend, own, *_PRIORS[type(one)]))
        blend = blend + share * (own - blend)


def best_share(
    problem: LinearProblem, first: Array, second: Array, usual: float, doubt: float
) -> float:
    """Return the share of `second` in a blend of two models' held-out means or probabilities.

    It is the most probable one, if it is usually within `doubt` of `usual`. The losses count as
    evidence by how well the rows agree, so that some outliers do not decide it, and a few rows do
    if one of the two is exact.
    """
    shares = np.linspace(0, 1, 21)
    losses = np.empty((len(shares), len(first)))
    for place, share in enumerate(shares):
        blend = as_outputs(problem, first + share * (second - first))
        each = pointwise(problem, blend.T[:, None], problem.y)[0][:, 0] * problem.weight.T
        losses[place] = each.sum(0)
    stakes = np.ptp(losses, 0) + 1e-100
    losses *= np.minimum(np.quantile(stakes, 0.98, method="lower") / stakes, 1)
    slopes = np.asarray(np.gradient(losses, shares, axis=0, edge_order=2))
    evidence = np.gradient(slopes.sum(1), shares).clip(0) / ((slopes**2).sum(1) + 1e-100)
    prior = ((shares - usual) / doubt) ** 2 / 2
    best = prior.argmin()
    for _ in range(10):
        best = (evidence[best] * losses.sum(1) + prior).argmin()
    return float(shares[best])
