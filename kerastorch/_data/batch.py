"""A batch, where batches come from, and the dtype and device that they arrive in."""

import cmath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from kerastorch._base.tree import describe, leaves, named_leaves
from kerastorch._data.frames import FrameReader
from kerastorch._data.graphs import is_batch_object, target_of
from kerastorch._devices.device import CPU
from kerastorch._devices.transfer import send
from kerastorch._devices.workers import ONE_PROCESS, Workers

_MISSING = " To leave missing targets out, pass ignore_index=float('nan') to compile()."


@dataclass(slots=True)
class Batch:
    x: Any
    y: Any
    weight: Any
    size: int
    # A worker with no rows still has to join each update. It runs a filler with a count of 0.
    is_filler: bool = False
    # This worker's share of the whole batch's rows, where every worker knows its own.
    share: float | None = None
    # The targets before they left the CPU, where they could not be checked ahead of the run.
    unchecked: Any = None
    # Reads the targets again, where some were float64 before they were placed.
    read_exact: Callable[[], Any] | None = None

    def packed(self) -> Any:
        """Return the batch as a custom step receives it."""
        if self.weight is not None:
            return self.x, self.y, self.weight
        if self.y is not None:
            return self.x, self.y
        return (self.x,) if isinstance(self.x, tuple | list) else self.x


def unpack(batch: Any) -> tuple[Any, Any, Any]:
    """Split `x`, `(x, y)` or `(x, y, sample_weight)` into its three parts."""
    if not isinstance(batch, tuple | list) or type(batch) is PackedSequence:
        return batch, None, None
    if len(batch) == 2:
        return batch[0], batch[1], None
    if len(batch) == 3:
        return batch[0], batch[1], batch[2]
    if len(batch) == 1:
        return batch[0], None, None
    raise ValueError(
        f"A batch must be x, (x, y) or (x, y, sample_weight), but got {describe(batch)}. "
        "Nest several inputs or targets: ((x1, x2), (y1, y2))."
    )


