"""From a module's raw outputs to probabilities, for `predict_proba`."""

from typing import Any

import torch
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._base.tree import describe, with_batch_axis
from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss
from kerastorch.losses._spec import OutputSpec

_ELEMENTWISE: dict[str, Any] = {"sigmoid": torch.sigmoid, "exp": torch.exp, "linear": torch.clone}


class Probabilities:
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
