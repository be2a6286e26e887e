"""Putting a `check` together: one batch, a step to try it in, and the undoing of it all."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from kerastorch._assembly import adapting
from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.rollback import refuse_during_training, rolled_back
from kerastorch._base.messages import check_choice
from kerastorch._base.random import seed_host
from kerastorch._checks import add_hint, watch_structure
from kerastorch._checks.findings import Findings
from kerastorch._checks.probes import Probe
from kerastorch._checks.trials import Trials
from kerastorch._data.sources import DataArguments, open_source
from kerastorch._data.wrappers import changed
from kerastorch._devices.precision import HALF
from kerastorch._devices.shards import is_sharded

BATCH_SIZE = 8


def check(
    assemble: Callable[[Any], Assembly], model: Any, asked: DataArguments, overfit: bool
) -> Findings:
    learner = assemble(model).learner
    check_choice("overfit", overfit, [True, False])
    refuse_during_training(learner, "check")
    if is_sharded(learner.module):
        raise ValueError("check() needs whole weights. Call it on a Model built without shard=.")
    if isinstance(asked.x, DataLoader):  # Its lasting workers have random states of their own.
        asked = replace(asked, x=changed(asked.x, persistent_workers=False))
    if asked.batch_size is None and asked.takes_batch_size():
        asked = replace(asked, batch_size=BATCH_SIZE)

    def run() -> Findings:
        learner.sync_frozen()
        with rolled_back(model, learner, [asked.x, asked.y, asked.loader_options]) as undo:
            seed_host(0)  # The findings are the same whenever they are asked for.
            if "torch._dynamo" in sys.modules:  # Else nothing can have been compiled.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            # Training would begin by widening or making weights, which cannot be undone.
            widens = any(p.requires_grad and p.dtype in HALF for p in learner.module.parameters())
            if learner.family.is_built and not widens:
                return _find(assemble(model), asked, overfit, undo)
            twin = assemble(copy.deepcopy(model))
            twin.learner.compile_again = copy.deepcopy(learner.compile_again)
            return _find(twin, asked, overfit, undo)

    try:
        return learner.lock.exclusive(run)
    except Exception as error:
        add_hint(error)
        raise


def _find(assembly: Assembly, asked: DataArguments, overfit: bool, undo: ExitStack) -> Findings:
    learner, strategy = assembly.learner, assembly.learner.strategy.without_workers()
    if not all(one.adapted for one in learner.preprocessors().values()):
        formatted = assembly.unchecked_format(asked, strategy, "train_step")
        adapting.adapt(learner, *formatted, None, False)
    # With every layer in a plain list there is no optimizer, and that deserves its finding.
    if learner.compiled().updater.optimizers or not learner.family.is_built:
        assembly.check_trainable(strategy, asked)
    undo.callback(setattr, learner, "warned", learner.warned)
    undo.callback(setattr, setup := learner.compiled(), "penalty", setup.penalty)
    # A penalty would give every weight a gradient, and keep the loss from falling.
    learner.warned, setup.penalty = learner.warned | {"uint8"}, None
    source = open_source(*assembly.format(asked, strategy, "train_step"))
    if (batch := next(source.batches(), None)) is None:
        raise ValueError("The data gave no batch to check. A generator can be read only once.")
    step = assembly.step(source, strategy, training=True)
    watch, trials = watch_structure(step, source, refuses=False), Trials(step, batch)
    found, probe = watch.findings, Probe(step, batch)
    try:
        trials.first_step()
    except Exception:
        if not found and next(learner.module.parameters(), None) is None:
            watch.explain_no_parameters()
        if not found:  # Else the error is most likely their consequence.
            raise
    # What is wrong with the structure would show again in each further test, under other names.
    if not found:
        has_rows = watch.has_rows(batch)
        found += [*probe.findings(has_rows), *trials.no_gradient()]
        if not any(one.kind == "input_scale" for one in found):
            found += trials.first_loss(probe)
        if overfit and not found:
            found += trials.cannot_fit(probe, has_rows)
    return found
