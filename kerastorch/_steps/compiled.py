"""The step for `jit_compile=True`: which batch takes which path.

Dynamo captures the eager step's own forward pass, loss and metrics as one graph, and must find
them pure. The graph is compiled together with its gradients and the update or, where the update
needs Python, with its gradients alone. Whatever is left runs eagerly.

Before each batch Dynamo checks that the graph still holds. That check is skipped only while no
code of the user's can have run since the last one.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerastorch import _torch_private
from kerastorch._data.batch import Batch, Source
from kerastorch._messages import warn
from kerastorch._random import keeping_random_state
from kerastorch._steps import compiled_rules as rules
from kerastorch._steps.compiled_notes import Notebook, filled, is_plain, own_outputs, tell
from kerastorch._steps.compiled_program import Cache, WholeStep
from kerastorch._steps.compiled_rules import Course
from kerastorch._steps.eager import Step
from kerastorch._steps.updater import Updater
from kerastorch._torch_private.compiler import Captured, SideEffects
from kerastorch._tree import leaves
from kerastorch._workers import Workers
from kerastorch.losses._base import Term

if TYPE_CHECKING:
    from kerastorch._model import Model

# Kept apart from the model, so that copying or saving one never meets compiled code.
_CACHES: weakref.WeakKeyDictionary[Updater, Cache] = weakref.WeakKeyDictionary()


def training_step(model: "Model", source: Source, workers: Workers, class_weight: Any) -> Step:
    kind = CompiledStep if model._state.compiled().settings.jit_compile else Step
    return kind(model, source, workers, True, class_weight)


class CompiledStep(Step):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cache = _CACHES.setdefault(self.updater, Cache())
        self._notebook = Notebook(self.scoreboard)
        self._course = Course()
        self._repeat: Callable[[Batch], bool] | None = None
        self._announced = False

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._course)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A backup may be from a release that kept other facts.
        self._course = Course(**{key: state[key] for key in vars(Course()).keys() & state.keys()})
        self._course.resumed = True

    def __call__(self, batch: Batch) -> None:
        if self._repeat is not None and self._repeat(batch):
            return
        self._repeat, run = None, self.state.run
        self._fit = run if run is not None and run.step is self else None
        if self._fit is None:  # train_on_batch makes a new step for each batch.
            self._course = self._cache.course
        take, complaint = self._choose(batch)
        if take is None:
            super().__call__(batch)
        else:
            self.first.check_labels(batch)
            take()
        # Afterwards, since a fault in the module stops the capture too, and should show as itself.
        if complaint is not None and complaint not in self._cache.warned:
            self._cache.warned.add(complaint)
            if self.state.workers.rank == 0:
                warn(f"jit_compile=True, but {complaint}")

    def _choose(self, batch: Batch) -> tuple[Callable[[], None] | None, str | None]:
        """Return the compiled step for this batch or None, and why it is not the whole step."""
        course = self._course
        if reason := course.stopped or rules.why_not_compiled(self):
            return None, f"the steps run eagerly: {reason}"
        if not course.has_usual_shape(batch):
            return None, rules.VARYING_SHAPES if course.varies() else None
        # The very first step checks the module's output, and makes lazy weights and state.
        if batch.stand_in or not self.updater.progress.batches_done:
            return None, None
        try:
            captured = self._capture(batch)
            if captured is None:
                return None, None
            if reason := rules.why_not_whole(self, captured):
                run = self._cache.differentiable(captured, course)
                return (
                    lambda: self._take_gradients(run, captured, batch),
                    f"the update stays eager: {reason} The forward and backward pass are compiled.",
                )
            whole = self._cache.whole(captured, self.updater, _tensors(batch), course)
            inputs = whole.bind(captured, self.updater)
        except Exception as error:  # Nothing has run yet, and the eager step is always right.
            course.stopped = rules.explain(error)
            return None, f"the steps run eagerly: {course.stopped}"
        return (
            None if inputs is None else lambda: self._take(whole, inputs, captured, batch)
        ), None

    def _capture(self, batch: Batch) -> Captured | None:
        """Return the graph for this batch, or None if it is too early to say that there is none."""
        course, arguments = self._course, (self, batch.x, batch.y, batch.weight)
        scoreboard, uninspected = self.scoreboard, self.first.uninspected
        self.scoreboard, self._batch, self.first.uninspected = self._notebook, batch, False
        try:
            captured = self._cache.capturer.look_up(_compute, arguments)
            if captured is None:
                captured = self._capture_anew(arguments)
        except SideEffects:
            if course.struck:
                raise
            captured = None  # It may be filling a cache, which one eager step will see to.
        finally:
            self.scoreboard, self._batch, self.first.uninspected = scoreboard, None, uninspected
            self._computed = []
        course.struck, course.resumed = captured is None, False
        return captured

    def _capture_anew(self, arguments: tuple[Any, ...]) -> Captured:
        fit, course = self._fit, self._course
        course.count_capture(
            self.updater.progress.batches_done // 1000 if fit is None else fit.epoch
        )
        if fit is not None and not self._announced:
            fit.display.say("Compiling the training step...")
            self._announced = True
        if course.resumed and course.programs and not course.struck:
            self._rehearse(arguments)
        self._prime(*arguments[1:3])
        captured = self._cache.capturer.capture(
            _compute, arguments, self._computed, self._notebook.notes
        )
        rules.check_graph(captured, is_plain(captured.result))
        return captured

    def _prime(self, x: Any, y: Any) -> None:
        """Have `forward` work out now how to pass the inputs, since it remembers that."""
        self.forward.bind(x, self.labels(y))

    def _rehearse(self, arguments: tuple[Any, ...]) -> None:
        """Fill the caches that the interrupted process had filled, so that this batch compiles.

        That process found the step pure, so nothing in Python can tell that it ran once more.
        """
        modules = self.state.modules().values()
        buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
        with keeping_random_state(self.state.device):
            _compute(self, *own_outputs(arguments[1:]))
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)

    def _take(
        self, whole: WholeStep, inputs: list[Tensor], captured: Captured, batch: Batch
    ) -> None:
        updater, notes = self.updater, captured.result[2]
        for parameter in updater.parameters(updater.names):
            parameter.grad = None
        whole.read_numbers(updater)
        outputs = self._run_whole(whole, inputs, batch)
        trained = [inputs[place] for place in whole.updated]
        for tensor, gradient in zip(trained, outputs[-len(trained) :], strict=True):
            tensor.grad = gradient
        torch.autograd.graph.increment_version(trained)
        _torch_private.note_step(updater.optimizers[updater.names[0]])
        tell(self.scoreboard, notes, outputs)
        updater.note_update(updater.names)
        if self._fit is not None and self._uniform and self._notebook.sums_metrics:
            self._repeat = self._repeater(whole, inputs, notes, _tensors(batch))

    def _repeater(
        self, whole: WholeStep, inputs: list[Tensor], notes: Any, given: list[Tensor]
    ) -> Callable[[Batch], bool] | None:
        """Return a function that takes the same step on this epoch's next batches, unchecked."""
        fit, updater, scoreboard = self._fit, self.updater, self.scoreboard
        assert fit is not None
        # The epoch's last batch goes the long way, and leaves its gradients for callbacks to see.
        epoch, last, course = fit.epoch, (fit.feed.steps or 0) - 1, self._course
        if fit.batches_done + 1 >= last or not rules.is_undisturbed(fit):
            return None
        for place in whole.updated:
            inputs[place].grad = None
        slots = [(p, i) for i, one in enumerate(given) for p in whole.batch if inputs[p] is one]
        is_alike, names = _torch_private.layout_check(given), updater.names
        is_scheduled = any(one.per_update for one in updater.schedulings.values())

        def repeat(batch: Batch) -> bool:
            tensors = _tensors(batch)
            if fit.epoch != epoch or fit.batches_done >= last or not is_alike(*tensors):
                return False
            for place, index in slots:
                inputs[place] = tensors[index]
            if is_scheduled:
                whole.read_numbers(updater)
            tell(scoreboard, notes, self._run_whole(whole, inputs, batch))
            updater.note_update(names)
            course.usual += 1
            return True

        return repeat

    def _run_whole(self, whole: WholeStep, inputs: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        try:
            return whole.run(inputs)
        except RuntimeError:
            with self.precision.autocast():
                self.predict(
                    batch.x, batch.y
                )  # For a bad index, say, torch's own error tells more.
            raise

    def _take_gradients(self, run: Callable[..., Any], captured: Captured, batch: Batch) -> None:
        outputs = run(list(captured.inputs))
        loss, terms, notes = captured.result
        tell(self.scoreboard, notes, [output.detach() for output in outputs])
        loss, terms = filled((loss, terms), outputs)
        terms = [Term(*term) for term in terms]
        self.updater.update(loss, terms, self.updater.names, self.workers, False, False)


def _compute(step: CompiledStep, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
    """The eager step without its update: the loss, its terms, and the scoreboard's notes."""
    assert step._batch is not None
    with step.precision.autocast():
        result = step.default(x, y, weight, training=False)
    loss, terms = step._weighed(result["loss"])
    step._record(result, step._batch.size)
    notes = list(step._notebook.notes)
    step._notebook.notes.clear()
    step._computed.clear()
    # Only accumulation and workers weigh a batch by its terms.
    is_weighed = step.updater.length > 1 or step.workers.count > 1
    return loss, [tuple(term) for term in terms if is_weighed], notes


def _tensors(batch: Batch) -> list[Tensor]:
    x, y = batch.x, batch.y
    if type(x) is Tensor and type(y) is Tensor and batch.weight is None:
        return [x, y]
    return [leaf for leaf in leaves((x, y, batch.weight)) if isinstance(leaf, Tensor)]
