"""One of the module's outputs, with its target and its loss."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.tree import describe, map_tensors, with_batch_axis
from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._base import Loss, Term
from kerastorch.losses._resolve import OwnLoss, own_loss_of
from kerastorch.losses._spec import OutputSpec


def _entry(tree: Any, name: str, what: str) -> Any:
    if isinstance(tree, Mapping):
        if name in tree:
            return tree[name]
    elif isinstance(tree, tuple | list) and (numbered := re.fullmatch(r"output_(\d+)", name)):
        if 0 < int(numbered[1]) <= len(tree):
            return tree[int(numbered[1]) - 1]
    elif not isinstance(tree, Tensor) and hasattr(tree, name):
        return getattr(tree, name)
    raise ValueError(
        f"compile() names the output {name!r}, but {what} is {describe(tree)}. Use dicts with the "
        "same keys for the outputs, the targets and the losses, or tuples and a list in one order."
    )


def _predicts_next_token(loss: Any, logits: Tensor, labels: Tensor) -> bool | None:
    """Say whether `loss` compares each step with the next label. `None` if it cannot tell yet."""
    if not isinstance(loss, Tensor) or labels.max() >= logits.shape[2]:
        return False
    labels = labels.long().masked_fill(labels < 0, -100)
    with torch.no_grad():
        same, shifted = (
            abs(F.cross_entropy(scores.flatten(0, 1), target.flatten()).item() - loss.item())
            for scores, target in ((logits, labels), (logits[:, :-1], labels[:, 1:]))
        )
    if math.isnan(same + shifted) or same == shifted:
        return None
    return shifted < min(same, 1e-4 * loss.item())


@dataclass
class Head:
    name: str | None  # None for the whole output.
    loss: Loss | None
    spec: OutputSpec
    weight: float = 1.0
    guessing: bool = True  # from_logits was left unset for this output.
    checked: bool = False  # The output has been seen not to come from a softmax.
    bounds: tuple[float, float, bool] | None = None  # Least and greatest target; whole numbers.
    next_token: bool | None = None  # The module's own loss shifts the labels, as a GPT's does.

    def output(self, y_pred: Any) -> Any:
        if self.name is not None:
            y_pred = _entry(y_pred, self.name, "the module's output")
        if isinstance(y_pred, Tensor):
            return y_pred
        if isinstance(y_pred, Mapping):
            return y_pred.get("logits", y_pred)
        return getattr(y_pred, "logits", y_pred)

    def target(self, y: Any, what: str = "y") -> Any:
        """A single array serves every output."""
        if self.name is None or y is None or isinstance(y, Tensor):
            return y
        if what != "y" and isinstance(y, Mapping):
            return y.get(self.name)
        return _entry(y, self.name, what)

    def pick(self, y_pred: Any, y: Any, weight: Any, size: int) -> tuple[Any, Any, Any]:
        output = map_tensors(at_least_float32, self.output(y_pred))
        if size == 1 and isinstance(output, Tensor):
            output = with_batch_axis(output, size)
        if self.name is not None:
            y, weight = self.target(y), self.target(weight, "sample_weight")
        elif isinstance(self.loss, OwnLoss) and not isinstance(y_pred, Tensor):
            output, y = self._as_own_loss_reads(y_pred, output, y)
        if weight is not None and not isinstance(weight, Tensor):
            raise TypeError(f"sample_weight must be one array, but got {describe(weight)}.")
        return output, y, weight

    def _as_own_loss_reads(self, y_pred: Any, logits: Any, y: Any) -> tuple[Any, Any]:
        """Line an output's `logits` entry up with the labels, for the metrics."""
        if not isinstance(logits, Tensor) or not isinstance(y, Tensor):
            return logits, y
        if self.spec.scale is None:
            self.spec.scale = "logits"
        if logits.ndim != 3 or y.shape != logits.shape[:2] or y.is_floating_point():
            return logits, y
        if self.next_token is None:
            self.next_token = _predicts_next_token(own_loss_of(y_pred), logits, y)
        if not self.next_token:
            return logits, y
        return logits, F.pad(y[:, 1:], (0, 1), value=self.spec.ignore_index)

    def term(self, y_pred: Any, y: Any, weight: Any, size: int) -> Term:
        loss = self.loss
        assert loss is not None
        if isinstance(loss, OwnLoss):
            output = y_pred
        else:
            output, y, weight = self.pick(y_pred, y, weight, size)
        if not loss.takes_trees:
            loss.check_tensors(output, y)
        return loss.term(output, y, weight, self.spec, size)
