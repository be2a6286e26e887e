"""One of the module's outputs: its target, its loss and its probabilities."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._base.tree import describe, map_tensors, with_batch_axis
from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._base import LossAdapter, Term
from kerastorch.losses._ctc import check_torch_ctc
from kerastorch.losses._own import ModuleLoss, entry, is_tokens
from kerastorch.losses._spec import OutputSpec, differ_by_a_column, spread
from kerastorch.losses._sum import SumLoss

_ELEMENTWISE: dict[str, Any] = {"sigmoid": torch.sigmoid, "exp": torch.exp, "linear": torch.clone}


def _entry(tree: Any, name: str, what: str) -> Any:
    if isinstance(tree, Mapping):
        if name in tree:
            return tree[name]
    elif isinstance(tree, tuple | list) and (numbered := re.fullmatch(r"output_(\d+)", name)):
        if 0 < int(numbered[1]) <= len(tree):
            return tree[int(numbered[1]) - 1]
    elif not isinstance(tree, Tensor) and hasattr(tree, name):
        return getattr(tree, name)
    raise ValueError(
        f"compile() names the output {name!r}, but {what} is {describe(tree)}. Use dicts with the "
        "same keys for the outputs, the targets and the losses, or tuples and a list in one order."
    )


def _has_prompt(logits: Any, y: Any) -> bool:
    """Say whether the logits have more positions than the labels, with the classes last."""
    is_sequence = is_tokens(y) and getattr(logits, "ndim", 0) == 3
    return is_sequence and bool(logits.shape[1] > y.shape[1] != logits.shape[2])


def _weightless_nan(y: Tensor, weight: Tensor) -> Tensor:
    weight = weight.reshape(y.shape) if differ_by_a_column(y, weight) else weight
    return y.isnan() & spread(weight.to(y.device) == 0, y)


@dataclass
class Head:
    name: str | None  # None for the whole output.
    loss: LossAdapter | None
    spec: OutputSpec
    weight: float = 1.0
    guessing: bool = True  # from_logits was left unset for this output.
    checked: bool = False  # The output has been seen not to come from a softmax.
    bounds: tuple[float, float, bool] | None = None  # Least and greatest target; whole numbers.
    bounds_for: int | None = None  # The axes of those targets: soft labels have one more.
    next_token: bool | None = None  # Each position predicts the next label. None if nothing tells.
    is_given_labels: bool = False  # The module's forward names `labels`.
    outputs: list[str] = field(default_factory=list)  # The names of all that have a loss.
    may_be_ctc: bool = True  # Until a training batch shows that a user's loss is not.
    has_weightless_nan: bool = False  # The data has had a missing target whose weight is 0.

    @property
    def parts(self) -> dict[str, float]:
        """The weight of each loss in a sum of losses, which count by different things."""
        return self.loss.weights if isinstance(self.loss, SumLoss) else {}

    def metric_spec(self) -> OutputSpec:
        """Return how metrics read this output. Most have no weights to say what is missing."""
        if not self.has_weightless_nan:
            return self.spec
        return replace(self.spec, skips_nan=True, may_ignore=True)

    def excused(self, y: Any, weight: Any) -> Tensor | None:
        """Return which entries of this output's target are missing and will not count."""
        y, weight = self.target(y), self.target(weight, "sample_weight")
        if not isinstance(y, Tensor):
            return None
        if self.spec.skips_nan:
            return y.isnan()
        if not isinstance(weight, Tensor):
            return None
        weightless = _weightless_nan(y, weight)
        self.has_weightless_nan |= bool(weightless.any())
        return weightless

    def output(self, y_pred: Any) -> Any:
        if self.name is not None:
            y_pred = _entry(y_pred, self.name, "the module's output")
        if isinstance(y_pred, Tensor):
            return y_pred
        if isinstance(y_pred, Mapping):
            return y_pred.get("logits", y_pred)
        return getattr(y_pred, "logits", y_pred)

    def target(self, y: Any, what: str = "y") -> Any:
        """A single array serves every output."""
        if self.name is None or y is None or isinstance(y, Tensor):
            return y
        if what != "y" and isinstance(y, Mapping):
            return y.get(self.name)
        if type(y) in (list, tuple) and not self.name.startswith("output_"):
            entries = ", ".join(f"{name!r}: ..." for name in self.outputs)
            raise ValueError(
                f"compile() names the output {self.name!r}, but {what} is {describe(y)}. Keras "
                "would pair it with the names in alphabetical order, which is easy to get wrong. "
                f"Pass a dict: {what}={{{entries}}}."
            )
        return _entry(y, self.name, what)

    def pick(self, y_pred: Any, y: Any, weight: Any, size: int) -> tuple[Any, Any, Any]:
        output = y_pred
        if self.name is not None or type(output) is not Tensor or output.dtype is not torch.float32:
            output = map_tensors(at_least_float32, self.output(y_pred))
        if size == 1 and isinstance(output, Tensor):
            output = with_batch_axis(output, size)
        if self.name is not None:
            y, weight = self.target(y), self.target(weight, "sample_weight")
        elif isinstance(self.loss, ModuleLoss) and not isinstance(y_pred, Tensor):
            y = self._after_prompt(output, y)
            self._read_as_logits(output, y)
        elif self.next_token and not isinstance(y_pred, Tensor) and _has_prompt(output, y):
            if isinstance(weight, Tensor) and weight.shape == y.shape:
                weight = F.pad(weight, (output.shape[1] - y.shape[1], 0))
            y = self._after_prompt(output, y)
        if weight is not None and not isinstance(weight, Tensor):
            raise TypeError(f"sample_weight must be one array, but got {describe(weight)}.")
        if self.next_token and isinstance(output, Tensor):
            if weight is not None and is_tokens(y) and weight.shape == y.shape:
                weight = F.pad(weight[:, 1:], (0, 1))
            y = self._shifted(y)
        return output, y, weight

    def _read_as_logits(self, logits: Any, y: Any) -> None:
        """Tell the metrics what the `logits` entry beside a module's own loss is."""
        if not isinstance(logits, Tensor) or not isinstance(y, Tensor):
            return
        if self.spec.scale is None:
            self.spec.scale = "logits"
        if self.spec.found_axis is None and is_tokens(y) and y.shape == logits.shape[:-1]:
            self.spec.found_axis = -1

    def _after_prompt(self, logits: Any, y: Any) -> Any:
        """Pad the labels for a learnt prompt, whose last position predicts the first token."""
        if self.next_token and is_tokens(y) and getattr(logits, "ndim", 0) == 3:
            extra = max(logits.shape[1] - y.shape[1], 0)
            return F.pad(y.long(), (extra, 0), value=self.spec.ignore_index) if extra else y
        return y

    def _shifted(self, y: Any) -> Any:
        """Return the label that each position predicts. The last one predicts padding."""
        if is_tokens(y):
            return F.pad(y[:, 1:].long(), (0, 1), value=self.spec.ignore_index)
        if isinstance(self.loss, ModuleLoss):
            return y
        raise ValueError(
            f"shift_labels=True needs integer labels of shape (rows, steps), but got {describe(y)}."
            " With several outputs, name those that it is for: shift_labels={'name': True}."
        )

    def _own_labels(self, y_pred: Any, y: Any) -> Tensor | None:
        """Return the labels that the module's own loss is the mean over, if it has one for each."""
        if not isinstance(y, Tensor) or y.is_floating_point():
            return None
        logits = entry(y_pred, "logits")
        if self.next_token and is_tokens(y):
            labels: Tensor = self._after_prompt(logits, y)
            return labels[:, 1:]
        if not isinstance(logits, Tensor):
            return y if self.is_given_labels and is_tokens(y) else None
        if y.ndim == logits.ndim - 1 >= 3:  # Masks, which may be larger than the logits.
            return y
        return y if y.shape in (logits.shape[:-1], logits.shape[:1] + logits.shape[2:]) else None

    def terms(self, y_pred: Any, y: Any, weight: Any, size: int) -> list[Term]:
        loss = self.loss
        assert loss is not None
        if isinstance(loss, ModuleLoss):
            output, y = y_pred, self._own_labels(y_pred, y)
        else:
            output, y, weight = self.pick(y_pred, y, weight, size)
            if self.has_weightless_nan and weight is not None and isinstance(y, Tensor):
                y = y.masked_fill(_weightless_nan(y, weight), 0)
            if isinstance(output, Tensor) and not output.numel():  # A graph with no training node.
                parts = loss.parts.values() if isinstance(loss, SumLoss) else [loss]
                ways = [getattr(part.module, "reduction", None) for part in parts]
                return [Term(output.sum(), 0, summed=way == "sum") for way in ways]
        if not loss.takes_trees:
            loss.check_tensors(output, y)
        if isinstance(loss, SumLoss):
            terms = list(loss.terms(output, y, weight, self.spec, size).values())
        else:
            terms = [loss.term(output, y, weight, self.spec, size)]
        if not loss.per_sample and self.may_be_ctc and not torch.compiler.is_compiling():
            values = [term.value for term in terms if term.value.grad_fn is not None]
            self.may_be_ctc = not values or any(map(check_torch_ctc, values))
        return terms


