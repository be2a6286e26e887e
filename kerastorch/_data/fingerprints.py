"""Recognising data again, in another process and on another machine."""

import copy
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from kerastorch._base.random import keeping_random_state, seed_host
from kerastorch._base.undo import refill
from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import Source
from kerastorch._data.datasets import Indexed
from kerastorch._data.order import RowOrder
from kerastorch._data.readers import ArrayReader, TensorReader, as_reader
from kerastorch._data.wrappers import datasets_in, keeping_generators, stored_targets

_SAMPLES = 32  # Those that are read from a dataset.
_MOST_VALUES = 2**21  # Of a larger array, runs of rows are read from 16 places.
_WIDEST = 2**16  # Of a wider row, values are taken at even steps.
_BUCKETS = 64
_ARGUMENTS = ("x", "y", "sample_weight")
Rows = range | NDArray[np.int64]


class Fingerprint(TypedDict):
    """Plain data, so that a backup can hold it."""

    rows: int
    sketches: dict[str, bytes]  # These allow for rounding.
    checksum: int | None  # This does not, and is None if some of the data is random.


def fingerprint(source: Source, device: torch.device) -> Fingerprint | None:
    """Return None for a stream. The data and the random states are left as they were."""
    if isinstance(source, Arrays):
        rows = _as_rows(source.order.rows)
        parts = {reader.name: _most_of(reader, rows) for reader in source.arrays.readers}
        chosen = torch.from_numpy(_spread(rows, _SAMPLES))
        for reader in source.arrays.readers:  # By these, the same rows in a dataset compare.
            parts[f"samples of {reader.name}"] = _rows_of(reader, chosen)
        for _, raw in source.arrays.raw:  # Data in other units is the same once it is standardised.
            with suppress(TypeError, ValueError):  # It need not be numbers.
                numbers = as_reader(raw.name, raw.take(chosen), _numeric_columns)
                parts[f"raw {raw.name}"] = _rows_of(numbers, torch.arange(len(chosen)))
            # Other words or labels may get the same ids, which the backup would then misname.
            if f"raw {raw.name}" not in parts and not hasattr(taken := raw.take(chosen), "columns"):
                texts = [one for one in np.asarray(taken, object).flat if isinstance(one, str)]
                if sums := [one for _, one in _numbers_in(texts, "") if one.size]:
                    parts[f"raw {raw.name}"] = np.vstack(sums)
        return _summed_up(len(rows), parts, is_whole=True)
    if (dataset := dataset_of(source)) is None:
        return None
    rows, parts = _rows_in_use(source, dataset), {}
    if (targets := stored_targets(dataset)) is not None:
        parts["targets"] = _most_of(TensorReader("targets", targets), rows)
    for name, tensor, own_rows in _stored_tensors(dataset, rows):
        parts[name] = _most_of(TensorReader(name, tensor), own_rows)
    with keeping_random_state(device), _left_as_it_was(dataset):
        # Under fixed seeds, a flip that may or may not show does the same in every run.
        first, second = (_read_samples(dataset, _spread(rows, _SAMPLES), seed) for seed in (1, 2))
    steady = {k: v for k, v in first.items() if k in second and _is_same(v, second[k])}
    return _summed_up(len(rows), parts | steady, is_whole=0 < len(steady) == len(first))


def _numeric_columns(name: str, frame: Any) -> NDArray[Any]:
    columns = (np.asarray(frame[key]) for key in sorted(frame.columns, key=str))
    return np.column_stack([column for column in columns if column.dtype.kind == "f"])


def difference(saved: Fingerprint | None, now: Fingerprint | None) -> str | None:
    """Say in what two sets of data are known to differ."""
    if saved is None or now is None:
        return None
    if saved["rows"] != now["rows"]:
        return f"{saved['rows']} rows in the backup, {now['rows']} here"
    for name, sketched in now["sketches"].items():
        if not is_close(sketched, saved["sketches"].get(name, sketched)):
            return f"the values differ in {name.removeprefix('samples of ').removeprefix('raw ')}"
    return None


