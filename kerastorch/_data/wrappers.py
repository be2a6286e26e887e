"""Looking through loaders, subsets and concatenations, at the datasets inside."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from kerastorch._base.random import keeping_random_state
from kerastorch._devices.device import CPU

T = TypeVar("T")
_MOST_STEPS = 64  # A longer list or dict holds samples, not the steps of an augmentation.


def datasets_in(data: Any) -> Iterator[Any]:
    """Yield `data`, and the datasets inside loaders, subsets and concatenations."""
    yield data
    held = getattr(data, "__dict__", {})
    parts = held["datasets"] if isinstance(held.get("datasets"), list) else [held.get("dataset")]
    for one in parts:
        if one is not None and one is not data:
            yield from datasets_in(one)


def changed(data: T, **changes: Any) -> T:
    """Return a copy of a loader, a sampler or a dataset, with other attributes."""
    data = copy.copy(data)
    if isinstance(data, DataLoader):
        changes["_iterator"] = None  # Persistent workers would serve the original.
    vars(data).update(changes)  # A loader refuses them through setattr.
    return data


def map_datasets(function: Callable[[Any], Any], data: Any) -> Any:
    """Return `data` with `function` applied to each dataset in torch's wrappers, as a copy."""
    if isinstance(data, DataLoader | Subset):
        inner = map_datasets(function, data.dataset)
        return data if inner is data.dataset else changed(data, dataset=inner)
    if isinstance(data, ConcatDataset):
        parts = [map_datasets(function, part) for part in data.datasets]
        is_same = all(new is old for new, old in zip(parts, data.datasets, strict=True))
        return data if is_same else changed(data, datasets=parts)
    return function(data)


def stored_targets(dataset: Any) -> torch.Tensor | None:
    """Return each sample's target, where the dataset lists them as torchvision's do."""
    if isinstance(dataset, Subset):
        whole = stored_targets(dataset.dataset)
        return None if whole is None else whole[torch.as_tensor(np.array(dataset.indices))]
    if isinstance(dataset, ConcatDataset):
        parts = [one for one in map(stored_targets, dataset.datasets) if one is not None]
        is_whole = len(parts) == len(dataset.datasets) and len({p.shape[1:] for p in parts}) == 1
        return torch.cat(parts) if is_whole else None
    try:
        targets = torch.as_tensor(dataset.targets, device=CPU)
        return targets if len(targets) == len(dataset) else None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


@contextmanager
def keeping_generators(dataset: Any) -> Iterator[None]:
    """Let the block read samples, and put back the global random states and the dataset's own."""
    with keeping_random_state(CPU), ExitStack() as undo:
        undo.callback(set_states, found := generators_in(dataset), get_states(found))
        yield


def generators_in(data: Any) -> list[Any]:
    """Return the random generators that a dataset or a loader holds, as in an augmentation."""
    kinds = torch.Generator | np.random.RandomState | np.random.Generator
    found = _attributes(list(datasets_in(data)), depth=5, seen=set())
    return [one for one in found if isinstance(one, kinds) or type(one) is random.Random]


def get_states(generators: list[Any]) -> list[tuple[str, Any]]:
    """Return the kind and the state of each."""
    return [(kind, get()) for kind, get, _ in map(_access, generators)]


def set_states(generators: list[Any], states: list[tuple[str, Any]]) -> None:
    """Leave the generators alone if the states are of others."""
    found = list(map(_access, generators))
    if [one[0] for one in found] == [kind for kind, _ in states]:
        for (_, _, put), (_, state) in zip(found, states, strict=True):
            put(state)


def _access(one: Any) -> tuple[str, Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(one, torch.Generator):
        return one.device.type, one.get_state, lambda state: one.set_state(state.clone())
    if isinstance(one, np.random.RandomState):
        return "RandomState", partial(one.get_state, legacy=False), one.set_state
    if isinstance(one, np.random.Generator):
        bits = one.bit_generator
        return type(bits).__name__, lambda: bits.state, partial(setattr, bits, "state")
    return "Random", one.getstate, one.setstate


def _attributes(values: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yield `values`, and what they hold, down to `depth`."""
    for value in values:
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        yield value
        held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        if depth and len(held) <= _MOST_STEPS:
            yield from _attributes(held.values() if type(held) is dict else held, depth - 1, seen)