@dataclass(slots=True)
class BatchFormat:
    """How a model wants its batches."""

    module: nn.Module
    frames: FrameReader
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32  # Of the module's parameters, or of their real parts.
    target_key: str | None = None
    key_required: bool = False  # False when the key is only remembered from an earlier fit.
    reads_labels: bool = False  # For lack of targets, the input "labels" is the target too.
    trained_targets: Callable[[Batch], Any] = attrgetter("y")
    inputs_only: bool = False
    check_finite: bool = False
    checks_weights: bool = False  # A step of the user's may want any third entry.
    second_input: str | None = None  # The second parameter of `forward`, if it defaults to None.
    least_rows: int = 1  # 2 for BatchNorm, which cannot train on a single row.
    workers: Workers = ONE_PROCESS
    unchanging: bool = False  # No callback writes to the data, so a copy of it stays right.
    takes_samples: bool = False  # A list of images is one input, as for a detector.
    parameters: tuple[str, ...] = ()  # Of `forward`.
    activations: Callable[[int], int] = int  # How many numbers a table's row of this width makes.
    preprocessor: Any = None  # Each is one, or a dict or tuple of them, as `Model` got it.
    target_preprocessor: Any = None
    reads_again: bool = False  # The rows will be read more than once.
    # From targets and weights to the targets without those NaNs that will not count.
    without_missing: Callable[[Any, Any], Any] | None = None

    def check_targets(self, name: str, y: Any, weight: Any, first_row: int | None = None) -> None:
        """Refuse NaN that would count. The model learns here of any that a weight of 0 hides."""
        if y is None or not (self.check_finite or weight is not None):
            return
        if first_row is None and all(is_finite(one) for one in leaves(y) if _is_on_cpu(one)):
            return
        y = y if self.without_missing is None else self.without_missing(y, weight)
        for path, leaf in named_leaves(y, name) if self.check_finite else ():
            if isinstance(leaf, torch.Tensor):
                check_finite(path, self.cast(leaf, is_input=False), first_row, _MISSING)

    def take_target(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Move the entry named by `target_key` from `x` to `y`."""
        key = self.target_key
        if key is not None and isinstance(x, Mapping) and key in x:
            y = x[key] if y is None else y
            x = {name: value for name, value in x.items() if name != key}
        elif key is not None and is_batch_object(x) and key in set(x.keys()):
            y = target_of(x, key) if y is None else y
        elif self.key_required:
            raise ValueError(
                f"y={key!r} names the target's key in dict samples, but the data gives "
                f"{describe(x)}. Pass one of its keys, or the targets themselves."
            )
        elif y is None and self.reads_labels and isinstance(x, Mapping):
            y = x.get("labels")
        return x, None if self.inputs_only else y

    def place(self, tensor: torch.Tensor, is_input: bool) -> torch.Tensor:
        tensor = self.cast(tensor, is_input)
        return tensor if tensor.device == self.device else send(tensor, self.device)

    def cast(self, tensor: torch.Tensor, is_input: bool) -> torch.Tensor:
        if tensor.is_floating_point():
            dtype = self.dtype if is_input or self.dtype is torch.float64 else torch.float32
            if tensor.dtype is not dtype:
                tensor = tensor.to(dtype)
        elif tensor.is_complex():
            tensor = tensor.to(self._complex_dtype())
        elif not is_input and tensor.dtype in (torch.int32, torch.int16):
            tensor = tensor.long()  # Torch's losses refuse these as labels, also in a user's own.
        return tensor

    def _complex_dtype(self) -> torch.dtype:
        tensors = chain(self.module.parameters(), self.module.buffers())
        like_floats = torch.complex128 if self.dtype is torch.float64 else torch.complex64
        return next((one.dtype for one in tensors if one.is_complex()), like_floats)


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def is_finite(tensor: torch.Tensor) -> bool:
    """A sum is much cheaper than a mask, and is finite only if every value is. It may overflow."""
    may_hold_nan = tensor.is_floating_point() or tensor.is_complex()
    return not may_hold_nan or tensor.layout != torch.strided or cmath.isfinite(tensor.sum().item())


def check_finite(
    name: str, tensor: torch.Tensor, first_row: int | None = None, advice: str = ""
) -> None:
    if is_finite(tensor):
        return
    bad = (~torch.atleast_1d(tensor).isfinite()).nonzero()
    if len(bad):
        where = "" if first_row is None else f" in row {first_row + int(bad[0, 0])}"
        raise ValueError(
            f"{name} holds NaN or infinity{where}, which would make the loss and the weights NaN. "
            "Drop or fill such values (sklearn.impute.SimpleImputer), or pass "
            f"check_finite=False if your module and loss handle them.{advice}"
        )


class Source(ABC):
    """Data that can be walked in batches, one pass at a time."""

    steps: int | None = None  # Batches in a pass, where that is known.
    rows: int | None = None
    in_memory = False  # Every row has the same shapes, and reading one runs no user code.
    generators: tuple[torch.Generator, ...] = ()  # Those that the order draws from.
    plain_tail = False  # `validation_split` was cut as release 0.1 did, for its backup's sake.
    taken = 0  # Items read from data that does not start again with each pass.

    @abstractmethod
    def batches(self, number: int = 0, skip: int = 0) -> Iterator[Batch]:
        """Start pass `number`, after its first `skip` batches.

        Whatever starting and skipping draw from random generators is drawn before this returns.
        """

    def catch_up(self, taken: int) -> None:  # noqa: B027
        """Read such data on to where an earlier process had got to."""

    def fingerprint(self) -> torch.Tensor | None:
        """Return a few numbers by which to recognise the data, if they are cheap to read."""
        return None

    def targets(self) -> Iterator[Any]:
        """Yield all targets, in blocks."""
        return iter(())
