"""The step of a fit inside `train_together`: it hands its batches in, and waits for the others."""

import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.isolation import open_blocks
from kerastorch._base.tree import named_leaves
from kerastorch._data.batch import Batch
from kerastorch._engine.protocols import Trainer
from kerastorch._engine.step import Step
from kerastorch._fast import torch_private
from kerastorch._fast.compiled import rules
from kerastorch._fast.compiled.compiler import Refusal
from kerastorch._fast.compiled.notes import RecordingTracker, batch_tensors, replay
from kerastorch._fast.compiled.updates import plan_for
from kerastorch._fast.stacked.guard import Guard
from kerastorch._fast.stacked.likeness import Slot, describe, survey
from kerastorch._fast.stacked.pool import PooledTask
from kerastorch._fast.stacked.stack import Share, Stack
from kerastorch.optimizers._scheduling import note_step

_ROUND_BYTES = 2**22  # Of a fit's batches, handed in at a time.
_ROUND_BATCHES = 256  # Alone too, so that Ctrl-C is soon noticed.
# The costs of stacking, in units of a plain step's overhead, which is all that it saves.
_STACK_COST = 3.5  # Of a stacked step, for all its fits.
_ROUND_COST = 2.5  # For each fit, of waiting for the others and copying its tensors in and out.
# A step that touches so many bytes loses 1, as batched arithmetic is slower and leaves the cache.
_MOST_STEP_BYTES = {"cpu": 2**21}
_STACK_BYTES = {"cpu": 2**25}  # A larger stack falls out of the cache.
_UPDATE_SETTINGS = ("optimizer", "scheduler", "scheduler_interval", "global_clipnorm", "clipvalue")


