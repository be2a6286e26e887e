"""`validation_split`: the last rows, or the last of each class if the rows are sorted by class."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_count, check_number
from kerastorch._base.stratifying import held_out_first, is_sorted_by_class
from kerastorch._base.tree import describe
from kerastorch._data.arrays import AlignedArrays, read_in_blocks
from kerastorch._data.batch import BatchFormat, Source
from kerastorch._data.file_datasets import FileDataset
from kerastorch._data.graphs import is_batch_object
from kerastorch._data.sources import DataArguments, indexable, open_rows
from kerastorch._data.wrappers import datasets_in, keeping_generators, map_datasets, stored_targets
from kerastorch._devices.workers import Workers
from kerastorch._engine.objective import Objective
from kerastorch.losses._heads import Head

Side = tuple[DataArguments, BatchFormat]
Labels = NDArray[np.int64]
_PAIRS = 24  # Of neighbouring samples, by which a dataset shows whether it may be sorted.


def open_split(
    training: Side,
    validation: Side,
    share: float,
    objective: Objective,
    resumes_plain_tail: Callable[[], bool],
) -> tuple[Source, Source]:
    """Return sources for the two parts of the data, copying neither."""
    data, plain, rows, plain_tail = split(
        training, validation, share, objective, resumes_plain_tail
    )
    source = open_rows(data, rows[0], *training)
    source.plain_tail = plain_tail
    return source, open_rows(plain, rows[1], *validation)


class Split(NamedTuple):
    data: Any
    unaugmented: Any
    rows: tuple[Any, Any]  # For training, and for validation.
    plain_tail: bool


def split(
    training: Side,
    validation: Side,
    share: float,
    objective: Objective,
    resumes_plain_tail: Callable[[], bool],
) -> Split:
    asked, form = training
    data, cut = _cut(asked, form, share, validation[0])
    rows: tuple[Any, Any] = range(cut), range(cut, len(data))
    found = list(_class_labels(data, validation, objective)) if form.workers.rank == 0 else []
    by_class, untrained = form.workers.from_rank_zero(_choose(found, cut, asked.shuffle))
    if (by_group := _by_group(data, share)) is not None:
        by_class, untrained = by_group, []
    plain = map_datasets(_for_validation, data)
    is_new = by_class is not None or bool(untrained) or plain is not data
    if plain_tail := is_new and resumes_plain_tail():
        plain = data
    elif by_class is not None:
        rows = (
            torch.from_numpy(np.flatnonzero(~by_class)),
            torch.from_numpy(np.flatnonzero(by_class)),
        )
    elif untrained:
        if hasattr(labels := form.target_preprocessor, "classes"):
            untrained = labels.inverse(untrained).tolist()
        raise ValueError(
            f"validation_split={share} holds out the last rows, and only they have the classes "
            f"{untrained}, which would never be trained on. "
            + (
                "Hold out fewer rows, or pass validation_data."
                if asked.shuffle
                else "With shuffle=False the order may be time, so it is kept. If it is not, pass "
                "shuffle=True. Else split the data yourself, and pass validation_data."
            )
        )
    return Split(data, plain, rows, plain_tail)


def _cut(
    asked: DataArguments, form: BatchFormat, share: float, held_out: DataArguments
) -> tuple[Any, int]:
    """Return the data, and how many of its rows are for training."""
    check_count("batch_size", asked.batch_size, optional=True)
    check_number("validation_split", share, below=1)
    if is_batch_object(asked.x):
        raise ValueError(
            f"x is {describe(asked.x)}, which is one batch, so validation_split cannot cut it. "
            "To hold out nodes, pass validation_data=(graph, graph.y.where(graph.val_mask, -100))."
        )
    data = indexable(asked, form)
    options = {*(asked.loader_options or ()), *(held_out.loader_options or ())}
    if data is None or options & {"sampler", "batch_sampler"}:
        raise ValueError(
            "validation_split needs arrays or a map-style Dataset, with no sampler, but got "
            f"{describe(asked.x)}. Split the data yourself and pass validation_data."
        )
    count = len(data)
    # The nudge keeps 150 * (1 - 1/3) and its like from rounding down a row too far.
    cut = int(count * (1 - share) + 1e-9)
    if not 0 < cut < count:
        raise ValueError(
            f"validation_split={share} of {count} rows leaves {cut} for training and "
            f"{count - cut} for validation. Each needs at least one: change it, or add data."
        )
    return data, cut


def _by_group(data: Any, share: float) -> NDArray[np.bool_] | None:
    """Return the rows to hold out of an `ImageDataset` whose groups must stay whole."""
    if not any(isinstance(one, FileDataset) and one.groups for one in datasets_in(data)):
        return None
    if not isinstance(data, FileDataset):
        raise ValueError(
            f"validation_split cannot keep the groups of group_column whole in {describe(data)}. "
            "Pass it to image_dataset_from_csv instead, and the second part as validation_data."
        )
    return data._held_out_groups(share)  # type: ignore[attr-defined,no-any-return]


def _for_validation(dataset: Any) -> Any:
    """An `ImageDataset` knows which of its steps are augmentation."""
    return dataset._for_validation() if hasattr(type(dataset), "_for_validation") else dataset


def _choose(
    found: list[tuple[Head, Labels]], cut: int, shuffle: bool
) -> tuple[NDArray[np.bool_] | None, list[int]]:
    """Return the rows to hold out in place of the tail, or the classes that only the tail has."""
    for head, labels in found:
        classes, count = np.unique(labels, return_inverse=True)[1], len(labels) - cut
        is_sorted = is_sorted_by_class(classes, cut)
        if shuffle and is_sorted:
            order, spare = held_out_first(classes, np.arange(len(labels))[::-1])
            if count <= spare:
                return np.isin(np.arange(len(labels)), order[:count]), []
        if is_sorted or not shuffle:
            unseen = labels[cut:][~np.isin(labels[cut:], labels[:cut])]
            if head.spec.kind != "binary" or head.spec.ignore_index not in (0, 1):
                unseen = unseen[unseen != head.spec.ignore_index]
            # Among many rare classes, such as words, any rows have some that no others have. The
            # share of those that training has only once says how many (Good and Turing's rule).
            if len(unseen) > 3 * (np.bincount(classes[:cut]) == 1).sum() * count / cut:
                return None, np.unique(unseen).tolist()
    return None, []


def _class_labels(data: Any, side: Side, objective: Objective) -> Iterator[tuple[Head, Labels]]:
    """Yield each row's class, for each output that has one class a row."""
    for head in objective.losses:
        measured = any(one.head is head and one.metric._of_classes for one in objective.metrics)
        is_certain = measured or head.spec.kind in ("categorical", "binary")
        if not is_certain and head.spec.kind is not None:
            continue
        if isinstance(data, AlignedArrays):
            labels = _labels(head, _array_targets(data), is_certain)
        elif head.name is None and (stored := stored_targets(data)) is not None:
            labels = _labels(head, iter([stored]), is_certain)
        else:
            labels = _read_labels(head, data, side, is_certain)
        if labels is None or len(labels) != len(data):
            continue
        # The module's own loss, or a function, may be one for classes. Integers that count from 0
        # and stand in blocks are then treated so.
        if is_certain or (labels.min() == 0 and _repeat(labels[:-1], labels[1:], labels)):
            yield head, labels


