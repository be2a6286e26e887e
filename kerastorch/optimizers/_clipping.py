"""Measuring and clipping gradients, sparse and sharded ones too."""

from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim import Optimizer

from kerastorch._devices import shards


def _values(parameters: list[nn.Parameter]) -> list[Tensor]:
    """Return each gradient's numbers, as tensors through which it can be changed."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            # A row that a batch uses twice has two entries, and it is their sum that counts.
            parameter.grad = gradient.coalesce()
            found.append(parameter.grad.values())
        elif gradient is not None:
            found.append(gradient)
    return found


def _has_shards(values: list[Tensor]) -> bool:
    return any(map(shards.is_shard, values))


def norm_of(parameters: list[nn.Parameter]) -> Tensor | None:
    """Return the norm of all the gradients together, or None if there are none."""
    values = _values(parameters)
    if _has_shards(values):
        return vector_norm(shards.norms_of(values))  # type: ignore[no-any-return]
    return nn.utils.get_total_norm(values) if values else None


def clip(
    parameters: list[nn.Parameter],
    norm: Tensor | None,
    most_each: float | None,
    most_together: float | None,
    most_value: float | None,
) -> None:
    """Limit each gradient's norm or their joint `norm`, and then each value."""
    if most_each is not None:
        values = _values(parameters)
        norms = shards.norms_of(values) if _has_shards(values) else map(vector_norm, values)
        for value, own in zip(map(shards.local, values), norms, strict=True):
            value.mul_(most_each / own.clamp(min=most_each))
    if most_together is None and most_value is None:
        return
    dense: list[nn.Parameter] = []
    others: list[Tensor] = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse or shards.is_shard(gradient):
            others += map(shards.local, _values([parameter]))
        else:
            dense.append(parameter)
    if most_together is not None and norm is not None:
        nn.utils.clip_grads_with_norm_(dense, most_together, norm)
        for value in others:
            value.mul_((most_together / (norm + 1e-6)).clamp(max=1).to(value.device))
    if most_value is not None:
        if dense:
            nn.utils.clip_grad_value_(dense, most_value)
        for value in others:
            value.clamp_(-most_value, most_value)


def keeps_gradients(optimizer: Optimizer) -> bool:
    """Say whether `.grad` is sure to be the same after a step. Some use it as scratch space."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not any(group.get("nesterov") for group in optimizer.param_groups)
