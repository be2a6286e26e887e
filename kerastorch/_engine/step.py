"""`Step`: one batch at a time, eagerly. It is the reference for every faster way.

It calls the model's `train_step` or `test_step`, and does the work behind the calls that those
make back: the forward pass, the loss, the metrics and the update.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.layers import parts_of
from kerastorch._base.tree import describe, leaves, with_leaves
from kerastorch._data.batch import Batch, unpack
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._engine.modes import switch, with_cudnn_backward
from kerastorch._engine.predictor import Predictor
from kerastorch._engine.protocols import Checks, Methods
from kerastorch._engine.shifting import decide_shift
from kerastorch._engine.tracker import Scored, Tracker
from kerastorch._families import Pass
from kerastorch.losses._base import Term
from kerastorch.losses._class_weights import ClassWeights
from kerastorch.losses._own import (
    entry,
    is_tokens,
    logged_scalars,
    scalars,
    total_of,
)
from kerastorch.losses._spec import OutputSpec


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What assembly knows of the model and the data. The defaults are right for any of them."""

    terms: Callable[[Any, Any, Any, int], list[Term]]  # `Objective.terms`, or one that has units.
    keeps_outputs: bool = False  # Each batch leaves them in `tracker.scored`, for a hook to take.
    is_default: bool = False  # The model overrides neither the step, nor its loss or metrics.
    adds_terms: bool = False  # Its compute_loss or its step may give a mapping of losses.
    loss_options: Mapping[str, Any] = field(
        default_factory=dict
    )  # For an override of compute_loss.
    has_loss: bool = True  # Not every module has one in eval mode.
    same_shapes: bool = False  # Every row of the data has them.
    unpadded: tuple[OutputSpec, ...] = ()  # Outputs whose targets hold no ignore_index.
    unscales: bool = False  # The loss goes through the inverse of a target's preprocessor.
    class_weights: ClassWeights | None = None  # Applied once the output shows the class axis.
    prepare: Callable[[Batch], None] | None = None  # Changes a batch before the model sees it.


