"""The checks that a pass makes on its first batch, before any weight changes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.layers import BATCH_NORMS
from kerastorch._base.messages import warn
from kerastorch._base.tree import leaves
from kerastorch._checks import inspection
from kerastorch._checks.inspection import Activations, TargetRange
from kerastorch._data.batch import Batch, Source
from kerastorch._data.graphs import held_out_labels, is_batch_object
from kerastorch._engine.protocols import Checks
from kerastorch._engine.step import Step
from kerastorch.losses._heads import Head
from kerastorch.losses._own import predicts_next_token


def add_checks(step: Step, source: Source | None, own_step: bool, other: Step | None) -> None:
    """`other` is the step of validation, whose targets are checked before training too."""
    step.checks = checks = FirstBatch(step, source, own_step, other and other.checks)
    if checks.spans is not None and step.is_default:
        pairs = zip(checks.heads, checks.spans, strict=True)
        step.unpadded = tuple(h.spec for h, span in pairs if not (span.has_ignored or h.next_token))


def watching_activations(
    predict_step: Callable[[Any], Any], module: nn.Module, heads: list[Head]
) -> Callable[[Any], Any]:
    """Return `predict_step`, such that its first call refuses an output that a softmax has made."""
    heads = [head for head in heads if inspection.classifies(head) and not head.checked]

    def watched(batch: Any) -> Any:
        if not heads:
            return predict_step(batch)
        with Activations() as activations:
            output = predict_step(batch)
        while heads:
            if isinstance((head := heads.pop(0)).output(output), Tensor):
                inspection.check_activation(head, head.output(output), activations)
        return output

    return watched if heads and _can_watch_activations(module) else predict_step


def _can_watch_activations(module: nn.Module) -> bool:
    """Watching would turn off attention's fast path, or make a compiled module compile again."""
    return not any(
        isinstance(part, nn.MultiheadAttention) or name.endswith("_orig_mod")
        for name, part in module.named_modules()
    )


def _state_of(targets: Any) -> list[tuple[int, int]]:
    """Return what differs once a tensor has been replaced or written to."""
    tensors = filter(torch.is_tensor, leaves(targets))
    return [(id(one), 0 if one.is_inference() else one._version) for one in tensors]


