"""The same step for several fits at once: `vmap` over their stacked tensors.

Tensors are copied in before a round of batches, and out after it. So between rounds each fit is
an ordinary one, whatever its callbacks do, and after an error each can go on alone.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import map_tensors, with_leaves
from kerastorch._data.batch import Batch
from kerastorch._devices.device import capabilities
from kerastorch._devices.transfer import send
from kerastorch._engine.protocols import Checks
from kerastorch._engine.step import Step
from kerastorch._engine.target_units import TargetUnits
from kerastorch._fast import fused
from kerastorch._fast.compiled.compiler import Output, Refusal
from kerastorch._fast.compiled.notes import Note, RecordingTracker
from kerastorch._fast.compiled.updates import AdamRule, UpdatePlan, clip, hyperparameters, update
from kerastorch._fast.stacked.guard import Guard, hiding_progress
from kerastorch._fast.stacked.likeness import HELD_ELSEWHERE, Slot
from kerastorch._fast.stacked.totals import notes_of_each
from kerastorch.losses._loss import ClassLoss

# A dead unit's momentum fades into subnormal numbers, on which many CPUs are slow, and stays there.
_FADED = 1e-30
Held = dict[tuple[int, str], Tensor]  # By group and key of state, or by the slot of any other.


@dataclass(eq=False)
class Share:
    """One fit's part in a round."""

    step: Step
    default: Callable[..., Any]  # `Model.test_step`.
    slots: list[Slot]
    plan: UpdatePlan  # Its places are among the slots.
    batches: list[Batch]
    tensors: list[list[Tensor]]  # Of each batch.
    done: int = 0
    notes: list[Note] = field(default_factory=list)  # What to tell its tracker of those batches.
    error: Exception | None = None  # Of its schedule.

    def __post_init__(self) -> None:
        self.updater = updater = self.step.updater
        self.optimizer = updater.optimizers[updater.names[0]]
        self.is_scheduled = any(one.per_update for one in updater.drivers.values())
        self.live = [table[name] for table, name in self.slots]  # What the module really holds.


@dataclass
class _Spell:
    """Steps in a row that the same fits took, on batches of one size."""

    rows: list[int]
    size: int
    notes: list[Note]
    outputs: list[list[Tensor]] = field(default_factory=list)  # Of each step.
    gradients: Sequence[Tensor] = ()  # Of the last.
    norms: Tensor | None = None


