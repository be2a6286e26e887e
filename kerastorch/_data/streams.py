"""Batches that something else makes: a loader, a generator, any iterable."""

import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import describe, leaves, map_leaves, named_leaves, with_leaves
from kerastorch._data.batch import Batch, BatchFormat, Source, check_finite, unpack
from kerastorch._data.graphs import placed
from kerastorch._data.order import own_generators, set_epoch
from kerastorch._data.raw import map_paired, preprocess
from kerastorch._data.readers import ReadFrame, as_reader, is_array
from kerastorch._data.samples import is_images, is_records
from kerastorch._data.sharding import drawing_alike, share_stream
from kerastorch._data.weights import StreamWeights
from kerastorch._data.wrappers import datasets_in
from kerastorch._devices.device import CPU


def as_tensors(name: str, part: Any, read_frame: ReadFrame) -> Any:
    """Make tensors of a batch's arrays. Text and other objects pass through."""
    if part is None or isinstance(part, torch.Tensor):
        return part
    if isinstance(part, Mapping):
        return {key: as_tensors(f"{name}[{key!r}]", one, read_frame) for key, one in part.items()}

    def convert(place: str, leaf: Any) -> Any:
        is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU"
        if torch.is_tensor(leaf) or is_text or not is_array(leaf) or not getattr(leaf, "ndim", 1):
            return leaf
        reader = as_reader(place, leaf, read_frame)
        return reader.take(slice(0, reader.shape[0]))

    found = list(named_leaves(part, name))
    if isinstance(part, list) and found and all(isinstance(v, numbers.Number) for _, v in found):
        return convert(name, np.asarray(part))
    return with_leaves(part, [convert(*leaf) for leaf in found])


def _count_rows(x: Any, y: Any) -> int:
    # Targets first: the inputs of a sequence or graph model need not start with the batch axis.
    for leaf in [y] if torch.is_tensor(y) and y.ndim else leaves((y, x)):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            return leaf.shape[0]
    if hasattr(x, "__len__") and not isinstance(x, str | torch.Tensor | Mapping):
        return len(x)
    raise TypeError(
        f"A batch must hold arrays with one entry a sample, but the data gave {describe(x)}. "
        "If it yields single samples, make it a Dataset or wrap it in a DataLoader."
    )


def _is_raw_rows(item: Any, form: BatchFormat) -> bool:
    """Say whether a batch is a list of sentences or categories, rather than `(x, y)`."""
    if form.preprocessor is None or not isinstance(item, list | tuple):
        return False
    return all(one is None or isinstance(one, str | numbers.Number) for one in item)


def _itself(value: Any) -> Any:
    return value