class FirstBatch(Checks):
    """It sees the arguments of `compute_loss`, so a model that overrides anything keeps it."""

    def __init__(self, step: Step, source: Source | None, own_step: bool, other: Any) -> None:
        self._learner, self._training, self._own_step = step.learner, step.training, own_step
        self._objective, self._workers = step.objective, step.strategy.workers
        self._validation: FirstBatch | None = other
        self.heads = [head for head in step.objective.losses if inspection.classifies(head)]
        self.spans: list[TargetRange] | None = None
        # Whether the loss gets the data's own targets. A step of the user's has yet to show it.
        self._sees_targets = step.is_default
        if source is not None and source.in_memory:
            try:
                self.spans = inspection.survey(self.heads, source.targets())
            except ValueError:  # They are not arranged by output, which such a step may see to.
                if step.is_default:
                    raise
        self._bounded = self.heads  # With the bounds of this pass's own kind of target.
        self._x: Any = None
        self._given: list[tuple[int, int]] = []
        self._activations: Activations | None = None
        self._inspected = self._warned = False

    @contextmanager
    def first_batch(self, batch: Batch) -> Iterator[None]:
        module = self._learner.module
        if not self._own_step:
            self._check_weights(batch)
        if self._training and self._sees_targets:
            self._check_mask(batch)
        with ExitStack() as stack:
            if self._training:
                stack.enter_context(_statistics_kept_on_error(module))
            elif not all(head.checked for head in self.heads) and _can_watch_activations(module):
                self._activations = stack.enter_context(Activations())
                stack.callback(setattr, self, "_activations", None)
            self._x = batch.x
            stack.callback(setattr, self, "_x", None)
            self._given = [] if self._sees_targets else _state_of(batch.y)
            yield

    def each_batch(self, batch: Batch, is_compiled: bool = False) -> None:
        """Check the labels against the bounds that an earlier batch has shown."""
        if not (self._sees_targets and (self._inspected or is_compiled)):
            return
        if self.spans is not None and not self._inspected:  # It will show us no loss arguments.
            for head, span in zip(self.heads, self.spans, strict=True):
                inspection.check_span(head, span)
        if batch.unchecked is not None:
            for head in self._bounded:
                target = head.target(batch.unchecked)
                # On a GPU, reading them would make every step wait.
                if isinstance(target, Tensor) and target.is_cpu:
                    inspection.check_span(head, TargetRange().include(target, head.spec))

    def loss_arguments(self, y_pred: Any, y: Any, size: int) -> None:
        if self._inspected:
            return
        self._sees_targets |= bool(self._given) and _state_of(y) == self._given
        settings, other = self._learner.compiled().settings, self._validation
        for index, head in enumerate(self.heads):
            output, target, _ = head.pick(y_pred, y, None, size)
            if not isinstance(output, Tensor) or not isinstance(target, Tensor):
                continue  # The loss explains that.
            if head.guessing and not head.checked and (output.requires_grad or self._activations):
                inspection.check_activation(head, head.output(y_pred), self._activations)
            inspection.learn_bounds(head, output, target)
            if self._objective.several and "ignore_index" not in settings.by_output():
                inspection.check_shared_ignore_index(head, output)
            surveyed = self.spans if self._sees_targets else None
            span = surveyed[index] if surveyed else TargetRange().include(target, head.spec)
            inspection.check_span(head, span)
            if other and other.spans and not other._own_step and self._sees_targets:
                inspection.check_span(head, other.spans[index])
        self._bounded, self._inspected = list(map(copy.copy, self.heads)), True
        if settings.shift_labels is None and "shift_labels" not in self._learner.warned:
            self._check_shift(y_pred, y)
        adds_batches = self._learner.compiled().updater.accumulation_steps * self._workers.count > 1
        if self._training and self._objective.own_loss and adds_batches:
            inspection.check_count_is_known(self._x, y_pred, y)

    def _check_shift(self, y_pred: Any, y: Any) -> None:
        """Warn where the labels are the inputs, and nothing says whether to shift them."""
        objective = self._objective
        if objective.own_loss:
            heads = [head for head in objective.losses if head.next_token is None]
            effect = "the metrics and the count of tokens take each output for its own position's"
        else:
            heads = [head for head in self.heads if head.spec.kind == "categorical"]
            effect = "the module learns to copy its input"
        copies = any(inspection.is_copying(self._x, h.output(y_pred), h.target(y)) for h in heads)
        if copies and predicts_next_token(self._learner.module) is not False:
            self._learner.warned.add("shift_labels")
            warn(
                f"The labels are the input's own tokens, so {effect}. If each position predicts "
                "the next token, pass shift_labels=True to compile(). If not, pass False."
            )

    def end_epoch(self, has_updated: bool) -> None:
        """Warn if the settings of `update` have had no effect."""
        if has_updated or not self._own_step or self._warned:
            return
        updater = self._learner.compiled().updater
        settings = {
            "the schedule": any(one.per_update for one in updater.drivers.values()),
            "clipping": updater.clipnorm or updater.clipvalue,
            "accumulation": updater.accumulation_steps > 1,
            "loss scaling": any(updater.scalers.values()),
            "averaging over workers": self._workers.count > 1,
        }
        if unused := [name for name, on in settings.items() if on]:
            self._warned = True
            warn(
                f"train_step never calls self.update(loss), so it goes without "
                f"{', '.join(unused)}. Call that in place of zero_grad(), backward() and step()."
            )

    def _check_mask(self, batch: Batch) -> None:
        """Warn of training on the nodes that a graph holds out."""
        if is_batch_object(batch.x) and isinstance(batch.y, Tensor) and batch.weight is None:
            ignored = self._objective.losses[0].spec.ignore_index
            if (held_out_labels(batch.x, batch.y) != ignored).any():
                warn(
                    "The graph has a train_mask, but the nodes outside it have targets too, so "
                    "they are trained on. Pass y=graph.y.where(graph.train_mask, -100), or for "
                    "regression sample_weight=graph.train_mask."
                )

    def _check_weights(self, batch: Batch) -> None:
        """Warn of a batch that looks like `(input, second input, labels)`."""
        is_labels = isinstance(batch.weight, Tensor) and batch.weight.dtype is torch.int64
        parameters = self._learner.forward.signature.parameters.values()
        named = [one for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
        if is_labels and torch.is_tensor(batch.x) and len(named) > 1 and named[1].default is None:
            warn(
                "A batch's third entry is its sample_weight, but here it holds integers, and "
                f"forward could take a second input, {named[1].name}. If it holds the labels, nest "
                f"the inputs: (({named[0].name}, {named[1].name}), labels). Else make it floats."
            )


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
