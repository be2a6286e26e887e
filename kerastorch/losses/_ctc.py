"""Connectionist temporal classification, and the labels that are too long for it."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch.losses._arguments import loss_args
from kerastorch.losses._loss import MEAN, Loss, Reduction, Values
from kerastorch.losses._spec import OutputSpec

_FIX = "Its loss is infinite. Drop or shorten that label, or let the module give more frames."


@loss_args
class CTC(Loss):
    """The connectionist temporal classification loss, for speech and handwriting recognition.

    `y_pred` holds logits of shape `(batch, frames, classes)`, and `y_true` holds labels of shape
    `(batch, length)`. Class 0 is the blank and also pads the labels, so number the symbols from 1.

    A label needs one frame for each symbol, and one more between two equal symbols. A label that is
    too long is an error that names its row. In training, the same holds for your own function or
    module if it calls PyTorch's CTC loss.
    """

    def __init__(self, reduction: Reduction = MEAN, name: str = "ctc", dtype: Any = None) -> None:
        super().__init__(name, reduction, dtype)

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        if y_pred.ndim != 3 or y_true.ndim != 2:
            raise ValueError(
                "CTC takes logits of shape (N, T, classes) and labels of shape (N, length), but "
                f"got {tuple(y_pred.shape)} and {tuple(y_true.shape)}."
            )
        # Torch's kernel reads outside the logits for a label that they lack.
        labels, (rows, frames, classes) = y_true.long().cpu(), y_pred.shape
        labels = labels.masked_fill(labels == spec.ignore_index, 0)
        if len(bad := labels[(labels < 0) | (labels >= classes)]):
            raise ValueError(
                f"The targets hold the label {bad[0]}, but the module gives {classes} scores a "
                f"step. Number the labels from 1 to {classes - 1}, and pad with 0."
            )
        check_lengths([labels], frames, spec, "the batch")
        log_p, lengths = y_pred.log_softmax(2).transpose(0, 1), (labels != 0).sum(1).tolist()
        if torch.are_deterministic_algorithms_enabled():  # CUDA's backward pass is not.
            log_p = log_p.cpu()
        labels = labels.to(log_p.device)
        values = F.ctc_loss(log_p, labels, [frames] * rows, lengths, reduction="none")  # type: ignore[arg-type]
        return values.to(y_pred.device), None


def check_lengths(blocks: Iterable[Tensor], frames: int, spec: OutputSpec, where: str) -> None:
    """Refuse a label that no path through the frames can spell."""
    start = 0
    for labels in blocks:
        real = (labels != 0) & (labels.long() != spec.ignore_index)
        # A symbol that repeats needs a blank in between.
        needed = real.sum(1) + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
        if len(rows := (needed > frames).nonzero()):
            row = int(rows[0])
            raise ValueError(
                f"The label in row {start + row} of {where}, {labels[row][real[row]].tolist()}, "
                f"needs {needed[row]} frames under CTC, but the module gives {frames}. {_FIX}"
            )
        start += len(labels)


def check_torch_ctc(loss: Tensor) -> bool:
    """Say whether a user's loss comes from torch's CTC, and refuse it if that is infinite."""
    waiting: deque[Any] = deque([loss.grad_fn])
    for _ in range(100):  # It is among the last operations, or it is not a part of the loss.
        if not waiting:
            break
        node = waiting.popleft()
        if "CtcLoss" not in node.name():
            waiting.extend(one for one, _ in node.next_functions if one is not None)
            continue
        by_row = getattr(node, "_saved_result0", None) if torch.isinf(loss) else None
        if by_row is not None and len(rows := by_row.isinf().nonzero()):
            raise ValueError(
                f"The label in row {int(rows[0])} of the batch is too long for its frames under "
                f"CTC. {_FIX} To skip such rows, give torch's CTC zero_infinity=True, which "
                "Hugging Face calls ctc_zero_infinity."
            )
        return True
    return False
