"""Starting the backward pass without torch's Python, which is a twentieth of a tiny step."""

from torch import Tensor

from kerastorch._devices.strategy import Parameters, Strategy
from kerastorch._fast import torch_private


class DirectBackward(Strategy):
    def backward(
        self, loss: Tensor, parameters: Parameters, others: Parameters, retain_graph: bool
    ) -> None:
        if others or not torch_private.backward(loss, retain_graph):
            super().backward(loss, parameters, others, retain_graph)