def _array_targets(arrays: AlignedArrays) -> Iterator[Any]:
    y = arrays.y
    if y is None and isinstance(arrays.x, Mapping):
        y = arrays.x.get("labels")
    return read_in_blocks(y, range(len(arrays)))


def _read_labels(head: Head, dataset: Any, side: Side, is_certain: bool) -> Labels | None:
    """Read a few samples, and all of them only if those few look sorted."""
    asked, form = side
    options = {key: one for key, one in (asked.loader_options or {}).items() if key != "in_order"}
    asked = replace(asked, loader_options=options)
    form = replace(form, workers=Workers(), reads_labels=True, checks_weights=False)

    def read(rows: range | Tensor) -> Labels | None:
        with keeping_generators(dataset):
            targets = open_rows(dataset, rows, asked, form).targets()
            try:
                labels = _labels(head, targets, is_certain)
            finally:
                getattr(targets, "close", bool)()  # Now, since that resets the random state too.
        return labels if labels is not None and len(labels) == len(rows) else None

    if len(dataset) > 2 * _PAIRS:
        firsts = torch.linspace(0, len(dataset) - 2, _PAIRS, dtype=torch.float64).long()
        few = read(torch.cat([firsts, firsts + 1]))
        if few is None or not _repeat(few[:_PAIRS], few[_PAIRS:], few):
            return None
    return read(range(len(dataset)))


def _repeat(these: Labels, next_ones: Labels, labels: Labels) -> bool:
    """Say whether neighbours differ much more rarely than any two of `labels` do."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return bool((these != next_ones).mean() < 0.6 * (1 - np.square(shares).sum()))


def _labels(head: Head, blocks: Iterator[Any], is_certain: bool) -> Labels | None:
    """Return the classes of targets that are one label or one one-hot row each, and else None."""
    parts = []
    for block in blocks:
        y = None
        with suppress(ValueError):  # They are not arranged by output, which a step may see to.
            y = head.target(block)
        if not isinstance(y, Tensor) or y.is_complex() or y.ndim > 2:
            return None
        y = y.cpu().reshape(len(y), -1)
        if not is_certain and (y.is_floating_point() or y.shape[1] > 1):
            return None
        if y.shape[1] == 1:
            parts.append(y[:, 0].double().nan_to_num(head.spec.ignore_index).round().long())
        elif y.min() >= 0 and ((y.double().sum(1) - 1).abs() < 0.01).all():
            parts.append(y.double().argmax(1))
        else:  # Tokens, pixels or tags, among which rare ones are always missing somewhere.
            return None
    return torch.cat(parts).numpy() if parts else None
