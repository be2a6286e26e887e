"""What the datasets of image files and of text files share: labels, parts and loaders."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from kerastorch._base.messages import check_count

AnyFiles = TypeVar("AnyFiles", bound="FileDataset")


@dataclass(eq=False, repr=False)
class FileDataset(Dataset[Any]):
    """Files that are read on demand, as `(sample, label)`, or `sample` without labels."""

    file_paths: list[str]
    targets: list[Any] | None
    class_names: list[str]
    label_mode: str | None
    read: Callable[[str], Any]
    # False where the names are only the indices that the user gave.
    _named: bool = field(default=True, kw_only=True)
    groups: list[int] | None = field(default=None, kw_only=True)
    _noun = "files"

    def __len__(self) -> int:
        return len(self.file_paths)

    def __getitem__(self, index: int) -> Any:
        return self._labelled(self.read(self.file_paths[index]), index)

    def _labelled(self, sample: Any, index: int) -> Any:
        if self.targets is None:
            return sample
        target = self.targets[index]
        if self.label_mode == "int":
            return sample, target
        if self.label_mode == "categorical":
            return sample, (torch.arange(len(self.class_names)) == target).float()
        if self.label_mode == "multi_label":
            tags = torch.tensor(target, dtype=torch.int64)
            return sample, torch.zeros(len(self.class_names)).index_fill_(0, tags, 1)
        return sample, torch.tensor([target], dtype=torch.float32)

    def _renumbered(self: AnyFiles, names: list[str]) -> AnyFiles:
        """Return this dataset with the class indices that training gave to `names`."""
        known = {unicodedata.normalize("NFC", name): index for index, name in enumerate(names)}
        new = [known.get(unicodedata.normalize("NFC", name)) for name in self.class_names]
        several, targets = self.label_mode == "multi_label", self.targets or []
        used = set(chain.from_iterable(targets) if several else targets)
        if unknown := [self.class_names[index] for index in sorted(used) if new[index] is None]:
            raise ValueError(
                f"These {self._noun} have the classes {unknown}, but the model was trained on "
                f"{names}. Spell each class as in training, or leave those {self._noun} out."
            )
        targets = [tuple(new[i] for i in one) if several else new[one] for one in targets]
        return replace(self, class_names=list(names), targets=targets)

    def _part(self: AnyFiles, chosen: NDArray[np.bool_]) -> AnyFiles:
        rows = np.flatnonzero(chosen).tolist()
        columns = {name: getattr(self, name) for name in ("file_paths", "targets", "groups")}
        parts: dict[str, Any] = {k: v and [v[row] for row in rows] for k, v in columns.items()}
        return replace(self, **parts)

    def _check_contents(self, source: object) -> None:
        if not self.file_paths:
            raise ValueError(
                f"Found no {self._noun} in '{source}'. Check that it is the one you meant."
            )
        if self.label_mode == "binary" and self.targets and len(self.class_names) != 2:
            raise ValueError(
                f"label_mode='binary' needs 2 classes, but '{source}' has {self.class_names}. "
                "Use label_mode='int', or name the two in class_names."
            )

    def __repr__(self) -> str:
        classes = f" in {len(self.class_names)} classes" if self.class_names else ""
        return f"<{type(self).__name__} of {len(self)} {self._noun}{classes}>"


def is_split(validation_split: float | None, subset: str | None) -> bool:
    """Say whether these arguments ask for a split, or refuse them."""
    if not validation_split and subset is None:
        return False
    if subset not in ("training", "validation", "both"):
        raise ValueError(
            f"subset is {subset!r}. With validation_split, pass subset='both' to get "
            "(training, validation), or 'training' or 'validation' to get one of them."
        )
    if validation_split is None or not 0 < validation_split < 1:
        raise ValueError(
            f"validation_split is {validation_split!r}. With subset={subset!r} it must be the "
            "share to hold out, between 0 and 1, such as 0.2."
        )
    return True


def in_batches(chosen: Any, batch_size: int | None, shuffle: bool, seed: int | None = None) -> Any:
    """Return a dataset, or a pair for training and validation, as loaders of `batch_size`."""
    check_count("batch_size", batch_size, optional=True)
    if batch_size is None:
        return chosen
    if isinstance(chosen, tuple):
        training = in_batches(chosen[0], batch_size, shuffle, seed)
        return training, in_batches(chosen[1], batch_size, False)
    generator = torch.Generator().manual_seed(int(seed)) if shuffle and seed is not None else None
    loader = DataLoader(chosen, int(batch_size), shuffle, generator=generator)
    if isinstance(chosen, FileDataset):
        vars(loader).update(class_names=chosen.class_names, file_paths=chosen.file_paths)
    return loader
