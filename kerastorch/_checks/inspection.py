"""Catching outputs and targets that a loss would accept, and silently misread."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kerastorch._base.autograd import SOURCES, last_operation, version_of
from kerastorch.losses._ctc import CTC, check_lengths
from kerastorch.losses._heads import Head
from kerastorch.losses._spec import OutputSpec
from kerastorch.losses._trials import Trial


class Activations(TorchFunctionMode):
    """Tells which tensors come from a softmax or a sigmoid, where there is no `grad_fn` to ask."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[str, tuple[Tensor, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in SOURCES.values() and isinstance(result, Tensor):
            self._latest[func.__name__] = result, version_of(result)
        return result

    def source(self, output: Tensor) -> str | None:
        def memory(tensor: Tensor) -> int:
            return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else -1

        # What has since been changed in place, as by log_(), is no softmax any more.
        intact = {k: made for k, (made, then) in self._latest.items() if version_of(made) == then}
        return next((k for k, made in intact.items() if memory(made) == memory(output)), None)


def check_activation(head: Head, output: Tensor, activations: Activations | None) -> None:
    """Refuse an output that has been through the activation that the loss applies itself."""
    assert head.loss is not None
    source = last_operation(output) if activations is None else activations.source(output)
    scale, label = head.spec.scale, head.loss.label
    repeats = source in ("softmax", "sigmoid") and scale in ("logits", "log_probabilities")
    if repeats or (source == "log_softmax" and head.spec.kind == "binary"):
        where = "give compile()" if head.loss.named else "pass the loss by name with"
        where = "give the loss" if head.loss.fixed_scale else where
        message = (
            f"{label} takes {str(scale).replace('_', '-')}, but the module's output comes straight "
            f"from a {source}, so the loss would barely fall. Remove the final {source} (and use "
            f"predict_proba for probabilities), or {where} from_logits=False."
        )
    elif source in ("exp", "softplus", "relu") and scale == "log_rates":
        message = (
            f"{label} takes log-rates, but the module's output comes straight from {source}, so it "
            f"is a rate. Remove the final {source}, or pass loss='poisson' with from_logits=False."
        )
    elif source == "linear" and scale == "log_probabilities":
        message = (
            f"{label} takes log-probabilities, but the module's output comes straight from a "
            "linear layer. Use loss='cross_entropy', or end the module in log_softmax."
        )
    else:
        head.checked = True
        return
    raise ValueError(f"{message} If it is meant, pass from_logits=True to compile().")


def check_function(head: Head, output: Tensor, target: Tensor) -> None:
    """Refuse a user's loss that hands a softmax or a sigmoid to a torch loss that takes logits."""
    assert head.loss is not None
    if (source := last_operation(output)) not in ("softmax", "sigmoid"):
        return
    trial = Trial(partial(_loss_of_logits_in, head), False, target, output)
    if isinstance(name := trial.result(), str):
        raise ValueError(
            f"{head.loss.label} passes the module's output to {name}, which takes logits, but it "
            f"comes straight from a {source}, so the loss would barely fall. Remove the final "
            f"{source}. If it is meant, pass from_logits=True to compile()."
        )


def _loss_of_logits_in(head: Head, output: Tensor, target: Tensor) -> str | None:
    """Return the name of torch's loss of logits that gets `output` itself, or a view of it."""
    found, version = [], version_of(output)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in (F.cross_entropy, F.binary_cross_entropy_with_logits) and args:
                is_output = args[0].data_ptr() == output.data_ptr()
                found.extend([func.__name__] if is_output and version_of(output) == version else [])
            return func(*args, **(kwargs or {}))

    assert head.loss is not None
    with Watch():
        head.loss.term(output, target, None, head.spec, len(output))
    return next(iter(found), None)


def _axes(target: Tensor) -> int:
    return sum(length > 1 for length in target.shape[1:])


@dataclass
class TargetRange:
    """What some targets hold, leaving the ignored ones aside."""

    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    has_ignored: bool = False
    axes: int | None = None

    def include(self, target: Any, spec: OutputSpec) -> "TargetRange":
        if not isinstance(target, Tensor) or not target.numel():
            return self
        self.axes = _axes(target) if self.axes is None else self.axes
        values = target.to(torch.int16) if target.element_size() == 1 else target
        low, high = (value.item() for value in values.aminmax())
        if math.isnan(low):  # Missing targets.
            return self.include(values[~values.isnan()], spec)
        if low <= spec.ignore_index <= high:
            kept = values[values != spec.ignore_index]
            if kept.numel() < values.numel():
                self.has_ignored = True
                return self.include(kept, spec)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.whole &= not values.is_floating_point() or not values.frac().any()
        return self


def classifies(head: Head) -> bool:
    """Say whether the loss takes outputs on a scale of its own, and targets in a known range."""
    return head.loss is not None and head.loss.scale is not None


