"""A loss that is listed among the metrics, as in `metrics=["huber"]`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from kerastorch._reading import Reading
from kerastorch.losses._base import Loss
from kerastorch.losses._resolve import find_loss, known_loss, resolve_loss
from kerastorch.losses._torch import TorchLoss
from kerastorch.metrics._adapters import cannot_weigh, name_of
from kerastorch.metrics._base import Metric, Summed
from kerastorch.metrics._resolve import find_metric, resolve_metric


class LossMetric(Summed):
    direction = "min"

    def __init__(self, loss: Loss, name: str) -> None:
        super().__init__(name)
        self._loss = loss

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, reading: Reading) -> Any:
        loss = self._loss
        if weight is not None:
            raise cannot_weigh(self.name, "it is a loss")
        if isinstance(loss, TorchLoss):
            ignored = -100 if loss.ignore_index is None else loss.ignore_index
            reading = Reading(loss.kind, loss.scale, loss.class_axis, ignored)
            if any(buffer.device != y_pred.device for buffer in loss.module.buffers()):
                loss.module.to(y_pred.device)
        elif loss.scale is None:
            y_pred = reading.values(y_pred)
        elif loss.scale != "margins" and reading.scale in (None, "margins"):
            raise reading.scale_unknown(self.name)
        # What the output means still comes from the loss that is trained on.
        reading = replace(reading, kind=loss.kind or reading.kind)
        value, extent, summed = loss.term(y_pred, y_true, None, reading, len(y_pred))
        return value if summed else value * extent, extent


def resolve_metric_or_loss(given: Any) -> Metric:
    if isinstance(given, str):
        if find_metric(given) is None and find_loss(given) is not None:
            return LossMetric(resolve_loss(given), given)
    elif (loss := known_loss(given)) is not None and not loss.takes_trees:
        return LossMetric(loss, name_of(given))
    return resolve_metric(given)
