"""Running totals that stay on the device until someone asks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def _read(column: Sequence[Any]) -> Floats:
    on_device = sum(isinstance(value, torch.Tensor) for value in column)
    if on_device == len(column):
        return torch.stack(list(column)).cpu().double().numpy()
    return np.array([float(value) for value in column] if on_device else column, dtype=np.float64)


class Sums:
    """Adds up rows of tensors and numbers, column by column, in float64.

    Adding a row only keeps it, so it launches no kernel and waits for no device.
    """

    def __init__(self, means: bool = False) -> None:
        self._means = means  # Rows are (mean, extent), and the first total is of their products.
        self._rows: list[tuple[Any, ...]] = []
        self._totals: list[Floats] = []
        self._limit = 1

    def add(self, row: tuple[Any, ...]) -> None:
        self._rows.append(row)
        if len(self._rows) >= self._limit:
            self.totals()

    def totals(self) -> list[Floats]:
        if self._rows:
            columns = [_read(column) for column in zip(*self._rows, strict=True)]
            self._rows = []
            if self._means:
                columns[0] = np.where(columns[1] > 0, columns[0], 0) * columns[1]
            if self._totals:
                pairs = zip(self._totals, columns, strict=True)
                columns = [np.concatenate([total[None], column]) for total, column in pairs]
            # cumsum adds strictly in order, so when we read cannot change the rounding.
            with np.errstate(invalid="ignore", over="ignore"):
                self._totals = [np.array(column.cumsum(0)[-1]) for column in columns]
            self._limit = min(256, 1 + 2**18 // sum(total.size for total in self._totals))
        return self._totals

    def state_dict(self) -> list[torch.Tensor]:
        return [torch.tensor(total) for total in self.totals()]

    def load_state_dict(self, *states: list[torch.Tensor]) -> None:
        """Start from the sum of `states`, of which there is one a worker."""
        columns = zip(*(state for state in states if state), strict=True)
        self._rows, self._totals = [], [torch.stack(column).sum(0).numpy() for column in columns]
