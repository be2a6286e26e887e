"""Batches that are not arrays with a row for each sample: lists of images, and of text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate

from kerastorch._base.tree import leaves


def is_images(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(getattr(item, "ndim", 0) == 3 for item in value)


def is_records(value: Any) -> bool:
    """Say whether `value` has a mapping for each sample, as a detector's targets and outputs do."""
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(item, Mapping) for item in value)


def is_annotated_image(sample: Any) -> bool:
    is_pair = isinstance(sample, list | tuple) and len(sample) == 2
    return is_pair and is_images(sample[:1]) and is_records(sample[1:]) and "boxes" in sample[1]


class DetectionDataset(Dataset[Any]):
    """A detector's images, and their targets if there are any."""

    def __init__(self, images: Any, targets: Sequence[Any] | None) -> None:
        if targets is not None and len(targets) != len(images):
            raise ValueError(
                f"x has {len(images)} images, but y has {len(targets)} targets. Pass one an image."
            )
        self._images, self._targets = images, targets

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Any:
        image = self._images[index]
        image = image.clone() if torch.is_tensor(image) else image  # A module may write to it.
        return image if self._targets is None else (image, self._targets[index])


def as_lists(samples: list[Any]) -> Any:
    return (samples,) if is_images(samples) else [list(part) for part in zip(*samples, strict=True)]


def collate_detections(samples: list[Any]) -> Any:
    """Keep images in a list where they have boxes, or cannot be stacked."""
    is_ragged = is_images(samples) and len({image.shape for image in samples}) > 1
    return (as_lists if is_ragged or is_annotated_image(samples[0]) else default_collate)(samples)


def collate_columns(samples: list[Any], renames: bool) -> Any:
    """Stack a Hugging Face dataset's lists of numbers, which torch's collator would transpose."""

    def stacked(values: list[Any]) -> Any:
        if _is_text(values[0]):
            return values
        is_numbers = isinstance(values[0], list) and all(map(_is_number, leaves(values[0])))
        is_numbers = is_numbers and not is_records(values[0])
        return default_collate(list(map(torch.tensor, values)) if is_numbers else values)

    batch = {key: stacked([one[key] for one in samples]) for key in samples[0]}
    if renames and "label" in batch and "labels" not in batch:
        batch["labels"] = batch.pop("label")
    return batch


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


class WithoutLeftovers:
    """A `collate_fn` that gets a second try without the text columns of dict samples.

    They cannot be dropped beforehand, since another collator tokenises them itself.
    """

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> Any:
        try:
            return self._collate(samples)
        except Exception as error:
            first = samples[0] if isinstance(samples[0], Mapping) else {}
            text = {key for key, value in first.items() if _is_text(value)}
            if not text:
                raise
            try:
                return self._collate([{k: one[k] for k in one if k not in text} for one in samples])
            except Exception:
                raise error from None


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)
