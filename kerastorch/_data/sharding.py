"""Dividing a stream, whose rows have no indices, between workers."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch

from kerastorch._data.batch import Batch, Delivery
from kerastorch._data.order import share_rows
from kerastorch._tree import leaves, map_tensors


def _fingerprint(batch: Batch | None) -> list[int] | None:
    if batch is None:
        return None
    tensors = [leaf for leaf in leaves((batch.x, batch.y)) if isinstance(leaf, torch.Tensor)]
    flat = [tensor.detach().cpu().to_dense().flatten().contiguous() for tensor in tensors]
    return [zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in flat]


def _split(batch: Batch, delivery: Delivery) -> Batch:
    parts = (batch.x, batch.y, batch.weight)
    if not all(torch.is_tensor(leaf) and leaf.shape[:1] == (batch.size,) for leaf in leaves(parts)):
        # No way to cut it by rows, so one worker takes it all.
        return replace(batch, stand_in=delivery.workers.rank > 0)
    rows, stand_in = share_rows(range(batch.size), delivery)
    x, y, weight = map_tensors(lambda tensor: tensor[rows.start : rows.stop], parts)
    return Batch(x, y, weight, len(rows), stand_in)


def share_stream(batches: Iterator[Batch], delivery: Delivery) -> Iterator[Batch]:
    """Yield this worker's batches, as many on each worker.

    A batch that every worker holds is cut by rows. Batches that differ come from a stream that
    is sharded already, and are kept whole.
    """
    workers = delivery.workers
    for batch in chain(batches, iter(lambda: None, 0)):
        prints = workers.gather(_fingerprint(batch))
        if all(one is None for one in prints):
            return
        if None in prints:
            lender = next(rank for rank, one in enumerate(prints) if one is not None)
            borrowed = workers.gather(batch if workers.rank == lender else None)[lender]
            assert borrowed is not None
            yield batch or replace(borrowed, stand_in=True)
        else:
            assert batch is not None
            yield _split(batch, delivery) if prints.count(prints[0]) == len(prints) else batch
