"""Numbering a dataset's classes as training numbered them, where datasets know their names."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset


def class_names(data: Any) -> list[str]:
    """Return the named classes of an `ImageDataset`, or of those inside torch's wrappers."""
    if isinstance(data, DataLoader | Subset):
        return class_names(data.dataset)
    if isinstance(data, ConcatDataset):
        return list(dict.fromkeys(name for part in data.datasets for name in class_names(part)))
    return (
        list(data.class_names) if getattr(type(data), "_renumbered", None) and data._named else []
    )


def renumbered(data: Any, names: list[str]) -> Any:
    """Return `data` with its labels as indices into `names`. The original stays as it is."""
    changes: dict[str, Any]
    if isinstance(data, DataLoader | Subset):
        if (inner := renumbered(data.dataset, names)) is data.dataset:
            return data
        changes = {"dataset": inner, "_iterator": None}  # Persistent workers hold the old one.
    elif isinstance(data, ConcatDataset):
        parts = [renumbered(part, names) for part in data.datasets]
        if all(new is old for new, old in zip(parts, data.datasets, strict=True)):
            return data
        changes = {"datasets": parts}
    else:
        return data if class_names(data) in ([], names) else data._renumbered(names)
    data = copy.copy(data)
    vars(data).update(changes)  # A loader refuses a new dataset through setattr.
    return data


def for_training(data: Any, known: list[str], has_trained: bool) -> list[str]:
    """Return the classes of a fit. One that goes on with some of the known ones keeps them all."""
    names = class_names(data)
    return known if has_trained and set(names) <= set(known) else names
