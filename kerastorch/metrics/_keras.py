"""Keras's metric classes that are a mean over the samples, with its arguments and defaults."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kerastorch import losses
from kerastorch._base.messages import check_choice, check_count
from kerastorch.losses._keras_arguments import check_dtype
from kerastorch.losses._named import EPSILON
from kerastorch.losses._resolve import name_of
from kerastorch.losses._spec import OutputSpec, align, differ_by_a_column
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._regression import Moments, explained_shares, moments
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import above, as_table


class KerasMetric(Summed):
    """A metric with Keras's order of arguments. On its own, it takes the output as it is."""

    _alone = OutputSpec(keras=True)
    _of_keras = True

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        check_dtype(dtype)
        super().__init__(name)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        self._add_alone(y_pred, y_true, sample_weight)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Take in one batch, and return the result so far."""
        self.update_state(*arguments, **options)
        return self.result()

    def result(self) -> Any:
        return super().result() if self._sums.totals() else 0.0

    def _is_plain(self) -> bool:
        return type(self).update_state is KerasMetric.update_state

    def _finish(self, *totals: Floats) -> Any:
        return totals[0] / totals[1] if totals[1] else 0.0


def _estimates(y_pred: Tensor, spec: OutputSpec) -> Tensor:
    """Return what Keras's model would give: where the loss is a name, that has an activation."""
    return y_pred if spec.keras else spec.values(y_pred)


class _OfLoss(KerasMetric):
    direction: Literal["min", "max"] = "min"
    _class: Callable[..., losses.Loss]

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name, dtype)
        self._loss = self._class()

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        loss = self._loss
        if loss._scale == "logits":
            if spec.scale == "probabilities" and spec.kind != "regression":
                raise ValueError(
                    f"{self.name} has from_logits=True, but the loss takes probabilities. "
                    "Give both the same from_logits."
                )
        elif loss._scale == "probabilities":  # Logits would be clipped, to no purpose.
            known = spec.kind or loss._kind
            y_pred = replace(spec, kind=known, found_axis=spec.found_axis or -1).values(y_pred)
        else:
            y_pred = _estimates(y_pred, spec)
        own = replace(spec, kind=loss._kind, scale=loss._scale)
        ignored = getattr(loss, "ignore_class", None)
        if ignored is not None and y_true.shape != y_pred.shape:
            y_true = y_true.long().masked_fill(y_true.long() == ignored, spec.ignore_index)
        if loss._kind == "categorical":
            own.class_axis = spec.class_axis if getattr(loss, "axis", -1) == -1 else loss.axis  # type: ignore[assignment]
            if spec.kind != "categorical":  # No loss has checked that they are classes.
                replace(own, kind=None).labels(y_pred, y_true)
        values, kept = loss._values(y_pred, y_true, own)
        if kept is None and spec.kind == "binary" and loss._by_element:
            kept = spec.kept_flags(align(y_pred, y_true))
        return total_and_count(values if kept is None else values.where(kept, 0), weight, kept)


class MeanSquaredError(_OfLoss):
    """The mean of `(y_true - y_pred) ** 2`.

    Example:
        >>> MeanSquaredError()([[0.0], [2.0]], [[0.0], [0.0]])
        2.0
    """

    _class = losses.MeanSquaredError


class RootMeanSquaredError(_OfLoss):
    """The root of the mean squared error of the whole data."""

    _class = losses.MeanSquaredError

    def _finish(self, *totals: Floats) -> Any:
        return math.sqrt(super()._finish(*totals))


class MeanAbsoluteError(_OfLoss):
    """The mean of `abs(y_true - y_pred)`."""

    _class = losses.MeanAbsoluteError


class MeanAbsolutePercentageError(_OfLoss):
    """The mean absolute error, in percent of the target."""

    _class = losses.MeanAbsolutePercentageError


class MeanSquaredLogarithmicError(_OfLoss):
    """The mean squared error of `log(1 + value)`."""

    _class = losses.MeanSquaredLogarithmicError


class LogCoshError(_OfLoss):
    """The mean of `log(cosh(y_pred - y_true))`."""

    name, _class = "logcosh", losses.LogCosh


