"""Noticing NaN in an output. A comparison or an argmax would turn it into a plausible label."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.tree import leaves
from kerastorch.losses._spec import OutputSpec, align


def nan_probes(output: Any, target: Any, spec: OutputSpec) -> list[Tensor]:
    """Return scalars, one of which is NaN if the output is at a position that is not padding.

    Nothing is read from the device.
    """
    is_usual = type(output) is Tensor and output.dtype is torch.float32 and not spec.may_ignore
    if is_usual and spec.kind == "categorical" and output.ndim == 2 and output.numel():
        return [output.max()]  # No row is padding. It is the most common batch, so it comes first.
    if not isinstance(output, Tensor):
        tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]
        return [probe for one in tensors for probe in nan_probes(one, None, spec)]
    if output.is_complex():
        output = output.abs()
    if not output.is_floating_point() or not output.numel():
        return []
    if isinstance(target, Tensor) and spec.kind != "regression":
        output = _without_padding(output, target, spec)
    return [output.max()]  # Unlike a sum, it is not NaN where infinities of both signs meet.


def _without_padding(output: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    """Attention gives NaN where everything is masked, which harms neither loss nor metrics."""
    try:
        if spec.kind == "categorical" or target.numel() < output.numel():
            is_labels = target.shape != output.shape
            if not (spec.may_ignore if is_labels else output.ndim > 2):
                return output  # The usual batch has no padding, and costs one operator.
            # The copy keeps what it finds out about the class axis from reaching the loss.
            scores, target = (spec if spec.kind else replace(spec)).classes(output, target)
            kept = spec.kept(target) if is_labels else spec.kept_rows(target)
            return output if kept is None else scores.amax(1).where(kept, 0)
        kept = spec.kept_flags(align(output, target))
    except ValueError:  # A user's function may take a target of any shape.
        return output
    return output if kept is None else output.where(kept, 0)


def finite(scores: NDArray[Any]) -> NDArray[Any]:
    """Return scores in the same order that scikit-learn takes: it subtracts them."""
    limit = np.finfo(scores.dtype).max / 2
    return scores.clip(-limit, limit)
