"""The step for `jit_compile=True`: which batch takes which path.

Dynamo captures the eager step's own forward pass, loss and metrics as one graph, and must find
them pure. The graph is compiled together with its gradients and the update or, where the update
needs Python, with its gradients alone. Whatever is left runs eagerly.

Before each batch Dynamo checks that the graph still holds. That check is skipped only while no
code of the user's can have run since the last one.
"""

import atexit
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.messages import warn
from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import leaves
from kerastorch._data.batch import Batch
from kerastorch._engine.protocols import Checks
from kerastorch._engine.step import Step
from kerastorch._engine.updater import Updater
from kerastorch._fast import torch_private
from kerastorch._fast.compiled import rules
from kerastorch._fast.compiled.compiler import Captured, SideEffects
from kerastorch._fast.compiled.notes import (
    RecordingTracker,
    batch_tensors,
    filled,
    own_outputs,
    replay,
)
from kerastorch._fast.compiled.program import Cache, Library, WholeStep
from kerastorch._fast.compiled.rules import Decisions
from kerastorch.exceptions import PerformanceWarning
from kerastorch.losses._base import Term
from kerastorch.losses._loss import ClassLoss
from kerastorch.losses._torch import TorchLoss
from kerastorch.optimizers._scheduling import note_step

# Kept apart from the model, so that copying or saving one never meets compiled code.
_CACHES: weakref.WeakKeyDictionary[Updater, Cache] = weakref.WeakKeyDictionary()
# Freed any later, Dynamo's graphs fail to clean up, and say so.
atexit.register(_CACHES.clear)
atexit.register(setattr, Library, "current", None)
_NO_CHECKS = Checks()
Repeat = Callable[[Batch], bool]  # Takes the last step again on another batch, if that is alike.


