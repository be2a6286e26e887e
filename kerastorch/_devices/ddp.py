"""Several workers that each hold the whole model, through `DistributedDataParallel`."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kerastorch._base.random import draw_seed, get_random_state, set_random_seed, set_random_state
from kerastorch._devices import shards
from kerastorch._devices.strategy import Strategy


class DataParallel(Strategy):
    def check(self, module: nn.Module) -> None:
        for name, part in module.named_modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:
                raise ValueError(
                    f"The embedding {name!r} has sparse=True, but workers average only dense "
                    "gradients. Build it with sparse=False, or train on one device."
                )

    def synchronize(self, modules: Iterable[nn.Module], parameters: bool = True) -> None:
        for module in modules:
            tensors = [*(module.parameters() if parameters else ()), *module.buffers()]
            self.workers.copy_from_rank_zero([one for one in tensors if not shards.is_shard(one)])

    @contextmanager
    def separate_random_numbers(self) -> Iterator[None]:
        workers, device = self.workers, self.device
        alike = len(set(workers.gather(torch.get_rng_state().numpy().tobytes()))) == 1
        if alike and workers.rank > 0:
            set_random_seed(draw_seed() + workers.rank)
        yield
        if alike:  # The rest of the script may count on their being alike.
            set_random_state(workers.from_rank_zero(get_random_state(device)), device)

    def new_averager(self) -> "_Averager":
        return _Averager()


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


class _Averager:
    def __init__(self) -> None:
        self._wrapped: list[int] = []
        self._ddp: DistributedDataParallel | None = None

    def watch(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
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
        zeros = [0 * parameter.sum() for parameter in parameters if parameter.grad is not None]
        self.watch(sum(zeros[1:], zeros[0]), parameters).backward()
