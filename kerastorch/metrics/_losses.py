"""Losses as metrics: `metrics=["huber"]`, and the metric classes that have a loss's formula."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from kerastorch import losses
from kerastorch._devices.transfer import device_of, move
from kerastorch.losses._base import LossAdapter
from kerastorch.losses._classification import cross_entropy
from kerastorch.losses._loss import line_up
from kerastorch.losses._spec import OutputSpec, align
from kerastorch.losses._sum import SumLoss
from kerastorch.losses._torch import TorchLoss
from kerastorch.metrics._adapters import cannot_weigh
from kerastorch.metrics._arguments import logit_args, metric_args
from kerastorch.metrics._base import SumMetric, estimates, total_and_count
from kerastorch.metrics._sums import Floats


class LossMetric(SumMetric):
    direction, _empty = "min", math.nan

    def __init__(self, loss: LossAdapter, name: str) -> None:
        super().__init__(name)
        self._loss = loss
        self._per_sample = loss.per_sample

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        loss = self._loss
        if weight is not None:
            raise cannot_weigh(self.name, "it is a loss")
        if isinstance(loss, TorchLoss):
            y_pred = estimates(y_pred, spec, self.name) if spec.quantiles else y_pred
            ignored = -100 if loss.ignore_index is None else loss.ignore_index
            spec = OutputSpec(
                loss.kind, loss.scale, loss.class_axis, ignored, skips_nan=spec.skips_nan
            )
            if (place := device_of(loss.module)) not in (None, y_pred.device):
                move([loss.module], place or y_pred.device, y_pred.device)
        elif loss.fixed_scale and loss.scale in ("logits", "probabilities"):
            if loss.scale == "probabilities":
                y_pred = spec.values(y_pred)
            ignored = spec.ignore_index if loss.ignore_index is None else loss.ignore_index
            axis = loss.class_axis or spec.class_axis
            spec = replace(spec, scale=loss.scale, class_axis=axis, ignore_index=ignored)
        elif loss.scale is None:
            y_pred = y_pred if loss.quantiles else estimates(y_pred, spec, self.name)
        elif loss.scale != "margins" and spec.scale in (None, "margins"):
            raise spec.scale_unknown(self.name)
        # What the output means still comes from the loss that is trained on.
        spec = replace(spec, kind=loss.kind or spec.kind)
        arguments = (y_pred, y_true, None, spec, len(y_pred))
        terms = (
            loss.terms(*arguments).values()
            if isinstance(loss, SumLoss)
            else [loss.term(*arguments)]
        )
        pairs = ((value if summed else value * count, count) for value, count, summed in terms)
        return tuple(one for pair in pairs for one in pair)

    def _finish(self, *totals: Floats) -> Any:
        weights = self._loss.weights.values() if isinstance(self._loss, SumLoss) else [1]
        parts = zip(weights, totals[::2], totals[1::2], strict=True)
        return sum(weight * total / count if count else math.nan for weight, total, count in parts)


@metric_args
@logit_args
class Perplexity(SumMetric):
    """The perplexity of a language model, which is `exp` of its mean cross-entropy.

    The mean is over all tokens of the pass that are not padding.

    Example:
        >>> from kerastorch.metrics import Perplexity
        >>> round(Perplexity()([2], [[0.0, 0.0, 0.0, 0.0]]), 4)
        4.0
    """

    direction = "min"
    _of_classes, _assumed, _empty = True, "logits", math.nan

    def __init__(self, name: str | None = None, *, from_logits: bool | None = None) -> None:
        super().__init__(name)
        self._set_from_logits(from_logits)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return True

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if spec.scale not in ("logits", "log_probabilities", "probabilities"):
            raise spec.scale_unknown(self.name)
        if spec.kind != "categorical":
            spec.labels(y_pred, y_true)  # No loss has checked that they are classes.
            spec = replace(spec, kind="categorical")
        scores, target, kept = line_up(y_pred, y_true, spec)
        values = cross_entropy(scores, target, spec)
        return total_and_count(values if kept is None else values.where(kept, 0), weight, kept)

    def _finish(self, *totals: Floats) -> Any:
        with np.errstate(over="ignore"):
            return np.exp(super()._finish(*totals))


class _OfLoss(SumMetric):
    direction: Literal["min", "max"] = "min"
    _class: Callable[..., losses.Loss]

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name, dtype)
        self._loss = self._class()

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return self._loss._scale == "probabilities"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        loss = self._loss
        if loss._scale == "logits":
            if spec.scale == "probabilities" and spec.kind != "regression":
                raise ValueError(
                    f"{self.name} has from_logits=True, but the loss takes probabilities. "
                    "Give both the same from_logits."
                )
        elif loss._scale == "probabilities":  # Logits would be clipped, to no purpose.
            known = loss._kind if spec.kind in (None, "regression") else spec.kind
            y_pred = replace(spec, kind=known, found_axis=spec.found_axis or -1).values(y_pred)
        elif loss._scale != "margins":
            y_pred = estimates(y_pred, spec, self.name)
        read = replace(spec, kind=loss._kind, scale=loss._scale)
        ignored = getattr(loss, "ignore_class", None)
        if ignored is not None and y_true.shape != y_pred.shape:
            y_true = y_true if spec.can_miss(y_true) else y_true.long()
            y_true = y_true.masked_fill(y_true == ignored, spec.ignore_index)
        if loss._kind == "categorical":
            read.class_axis = spec.class_axis if getattr(loss, "axis", -1) == -1 else loss.axis  # type: ignore[assignment]
            if spec.kind != "categorical":  # No loss has checked that they are classes.
                replace(read, kind=None).labels(y_pred, y_true)
        values, kept = loss._values(y_pred, y_true, read)
        if spec.kind == "binary" and loss._by_element:
            kept = spec.kept_flags(align(y_pred, y_true))
        return total_and_count(values if kept is None else values.where(kept, 0), weight, kept)


@metric_args
class MeanSquaredLogarithmicError(_OfLoss):
    """The mean of `(log(1 + y_true) - log(1 + y_pred)) ** 2`."""

    _class = losses.MeanSquaredLogarithmicError


@metric_args
class LogCoshError(_OfLoss):
    """The mean of `log(cosh(y_pred - y_true))`.

    Args:
        name: The key in the logs. The default is "logcosh".
    """

    name, _class = "logcosh", losses.LogCosh


@metric_args
class Poisson(_OfLoss):
    """The Poisson loss as a metric, which is the mean of `rate - y_true * log(rate)`."""

    _class = losses.Poisson


@metric_args
class Hinge(_OfLoss):
    """The hinge loss as a metric. See `kerastorch.losses.Hinge`."""

    _class = losses.Hinge


@metric_args
class SquaredHinge(_OfLoss):
    """The squared hinge loss as a metric. See `kerastorch.losses.SquaredHinge`."""

    _class = losses.SquaredHinge


@metric_args
class CategoricalHinge(_OfLoss):
    """The hinge loss for several classes as a metric. See `kerastorch.losses.CategoricalHinge`."""

    _class = losses.CategoricalHinge


@metric_args
class KLDivergence(_OfLoss):
    """The mean Kullback-Leibler divergence between the target and the predicted distributions."""

    _class, _of_classes = losses.KLDivergence, True

    def __init__(
        self, name: str | None = None, dtype: Any = None, *, from_logits: bool | None = None
    ) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)


@metric_args
class BinaryCrossentropy(_OfLoss):
    """The mean cross-entropy for binary and multi-label targets.

    Args:
        label_smoothing: A number from 0 to 1. Each target moves that fraction of the way to 0.5.
    """

    _class, _of_classes = losses.BinaryCrossentropy, True

    def __init__(
        self,
        name: str = "binary_crossentropy",
        dtype: Any = None,
        from_logits: bool = False,
        label_smoothing: float = 0,
    ) -> None:
        super().__init__(name, dtype)
        self._loss = losses.BinaryCrossentropy(from_logits, label_smoothing)


@metric_args
class CategoricalCrossentropy(_OfLoss):
    """The mean cross-entropy for several classes, with one-hot or soft targets."""

    _class, _of_classes = losses.CategoricalCrossentropy, True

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


@metric_args
class SparseCategoricalCrossentropy(_OfLoss):
    """The mean cross-entropy for several classes, with class indices as the targets."""

    _class, _of_classes = losses.SparseCategoricalCrossentropy, True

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
