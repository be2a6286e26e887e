"""Recognising what the user passed as data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from kerastorch._base.messages import check_count
from kerastorch._base.tree import describe
from kerastorch._data import graphs, samples
from kerastorch._data.arrays import AlignedArrays, Arrays
from kerastorch._data.batch import BatchFormat, Source, unpack
from kerastorch._data.datasets import Indexed, from_loader
from kerastorch._data.loaders import InOrder, rows_to_predict
from kerastorch._data.order import RowOrder
from kerastorch._data.readers import ArrayReader, is_array, is_numbers
from kerastorch._data.streams import KerasSequence, Stream, is_keras_sequence
from kerastorch._data.weights import check_not_indices, check_not_labels
from kerastorch._data.wrappers import changed

DEFAULT_BATCH_SIZE = 32
_ALL_ROWS = 2**40
_ORDER_OPTIONS = ("sampler", "drop_last")


@dataclass(slots=True, kw_only=True)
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
    is_raw: bool = True  # False for inputs that are the module's already.
    # Says whether the result is the same at any batch size, and a large one fits in memory.
    allows_large_batches: Callable[[], bool] = bool

    def is_arrays(self) -> bool:
        """Say whether `x` is arrays, nested or not, rather than samples or batches."""
        return is_in_memory(self.x) and not _is_sample_list(self.x, self.loader_options)

    def takes_batch_size(self) -> bool:
        """Say whether `x` is rows that we make batches of."""
        options = self.loader_options or {}
        is_rows = is_in_memory(self.x) and not isinstance(self.x, PackedSequence)
        is_rows = is_rows or _is_dataset(self.x, options) or isinstance(self.x, IterableDataset)
        return is_rows and "batch_sampler" not in options and not graphs.is_batch_object(self.x)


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
    return DataArguments(x=x, y=y, sample_weight=weight, batch_size=_ALL_ROWS, **flags)  # type: ignore[arg-type]


def _is_sample_list(x: Any, options: Any) -> bool:
    has_collator = isinstance(options, Mapping) and options.get("collate_fn") is not None
    return isinstance(x, list) and bool(x) and (has_collator or graphs.is_graph(x[0]))


def _holds_single_values(item: Any) -> bool:
    """Say whether this is a sample, with a text or a label that no batch would have bare."""
    parts = (
        item if isinstance(item, tuple | list) else item.values() if type(item) is dict else [item]
    )
    return any(isinstance(part, str | Number) or getattr(part, "ndim", 1) == 0 for part in parts)


def _is_dataset(x: Any, options: Mapping[str, Any]) -> bool:
    if _is_sample_list(x, options):
        return True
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
    given = training.loader_options if loader_options is None else loader_options
    is_parts = isinstance(data, list) and any(map(is_array, data))
    if is_parts and _is_sample_list(training.x, given):
        is_parts = not is_array(training.x[0])
    if is_parts or isinstance(data, tuple):
        x, y, weight = unpack(data)
    if isinstance(x, list) and x and loader_options is None:
        # Beside a Dataset in training, a list holds batches, unless its items cannot be batches.
        is_samples = isinstance(training.x, list) or _holds_single_values(x[0])
        given = given if is_samples and y is None else None
    is_dataset = _is_dataset(x, given or {}) or isinstance(x, IterableDataset)
    options = dict(training.loader_options or {}) if is_dataset else {}
    for name in (*_ORDER_OPTIONS, "batch_sampler"):
        options.pop(name, None)
    chosen = options if loader_options is None else loader_options
    is_pairs = isinstance(x, list) and any(map(samples.is_annotated_image, x[:1]))
    if (is_dataset or is_pairs or is_in_memory(x)) and "batch_sampler" not in chosen:
        batch_size = batch_size or training.batch_size
    return DataArguments(
        x=x,
        y=y,
        sample_weight=weight,
        batch_size=batch_size,
        loader_options=chosen,
        check_finite=training.check_finite,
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
    data = indexable(asked, form)
    if data is not None:
        return open_rows(data, range(len(data)), asked, form)
    return _told(_open_stream(asked, form), asked)


def _told(source: Source, asked: DataArguments) -> Source:
    if isinstance(source, Stream):
        source.is_training = asked.training
    return source


def indexable(asked: DataArguments, form: BatchFormat) -> Any:
    """Return `AlignedArrays` or a map-style dataset, or `None` for a stream."""
    if gather := getattr(form.preprocessor, "_gather", None):
        asked = replace(asked, x=gather(asked.x))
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
    if asked.is_arrays():
        if unused := set(options).difference(_ORDER_OPTIONS):
            raise ValueError(
                f"loader_options {sorted(unused)} do nothing for arrays, which are sliced without "
                "a DataLoader. Remove them, or pass a Dataset."
            )
        return AlignedArrays(x, asked.y, asked.sample_weight, form)
    is_stream = isinstance(x, Iterable) or is_keras_sequence(x)
    if not (_is_dataset(x, options) or is_stream) or isinstance(x, str | bytes):
        raise TypeError(
            "x must be an array, tensor, frame, Dataset, DataLoader or iterable of batches, "
            f"but got {describe(x)}."
            + (" Put a single sentence in a list, or read a file first." * isinstance(x, str))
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
        if form.checks_weights and weight is not None:
            check_not_labels(inputs, y, weight, form.second_input)
            check_not_indices([weight])
        return AlignedArrays(inputs, y, None if form.inputs_only else weight, form)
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
        and data.fixed_shapes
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
    if form.inputs_only and (asked.loader_options or {}).get("collate_fn"):
        options["collate_fn"] = InOrder(options["collate_fn"])
    return options


def open_rows(
    data: Any, rows: range | torch.Tensor, asked: DataArguments, form: BatchFormat
) -> Source:
    """Return a source for some `rows` of what `indexable` gave."""
    options = _with_collator(data, asked, form)
    if "batch_sampler" in options:
        if asked.batch_size is not None:
            raise ValueError("A batch_sampler makes the batches, so leave batch_size out.")
        return _told(from_loader(DataLoader(data, **options), form, asked.training), asked)
    sampler, drop_last = options.pop("sampler", None), options.pop("drop_last", False)
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        raise ValueError(
            "loader_options has a DistributedSampler, but arrays and datasets are divided "
            "between the workers already. Remove it, or pass your own DataLoader."
        )
    if form.inputs_only and sampler is not None:
        sampler = rows_to_predict(sampler, len(data))
    drop_last = drop_last and asked.training
    order = RowOrder(rows, _batch_size(data, asked, form), form, asked.shuffle, sampler, drop_last)
    if isinstance(data, AlignedArrays):
        return Arrays(data, order)
    return _told(Indexed(data, order, form, options), asked)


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
        if form.inputs_only and x.batch_sampler is not None and x.collate_fn is not default_collate:
            x = changed(x, collate_fn=InOrder(x.collate_fn))
        return from_loader(x, form, asked.training)
    return Stream(KerasSequence(x, asked.shuffle) if is_keras_sequence(x) else x, form)
