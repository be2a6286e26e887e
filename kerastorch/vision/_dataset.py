"""The dataset that both entry points return, and its split into training and validation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerastorch._base.random import keeping_random_state, seed_host
from kerastorch._base.stratifying import held_out_first
from kerastorch._base.tree import leaves
from kerastorch._data.file_datasets import FileDataset, is_split

Transform = Callable[[torch.Tensor], Any]


@dataclass(eq=False, repr=False)
class ImageDataset(FileDataset):
    """A torch `Dataset` of image files, whose items are `(image, label)`, or images without labels.

    Get one from `image_dataset_from_directory` or `image_dataset_from_csv`.

    A file is read when its item is requested. The image is rotated as its EXIF tag says, converted
    to the `color_mode`, resized, and made a float32 tensor of shape `(channels, height, width)`
    with values from 0 to 1. It then goes through `augmentation` and `transform`.

    Grey, palette and CMYK images are converted. Transparent ones are placed on white, unless
    `color_mode="rgba"`. A 16-bit image is scaled so that 65,535 becomes 1. Grey ones keep their
    full depth, while Pillow reads colour at 8 bits. A floating-point TIFF keeps its values. A
    damaged file raises an `OSError` that names it, when it is first read.

    The `validation_split` argument of `fit` also works on this dataset. It holds out the last part
    of each class, or whole groups if there are `groups`, and those images get no `augmentation`.

    Attributes:
        file_paths: The path of each image, in order.
        targets: The class index of each image, or `None` without labels. With `label_mode="float"`
            each is a number, and with `"multi_label"` a tuple of class indices.
        class_names: The name of each class, in the order of the indices. It is empty if there are
            no classes.
        label_mode: The form in which an item gives its label.
        read: The function that turns a path into a tensor, before `augmentation` and `transform`.
        groups: With `group_column`, a number for each image's group. Otherwise `None`.
        augmentation: The function that is applied to training images only, or `None`.
        transform: The function that is then applied to every image, or `None`.
    """

    augmentation: Transform | None
    transform: Transform | None
    _noun = "images"

    def __getitem__(self, index: int) -> Any:
        image = self.read(self.file_paths[index])
        for name in ("augmentation", "transform"):
            image = _apply(name, getattr(self, name), image)
        return self._labelled(image, index)

    def _held_out_groups(self, share: float) -> NDArray[np.bool_] | None:
        """Return the rows for `fit`'s validation_split, if there are groups to keep together."""
        return None if self.groups is None else _held_out(self, share, 0)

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
    if not is_split(validation_split, subset):
        return dataset
    held_out = _held_out(dataset, validation_split or 0, seed or 0)
    training = dataset._part(~held_out)
    if subset == "training":
        return training
    validation = dataset._part(held_out)._for_validation()
    return validation if subset == "validation" else (training, validation)


def _strata(dataset: ImageDataset) -> list[int]:
    """Return each image's class. Of several, the rarest stands for it."""
    if not (dataset.class_names and dataset.targets):
        return [0] * len(dataset)
    if dataset.label_mode != "multi_label":
        return dataset.targets
    counts, untagged = Counter(chain.from_iterable(dataset.targets)), len(dataset.class_names)
    return [min(tags, key=counts.__getitem__, default=untagged) for tags in dataset.targets]


def _held_out(dataset: ImageDataset, share: float, seed: int) -> NDArray[np.bool_]:
    """Mark `share` of the images, in proportion from each class but never a class's last group.

    Without groups, each image is one. A group counts as of the rarest class that it has.
    """
    strata = np.asarray(_strata(dataset), dtype=np.int64)
    groups = np.unique(dataset.groups or range(len(dataset)), return_inverse=True)[1]
    by_rarity = np.argsort(np.bincount(strata)[strata], kind="stable")
    classes = strata[by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]]
    # RandomState's stream is frozen, so a NumPy upgrade cannot move images between the parts.
    order, spare = held_out_first(classes, np.random.RandomState(seed).permutation(len(classes)))
    wanted, sizes = round(share * len(dataset)), np.bincount(groups)
    most = sizes[order[:spare]].sum()
    if not 1 <= wanted <= most:
        whole = "" if dataset.groups is None else f", and the {len(sizes)} groups stay whole"
        raise ValueError(
            f"validation_split={share} would hold out {wanted} of {len(dataset)} images, but "
            f"validation needs at least 1, and at most {most} can be spared if each class is to "
            f"be trained on{whole}. Change validation_split or add images."
        )
    chosen, count = [], 0
    for group in order[:spare].tolist():
        if count + sizes[group] / 2 < wanted:  # It brings the count nearer.
            chosen.append(group)
            count += int(sizes[group])
    return np.isin(groups, chosen or min(order[:spare], key=sizes.__getitem__))
