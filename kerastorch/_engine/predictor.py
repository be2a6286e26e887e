"""`Predictor`: what `Step` is to training. Inside its `with` block, the module is in eval mode."""

from collections.abc import Callable
from typing import Any

import torch

from kerastorch._base.hints import add_hint
from kerastorch._base.tree import leaves
from kerastorch._data.batch import Batch
from kerastorch._data.graphs import is_batch_object, seed_rows
from kerastorch._data.joining import as_numpy
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.forward import IntegerCasts
from kerastorch._engine.learner import Learner


class Predictor:
    def __init__(
        self,
        learner: Learner,
        strategy: Strategy,
        predict_step: Callable[[Any], Any],
        convert: Callable[[Any, int], Any] | None = None,
    ) -> None:
        """`convert` takes a batch's output and its number of rows."""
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
        if error is not None:
            add_hint(error)

    def output(self, batch: Batch) -> Any:
        if self._casts is None:
            self._casts = IntegerCasts(self._learner.module, batch.x, self._learner.warned)
        if not self._casts.layers and self._strategy.precision.dtype is None:
            return self._predict_step(batch.packed())
        with self._strategy.precision.autocast(), self._casts.applied():
            return self._predict_step(batch.packed())

    def __call__(self, batch: Batch, copy: bool) -> list[tuple[Any, int]]:
        """Return each worker's output for the batch, as NumPy, with its number of rows."""
        output, size = self.output(batch), batch.size
        if not torch.is_tensor(batch.x) and is_batch_object(batch.x):  # Graphs, or their nodes.
            output = seed_rows(batch.x, output)
            size = next((len(one) for one in leaves(output) if getattr(one, "ndim", 0)), size)
        if self._convert is not None:
            output = self._convert(output, size)
        own = None if batch.is_filler else (as_numpy(output, size, copy), size)
        return [part for part in self._strategy.workers.gather(own) if part is not None]
