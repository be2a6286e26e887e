"""Numbering a dataset's classes as training numbered them, where datasets know their names."""

from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset

from kerastorch._data.wrappers import map_datasets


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
    return map_datasets(
        lambda one: one if class_names(one) in ([], names) else one._renumbered(names), data
    )


def for_training(data: Any, known: list[str], has_trained: bool) -> list[str]:
    """Return the classes of a fit. One that goes on with some of the known ones keeps them all."""
    names = class_names(data)
    return known if has_trained and set(names) <= set(known) else names
