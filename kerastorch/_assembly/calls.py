"""What every call is made of, and the calls other than `fit`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.nn.utils.rnn import PackedSequence

from kerastorch import _checks, _fast
from kerastorch._assembly.adapting import AsGiven, unadapted_if_untrained
from kerastorch._assembly.labels import by_class_id
from kerastorch._assembly.layer_output import output_of_layer
from kerastorch._assembly.schedule_free import ScheduleFree
from kerastorch._assembly.sharded import ShardedStep, check_settings
from kerastorch._base.layers import activation_size, has_large_activations
from kerastorch._base.messages import check_count
from kerastorch._base.tree import leaves, map_leaves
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
from kerastorch._engine.step import Step, StepOptions
from kerastorch._engine.target_units import (
    RescalingTracker,
    TargetUnits,
    in_module_units,
    is_for_every_loss,
    restored,
    scalers_of,
)
from kerastorch._families import Pass
from kerastorch.callbacks._display import Display
from kerastorch.callbacks._list import CallbackList
from kerastorch.losses._class_weights import ClassWeights
from kerastorch.losses._heads import Probabilities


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

    @contextmanager
    def training(self) -> Iterator[None]:
        """Go round a call that trains, so that one which fails at once leaves no mark."""
        counters = self.learner.compiled().updater.counters
        with (
            forgetting_if_untrained(self.learner.columns, lambda: counters.batches_done),
            unadapted_if_untrained(self.learner, lambda: counters.batches_done),
        ):
            yield

    def takes_targets_as_given(self) -> bool:
        """Say whether steps run in the target's units, for a loss or metrics that need them.

        The module's output is then turned back at once. A step of the user's may call the module
        itself, so it always works in the module's units.
        """
        learner = self.learner
        scalers = leaves(scalers_of(learner))
        if all(map(is_for_every_loss, scalers)) or self.overrides("train_step", "test_step"):
            return False
        if learner.compiled().objective.module_loss and not self.overrides("compute_loss"):
            return False
        is_needed = self.overrides("compute_loss", "compute_metrics")
        is_needed = is_needed or bool(TargetUnits(learner).heads_in_target_units())
        return is_needed and all(one.takes == "tensors" for one in scalers)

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
        with self.calling(hooks, display, 1, count, step):
            logs = loops.evaluate(step, source, steps, hooks, display)
        if not (logs or step.options.has_loss):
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
        layer: str | None = None,
    ) -> Any:
        learner, hooks = self.learner, CallbackList(callbacks)
        display = Display(verbose, learner.strategy.workers.rank)
        if steps is None:
            asked.allows_large_batches = self._may_predict_in_bulk
        strategy = learner.strategy_for_call()
        predictor, source = self.predictor(asked, steps, strategy, probabilities, layer)
        rows = source.rows if steps is None else None
        joiner = Joiner(rows, learner.module, learner.family.takes_samples, pad_value)
        batches = islice(source.batches(), steps)
        display.begin("Predict", count := _shortest(steps, source.steps))
        with self.calling(hooks, display, 1, count):
            return loops.predict(predictor, batches, joiner, hooks, display)

    def predict_few(self, x: Any, joins: bool) -> Any:
        """Return the output for a few rows of floats, or None for anything else.

        They go straight to the `Predictor`: a source and a loop would outlast a small module.
        """
        learner, strategy = self.learner, self.learner.strategy
        has_targets = learner.target_preprocessor is not None
        if learner.preprocessor is not None or (
            has_targets and not all(one.adapted for one in learner.preprocessors().values())
        ):
            return None
        batch = few_rows(x, DEFAULT_BATCH_SIZE, learner.input_dtype(strategy), strategy.device)
        if batch is None or strategy.workers.count > 1:
            return None
        function = self.model.predict_step
        if has_targets:
            function = in_module_units(learner, self._refusing_spreads(function))
        predictor = Predictor(learner, strategy, function, None, _checks.explain_failure)
        with predictor, learner.lock.turn:
            output = predictor.output(batch)
            output = restored(learner, output, batch.size) if has_targets else output
            output = as_numpy(output, batch.size, True)
        if not joins or (type(output) is np.ndarray and output.shape[:1] == (batch.size,)):
            return output
        joiner = Joiner(batch.size, learner.module, learner.family.takes_samples)
        joiner.add(output, batch.size)
        return joiner.result()

    def iterate(
        self, asked: DataArguments, steps: int | None, alone: bool = False, layer: str | None = None
    ) -> Iterator[Any]:
        strategy = (
            self.learner.strategy.without_workers() if alone else self.learner.strategy_for_call()
        )
        predictor, source = self.predictor(asked, steps, strategy, layer=layer)
        return loops.iterate(predictor, islice(source.batches(), steps))

    def predictor(
        self,
        asked: DataArguments,
        steps: int | None,
        strategy: Strategy,
        probabilities: Probabilities | None = None,
        layer: str | None = None,
    ) -> tuple[Predictor, Source]:
        check_count("steps", steps, optional=True)
        asked, form = self.format(asked, strategy, "predict_step")
        form.inputs_only = True
        source, module = open_source(asked, form), self.learner.module
        function = self.model.predict_step
        if layer is not None:
            found = self.base.get_layer(self.model, layer)
            function = output_of_layer(function, module, layer, found)
        elif not (self.overrides("predict_step") or isinstance(self.learner.strategy, Sharded)):
            function = _fast.with_channels_last(module, function)
        if probabilities is not None:
            function = _checks.watching_activations(function, module, probabilities.guessed)
        strategy.synchronize(self.learner.modules().values())
        explain = _checks.explain_failure
        convert: Callable[[Any, int], Any] | None = probabilities
        if convert is None and layer is None and asked.is_raw and scalers_of(self.learner):
            convert, function = (
                TargetUnits(self.learner).predicted,
                self._refusing_spreads(function),
            )
        function = in_module_units(self.learner, function)
        return Predictor(self.learner, strategy, function, convert, explain), source

    def _refusing_spreads(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if self.overrides("predict_step") and scalers_of(self.learner):
            return _checks.refusing_spreads(self.model, self.learner, function)
        return function

    def step(
        self,
        source: Source | None,
        strategy: Strategy,
        training: bool,
        class_weight: Any = None,
        validation: Validation | None = None,
        keeps_outputs: bool = False,
    ) -> Step:
        learner, setup = self.learner, self.learner.compiled()
        custom_step = self.overrides("train_step" if training else "test_step")
        custom_loss = self.overrides("compute_loss")
        is_default = not (custom_step or custom_loss or self.overrides("compute_metrics"))
        is_default &= setup.penalty is None and not learner.family.adds_losses
        purpose = Pass(
            training, setup.objective.module_loss, custom_loss, setup.objective.ignored()
        )
        in_memory = source is not None and source.in_memory
        has_loss = custom_step or custom_loss or in_memory or learner.family.has_loss(purpose)
        is_told = (
            custom_loss and "training" in inspect.signature(self.model.compute_loss).parameters
        )
        weights = None
        if class_weight is not None and source is not None:
            class_weight = by_class_id(learner, class_weight)
            weights = ClassWeights(class_weight, source.targets, setup.objective.heads)
        other = validation.step.checks if validation else None
        checks, unpadded = _checks.checks_for(
            self.model, learner, source, purpose, custom_step, is_default, other
        )
        as_given = self.takes_targets_as_given()
        units = TargetUnits(learner, as_given) if scalers_of(learner) else None
        options = StepOptions(
            terms=(units or setup.objective).terms,
            keeps_outputs=keeps_outputs,
            unscales=as_given,
            is_default=is_default,
            adds_terms=self.adds_terms(),
            loss_options={"training": training} if is_told else {},
            has_loss=has_loss,
            same_shapes=in_memory,
            unpadded=unpadded,
            class_weights=None if custom_step else weights,
            prepare=partial(_weigh_batch, weights) if weights and custom_step else None,
        )
        kind = ShardedStep if isinstance(strategy, Sharded) else Step
        step = kind(learner, self.model, strategy, purpose, options, checks)
        if units is not None:
            units.check_losses()
            units.note_layouts()
            if as_given:
                step.call_module = units.calling(step.call_module)
            elif step.tracker.metrics:
                step.tracker = RescalingTracker(step.tracker, units)
        if not is_default:
            compiled = [one.metric for one in setup.objective.metrics]
            step.tracker.attributes = AttributeMetrics.of(
                self.model, learner.attribute_metrics_lock, compiled, strategy.workers.count
            )
        if isinstance(step, ShardedStep):
            step.set_up_updates()
        else:
            _fast.add_shortcuts(step)
        return step

    def trainer(self, step: Step, say: Callable[[str], None] | None) -> Any:
        default = None if self.overrides("train_step", "update") else self.base.test_step
        trainer = _fast.faster_trainer(step, default, say) or step
        return ScheduleFree(trainer, step) if step.updater.with_modes else trainer

    def check_trainable(self, strategy: Strategy, data: DataArguments | None = None) -> None:
        """`data` is for layers that make their weights when they are first called."""
        self.learner.compiled()
        if not self.learner.family.is_built and data is not None:
            self._build(data)
        self.learner.lock.exclusive(self.learner.note_resting_layers)
        self.learner.check_trainable()
        strategy.check(self.learner.module)
        check_settings(self.learner)
        self.learner.compiled().updater.align()

    def _build(self, data: DataArguments) -> None:
        if isinstance(data.x, Iterator):
            raise ValueError(
                "The module's Keras layers have no weights yet, and data that can be read only "
                "once has no batch to spare. Begin with keras.Input, or call the network once."
            )
        inputs = replace(data, shuffle=False, training=False)
        next(self.iterate(inputs, 1, alone=True), None)
        self.learner.family.is_built = True  # Even if it has a layer that it never calls.

    def format(
        self, asked: DataArguments, strategy: Strategy, method: str
    ) -> tuple[DataArguments, BatchFormat]:
        """Return the arguments and the format for a source whose batches go to `method`."""
        for place, one in self.learner.preprocessors().items():
            if not one.adapted and asked.is_raw:
                raise RuntimeError(
                    f"The {type(one).__name__} of {place} has not been adapted yet. Call fit() "
                    "first, load saved weights, or call its adapt(data) with the training rows."
                )
        asked, form = self.unchecked_format(asked, strategy, method)
        if not asked.is_raw:
            form.preprocessor = form.target_preprocessor = None
        elif method != "predict_step" and self.takes_targets_as_given():
            form.target_preprocessor = map_leaves(
                lambda one: one if one.gives_ids else AsGiven(one), form.target_preprocessor
            )
        return asked, form

    def unchecked_format(
        self, asked: DataArguments, strategy: Strategy, method: str
    ) -> tuple[DataArguments, BatchFormat]:
        """Do the same for preprocessors that have yet to be adapted."""
        if method != "predict_step":
            asked = self._by_class_name(asked, method == "train_step")
        x, family = asked.x, self.learner.family_for(asked.x)
        form = self.learner.batch_format(strategy, asked.y, asked.training)
        if (arranged := form.frames.arrange(x, method != "predict_step")) is not x:
            asked = replace(asked, x=arranged)
        form.check_finite, form.takes_samples = asked.check_finite, family.takes_samples
        form.parameters = tuple(family.signature.parameters)
        if method != "predict_step":
            form.without_missing = self.learner.compiled().objective.without_missing
        if family.takes_labels and method != "predict_step":
            is_ours = not self.overrides(method, "compute_loss")
            form.reads_labels = is_ours and not self.learner.compiled().objective.module_loss
        if method == "train_step":
            form.trained_targets = partial(_trained_targets, self.learner)
        form.activations = partial(activation_size, self.learner.module)
        form.checks_weights = method != "predict_step" and not self.overrides(method)
        second = islice(family.signature.parameters.values(), 1, 2)
        form.second_input = next((one.name for one in second if one.default is None), None)
        several = isinstance(x, list | tuple) and asked.is_arrays() and not is_numbers(x)
        several = several and form.preprocessor is None
        several = several and not (family.takes_samples or isinstance(x, PackedSequence))
        if several and not self.overrides(method) and not family.names_labels:
            family.bind(x)  # Now, since a list of rows would be read as that many columns.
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
        self, hooks: CallbackList, display: Display, epochs: int, steps: int | None, *watched: Step
    ) -> Iterator[None]:
        try:
            hooks.attach(self.model, self.learner, epochs, steps, display.verbose)
            for step in watched:  # Only now, since a callback may assign its hooks in `set_model`.
                if hooks.may_read_batch(f"on_{'train' if step.training else 'test'}_batch_end"):
                    step.options = replace(step.options, keeps_outputs=True)
            yield
        except Exception as error:
            _checks.add_hint(error)
            _checks.explain_attribute(error)
            raise
        finally:
            display.close()
            hooks.release()


def _trained_targets(learner: Learner, batch: Batch) -> Any:
    """Return the targets that training sees, which in a graph may be only a few."""
    purpose = Pass(True, False, False, learner.compiled().objective.ignored())
    return learner.family_for(batch.x).scored(batch.x, batch.y, None, batch.weight, purpose)[0]


def _weigh_batch(weights: ClassWeights, batch: Batch) -> None:
    batch.weight = weights.apply(batch.y, None, batch.weight, batch.size)


def _shortest(limit: int | None, steps: int | None) -> int | None:
    return steps if limit is None else min(limit, steps or limit)