class Step:
    """Serves one kind of pass over one source."""

    def __init__(
        self,
        learner: Learner,
        model: Methods,
        strategy: Strategy,
        purpose: Pass,
        options: StepOptions,
        checks: Checks,
    ) -> None:
        setup, training = learner.compiled(), purpose.training
        self.learner, self.model, self.strategy, self.training = learner, model, strategy, training
        self.objective, self.updater = setup.objective, setup.updater
        self.purpose, self.options, self.checks = purpose, options, checks
        self.call_module: Callable[[Any, Any], Any] = learner.forward
        copies = bool(self.objective.metrics) and not learner.claim_metrics(self)
        self.tracker = Tracker(self.objective, strategy.workers, copies, training)
        self.tracker.turn = learner.lock.turn
        self.casts: IntegerCasts | None = None  # Known from the first batch on.
        self.batch: Batch | None = None
        # From compute_loss, for this batch. The flag says that it got the batch's own targets.
        self.losses: list[tuple[Tensor, list[Term], bool]] = []
        self._has_updated = self._decides_shift = False
        self._wrappers = _wrappers(learner, strategy, training, options.is_default)

    def log_keys(self) -> dict[str, str | None]:
        """Return the keys that are known in advance, each with whether min or max is better."""
        losses = ["loss", *self.objective.loss_keys()] if self.options.has_loss else []
        metrics = {tracked.key: tracked.metric.direction for tracked in self.tracker.metrics}
        return {**dict.fromkeys(losses, "min"), **metrics}

    def knows_keys(self) -> bool:
        """Say whether those are all. A module may add terms, and a metric several values."""
        single = all(
            one.metric._mergeable and not getattr(one.metric, "_several", False)
            for one in self.tracker.metrics
        )
        return single and self.options.is_default and not self.objective.module_loss

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the module in this step's mode, and whatever was going on back afterwards."""
        learner, lock, held = self.learner, self.learner.lock, self.tracker.attributes
        with ExitStack() as undo:
            if self.training:
                undo.callback(lock.exclusive, lock.exclusive(switch, learner.module, True))
                lock.exclusive(learner.keep_training)
            else:
                undo.enter_context(held.lock)
                lock.enter_eval(learner.module)
                undo.callback(lock.leave_eval)
            outer = getattr(learner.this_thread, "step", None)
            if held.metrics and (outer if self.training else learner.steps):
                undo.enter_context(held.borrowed())
            learner.steps.append(self)
            try:
                learner.this_thread.step = self
                with torch.set_grad_enabled(self.training):
                    yield
            finally:
                learner.this_thread.step = outer
                learner.steps.remove(self)

    def run(self, batches: Iterator[Batch], count: int) -> int:
        """Train on up to `count` batches, and return how many there were."""
        done = 0
        for batch in islice(batches, count):
            self.learner.lock.exclusive(self.take, batch)
            self.updater.counters.batches_done += 1
            done += 1
        return done

    def take(self, batch: Batch) -> None:
        self.checks.each_batch(batch)
        self.hold(batch)
        try:
            if self.casts is None:
                self._take_first(batch)
            elif self.casts.layers:
                with self.casts.applied():
                    self._call_model(batch)
            else:
                self._call_model(batch)
        except Exception as error:
            self.checks.explain(error, batch)
            raise
        finally:
            self.hold(None)

    def hold(self, batch: Batch | None) -> None:
        """Make `batch` the one that the loss, the metrics and the update are for."""
        self.batch, self.losses = batch, []
        for spec in self.options.unpadded:
            spec.may_ignore = batch is None

    def _take_first(self, batch: Batch) -> None:
        learner, strategy = self.learner, self.strategy
        self.casts = IntegerCasts(learner.module, batch.x, learner.warned)
        is_shared = self.training and strategy.workers.count > 1
        if is_shared and any(map(is_lazy, learner.module.parameters())):
            # Each worker draws its own first weights, and must drop them before it uses them.
            with Predictor(learner, strategy, self.model.predict_step) as predictor:
                predictor.output(Batch(batch.x, None, None, batch.size))
            strategy.synchronize(learner.modules().values())
        self._decides_shift = learner.compiled().settings.shift_labels is None
        with self.casts.applied(), self.checks.first_batch(batch):
            self._call_model(batch)
        if self.training:
            learner.check_trainable()  # The forward pass may have made new parameters.
            learner.note_inputs(batch.x)
            if not (batch.is_filler or self.tracker.has_entries(self.objective.term_weights)):
                self._refuse_weights()

    def _call_model(self, batch: Batch) -> None:
        if self.options.prepare is not None:
            self.options.prepare(batch)
        function = self.model.train_step if self.training else self.model.test_step
        for wrapper in self._wrappers:
            function = partial(wrapper, function)
        with self.strategy.precision.autocast(caches=self.options.is_default):
            if batch.is_filler:  # Its rows must not count in the metrics that the step keeps.
                with self.tracker.attributes.borrowed():
                    function(batch.packed())
                return
            result = function(batch.packed())
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{'train' if self.training else 'test'}_step returned {describe(result)}, but "
                "must return a dict of the batch's means, such as {'loss': loss}."
            )
        self.record(result, batch.size)
        if self.tracker.attributes.metrics:
            self.tracker.attributes.match(result)

    def forward(self, batch: Any) -> tuple[Any, Any, Any, Any]:
        """Run the module, and return the arguments of `compute_loss`."""
        x, y, weight = unpack(batch)
        family = self.learner.family_for(x)
        y_pred = self.call_module(x, family.labels_for(x, y, self.purpose))
        y, y_pred = family.read(x, y, y_pred, self.purpose)
        if self.options.class_weights is not None:
            weight = self.options.class_weights.apply(y, y_pred, weight, self._size(x, y, y_pred))
        return x, y, y_pred, weight

    def loss(self, x: Any, y: Any, y_pred: Any, weight: Any) -> Any:
        """Return the compiled loss, or None where the module has none in this mode."""
        batch, family = self.batch, self.learner.family
        if self.options.keeps_outputs:
            self.tracker.keep(Scored(y, y_pred, weight))
        if not family.has_loss(self.purpose, y_pred):
            return None
        x, y, y_pred, weight, size = self._scored(x, y, y_pred, weight)
        with self.strategy.precision.full():
            if self._decides_shift:
                self._decide_shift(x, y, y_pred)
            self.checks.loss_arguments(y_pred, y, size)
            terms = self.options.terms(y_pred, self._unrounded(y, y_pred), weight, size)
            if self.objective.module_loss and (count := family.count(x, y, y_pred)) is not None:
                terms = [terms[0]._replace(count=count)]
            total = self.objective.total(terms)
        if self.objective.has_parts:
            total = total.clone()  # The caller may add to it in place, and the terms must stay.
        if self.objective.module_loss:
            is_finished = self.objective.term_weights and entry(y_pred, "loss", y_pred) is not None
            if is_finished and not self.options.adds_terms:
                self._refuse_weights()
            self._log_entries(y_pred, terms[0].count, not self.losses)
        if batch is not None:
            self.losses.append((total, terms, y is batch.y and weight is batch.weight))
        return total

    def _scored(self, x: Any, y: Any, y_pred: Any, weight: Any) -> tuple[Any, Any, Any, Any, int]:
        """Return the arguments as losses and metrics are to see them, and their number of rows."""
        if x is None and self.batch:  # A step of the user's need not pass the inputs on.
            x = self.batch.x
        y, y_pred, weight = self.learner.family_for(x).scored(x, y, y_pred, weight, self.purpose)
        return x, y, y_pred, weight, self._size(x, y, y_pred)

    def _decide_shift(self, x: Any, y: Any, y_pred: Any) -> None:
        self._decides_shift = False
        if any(map(is_tokens, leaves(y))):
            for head in self.objective.losses:
                metrics = [one.metric for one in self.objective.metrics if one.head is head]
                is_causal = self.learner.family.predicts_next_token()
                decide_shift(head, is_causal, x, y, y_pred, any(m._per_sample for m in metrics))

    def total(self, loss: Any, logs: bool = True) -> Any:
        """Return what `compute_loss` gave as one number: it may be a mapping of terms."""
        if isinstance(loss, Tensor) or not isinstance(loss, Mapping):
            return loss
        total = total_of(loss, self.objective.term_weights)
        if total is None or len(scalars(loss)) + ("loss" in loss) < len(loss):
            shapes = {key: describe(value) for key, value in loss.items()}
            raise ValueError(f"Each loss term must be a tensor of one number, but got {shapes}.")
        if "loss" in loss and self.objective.term_weights and not self.objective.module_loss:
            self._refuse_weights()
        if logs and self.batch is not None:
            terms = self._terms_of(total) or []
            self._log_entries(loss, terms[0].count if len(terms) == 1 else self.batch.size, True)
        return total

    def _log_entries(self, output: Any, count: Any, is_first: bool) -> None:
        batch, repeats = self.batch, self.updater.needs_closure and not is_first
        if batch is not None and not (batch.is_filler or repeats):
            self.tracker.add_entries(logged_scalars(output), count, batch.size)

    def _refuse_weights(self) -> None:
        if not (self.options.adds_terms and self.objective.weights_read):
            raise ValueError(
                f"loss_weights names {list(self.objective.term_weights)}, but the loss is one "
                "number. Return a mapping of the terms alone, with no 'loss' entry."
            )

    def measure(self, x: Any, y: Any, y_pred: Any, weight: Any) -> None:
        if self.options.keeps_outputs:
            self.tracker.keep(Scored(y, y_pred, weight))
        if self.tracker.metrics and self.learner.family.has_scores(self.purpose, y):
            _, y, y_pred, weight, size = self._scored(x, y, y_pred, weight)
            is_filler = bool(self.batch and self.batch.is_filler)
            with self.strategy.precision.full():
                self.tracker.measure(y_pred, self._unrounded(y, y_pred), weight, size, is_filler)

    def _unrounded(self, y: Any, y_pred: Any) -> Any:
        """Return the targets, in float64 again if they were so and the output is."""
        batch = self.batch
        if batch is None or batch.read_exact is None or y is not batch.y:
            return y
        if not any(map(_is_float64, [y_pred] if torch.is_tensor(y_pred) else leaves(y_pred))):
            return y
        pairs = zip(leaves(y), leaves(batch.read_exact()), strict=False)
        return with_leaves(y, [b.to(a.device) if _is_same(a, b) else a for a, b in pairs])

    def update(self, loss: Any, optimizer: Any, retain_graph: bool) -> None:
        updater, precision = self.updater, self.strategy.precision
        self._has_updated, names = True, updater.names_of(optimizer)
        if not self.training or not names:
            raise RuntimeError(
                "update() needs an optimizer and a training step. Call it from train_step, "
                "on a model compiled with an optimizer."
            )
        is_filler = self.batch is not None and self.batch.is_filler

        def compute() -> tuple[Tensor, list[Term]]:
            with precision.autocast():
                value = self.total(loss() if callable(loss) else loss, logs=False)
            return value, self.parts_of(value)

        if not (self.options.is_default or torch.compiler.is_compiling()):
            self.learner.obey_flags()
        self.checks.before_update(loss)
        if updater.needs_closure and updater.searches(names):
            if not callable(loss):
                raise TypeError("LBFGS computes the loss many times: pass update() a function.")
            with precision.full():
                updater.search(compute, names, self.strategy, is_filler)
        else:
            value = self.total(loss() if callable(loss) else loss, logs=False)
            with precision.full():
                parts = self.parts_of(value)
                updater.update(value, parts, names, self.strategy, is_filler, retain_graph)
        self.learner.family.after_update()

    def parts_of(self, loss: Any) -> list[Term]:
        """Split a loss into the parts that count by different things, such as rows and tokens."""
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                f"The loss is {describe(loss)} with no gradient to follow. It must be one number, "
                "computed with torch from a parameter that is not frozen. Look for .detach(), "
                ".item(), argmax, NumPy calls, no_grad and inference_mode, or call "
                "model.unfreeze()."
            )
        accumulates = self.updater.accumulation_steps > 1
        if not accumulates and self.strategy.workers.count == 1:
            return []  # The batch is weighed against no other.
        batch, terms = self.batch, self._terms_of(loss)
        if batch is None or terms is None:
            return [Term(loss.reshape(()), 1 if batch is None else batch.size)]
        _, count, summed = terms[0]
        by_rows = self.options.same_shapes and all(
            isinstance(term.count, int) and term.summed == summed for term in terms
        )
        follows_rows = (
            by_rows and self.options.is_default and self.objective.losses_are_per_sample()
        )
        if follows_rows and batch.share is not None and not (accumulates or summed):
            # A total needs no counts from the other workers, which would be a wait at each step.
            return [Term(loss * batch.share, 1, summed=True)]
        if len(terms) == 1 or by_rows:
            return [Term(loss.reshape(()), count, summed)]
        return (
            self.objective.weighted(terms)
            if self.options.is_default
            else _split(loss, terms, batch.size)
        )

    def record(self, result: Mapping[str, Any], size: int) -> None:
        """Give the tracker what a step has returned."""
        loss: Any = self.total(result.get("loss"))
        tracker = self.tracker
        terms = self._terms_of(loss)
        logged = terms or (self.losses[0][1] if len(self.losses) == 1 else None)
        if logged and (self.objective.has_parts or loss is None):
            tracker.add_terms(logged, self.objective.total(logged), loss)
        for key, value in result.items():
            if key != "loss":
                tracker.add_term(key, Term(value, size))
            elif terms is not None and len(terms) == 1:
                term = terms[0]
                tracker.add_term(key, term if term.value is loss else term._replace(value=loss))
            elif loss is not None:
                tracker.add_term(key, Term(loss, size))

    def _terms_of(self, loss: Any) -> list[Term] | None:
        """Return the terms that `loss` was made from: with a penalty, it still counts by tokens."""
        # Calls on other targets have other counts, and a sum may since have been divided.
        calls = self.losses
        if len(calls) == 1 and loss is calls[0][0]:  # As in the default step.
            return calls[0][1]
        alike = len(calls) == 1 or (calls and all(own and len(t) == 1 for _, t, own in calls))
        if alike and not any(term.summed for term in calls[0][1]):
            return calls[0][1]
        may_be_detached = isinstance(loss, Tensor) and not torch.compiler.is_compiling()
        for total, terms, _ in calls:
            if loss is total or (may_be_detached and loss.is_set_to(total)):
                return terms
        return None

    def _size(self, x: Any, y: Any, y_pred: Any) -> int:
        batch = self.batch
        if batch is not None and (y is batch.y or (batch.y is None and x is batch.x)):
            return batch.size
        return next((len(t) for t in leaves((y, y_pred)) if getattr(t, "ndim", 0)), 1)

    def end_epoch(self) -> None:
        """Apply what has accumulated, so that nothing is carried into the next epoch."""
        self.learner.lock.exclusive(self.updater.flush)
        self.learner.lock.exclusive(self.learner.family.after_update)
        if self.casts is not None:  # A resumed epoch may be empty.
            self.checks.end_epoch(self._has_updated)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs in order to take the same paths. Here there is one."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _wrappers(
    learner: Learner, strategy: Strategy, training: bool, is_default: bool
) -> list[Callable[[Callable[[Any], Any], Any], Any]]:
    """Return what goes round the model's step, innermost first. Each takes it and the batch."""
    wrappers: list[Callable[..., Any]] = []
    if learner.family.why_eager and not is_default:  # The step may call the module itself.
        wrappers.append(lambda step, batch: learner.family.in_mode(training, partial(step, batch)))
    if training and not is_default:
        wrappers.append(learner.obeying_flags)
    parts = parts_of(learner.module) if training and strategy.device.type != "cpu" else ()
    if recurrent := [part for part in parts if isinstance(part, nn.RNNBase)]:
        wrappers.append(partial(with_cudnn_backward, recurrent))
    return wrappers


def _is_float64(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float64


def _is_same(placed: Any, exact: Any) -> bool:
    """Say whether `placed` is still `exact`, rounded: a step may have changed it in place."""
    return _is_float64(exact) and torch.equal(placed, exact.to(placed))


def _split(loss: Tensor, terms: list[Term], rows: int) -> list[Term]:
    """Return each term times the slope of `loss` along it, and the rest, which counts by rows."""
    live = [term.value for term in terms if term.value.requires_grad]
    found = torch.autograd.grad(loss, live, retain_graph=True, allow_unused=True) if live else ()
    slopes = {id(value): one for value, one in zip(live, found, strict=True) if one is not None}
    parts = [term._replace(value=term.value * slopes.get(id(term.value), 0)) for term in terms]
    return [*parts, Term(loss.reshape(()) - sum(part.value for part in parts), rows)]
