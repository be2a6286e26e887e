"""Hooks on a sharded module, for what FSDP leaves to its caller and would get wrong in silence."""

import zlib
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from copy import copy as shallow_copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from kerastorch._base.tree import leaves, map_tensors
from kerastorch._devices import shards
from kerastorch._devices.workers import Workers

ATTRIBUTE = "_kerastorch_units"
# In so many passes of each mode, workers compare each block before they gather it, which makes
# them wait. After those they compare once a pass, and gloo or NCCL may be the first to complain.
_CAREFUL_PASSES = 8


class Units:
    """The parts of one module that `fully_shard` was applied to.

    Outside a training step, the module always holds its shards. FSDP would leave whole copies in
    it after a forward pass, and go on using those after the shards have changed.
    """

    def __init__(self, module: nn.Module, device: torch.device, workers: Workers) -> None:
        self._device, self._workers = device, workers
        self._units: list[Any] = [part for part in module.modules() if shards.is_unit(part)]
        self.reshard()
        self.used: set[int] = set()  # The ids of those whose whole copy has got a gradient.
        self._unwatched = {id(one) for one in module.parameters() if shards.is_shard(one)}
        self._outermost: nn.Module | None = None
        self._order: list[int] = []
        self._is_stepping = False
        self._passes = {True: 0, False: 0}  # By mode.
        self._autograd = ModuleTracker()
        for part in module.modules():
            if any(map(shards.is_shard, part.parameters(recurse=False))):
                part.register_load_state_dict_pre_hook(_cut_to_fit)
        self._places: list[list[tuple[nn.Module, str, int]]] = []
        for unit in self._units:
            # Else a worker would send fewer gradients than the others, or those of other weights.
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                unit.register_forward_hook(self._pad_unused, prepend=True)
            self._places.append(list(_places_in(unit)))
            unit.register_forward_pre_hook(self._enter, prepend=True)
            unit.register_forward_pre_hook(self._watch_copies)
            unit.register_forward_hook(_without_views, prepend=True)
            unit.register_forward_hook(self._leave, always_call=True)
        self._numbers = {id(unit): number for number, unit in enumerate(self._units)}

    @classmethod
    def of(cls, module: nn.Module, device: torch.device, workers: Workers) -> "Units":
        if ATTRIBUTE not in vars(module):
            vars(module)[ATTRIBUTE] = cls(module, device, workers)
        units: Units = vars(module)[ATTRIBUTE]
        return units

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Let whole copies stay from a forward pass until its backward pass."""
        outer, self._is_stepping = self._is_stepping, True
        try:
            yield
        except BaseException:
            self._reset()
            raise
        finally:
            self._is_stepping = outer
            self.reshard()

    def _reset(self) -> None:
        self._outermost = None
        for unit in self._units:
            with suppress(RuntimeError, AttributeError):  # Only a root that has run can be reset.
                unit.reset_iter_state()

    def _enter(self, unit: nn.Module, inputs: Any) -> None:
        if self._autograd.is_bw:  # Activation checkpointing runs a block again.
            return
        if self._outermost is None:
            self._outermost, self._order = unit, []
        self._order.append(self._numbers[id(unit)])
        if self._passes[self._outermost.training] < _CAREFUL_PASSES:
            self._compare_orders()

    def _watch_copies(self, unit: nn.Module, inputs: Any) -> None:
        for owner, name, key in self._places[self._numbers[id(unit)]] if self._unwatched else ():
            copy = owner._parameters[name]  # FSDP fills this same object for every pass.
            if key in self._unwatched and copy is not None and copy.requires_grad:
                self._unwatched.remove(key)
                copy.register_post_accumulate_grad_hook(partial(self._note_use, key))

    def _note_use(self, key: int, copy: Tensor) -> None:
        self.used.add(key)

    def _pad_unused(self, unit: nn.Module, inputs: Any, output: Any) -> None:
        """Start each whole copy's gradient at zero, once the backward pass reaches this unit."""
        places = self._places[self._numbers[id(unit)]]
        copies = [getattr(owner, name) for owner, name, _ in places]

        def fill(_: Any) -> None:
            for copy in copies:
                if copy.requires_grad and copy.grad is None:
                    copy.grad = torch.zeros_like(copy)

        tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]
        torch.autograd.graph.register_multi_grad_hook(tensors, fill, mode="any")

    def _leave(self, unit: nn.Module, inputs: Any, output: Any) -> None:
        if unit is not self._outermost or self._autograd.is_bw:
            return
        self._outermost = None
        if output is None:  # The pass has raised.
            return self._reset()
        if not (self._is_stepping and torch.is_grad_enabled()):
            self.reshard()
        self._passes[unit.training] += 1
        if len(self._units) > 1:
            self._compare_orders()

    def _compare_orders(self) -> None:
        """Workers that run different blocks of one size gather a mixture of their weights."""
        own = zlib.crc32(repr(self._order).encode())
        orders = torch.zeros(self._workers.count, dtype=torch.int64, device=self._device)
        orders[self._workers.rank] = own
        if set(self._workers.add(orders).tolist()) != {own}:
            raise RuntimeError(
                "The workers ran different blocks of a sharded module, as happens when experts are "
                "picked or layers are dropped. Name classes that always run, and that hold such "
                "parts inside them: Model(module, shard=[Block])."
            )


def _places_in(unit: nn.Module) -> Iterator[tuple[nn.Module, str, int]]:
    """Yield where each of a unit's own shards is held, with its id."""
    for name, parameter in unit.named_parameters(recurse=False):
        if shards.is_shard(parameter):
            yield unit, name, id(parameter)
    for child in unit.children():
        if not shards.is_unit(child):
            yield from _places_in(child)


def _cut_to_fit(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors."""
    for name, parameter in module._parameters.items():
        if prefix + name in state:
            state[prefix + name] = shards.like(state[prefix + name], parameter)


def _is_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None


def _without_views(unit: nn.Module, inputs: Any, output: Any) -> Any:
    """A view that is then changed in place would lose the hook that starts FSDP's backward pass."""
    if not any(map(_is_view, leaves(output))):
        return output
    if isinstance(output, MutableMapping):  # It keeps its class, as Hugging Face's outputs must.
        output = shallow_copy(output)
        for key, value in list(output.items()):
            output[key] = _without_views(unit, inputs, value)
        return output
    if isinstance(output, tuple | list):
        parts = (_without_views(unit, inputs, value) for value in output)
        return getattr(output, "_make", type(output))(parts)
    return map_tensors(lambda leaf: leaf.clone() if _is_view(leaf) else leaf, output)
