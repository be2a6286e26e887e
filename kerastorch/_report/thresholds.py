"""The cut between no and yes at which a score is best."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kerastorch._base.messages import look_up
from kerastorch._report.outputs import Array, sklearn_metrics

# Of the weights of true and false positives, and of false and true negatives.
_FORMULAS: dict[str, Callable[[Array, Array, Array, Array], Any]] = {
    "f1": lambda tp, fp, fn, tn: 2 * tp / (2 * tp + fp + fn),
    "accuracy": lambda tp, fp, fn, tn: (tp + tn) / (tp + fp + fn + tn),
    "balanced_accuracy": lambda tp, fp, fn, tn: (tp / (tp + fn) + tn / (tn + fp)) / 2,
    "mcc": lambda tp, fp, fn, tn: (
        (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    ),
    "iou": lambda tp, fp, fn, tn: tp / (tp + fp + fn),
    "precision": lambda tp, fp, fn, tn: tp / (tp + fp),
    "recall": lambda tp, fp, fn, tn: tp / (tp + fn),
}
_MOST_CALLS = 256


def best_threshold(true: Array, score: Array, weight: Array, metric: Any, usual: float) -> float:
    """Of several that are as good, return the nearest to `usual`."""
    curve = sklearn_metrics().roc_curve(true, score, sample_weight=weight, drop_intermediate=False)
    false_rate, true_rate, levels = curve
    # Midway between two scores, so that neither rounding nor > for >= moves a row across.
    ends = [1.0, 0.0] if usual else [levels[1] + 1, levels[-1] - 1]
    levels = np.r_[ends[0], levels[1:], ends[1]]
    cuts = (levels[:-1] + levels[1:]) / 2
    if isinstance(metric, str):
        yes, no = weight[true].sum(), weight[~true].sum()
        counts = true_rate * yes, false_rate * no, (1 - true_rate) * yes, (1 - false_rate) * no
        with np.errstate(invalid="ignore", divide="ignore"):
            values = look_up("metric for a threshold", metric, _FORMULAS)(*counts)
        return float(cuts[_best(values, cuts, usual)])
    options = {} if (weight == 1).all() else {"sample_weight": weight}
    is_cost = getattr(metric, "__name__", "").endswith(("_loss", "_error"))
    sign = -1 if is_cost or getattr(metric, "direction", None) == "min" else 1
    cuts = cuts[1:]  # With no positive at all, scikit-learn's functions warn.
    while True:  # An even spread of the cuts, and then those round the best of them.
        stride = -(-len(cuts) // _MOST_CALLS)
        tried = cuts[::stride]
        values = [metric(true.astype(int), (score > cut).astype(int), **options) for cut in tried]
        best = _best(sign * np.array(values, float), tried, usual) * stride
        if stride == 1:
            return float(cuts[best])
        cuts = cuts[max(0, best - stride) : best + stride + 1]


def _best(values: Array, cuts: Array, usual: float) -> int:
    is_best = np.isclose(values, np.nanmax(values), rtol=1e-12, atol=0)
    return int(np.where(is_best, np.abs(cuts - usual), np.inf).argmin())
