"""Reading from the graph of gradients which operation has made an output."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Autograd nodes that only rearrange, convert or bound their input.
_PASSING = (
    "View UnsafeView Reshape Squeeze Unsqueeze Transpose Permute Clone ToCopy Select Slice Alias "
    "TBackward Unbind Split Expand Clamp"
)
SOURCES = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "LogSoftmax": "log_softmax",
    "Addmm": "linear",
    "Mm": "linear",
    "Convolution": "linear",
    "Exp": "exp",
    "Softplus": "softplus",
    "Relu": "relu",
    "Tanh": "tanh",
}
# Nodes with a bounded result. The first kind keep that result, and the second only their input.
_RANGES = {"Relu": (0, math.inf), "Exp": (0, math.inf), "Sigmoid": (0, 1), "Tanh": (-1, 1)}
_BOUNDING: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "Softplus": lambda node, x: F.softplus(x, node._saved_beta),
    "Clamp": lambda node, x: x.clamp(node._saved_min, node._saved_max),
    "ClampMin": lambda node, x: x.clamp(min=node._saved_min),
    "ClampMax": lambda node, x: x.clamp(max=node._saved_max),
    "Hardtanh": lambda node, x: x.clamp(node._saved_min_val, node._saved_max_val),
    "Elu": lambda node, x: F.elu(x, node._saved_alpha),
    "Abs": lambda node, x: x.abs(),
}


def last_operation(output: Tensor) -> str | None:
    """Return one of `SOURCES`, or None for any other operation or with no graph."""
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(tuple(_PASSING.split())):
        node = node.next_functions[0][0]
    return None if node is None else SOURCES.get(node.name().partition("Backward")[0])


def bounds_of(output: Tensor) -> tuple[float, float]:
    """Return the range of an output that is a bounded function's, times and plus constants."""
    node: Any = output.grad_fn
    with suppress(AttributeError, RuntimeError, ValueError), torch.no_grad():
        while (name := node.name().partition("Backward")[0]) not in (*_RANGES, *_BOUNDING):
            (node,) = (one for one, _ in node.next_functions if one is not None)
        if name in _RANGES:
            values, ends = node._saved_result, torch.tensor(_RANGES[name], device="cpu")
        else:
            extremes = torch.tensor([-math.inf, 0, math.inf], device="cpu")
            values, ends = (_BOUNDING[name](node, x) for x in (node._saved_self, extremes))
        # Autograd does not keep a constant that is added, so the line is fitted to the values.
        x, y = values.cpu().double().flatten(), output.cpu().double().reshape(values.numel())
        centred = x - x.mean()
        slope = float(centred @ y / (centred @ centred)) if x.min() < x.max() else 1.0
        offset = float((y - slope * x).mean()) if x.min() < x.max() else 0.0
        if slope and torch.allclose(y, slope * x + offset, 1e-4, 1e-4):
            return float((slope * ends).min() + offset), float((slope * ends).max() + offset)
    return -math.inf, math.inf


def version_of(tensor: Tensor) -> int:
    """Return a number that changes when the tensor is written to, as far as torch tells."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)
