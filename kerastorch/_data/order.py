"""Which rows go into which batch."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch

from kerastorch._base.random import draw_seed
from kerastorch._data.batch import BatchFormat


def set_epoch(sampler: Any, number: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(number)


def own_generators(*holders: Any) -> tuple[torch.Generator, ...]:
    found = (getattr(holder, "generator", None) for holder in holders)
    return tuple(generator for generator in found if isinstance(generator, torch.Generator))


def share_rows(rows: Any, form: BatchFormat) -> tuple[Any, bool]:
    """Return this worker's rows of one batch, and whether they are only a filler."""
    part = form.workers.share(len(rows), form.least_rows)
    return (rows[: form.least_rows], True) if part is None else (rows[part], False)


@dataclass(frozen=True, slots=True)
class RowOrder:
    rows: range | torch.Tensor
    batch_size: int
    form: BatchFormat
    shuffle: bool = False
    sampler: Iterable[int] | None = None
    drop_last: bool = False

    def count(self) -> int | None:
        """Return how many rows a pass visits, before any are dropped."""
        if self.sampler is None:
            return len(self.rows)
        return len(self.sampler) if isinstance(self.sampler, Sized) else None

    def steps(self) -> int | None:
        count = self.count()
        return None if count is None else len(self.sizes(count))

    def sizes(self, count: int) -> list[int]:
        full, rest = divmod(count, self.batch_size)
        sizes = [self.batch_size] * full
        if rest and not self.drop_last:
            if full and rest < self.form.least_rows:
                sizes[-1] += rest
            else:
                sizes.append(rest)
        return sizes

    def draw(self, number: int) -> torch.Tensor:
        """Return the rows of pass `number`, in the same order on every worker."""
        workers = self.form.workers
        if self.sampler is not None:
            set_epoch(self.sampler, number)
            drawn = workers.from_rank_zero([int(row) for row in self.sampler])
            return torch.tensor(drawn, dtype=torch.int64)
        rows = self.rows
        rows = torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        if not self.shuffle:
            return rows
        generator = torch.Generator().manual_seed(workers.from_rank_zero(draw_seed()))
        return rows[torch.randperm(len(rows), generator=generator)]

    def draw_batches(self, number: int) -> Sequence[torch.Tensor]:
        rows = self.draw(number)
        sizes = self.sizes(len(rows))
        return rows[: sum(sizes)].split(sizes) if sizes else ()
