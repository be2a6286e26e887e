"""Muon on a whole network, which also has parameters that are no hidden matrices."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import AdamW, Muon, Optimizer

from kerastorch.optimizers._groups import as_groups, split


class MuonWithAdamW(Optimizer):
    """Torch's `Muon` for matrices, and its `AdamW` for the rest, as one optimizer.

    A group with `"use_muon": False` gets AdamW whatever its shapes. `options` go to Muon, and
    `adamw_options` to AdamW. Both get `lr`, and `weight_decay` if it is given.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float | None = None,
        *,
        adamw_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        both: dict[str, Any] = {"lr": lr}
        both |= {} if weight_decay is None else {"weight_decay": weight_decay}
        groups = as_groups(list(params))
        groups = [{**group, "params": list(group["params"])} for group in groups]
        rest = {id(p) for group in groups for p in group["params"] if p.ndim != 2}
        filled = []
        for group in split(groups, rest, use_muon=False):
            if group.setdefault("use_muon", True):
                filled += Muon([group], **(both | options)).param_groups
            else:
                filled += AdamW([group], **(both | dict(adamw_options or {}))).param_groups
        super().__init__(filled, {"lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # Made anew, so that all there is to save, copy or move is in this optimizer.
            inner: Any = (Muon if group["use_muon"] else AdamW)(group["params"][:1])
            inner.param_groups, inner.state = [group], self.state
            inner.step()
        return loss


def check_sized(parameters: Iterable[nn.Parameter], name: str) -> None:
    if any(map(is_lazy, parameters)):
        raise ValueError(
            f"{name} needs the parameters' shapes at once, but the module has lazy layers with no "
            "size yet. Call predict() on one sample before compile()."
        )


def embeddings_of(module: nn.Module) -> set[int]:
    tables = (part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return {id(parameter) for part in tables for parameter in part.parameters()}


def outer_matrices(module: nn.Module) -> set[int]:
    """Return the embeddings, and the last `Linear` unless it is the only one."""
    linear = [part for part in module.modules() if isinstance(part, nn.Linear)]
    return embeddings_of(module) | {id(p) for part in linear[1:][-1:] for p in part.parameters()}
