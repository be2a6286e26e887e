"""Detectors in torchvision's style, which give losses in training and detections otherwise."""

import inspect
from typing import Any

from kerastorch._data.samples import is_images, is_records
from kerastorch._families.plain import Arguments, Family, Pass


def is_detector(signature: inspect.Signature) -> bool:
    """Say whether this is a detector's `forward(images, targets=None)`."""
    if list(signature.parameters)[1:2] != ["targets"]:
        return False
    first, targets, *_ = signature.parameters.values()
    is_list = "list[" in str(first.annotation).lower()
    return is_list or (first.name == "images" and targets.default is None)


class Detector(Family):
    takes_samples = True

    def bind(self, x: Any, labels: Any = None) -> Arguments:
        if is_images(x) or is_records(labels):
            return ((x,) if labels is None else (x, labels)), {}
        return super().bind(x, labels)

    def labels_for(self, x: Any, y: Any, purpose: Pass) -> Any:
        if purpose.module_loss and is_records(y):
            return y if purpose.training else None
        return super().labels_for(x, y, purpose)

    def has_loss(self, purpose: Pass, y_pred: Any = None) -> bool:
        detects = purpose.module_loss and not purpose.training
        return not (detects and (y_pred is None or is_records(y_pred)))

    def has_scores(self, purpose: Pass, y: Any) -> bool:
        return not (purpose.module_loss and purpose.training and is_records(y))
