"""Averaging gradients over workers, with `DistributedDataParallel`."""

import warnings

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def check_dense_gradients(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:
            raise ValueError(
                f"The embedding {name!r} has sparse=True, but workers average only dense "
                "gradients. Build it with sparse=False, or train on one device."
            )


class _Relay(nn.Module):
    """Holds parameters, and passes a loss through.

    DDP wraps this rather than the user's module. It then finds the parameters in use from the
    loss's graph, so a custom step may call any part of the module, any number of times.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)
        self.spare = nn.Parameter(parameters[0].new_zeros(()))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Averager:
    def __init__(self) -> None:
        self._wrapped: list[int] = []
        self._ddp: DistributedDataParallel | None = None

    def watch(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        """Return `loss`, such that its backward pass also averages the gradients."""
        if self._ddp is None or self._wrapped != list(map(id, parameters)):
            self._ddp = None  # Its hooks must be gone before the next one adds its own.
            self._ddp = DistributedDataParallel(
                _Relay(parameters), find_unused_parameters=True, init_sync=False
            )
            self._wrapped = list(map(id, parameters))
            # Autograd has laid gradients out as their parameters, but for axes of length 1, which
            # channels-last gives other strides at no cost. DDP would warn of those.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        # DDP prints a warning when it looks for unused parameters and finds none, so one is kept
        # out of the graph. With a gradient of its own, it costs no wait for the device.
        self._ddp.module.spare.backward()
        watched: Tensor = self._ddp(loss)
        return watched

    def average(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that are there already."""
        zeros = [0 * parameter.sum() for parameter in parameters if parameter.grad is not None]
        self.watch(sum(zeros[1:], zeros[0]), parameters).backward()
