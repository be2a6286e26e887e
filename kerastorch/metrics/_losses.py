"""A loss that is listed among the metrics, as in `metrics=["huber"]`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from kerastorch._devices.transfer import device_of, move
from kerastorch.losses._base import Loss
from kerastorch.losses._named import cross_entropy, line_up
from kerastorch.losses._spec import OutputSpec
from kerastorch.losses._sum import SumLoss
from kerastorch.losses._torch import TorchLoss
from kerastorch.metrics._adapters import cannot_weigh
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._sums import Floats


class LossMetric(Summed):
    direction = "min"

    def __init__(self, loss: Loss, name: str) -> None:
        super().__init__(name)
        self._loss = loss
        self._per_sample = loss.per_sample

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        loss = self._loss
        if weight is not None:
            raise cannot_weigh(self.name, "it is a loss")
        if isinstance(loss, TorchLoss):
            ignored = -100 if loss.ignore_index is None else loss.ignore_index
            spec = OutputSpec(loss.kind, loss.scale, loss.class_axis, ignored)
            if (place := device_of(loss.module)) not in (None, y_pred.device):
                move([loss.module], place or y_pred.device, y_pred.device)
        elif loss.keras and loss.scale in ("logits", "probabilities"):
            if loss.scale == "probabilities":
                y_pred = spec.values(y_pred)
            ignored = spec.ignore_index if loss.ignore_index is None else loss.ignore_index
            axis = loss.class_axis or spec.class_axis
            spec = replace(spec, scale=loss.scale, class_axis=axis, ignore_index=ignored)
        elif loss.scale is None:
            y_pred = spec.values(y_pred)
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


class Perplexity(Summed):
    """`exp` of the mean cross-entropy over all real tokens of the data.

    Example:
        >>> perplexity = Perplexity()
        >>> perplexity.update_state([[0.0, 0.0, 0.0, 0.0]], [2])
        >>> round(perplexity.result(), 4)
        4.0
    """

    direction = "min"
    _of_classes = True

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
