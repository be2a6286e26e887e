"""`Predictor`: what `Step` is to training. Inside its `with` block, the module is in eval mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kerastorch._data.batch import Batch
from kerastorch._data.joining import as_numpy
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner


class Predictor:
    def __init__(
        self,
        learner: Learner,
        strategy: Strategy,
        predict_step: Callable[[Any], Any],
        convert: Callable[[Any, int], Any] | None = None,
        explain: Callable[[Learner, Exception, Callable[[], object]], None] | None = None,
    ) -> None:
        """`convert` takes a batch's output and its number of rows. `explain` adds to an error."""
        self._explain = explain
        self._learner, self._strategy = learner, strategy
        self._predict_step, self._convert = predict_step, convert
        self._casts: IntegerCasts | None = None

    def __enter__(self) -> "Predictor":
        self._learner.lock.enter_eval(self._learner.module)
        self._gradients = torch.set_grad_enabled(False)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._gradients.__exit__(kind, error, traceback)
        self._learner.lock.leave_eval()

    def output(self, batch: Batch) -> Any:
        if self._casts is None:
            self._casts = IntegerCasts(self._learner.module, batch.x, self._learner.warned)
        try:
            family, precision = self._learner.family, self._strategy.precision
            if not (self._casts.layers or family.why_eager) and precision.dtype is None:
                return self._predict_step(batch.packed())
            with precision.autocast(), self._casts.applied():
                return family.in_mode(False, partial(self._predict_step, batch.packed()))
        except Exception as error:
            if self._explain is not None:
                self._explain(self._learner, error, partial(self._repeat, batch))
            raise

    def _repeat(self, batch: Batch) -> None:
        with IntegerCasts(self._learner.module, batch.x, self._learner.warned).applied():
            self._learner.forward(batch.x)

    def __call__(self, batch: Batch, copy: bool) -> list[tuple[Any, int]]:
        """Return each worker's output for the batch, as NumPy, with its number of rows."""
        family = self._learner.family_for(batch.x)
        with self._learner.lock.turn:
            output, size = family.predicted(batch.x, self.output(batch), batch.size)
            if self._convert is not None:
                output = self._convert(output, size)
            own = None if batch.is_filler else (as_numpy(output, size, copy), size)
        return [part for part in self._strategy.workers.gather(own) if part is not None]