def dataset_of(source: Source) -> Any:
    """Return the map-style dataset that a source reads, if there is one."""
    loader = getattr(source, "data", None)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    with suppress(TypeError, NotImplementedError):
        return loader.dataset if len(loader.dataset) else None  # type: ignore[arg-type]
    return None


def sketch(matrix: NDArray[Any]) -> bytes:
    """Sum a matrix up by bands of rows and of columns, each with how far rounding may move it.

    A checksum would not do, since another CPU may round the same preprocessing otherwise.
    """
    values = np.nan_to_num(matrix.real.astype(np.float64), posinf=0, neginf=0)
    sums, limits = [np.array(values.shape)], [np.zeros(2)]
    with np.errstate(all="ignore"):
        squares, spreads = values**2, (values - values.mean(0)) ** 2
        for axis in (0, 1):
            count = values.shape[axis]
            band = np.arange(count) * min(count, _BUCKETS) // count
            lines = np.moveaxis(values, axis, 0) @ _weights(values.shape[1 - axis])
            sums.append(np.bincount(band, lines * _weights(count)))
            size, spread = (np.bincount(band, v.sum(1 - axis)) ** 0.5 for v in (squares, spreads))
            is_exact = matrix.dtype.kind in "bi"  # Not uint8: image decoders round, too.
            limits.append(1e-9 * size if is_exact else 1e-2 * spread + 1e-4 * size + 1e-6)
    return np.concatenate([*sums, *limits]).astype("<f8").tobytes()


def is_close(first: bytes, second: bytes) -> bool:
    """Say whether two sketches may be of the same values."""
    one, other = (np.frombuffer(sketched, "<f8").reshape(2, -1) for sketched in (first, second))
    with np.errstate(all="ignore"):
        return one.shape == other.shape and not any(
            np.abs(one[0] - other[0]) > np.maximum(one[1], other[1])
        )