class Poisson(_OfLoss):
    """`losses.Poisson` of the whole data."""

    _class = losses.Poisson


class Hinge(_OfLoss):
    """`losses.Hinge` of the whole data."""

    _class = losses.Hinge


class SquaredHinge(_OfLoss):
    """`losses.SquaredHinge` of the whole data."""

    _class = losses.SquaredHinge


class CategoricalHinge(_OfLoss):
    """`losses.CategoricalHinge` of the whole data."""

    _class = losses.CategoricalHinge


class KLDivergence(_OfLoss):
    """`losses.KLDivergence` of the whole data."""

    _class = losses.KLDivergence


class CosineSimilarity(_OfLoss):
    """The mean cosine of the angle between output and target."""

    direction, _class = "max", losses.CosineSimilarity

    def __init__(self, name: str = "cosine_similarity", dtype: Any = None, axis: int = -1) -> None:
        super().__init__(name, dtype)
        self._loss = losses.CosineSimilarity(axis)

    def _finish(self, *totals: Floats) -> Any:
        return -super()._finish(*totals)


class BinaryCrossentropy(_OfLoss):
    """`losses.BinaryCrossentropy` of the whole data."""

    _class = losses.BinaryCrossentropy

    def __init__(
        self,
        name: str = "binary_crossentropy",
        dtype: Any = None,
        from_logits: bool = False,
        label_smoothing: float = 0,
    ) -> None:
        super().__init__(name, dtype)
        self._loss = losses.BinaryCrossentropy(from_logits, label_smoothing)


class CategoricalCrossentropy(_OfLoss):
    """`losses.CategoricalCrossentropy` of the whole data."""

    _class = losses.CategoricalCrossentropy

    def __init__(
        self,
        name: str = "categorical_crossentropy",
        dtype: Any = None,
        from_logits: bool = False,
        label_smoothing: float = 0,
        axis: int = -1,
    ) -> None:
        super().__init__(name, dtype)
        self._loss = losses.CategoricalCrossentropy(from_logits, label_smoothing, axis)


class SparseCategoricalCrossentropy(_OfLoss):
    """`losses.SparseCategoricalCrossentropy` of the whole data."""

    _class = losses.SparseCategoricalCrossentropy

    def __init__(
        self,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
    ) -> None:
        super().__init__(name, dtype)
        self._loss = losses.SparseCategoricalCrossentropy(from_logits, ignore_class, axis=axis)


