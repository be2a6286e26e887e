"""The checks that a pass makes on its first batch, before any weight changes."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.autograd import version_of
from kerastorch._base.layers import BATCH_NORMS, parts_of
from kerastorch._base.tree import leaves
from kerastorch._checks import inspection
from kerastorch._checks.hints import explain_failure
from kerastorch._checks.inspection import Activations, TargetRange
from kerastorch._checks.structure import StructureWatch
from kerastorch._checks.subclasses import OutsideLayers
from kerastorch._data.batch import Batch, Source
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._engine.protocols import Checks
from kerastorch._engine.step import Step
from kerastorch._families import Pass
from kerastorch.losses._heads import Head
from kerastorch.losses._own import is_tokens
from kerastorch.losses._spec import OutputSpec


def checks_for(
    model: object,
    learner: Learner,
    source: Source | None,
    purpose: Pass,
    custom_step: bool,
    is_default: bool,
    validation: Checks | None,
) -> tuple[Checks, tuple[OutputSpec, ...]]:
    """Return the checks of one pass, and the outputs whose targets they found to have no padding.

    The targets of `validation` are checked before training too.
    """
    checks = FirstBatch(model, learner, source, purpose, custom_step, is_default, validation)
    if checks.spans is None or not is_default:
        return checks, ()
    # A shift of tokens adds padding, and the first batch may yet call for one.
    pairs = zip(checks.heads, checks.spans, strict=True)
    may_shift = learner.family.predicts_next_token() if checks.heads else False
    return checks, tuple(
        head.spec
        for head, span in pairs
        if not (span.has_ignored or head.spec.skips_nan or head.next_token or may_shift)
    )


def watch_structure(step: Step, source: Source, refuses: bool = True) -> StructureWatch:
    """Add the checks of the module itself to those of the step's first batch."""
    assert isinstance(step.checks, FirstBatch)
    step.checks.structure = StructureWatch(step.learner, source, step.purpose, refuses)
    return step.checks.structure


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
    return [(id(one), version_of(one)) for one in tensors]