class CompiledStep:
    def __init__(
        self, step: Step, default: Callable[..., Any] | None, say: Callable[[str], None] | None
    ) -> None:
        self._step, self._default, self._say = step, default, say
        self._cache = _CACHES.setdefault(step.updater, Cache())
        self._recorder, self._in_fit = RecordingTracker(step.tracker), say is not None
        # train_on_batch makes a new step for each batch.
        self._decisions = Decisions() if self._in_fit else self._cache.decisions

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._decisions)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = vars(Decisions()).keys() & state.keys()  # Another release may have kept others.
        self._decisions = Decisions(**{key: state[key] for key in known})
        self._decisions.resumed = True

    def run(self, batches: Iterator[Batch], count: int) -> int:
        exclusive, counters = self._step.learner.lock.exclusive, self._step.updater.counters
        repeat, done = None, 0
        for done, batch in enumerate(islice(batches, count), 1):
            # The last batch goes the long way, and leaves its gradients for callbacks to see.
            if repeat is None or done == count or not exclusive(repeat, batch):
                repeat = exclusive(self._take, batch, done + 1 < count)
            counters.batches_done += 1
        return done

    def _take(self, batch: Batch, may_repeat: bool) -> Repeat | None:
        step, repeat = self._step, None
        take, complaint = self._choose(batch, may_repeat)
        if take is None:
            step.take(batch)
        else:
            step.checks.each_batch(batch, is_compiled=True)
            repeat = take()
        # Afterwards, since a fault in the module stops the capture too, and should show as itself.
        if complaint is not None and complaint not in self._cache.warned:
            self._cache.warned.add(complaint)
            if step.learner.strategy.workers.rank == 0:
                warn(f"jit_compile=True, but {complaint}", PerformanceWarning)
        return repeat

    def _choose(
        self, batch: Batch, may_repeat: bool
    ) -> tuple[Callable[[], Repeat | None] | None, str | None]:
        """Return the compiled step for this batch or None, and why it is not the whole step."""
        step, decisions = self._step, self._decisions
        if reason := decisions.stopped or rules.why_not_compiled(step, self._default is None):
            return None, f"the steps run eagerly: {reason}"
        if not decisions.has_usual_shape(batch_tensors(batch)):
            return None, rules.VARYING_SHAPES if decisions.varies() else None
        # The very first step makes lazy weights and state, and a check needs a real output.
        if batch.is_filler or not step.updater.counters.batches_done:
            return None, None
        try:
            captured = self._capture(batch)
            if captured is None:
                return None, None
            if reason := rules.why_not_whole(step, captured.inputs):
                run = self._cache.differentiable(captured, decisions)
                return (
                    lambda: self._take_gradients(run, captured),
                    f"the update stays eager: {reason} The forward and backward pass are compiled.",
                )
            whole = self._cache.whole(captured, step.updater, batch_tensors(batch), decisions)
            inputs = whole.bind(captured, step.updater)
        except Exception as error:  # Nothing has run yet, and the eager step is always right.
            decisions.stopped = rules.explain(error)
            return None, f"the steps run eagerly: {decisions.stopped}"
        if inputs is None:
            return None, None
        return lambda: self._take_whole(whole, inputs, captured.result[2], batch, may_repeat), None

    def _capture(self, batch: Batch) -> Captured | None:
        """Return the graph for this batch, or None if it is too early to say that there is none."""
        step, decisions = self._step, self._decisions
        arguments = (step, self._default, batch.x, batch.y, batch.weight)
        tracker, checks = step.tracker, step.checks
        step.tracker, step.checks = self._recorder, _NO_CHECKS
        step.hold(batch)
        try:
            captured = self._cache.look_up(_compute, arguments)
            if captured is None:
                captured = self._capture_anew(batch, arguments)
        except SideEffects:
            if decisions.struck:
                raise
            captured = None  # It may be filling a cache, which one eager step will see to.
        finally:
            step.tracker, step.checks = tracker, checks
            step.hold(None)
        decisions.struck, decisions.resumed = captured is None, False
        return captured

    def _capture_anew(self, batch: Batch, arguments: tuple[Any, ...]) -> Captured:
        step, decisions = self._step, self._decisions
        thousands = step.updater.counters.batches_done // 1000
        decisions.count_capture(step.learner.run.epoch if self._in_fit else thousands)
        if self._say is not None:
            self._say("Compiling the training step...")
            self._say = None
        if decisions.resumed and decisions.programs and not decisions.struck:
            self._fill_caches(arguments)
        # Now, since a `Family` remembers how to pass the inputs, which would be a side effect.
        family = step.learner.family_for(batch.x)
        family.bind(batch.x, family.labels_for(batch.x, batch.y, step.purpose))
        scratch = (step.losses, self._recorder.notes)
        known = all(isinstance(one.loss, ClassLoss | TorchLoss) for one in step.objective.losses)
        labels = leaves(batch.y) if known and step.options.is_default else ()
        captured = self._cache.capture(_compute, arguments, scratch, labels)
        rules.check_graph(captured)
        return captured

    def _fill_caches(self, arguments: tuple[Any, ...]) -> None:
        """Fill the caches that the interrupted process had filled, so that this batch compiles.

        That process found the step pure, so nothing in Python can tell that it ran once more.
        """
        modules = self._step.learner.modules().values()
        buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
        with keeping_random_state(self._step.learner.device):
            _compute(*arguments[:2], *own_outputs(arguments[2:]))
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)

    def _take_whole(
        self, whole: WholeStep, inputs: list[Tensor], notes: Any, batch: Batch, may_repeat: bool
    ) -> Repeat | None:
        updater, tracker = self._step.updater, self._step.tracker
        for parameter in updater.parameters(updater.names):
            parameter.grad = None
        whole.read_numbers(updater)
        with torch.no_grad():
            outputs = self._run_whole(whole, inputs, batch)
        trained = [inputs[place] for place in whole.updated]
        torch.autograd.graph.increment_version(trained)
        note_step(updater.optimizers[updater.names[0]])
        replay(tracker, notes, outputs)
        # With data in memory, our own metrics and our own schedules, no code of the user's runs.
        is_ours = self._step.options.same_shapes and self._recorder.sums_metrics
        repeats = may_repeat and is_ours and rules.has_known_schedules(updater)
        for tensor, gradient in zip(trained, outputs[-len(trained) :], strict=True):
            tensor.grad = None if repeats else gradient
        updater.note_update(updater.names, whole.norm_in(outputs))
        return self._repeater(whole, inputs, notes, batch_tensors(batch)) if repeats else None

    def _repeater(
        self, whole: WholeStep, inputs: list[Tensor], notes: Any, given: list[Tensor]
    ) -> Repeat:
        updater, tracker, decisions = self._step.updater, self._step.tracker, self._decisions
        slots = [(p, i) for i, one in enumerate(given) for p in whole.batch if inputs[p] is one]
        is_alike, names = torch_private.layout_check(given), updater.names
        is_scheduled = any(one.per_update for one in updater.drivers.values())
        only_counts, counters = not (updater.drivers or whole.plan.clips_norm), updater.counters
        inputs = [tensor.detach() for tensor in inputs]  # Once, where `no_grad` is for every step.

        def repeat(batch: Batch) -> bool:
            tensors = batch_tensors(batch)
            if not is_alike(*tensors):
                return False
            for place, index in slots:
                inputs[place] = tensors[index]
            if is_scheduled:
                whole.read_numbers(updater)
            replay(tracker, notes, outputs := self._run_whole(whole, inputs, batch))
            if only_counts:  # All else that an update notes is as the last one left it.
                counters.updates_done += 1
            else:
                updater.note_update(names, whole.norm_in(outputs))
            decisions.usual += 1
            return True

        return repeat

    def _run_whole(self, whole: WholeStep, inputs: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        try:
            return whole.run(inputs)
        except RuntimeError:
            with self._step.strategy.precision.autocast():
                self._step.forward(batch.packed())  # For a bad index, torch's own error tells more.
            raise

    def _take_gradients(self, run: Callable[..., Any], captured: Captured) -> None:
        step, outputs = self._step, run(list(captured.inputs))
        loss, parts, notes = captured.result
        replay(step.tracker, notes, [output.detach() for output in outputs])
        loss, parts = filled((loss, parts), outputs)
        step.updater.update(loss, [Term(*one) for one in parts], step.updater.names, step.strategy)


def _compute(step: Any, default: Any, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
    """The eager step without its update: the loss, its parts, and the tracker's notes."""
    with step.strategy.precision.autocast(caches=step.options.is_default):
        result = default(step.model, (x, y, weight))
    parts = step.parts_of(result["loss"])
    step.record(result, step.batch.size)
    notes = list(step.tracker.notes)
    step.tracker.notes.clear()
    step.losses.clear()
    return result["loss"], [tuple(part) for part in parts], notes
