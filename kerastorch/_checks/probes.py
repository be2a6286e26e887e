"""What `check` learns from passes in eval mode, on inputs that differ in one known way."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import leaves, map_leaves, named_leaves
from kerastorch._base.undo import keeping_layers
from kerastorch._checks.findings import Finding, label
from kerastorch._checks.structure import following, take_rows
from kerastorch._data.batch import Batch
from kerastorch._data.graphs import library
from kerastorch._devices.precision import HALF
from kerastorch._engine.predictor import Predictor
from kerastorch._engine.step import Step
from kerastorch.losses._own import is_tokens

Trace = list[tuple[str, bool, Tensor]]  # Who passed each tensor on, and whether as its output.
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def floats_in(values: Any) -> list[Tensor]:
    tensors = (one for one in leaves(values) if isinstance(one, Tensor) and not one.is_nested)
    return [one for one in tensors if one.is_floating_point() and one.layout == torch.strided]


def copy_of(batch: Batch, rows: list[int] | None = None) -> Batch:
    """Return all of the batch, or some rows, for a module that may write to its input."""
    parts = batch.x, batch.y, batch.weight
    if rows is None:
        x, y, weight = map_leaves(lambda one: one.clone() if hasattr(one, "clone") else one, parts)
    else:
        x, y, weight = take_rows(parts, rows)
    return Batch(x, y, weight, batch.size if rows is None else len(rows))


class Probe:
    def __init__(self, step: Step, batch: Batch) -> None:
        self._step, self._batch, self._module = step, batch, step.learner.module
        is_half = step.strategy.precision.dtype or any(
            one.dtype in HALF for one in self._module.parameters()
        )
        self._tolerance = 3e-2 if is_half else 1e-4  # Of a tensor's largest value.
        self._purpose = step.purpose._replace(training=False)

    def run(self, batch: Batch, undone: bool = True) -> Any:
        """Return the module's output. If that is `undone`, the next pass starts as this one did."""
        learner, batch = self._step.learner, copy_of(batch)
        labels = learner.family_for(batch.x).labels_for(batch.x, batch.y, self._purpose)
        predictor = Predictor(
            learner, self._step.strategy, lambda _: learner.forward(batch.x, labels)
        )
        with self._undone() if undone else nullcontext(), predictor:
            return predictor.output(batch)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with keeping_random_state(self._step.learner.device), keeping_layers(self._module):
            yield

    def _scored(self, batch: Batch, undone: bool = True) -> list[Tensor]:
        output, found = self.run(batch, undone), []
        for head in self._step.objective.losses:
            with suppress(ValueError):  # An auxiliary output may be there only in training.
                found.append(head.output(output))
        return [one.clone() for one in floats_in(found or output)]

    def trace(self, batch: Batch, undone: bool = True) -> Trace:
        found: Trace = []

        def keep(name: str, values: Any, is_output: bool) -> None:
            found.extend((name, is_output, one.to("cpu", copy=True)) for one in floats_in(values))

        with following(self._module, keep):
            self.run(batch, undone)
        return found

    def changed(self, one: Tensor, other: Tensor) -> Tensor:
        """Return which entries differ by more than rounding."""
        one, other = one.detach().float().cpu(), other.detach().float().cpu()
        largest = one.nan_to_num(0, 0, 0).abs().max() if one.numel() else 0
        return ~torch.isclose(one, other, 0, self._tolerance * float(largest), equal_nan=True)

    def _differ(self, ones: list[Tensor], others: list[Tensor]) -> bool:
        pairs = zip(ones, others, strict=False)
        return any(a.shape != b.shape or self.changed(a, b).any() for a, b in pairs)

    def _culprit(self, first: Trace, second: Trace, share: float) -> str:
        """Name the first layer after which more than a `share` of the entries differ."""
        for (name, _, one), (_, _, other) in zip(first, second, strict=False):
            is_alike = one.shape == other.shape and (one.numel() > 1 or not share)
            if is_alike and self.changed(one, other).float().mean() > share * 1.001:
                return name
        return ""

    def findings(self, has_rows: bool) -> Iterator[Finding]:
        batch = self._batch
        try:
            with self._undone():
                first, second = self._scored(batch, False), self._scored(batch, False)
        except Exception:  # It may be a module that only trains, or whose parts a step calls.
            return
        yield from self._input_scale()
        if is_random := self._differ(first, second):
            with self._undone():
                where = self._culprit(self.trace(batch, False), self.trace(batch, False), 0)
            yield Finding(
                "random_in_eval",
                where,
                "Two passes over the same batch in eval mode give different outputs, from "
                f"{label(self._module, where)} on. Give F.dropout training=self.training and "
                "attention dropout_p=0 in eval mode, draw noise or keep state only `if "
                "self.training`, and make layers in __init__, where eval() reaches them.",
            )
            if self._differ(first, self._scored(batch)):
                return  # It has a generator of its own, so no two passes can be compared.
        # A module may refuse inputs that we have altered, and that is no evidence.
        with suppress(Exception):
            mixes = list(self._mixes_rows(first) if has_rows else self._mixes_graphs(first))
            yield from self._reads_place() if has_rows and not (mixes or is_random) else mixes
        with suppress(Exception):
            yield from self._sees_future()
        with suppress(Exception):
            yield from self._reads_padding()

    def _mixes_rows(self, first: list[Tensor]) -> Iterator[Finding]:
        batch, size = self._batch, self._batch.size
        # A loss that we cannot read may take one number a sample, such as a contrastive term.
        least = 1 if all(head.spec.kind for head in self._step.objective.losses) else 2
        for row in (0, size - 1):
            pairs = enumerate(zip(first, self._scored(copy_of(batch, [row] * size)), strict=True))
            moved = {
                place: float((a[row] - b[row]).abs().max())
                for place, (a, b) in pairs
                if a.shape == b.shape and a.ndim >= least and len(a) == size
                if self.changed(a, b)[row].any()
            }
            # The similarities of a contrastive model have a column for each sample as well.
            longer = self._scored(copy_of(batch, [*range(size), -1])) if moved else []
            for place, amount in moved.items():
                if longer[place].shape == (size + 1, *first[place].shape[1:]):
                    rows = list(range(size))
                    rows[-1 - row] = row  # One sample alone differs, so the rest show the mixing.
                    yield self._mixes(copy_of(batch, rows), 1 / size, amount)
                    return

    def _reads_place(self) -> Iterator[Finding]:
        """Copies of one sample must all get the same output."""
        size = self._batch.size
        copies, more = (copy_of(self._batch, [0] * count) for count in (size, size + 1))

        def varies(one: Tensor, longer: Tensor) -> bool:
            is_rows = one.shape[:1] == (size,) and longer.shape == (size + 1, *one.shape[1:])
            return is_rows and bool(self.changed(one, one[:1]).any())

        if any(map(varies, self._scored(copies), self._scored(more))):
            pairs = zip(self.trace(copies), self.trace(more), strict=False)
            where = next((name for (name, _, a), (_, _, b) in pairs if varies(a, b)), "")
            yield Finding(
                "mixes_samples",
                where,
                "In eval mode, copies of one sample get different outputs by their place in the "
                f"batch, from {label(self._module, where)} on. Look there for a positional "
                "encoding or a mask along axis 0: the steps are x.size(1), not x.size(0).",
            )

    def _mixes_graphs(self, first: list[Tensor]) -> Iterator[Finding]:
        graphs = self._batch.x
        if library() is None or not isinstance(graphs, library().Batch) or graphs.num_graphs < 2:
            return
        is_first, other = graphs.batch == 0, graphs.clone()
        for key in {"x", "pos"}.intersection(graphs.keys()):
            other[key][is_first] = graphs[key].flip(0)[is_first]
        altered = replace(self._batch, x=other)
        others = {len(is_first): ~is_first.cpu(), graphs.num_graphs: slice(1, None)}
        for a, b in zip(first, self._scored(altered), strict=True):
            is_rows = a.ndim and len(a) in others and len(a) not in a.shape[1:]
            if is_rows and a.shape == b.shape and self.changed(a, b)[others[len(a)]].any():
                share = (1 + float(is_first.float().mean())) / 2  # Edges have other shares.
                yield self._mixes(altered, share, float((a - b).cpu()[others[len(a)]].abs().max()))
                return

    def _mixes(self, altered: Batch, share: float, amount: float) -> Finding:
        where = self._culprit(self.trace(self._batch), self.trace(altered), share)
        return Finding(
            "mixes_samples",
            where,
            f"In eval mode, one sample's output moves by {amount:.2g} when only other samples "
            f"change. They first mix in {label(self._module, where)}. Look there for a softmax, "
            "mean or norm over axis 0, for view or reshape where transpose or permute is meant, "
            "for a loop over the first axis, or for batch statistics that are used in eval mode. "
            "In a graph network, pass `batch` to each norm and pooling.",
        )

    def _sees_future(self) -> Iterator[Finding]:
        batch = self._batch
        for head in self._step.objective.losses:
            labels: Any = head.target(batch.y)
            if labels is None and isinstance(batch.x, dict):
                labels = batch.x.get("labels", ())
            if not is_tokens(labels):
                continue
            is_real = (labels >= 0) & (labels != head.spec.ignore_index)
            scored = is_real[:, 1:] if head.next_token else is_real[:, :-1]
            answers = labels[:, 1:] if head.next_token else labels[:, :-1]
            for name, ids in named_leaves(batch.x):
                # The evidence is an input whose next token is the very label that is scored.
                if name == "['labels']" or not is_tokens(ids) or ids.shape != labels.shape:
                    continue
                tokens = answers[scored]
                if len(tokens) > 5 and torch.equal(ids[:, 1:][scored].long(), tokens.long()):
                    yield from self._leak(head, ids, scored)

    def _leak(self, head: Any, ids: Tensor, scored: Tensor) -> Iterator[Finding]:
        batch, steps, tokens = self._batch, ids.shape[1], ids[:, 1:][scored]
        before, middle = head.output(self.run(batch)), int(scored.cpu().nonzero()[:, 1].median())
        for last in (middle, middle - 1):  # Two, since a leak may stay within a block of steps.
            other, low, high = ids.clone(), tokens.min(), tokens.max()
            other[:, last + 1 :] = torch.where(ids == high, low, high)[:, last + 1 :]
            x = map_leaves(lambda one, other=other: other if one is ids else one, batch.x)  # type: ignore[misc]
            changed = self.changed(before, head.output(self.run(altered := replace(batch, x=x))))
            axis = 1 if head.spec.known_axis(before) == 1 else -1
            if (moved := changed.any(axis)).shape != ids.shape:
                return
            if (moved[:, :-1] & scored.cpu())[:, : last + 1].any():
                share = 1 - (last + 1) / steps
                where = self._culprit(self.trace(batch), self.trace(altered), share)
                yield Finding(
                    "sees_future",
                    where,
                    f"Each position is to predict the next token, but the outputs up to position "
                    f"{last} change with the tokens after it, so the answer can be read from the "
                    f"input. They first leak in {label(self._module, where)}. Give attention a "
                    "causal mask, pad a convolution on the left alone, and use no bidirectional "
                    "layer and no norm or pooling over the steps.",
                )
                return

    def _reads_padding(self) -> Iterator[Finding]:
        """A row of typical length must not look like an empty one, unless it does on any side."""
        ids, layers = self._batch.x, self._module.named_modules()
        recurrent = [name for name, layer in layers if isinstance(layer, nn.RNNBase)]
        if not (recurrent and is_tokens(ids)):
            return
        row = int((ids.cpu() != 0).sum(1).argsort()[len(ids) // 2])
        one = copy_of(self._batch, [row])
        padding = int((one.x[0].cpu().flip(0) == 0).cumprod(0).sum())
        given, empty, moved = (
            self._scored(replace(one, x=x)) for x in (one.x, one.x * 0, one.x.roll(padding, 1))
        )
        if self._differ(moved, empty) and not self._differ(given, empty):
            yield Finding(
                "reads_padding",
                recurrent[0],
                f"A typical row ends in {padding} steps of padding, after which "
                f"{label(self._module, recurrent[0])} has forgotten the tokens: the output is that "
                "of an empty row. Pad at the start, as Text(padding_side='left') does, or use "
                "pack_padded_sequence.",
            )

    def _input_scale(self) -> Iterator[Finding]:
        """The data must be off scale, and still be so at a layer: the module may scale it."""
        x = self._batch.x
        inputs = [one for _, one in x] if library() and isinstance(x, library().Data) else leaves(x)
        if not any(map(_off_scale, inputs)):
            return
        seen: list[tuple[str, str | None]] = []

        def watch(name: str) -> Callable[[nn.Module, Any], None]:
            return lambda _, given: seen.append((name, _off_scale(next(iter(given), None))))

        with ExitStack() as undo:
            for name, part in self._module.named_modules():
                weight = getattr(part, "weight", getattr(part, "kernel", None))
                multiplies = isinstance(part, nn.RNNBase) or len(getattr(weight, "shape", ())) > 1
                looks_up = isinstance(part, _EMBEDDINGS) or "Embedding" in type(part).__name__
                if multiplies and not (looks_up or isinstance(part, torch.jit.ScriptModule)):
                    undo.enter_context(part.register_forward_pre_hook(watch(name)))
            self.run(self._batch)
        # Beyond the first layer, only an input that arrives as it is counts.
        for name, evidence in seen:
            is_first = name == seen[0][0] and any(map(_off_scale, floats_in(inputs)))
            if evidence and (is_first or evidence in map(_off_scale, inputs)):
                yield Finding(
                    "input_scale",
                    name,
                    f"The input of {label(self._module, name)} has {evidence}, and its weights "
                    "suit values near 1. Pass Model(net, preprocessor=preprocessing.Standardize()),"
                    " or divide pixels by 255, once.",
                )
                return


def _off_scale(x: Any) -> str | None:
    if type(x) is not Tensor or x.is_nested or x.is_sparse or x.is_complex() or not x.numel():
        return None
    values = x.detach().cpu().float().nan_to_num(0, 0, 0).abs()
    if values.ndim == 2 and values.shape[1] > 1:
        size, column = values.median(0).values.max(0)
        if size > 100:
            return f"values of about {size:.3g} in column {column}"
    size = values.square().mean().sqrt()
    is_off = (size > 20 and (values > 20).float().mean() > 0.05) or 0 < values.max() < 0.005
    return f"values of about {size:.3g}" if is_off else None
