"""Whatever writes or deletes a model, weights, a checkpoint or a backup goes through here.

A write takes one moment's model, and finite weights are never lost to ones that have diverged.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base import files
from kerastorch._base.files import LoadError, Location
from kerastorch._devices import shards
from kerastorch._engine.learner import Learner
from kerastorch._saving import weight_files
from kerastorch._saving.weights import plain_key, plain_names, weights_to_save

T = TypeVar("T")
# Other buffers are infinite on purpose: masks, and the bounds of an observer that has seen nothing.
_STATISTICS = ("running_mean", "running_var")


class NonFiniteError(ValueError):
    """Weights that have diverged would have replaced a file's finite ones."""


def write(learner: Learner, path: Location, fill: Callable[[Path], T]) -> T:
    """Have `fill` write a local file, which then replaces `path`, and return what it returns."""

    def snapshot(temporary: Path) -> tuple[T, _Divergence]:
        return fill(temporary), _Divergence(learner.module)

    with files.atomic_write(path) as temporary:
        # Other threads wait for the writing, but not for the disk's sync or the upload. Those that
        # predict must pause too, since the module's forward may change it.
        result, divergence = learner.lock.exclusive(snapshot, temporary, reads=True)
        if key := divergence.would_spoil(path):
            raise NonFiniteError(
                f"{key} holds NaN or infinity, so the model would replace the finite weights in "
                f"{path} by ones that have diverged. To keep it all the same, save it under "
                "another name or delete that file first."
            )
    return result


def discard(path: Location, module: nn.Module) -> bool:
    """Remove a file that `module` has outdated, unless that has diverged. Say whether it did."""
    if _Divergence(module).would_spoil(path):
        return False
    files.remove(path)
    return True


def set_aside(path: Location, is_better: Callable[[Any, Any], bool]) -> Location:
    """Copy `best.h5` to `best.previous.h5` before it is replaced, and return the new name.

    A file of that name gives way only if `is_better(note of path, its note)`. Otherwise the copy
    is `best.previous.2.h5`, and so on.
    """
    stem = path.stem.removesuffix(".weights")
    endings = (f"previous.{n}" if n > 1 else "previous" for n in itertools.count(1))
    names = (path.with_name(f"{stem}.{ending}{path.name[len(stem) :]}") for ending in endings)
    aside, read = next(names), weight_files.read_note
    if aside.exists() and not is_better(read(path), read(aside)):
        aside = next(name for name in names if not name.exists())
    files.mirror(path, aside)
    return aside


def holds_weights_of(path: Location, module: nn.Module) -> bool:
    """Say whether all of a sound file's weights are a module's, as after a seeded rerun."""
    if shards.is_sharded(module):
        return False
    now = weights_to_save(module)
    for key, saved in weight_files.read(path).weights.items():
        ours = now.get(key)
        is_plain = {type(saved), type(ours)} <= {
            Tensor,
            nn.Parameter,
        } and saved.layout == torch.strided
        if not (is_plain and ours is not None and torch.equal(saved, ours.detach().cpu())):
            return False
    return True


def non_finite(module: nn.Module) -> set[str]:
    """Return the keys of the weights that look diverged. If it is sharded, all workers must ask."""
    keys = set(_Divergence(module).suspects)
    if not shards.is_sharded(module):
        return keys
    everyones = [keys] * dist.get_world_size()
    dist.all_gather_object(everyones, keys)
    return keys.union(*everyones)


class _Divergence:
    """What is not finite in a module now. Only a file can show that it was finite before."""

    def __init__(self, module: nn.Module) -> None:
        state = module.state_dict(keep_vars=True)
        found = _spoiled({key: shards.local(shards.whole(one)) for key, one in state.items()})
        names = plain_names(module) if found else {}
        self._buffers = {plain_key(k, names) for k in found if type(state[k]) is Tensor}
        self.suspects = {  # Each with whether it has NaN.
            plain_key(key, names): has_nan
            for key, has_nan in found.items()
            if has_nan or isinstance(state[key], nn.Parameter) or key.endswith(_STATISTICS)
        }

    def would_spoil(self, path: Location) -> str | None:
        """Return a key that has diverged, if `path` holds weights that have not."""
        if not self.suspects or not path.exists():
            return None
        try:
            old = weight_files.read(path).weights
        except LoadError:
            with files.local_copy(path) as local:
                if not local.stat().st_size:  # As `tempfile` makes them.
                    return None
            old = {}  # It may be sound, and of a kind that we do not read.
        before = _spoiled(old)
        if any(has_nan and key not in self._buffers for key, has_nan in before.items()):
            return None
        for key, has_nan in self.suspects.items():
            # Against another network's file, only NaN in a parameter is evidence.
            if key not in before and (key in old or (has_nan and key not in self._buffers)):
                return key
        return None


def _spoiled(weights: Mapping[str, Any]) -> dict[str, bool]:
    """Return the keys whose values are not all finite, each with whether one of them is NaN."""
    tensors = {key: values for key, one in weights.items() if (values := _floats(one)) is not None}
    # A sum is finite only if all its terms are. It needs no memory, and all are queued at once.
    sums = {key: tensor.sum() for key, tensor in tensors.items()}
    doubted = (key for key, total in sums.items() if not math.isfinite(total.item()))
    return {k: bool(tensors[k].isnan().any()) for k in doubted if not tensors[k].isfinite().all()}


def _floats(value: Any) -> Tensor | None:
    if type(value) not in (Tensor, nn.Parameter) or is_lazy(value) or value.is_meta:
        return None
    tensor: Tensor = value.detach()
    if tensor.is_nested or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.itemsize > 1 else None  # Torch has no arithmetic on 8-bit floats.
