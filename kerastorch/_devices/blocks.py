"""What `shard=` means: which parts of a module `fully_shard` is applied to, and applying it.

A block's weights are gathered just before it runs, and dropped afterwards.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._base.undo import refill
from kerastorch._devices import shards
from kerastorch._devices.transfer import device_of, move
from kerastorch._devices.workers import Workers

Shard = bool | type[nn.Module] | Sequence[type[nn.Module]]


def blocks_of(module: nn.Module, shard: Shard) -> list[nn.Module]:
    """Return the blocks, inner ones first, and the module itself last."""
    if shard is False:
        return []
    if shard is True:
        names = getattr(module, "_no_split_modules", None) or ()  # Hugging Face's own list.
        chosen = [part for part in module.modules() if type(part).__name__ in names]
        chosen = chosen or list(_listed(module))
    else:
        kinds = _classes(module, shard)
        chosen = [part for part in module.modules() if isinstance(part, kinds)]
    paths: dict[int, list[str]] = defaultdict(list)
    for name, part in module.named_modules(remove_duplicate=False):
        for held in (part, *part.parameters(recurse=False)):
            paths[id(held)].append(f"{name}.")

    def stands_alone(block: nn.Module) -> bool:
        """A weight that is also used elsewhere has to be there when that runs."""
        places = [path for parameter in block.parameters() for path in paths[id(parameter)]]
        return bool(places) and all(path.startswith(tuple(paths[id(block)])) for path in places)

    blocks = [part for part in dict.fromkeys(chosen) if part is not module and stands_alone(part)]
    blocks.sort(key=lambda block: len(list(block.modules())))
    return [*blocks, module] if _runs(module) else blocks


def _runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the items of the outermost lists of layers, and the parts of a mere holder."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) or not _runs(module)
    for name, child in module.named_children():
        if name == "parametrizations":  # They run when a weight is read, and not as layers.
            continue
        inner = list(_listed(child))
        # A stack of one class, such as an encoder's layers, is too much to gather at once.
        stacks = Counter(type(one) for one in inner if any(one.children()))
        is_block = is_list and _runs(child) and max(stacks.values(), default=0) < 2
        yield from [child] if is_block else inner


def _classes(module: nn.Module, shard: Any) -> tuple[type, ...]:
    kinds = tuple(shard) if isinstance(shard, list | tuple | set) else (shard,)
    if not kinds or not all(isinstance(one, type) and issubclass(one, nn.Module) for one in kinds):
        raise TypeError(
            "shard must be True, False or a list of the classes of the module's blocks, such as "
            f"[nn.TransformerEncoderLayer], but got {shard!r:.80}."
        )
    parts = [
        part for part in module.modules() if _runs(part) and any(True for _ in part.parameters())
    ]
    for kind in kinds:
        if not any(isinstance(part, kind) for part in parts):
            names = sorted({shards.class_of(part).__name__ for part in parts})
            raise ValueError(
                f"shard names {kind.__name__}, but no such part of the module has parameters and "
                f"a forward. Pass True, or some of: {', '.join(names)}."
            )
    return kinds


def check_shardable(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if is_lazy(parameter):
            raise ValueError(
                f"{name!r} cannot be sharded, as its layer is lazy and has no size yet. Call the "
                "module on one sample before Model(module, shard=...)."
            )
        if parameter.is_meta:
            raise ValueError(
                f"{name!r} is on the meta device, and has no values to shard. Apply fully_shard "
                "yourself, call to_empty() and initialize it, and then pass it to Model."
            )
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
            raise ValueError(
                f"The embedding {name!r} has max_norm, which would rescale only a passing copy of "
                "a sharded weight. Build it with max_norm=None, or train without sharding."
            )
        if isinstance(part, torch.jit.ScriptModule):
            raise ValueError(
                f"{name or 'The module'} is TorchScript, which cannot be sharded. Pass the module "
                "that it was made from, or train without sharding."
            )


def distribute(
    module: nn.Module, shard: Shard, device: torch.device, workers: Workers, holders: Iterable[Any]
) -> None:
    """Shard worker 0's weights, block by block, so that the device never holds them all.

    The shards are new objects. They take the old ones' places in the attributes of `holders`,
    of which the first is the model.
    """
    if shard is not False and shards.is_sharded(module):
        raise ValueError("The module is sharded already. Leave shard= out.")
    blocks = blocks_of(module, shard)
    if not blocks or workers.count == 1:
        return
    check_shardable(module)
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    everyone: Any = torch.distributed.group.WORLD
    mesh = DeviceMesh.from_group(everyone, device.type)
    holders, home = (
        [*(one for one in holders if one is not None), *module.modules()],
        device_of(module) or device,
    )
    # The old objects are kept, without their values, since an id must not be used again.
    before = dict(module.named_parameters())
    for block in blocks:
        own = [parameter for parameter in block.parameters() if not shards.is_shard(parameter)]
        plain = _kept_whole(own)
        if plain == set(block.parameters()):
            continue
        for parameter in own:
            parameter.data, parameter.grad = parameter.data.to(device).contiguous(), None
        workers.copy_from_rank_zero(list(own))
        fully_shard(block, mesh=mesh, ignored_params=plain or None)
        for parameter in set(own) - plain:
            parameter.data = parameter.data.new_empty(0)
    move([module, holders[0]], home, device)
    now = {id(before[name]): new for name, new in module.named_parameters()}
    for old in before.values():
        vars(now[id(old)]).update(shards.marks_of(old))
    for holder in holders:
        _repoint(vars(holder), now)


def _kept_whole(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, and in one block only one type of trainable weight."""
    able = [p for p in parameters if p.ndim and p.is_floating_point() and type(p) is nn.Parameter]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in able:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    most = max(sizes, key=sizes.__getitem__, default=None)
    return set(parameters) - {p for p in able if p.dtype is most or not p.requires_grad}


def _repoint(value: Any, now: dict[int, Any], depth: int = 0) -> Any:
    if id(value) in now or depth > 4:
        return now.get(id(value), value)
    if type(value) in (list, tuple):
        items = [_repoint(item, now, depth + 1) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            if type(value) is tuple:
                return tuple(items)
            refill(value, items)
    elif isinstance(value, dict):
        pairs = _repoint(list(value.items()), now, depth - 1)
        if any(key not in value or value[key] is not item for key, item in pairs):
            refill(value, dict(pairs))
    return value
