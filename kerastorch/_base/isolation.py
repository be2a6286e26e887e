"""A block with random numbers of its own, which leaves the process's generators as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from kerastorch._base.random import seed_host, set_device_state

# Initialisers and dropout draw from global generators, so such blocks in threads take turns.
_GENERATORS = threading.RLock()
_THREAD = threading.local()


class Seeded:
    """The generators' states inside one block, which can step aside for others and come back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._aside = self._states()

    def _states(self) -> list[Any]:
        states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states

    def _swap(self) -> None:
        (python, numpy, cpu, *others), self._aside = self._aside, self._states()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for state in others:
            set_device_state(state, self._device)

    def leave(self) -> None:
        self._swap()
        _GENERATORS.release()

    def enter(self) -> None:
        _GENERATORS.acquire()
        self._swap()


def open_blocks() -> list[Seeded]:
    """Return the `seeded` blocks that this thread is in, the outermost first."""
    blocks: list[Seeded] = vars(_THREAD).setdefault("blocks", [])
    return blocks


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with _GENERATORS:
        open_blocks().append(block := Seeded(device))
        try:
            seed_host(seed)  # torch.manual_seed would also reset every other GPU's generator.
            if device.type != "cpu":
                _seed_device(seed, device)
            yield
        finally:
            open_blocks().pop()
            block._swap()


def _seed_device(seed: int, device: torch.device) -> None:
    backend = torch.get_device_module(device)
    if backend.device_count() == 1:  # A plug-in need not have a torch.Generator of its own.
        (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(seed)
    else:
        backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
