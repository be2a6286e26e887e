"""What `check` learns from training steps. They change the model, and the caller undoes that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import leaves
from kerastorch._base.undo import keeping_layers
from kerastorch._checks.findings import Finding, label
from kerastorch._checks.probes import Probe, copy_of, floats_in
from kerastorch._checks.structure import weights_behind
from kerastorch._data.batch import Batch
from kerastorch._engine.step import Step
from kerastorch.losses._heads import Head
from kerastorch.optimizers._stepping import set_modes

# Autograd passes through these, but their slope is zero everywhere.
_FLAT = tuple(f"{name}Backward" for name in ("Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"))
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_RATE_STEPS = 30  # With the compiled optimizer, at most.
# Adam's rates, step by step. They rise, and so pass through whatever scale the problem has.
_RATES = [*np.geomspace(1e-4, 1e-3, 5).tolist(), *np.geomspace(1e-3, 10, 250).tolist()]


class ScoredOutput(NamedTuple):
    """One output beside its target, with the positions that count in rows."""

    head: Head
    kind: str
    output: Tensor  # Logits for classes, and else values on the target's scale.
    target: Tensor
    is_small: bool  # A sample has few enough targets for any sound network to learn them.


class Trials:
    """Takes the place of the step's update, so that it decides what is done with each loss."""

    def __init__(self, step: Step, batch: Batch) -> None:
        self._step, self._batch, self._module = step, batch, step.learner.module
        self._weights = [p for p in step.updater.parameters(step.updater.names) if p.requires_grad]
        self._use: Callable[[Tensor], object] = id
        self._losses: list[Tensor] = []
        self._arguments: tuple[Any, Any, Any, int] | None = None
        self._update, self._terms = step.update, step.options.terms
        step.options = replace(step.options, terms=self._take_arguments)
        vars(step).update(update=self._take_loss)
        self._cut: dict[str, nn.Parameter] = {}  # The weights that the loss gave no gradient.
        self._is_plain = False  # The loss is the compiled one, with nothing added.

    def _take_loss(self, loss: Any, optimizer: Any, retain_graph: bool) -> None:
        step = self._step
        value = step.total(loss() if callable(loss) else loss, logs=False)
        step.checks.before_update(value)
        if not isinstance(value, Tensor) or value.numel() != 1:
            step.parts_of(value)  # It says what a loss must be.
        self._is_plain = len(step.losses) == 1 and bool(step.losses[0][0] == value)
        self._losses.append(value.detach())
        with step.strategy.precision.full():
            self._use(value)

    def _take_arguments(self, *arguments: Any) -> Any:
        self._arguments = arguments
        return self._terms(*arguments)

    def _run(self, batch: Batch, use: Callable[[Tensor], object] = id) -> float:
        self._use, self._losses, self._arguments = use, [], None
        with self._step.active():
            for part in self._module.modules():  # Its noise would hide what we look for.
                part.training &= not (isinstance(part, _DROPOUTS) and part.p < 1)
            self._step.take(copy_of(batch))
        return sum(map(float, self._losses))

    def _backward(self, loss: Tensor) -> None:
        for weight in self._weights:
            weight.grad = None
        if loss.requires_grad:
            loss.backward()

    def _find_cut(self, loss: Tensor) -> None:
        if len(self._step.updater.names) == len(self._losses) == 1:
            reached, trained = (
                set(map(id, weights_behind(loss, _FLAT))),
                set(map(id, self._weights)),
            )
            self._backward(loss)
            self._cut = {
                name: p
                for name, p in self._module.named_parameters()
                if id(p) in trained
                if p.grad is None or not (id(p) in reached or p.grad.to_dense().any())
            }

    def first_step(self) -> None:
        """Run one step as `fit` would, with its checks."""
        self._first = self._run(self._batch, self._find_cut)
        self._first_outputs = self._scored()
        # With several updates, or with none, what each is meant to train is the step's business.
        self._is_one_loss = len(self._losses) == len(self._step.updater.names) == 1

    def _scored(self) -> list[ScoredOutput]:
        found = []
        for head in self._step.objective.losses if self._arguments else ():
            y_pred, y, _, size = self._arguments  # type: ignore[misc]
            with suppress(ValueError, TypeError), torch.no_grad():  # Some have no rows to compare.
                output, target, _ = head.pick(y_pred, y, None, size)
                if head.weight and isinstance(output, Tensor) and isinstance(target, Tensor):
                    found.append(self._read(head, output.cpu(), target.cpu()))
        return found

    def _read(self, head: Head, output: Tensor, target: Tensor) -> ScoredOutput:
        spec, kind = head.spec, head.spec.kind
        is_small = output.ndim <= 2 and sum(map(torch.numel, self._weights)) > 8 * target[0].numel()
        if kind is None and spec.scale == "logits" and not target.is_floating_point():
            kind = "categorical"  # The logits beside a module's own loss.
        if kind == "categorical":
            output, target, kept = spec.labels(output, target)
            output = output.movedim(1, -1)
            output = output.clamp(min=1e-30).log() if spec.scale == "probabilities" else output
        elif kind == "binary":
            target, kept = spec.flags(output, target, "check")
            output = output.logit(1e-7) if spec.scale == "probabilities" else output
        elif kind == "regression" and output.numel() == target.numel():
            output, target = spec.values(output), target.reshape(output.shape).float()
            kept = target.isfinite() & (target != spec.ignore_index)
        else:
            raise ValueError
        kept = torch.ones_like(target, dtype=torch.bool) if kept is None else kept
        return ScoredOutput(head, kind, output[kept], target[kept], is_small)

    def no_gradient(self) -> Iterator[Finding]:
        """A weight with no gradient is cut off if it moves the loss, and else merely unused."""
        if not (self._is_one_loss and self._cut):
            return
        # Again, so that a module which skips layers at random skips the same ones throughout.
        before, cut = self._loss_with([], self._find_cut), self._cut
        noise = 10 * abs(self._loss_with([]) - before) + 1e-5 * abs(before)
        groups = defaultdict(list)
        for name, weight in cut.items():
            groups[self._widest(name, cut)].append(weight)
        is_felt = len(groups) == 1 or abs(self._loss_with([*cut.values()]) - before) > noise
        for name, weights in groups.items() if is_felt else ():
            if abs((after := self._loss_with(weights)) - before) > noise:
                is_layer = name in dict(self._module.named_modules())
                which = label(self._module, name) if is_layer else f"the parameter {name!r}"
                yield Finding(
                    "no_gradient",
                    name,
                    f"No gradient reaches {which}, although other values for it move the loss "
                    f"from {before:.4g} to {after:.4g}. Between it and the loss, remove detach(), "
                    ".data, .item(), torch.tensor(...), NumPy, no_grad, argmax or round. If it is "
                    f"to stay as it is, call model.freeze({repr(name) if name else ''}).",
                )

    def _widest(self, name: str, cut: dict[str, nn.Parameter]) -> str:
        """Return the outermost layer round this parameter in which nothing has a gradient."""
        parts, ids = name.split("."), set(map(id, cut.values()))
        for prefix in (".".join(parts[:length]) for length in range(len(parts))):
            inside = self._module.get_submodule(prefix).parameters()
            if all(id(one) in ids for one in inside if one.requires_grad):
                return prefix
        return name

    def _loss_with(self, shaken: list[nn.Parameter], use: Callable[[Tensor], object] = id) -> float:
        saved = [weight.detach().clone() for weight in shaken]
        with keeping_random_state(self._step.learner.device):
            for weight in shaken:
                weight.data.add_(torch.randn_like(weight) * (weight.data.abs().mean() + 0.1))
        with keeping_random_state(self._step.learner.device), keeping_layers(self._module):
            try:
                return self._run(self._batch, use)
            except (RuntimeError, ValueError):  # Such weights are not valid, which shows nothing.
                return math.nan
            finally:
                for weight, value in zip(shaken, saved, strict=True):
                    weight.data.copy_(value)

    def first_loss(self, probe: Probe) -> Iterator[Finding]:
        if not math.isfinite(self._first):
            trace = self._trace(probe, self._batch)
            names = [name for name, _, one in trace if one.isnan().any() or one.isposinf().any()]
            where = f"in {label(self._module, names[0])}" if names else "in the loss itself"
            yield Finding(
                "first_loss",
                next(iter(names), ""),
                f"The first loss is {self._first}, which first appears {where}. Look there for a "
                "log, root or division that meets 0 or a negative number, or a row that is all "
                "masked, and clamp or fill it.",
            )
            return
        for head, kind, output, target, _ in self._first_outputs:
            fix = "Scale the inputs, or start the last layers with smaller weights"
            if not len(target) or head.spec.scale == "margins":
                continue
            if kind == "regression":
                loss, chance = float(F.mse_loss(output, target)), float(target.var(correction=0))
                # The inverse of a preprocessor has made the output as large as the target.
                limit = min(25 * max(chance, 1), max(2 * chance, 1e4))
                limit = math.inf if self._step.options.unscales else limit
                if output.abs().mean() < target.abs().mean():
                    fix = "Pass Model(net, target_preprocessor=preprocessing.Standardize())"
            elif kind == "binary":
                loss = float(F.binary_cross_entropy_with_logits(output, target.float()))
                chance, limit = math.log(2), 4
            else:
                loss, chance = float(F.cross_entropy(output, target)), math.log(output.shape[-1])
                limit = 2 * chance + 3
            if loss > limit:
                where = self._last_layer(self._trace(probe, self._batch), head, probe)
                measure = "squared error" if kind == "regression" else "cross-entropy"
                yield Finding(
                    "first_loss",
                    where,
                    f"The first {measure}{f' of {head.name!r}' * bool(head.name)} is {loss:.3g}, "
                    f"and a constant guess would give {chance:.3g}. The output comes from "
                    f"{label(self._module, where)}, and reaches {output.abs().max():.3g}. {fix}.",
                )

    def _trace(self, probe: Probe, batch: Batch) -> list[tuple[str, bool, Tensor]]:
        with suppress(Exception):  # Only a step of the user's may know how to call the module.
            return probe.trace(batch)
        return []

    def _last_layer(self, trace: list[Any], head: Head, probe: Probe, batch: Any = None) -> str:
        """Name the innermost layer that returns this head's output."""
        outputs = floats_in(head.output(probe.run(batch or self._batch))) if trace else []
        for name, is_output, one in trace if outputs else ():
            is_alike = is_output and one.numel() == outputs[0].numel()
            if is_alike and not probe.changed(one.flatten(), outputs[0].flatten()).any():
                return str(name)
        return ""

    def cannot_fit(self, probe: Probe, has_rows: bool) -> Iterator[Finding]:
        if not self._is_one_loss:
            return
        trouble = self._try_compiled_rate()
        if trouble is None or trouble.startswith("stays"):
            with suppress(RuntimeError, ValueError):  # The module may need its whole batch.
                if finding := self._overfit(probe, has_rows):
                    yield finding
                    return
        if trouble is not None:
            yield Finding(
                "cannot_fit",
                "",
                f"On one batch of {self._batch.size} samples, the loss {trouble} Pass another "
                "learning_rate to compile(): find_learning_rate() suggests one.",
            )

    def _try_compiled_rate(self) -> str | None:
        """Say how the compiled optimizer fails. A schedule may well begin at a rate of 0."""
        updater, first = self._step.updater, self._first
        if updater.drivers or updater.needs_closure or abs(first) < 0.01:
            return None
        set_modes(updater.with_modes, True)
        losses: list[float] = []
        rate = f"the learning rate {next(iter(updater.optimizers.values())).param_groups[0]['lr']}"
        for done in range(_RATE_STEPS):
            losses.append(self._run(self._batch, lambda loss: self._update(loss, None, False)))
            updater.flush()
            if not losses[-1] < 1000 * max(abs(first), 1):
                break
            if done >= 3 and losses[-1] < losses[0] - 1e-4 * abs(first):
                return None
        if not losses[-1] < losses[0] + 2 * max(abs(first), 1):
            return (
                f"goes from {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses) - 1} steps, so "
                f"{rate} is too high, or a gradient is not finite, as that of a root at 0."
            )
        if max(losses) - min(losses) <= 1e-4 * abs(first):
            return f"stays at {losses[0]:.4g} for {len(losses)} steps, so {rate} is too low."
        return None

    def _pair(self) -> list[int] | None:
        """Return the two samples whose targets differ most, among those with different inputs."""
        size = self._batch.size

        def distances(values: Any) -> Tensor:
            rows = [one.cpu().reshape(size, -1).float().nan_to_num() for one in leaves(values)]
            return sum((torch.cdist(one, one, 1) for one in rows), torch.zeros(size, size))

        batch, count = self._batch, min(size, 16)
        if not all(torch.is_tensor(y) and y.shape[:1] == (size,) for y in leaves(batch.y)):
            return None
        # A contrastive model's labels are places in the batch, which fewer rows would not have.
        if any(y.tolist() == list(range(size)) for y in leaves(batch.y) if y.ndim == 1):
            return None
        gaps = distances(batch.y) * (distances(batch.x) > 0)
        pair = max(combinations(range(count), 2), key=lambda rows: float(gaps[rows]))
        return list(pair) if gaps[pair] and all(w.all() for w in leaves(batch.weight)) else None

    def _overfit(self, probe: Probe, has_rows: bool) -> Finding | None:
        """Two samples, since even a linear model can learn so many, whatever their noise."""
        rows = self._pair() if has_rows and self._arguments else None
        if rows is None:
            return None
        pair, optimizer = copy_of(self._batch, rows), torch.optim.Adam(self._weights)

        def update(loss: Tensor) -> None:
            self._backward(loss)
            for weight in self._weights:
                weight.grad = None if weight.grad is None else weight.grad.to_dense()

        first = finding = None
        for rate in _RATES:
            loss = self._run(pair, update)
            first = loss if first is None else first
            if (failing := self._failing()) is None or loss <= 1e-3 * abs(first):
                return None
            if finding is None and rate > 0.03:  # Higher rates may wreck what there is to see.
                finding = self._explain(probe, pair, *failing)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        return finding

    def _explain(self, probe: Probe, pair: Batch, head: Head, evidence: str) -> Finding:
        trace = self._trace(probe, pair)
        rows_of = [(name, one) for name, _, one in trace if one.shape[:1] == (2,)]
        alike = [not probe.changed(one[0], one[1]).any() for _, one in rows_of]
        if alike[-1:] == [True] and not all(alike):
            where = rows_of[len(alike) - alike[::-1].index(False)][0]
            cause = (
                f"From {label(self._module, where)} on, both give the same values. Look there for "
                "weights that start at zero, dead ReLUs, or a norm or softmax over one value."
            )
        else:
            where = self._last_layer(trace, head, probe, pair)
            cause = (
                f"The output comes from {label(self._module, where)}. Remove an activation that "
                "cannot reach the targets, and look for frozen layers and for too much dropout."
            )
        lead = "At no learning rate does the model learn even two samples"
        return Finding("cannot_fit", where, f"{lead}: {evidence}. {cause}")

    def _failing(self) -> tuple[Head, str] | None:
        """Return an output that has not learnt the pair, and the evidence."""
        for head, kind, output, target, is_small in self._scored() if self._is_plain else ():
            if not (is_small and len(target)):
                continue
            if kind == "regression":
                is_wrong = F.mse_loss(output, target) > 0.1 * target.var(correction=0) > 0
            else:
                output = output.argmax(-1) if kind == "categorical" else output > 0
                is_wrong = (output != target).any()
            if is_wrong:
                shown = (
                    ", ".join(f"{v:.3g}" for v in one[:6].tolist()) for one in (output, target)
                )
                return head, "it gives {} for the targets {}".format(*shown)
        y_pred, y, _, _ = self._arguments  # type: ignore[misc]
        for head in self._step.objective.losses:
            output, target = head.output(y_pred), head.target(y)
            is_pair = all(
                torch.is_tensor(one) and one.shape[:1] == (2,) for one in (output, target)
            )
            if is_pair and head.weight and torch.equal(*output) and not torch.equal(*target):
                return head, "it gives both the same output"
        return None
