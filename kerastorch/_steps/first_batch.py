"""The checks that a pass makes on its first batch, before any weight changes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._data.batch import Batch, Source
from kerastorch._modes import BATCH_NORMS, in_mode
from kerastorch._steps import inspection
from kerastorch._steps.forward import IntegerCasts
from kerastorch._steps.inspection import Activations, Span

if TYPE_CHECKING:
    from kerastorch._steps.eager import Step


def can_watch_activations(module: nn.Module) -> bool:
    """Watching would turn off attention's fast path, or make a compiled module compile again."""
    return not any(
        isinstance(part, nn.MultiheadAttention) or name.endswith("_orig_mod")
        for name, part in module.named_modules()
    )


class FirstBatch:
    def __init__(self, step: "Step", source: Source | None) -> None:
        """`source` is `None` where a custom step may give the loss other targets than its own."""
        self._step, self._source = step, source
        self._heads = [head for head in step.objective.losses if inspection.classifies(head)]
        self._spans: list[Span] | None = None
        if source is not None and source.in_memory:
            self._spans = inspection.survey(self._heads, source.targets())
        self._activations: Activations | None = None
        self.casts: IntegerCasts | None = None
        self.uninspected = True
        self.validation: FirstBatch | None = None  # Its targets are checked before training too.

    @contextmanager
    def knowing_targets(self) -> Iterator[None]:
        """Let the loss and metrics skip masking while no target can be `ignore_index`."""
        before = [head.reading.may_ignore for head in self._heads]
        for index, head in enumerate(self._heads):
            head.reading.may_ignore = self._spans is None or self._spans[index].has_ignored
        try:
            yield
        finally:
            for head, may_ignore in zip(self._heads, before, strict=True):
                head.reading.may_ignore = may_ignore

    def is_needed(self, batch: Batch) -> bool:
        """Check a stream's labels, and say whether this batch must run under `watching`."""
        if self.casts is None:
            return True
        self.check_labels(batch)
        return bool(self.casts.layers)

    def check_labels(self, batch: Batch) -> None:
        """Check the labels against the bounds that an earlier batch has shown."""
        if self._spans is not None and self.uninspected:
            for head, span in zip(self._heads, self._spans, strict=True):
                inspection.check_span(head, span)
        if batch.unchecked is not None and self._source is not None:
            for head in self._heads:
                target = head.target(batch.unchecked)
                # On a GPU, reading them would make every step wait.
                if isinstance(target, Tensor) and target.is_cpu:
                    inspection.check_span(head, Span().include(target, head.reading))

    @contextmanager
    def watching(self, batch: Batch) -> Iterator[None]:
        state = self._step.state
        with ExitStack() as stack:
            is_first = self.casts is None
            if self.casts is None:
                self.casts = IntegerCasts(state.module, batch.x, state.warned)
            stack.enter_context(self.casts.applied())
            if is_first:
                self._prepare(stack, batch)
            yield
        if is_first and self._step.training:
            state.check_parameters()  # The forward pass may have made new ones.

    def _prepare(self, stack: ExitStack, batch: Batch) -> None:
        step, module = self._step, self._step.state.module
        if not step.own_step:
            step.forward.check_weights(batch.x, batch.weight)
        if not step.training:
            if not all(head.checked for head in self._heads) and can_watch_activations(module):
                self._activations = stack.enter_context(Activations())
                stack.callback(setattr, self, "_activations", None)
            return
        stack.enter_context(_statistics_kept_on_error(module))
        if step.workers.count > 1 and any(map(is_lazy, module.parameters())):
            # Each worker draws its own first weights, and must drop them before it uses them.
            with in_mode(module, False, set()), torch.no_grad():
                step.model.predict_step((batch.x,))
            step.state.copy_from_chief(step.workers)

    def inspect(self, y_pred: Any, y: Any, size: int) -> None:
        settings = self._step.state.compiled().settings
        for index, head in enumerate(self._heads):
            output, target, _ = head.pick(y_pred, y, None, size)
            if not isinstance(output, Tensor) or not isinstance(target, Tensor):
                continue  # The loss explains that.
            if head.guessing and not head.checked and (output.requires_grad or self._activations):
                inspection.check_activation(head, head.output(y_pred), self._activations)
            inspection.learn_bounds(head, output, target)
            if self._step.objective.several and "ignore_index" not in settings.by_output():
                inspection.check_shared_ignore_index(head, output)
            span = self._spans[index] if self._spans else Span().include(target, head.reading)
            inspection.check_span(head, span)
            if self.validation is not None and self.validation._spans:
                inspection.check_span(head, self.validation._spans[index])
        self.uninspected = False


@contextmanager
def _statistics_kept_on_error(module: nn.Module) -> Iterator[None]:
    norms = [part for part in module.modules() if isinstance(part, BATCH_NORMS)]
    saved = [(b, b.clone()) for part in norms for b in part.buffers() if not is_lazy(b)]
    try:
        yield
    except Exception:
        for buffer, value in saved:
            buffer.copy_(value)
        raise
