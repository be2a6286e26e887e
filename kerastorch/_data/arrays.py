"""In-memory data, sliced by whole batches."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from kerastorch._base.messages import warn
from kerastorch._base.tree import leaves, named_leaves, with_leaves
from kerastorch._data.batch import Batch, BatchFormat, Source, check_finite, is_finite
from kerastorch._data.order import RowOrder, own_generators, share_rows
from kerastorch._data.raw import RawReader, map_paired, preprocessed_readers
from kerastorch._data.readers import (
    BLOCK_BYTES,
    ArrayReader,
    Rows,
    StoredReader,
    TensorReader,
    as_readers,
    as_rows,
    blocks_of,
)
from kerastorch._devices.device import capabilities
from kerastorch._devices.transfer import send
from kerastorch.exceptions import PerformanceWarning

_PLAIN = frozenset(map(np.dtype, ["float32", "float64", "int64", "int32", "uint8", "bool"]))


class AlignedArrays:
    """Inputs, targets and weights, with a reader for each array and one length for all."""

    def __init__(self, x: Any, y: Any, weight: Any, form: BatchFormat) -> None:
        x, y = form.take_target(x, y)
        self.raw: list[tuple[Any, RawReader]] = []  # The parts that have a preprocessor, with it.

        def preprocessed(preprocessor: Any, value: Any, name: str) -> Any:
            self.raw.append((preprocessor, raw := RawReader(name, value)))
            # A callback may write to an array. A list or a frame is read once in any case.
            is_live = isinstance(value, np.ndarray | torch.Tensor) and not form.unchanging
            return preprocessed_readers(preprocessor, raw, form.reads_again and not is_live)

        plain = partial(as_readers, read_frame=form.frames)
        self.x = map_paired(preprocessed, form.preprocessor, x, "x", plain)
        self.y = map_paired(preprocessed, form.target_preprocessor, y, "y", plain)
        self.fixed_shapes = all(one.fixed_shape for one, _ in self.raw)
        self.weight = as_readers("sample_weight", weight, form.frames)
        self.flat = isinstance(self.x, ArrayReader) and all(
            part is None or isinstance(part, ArrayReader) for part in (self.y, self.weight)
        )
        parts = (self.x, self.y, self.weight)
        self.readers: list[ArrayReader] = (
            [part for part in parts if part is not None] if self.flat else leaves(parts)
        )
        self.inputs = 1 if self.flat else len(leaves(self.x))
        self.rows = self.readers[0].shape[0] if self.inputs else 0
        if self.rows == 0:
            raise ValueError("x has no rows. Pass at least one sample.")
        for reader in self.readers:
            if reader.shape[0] != self.rows:
                raise ValueError(
                    f"{self.readers[0].name} has {self.rows} rows, but {reader.name} has "
                    f"{reader.shape[0]}. Every array needs one entry a sample on its first axis. "
                    "A list of arrays means several inputs or targets: if it holds one array a "
                    "sample, join them with numpy.stack."
                )
        if form.check_finite or self.weight is not None:
            self._check_finite(form)

    def __len__(self) -> int:
        return self.rows

    def _check_finite(self, form: BatchFormat) -> None:
        """Check what is in RAM. The rest is checked as it is read, to save a pass over the disk."""
        # What is finite as a float64 may not be as a float32.
        dtype = torch.promote_types(form.dtype, torch.float32)
        targets, has_gaps = leaves(self.y), False
        for reader in self.readers if form.check_finite else targets:
            for start, block in reader.blocks_to_check():
                if not (block.is_floating_point() or block.is_complex()):
                    break
                narrow = block.to(dtype.to_complex() if block.is_complex() else dtype)
                if reader in targets:
                    has_gaps = has_gaps or not is_finite(narrow)
                else:
                    check_finite(reader.name, narrow, start)
        start = 0
        for y, weight in (
            read_in_blocks((self.y, self.weight), range(self.rows)) if has_gaps else ()
        ):
            form.check_targets("y", y, weight, start)
            start += len(leaves(y)[0])

    def sample_shapes(self) -> Any:
        """Return the inputs' and the targets' nesting, with the shape of one row for each array."""
        named = named_leaves({"x": self.x, "y": self.y})
        return {name: reader.shape[1:] for name, reader in named}


def read_in_blocks(nested: Any, rows: range | torch.Tensor) -> Iterator[Any]:
    """Yield `rows` of nested readers, in the same nesting."""
    if readers := leaves(nested):
        for block in blocks_of(rows, sum(reader.row_bytes for reader in readers)):
            yield with_leaves(nested, [reader.take(block) for reader in readers])


class Arrays(Source):
    def __init__(self, arrays: AlignedArrays, order: RowOrder) -> None:
        self.arrays, self.order, self.form = arrays, order, order.form
        self.steps, self.rows = order.steps(), order.count()
        self.generators = own_generators(order.sampler)
        self._readers, self.in_memory = arrays.readers, arrays.fixed_shapes
        self._row_bytes = sum(reader.row_bytes for reader in arrays.readers)
        self._rounds = self.form.dtype is not torch.float64 and any(
            reader.values.dtype in (torch.float64, np.float64)
            for reader in arrays.readers[arrays.inputs :]
        )
        for reader in arrays.readers if order.shuffle and self.steps != 1 else ():
            if isinstance(reader, StoredReader) and reader.unpacks_again():
                warn(
                    f"{reader.name} is compressed in chunks of many rows, and a shuffled batch "
                    "unpacks a whole chunk for each row, which is many times slower. Read it into "
                    "memory (dataset[:]), store it uncompressed or with one row a chunk, or pass "
                    "shuffle=False.",
                    PerformanceWarning,
                )
        counts = self.form.workers.gather(arrays.rows)
        if len(set(counts)) > 1:
            raise ValueError(
                f"The workers were given {counts} rows. Give every worker the whole data: "
                "each takes its own part of every batch."
            )
        in_ram = all(reader.in_ram for reader in arrays.readers)
        if not (in_ram and self.form.unchanging and self.steps != 1):
            return
        if capabilities(self.form.device).has_room_for(arrays.rows * self._row_bytes):
            self._readers = [self._moved(index) for index in range(len(arrays.readers))]

    def _moved(self, index: int) -> ArrayReader:
        """Move an array block by block, or the host would need a pinned copy of all of it."""
        reader, is_input = self.arrays.readers[index], index < self.arrays.inputs
        placed = [self.form.place(block, is_input) for block in reader.blocks()]
        return TensorReader(reader.name, torch.cat(placed))

    def batches(self, number: int = 0, skip: int = 0) -> Iterator[Batch]:
        order = self.order
        if self.form.workers.count > 1:
            return map(self._share, order.draw_batches(number)[skip:])
        rows = order.draw(number) if order.shuffle or order.sampler is not None else order.rows
        return self._slice(rows, order.sizes(len(rows)), skip)

    def targets(self) -> Iterator[Any]:
        return read_in_blocks(self.arrays.y, self.order.rows)

    def first_rows(self, count: int) -> Batch:
        """Return them as a batch, without drawing an order."""
        rows = self.order.rows[:count]
        return self._assemble(self._take(as_rows(rows)), len(rows))

    def fingerprint(self) -> torch.Tensor:
        # Not a checksum, since another CPU may round the same preprocessing otherwise.
        rows = self.order.rows
        chosen = torch.as_tensor(rows[:: max(1, len(rows) // 16)])
        sums = [torch.tensor([len(rows)], dtype=torch.float64)]
        for reader in self.arrays.readers:
            values = reader.take(chosen).cpu().reshape(len(chosen), -1).real.double()
            values = values.nan_to_num(0, 0, 0) * torch.linspace(1, 2, values.shape[1])
            sums += [values.relu().sum(1), (-values).relu().sum(1)]
        return torch.cat(sums)

    def _slice(self, rows: range | torch.Tensor, sizes: list[int], skip: int) -> Iterator[Batch]:
        """Gather a block of many small batches with one call, and hand it out in pieces."""
        per_block = max(1, BLOCK_BYTES // (self._row_bytes * self.order.batch_size))
        starts = [0, *accumulate(sizes)]
        # Blocks start at the same batches after a resume: alignment in memory can change rounding.
        for first in range(skip - skip % per_block, len(sizes), per_block):
            block = sizes[first : first + per_block]
            part = rows[starts[first] : starts[first + len(block)]]
            taken = self._take(as_rows(part))
            if len(block) == 1:
                pieces = [taken]
            else:
                # Unlike views, these pieces share no history, so each may be changed in place.
                split = [values.unsafe_split_with_sizes(block) for values in taken]
                pieces = list(zip(*split, strict=True))  # type: ignore[arg-type]
            for index in range(max(0, skip - first), len(block)):
                batch = self._assemble(pieces[index], block[index])
                if self._rounds:
                    batch.read_exact = partial(self._exact, rows, starts[first + index], batch.size)
                yield batch

    def _exact(self, rows: range | torch.Tensor, start: int, size: int) -> Any:
        part = torch.as_tensor(rows[start : start + size])
        return with_leaves(self.arrays.y, [reader.take(part) for reader in leaves(self.arrays.y)])

    def _share(self, rows: torch.Tensor) -> Batch:
        own, is_filler = share_rows(rows, self.form)
        batch = self._assemble(self._take(own), len(own))
        batch.is_filler, batch.share = is_filler, len(own) / len(rows)
        batch.read_exact = partial(self._exact, own, 0, len(own)) if self._rounds else None
        return batch

    def _take(self, rows: Rows) -> list[torch.Tensor]:
        arrays, form = self.arrays, self.form
        taken = [reader.take(rows) for reader in self._readers]
        for reader, values in zip(self._readers, taken, strict=True):
            if isinstance(reader, StoredReader) and reader in leaves(arrays.y):
                form.check_targets(
                    "y", *with_leaves((arrays.y, arrays.weight), taken[arrays.inputs :])
                )
            elif isinstance(reader, StoredReader) and form.check_finite:
                check_finite(reader.name, values)
        return [form.place(one, index < arrays.inputs) for index, one in enumerate(taken)]

    def _assemble(self, values: Sequence[torch.Tensor], size: int) -> Batch:
        arrays = self.arrays
        if arrays.flat:
            y = None if arrays.y is None else values[1]
            return Batch(values[0], y, None if arrays.weight is None else values[-1], size)
        x, y, weight = with_leaves((arrays.x, arrays.y, arrays.weight), values)
        return Batch(x, y, weight, size)


class OneBatch(Source):
    """Plain arrays that are a batch as they stand. Readers and an order would outlast its step."""

    in_memory, steps = True, 1

    def __init__(self, batch: Batch, targets: torch.Tensor, form: object) -> None:
        """`form` is equal for batches that differ only in their values and number of rows."""
        self.batch, self._targets, self.form, self.rows = batch, targets, form, batch.size

    @classmethod
    def of(cls, x: Any, y: Any, weight: Any, form: BatchFormat) -> "OneBatch | None":
        """Return None for anything that `Arrays` would have to convert, explain or refuse."""
        copies: list[torch.Tensor] = []
        placed, shapes = [], []
        for values in (x, y) if weight is None else (x, y, weight):
            if (copy := _own_copy(values)) is None:
                return None
            cast, (rows, *shape) = form.cast(copy, is_input=not copies), copy.shape
            if rows != x.shape[0] or rows < 2 or not is_finite(cast):  # BatchNorm needs two rows.
                return None
            copies.append(copy)
            placed.append(cast if cast.device == form.device else send(cast, form.device))
            shapes.append((shape, cast.dtype))
        batch = Batch(placed[0], placed[1], None if weight is None else placed[2], rows)
        if copies[1].dtype is torch.float64 and form.dtype is not torch.float64:
            batch.read_exact = lambda: copies[1]
        return cls(batch, copies[1], (form.dtype, shapes))

    def batches(self, number: int = 0, skip: int = 0) -> Iterator[Batch]:
        return iter([self.batch][skip:])

    def targets(self) -> Iterator[Any]:
        return iter([self._targets])


def _own_copy(values: Any) -> torch.Tensor | None:
    """Copy a plain array, or an in-place first layer would write into the user's data."""
    if type(values) is np.ndarray and values.ndim and values.dtype in _PLAIN:
        return torch.from_numpy(values.copy())
    if type(values) is torch.Tensor and values.ndim and values.layout == torch.strided:
        plain = values.detach() if values.requires_grad else values
        return plain.clone(memory_format=torch.contiguous_format)
    return None


def few_rows(x: Any, most: int, dtype: torch.dtype, device: torch.device) -> Batch | None:
    """Return up to `most` rows of plain floats as a batch, and None for anything else."""
    if type(x) not in (np.ndarray, torch.Tensor) or not (x.ndim and 0 < len(x) <= most):
        return None
    if (copy := _own_copy(x)) is None or not copy.is_floating_point():
        return None
    copy = copy if copy.dtype is dtype else copy.to(dtype)
    return Batch(copy if copy.device == device else send(copy, device), None, None, len(x))
