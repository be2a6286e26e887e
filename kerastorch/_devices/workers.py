"""The processes that train one model together, and what they tell each other."""

import atexit
import gc
import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kerastorch._devices.device import capabilities

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Workers:
    """This process's place in a run. Every worker must make each call, in the same order."""

    rank: int = 0
    count: int = 1

    def gather(self, value: T) -> list[T]:
        """Return every worker's `value`, by rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_rank_zero(self, value: T) -> T:
        """Return worker 0's `value`."""
        if self.count == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over the workers, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else any(self.gather(flag))

    def copy_from_rank_zero(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                continue
            # An expanded tensor repeats its memory, and can be written only where it does not.
            own = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
            dense = own.contiguous()
            dist.broadcast(dense, src=0)
            if dense is not own:
                own.copy_(dense)

    def share(self, rows: int, least: int = 1) -> slice | None:
        """Return this worker's part of a batch, or `None` if there are too few rows to go round.

        No part has fewer than `least` rows, unless the batch has.
        """
        busy = max(1, min(self.count, rows // least))
        if self.rank >= busy:
            return None
        return slice(rows * self.rank // busy, rows * (self.rank + 1) // busy)


ONE_PROCESS = Workers()


def local_rank() -> int | None:
    """Return this process's number on its machine if it is one of several workers."""
    joined = dist.is_available() and dist.is_initialized()
    count = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    if count == 1 or not (joined or "LOCAL_RANK" in os.environ):
        return None
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else dist.get_rank()


def join(device: torch.device, **meeting: Any) -> Workers:
    """Meet the other workers: those of `meeting`, of torchrun, or of the user's own group."""
    if not meeting and local_rank() is None:
        return ONE_PROCESS
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        if (backend := capabilities(device).worker_backend) is None:
            raise ValueError(f"Torch's workers cannot train on {device}. Pass device='cpu'.")
        # Imported later, as DDP would, it keeps the group in default arguments, and `leave` could
        # not end the group's threads.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group(backend, **meeting)
        atexit.register(leave)
    return Workers(dist.get_rank(), dist.get_world_size())


def leave() -> None:
    # After an uncaught exception, an orderly exit could wait for the other workers for ever.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        # A thread of gloo's that frees a tensor while Python shuts down aborts the process. The
        # threads end with the last reference to the group, which a dead DDP wrapper may hold.
        gc.collect()
        dist.destroy_process_group()
