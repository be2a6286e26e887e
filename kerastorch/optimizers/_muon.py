"""Muon on a whole network, which also has parameters that are no hidden matrices."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import AdamW, Muon, Optimizer

from kerastorch.optimizers._groups import as_groups, split


class MuonWithAdamW(Optimizer):
    """A torch optimizer that uses `torch.optim.Muon` for matrices and AdamW for the rest.

    Torch's Muon accepts only parameters with two dimensions, so it cannot train a whole network.
    `compile("muon")` builds this class, with AdamW for biases, norms, convolutions, embeddings and
    the last of several `Linear` layers. A network that has only matrices gets torch's Muon alone.
    To divide the parameters differently, build it yourself and pass it to `compile`.

    Args:
        params: Parameters, or parameter groups. Those with two dimensions get Muon, unless their
            group has `"use_muon": False`. All others get AdamW.
        lr: The learning rate of both.
        weight_decay: The weight decay of both. By default, each has torch's default.
        adamw_options: Further arguments for `torch.optim.AdamW`, which may override the two above.
            With `compile("muon")`, pass them as `optimizer_options={"adamw_options": {...}}`.
        **options: Further arguments for `torch.optim.Muon`.

    Example:
        >>> from torch import nn
        >>> from kerastorch.optimizers import MuonWithAdamW
        >>> body, head = nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False)
        >>> groups = [{"params": body.parameters()}]
        >>> groups += [{"params": head.parameters(), "use_muon": False}]
        >>> optimizer = MuonWithAdamW(groups, lr=0.02, adamw_options={"lr": 3e-4})
        >>> [(group["use_muon"], group["lr"]) for group in optimizer.param_groups]
        [(True, 0.02), (False, 0.0003)]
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
        """Update all the parameters once.

        Args:
            closure: A function that computes the loss and its gradients, as for any torch
                optimizer.

        Returns:
            What `closure` returned, or `None`.
        """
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
