"""Refusing, before the first update, parameters that their optimizers would not train."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn, optim

from kerastorch._base.layers import matches
from kerastorch.optimizers._building import SINGLE
from kerastorch.optimizers._groups import parameters_of

Optimizers = Mapping[str, optim.Optimizer]
_TAKE_SPARSE = (optim.SGD, optim.Adagrad, optim.SparseAdam)


def check_forgotten(
    loss: Tensor, optimizers: Optimizers, module: nn.Module, known: Sequence[nn.Parameter]
) -> None:
    """Refuse a parameter that the loss would train, and that seems left out by mistake.

    `known` is every parameter of the module and the losses.
    """
    held = {id(p) for optimizer in optimizers.values() for p in parameters_of(optimizer)}
    left = {id(p) for p in known if p.requires_grad}.difference(held)
    if not left:
        return
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    # An optimizer that the user built may hold any part of what it is given for, as in a plain
    # loop. But one that holds strangers may be from before a layer was replaced.
    if held <= set(map(id, known)):
        parts = ["*"] if list(optimizers) == [SINGLE] else optimizers
        left -= {key for key, name in names.items() if any(matches(name, one) for one in parts)}
    # A target network, or a teacher, runs with no gradient and needs no optimizer.
    if left and (forgotten := left & _leaves(loss)):
        name = next((name for key, name in names.items() if key in forgotten), None)
        which = "a parameter of the loss" if name is None else f"the parameter {name!r}"
        raise ValueError(
            f"No optimizer holds {which}, so it would get a gradient but never be trained. Give "
            "it to an optimizer in compile(), or set its requires_grad to False."
        )


def _leaves(loss: Tensor) -> set[int]:
    """Return the `id` of each tensor to which `loss` would give a gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return {id(getattr(node, "variable", None)) for node in seen}


def check_sparsity(optimizer: optim.Optimizer, module: nn.Module) -> None:
    """Refuse gradients that one of torch's optimizers cannot take, with a way that works.

    Torch sends the user from Adam to SparseAdam, and from there back to Adam.
    """
    kind = type(optimizer)
    if not kind.__module__.startswith(("torch.", "kerastorch.")):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if not parameter.grad.is_sparse:
                problem = "SparseAdam takes only sparse ones" * (kind is optim.SparseAdam)
            elif kind not in _TAKE_SPARSE:
                problem = f"{kind.__name__} takes only dense ones"
            else:
                decays = bool(group.get("weight_decay"))
                problem = f"{kind.__name__} cannot add weight_decay to that" * decays
            if problem:
                name = next((k for k, p in module.named_parameters() if p is parameter), "loss")
                layout = "sparse" if parameter.grad.is_sparse else "dense"
                raise ValueError(
                    f"The parameter {name!r} has a {layout} gradient, but {problem}. "
                    + _sparse_advice(module)
                )


def _sparse_advice(module: nn.Module) -> str:
    sparse = {id(p) for p in module.parameters() if p.grad is not None and p.grad.is_sparse}
    if not sparse:
        return "Pass optimizer='adam'."
    advice = "Build the embeddings with sparse=False and pass optimizer='adam'. Or, with no "
    advice += "weight_decay, pass optimizer='adagrad', which takes both kinds"
    plan = _optimizers_by_part(module, "", sparse)
    if plan is None:
        return f"{advice}."
    return f"{advice}, or optimizer={plan.get('', plan)!r}."


def _optimizers_by_part(part: nn.Module, name: str, sparse: set[int]) -> dict[str, str] | None:
    """Name an optimizer for each submodule, or return None if no such division exists."""
    kinds = {id(parameter) in sparse for parameter in part.parameters()}
    if len(kinds) < 2:
        return {name: "sparseadam" if True in kinds else "adam"} if kinds else {}
    if next(part.parameters(recurse=False), None) is not None:
        return None
    plan: dict[str, str] = {}
    for child_name, child in part.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if (found := _optimizers_by_part(child, path, sparse)) is None:
            return None
        plan |= found
    return plan