class Probabilities:
    """From the raw outputs to what `predict_proba` gives."""

    def __init__(self, heads: list[Head] | None, activation: Any) -> None:
        if not callable(activation):
            check_choice("activation", activation, [None, "softmax", "sigmoid", "exp", "linear"])
        self._activation, heads = activation, heads or [Head(None, None, OutputSpec())]
        known = [head for head in heads if head.spec.kind != "regression"]
        self._heads = known if activation is None or (known and len(heads) > 1) else heads
        self.guessed = [head for head in self._heads if activation is None and head.guessing]
        # A module with its own loss may call a regression's output "logits" too.
        if not self._heads or any(isinstance(head.loss, ModuleLoss) for head in self.guessed):
            raise self._unknown()

    def __call__(self, output: Any, size: int) -> Any:
        results = {head.name: self._of(head, head.output(output), size) for head in self._heads}
        if None in results:
            return results[None]
        if isinstance(output, tuple | list) and str(self._heads[0].name).startswith("output_"):
            return tuple(results.values())
        return results

    def _of(self, head: Head, output: Any, size: int) -> Any:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"predict_proba needs one tensor of scores, but the module returned "
                f"{describe(output)}. Compile with one loss an output, or override predict_step."
            )
        output = at_least_float32(with_batch_axis(output, size))
        if callable(self._activation):
            return self._activation(output)
        single = output.ndim == 1 or output.shape[1:] == (1,)
        activation = self._activation or self._from_loss(head.spec, single)
        if activation == "softmax":
            if single:
                raise ValueError("A softmax over one score is always 1. Use activation='sigmoid'.")
            return output.softmax(head.spec.known_axis(output))
        yes = _ELEMENTWISE[activation](output)
        if not single:
            return yes
        no = (-output).sigmoid() if activation == "sigmoid" else 1 - yes
        return torch.stack([no.flatten(), yes.flatten()], 1)

    def _from_loss(self, spec: OutputSpec, single: bool) -> str:
        if spec.scale == "probabilities":
            return "linear"
        if spec.scale == "log_probabilities":
            return "exp"
        if spec.scale != "logits" or (spec.kind is None and not single):
            raise self._unknown()
        return "softmax" if spec.kind == "categorical" else "sigmoid"

    def _unknown(self) -> ValueError:
        return ValueError(
            "predict_proba learns from the loss what the output means, but this model's loss does "
            "not tell. Pass activation='softmax' (one class of many), 'sigmoid' (yes or no), "
            "'exp' (log-probabilities) or 'linear' (probabilities already)."
        )