def as_matrix(values: Tensor, rows: int = 1) -> NDArray[Any]:
    """Return a tensor's values in so many rows, thinned out where those are very long."""
    flat = values.detach().to_dense().reshape(rows, -1)
    flat = flat[:, :: -(-flat.shape[1] // _WIDEST) or 1].cpu()
    flat = flat.float() if flat.is_floating_point() and flat.element_size() < 4 else flat
    return flat.resolve_conj().clone().numpy()  # After `numpy`, a tensor cannot be resized.


def _weights(count: int) -> NDArray[np.float64]:
    """Far from 0, so that each value counts, and of both signs, so that rounding cancels."""
    drawn = np.random.RandomState(0).uniform(-1, 1, count)  # NumPy keeps this stream as it is.
    return np.asarray(drawn + np.sign(drawn))


def _summed_up(rows: int, parts: dict[str, NDArray[Any]], is_whole: bool) -> Fingerprint:
    checksum = rows
    for matrix in parts.values():
        checksum = zlib.crc32(matrix.tobytes(), checksum)
    sketches = {name: sketch(matrix) for name, matrix in parts.items() if matrix.size}
    return {"rows": rows, "sketches": sketches, "checksum": checksum if is_whole else None}


def _as_rows(rows: Any) -> Rows:
    return rows if isinstance(rows, range) else np.asarray(rows, np.int64)


def _at(rows: Rows, places: NDArray[np.int64]) -> NDArray[np.int64]:
    return rows.start + places * rows.step if isinstance(rows, range) else rows[places]


def _spread(rows: Rows, count: int, run: int = 1) -> NDArray[np.int64]:
    """Pick `count` runs of rows at even distances, or all rows if they are no more."""
    if len(rows) <= count * run:
        return _at(rows, np.arange(len(rows)))
    starts = np.arange(count) * (len(rows) - run) // (count - 1)
    return _at(rows, (starts[:, None] + np.arange(run)).ravel())


def _rows_of(reader: ArrayReader, rows: Tensor) -> NDArray[Any]:
    blocks = rows.split(max(1, _MOST_VALUES // reader.row_bytes))
    return np.concatenate([as_matrix(reader.take(block), len(block)) for block in blocks])


def _most_of(reader: ArrayReader, rows: Rows) -> NDArray[Any]:
    run = _MOST_VALUES // 16 // max(1, int(np.prod(reader.shape[1:])))
    return _rows_of(reader, torch.from_numpy(_spread(rows, 16, max(1, run))))


def _rows_in_use(source: Any, dataset: Any) -> Rows:
    order = source._order if isinstance(source, Indexed) else source.data.batch_sampler
    if isinstance(sampler := getattr(order, "sampler", None), SubsetRandomSampler):
        return np.sort(np.asarray(sampler.indices, np.int64))
    if isinstance(sampler, range | list | np.ndarray) and np.asarray(sampler).dtype.kind == "i":
        return np.sort(np.asarray(sampler, np.int64), axis=None)
    return _as_rows(order.rows) if isinstance(order, RowOrder) else range(len(dataset))


def _stored_tensors(dataset: Any, rows: Rows) -> Iterator[tuple[str, Tensor, Rows]]:
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, np.asarray(dataset.indices, np.int64)[rows]
    if type(dataset) is TensorDataset:
        for name, tensor in zip(_ARGUMENTS, dataset.tensors, strict=False):
            yield name, tensor, rows


@contextmanager
def _left_as_it_was(dataset: Any) -> Iterator[None]:
    """Undo what reading does to a dataset. A file that it opens must not reach loader processes."""
    with keeping_generators(dataset), ExitStack() as undo:
        for one in datasets_in(dataset):
            if type(attributes := getattr(one, "__dict__", None)) is dict:
                for held in (attributes, *attributes.values()):
                    if type(held) in (dict, list, set):
                        undo.callback(_put_back, held, copy.copy(held))
        yield


def _put_back(held: Any, before: Any) -> None:
    if isinstance(held, dict) and len(held) == len(before):
        held.update(before)  # Never empty, as another thread may be reading the dataset.
    elif len(held) != len(before):
        refill(held, before)


def _read_samples(dataset: Any, rows: NDArray[np.int64], seed: int) -> dict[str, NDArray[Any]]:
    if any(hasattr(one, "set_epoch") for one in datasets_in(dataset)):
        return {}  # What it gives depends on how far training has come.
    seed_host(seed)
    found: dict[str, list[NDArray[Any]]] = {}
    try:
        for row in rows.tolist():
            sample = dataset[row]
            is_split = isinstance(sample, tuple | list) and len(sample) <= len(_ARGUMENTS)
            parts = zip(_ARGUMENTS, sample, strict=False) if is_split else [("x", sample)]
            for name, part in parts:
                for place, values in _numbers_in(part, f"samples of {name}"):
                    found.setdefault(place, []).append(values)
    except Exception:  # It may work only in a loader process. If not, training will say so.
        return {}
    return {  # Samples of several lengths make one long row.
        name: np.vstack(each) if len({one.size for one in each}) == 1 else np.hstack(each)
        for name, each in found.items()
    }


def _numbers_in(value: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the arrays, images, numbers and texts in a sample, each as one row."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):
        value = os.path.basename(value)  # Its folder may have moved.
    if isinstance(value, str | bytes):
        text = value.encode(errors="replace") if isinstance(value, str) else value
        value = zlib.crc32(text)
    elif not isinstance(value, Mapping) and hasattr(value, "to_dict"):  # A graph, or a frame's row.
        value = value.to_dict()
    if isinstance(value, Tensor):
        yield name, as_matrix(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers_in(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list) and not all(type(v) in (int, float) for v in value):
        for index, item in enumerate(value):
            yield from _numbers_in(item, f"{name}[{min(index, 8)}]")
    elif (array := np.asarray(value)).dtype.kind in "biufc":
        yield name, array.reshape(1, -1)[:, :: -(-array.size // _WIDEST) or 1].copy()


def _is_same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
