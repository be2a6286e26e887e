"""Running tiny steps on one CPU thread.

They gain nothing from a second, and wait for it whenever another process has its core. The choice
goes by the work's size and never by the clock, so that runs repeat.
"""

import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from kerastorch._base.layers import has_large_activations
from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import Batch
from kerastorch._engine.protocols import Trainer
from kerastorch._engine.step import Step

_MOST_PRODUCTS = 2**21  # Rows times weights. A 64-256-256-10 MLP on 24 rows has as many.
_MOST_WEIGHTS = 2**17  # The update itself is worth sharing from here on.
_LOCK = threading.Lock()
_USERS_SETTING: list[int] = []  # Once for each run that is under way.


def _is_tiny(step: Step) -> bool:
    """Say so only of a network for a table, in which each weight meets each row once."""
    module, source = step.learner.module, step.learner.run.cursor.source
    if not (isinstance(source, Arrays) and step.strategy.device.type == "cpu"):
        return False
    if has_large_activations(module) or any(map(is_lazy, module.parameters())):
        return False
    weights, rows = sum(map(torch.numel, module.parameters())), source.order.batch_size
    is_table = all(len(reader.shape) <= 2 for reader in source.arrays.readers)
    products = weights * min(rows, source.arrays.rows)
    return is_table and weights <= _MOST_WEIGHTS and products <= _MOST_PRODUCTS


class OneThreadIfTiny:
    """Only while it trains: callbacks, validation and the script have the user's setting."""

    def __init__(self, step: Step, trainer: Trainer) -> None:
        self._step, self._trainer = step, trainer
        self._is_tiny: bool | None = None

    def run(self, batches: Iterator[Batch], count: int) -> int:
        if self._is_tiny is None:
            self._is_tiny = _is_tiny(self._step)
        if not self._is_tiny:
            return self._trainer.run(batches, count)
        if count == 1:  # Fetching the batch calls the hook that begins it.
            batches = iter(list(islice(batches, 1)))
        # A thread that starts meanwhile inherits the 1, and must not take it for the setting.
        with _LOCK:
            setting = _USERS_SETTING[0] if _USERS_SETTING else torch.get_num_threads()
            _USERS_SETTING.append(setting)
        try:
            torch.set_num_threads(1)
            return self._trainer.run(batches, count)
        finally:
            torch.set_num_threads(setting)
            _USERS_SETTING.pop()

    def state_dict(self) -> dict[str, Any]:
        return self._trainer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainer.load_state_dict(state)
