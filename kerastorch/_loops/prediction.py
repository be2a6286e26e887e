"""The prediction loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kerastorch import _torch_private
from kerastorch._data.batch import Batch
from kerastorch._data.sources import DEFAULT_BATCH_SIZE, Request, open_source
from kerastorch._hints import with_hints
from kerastorch._loops.display import Display
from kerastorch._loops.evaluation import shortest
from kerastorch._loops.joining import Joiner, as_numpy
from kerastorch._loops.opening import prepare
from kerastorch._loops.probabilities import Probabilities
from kerastorch._messages import check_count
from kerastorch._modes import in_mode
from kerastorch._steps.first_batch import can_watch_activations
from kerastorch._steps.forward import IntegerCasts
from kerastorch._steps.inspection import Activations
from kerastorch._steps.layout import with_channels_last
from kerastorch._workers import ALONE
from kerastorch.callbacks._list import CallbackList, as_callbacks

if TYPE_CHECKING:
    from kerastorch._model import Model

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class Prediction:
    """One pass of `predict_step` over some data."""

    def __init__(
        self,
        model: "Model",
        request: Request,
        steps: int | None,
        probabilities: Probabilities | None = None,
        alone: bool = False,
    ) -> None:
        check_count("steps", steps, optional=True)
        self._state, self._probabilities = model._state, probabilities
        custom = model._overrides("predict_step")
        request = replace(request, large_batches=request.large_batches and not (steps or custom))
        request, delivery = prepare(self._state, request, custom, inputs_only=True)
        delivery = replace(delivery, workers=ALONE) if alone else delivery
        self._workers = delivery.workers
        self._casts: IntegerCasts | None = None
        self._step = model.predict_step
        if not custom:
            self._step = with_channels_last(self._state.module, model.predict_step)
        source = open_source(request, delivery)
        self.steps = shortest(steps, source.steps)
        self.rows = source.rows if steps is None else None
        self.batches = islice(source.batches(), steps)
        self._state.copy_from_chief(self._workers)

    @contextmanager
    def active(self) -> Iterator[None]:
        with with_hints(), in_mode(self._state.module, False, self._state.frozen), torch.no_grad():
            yield

    def run(self, batch: Batch, copy: bool) -> list[tuple[Any, int]]:
        """Return each worker's output for the batch, as NumPy, with its number of rows."""
        state, probabilities = self._state, self._probabilities
        with ExitStack() as stack:
            watcher = None
            if self._casts is None:
                self._casts = IntegerCasts(state.module, batch.x, state.warned)
                if (
                    probabilities
                    and probabilities.unchecked
                    and can_watch_activations(state.module)
                ):
                    watcher = stack.enter_context(Activations())
            if self._casts.layers:
                stack.enter_context(self._casts.applied())
            if state.setup is not None:
                stack.enter_context(state.setup.precision.autocast())
            output = self._step(batch.packed())
        if probabilities is not None:
            if watcher is not None:
                probabilities.check(output, watcher)
            output = probabilities(output, batch.size)
        own = None if batch.stand_in else (as_numpy(output, batch.size, copy), batch.size)
        return [part for part in self._workers.gather(own) if part is not None]


def predict_few(model: "Model", x: Any, joins: bool) -> Any:
    """Return the output for a few rows of floats, or None where `Prediction` has more to do.

    On one row of a small network, opening a source and joining batches take longer than the module.
    With `joins`, the output must have a row for each input.
    """
    state = model._state
    rows = len(x) if type(x) in (np.ndarray, torch.Tensor) and x.ndim else 0
    if not 0 < rows <= DEFAULT_BATCH_SIZE or state.workers.count > 1:
        return None
    if model._overrides("predict_step"):
        return None
    # Copies, or an in-place first layer would write into the user's data.
    if type(x) is np.ndarray and x.dtype in _FLOATS:
        x = torch.from_numpy(x.copy())
    elif type(x) is torch.Tensor and x.is_floating_point() and x.layout == torch.strided:
        x = x.detach().clone(memory_format=torch.contiguous_format)
    else:
        return None
    first = _torch_private.first_parameter(state.module)
    if first is None or not (first.dtype is x.dtype and first.device == x.device == state.device):
        x = state.delivery().place(x, is_input=True)
    precision = nullcontext() if state.setup is None else state.setup.precision.autocast()
    try:
        with in_mode(state.module, False, state.frozen), torch.set_grad_enabled(False), precision:
            output = as_numpy(state.forward(x), rows, copy=True)
    except Exception:
        with with_hints():
            raise
    if not joins or (type(output) is np.ndarray and output.shape[:1] == (rows,)):
        return output
    joiner = Joiner(rows, state.module)
    joiner.add(output, rows)
    return joiner.result()


def predict(model: "Model", prediction: Prediction, verbose: Any, callbacks: Any) -> Any:
    display = Display(verbose, model._state.workers.rank)
    params = {"epochs": 1, "steps": prediction.steps, "verbose": display.verbose}
    listed = CallbackList(as_callbacks(callbacks), model, params)
    joiner, done = Joiner(prediction.rows, model.module), 0
    display.begin("Predict", prediction.steps)
    try:
        with prediction.active():
            listed.call("on_predict_begin", {})
            for batch in prediction.batches:
                listed.call("on_predict_batch_begin", done, {})
                for output, size in prediction.run(batch, copy=False):
                    joiner.add(output, size)
                    listed.call("on_predict_batch_end", done, {"outputs": output})
                done += 1
                if display.live:
                    display.tick(done)
            result = joiner.result()
            listed.call("on_predict_end", {})
        display.end(done, {})
    finally:
        display.close()
        listed.release()
    return result


def iterate(prediction: Prediction) -> Iterator[Any]:
    for batch in prediction.batches:
        # Left before each yield, or the caller's own code would run without gradients.
        with prediction.active():
            parts = prediction.run(batch, copy=True)
        for output, _ in parts:
            yield output