class Member:
    def __init__(
        self, step: Step, default: Callable[..., Any] | None, unstacked: Trainer, task: PooledTask
    ) -> None:
        self._step, self._default, self._unstacked, self._task = step, default, unstacked, task
        self._blocks = list(open_blocks())
        self._facts: Hashable = None  # What `survey` gave for the latest trial batch.
        self._fixed: Hashable = None  # What else is alike for as long as those hold.
        self._refusal: str | None = None
        self._is_alone = False  # It could stack, but would be no faster.
        self._longest_round = 1  # It stays 1 if a callback has a batch hook.
        self._step_bytes = self._batch_bytes = self.memory = 0
        self._likeness: Hashable = None
        self._guard = Guard()
        self._share: Share | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._unstacked.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unstacked.load_state_dict(state)

    def run(self, batches: Iterator[Batch], count: int) -> int:
        done, self._longest_round = 0, max(self._longest_round, count)
        while done < count and (more := self._run_some(batches, count - done)):
            done += more
        return done

    def _run_some(self, batches: Iterator[Batch], count: int) -> int:
        self._task.check()
        if self._is_alone or self._refusal is not None:
            done = self._unstacked.run(batches, min(count, _ROUND_BATCHES))
            # Afterwards: a fault in the module stops the stack too, and should show as itself.
            if self._refusal is not None:
                self._task.pool.refusals[self._refusal] = None
            return done
        try:
            facts, slots = survey(self._step)
        except Refusal:
            return self._run_trial(batches)  # It gives the reason, or one that comes before.
        if facts != self._facts:  # At first, and when a callback has changed what the step reads.
            return self._run_trial(batches)
        most = min(count, _ROUND_BATCHES, 1 + _ROUND_BYTES // self._batch_bytes)
        taken = list(islice(batches, most))
        done = self._run_stacked(taken, slots) if taken else 0
        return done + self._step.run(iter(taken[done:]), len(taken))

    def _run_trial(self, batches: Iterator[Batch]) -> int:
        """Run one batch eagerly. That checks it, makes the optimizer's state and shows its size."""
        step = self._step
        if step.options.unscales and step.casts is None:  # The scaler has yet to make its tensors.
            return step.run(batches, 1)
        try:
            self._refuse_settings()
            before = self._python_state()
        except Refusal as refusal:
            self._refusal = str(refusal)
            return self._unstacked.run(batches, 1)
        batch = next(batches, None)
        if batch is None:
            return 0
        self._batch_bytes = max(1, _bytes(batch_tensors(batch)))
        saved: list[Tensor] = []
        with torch_private.saving_aliases(saved.append):
            step.run(iter([batch]), 1)
        weights = _bytes(step.updater.parameters(step.updater.names))
        self._step_bytes, steps = 5 * weights + 2 * _bytes(saved), step.learner.run.cursor.steps
        self.memory = 2 * self._step_bytes + 2 * self._batch_bytes * (steps or 1)
        if self._saving() <= 0:
            self._is_alone = True
            return 1
        try:
            self._fixed, self._facts = self._what_is_fixed(batch, before), before[0]
            self._guard = Guard()
        except Refusal as refusal:
            self._refusal = str(refusal)
        return 1

    def _refuse_settings(self) -> None:
        step = self._step
        casts = torch.is_autocast_enabled(step.strategy.device.type)
        hooks = torch_private.why_global_hooks()
        reasons = {
            "train_step is overridden.": self._default is None,
            str(step.learner.family.why_eager): step.learner.family.why_eager,
            "they use mixed precision.": step.strategy.precision.dtype is not None or casts,
            "their data is not arrays.": not step.options.same_shapes,
            "class_weight is given to Model.fit.": step.options.class_weights is not None,
            str(hooks): hooks,
            "this release of torch hides what autograd saves.": not torch_private.sees_autograd(),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            raise Refusal(reason)

    def _python_state(self) -> Any:
        facts, slots = survey(self._step)
        _, keys, position, *_ = np.random.get_state()
        draws = random.getstate(), np.asarray(keys).tobytes(), position
        return facts, [id(table[name]) for table, name in slots], draws

    def _what_is_fixed(self, batch: Batch, before: Any) -> Hashable:
        step = self._step
        if reason := rules.why_not_whole(step, step.updater.known):
            raise Refusal(reason)
        if self._python_state() != before:
            raise Refusal(
                "forward or the loss changes an attribute, or draws from Python's or NumPy's "
                "generator."
            )
        if step.casts is not None and step.casts.layers:
            raise Refusal("a layer that needs floats is given integers. Pass them as floats.")
        parameters = step.updater.parameters(step.updater.names)
        if any(p.requires_grad and p.numel() and p.grad is None for p in parameters):
            raise Refusal("a parameter that is trained does not reach the loss.")
        settings = dict(vars(step.learner.compiled().settings))
        for name in (*_UPDATE_SETTINGS, "loss", "metrics", "weighted_metrics", "jit_compile"):
            del settings[name]
        sums = RecordingTracker(
            step.tracker
        ).sums_metrics  # Any other metric runs outside the stack.
        metrics = [
            (one.key, one.weighted, one.metric if sums else None) for one in step.tracker.metrics
        ]
        specs = [head.spec for head in step.objective.heads], len(step.options.unpadded)
        known = {id(module): key for key, module in step.learner.modules().items()}
        data = (batch.x, batch.y, batch.weight)
        shapes = [(name, one.shape[1:], one.dtype) for name, one in named_leaves(data)]
        return describe(
            [settings, metrics, specs, shapes, batch.size, step.options.keeps_outputs], known
        )

    def _saving(self) -> float:
        """Estimate how much of a plain step's overhead this fit would save in a stack.

        The choice goes by sizes and never by the clock, so that searches repeat.
        """
        most = _MOST_STEP_BYTES.get(self._step.strategy.device.type, 2**28)
        return 1 - self._step_bytes / most - _ROUND_COST / self._longest_round

    def _run_stacked(self, batches: list[Batch], slots: list[Slot]) -> int:
        """Have the batches trained on in a stack, and return how many were."""
        step, updater = self._step, self._step.updater
        held = [table[name] for table, name in slots]
        if reason := rules.why_not_whole(step, list({id(one): one for one in held}.values())):
            self._refusal = reason
            return 0
        plan, state = plan_for(updater, held), updater.optimizers[updater.names[0]].state
        pairs = zip(plan.places, plan.rules, strict=True)
        if not all(
            key in state.get(held[i], ()) for at, rule in pairs for i in at for key in rule.keys
        ):
            return 0  # A layer has been thawed, and an eager step has yet to make its state.
        assert self._default is not None
        tensors = list(map(batch_tensors, batches))
        self._share = share = Share(step, self._default, slots, plan, batches, tensors)
        self._likeness = (self._fixed, self._facts, plan)
        try:
            self._task.request(self)
        finally:
            self._share = None
        replay(step.tracker, share.notes, ())
        if share.error is not None:
            raise share.error
        note_step(share.optimizer)
        return share.done

    def serve(self, requests: Sequence["Member"]) -> None:
        alike: dict[Hashable, list[Member]] = {}
        for member in requests:
            alike.setdefault(member._likeness, []).append(member)
        for members in alike.values():
            lead = members[0]
            room = _STACK_BYTES.get(lead._step.strategy.device.type, self._task.pool.memory)
            stacks = -(-len(members) * lead._step_bytes // room)
            for first in range(stacks):
                chosen = members[first::stacks]
                if len(chosen) * lead._saving() > _STACK_COST:
                    _train(chosen)
                else:
                    for member in chosen:
                        member._is_alone = True


def _train(members: list[Member]) -> None:
    with ExitStack() as stack, warnings.catch_warnings():
        # vmap loops over the fits for an operator that it cannot batch, and says so at every call.
        warnings.filterwarnings("ignore", "There is a performance drop")
        for block in members[0]._blocks:  # Dropout draws from the first one's generators.
            block.enter()
            stack.callback(block.leave)
        try:
            Stack([member._share for member in members if member._share], members[0]._guard).run()
        except Exception as error:
            cause = str(error).strip().splitlines()[0][:200] if str(error) else type(error).__name__
            for member in members:
                is_ours = isinstance(error, Refusal)
                member._refusal = cause if is_ours else f"torch.vmap cannot run the step ({cause})."


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
