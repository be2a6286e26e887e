"""Seeding, and the state of every global random generator as plain data."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from kerastorch._base.messages import check_count


def set_random_seed(seed: int, deterministic: bool = False) -> None:
    """Seed the random generators of Python, NumPy and torch, on every device.

    Call it before you build the module, since that draws the initial weights. `DataLoader` workers
    take their seeds from torch's generator, so they follow. Any `DataLoader` draws from that
    generator, so a seeded `fit` repeats only if no other thread is reading a loader or a dataset.

    Args:
        seed: A non-negative integer.
        deterministic: Whether to also make torch and cuDNN use deterministic kernels, for the rest
            of the process. A GPU needs this to repeat a run exactly, and it can be slower. The
            built-in losses then avoid the CUDA kernels that have no deterministic form, while a
            loss function of your own has to do so itself.

    Example:
        >>> import torch
        >>> import kerastorch as kt
        >>> kt.set_random_seed(1)
        >>> first = torch.rand(2)
        >>> kt.set_random_seed(1)
        >>> torch.equal(first, torch.rand(2))
        True
    """
    check_count("seed", seed, 0)
    seed_host(int(seed))
    torch.manual_seed(int(seed))
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.use_deterministic_algorithms(True)


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def get_random_state(device: torch.device) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": [version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss],
        "numpy": [kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest],
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        set_device_state(state[device.type], device)


def set_device_state(state: torch.Tensor, device: torch.device) -> None:
    backend = torch.get_device_module(device)
    # Setting it, even to what it is, has cuDNN seed the dropout of recurrent layers anew.
    if not torch.equal(backend.get_rng_state(device), state):
        backend.set_rng_state(state.clone(), device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = get_random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