def _naming(columns: list[str], items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except (ValueError, TypeError, RuntimeError) as error:
        error.args = (
            f"{error}\nThe dataset has the columns {columns}, which forward does not take. If the "
            f"collator does not need them either, pass dataset.remove_columns({columns}).",
        )
        raise


def is_keras_sequence(data: Any) -> bool:
    marks = ("__getitem__", "__len__", "on_epoch_end")
    return not isinstance(data, Dataset) and all(hasattr(data, mark) for mark in marks)


class KerasSequence:
    """Reads what Keras calls a `Sequence` or a `PyDataset`, whose items are whole batches."""

    def __init__(self, batches: Any, shuffle: bool) -> None:
        self._batches, self._shuffle = batches, shuffle

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        getattr(self._batches, "on_epoch_begin", bool)()
        order = torch.randperm(len(self)).tolist() if self._shuffle else range(len(self))
        return chain(map(self._batches.__getitem__, order), self._end())

    def _end(self) -> Iterator[Any]:
        self._batches.on_epoch_end()
        yield from ()


class Stream(Source):
    is_training = False  # Only then are datasets told the epoch: validation may share them.
    on_inputs: Callable[[Any], object] = type  # Is shown each batch's, before any preprocessor.

    def __init__(self, data: Iterable[Any], form: BatchFormat, sharded: bool = False) -> None:
        self.data, self.form, self._sharded = data, form, sharded
        try:
            self.steps = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        batch_sampler = getattr(data, "batch_sampler", None)
        self._samplers = [
            getattr(data, "sampler", None),
            batch_sampler,
            getattr(batch_sampler, "sampler", None),
        ]
        self.generators = own_generators(data, *self._samplers)
        self._weights = StreamWeights(data, form.second_input) if form.checks_weights else None
        self._passes = 0

    def batches(self, number: int = 0, skip: int = 0) -> Iterator[Batch]:
        for sampler in self._samplers:
            set_epoch(sampler, number)
        self._tell_datasets(number)

        def start() -> Iterator[Batch]:
            self._draw_as_if_new()
            return map(self.read, self._items())

        if self.form.workers.count == 1:
            batches = start()
        else:
            batches = start() if self._sharded else drawing_alike(start, self.form)
            batches = share_stream(batches, self.form, self._sharded, is_first=not self._passes)
        self._passes += 1
        deque(islice(batches, skip), maxlen=0)
        return map(self.deliver, batches)

    def _tell_datasets(self, number: int) -> None:
        for dataset in datasets_in(self.data) if self.is_training else ():
            set_epoch(dataset, number)

    def catch_up(self, taken: int) -> None:
        if isinstance(self.data, Iterator) and taken > self.taken:
            deque(islice(self._items(), taken - self.taken), maxlen=0)

    def _count(self, item: Any) -> Any:
        self.taken += 1
        return item

    def _items(self) -> Iterator[Any]:
        if isinstance(self.data, Iterator):
            return map(self._count, self.data)
        columns = getattr(getattr(self.data, "dataset", None), "column_names", None)
        taken = (*self.form.parameters, self.form.target_key, "label", "label_ids")
        left = [name for name in columns if name not in taken] if type(columns) is list else []
        return _naming(left, iter(self.data)) if left else iter(self.data)

    def _draw_as_if_new(self) -> None:
        """Persistent workers draw their seed only once, so a resumed run would be a draw ahead."""
        if isinstance(self.data, DataLoader) and vars(self.data).get("_iterator") is not None:
            torch.empty((), dtype=torch.int64).random_(generator=self.data.generator)

    def targets(self) -> Iterator[Any]:
        if isinstance(self.data, Iterator):
            raise ValueError(
                "class_weight='balanced' has to count the labels before training, but the data is "
                "a generator that can be read only once. Pass the weights as a dict."
            )
        with keeping_random_state(CPU), ExitStack() as undo:
            for generator in self.generators:
                undo.callback(generator.set_state, generator.get_state())
            for item in self.data:
                yield self.form.trained_targets(self.read(item))

    def read(self, item: Any) -> Batch:
        """Take one of the stream's items apart, still on the CPU."""
        by_sample = self.form.takes_samples
        is_bare = is_images(item) if by_sample else _is_raw_rows(item, self.form)
        x, y, weight = (item, None, None) if is_bare else unpack(item)
        x, y = self.form.take_target(x, y)
        if isinstance(y, numbers.Number) or getattr(y, "ndim", 1) == 0:
            raise ValueError(
                f"A batch's target is the single value {y!r}, so the data seems to yield samples "
                "rather than batches. Wrap it: DataLoader(data, batch_size=32)."
            )
        frames = self.form.frames
        self.on_inputs(x)
        x = map_paired(preprocess, self.form.preprocessor, x, "x")
        y = map_paired(preprocess, self.form.target_preprocessor, y, "y")
        x, y = as_tensors("x", x, frames), as_tensors("y", y, frames)
        weight = None if self.form.inputs_only else as_tensors("sample_weight", weight, frames)
        if self._weights and not self._weights.go_on_after(x, y, weight):
            self._weights = None
        if by_sample and (is_images(x) or is_records(y)):
            x = list(x) if isinstance(x, tuple) else x
            return Batch(x, list(y) if isinstance(y, tuple) else y, weight, len(x))
        return Batch(x, y, weight, _count_rows(x, y))

    def deliver(self, batch: Batch) -> Batch:
        batch.unchecked = y = batch.y
        if not isinstance(y, torch.Tensor) or y.dtype is torch.float64:
            batch.read_exact = None if y is None else partial(_itself, y)
        batch.x = self._place("x", batch.x)
        self.form.check_targets("A batch's y", y, batch.weight)
        batch.y = self._place("y", batch.y)
        batch.weight = self._place("sample_weight", batch.weight)
        return batch

    def _place(self, name: str, part: Any) -> Any:
        form = self.form
        if form.check_finite and name != "y":
            for path, leaf in named_leaves(part, f"A batch's {name}"):
                if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
                    check_finite(path, leaf)

        def place(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return form.place(leaf, is_input=name == "x")
            return placed(leaf, form.device, form.dtype) if hasattr(leaf, "to") else leaf

        return map_leaves(place, part)
