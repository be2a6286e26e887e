"""Keras's habits in a direct call of a metric that takes the prediction first, and logits."""

import inspect
from typing import Any

import torch

from kerastorch._base.messages import warn
from kerastorch.losses._functions import sounds_swapped


def seems_swapped(first: Any, second: Any, of_classes: bool) -> bool:
    """Say whether gradients, values or the caller's names show the target to be first."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    variables = list(frame.f_locals.items()) if frame else []
    firsts, seconds = ([k for k, v in variables if v is one] or [""] for one in (first, second))
    grads = [getattr(one, "requires_grad", False) for one in (first, second)]
    swapped = grads == [False, True] or all(sounds_swapped(a, b) for a in firsts for b in seconds)
    return swapped or (of_classes and _are_whole(first) and not _are_whole(second))


def check_call(metric: Any, first: Any, second: Any, takes_logits: bool, ranks: bool) -> None:
    """Warn of Keras's order, and of probabilities where they give another number than logits."""
    name = type(metric).__name__
    advice = f"Pass logits{_FOR_PROBABILITIES.get(name, '')}."
    if seems_swapped(first, second, metric._of_classes):
        scale = f" Probabilities will not do. {advice}" if takes_logits and not ranks else ""
        warn(
            f"{name}.update_state takes (y_pred, y_true), but seems to be given the target first, "
            f"as in Keras. Swap the two, or pass them by keyword.{scale}"
        )
    elif takes_logits and _are_probabilities(first):
        shape, size = torch.as_tensor(first).shape, torch.as_tensor(second).numel()
        is_binary = shape.numel() == size and shape[1:2].numel() == 1
        if shape[1:2].numel() > 2 if ranks else is_binary:
            warn(f"{name}.update_state takes logits, but seems to be given probabilities. {advice}")


_FOR_PROBABILITIES = {
    "Accuracy": ", or use BinaryAccuracy()",
    "AUC": ", or use AUC(from_logits=False)",
    "F1": ", or use F1Score(threshold=0.5)",
    "IoU": ", or use BinaryIoU([1])",
    "Precision": ", or use Precision(thresholds=0.5)",
    "Recall": ", or use Recall(thresholds=0.5)",
}


def _are_whole(values: Any) -> bool:
    tensor = torch.as_tensor(values).detach()
    return not tensor.is_floating_point() or tensor.equal(tensor.round())


def _are_probabilities(values: Any) -> bool:
    source = getattr(values, "grad_fn", None)
    if source is not None and source.name().startswith(("Sigmoid", "Softmax")):
        return True
    if _are_whole(values):
        return False
    low, high = torch.as_tensor(values).detach().aminmax()
    # An untrained network's logits may lie between 0 and 1 too, but close together.
    return bool(low >= 0 and high <= 1 and high - low > 0.5)
