"""Reading from the graph of gradients which operation has made an output."""

from typing import Any

from torch import Tensor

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


def last_operation(output: Tensor) -> str | None:
    """Return one of `SOURCES`, or None for any other operation or with no graph."""
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(tuple(_PASSING.split())):
        node = node.next_functions[0][0]
    return None if node is None else SOURCES.get(node.name().partition("Backward")[0])