class MeanMetricWrapper(KerasMetric):
    """The mean of `fn(y_true, y_pred, **kwargs)`, which returns one value a sample."""

    _per_sample = False

    def __init__(
        self, fn: Callable[..., Any], name: str | None = None, dtype: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(name, dtype)
        if not callable(fn):
            raise TypeError(f"fn must be a function of (y_true, y_pred), but got {fn!r}.")
        self._function, self._options = fn, kwargs

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        found = self._function(y_true, y_pred, **self._options)
        values = torch.as_tensor(found, device=y_pred.device).detach()
        if not values.ndim:
            if weight is not None:
                raise ValueError(
                    f"{name_of(self._function)} returns one number for the batch, so the weights "
                    "cannot be applied. Return one value a sample."
                )
            values = values.expand(len(y_pred))
        return total_and_count(values, weight)


class BinaryAccuracy(KerasMetric):
    """The share of outputs that are above `threshold` exactly where the target says yes."""

    direction = "max"
    _of_classes = True

    def __init__(
        self, name: str = "binary_accuracy", dtype: Any = None, threshold: float = 0.5
    ) -> None:
        super().__init__(name, dtype)
        self.threshold = float(threshold)

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        table = as_table(y_pred, y_true, weight, spec, self.name)
        return total_and_count(above(table, self.threshold) == table.truth, table.weight)


class CategoricalAccuracy(KerasMetric):
    """The share of one-hot targets whose class has the highest score."""

    direction = "max"
    _of_classes = True

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        return total_and_count(scores.argmax(1) == labels, weight, kept)


class SparseCategoricalAccuracy(CategoricalAccuracy):
    """The share of class indices that have the highest score."""


class TopKCategoricalAccuracy(KerasMetric):
    """The share of one-hot targets whose class fewer than `k` others outscore."""

    direction = "max"
    _of_classes = True

    def __init__(
        self, k: int = 5, name: str = "top_k_categorical_accuracy", dtype: Any = None
    ) -> None:
        check_count("k", k)
        super().__init__(name, dtype)
        self.k = k

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        own = scores.gather(1, (labels if kept is None else labels * kept).unsqueeze(1))
        hits = ((scores > own).sum(1) < self.k) & ~own.squeeze(1).isnan()
        return total_and_count(hits, weight, kept)


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """The same for class indices. With `from_sorted_ids`, the output is ids, the best first."""

    def __init__(
        self,
        k: int = 5,
        name: str = "sparse_top_k_categorical_accuracy",
        dtype: Any = None,
        from_sorted_ids: bool = False,
    ) -> None:
        super().__init__(k, name, dtype)
        self.from_sorted_ids = from_sorted_ids

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if not self.from_sorted_ids:
            return super()._statistics(y_pred, y_true, weight, spec)
        labels = align(y_pred[..., 0], y_true)
        hits = (y_pred[..., : self.k] == labels.unsqueeze(-1)).any(-1)
        return total_and_count(hits, weight, spec.kept(labels))


class _Correlation(KerasMetric):
    direction = "max"

    def __init__(self, name: str | None = None, dtype: Any = None, axis: int = -1) -> None:
        super().__init__(name, dtype)
        self.axis = axis
        self._per_sample = axis != 0

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_pred, y_true = _estimates(y_pred, spec), align(y_pred, y_true).to(y_pred.dtype)
        if self.axis != 0 and y_pred.shape[self.axis] == 1:
            raise ValueError(
                f"{self.name} correlates along axis {self.axis}, but the output has shape "
                f"{tuple(y_pred.shape)}. To correlate over the data, pass scipy.stats.pearsonr."
            )
        means = [one.mean(self.axis, keepdim=True) for one in (y_pred, y_true)]
        a, b = y_pred - means[0], y_true - means[1]
        covariance, first, second = (one.mean(self.axis) for one in (a * b, a * a, b * b))
        gap = (means[0] - means[1]).squeeze(self.axis)
        return total_and_count(covariance / self._scale(first, second, gap), weight)

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        raise NotImplementedError


class PearsonCorrelation(_Correlation):
    """The mean of each sample's correlation between output and target, along `axis`."""

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        return first.sqrt() * second.sqrt()


class ConcordanceCorrelation(_Correlation):
    """As `PearsonCorrelation`, but a shift or a change of scale lowers it too."""

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        return (first + second + gap.square() + EPSILON) / 2


class R2Score(KerasMetric):
    """The share of the target's variance that is explained. `num_regressors` adjusts it."""

    direction = "max"
    _sums_class = Moments

    def __init__(
        self,
        class_aggregation: str | None = "uniform_average",
        num_regressors: int = 0,
        name: str = "r2_score",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype)
        choices = ["uniform_average", "variance_weighted_average", None]
        check_choice("class_aggregation", class_aggregation, choices)
        check_count("num_regressors", num_regressors, 0)
        self.class_aggregation, self.num_regressors = class_aggregation, num_regressors
        self._several = class_aggregation is None

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        rows = (
            len(y_pred) if weight is None else (weight != 0).reshape(len(weight), -1).any(1).sum()
        )
        return moments(_estimates(y_pred, spec), y_true, weight), rows

    def _finish(self, *totals: Floats) -> Any:
        (shares, variances), rows = explained_shares(totals[0]), totals[1]
        if 0 < self.num_regressors < rows - 1:  # With fewer rows, Keras too leaves it as it is.
            shares = 1 - (1 - shares) * (rows - 1) / (rows - self.num_regressors - 1)
        if self.class_aggregation is None:
            return shares
        by_variance = self.class_aggregation != "uniform_average" and variances.any()
        return np.average(shares, weights=variances if by_variance else None)
