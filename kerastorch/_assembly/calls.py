"""What every call is made of, and the calls other than `fit`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.nn.utils.rnn import PackedSequence

from kerastorch import _checks, _fast
from kerastorch._assembly.schedule_free import ScheduleFree
from kerastorch._assembly.sharded import ShardedStep, check_settings
from kerastorch._base.hints import add_hint
from kerastorch._base.layers import activation_size, has_large_activations
from kerastorch._base.messages import check_count
from kerastorch._data.arrays import few_rows
from kerastorch._data.batch import Batch, BatchFormat, Source
from kerastorch._data.class_names import for_training, renumbered
from kerastorch._data.frames import forgetting_if_untrained
from kerastorch._data.joining import Joiner, as_numpy
from kerastorch._data.readers import is_numbers
from kerastorch._data.sources import (
    DEFAULT_BATCH_SIZE,
    DataArguments,
    open_source,
)
from kerastorch._devices.fsdp import Sharded
from kerastorch._devices.strategy import Strategy
from kerastorch._engine import loops
from kerastorch._engine.attribute_metrics import AttributeMetrics
from kerastorch._engine.learner import Learner
from kerastorch._engine.predictor import Predictor
from kerastorch._engine.run import Validation
from kerastorch._engine.step import Step
from kerastorch._tools.keras_names import explain_attribute
from kerastorch.callbacks._display import Display
from kerastorch.callbacks._list import CallbackList
from kerastorch.losses._class_weights import ClassWeights
from kerastorch.losses._probabilities import Probabilities


@dataclass(slots=True)
class Assembly:
    model: Any
    learner: Learner
    base: Any  # The class `Model`, whose methods are the defaults.

    def overrides(self, *methods: str) -> bool:
        own, kind = vars(self.model), type(self.model)
        for name in methods:
            if name in own or getattr(kind, name) is not getattr(self.base, name):
                return True
        return False

    def adds_terms(self) -> bool:
        """Say whether code of the model's own may give a mapping of losses."""
        return self.overrides("compute_loss", "train_step")

    def training(self) -> AbstractContextManager[None]:
        """Go round a call that trains, so that one which fails at once leaves no mark."""
        counters = self.learner.compiled().updater.counters
        return forgetting_if_untrained(self.learner.columns, lambda: counters.batches_done)

    def train_on_batch(self, asked: DataArguments, class_weight: Any, return_dict: bool) -> Any:
        with self.training():
            return self._train_on_batch(asked, class_weight, return_dict)

    def _train_on_batch(self, asked: DataArguments, class_weight: Any, return_dict: bool) -> Any:
        learner, strategy = self.learner, self.learner.strategy_for_call()
        self.check_trainable(strategy)
        source = open_source(*self.format(asked, strategy, "train_step"))
        step = self.step(source, strategy, True, class_weight)
        if learner.run is None:  # Inside a fit, the schedules go by its epochs.
            _checks.check_schedulers_without_epochs(step.updater)
            for driver in step.updater.drivers.values():
                driver.begin(None, None)
        if not step.updater.counters.batches_done:
            strategy.synchronize(learner.modules().values())
        with self.calling(CallbackList(None), Display(0, 0), 1, 1), step.active():
            step.tracker.attributes.reset()
            self.trainer(step, None).run(source.batches(), 1)
        return step.tracker.scores(step.tracker.results(), return_dict)

    def evaluate(
        self,
        asked: DataArguments,
        verbose: Any,
        steps: int | None,
        callbacks: Any,
        return_dict: bool,
    ) -> Any:
        check_count("steps", steps, optional=True)
        strategy, hooks = self.learner.strategy_for_call(), CallbackList(callbacks)
        display = Display(verbose, self.learner.strategy.workers.rank)
        self.learner.compiled()
        asked.allows_large_batches = partial(self.may_evaluate_in_bulk, steps)
        source = open_source(*self.format(asked, strategy, "test_step"))
        step = self.step(source, strategy, training=False)
        strategy.synchronize(self.learner.modules().values())
        display.begin("Evaluate", count := _shortest(steps, source.steps))
        with self.calling(hooks, display, 1, count):
            logs = loops.evaluate(step, source, steps, hooks, display)
        if not (logs or step.has_loss):
            raise ValueError(
                "A detector has no loss in eval mode, and this one has no metrics either. Pass "
                "compile(validation_metrics=[torchmetrics.detection.MeanAveragePrecision()])."
            )
        return step.tracker.scores(logs, return_dict)

    def predict(
        self,
        asked: DataArguments,
        verbose: Any,
        steps: int | None,
        callbacks: Any,
        probabilities: Probabilities | None = None,
        pad_value: float | None = None,
    ) -> Any:
        learner, hooks = self.learner, CallbackList(callbacks)
        display = Display(verbose, learner.strategy.workers.rank)
        if steps is None:
            asked.allows_large_batches = self._may_predict_in_bulk
        predictor, source = self.predictor(asked, steps, learner.strategy_for_call(), probabilities)
        rows = source.rows if steps is None else None
        joiner = Joiner(rows, learner.module, learner.forward.takes_samples, pad_value)
        batches = islice(source.batches(), steps)
        display.begin("Predict", count := _shortest(steps, source.steps))
        with self.calling(hooks, display, 1, count):
            return loops.predict(predictor, batches, joiner, hooks, display)

    def predict_few(self, x: Any, joins: bool) -> Any:
        """Return the output for a few rows of floats, or None for anything else.

        They go straight to the `Predictor`: a source and a loop would outlast a small module.
        """
        learner, strategy = self.learner, self.learner.strategy
        batch = few_rows(x, DEFAULT_BATCH_SIZE, learner.batch_format(strategy, None))
        if batch is None or strategy.workers.count > 1:
            return None
        with Predictor(learner, strategy, self.model.predict_step) as predictor:
            output = as_numpy(predictor.output(batch), batch.size, True)
        if not joins or (type(output) is np.ndarray and output.shape[:1] == (batch.size,)):
            return output
        joiner = Joiner(batch.size, learner.module, learner.forward.takes_samples)
        joiner.add(output, batch.size)
        return joiner.result()

    def iterate(
        self, asked: DataArguments, steps: int | None, alone: bool = False
    ) -> Iterator[Any]:
        strategy = (
            self.learner.strategy.without_workers() if alone else self.learner.strategy_for_call()
        )
        predictor, source = self.predictor(asked, steps, strategy)
        return loops.iterate(predictor, islice(source.batches(), steps))

    def predictor(
        self,
        asked: DataArguments,
        steps: int | None,
        strategy: Strategy,
        probabilities: Probabilities | None = None,
    ) -> tuple[Predictor, Source]:
        check_count("steps", steps, optional=True)
        asked, form = self.format(asked, strategy, "predict_step")
        form.inputs_only = True
        source, module = open_source(asked, form), self.learner.module
        function = self.model.predict_step
        if not (self.overrides("predict_step") or isinstance(self.learner.strategy, Sharded)):
            function = _fast.with_channels_last(module, function)
        if probabilities is not None:
            function = _checks.watching_activations(function, module, probabilities.guessed)
        strategy.synchronize(self.learner.modules().values())
        return Predictor(self.learner, strategy, function, probabilities), source

    def step(
        self,
        source: Source | None,
        strategy: Strategy,
        training: bool,
        class_weight: Any = None,
        validation: Validation | None = None,
    ) -> Step:
        kind = ShardedStep if isinstance(strategy, Sharded) else Step
        step = kind(self.learner, self.model, strategy, training)
        own_step = self.overrides("train_step" if training else "test_step")
        step.is_default = not (own_step or self.overrides("compute_loss", "compute_metrics"))
        step.is_default &= self.learner.compiled().penalty is None
        step.same_shapes = source is not None and source.in_memory
        if self.overrides("compute_loss"):  # It may want the labels itself, and forward not at all.
            step.passes_labels &= self.learner.forward.names_labels
            if "training" in inspect.signature(self.model.compute_loss).parameters:
                step.loss_options = {"training": training}
        step.adds_terms = self.adds_terms()
        is_detector = step.detects and not (training or step.same_shapes)
        step.has_loss = not is_detector or self.overrides("test_step", "compute_loss")
        if not step.is_default:
            compiled = [tracked.metric for tracked in step.objective.metrics]
            step.tracker.attributes = AttributeMetrics.of(
                self.model, self.learner.attribute_metrics_lock, compiled, strategy.workers.count
            )
        if class_weight is not None and source is not None:
            weights = ClassWeights(class_weight, source.targets(), step.objective.losses[0].spec)
            if own_step:
                step.prepare = partial(_weigh_batch, weights)
            else:
                step.class_weights = weights
        _checks.add_checks(step, source, own_step, validation.step if validation else None)
        if isinstance(step, ShardedStep):
            step.set_up_updates()
        else:
            _fast.add_shortcuts(step)
        return step

    def trainer(self, step: Step, say: Callable[[str], None] | None) -> Any:
        default = None if self.overrides("train_step", "update") else self.base.test_step
        trainer = _fast.faster_trainer(step, default, say) or step
        return ScheduleFree(trainer, step) if step.updater.with_modes else trainer

    def check_trainable(self, strategy: Strategy) -> None:
        self.learner.check_trainable()
        strategy.check(self.learner.module)
        check_settings(self.learner)
        self.learner.compiled().updater.align()
        self.learner.lock.exclusive(_checks.check_modes, self.learner)

    def format(
        self, asked: DataArguments, strategy: Strategy, method: str
    ) -> tuple[DataArguments, BatchFormat]:
        """Return the arguments and the format for a source whose batches go to `method`."""
        if method != "predict_step":
            asked = self._by_class_name(asked, method == "train_step")
        x, forward = asked.x, self.learner.forward
        form = self.learner.batch_format(strategy, asked.y, asked.training)
        form.check_finite, form.takes_samples = asked.check_finite, forward.takes_samples
        form.parameters = tuple(forward.signature.parameters)
        if forward.takes_labels and method != "predict_step":
            loss = self.learner.compiled().objective.losses[0].loss
            is_ours = not self.overrides(method, "compute_loss")
            form.reads_labels = is_ours and loss is not None and not loss.takes_trees
        form.activations = partial(activation_size, self.learner.module)
        form.checks_weights = method != "predict_step" and not self.overrides(method)
        second = islice(forward.signature.parameters.values(), 1, 2)
        form.second_input = next((one.name for one in second if one.default is None), None)
        several = isinstance(x, list | tuple) and asked.is_arrays() and not is_numbers(x)
        several = several and not (forward.takes_samples or isinstance(x, PackedSequence))
        if several and not self.overrides(method) and not forward.names_labels:
            forward.bind(x)  # Now, since a list of rows would be read as that many columns.
        return replace(asked, y=None) if form.key_required else asked, form

    def _by_class_name(self, asked: DataArguments, training: bool) -> DataArguments:
        learner = self.learner
        if training:
            has_trained = learner.compiled().updater.counters.batches_done > 0
            learner.class_names = for_training(asked.x, learner.class_names, has_trained)
        names = learner.class_names
        return replace(asked, x=renumbered(asked.x, names)) if names else asked

    def may_evaluate_in_bulk(self, steps: int | None) -> bool:
        custom = self.overrides("test_step", "compute_loss", "compute_metrics")
        exact = steps is None and not custom and self.learner.compiled().objective.per_sample()
        return exact and not has_large_activations(self.learner.module)

    def _may_predict_in_bulk(self) -> bool:
        return not (self.overrides("predict_step") or has_large_activations(self.learner.module))

    @contextmanager
    def calling(
        self, hooks: CallbackList, display: Display, epochs: int, steps: int | None
    ) -> Iterator[None]:
        try:
            hooks.attach(self.model, self.learner, epochs, steps, display.verbose)
            yield
        except Exception as error:
            add_hint(error)
            explain_attribute(error)
            raise
        finally:
            display.close()
            hooks.release()


def _weigh_batch(weights: ClassWeights, batch: Batch) -> None:
    batch.weight = weights.apply(batch.y, None, batch.weight)


def _shortest(limit: int | None, steps: int | None) -> int | None:
    return steps if limit is None else min(limit, steps or limit)
