"""Map-style datasets, and loaders whose batches we have to arrange ourselves."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
)

from kerastorch._data.batch import Batch, BatchFormat, Source
from kerastorch._data.loaders import for_prediction, is_sharded, with_last_batch
from kerastorch._data.order import RowOrder, own_generators, set_epoch, share_rows
from kerastorch._data.streams import Stream

_CARRIED_OVER = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class _Indices:
    """A batch sampler that is set anew for each pass, so that persistent workers serve them all.

    It draws when the loader first asks, as torch's samplers do. Drawing sooner would give several
    workers another order than the same loader gives one.
    """

    start: Callable[[], Iterable[Any]] = tuple

    def __iter__(self) -> Iterator[Any]:
        yield from self.start()


def _draw(order: RowOrder | Any, form: BatchFormat, number: int) -> list[Any]:
    """Return the rows of each batch of pass `number`."""
    if isinstance(order, RowOrder):
        return [rows.tolist() for rows in order.draw_batches(number)]
    set_epoch(order, number)
    set_epoch(getattr(order, "sampler", None), number)
    return form.workers.from_rank_zero(list(order))


class Indexed(Stream):
    """A dataset read through a `DataLoader`, in batches that `order` or a batch sampler picks."""

    def __init__(
        self, dataset: Any, order: RowOrder | Any, form: BatchFormat, options: Mapping[str, Any]
    ) -> None:
        self._indices = _Indices()
        if form.inputs_only or form.workers.count > 1:
            options = {name: one for name, one in options.items() if name != "in_order"}
        super().__init__(DataLoader(dataset, batch_sampler=self._indices, **options), form)
        self._order, self._has_processes = order, bool(options.get("num_workers"))
        if isinstance(order, RowOrder):
            self.steps, self.rows = order.steps(), order.count()
        else:
            self.steps = len(order) if hasattr(order, "__len__") else None
        self.generators = own_generators(self.data, order, getattr(order, "sampler", None))

    def batches(self, number: int = 0, skip: int = 0) -> Iterator[Batch]:
        # Loader processes have random states of their own, which only a replay restores. Without
        # them, one batch is enough to make the loader draw its order.
        replayed = skip if self._has_processes else min(skip, 1)
        fillers: deque[bool] = deque()
        order, form = self._order, self.form  # Not `self`, or a cycle would hold the dataset.

        def indices() -> Iterator[Any]:
            for rows in _draw(order, form, number)[skip - replayed :]:
                share, is_filler = share_rows(rows, form)
                fillers.append(is_filler)
                yield share

        self._indices.start = indices
        self._tell_datasets(number)
        self._draw_as_if_new()
        items = ((item, fillers.popleft()) for item in self._items())
        deque(islice(items, replayed), maxlen=0)
        return (self.deliver(replace(self.read(item), is_filler=idle)) for item, idle in items)

    def targets(self) -> Iterator[Any]:
        self._indices.start = partial(_draw, self._order, self.form, 0)
        return super().targets()


def _is_plain(loader: DataLoader[Any]) -> bool:
    """Say whether a `DataLoader` with the same options would give the same batches."""
    kind = type(loader)
    added = {name for base in kind.__mro__[: kind.__mro__.index(DataLoader)] for name in vars(base)}
    return not added & {"__iter__", "__len__", "_get_iterator", "_index_sampler"}


def from_loader(loader: DataLoader[Any], form: BatchFormat, training: bool) -> Source:
    """Use the user's loader as it is, unless rows would be lost, repeated or out of order."""
    if not training:
        loader = with_last_batch(loader)
    if not form.inputs_only:
        return _open_loader(loader, form, training)
    source = _open_loader(loader := for_prediction(loader), form, training)
    if isinstance(loader.sampler, Sized) and type(loader.batch_sampler) is BatchSampler:
        source.rows = len(loader.sampler)  # So that the result need not grow.
    return source


def _open_loader(loader: DataLoader[Any], form: BatchFormat, training: bool) -> Source:
    batch_sampler = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset) or batch_sampler is None:
        return Stream(loader, form)
    sharded = is_sharded(batch_sampler)
    if form.workers.count == 1 or not _is_plain(loader) or (training and sharded):
        return Stream(loader, form, sharded)
    options = {name: getattr(loader, name) for name in _CARRIED_OVER}
    if not sharded:
        return Indexed(loader.dataset, batch_sampler, form, options)
    if type(batch_sampler) is not BatchSampler:
        return Stream(loader, form, sharded)
    # A DistributedSampler pads with repeats, so it cannot count each row once.
    rows = range(len(loader.dataset))  # type: ignore[arg-type]
    order = RowOrder(rows, batch_sampler.batch_size * form.workers.count, form)
    return Indexed(loader.dataset, order, form, options)