class FirstBatch(Checks):
    """It sees the arguments of `compute_loss`, so a model that overrides anything keeps it."""

    structure: StructureWatch | None = None

    def __init__(
        self,
        model: object,
        learner: Learner,
        source: Source | None,
        purpose: Pass,
        custom_step: bool,
        is_default: bool,
        validation: Any,
    ) -> None:
        self._learner, self._purpose, self._custom_step = learner, purpose, custom_step
        self._training, self._objective = purpose.training, learner.compiled().objective
        self._validation: FirstBatch | None = validation
        self._outside = OutsideLayers(model, learner) if self._training and not is_default else None
        self._watching = ExitStack()  # Has the hooks that wait for a step of an optimizer.
        self.heads = [head for head in self._objective.losses if inspection.classifies(head)]
        self.spans: list[TargetRange] | None = None
        # Whether the loss gets the data's own targets. A step of the user's has yet to show it.
        self._sees_targets = is_default
        self._targets: Callable[[], Iterable[Any]] = tuple
        if source is not None and source.in_memory:
            self._targets = source.targets
            try:
                self.spans = inspection.survey(self.heads, source.targets())
            except ValueError:  # They are not arranged by output, which such a step may see to.
                if is_default:
                    raise
        self._bounded = self.heads  # With the bounds of this pass's own kind of target.
        self._x: Any = None
        self._given: list[tuple[int, int]] = []
        self._activations: Activations | None = None
        self._inspected = self._is_first = False

    @contextmanager
    def first_batch(self, batch: Batch) -> Iterator[None]:
        module = self._learner.module
        with ExitStack() as stack:
            if self._training:
                stack.enter_context(_statistics_kept_on_error(module))
                stack.enter_context(self._watching)
                if self.structure is not None:
                    stack.enter_context(self.structure.first_batch(batch))
                if self._custom_step and self._settings_of_update():
                    for one in self._learner.compiled().updater.optimizers.values():
                        self._watching.enter_context(one.register_step_pre_hook(self._refuse_step))
            elif not all(head.checked for head in self.heads) and _can_watch_activations(module):
                self._activations = stack.enter_context(Activations())
                stack.callback(setattr, self, "_activations", None)
            self._x = batch.x
            stack.callback(setattr, self, "_x", None)
            self._given = [] if self._sees_targets else _state_of(batch.y)
            self._is_first = True
            stack.callback(setattr, self, "_is_first", False)
            yield
        if self._outside is not None:
            self._outside.refuse_gradients()

    def fits_earlier_bounds(self) -> bool:
        """Say whether the targets are such as an earlier pass took. If so, inspect no output."""
        for head, span in zip(self.heads, self.spans or (), strict=True):
            if head.bounds_for not in (None, span.axes):
                return False
            try:
                inspection.check_span(head, span)
            except ValueError:  # The module may give more scores now, which its output will show.
                return False
        self._inspected = True
        return True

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
            if other and other.spans and not other._custom_step and self._sees_targets:
                inspection.check_span(head, other.spans[index])
        for head in self._objective.losses if self._training else ():
            if head.guessing and not (inspection.classifies(head) or self._purpose.module_loss):
                output, target = head.output(y_pred), head.target(y)
                if isinstance(output, Tensor) and isinstance(target, Tensor):
                    inspection.check_function(head, output, target)
        for head in self._objective.losses if self._sees_targets else ():
            inspection.check_ctc_labels(head, y_pred, self._targets)
        self._bounded, self._inspected = list(map(copy.copy, self.heads)), True
        updater, workers = self._learner.compiled().updater, self._learner.strategy.workers
        adds_batches = self._training and updater.accumulation_steps * workers.count > 1
        if adds_batches and self._purpose.module_loss:
            _refuse_several_means(y_pred, y)

    def before_update(self, loss: Any) -> None:
        if self._is_first:
            self._watching.close()
            for one in filter(torch.is_tensor, leaves(loss)) if self._outside else ():
                self._outside.refuse_in(one)  # type: ignore[union-attr]
            if self.structure is not None:
                self.structure.before_update(loss)

    def explain(self, error: Exception, batch: Batch) -> None:
        learner = self._learner

        def repeat() -> None:
            labels = learner.family_for(batch.x).labels_for(batch.x, batch.y, self._purpose)
            casts = IntegerCasts(learner.module, batch.x, learner.warned)
            with casts.applied(), torch.set_grad_enabled(self._training):
                learner.forward(batch.x, labels)

        explain_failure(learner, error, repeat)

    def end_epoch(self, has_updated: bool) -> None:
        if self._outside is not None:
            self._outside.refuse_gradients()
        # The step has moved the weights by hand, or with an optimizer that is not the model's.
        if self._custom_step and not has_updated and self._learner.strategy.workers.count > 1:
            self._refuse_step()

    def _settings_of_update(self) -> list[str]:
        updater = self._learner.compiled().updater
        settings = {
            "the schedule": any(one.per_update for one in updater.drivers.values()),
            "clipping": updater.clipnorm or updater.clipvalue,
            "accumulation": updater.accumulation_steps > 1,
            "loss scaling": any(updater.scalers.values()),
            "averaging over workers": self._learner.strategy.workers.count > 1,
        }
        return [name for name, on in settings.items() if on]

    def _refuse_step(self, *call: object) -> None:
        raise ValueError(
            "train_step updates the weights without self.update(loss), so it would go without "
            f"{', '.join(self._settings_of_update())}. Call that in place of zero_grad(), "
            "backward() and step()."
        )


def _refuse_several_means(output: Any, target: Any) -> None:
    """Refuse to add up batches of a loss that is a mean over tokens plus one over rows."""
    if not (isinstance(output, Mapping) and is_tokens(target)) or "logits" in output:
        return
    if len(heads := [str(key) for key in output if str(key).endswith("logits")]) > 1:
        raise ValueError(
            f"The module's own loss adds up the means of {heads}, which count different things, so "
            "accumulation or several workers cannot give the update of one large batch. Name a "
            f"loss for each: compile(loss={dict.fromkeys(heads, 'cross_entropy')}), with y as a "
            "dict of the same keys."
        )


@contextmanager
def _statistics_kept_on_error(module: nn.Module) -> Iterator[None]:
    norms = [part for part in parts_of(module) if isinstance(part, BATCH_NORMS)]
    saved = [(b, b.clone()) for part in norms for b in part.buffers() if not is_lazy(b)]
    try:
        yield
    except Exception:
        for buffer, value in saved:
            buffer.copy_(value)
        raise
