"""Dividing a stream, whose rows have no indices, between workers."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerastorch._base.random import (
    draw_seed,
    get_random_state,
    keeping_random_state,
    seed_host,
    set_random_state,
)
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._data.batch import Batch, BatchFormat
from kerastorch._data.order import share_rows
from kerastorch._data.samples import is_images, is_records
from kerastorch._devices.device import CPU

_SKETCH = 256  # So many of the smallest checksums are a fair sample, and the same on each worker.


def drawing_alike(start: Callable[[], Iterator[Batch]], form: BatchFormat) -> Iterator[Batch]:
    """Read a stream with the same random numbers on every worker, so that they shuffle alike."""
    seed = form.workers.from_rank_zero(draw_seed())
    with keeping_random_state(CPU):
        seed_host(seed)
        batches, state = start(), get_random_state(CPU)

    def read() -> Batch | None:
        nonlocal state
        with keeping_random_state(CPU):
            set_random_state(state, CPU)
            batch, state = next(batches, None), get_random_state(CPU)
        return batch

    return iter(read, None)


def _bytes_of(batch: Batch) -> list[NDArray[np.uint8]]:
    tensors = [leaf for leaf in leaves((batch.x, batch.y)) if isinstance(leaf, torch.Tensor)]
    flat = [tensor.detach().cpu().to_dense().flatten().contiguous() for tensor in tensors]
    return [tensor.view(torch.uint8).numpy() for tensor in flat]


def _fingerprint(batch: Batch) -> list[int]:
    return [zlib.crc32(part.data) for part in _bytes_of(batch)]


def _row_checksums(batch: Batch) -> list[int]:
    sums = [0] * batch.size
    for part in _bytes_of(batch):
        if part.size and batch.size and not part.size % batch.size:
            rows = part.reshape(batch.size, -1)
            sums = [zlib.crc32(row.data, start) for row, start in zip(rows, sums, strict=True)]
    return sums


def _check_rows_differ(sketches: list[list[int]]) -> None:
    """A shard that has few kinds of row shares them too, but then they repeat within it."""
    shared = set(sketches[0]).intersection(*sketches[1:])
    if len(shared) >= max(8, 0.9 * len(sketches[0])):
        raise ValueError(
            "Every worker's stream gave the same rows in another order, so each row counted "
            f"{len(sketches)} times in this pass. Shuffle with the global random state or with a "
            "generator that has one seed on all workers, or give each worker its own rows: "
            "itertools.islice(rows, model.worker_rank, None, model.worker_count)."
        )


def _split(batch: Batch, form: BatchFormat) -> Batch:
    parts = (batch.x, batch.y, batch.weight)
    if form.takes_samples and (is_images(batch.x) or is_records(batch.y)):
        rows, is_filler = share_rows(range(batch.size), form)
        x, y, weight = (None if one is None else one[rows.start : rows.stop] for one in parts)
        return Batch(x, y, weight, len(rows), is_filler)
    if not all(torch.is_tensor(leaf) and leaf.shape[:1] == (batch.size,) for leaf in leaves(parts)):
        # No way to cut it by rows, so one worker takes it all.
        return replace(batch, is_filler=form.workers.rank > 0)
    rows, is_filler = share_rows(range(batch.size), form)
    x, y, weight = map_tensors(lambda tensor: tensor[rows.start : rows.stop], parts)
    return Batch(x, y, weight, len(rows), is_filler)


def share_stream(
    batches: Iterator[Batch], form: BatchFormat, sharded: bool, is_first: bool
) -> Iterator[Batch]:
    """Yield this worker's batches, as many on each worker.

    A batch that every worker holds is cut by rows. Once the workers' batches differ, the stream
    is one that shards itself, and its batches are kept whole. The first pass shows whether it does.
    """
    workers, watches = form.workers, is_first and not sharded
    sketch: list[int] = []
    while True:
        batch = next(batches, None)
        mark: Any = batch and (sharded or _fingerprint(batch))
        marks = workers.gather(mark)
        if marks.count(None) == len(marks):
            if watches and sharded:
                _check_rows_differ(workers.gather(sketch))
            return
        if not sharded and marks.count(mark) < len(marks):
            sharded = True
            if form.inputs_only:
                raise ValueError(
                    "The workers' streams give different batches, so their predictions have no "
                    "order. Give every worker the whole data, in one order: each takes its own "
                    "part of every batch, and all get the whole result."
                )
        if watches and sharded and batch is not None:
            sketch = sorted(sketch + _row_checksums(batch))[:_SKETCH]
        if None in marks:
            lender = next(rank for rank, one in enumerate(marks) if one is not None)
            borrowed: Any = workers.gather(batch if workers.rank == lender else None)[lender]
            batch = batch or replace(borrowed, is_filler=True)
        assert batch is not None
        yield batch if sharded else _split(batch, form)
