"""Recognising what the user passed as data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from kerastorch._base.messages import check_count, check_number, warn
from kerastorch._base.tree import describe
from kerastorch._data import graphs, samples
from kerastorch._data.arrays import AlignedArrays, Arrays
from kerastorch._data.batch import BatchFormat, Source, unpack
from kerastorch._data.datasets import Indexed, from_loader
from kerastorch._data.order import RowOrder
from kerastorch._data.readers import ArrayReader, is_array, is_numbers
from kerastorch._data.streams import KerasSequence, Stream, is_keras_sequence

DEFAULT_BATCH_SIZE = 32
_ALL_ROWS = 2**40
_ORDER_OPTIONS = ("sampler", "drop_last")


@dataclass(slots=True)
class DataArguments:
    """The data arguments of one call."""

    x: Any
    y: Any = None
    sample_weight: Any = None
    batch_size: int | None = None
    shuffle: bool = False
    loader_options: Mapping[str, Any] | None = None
    training: bool = False
    check_finite: bool = False
    # Says whether the result is the same at any batch size, and a large one fits in memory.
    allows_large_batches: Callable[[], bool] = bool


def is_in_memory(x: Any) -> bool:
    if isinstance(x, list) and x and graphs.is_batch_object(x[0]):
        return False
    if isinstance(x, list) and x and isinstance(x[0], tuple | list | Mapping):
        return is_numbers(x)  # Otherwise it is a list of batches.
    return is_array(x) or isinstance(x, tuple | list | range | Mapping)


def one_batch(x: Any, y: Any = None, weight: Any = None, **flags: bool) -> DataArguments:
    if not (is_in_memory(x) or graphs.is_batch_object(x)):
        raise TypeError(
            f"This call takes one batch of arrays, but got {describe(x)}. "
            "Datasets and loaders go to fit, evaluate and predict."
        )
    return DataArguments(x, y, weight, _ALL_ROWS, **flags)  # type: ignore[arg-type]


def _is_dataset(x: Any, options: Mapping[str, Any]) -> bool:
    if isinstance(x, list) and x:
        is_collated = isinstance(x[0], Mapping | tuple) and "collate_fn" in options
        return is_collated or graphs.is_graph(x[0])
    if isinstance(x, IterableDataset | DataLoader | list | str | bytes) or is_keras_sequence(x):
        return False
    if isinstance(x, Dataset) or hasattr(x, "__getitems__"):
        return True
    return hasattr(x, "__getitem__") and hasattr(x, "__len__") and not hasattr(x, "__iter__")


def validation_arguments(
    data: Any,
    training: DataArguments,
    batch_size: int | None,
    loader_options: Mapping[str, Any] | None = None,
) -> DataArguments:
    """Read `validation_data`. It is loaded like the training data, but whole and in order."""
    x, y, weight = data, None, None
    if isinstance(data, tuple) or (isinstance(data, list) and any(map(is_array, data))):
        x, y, weight = unpack(data)
    # A list holds samples if training's list does, or if it has a collator of its own.
    inherited = training.loader_options if isinstance(training.x, list) else None
    given = inherited if loader_options is None else loader_options
    is_dataset = _is_dataset(x, given or {}) or isinstance(x, IterableDataset)
    options = dict(training.loader_options or {}) if is_dataset else {}
    for name in (*_ORDER_OPTIONS, "batch_sampler"):
        options.pop(name, None)
    chosen = options if loader_options is None else loader_options
    is_pairs = isinstance(x, list) and any(map(samples.is_annotated_image, x[:1]))
    if (is_dataset or is_pairs or is_in_memory(x)) and "batch_sampler" not in chosen:
        batch_size = batch_size or training.batch_size
    return DataArguments(
        x, y, weight, batch_size, loader_options=chosen, check_finite=training.check_finite
    )


def open_source(asked: DataArguments, form: BatchFormat) -> Source:
    check_count("batch_size", asked.batch_size, optional=True)
    is_whole = graphs.is_batch_object(asked.x)
    if is_whole and (asked.loader_options or asked.batch_size not in (None, _ALL_ROWS)):
        raise ValueError(
            f"x is {describe(asked.x)}, which is one batch, so batch_size and loader_options "
            "would do nothing. Leave them out, or pass a loader that samples parts of it."
        )
    if is_whole or isinstance(asked.x, PackedSequence):
        batch = (asked.x, asked.y, asked.sample_weight)
        return Stream([batch], form)
    rows = _indexable(asked, form)
    if rows is None:
        return _told(_open_stream(asked, form), asked)
    return _told(_open_rows(rows, range(_length(rows)), asked, form), asked)


def _told(source: Source, asked: DataArguments) -> Source:
    if isinstance(source, Stream):
        source.is_training = asked.training
    return source


def open_split(
    asked: DataArguments, form: BatchFormat, fraction: float, held_out: DataArguments
) -> tuple[Source, Source]:
    """Return sources for the head and the tail of the data, copying neither."""
    check_count("batch_size", asked.batch_size, optional=True)
    check_number("validation_split", fraction, below=1)
    if graphs.is_batch_object(asked.x):
        raise ValueError(
            f"x is {describe(asked.x)}, which is one batch, so validation_split cannot cut it. "
            "To hold out nodes, pass validation_data=(graph, graph.y.where(graph.val_mask, -100))."
        )
    rows = _indexable(asked, form)
    if rows is None or {"sampler", "batch_sampler"} & set(asked.loader_options or ()):
        raise ValueError(
            "validation_split needs arrays or a map-style Dataset, with no sampler, but got "
            f"{describe(asked.x)}. Split the data yourself and pass validation_data."
        )
    count = _length(rows)
    # The nudge keeps 150 * (1 - 1/3) and its like from rounding down a row too far.
    cut = int(count * (1 - fraction) + 1e-9)
    if not 0 < cut < count:
        raise ValueError(
            f"validation_split={fraction} of {count} rows leaves {cut} for training and "
            f"{count - cut} for validation. Each needs at least one: change it, or add data."
        )
    return (
        _told(_open_rows(rows, range(cut), asked, form), asked),
        _open_rows(rows, range(cut, count), held_out, replace(form, least_rows=1)),
    )


def _length(rows: Any) -> int:
    return rows.rows if isinstance(rows, AlignedArrays) else len(rows)


def _indexable(asked: DataArguments, form: BatchFormat) -> Any:
    """Return `AlignedArrays` or a map-style dataset, or `None` for a stream."""
    x, options = asked.x, asked.loader_options or {}
    if not isinstance(options, Mapping) or {"batch_size", "shuffle"} & set(options):
        raise ValueError(
            f"loader_options={options!r} must be a dict of DataLoader arguments other than "
            "batch_size and shuffle, which are arguments of the call itself."
        )
    if form.takes_samples and asked.sample_weight is None:
        if samples.is_records(asked.y) or (asked.y is None and samples.is_images(x)):
            return samples.DetectionDataset(x, asked.y)
        if isinstance(x, list) and x and samples.is_annotated_image(x[0]):
            return samples.DetectionDataset(*zip(*x, strict=True))
    if is_in_memory(x):
        if unused := set(options).difference(_ORDER_OPTIONS):
            raise ValueError(
                f"loader_options {sorted(unused)} do nothing for arrays, which are sliced without "
                "a DataLoader. Remove them, or pass a Dataset."
            )
        return AlignedArrays(*form.take_target(x, asked.y), asked.sample_weight)
    is_stream = isinstance(x, Iterable) or is_keras_sequence(x)
    if not (_is_dataset(x, options) or is_stream) or isinstance(x, str | bytes):
        raise TypeError(
            "x must be an array, tensor, frame, Dataset, DataLoader or iterable of batches, "
            f"but got {describe(x)}."
        )
    for name in ("y", "sample_weight"):
        if getattr(asked, name) is not None:
            raise ValueError(
                f"x is {describe(x)}, which supplies its own targets and weights, but {name} was "
                f"passed too. Leave {name} out, and yield (x, y) or (x, y, sample_weight)."
            )
    if not _is_dataset(x, options):
        return None
    if type(x) is TensorDataset and set(options) <= set(_ORDER_OPTIONS):
        inputs, y, weight = unpack(x.tensors)
        return AlignedArrays(*form.take_target(inputs, y), None if form.inputs_only else weight)
    if len(x) == 0:
        raise ValueError("The dataset has no rows. Pass at least one sample.")
    return x


def _batch_size(data: Any, asked: DataArguments, form: BatchFormat) -> int:
    if asked.batch_size is not None:
        return int(asked.batch_size)
    is_table = (
        isinstance(data, AlignedArrays)
        and isinstance(data.x, ArrayReader)
        and len(data.x.shape) == 2
    )
    width = data.x.shape[1] if is_table and asked.allows_large_batches() else None
    if not width or data.rows <= DEFAULT_BATCH_SIZE:
        return DEFAULT_BATCH_SIZE
    return max(DEFAULT_BATCH_SIZE, min(4096, 2**19 // width, 2**21 // form.activations(width)))


def _with_collator(data: Any, asked: DataArguments, form: BatchFormat) -> dict[str, Any]:
    """Return the options of a `DataLoader` over `data`."""
    options = dict(asked.loader_options or {})
    if isinstance(data, samples.DetectionDataset):
        options.setdefault("collate_fn", samples.as_lists)
    elif form.takes_samples:
        options.setdefault("collate_fn", samples.collate_detections)
    elif options.get("collate_fn") and (hasattr(data, "column_names") or isinstance(data, list)):
        options["collate_fn"] = samples.WithoutLeftovers(options["collate_fn"])
    elif hasattr(data, "column_names") and "labels" in form.parameters:
        renames = "label" not in (*form.parameters, form.target_key)
        options["collate_fn"] = partial(samples.collate_columns, renames=renames)
    elif graphs.library() is not None:
        options.setdefault("collate_fn", graphs.collate_graphs)
    return options


def _open_rows(data: Any, rows: range, asked: DataArguments, form: BatchFormat) -> Source:
    options = _with_collator(data, asked, form)
    if "batch_sampler" in options:
        if asked.batch_size is not None:
            raise ValueError("A batch_sampler makes the batches, so leave batch_size out.")
        return from_loader(DataLoader(data, **options), form, asked.training)
    sampler, drop_last = options.pop("sampler", None), options.pop("drop_last", False)
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        raise ValueError(
            "loader_options has a DistributedSampler, but arrays and datasets are divided "
            "between the workers already. Remove it, or pass your own DataLoader."
        )
    if form.inputs_only and (sampler is not None or drop_last):
        warn("With a sampler or drop_last, the predictions are not every row in order.")
    order = RowOrder(rows, _batch_size(data, asked, form), form, asked.shuffle, sampler, drop_last)
    if isinstance(data, AlignedArrays):
        return Arrays(data, order)
    return Indexed(data, order, form, options)


def _open_stream(asked: DataArguments, form: BatchFormat) -> Source:
    x, options = asked.x, asked.loader_options or {}
    if isinstance(x, IterableDataset):
        options = _with_collator(x, asked, form)
        loader = DataLoader(x, asked.batch_size or DEFAULT_BATCH_SIZE, **options)
        return from_loader(loader, form, asked.training)
    if options or asked.batch_size not in (None, getattr(x, "batch_size", None)):
        raise ValueError(
            f"x is {describe(x)}, which makes its own batches, so "
            f"{'loader_options' if options else f'batch_size={asked.batch_size}'} would do "
            "nothing. Leave it out, or pass the Dataset itself. A list of single samples needs "
            "loader_options={'collate_fn': torch.utils.data.default_collate}, or your own collator."
        )
    if isinstance(x, DataLoader):
        return from_loader(x, form, asked.training)
    return Stream(KerasSequence(x, asked.shuffle) if is_keras_sequence(x) else x, form)