def survey(heads: list[Head], targets: Iterable[Any]) -> list[TargetRange]:
    spans = [TargetRange() for _ in heads]
    for y in targets if heads else ():
        for head, span in zip(heads, spans, strict=True):
            span.include(head.target(y), head.spec)
    return spans


def learn_bounds(head: Head, output: Tensor, target: Tensor) -> None:
    """Work out from one batch which targets the loss can take, and check what can be seen in it."""
    spec, loss = head.spec, head.loss
    assert loss is not None
    output, head.bounds_for = output.detach(), None
    if not output.numel():
        return
    if spec.kind == "regression":  # Of counts.
        head.bounds = (0, math.inf, False)
        return
    fix = "pass the loss by name and leave from_logits out"
    if loss.fixed_scale:
        fix = "give it from_logits=True"
    if spec.scale == "probabilities" and (output.min() < 0 or output.max() > 1 + 1e-2):
        raise ValueError(
            f"{loss.label} is set to take probabilities, but the module gives values from "
            f"{output.min():.3g} to {output.max():.3g}. If they are logits, {fix}."
        )
    same_size = output.numel() == target.numel()
    if spec.kind == "binary" or (spec.kind is None and same_size):
        head.bounds = (-1 if spec.scale == "margins" else 0, 1, False)
        return
    scores, arranged = spec.classes(output, target)
    sums = scores.sum(1)
    if spec.scale == "probabilities" and ((sums - 1).abs().gt(0.05) & sums.gt(0)).any():
        raise ValueError(
            f"{loss.label} is set to take probabilities, but the module's do not sum to 1 over the "
            f"classes. End it in a softmax. If it gives logits, {fix}. For several labels a "
            "sample, use loss='binary_cross_entropy'."
        )
    head.bounds_for = _axes(target)
    if arranged.ndim < scores.ndim:
        head.bounds = (0, scores.shape[1] - 1, True)
    elif loss.named:
        head.bounds = (0, 1, False)
        if (arranged.sum(1) > 1.01).any():
            raise ValueError(
                f"{loss.label} takes one class a sample, but a row of the targets sums to "
                f"{arranged.sum(1).max():.3g}. For several labels a sample, use "
                "loss='binary_cross_entropy'."
            )


def check_shared_ignore_index(head: Head, output: Tensor) -> None:
    """Refuse to let the padding label of one output's tokens hide a class of another output."""
    assert head.loss is not None
    ignored, one_label_a_row = head.spec.ignore_index, output.ndim == 2
    is_a_class = one_label_a_row and 0 <= ignored < output.shape[1]
    if is_a_class and head.loss.named and head.spec.kind == "categorical":
        raise ValueError(
            f"ignore_index={ignored} applies to every output, so the class {ignored} of "
            f"{head.name!r} would be neither trained nor scored. Name the outputs that it is "
            f"for: ignore_index={{'name': {ignored}}}."
        )


def check_ctc_labels(head: Head, y_pred: Any, targets: Callable[[], Iterable[Any]]) -> None:
    """Refuse a label that is too long for the output's frames before its batch comes up."""
    if head.loss is None or not isinstance(head.loss.module, CTC) or head.loss.takes_trees:
        return
    if isinstance(output := head.output(y_pred), Tensor) and output.ndim == 3:
        blocks = (labels for labels in map(head.target, targets()) if labels.ndim == 2)
        check_lengths(blocks, output.shape[1], head.spec, "the targets")


def check_span(head: Head, span: TargetRange) -> None:
    if head.bounds is None or head.bounds_for not in (None, span.axes):
        return
    low, high, whole = head.bounds
    if whole and not span.whole:
        raise ValueError(
            "The targets hold fractions, but this loss takes class labels. "
            "For regression use loss='mse'; for soft labels pass one column a class."
        )
    loss, ignored = head.loss, head.spec.ignore_index
    assert loss is not None
    skips = loss.ignore_index is not None or (loss.named and loss.kind != "regression")
    if span.has_ignored and not skips and not low <= ignored <= high:
        raise ValueError(
            f"The targets hold {ignored}, which {loss.label} would take for a real value. To skip "
            "padding, pass a classification loss by name, or pad with 0 and use sample_weight."
        )
    if low <= span.low and span.high <= high:
        return
    bad = span.low if span.low < low else span.high
    if high == math.inf:
        raise ValueError(f"The targets hold {bad:g}, but this loss takes counts. Use loss='mse'.")
    if whole:
        raise ValueError(
            f"The targets hold the label {bad:g}, but the module gives {high + 1} scores, for the "
            f"labels 0 to {high}. Number the classes from 0 (sklearn's LabelEncoder), give the "
            f"last layer one output a class, or pass ignore_index={bad:g} if it is padding."
        )
    raise ValueError(
        f"The targets hold {bad:g}, but this loss takes values from {low} to {high}. Recode two "
        "classes as 0 and 1. For more, give the module one output a class, and use "
        "loss='cross_entropy' with integer labels."
    )
