"""Training with a schedule-free optimizer, which has one set of weights to train and one to use."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from kerastorch._data.batch import Batch
from kerastorch._engine.protocols import Trainer
from kerastorch._engine.step import Step
from kerastorch.optimizers._stepping import set_modes


class ScheduleFree:
    """Has the training weights in the module only while batches run.

    So no callback, validation or file has to know of them.
    """

    def __init__(self, trainer: Trainer, step: Step) -> None:
        self._trainer, self._step = trainer, step

    def run(self, batches: Iterator[Batch], count: int) -> int:
        first = next(batches, None)  # Callbacks run as it is fetched.
        if first is None:
            return 0
        alone, optimizers = self._step.learner.lock.exclusive, self._step.updater.with_modes
        alone(set_modes, optimizers, True)
        try:
            return self._trainer.run(chain([first], batches), count)
        finally:
            alone(set_modes, optimizers, False)

    def state_dict(self) -> dict[str, Any]:
        return self._trainer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainer.load_state_dict(state)
