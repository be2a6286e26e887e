"""Windows of a time series, and sequences padded to one length."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import Dataset

from kerastorch._base.messages import check_choice, check_count
from kerastorch._base.tree import describe
from kerastorch._data.file_datasets import in_batches
from kerastorch._data.readers import is_frame
from kerastorch._data.wrappers import changed


class TimeseriesDataset(Dataset[Any]):
    """Windows that are cut on demand, so that the series is in memory once, or not at all."""

    def __init__(self, data: Any, targets: Any, starts: range, span: int, rate: int) -> None:
        self._data, self._targets = data, targets
        self._starts, self._span, self._rate = starts, span, rate
        # For "x" and "y", if they came from frames: the names, and which columns to read.
        self._names: dict[str, list[str]] = {}
        self._chosen: dict[str, list[int]] = {}

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        start = self._starts[index]
        window = self._read("x", self._data[start : start + self._span : self._rate])
        return window if self._targets is None else (window, self._read("y", self._targets[start]))

    def _read(self, place: str, values: Any) -> Any:
        return values.take(self._chosen[place], -1) if place in self._chosen else _copy(values)

    def _with_frame_columns(self, positions: Callable[[str, list[str]], list[int]]) -> Any:
        """Return these windows with the columns that a model picks by their names."""
        chosen = {
            place: found
            for place, names in self._names.items()
            if (found := positions(place, names)) != list(range(len(names)))
        }
        return self if chosen == self._chosen else changed(self, _chosen=chosen)


def _copy(values: Any) -> Any:
    """Windows overlap, so one that a module changed in place would change the others."""
    if isinstance(values, np.ndarray):
        return np.array(values)
    return values.clone() if isinstance(values, torch.Tensor) else values


def _by_position(name: str, values: Any) -> Any:
    """Return something whose indices are time steps. A pandas index may say otherwise."""
    if hasattr(values, "to_numpy") or isinstance(values, list | tuple | range):
        is_table, values = is_frame(values), np.asarray(values)
        # A frame of floats and flags arrives as objects. One series of them may be labels.
        if values.dtype == object and (is_table or name == "data"):
            try:
                return values.astype(np.float64)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"{name} must hold numbers only ({error}). Drop columns of dates and text, or "
                    "turn them into numbers."
                ) from error
    if not getattr(values, "shape", ()):
        raise TypeError(f"{name} must be an array with time first, but got {describe(values)}.")
    return values


def timeseries_dataset_from_array(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
) -> Any:
    """Cut a time series into sliding windows, each with its target.

    The windows are the same as Keras's. They are cut as they are read, so the series is not copied
    for each window, and may stay on disk. A series that is too short for one window is an error.

    Args:
        data: The series, with time on the first axis. It may be an array, a tensor, a frame of
            numbers, a memmap or an h5py dataset. A model remembers the column names of a frame,
            and selects the columns of later windows by name.
        targets: The targets, where `targets[i]` belongs to the window that *starts* at step `i`. So
            to forecast the step after each window, pass `data[sequence_length:]`. Windows that
            have no target are left out. Pass `None` for windows without targets.
        sequence_length: The number of time steps in a window.
        sequence_stride: The distance between the starts of two successive windows.
        sampling_rate: The distance between two successive steps within a window. With 2, a window
            holds `data[i]`, `data[i + 2]` and so on.
        batch_size: The number of windows in a batch, or `None` to get a `Dataset` of single windows
            in the order of time.
        shuffle: Whether the loader visits the windows in a new random order in each pass. `predict`
            still returns its rows in the order of time.
        seed: The seed of that order. By default, it follows `set_random_seed`.
        start_index: The first step of `data` that a window may include. Use it with `end_index` to
            keep the last part of a series for validation. It does not shift `targets`.
        end_index: The step before which every window must end. It does not limit `targets`.

    Returns:
        A `DataLoader` of `(windows, targets)`, or of windows alone. A batch of windows has the
        shape `(batch_size, sequence_length, ...)`. With `batch_size=None`, the underlying
        `Dataset`.

    Example:
        >>> import numpy as np
        >>> from kerastorch.utils import timeseries_dataset_from_array
        >>> series = np.arange(6)
        >>> windows, targets = next(iter(timeseries_dataset_from_array(series, series[3:], 3)))
        >>> windows.tolist(), targets.tolist()
        ([[0, 1, 2], [1, 2, 3], [2, 3, 4]], [3, 4, 5])
    """
    check_count("sequence_length", sequence_length)
    check_count("sequence_stride", sequence_stride)
    check_count("sampling_rate", sampling_rate)
    check_count("start_index", start_index, 0, optional=True)
    check_count("end_index", end_index, optional=True)
    frames = {place: one for place, one in (("x", data), ("y", targets)) if is_frame(one)}
    data = _by_position("data", data)
    targets = None if targets is None else _by_position("targets", targets)
    first, end = start_index or 0, end_index or len(data)
    if end > len(data):
        raise ValueError(f"end_index is {end}, but data has {len(data)} steps. Leave it out.")
    span = (sequence_length - 1) * sampling_rate + 1
    stop = min(end - span + 1, len(data if targets is None else targets))
    if stop <= first:
        raise ValueError(
            f"No window fits: each spans {span} steps and must lie in data[{first}:{end}]"
            + ("" if targets is None else f", and start at one of the {len(targets)} targets")
            + ". Pass more steps, or a smaller sequence_length."
        )
    starts = range(first, stop, sequence_stride)
    dataset = TimeseriesDataset(data, targets, starts, span, sampling_rate)
    dataset._names = {place: list(map(str, one.columns)) for place, one in frames.items()}
    return in_batches(dataset, batch_size, shuffle, seed)


def pad_sequences(
    sequences: Iterable[Any],
    maxlen: int | None = None,
    dtype: DTypeLike | None = None,
    padding: Literal["pre", "post"] = "pre",
    truncating: Literal["pre", "post"] = "pre",
    value: Any = 0.0,
) -> NDArray[Any]:
    """Pad and truncate sequences to the same length, and stack them into one array.

    To turn sentences into padded ids, use `preprocessing.Text` instead.

    Args:
        sequences: Lists, arrays or tensors, whose steps are numbers or vectors of one shape.
        maxlen: The length of the result's rows. By default, that of the longest sequence.
        dtype: The dtype of the result. The default is int32, as in Keras. But where Keras would cut
            fractions off, values that int32 cannot hold are an error, so pass `"float32"` for
            those.
        padding: Whether a short sequence is padded at the start (`"pre"`) or the end (`"post"`).
        truncating: Whether a long sequence loses its start (`"pre"`) or its end (`"post"`).
        value: The value to pad with.

    Returns:
        A NumPy array of shape `(len(sequences), maxlen, ...)`.

    Example:
        >>> from kerastorch.utils import pad_sequences
        >>> pad_sequences([[1], [2, 3, 4]], maxlen=2).tolist()
        [[0, 1], [3, 4]]
        >>> pad_sequences([[1], [2, 3, 4]], padding="post").tolist()
        [[1, 0, 0], [2, 3, 4]]
    """
    check_count("maxlen", maxlen, optional=True)
    check_choice("padding", padding, ["pre", "post"])
    check_choice("truncating", truncating, ["pre", "post"])
    rows = [one.numpy(force=True) if torch.is_tensor(one) else one for one in sequences]
    for row in rows:
        if isinstance(row, str) or not hasattr(row, "__len__"):
            raise ValueError(
                f"sequences must hold a list or an array for each sample, but has {describe(row)}. "
                "For sentences, use kerastorch.preprocessing.Text."
            )

    def converted(values: Any) -> NDArray[Any]:
        if dtype is not None:
            return np.asarray(values, dtype)
        array = np.asarray(values)
        with np.errstate(invalid="ignore"):
            if array.dtype.kind not in "biuf" or (array.astype(np.int32) != array).any():
                raise ValueError(
                    f"The default dtype, int32, cannot hold {str(values)[:60]}. Pass another, such "
                    "as dtype='float32', 'int64' or object."
                )
        return array.astype(np.int32)

    length = maxlen or max(map(len, rows), default=0)
    cut = slice(-length, None) if truncating == "pre" else slice(length)
    arrays = {index: converted(row[cut]) for index, row in enumerate(rows) if len(row)}
    shape = next((array.shape[1:] for array in arrays.values()), ())
    # With dtype=str, each array is as wide as its own longest word.
    kind = np.result_type(converted(value), *{array.dtype for array in arrays.values()})
    result = np.full((len(rows), length, *shape), converted(value), kind)
    for index, array in arrays.items():
        if array.shape[1:] != shape:
            raise ValueError(
                f"The steps of sequence {index} have the shape {array.shape[1:]}, but earlier ones "
                f"have {shape}. Only the length may differ."
            )
        result[index, slice(-len(array), None) if padding == "pre" else slice(len(array))] = array
    return result
