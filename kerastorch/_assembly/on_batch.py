"""`train_on_batch`: a pass of one batch, which need not be set up again for the next like it.

Setting a pass up takes longer than a small network's step. So a call leaves behind what it has
decided, with the facts that it went by. While those hold, the next batch is treated as a later
batch of a fit is, and only its values are checked.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kerastorch import _checks, _fast
from kerastorch._assembly.calls import Assembly
from kerastorch._base.layers import parameters_in, parts_of
from kerastorch._data.arrays import OneBatch
from kerastorch._data.batch import Source
from kerastorch._data.sources import one_batch, open_source
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._engine.step import Step, StepOptions
from kerastorch._families import Pass


@dataclass(frozen=True)
class Settled:
    """The makings of a `Step`. The learner cannot keep the step, which refers back to it."""

    facts: list[Any]
    strategy: Strategy
    purpose: Pass
    options: StepOptions
    call_module: Callable[[Any, Any], Any]
    casts: IntegerCasts | None


def train(assembly: Assembly, x: Any, y: Any, weight: Any, class_weight: Any, as_dict: bool) -> Any:
    learner, setup = assembly.learner, assembly.learner.compiled()
    strategy = learner.strategy_for_call()
    plain = _plain_batch(learner, x, y, weight) if class_weight is None else None
    facts = _facts(assembly, plain) if plain else None
    if plain and (step := _step_as_before(assembly, plain, facts)):
        return learner.lock.exclusive(_run, assembly, step, plain, as_dict)
    with assembly.training():
        asked = one_batch(x, y, weight, training=True, check_finite=True)
        assembly.check_trainable(strategy, asked)
        source = plain or open_source(*assembly.format(asked, strategy, "train_step"))
        step = assembly.step(source, strategy, True, class_weight)
        if not step.updater.counters.batches_done:
            strategy.synchronize(learner.modules().values())
        scores = _run(assembly, step, source, as_dict)
    if facts and step.options.is_default:
        call = _fast.with_channels_last(learner.module, learner.family.run)
        setup.settled = Settled(facts, step.strategy, step.purpose, step.options, call, step.casts)
    return scores


def _plain_batch(learner: Learner, x: Any, y: Any, weight: Any) -> OneBatch | None:
    """Return None unless a model that has begun to train can take the arrays as they are."""
    family, strategy = learner.family, learner.strategy
    if learner.steps or strategy.workers.count > 1 or learner.preprocessors():
        return None
    if (
        family.why_eager
        or family.takes_samples
        or not learner.compiled().updater.counters.batches_done
    ):
        return None
    return OneBatch.of(x, y, weight, learner.batch_format(strategy, None))


def _facts(assembly: Assembly, batch: OneBatch) -> list[Any]:
    """Return all that setting up reads and a user can change, short of calling `compile`."""
    learner, parts = assembly.learner, parts_of(assembly.learner.module)
    facts = [batch.form, learner.strategy, parts, {*learner.frozen}, {*learner.resting}]
    facts.append(assembly.overrides("train_step", "compute_loss", "compute_metrics"))
    for part in parts:
        attributes = part.__dict__  # It grows with `part.compile()`, or a replaced `forward`.
        facts += part.training, len(attributes), id(attributes.get("trainable"))
    for one in parameters_in(parts):
        facts += id(one), one.requires_grad, one.dtype, id(one.__dict__.get("trainable"))
    return facts


def _step_as_before(assembly: Assembly, batch: OneBatch, facts: object) -> Step | None:
    """Return None if a fact has changed, or the targets differ in padding or leave the bounds."""
    model, learner, settled = assembly.model, assembly.learner, assembly.learner.compiled().settled
    if settled is None or settled.facts != facts:
        return None
    options = settled.options
    checks, unpadded = _checks.checks_for(model, learner, batch, settled.purpose, False, True, None)
    if [*map(id, unpadded)] != [*map(id, options.unpadded)] or not checks.fits_earlier_bounds():
        return None
    step = Step(learner, model, settled.strategy, settled.purpose, options, checks)
    step.call_module, step.casts = settled.call_module, settled.casts
    return step


def _run(assembly: Assembly, step: Step, source: Source, as_dict: bool) -> Any:
    updater, tracker = step.updater, step.tracker
    if updater.drivers and assembly.learner.run is None:  # In a fit, they go by its epochs.
        _checks.check_schedulers_without_epochs(updater)
        for driver in updater.drivers.values():
            driver.begin(None, None)
    try:
        with step.active():
            tracker.attributes.reset()
            assembly.trainer(step, None).run(source.batches(), 1)
    except Exception as error:
        _checks.add_hint(error)
        _checks.explain_attribute(error)
        raise
    return tracker.scores(tracker.results(), as_dict)
