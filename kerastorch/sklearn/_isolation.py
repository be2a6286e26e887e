"""Keeping an estimator apart from the process round it: its random state, and its GPU."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from kerastorch._base.random import keeping_random_state, seed_host

T = TypeVar("T")
# Initialisers and dropout draw from global generators, so fits in threads have to take turns.
_GENERATORS = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with _GENERATORS, keeping_random_state(device):
        seed_host(seed)  # torch.manual_seed would also reset every other GPU's generator.
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            if backend.device_count() == 1:  # A plug-in need not have a torch.Generator of its own.
                (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(seed)
            else:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


class _CopyingTo(TorchFunctionMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # deepcopy calls the first on a plain tensor, and the second on a parameter's data.
        if func in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            copied = args[0].detach().to(self._device, copy=True)
            return copied.requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def copy_to(value: T, device: str) -> T:
    """Return a deep copy with every tensor on `device`, taking no more memory where they were."""
    with _CopyingTo(device):
        return copy.deepcopy(value)
