"""The dataset that both entry points return, and its split into training and validation."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from kerastorch._base.messages import check_count
from kerastorch._base.random import keeping_random_state, seed_host
from kerastorch._base.stratifying import held_out_first
from kerastorch._base.tree import leaves

Transform = Callable[[torch.Tensor], Any]


@dataclass(eq=False, repr=False)
class ImageDataset(Dataset[Any]):
    """Image files that are read on demand, as `(image, label)`, or `image` without labels.

    `image_dataset_from_directory` and `image_dataset_from_csv` make these.

    Attributes:
        file_paths: The file of each sample, in order.
        targets: The class index of each sample, or its number under `label_mode="float"`, or
            a tuple of class indices under `"multi_label"`.
        class_names: The name of each class index. Empty where there are no classes.
    """

    file_paths: list[str]
    targets: list[Any] | None
    class_names: list[str]
    label_mode: str | None
    read: Callable[[str], torch.Tensor]
    augmentation: Transform | None
    transform: Transform | None
    _named: bool = True  # False where the names are only the indices that the user gave.

    def __len__(self) -> int:
        return len(self.file_paths)

    def __getitem__(self, index: int) -> Any:
        image = self.read(self.file_paths[index])
        for name in ("augmentation", "transform"):
            image = _apply(name, getattr(self, name), image)
        if self.targets is None:
            return image
        target = self.targets[index]
        if self.label_mode == "int":
            return image, target
        if self.label_mode == "categorical":
            return image, (torch.arange(len(self.class_names)) == target).float()
        if self.label_mode == "multi_label":
            tags = torch.tensor(target, dtype=torch.int64)
            return image, torch.zeros(len(self.class_names)).index_fill_(0, tags, 1)
        return image, torch.tensor([target], dtype=torch.float32)

    def _renumbered(self, names: list[str]) -> "ImageDataset":
        """Return this dataset with the class indices that training gave to `names`."""
        known = {unicodedata.normalize("NFC", name): index for index, name in enumerate(names)}
        new = [known.get(unicodedata.normalize("NFC", name)) for name in self.class_names]
        several, targets = self.label_mode == "multi_label", self.targets or []
        used = set(chain.from_iterable(targets) if several else targets)
        if unknown := [self.class_names[index] for index in sorted(used) if new[index] is None]:
            raise ValueError(
                f"These images have the classes {unknown}, but the model was trained on {names}. "
                "Spell each class as in training, or leave those images out."
            )
        targets = [tuple(new[i] for i in one) if several else new[one] for one in targets]
        return replace(self, class_names=list(names), targets=targets)

    def _for_validation(self) -> "ImageDataset":
        """Return this dataset without its augmentation."""
        # Without labels, random views may be the task itself, as in contrastive learning.
        if self.transform is not None and self.targets is not None and self._transform_varies():
            raise ValueError(
                "transform changes an image at random, and the validation images get it too, so "
                "their scores would be those of distorted images. Pass its random steps as "
                "augmentation=, which only the training images get."
            )
        return self if self.augmentation is None else replace(self, augmentation=None)

    def _transform_varies(self) -> bool:
        # Noise, since a flip leaves a plain picture as it is.
        shape = self.read(self.file_paths[0]).shape
        with keeping_random_state(torch.device("cpu")):
            seed_host(0)
            image = torch.rand(shape)
            tries = (leaves(_apply("transform", self.transform, image.clone())) for _ in range(16))
            results = (
                [one.nan_to_num() for one in parts if torch.is_tensor(one)] for parts in tries
            )
            first = next(results)
            return not all(all(map(torch.equal, first, other)) for other in results)

    def __repr__(self) -> str:
        classes = f" in {len(self.class_names)} classes" if self.class_names else ""
        return f"<ImageDataset of {len(self)} images{classes}>"


def _apply(name: str, step: Transform | None, image: Any) -> Any:
    try:
        return image if step is None else step(image)
    except TypeError as error:
        raise TypeError(
            f"{name} failed: {error}. It must be one callable, such as v2.Compose([...]), and is "
            "given a float tensor of (channels, height, width), so leave out ToTensor()."
        ) from error


def select_subset(
    dataset: ImageDataset, validation_split: float | None, subset: str | None, seed: int | None
) -> ImageDataset | tuple[ImageDataset, ImageDataset]:
    """Return the part or parts that `subset` names. Validation gets no augmentation."""
    if not validation_split and subset is None:
        return dataset
    if subset not in ("training", "validation", "both"):
        raise ValueError(
            f"subset is {subset!r}. With validation_split, pass subset='both' to get "
            "(training, validation), or 'training' or 'validation' to get one of them."
        )
    if validation_split is None or not 0 < validation_split < 1:
        raise ValueError(
            f"validation_split is {validation_split!r}. With subset={subset!r} it must be the "
            "share of images to hold out, between 0 and 1, such as 0.2."
        )
    held_out = _held_out(_strata(dataset), validation_split, seed or 0)
    training = _part(dataset, ~held_out)
    if subset == "training":
        return training
    validation = _part(dataset, held_out)._for_validation()
    return validation if subset == "validation" else (training, validation)


def in_batches(chosen: Any, batch_size: int | None, shuffle: bool) -> Any:
    """Return what `select_subset` gave, as loaders if there is a `batch_size`."""
    check_count("batch_size", batch_size, optional=True)
    if batch_size is None:
        return chosen
    if isinstance(chosen, tuple):
        return in_batches(chosen[0], batch_size, shuffle), in_batches(chosen[1], batch_size, False)
    loader = DataLoader(chosen, int(batch_size), shuffle)
    vars(loader).update(class_names=chosen.class_names, file_paths=chosen.file_paths)
    return loader


def _strata(dataset: ImageDataset) -> list[int]:
    """Return each image's class. Of several, the rarest stands for it."""
    if not (dataset.class_names and dataset.targets):
        return [0] * len(dataset)
    if dataset.label_mode != "multi_label":
        return dataset.targets
    counts, untagged = Counter(chain.from_iterable(dataset.targets)), len(dataset.class_names)
    return [min(tags, key=counts.__getitem__, default=untagged) for tags in dataset.targets]


def _held_out(classes: Sequence[int], share: float, seed: int) -> NDArray[np.bool_]:
    """Mark `share` of the samples, in proportion from each class but never a class's last one."""
    # RandomState's stream is frozen, so a NumPy upgrade cannot move images between the parts.
    shuffled = np.random.RandomState(seed).permutation(len(classes))
    order, spare = held_out_first(np.asarray(classes, dtype=np.int64), shuffled)
    count = round(share * len(classes))
    if not 1 <= count <= spare:
        raise ValueError(
            f"validation_split={share} would hold out {count} of {len(classes)} images, but "
            f"validation needs at least 1, and at most {spare} can be spared if each class is to "
            "be trained on. Change validation_split or add images."
        )
    held_out = np.zeros(len(classes), dtype=bool)
    held_out[order[:count]] = True
    return held_out


def _part(dataset: ImageDataset, chosen: NDArray[np.bool_]) -> ImageDataset:
    rows, targets = np.flatnonzero(chosen).tolist(), dataset.targets
    return replace(
        dataset,
        file_paths=[dataset.file_paths[row] for row in rows],
        targets=None if targets is None else [targets[row] for row in rows],
    )
