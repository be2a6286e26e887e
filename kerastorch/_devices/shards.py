"""Tensors of which each worker holds a slice: torch's `DTensor`s.

Everything here also takes plain tensors, and none of it imports torch's sharding, which is slow.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kerastorch._base.layers import parts_of
from kerastorch._base.tree import leaves

_GATHERED: ContextVar[dict[int, Tensor]] = ContextVar("gathered")


def is_shard(value: object) -> bool:
    if type(value) is Tensor or type(value) is nn.Parameter:
        return False
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_unit(module: nn.Module) -> bool:
    """Say whether `fully_shard` was applied to this very module."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def in_group() -> bool:
    """Only then can there be shards."""
    return dist.is_available() and dist.is_initialized()


def is_sharded(module: nn.Module) -> bool:
    return in_group() and any(map(is_unit, parts_of(module)))


def class_of(value: object) -> type:
    """Return the class that a module had before `fully_shard` derived one from it."""
    kind = type(value)
    return kind.__bases__[-1] if isinstance(value, nn.Module) and is_unit(value) else kind


def local(tensor: Any) -> Tensor:
    """Return this worker's slice, in the same memory."""
    if is_shard(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    own: Tensor = tensor
    return own


def like(value: Any, target: Any) -> Any:
    """Return a whole tensor, which every worker has, cut as `target` is."""
    if not is_shard(target) or is_shard(value) or getattr(value, "shape", None) != target.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = target.device_mesh, target.placements
    # Copied, since a slice would keep the whole alive.
    return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None).clone()


def joined(tensor: Any) -> Tensor:
    """Return the whole tensor. Every worker must make the call."""
    found: Tensor = tensor.detach().full_tensor() if is_shard(tensor) else tensor
    return found


@contextmanager
def gathered(values: Any, keeps: bool) -> Iterator[None]:
    """Gather the shards among nested `values`, one at a time. Every worker must make the call.

    On a worker that `keeps` them, in the host's memory, `whole` then needs no other worker.
    """
    found: dict[int, Tensor] = {}
    for key, shard in {id(one): one for one in leaves(values) if is_shard(one)}.items():
        tensor = joined(shard)
        if keeps:
            found[key] = tensor = tensor.cpu()
            if isinstance(shard, nn.Parameter):
                found[key] = nn.Parameter(tensor, shard.requires_grad)
                vars(found[key]).update(marks_of(shard))
    token = _GATHERED.set(found)
    try:
        yield
    finally:
        _GATHERED.reset(token)


def whole(value: Any) -> Any:
    """Return what `gathered` has made of a shard, and any other value as it is."""
    return _GATHERED.get({}).get(id(value), value)


def marks_of(parameter: Tensor) -> dict[str, Any]:
    """Return the attributes that a library or the user has put on a parameter."""
    return {k: v for k, v in vars(parameter).items() if k not in ("_is_param", "_fsdp_orig_uid")}


def norms_of(tensors: Iterable[Tensor]) -> Tensor:
    """Return the norm of each whole tensor, with one message between the workers."""
    tensors = list(tensors)
    # A plain tensor is the same everywhere, and must count once.
    owns = [local(t) if is_shard(t) or dist.get_rank() == 0 else t.new_zeros(1) for t in tensors]
    kinds = (torch.promote_types(own.dtype, torch.float32) for own in owns)
    norms = [torch.linalg.vector_norm(own, dtype=k) for own, k in zip(owns, kinds, strict=True)]
    squares = torch.stack(norms).square()
    dist.all_reduce(squares)
    return squares.sqrt()


def for_loss(parameter: Any) -> Tensor:
    """Return a whole parameter, whose gradient is averaged over the workers as any other is."""
    from torch.distributed.tensor import Partial

    found: Tensor = parameter.full_tensor(grad_placements=[Partial("avg")])
    return found
