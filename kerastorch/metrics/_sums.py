"""Running totals that stay on the device until someone asks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_ROWS_A_BLOCK = 256
_MOST_HELD = 2**22  # Numbers that may wait on the device before they are read.


def _stacked(column: Sequence[Any]) -> Any:
    """Join values into one tensor where they are, unless they are of several kinds or places."""
    if len(column) == 1:
        return column
    places = {value.device if isinstance(value, torch.Tensor) else None for value in column}
    return torch.stack(column) if len(places) == 1 and None not in places else column  # type: ignore[arg-type]


def _read(values: Any) -> Floats:
    if isinstance(values, torch.Tensor):
        host = values.cpu()
        is_usual = host.dtype in (torch.float32, torch.int64)  # NumPy converts these faster.
        return np.array((host if is_usual else host.double()).numpy(), np.float64)
    tensor = torch.Tensor
    found = [(_read(v) if v.ndim else v.item()) if isinstance(v, tensor) else v for v in values]
    return np.array(found, np.float64)


class Sums:
    """Adds up rows of tensors and numbers, column by column, in float64.

    Adding a row only keeps it, so no batch waits for the device.
    """

    _blocks: tuple[list[Any], ...] = ()  # Earlier rows, with each column stacked.
    _held = 0

    def __init__(self, means: bool = False) -> None:
        self._means = means  # Rows are (mean, count), and the first total is of their products.
        self._rows: list[tuple[Any, ...]] = []
        self._totals: list[Floats] = []
        self._limit = 2  # Until the size of a row is known.

    def add(self, row: tuple[Any, ...]) -> None:
        self._rows.append(row)
        if len(self._rows) >= self._limit:
            self._close_block()
            if self._held > _MOST_HELD:
                self.totals()

    def is_empty(self) -> bool:
        return not (self._rows or self._blocks or self._totals)

    def _close_block(self) -> None:
        size = sum(value.numel() if torch.is_tensor(value) else 8 for value in self._rows[0])
        self._blocks += ([_stacked(column) for column in zip(*self._rows, strict=True)],)
        self._held, self._rows = self._held + size * len(self._rows), []
        self._limit = min(_ROWS_A_BLOCK, 1 + 2**18 // size)

    def totals(self) -> list[Floats]:
        if self._rows:
            self._close_block()
        blocks, self._blocks, self._held = self._blocks, (), 0
        for block in blocks:
            columns = list(map(_read, block))
            if self._means:
                columns[0] = np.where(columns[1] > 0, columns[0], 0) * columns[1]
            if self._totals:
                pairs = zip(self._totals, columns, strict=True)
                columns = [np.concatenate([total[None], column]) for total, column in pairs]
            with np.errstate(invalid="ignore", over="ignore"):
                self._totals = self._added(columns)
        return self._totals

    def mean(self) -> float:
        """Return the mean of rows that are (mean, count), or 0 if nothing has counted."""
        if len(self._rows) == 1 and not (self._blocks or self._totals):
            mean, count = map(float, self._rows[0])  # NumPy would take a tenth of a small step.
            return mean * count / count if count > 0 else 0.0
        total, counted = self.totals()
        return float(total / counted) if counted else 0.0

    def _added(self, columns: list[Floats]) -> list[Floats]:
        # cumsum adds strictly in order, so when we read cannot change the rounding.
        return [np.array((one.cumsum(0) if len(one) > 1 else one)[-1]) for one in columns]

    def state_dict(self) -> list[torch.Tensor]:
        return [torch.tensor(total) for total in self.totals()]

    def load_state_dict(self, *states: list[torch.Tensor]) -> None:
        """Start from the sum of `states`, of which there is one a worker."""
        parts = zip(*(state for state in states if state), strict=True)
        columns = [torch.stack(column).cpu().numpy() for column in parts]
        self._rows, self._blocks, self._held = [], (), 0
        with np.errstate(invalid="ignore", over="ignore"):
            self._totals = self._added(columns) if columns else []

    @classmethod
    def merged(cls, states: Sequence[list[torch.Tensor]]) -> list[torch.Tensor]:
        sums = cls()
        sums.load_state_dict(*states)
        return sums.state_dict()
