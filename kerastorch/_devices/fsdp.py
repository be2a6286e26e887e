"""Several workers that each hold a slice of every weight, through `fully_shard`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._devices import shards
from kerastorch._devices.blocks import check_shardable
from kerastorch._devices.ddp import DataParallel
from kerastorch._devices.precision import PrecisionPolicy
from kerastorch._devices.strategy import Parameters, Strategy
from kerastorch._devices.units import Units
from kerastorch._devices.workers import Workers


def strategy_for(
    device: torch.device, precision: str, workers: Workers, module: nn.Module
) -> Strategy:
    if shards.is_sharded(module):
        check_layout(module, device, workers)
        units = Units.of(module, device, workers)
        return Sharded(device, PrecisionPolicy(precision, device, module), workers, units)
    kind = Strategy if workers.count == 1 else DataParallel
    return kind(device, PrecisionPolicy(precision, device, module), workers)


def check_layout(module: nn.Module, device: torch.device, workers: Workers) -> None:
    """Refuse shards that are not spread over just these workers and devices."""
    parameter: Any
    for name, parameter in module.named_parameters() if shards.in_group() else ():
        if not shards.is_shard(parameter):
            continue
        mesh = parameter.device_mesh
        if mesh.device_type != device.type or parameter.device != device:
            raise ValueError(
                f"{name!r} is sharded on {parameter.device}, and cannot move to {device}. Pass "
                f"device={parameter.device.type!r}, or save the model and load it there."
            )
        if tuple(mesh.shape) != (workers.count,):
            raise ValueError(
                f"{name!r} is sharded over a mesh of the shape {tuple(mesh.shape)}, but must be "
                f"sharded over all {workers.count} workers. Call fully_shard with no mesh."
            )


@dataclass(frozen=True)
class Sharded(DataParallel):
    """Every backward pass averages the workers' gradients, so they must weigh losses alike."""

    units: Units = None  # type: ignore[assignment]

    def for_callback(self) -> Strategy:
        self.meet("run the model")
        return self

    def meet(self, call: str) -> None:
        if any(other != call for other in self.workers.gather(call)):
            raise RuntimeError(
                f"Only some workers asked to {call}, but each holds just a part of a sharded "
                "model. Make the call on every worker, with no test of worker_rank."
            )

    def check(self, module: nn.Module) -> None:
        super().check(module)
        check_shardable(module)

    def gathered(self, values: Callable[[], Any]) -> AbstractContextManager[None]:
        self.meet("gather the weights")
        return shards.gathered(values(), keeps=self.workers.rank == 0)

    def new_averager(self) -> Any:
        return None if self.workers.count == 1 else _AlreadyAveraged()

    def common(self, counts: list[Any]) -> list[Any]:
        own = [torch.as_tensor(one, dtype=torch.float64, device=self.device) for one in counts]
        means = self.workers.add(torch.stack(own)) / self.workers.count
        return list(means.float())  # Any will do, so long as all use the same.

    def backward(
        self, loss: Tensor, parameters: Parameters, others: Parameters, retain_graph: bool
    ) -> None:
        # `inputs=` would find nothing: the graph holds FSDP's whole copies, and not the shards.
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        earlier = {id(parameter): parameter.grad for parameter in trainable}
        for parameter in trainable:
            if not shards.is_shard(parameter):  # Only what this pass adds is to be averaged.
                parameter.grad = None
        self.units.used.clear()
        with _gradients_set_aside(others):
            loss.backward(retain_graph=retain_graph)
        self.units.reshard()  # A copy that this pass did not reach would outlast the update.
        self._settle(trainable, earlier)

    def gradients(self, loss: Tensor, parameters: Parameters, others: Parameters) -> Sequence[Any]:
        with _gradients_set_aside(parameters):
            self.backward(loss, parameters, others, retain_graph=True)
            return [parameter.grad for parameter in parameters]

    def _has_gradient(self, parameter: nn.Parameter) -> bool:
        """Return whether this worker has computed a gradient for the parameter."""
        if not shards.is_shard(parameter):
            return parameter.grad is not None
        if id(parameter) in self.units.used:
            return True
        # FSDP fills in zeros. Anything else is from a regularizer, or from an earlier batch.
        return parameter.grad is not None and bool(shards.local(parameter.grad).any())

    def _settle(self, parameters: Parameters, earlier: dict[int, Tensor | None]) -> None:
        """Average the plain parameters' gradients, and drop those that no worker has computed."""
        count, own = self.workers.count, [int(self._has_gradient(one)) for one in parameters]
        votes = self.workers.add(torch.tensor(own, device=self.device)).tolist()
        plain: dict[torch.dtype, Parameters] = {}
        for parameter, workers in zip(parameters, votes, strict=True):
            if not workers:
                parameter.grad = earlier[id(parameter)]
            elif not shards.is_shard(parameter):
                plain.setdefault(parameter.dtype, []).append(parameter)
            elif parameter.grad is None:
                raise RuntimeError(
                    "FSDP found no tensor in the module's output, and so gathered no gradients. "
                    "Return tensors, or tuples, lists, dicts or dataclasses of them."
                )
        for group in plain.values():
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in group]
            mean = self.workers.add(torch.cat([one.flatten() for one in parts])) / count
            for parameter, part in zip(group, mean.split([p.numel() for p in group]), strict=True):
                gradient, before = torch.empty_like(parameter), earlier[id(parameter)]
                gradient.copy_(part.view(parameter.shape))
                parameter.grad = gradient if before is None else before.add_(gradient)


@contextmanager
def _gradients_set_aside(parameters: Parameters) -> Iterator[None]:
    held = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, held, strict=True):
            parameter.grad = gradient


class _AlreadyAveraged:
    def watch(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        return loss

    def average(self, parameters: list[nn.Parameter]) -> None:
        pass