class Stack:
    """Each tensor has a row for each fit. A group's parameters lie end to end in one of them."""

    def __init__(self, shares: list[Share], guard: Guard) -> None:
        self._shares, self._lead, self._guard = shares, shares[0], guard
        lead, places = self._lead, self._lead.plan.places
        self._recorder = RecordingTracker(lead.step.tracker)
        self._losses = [_for_vmap(head.loss) for head in lead.step.objective.losses]
        trained = {id(lead.live[place]) for group in places for place in group}
        firsts = {id(tensor): place for place, tensor in reversed(list(enumerate(lead.live)))}
        self._others = [place for key, place in firsts.items() if key not in trained]
        self._order = [*(place for group in places for place in group), *self._others]
        # For each slot, which of the tensors that the forward pass is given goes there.
        self._sources = [self._order.index(firsts[id(tensor)]) for tensor in lead.live]
        self._originals = self._gather()
        with torch.no_grad():
            self._rows = {key: _join(tensors) for key, tensors in self._originals.items()}
        for key, rows in self._rows.items():
            if key[1] in ("exp_avg", "momentum_buffer"):
                self._rows[key] = torch.hardshrink(rows, _FADED)
            elif key[1] == "step":
                if not (rows == rows[:, :1]).all():
                    raise Refusal("the optimizer has taken more steps with some parameters.")
                self._rows[key] = rows[:, :1].to(lead.live[places[key[0]][0]].device, copy=True)
        self._scratch = [torch.empty_like(self._rows[i, "weights"]) for i in range(len(places))]
        has_float64 = capabilities(self._scratch[0].device).float64
        self._wide = torch.float64 if has_float64 else torch.float32
        self._numbers = [hyperparameters(share.updater, share.plan) for share in shares]
        self._table: Tensor | None = None
        self._is_fused = type(lead.plan.rules[0]) is AdamRule and all(
            map(fused.has_adam_kernel, self._scratch)
        )
        self._trained = self._trained_in(self._rows)
        self._scheduled = {row for row, share in enumerate(shares) if share.is_scheduled}
        self._spells: list[_Spell] = []

    def _gather(self) -> dict[tuple[int, str], list[list[Tensor]]]:
        """Return each fit's tensors, by group and key of state, or by the slot of any other."""
        found: dict[tuple[int, str], list[list[Tensor]]] = {}
        plan = self._lead.plan
        for index, (places, rule) in enumerate(zip(plan.places, plan.rules, strict=True)):
            weights = [[share.live[place] for place in places] for share in self._shares]
            found[index, "weights"] = weights
            for key in rule.keys:
                pairs = zip(self._shares, weights, strict=True)
                found[index, key] = [[s.optimizer.state[p][key] for p in live] for s, live in pairs]
        for place in self._others:
            found[place, "other"] = [[share.live[place]] for share in self._shares]
        return found

    def run(self) -> None:
        try:
            for index in range(max(len(share.batches) for share in self._shares)):
                by_size: dict[int, list[int]] = {}
                for row, share in enumerate(self._shares):
                    if index < len(share.batches) and share.error is None:
                        by_size.setdefault(share.batches[index].size, []).append(row)
                # Last batches differ, and BatchNorm would see padding.
                for rows in by_size.values():
                    self._take(index, rows)
        finally:
            self._copy_out()
            for spell in self._spells:
                self._report(spell)

    def _take(self, index: int, rows: list[int]) -> None:
        shares, held = [self._shares[row] for row in rows], self._rows
        trained, picked = self._trained, None
        if len(rows) < len(self._shares):
            picked = send(torch.tensor(rows), held[0, "weights"].device)
            held = {key: one[picked] for key, one in held.items()}
            trained = self._trained_in(held)
        # A forward pass that fails half way must not have moved BatchNorm's statistics.
        changed = {key: one.clone() for key, one in held.items() if key[1] == "other"}
        columns = zip(*(share.tensors[index] for share in shares), strict=True)
        data = [torch.stack(column) for column in columns]
        example = shares[0].batches[index]
        notes, outputs, gradients = self._forward(trained, changed, example, data)
        norms = self._update(held, rows, picked, gradients)
        if picked is None:
            self._rows |= changed
        else:
            for key, values in (held | changed).items():
                self._rows[key].index_copy_(0, picked, values)
        last = self._spells[-1] if self._spells else None
        if last is None or (last.rows, last.size) != (rows, example.size):
            self._spells.append(last := _Spell(rows, example.size, notes))
        last.outputs.append([output.detach() for output in outputs])
        last.gradients, last.norms = gradients, norms
        for place, row in enumerate(rows) if self._scheduled else ():
            if row in self._scheduled:
                self._move_schedule(row, None if norms is None else norms[place, 0])

    def _trained_in(self, held: Held) -> list[Tensor]:
        """Return each parameter of all fits, as a leaf that shares the memory of its group."""
        lead = self._lead
        return [
            _shaped(part, lead.live[place]).detach().requires_grad_()
            for index, places in enumerate(lead.plan.places)
            for place, part in zip(places, self._split(held[index, "weights"], places), strict=True)
        ]

    def _forward(
        self, trained: list[Tensor], held: Held, example: Batch, data: list[Tensor]
    ) -> tuple[list[Note], Sequence[Tensor], Sequence[Tensor]]:
        lead = self._lead
        others = [_shaped(held[place, "other"], lead.live[place]) for place in self._others]
        notes: list[Note] = []

        def one_fit(*tensors: Tensor) -> tuple[Tensor, ...]:
            for (table, name), source in zip(lead.slots, self._sources, strict=True):
                table[name] = tensors[source]
            x, y, weight = with_leaves(
                (example.x, example.y, example.weight), tensors[-len(data) :]
            )
            step.hold(Batch(x, y, weight, example.size))
            with hiding_progress(step), self._guard.watching():
                result = lead.default(step.model, (x, y, weight))
            step.record(result, example.size)
            outputs = [result["loss"]]

            def as_output(tensor: Tensor) -> Output:
                outputs.append(tensor)
                return Output(len(outputs) - 1)

            notes.extend(map_tensors(as_output, self._recorder.notes))
            return tuple(outputs)

        step, thread = lead.step, lead.step.learner.this_thread
        before = step.tracker, step.checks, step.call_module
        heads, losses = step.objective.losses, [head.loss for head in step.objective.losses]
        for head, loss in zip(heads, self._losses, strict=True):
            head.loss = loss
        step.tracker, step.checks, step.call_module = self._recorder, Checks(), step.learner.forward
        if step.options.unscales:
            step.call_module = TargetUnits(step.learner).calling(step.call_module)
        thread.step = step
        try:
            with torch.enable_grad():
                outputs = torch.vmap(one_fit, randomness="different")(*trained, *others, *data)
                live = [tensor for tensor in lead.live if tensor.requires_grad and not self._spells]
                total = outputs[0].sum()
                if live and any(
                    one is not None
                    for one in torch.autograd.grad(total, live, None, True, allow_unused=True)
                ):
                    raise Refusal(HELD_ELSEWHERE)  # Every fit would have used the first one's.
                return notes, outputs, torch.autograd.grad(total, trained)
        finally:
            step.tracker, step.checks, step.call_module = before
            for head, loss in zip(heads, losses, strict=True):
                head.loss = loss
            thread.step = None
            step.hold(None)
            self._recorder.notes.clear()
            for (table, name), tensor in zip(lead.slots, lead.live, strict=True):
                table[name] = tensor

    def _split(self, rows: Tensor, places: Sequence[int]) -> Sequence[Tensor]:
        return rows.split_with_sizes([self._lead.live[place].numel() for place in places], 1)

    def _update(
        self, held: Held, rows: list[int], picked: Tensor | None, gradients: Sequence[Tensor]
    ) -> Tensor | None:
        """Return each fit's gradient norm, where clipping has needed it."""
        plan, remaining, count = self._lead.plan, iter(gradients), len(rows)
        groups = []
        for index, (places, rule) in enumerate(zip(plan.places, plan.rules, strict=True)):
            joined = self._scratch[index][:count]
            torch.cat([_flat(next(remaining)) for _ in places], 1, out=joined)
            groups.append(
                [(held[index, "weights"], joined, {k: held[index, k] for k in rule.keys})]
            )
        needs_numbers = plan.clips_norm or plan.clips_value or not self._is_fused
        columns = self._columns(picked) if needs_numbers else ()
        joined_all = [group[0][1] for group in groups]
        norms = clip(plan, columns, joined_all, lambda one: one.sum(1, keepdim=True))
        if self._is_fused:
            for index, (row,) in zip(plan.groups, groups, strict=True):
                self._update_fused(index, rows, *row)
        else:
            update(plan, columns, groups, self._wide)
        return norms

    def _columns(self, picked: Tensor | None) -> Sequence[Tensor]:
        """Return each hyperparameter, with a row for each fit."""
        if self._table is None:
            weights = self._rows[0, "weights"]
            self._table = send(torch.tensor(self._numbers, dtype=weights.dtype), weights.device)
        return torch.split(self._table if picked is None else self._table[picked], 1, 1)

    def _update_fused(
        self, group: int, rows: list[int], weights: Tensor, grad: Tensor, state: dict[str, Tensor]
    ) -> None:
        """Adam's formula is thirty operators. The kernel takes the folds of a candidate at once."""
        steps, first = state["step"].add_(1), 0
        for _, alike in groupby(zip(steps.tolist(), (self._numbers[r] for r in rows), strict=True)):
            span = slice(first, first + len(list(alike)))
            columns = {key: one[span] for key, one in state.items()}
            columns |= {"grad": grad[span], "step": steps[first]}
            settings = self._shares[rows[first]].optimizer.param_groups[group]
            fused.adam_on_rows(settings, weights[span], columns)
            first = span.stop

    def _move_schedule(self, row: int, norm: Tensor | None) -> None:
        share = self._shares[row]
        try:
            share.updater.note_update(share.updater.names, norm)
        except Exception as error:
            share.error = error
        self._numbers[row], self._table = hyperparameters(share.updater, share.plan), None

    def _report(self, spell: _Spell) -> None:
        count = len(spell.outputs)
        for place, notes in enumerate(notes_of_each(spell.notes, spell.outputs)):
            share = self._shares[spell.rows[place]]
            share.notes += notes
            share.done += count
            share.updater.counters.batches_done += count
            for slot, gradient in zip(self._order, spell.gradients, strict=False):
                share.live[slot].grad = gradient[place]  # Callbacks may look at them.
            if not share.is_scheduled:
                share.updater.counters.updates_done += count - 1
                norm = None if spell.norms is None else spell.norms[place, 0]
                share.updater.note_update(share.updater.names, norm)

    @torch.no_grad()
    def _copy_out(self) -> None:
        for key, originals in self._originals.items():
            first, rows = originals[0], self._rows[key]
            if key[1] == "step":
                columns: Sequence[Tensor] = [rows.to(first[0].device)] * len(first)
            else:
                columns = rows.split_with_sizes([tensor.numel() for tensor in first], 1)
            for column, tensors in zip(columns, zip(*originals, strict=True), strict=True):
                if 0 not in tensors[0].stride():  # An expanded tensor cannot have been written to.
                    values = _shaped(column, tensors[0]).unbind()
                    for tensor, value in zip(tensors, values, strict=True):
                        tensor.copy_(value)


def _for_vmap(loss: Any) -> Any:
    """Under vmap, torch's cross-entropy is a dozen operators in Python. Our formula is four."""
    if isinstance(loss, ClassLoss) and loss.kind == "categorical":
        loss = copy.copy(loss)
        loss.fuses = False
    return loss


def _flat(stacked: Tensor) -> Tensor:
    """A matrix lies transposed, as `linear` multiplies by it and as its gradient arrives."""
    return (stacked.mT if stacked.ndim == 3 else stacked).reshape(len(stacked), -1)


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    """Return a view of what `_flat` gave, in the shape that each fit has."""
    if like.ndim == 2:
        return rows.view(len(rows), *like.shape[::-1]).mT
    return rows.view(len(rows), *like.shape)


def _join(tensors: list[list[Tensor]]) -> Tensor:
    return torch.cat([_flat(torch.stack(column)) for column in zip(*tensors, strict=True)], 1)
