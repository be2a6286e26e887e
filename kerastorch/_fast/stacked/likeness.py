"""What makes two fits alike enough that one's code may run on the other's tensors."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from kerastorch._base.layers import parts_of
from kerastorch._base.tree import leaves
from kerastorch._engine.learner import Learner
from kerastorch._engine.step import Step
from kerastorch._engine.target_units import scalers_of
from kerastorch._fast.compiled.compiler import Refusal
from kerastorch.preprocessing import Standardize

Slot = tuple[Any, str | int]  # The dict or list in which a module or a scaler keeps a tensor.
_BLANK = vars(nn.Module())
_HOOKS = [name for name in _BLANK if name.endswith("_hooks") and "state_dict" not in name]
_BY_VALUE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_BY_IDENTITY = (type, enum.Enum, types.BuiltinFunctionType, types.ModuleType, np.generic)
HELD_ELSEWHERE = "a parameter is used through a list or another object, and not through its layer."
_RUNNING_TOTALS = ("_sums", "_parts")


def survey(step: Step) -> tuple[Hashable, list[Slot]]:
    """Return all that the step's code may read besides its tensors, and where those are."""
    parts = [part for module in step.learner.modules().values() for part in parts_of(module)]
    known: dict[int, Hashable] = {id(part): index for index, part in enumerate(parts)}
    facts: list[Any] = []
    firsts: dict[int, int] = {}
    slots: list[Slot] = []
    for part in parts:
        attributes = vars(part)
        if any(attributes[name] for name in _HOOKS):
            raise Refusal(f"a {type(part).__name__} has a hook, which would see only one of them.")
        if isinstance(part, nn.RNNBase):
            raise Refusal(f"torch.vmap cannot run a recurrent layer such as {type(part).__name__}.")
        # Each layer under weight_norm and the like has a class of its own.
        is_wrapped = "parametrizations" in attributes["_modules"]
        facts += type_before_parametrizations(part) if is_wrapped else type(part), part.training
        for table in (
            attributes["_parameters"],
            attributes["_buffers"],
            attributes["_modules"],
            attributes,
        ):
            for name, value in table.items():
                if table is attributes and name in _BLANK:
                    continue
                if isinstance(value, Tensor) and not value.numel():  # Any fit's will do.
                    facts += name, value.shape, value.dtype
                elif isinstance(value, Tensor):  # The first slot of a tied one stands for them all.
                    first = firsts.setdefault(id(value), len(slots))
                    facts += name, first, value.shape, value.dtype
                    facts += value.device, value.requires_grad
                    slots.append((table, name))
                else:
                    facts += name, describe(value, known)
    # A loss in the target's units reads each fit's own mean and scale.
    for scaler in leaves(scalers_of(step.learner)) if step.options.unscales else ():
        if type(scaler) is not Standardize:
            raise Refusal(f"the loss goes through each one's own {type(scaler).__name__}.")
        facts += scaler.axis, *scaler._placed
        slots += [(held, place) for held in scaler._placed.values() for place in range(len(held))]
    attributes = {k: v for k, v in vars(step.model).items() if not isinstance(v, Learner)}
    weights = [head.weight for head in step.objective.losses]
    loss = step.learner.compiled().settings.loss
    return (*facts, type(step.model), describe([attributes, weights, loss], known)), slots


def describe(value: Any, known: Mapping[int, Hashable], depth: int = 0) -> Hashable:
    """Return something that is equal for two values only if they would act alike."""
    kind: Any = type(value)
    if kind in _BY_VALUE:
        return kind, value if value == value else "nan"
    if id(value) in known:
        return "known", known[id(value)]
    if isinstance(value, _BY_IDENTITY):
        return kind, value
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise Refusal(HELD_ELSEWHERE)
        value, kind = value.numpy(force=True), Tensor
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return kind, value.dtype, value.shape, value.tobytes()
    parts = _parts(value) if depth < 8 else None
    if parts is None:
        raise Refusal(
            f"there is no telling whether each one's {kind.__name__} is like the others'."
        )
    return kind, *(describe(part, known, depth + 1) for part in parts)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):  # A lambda in a constructor is new each time.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [id(value.__code__), value.__defaults__, value.__kwdefaults__, cells]
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    new: object = type(value).__new__
    if hasattr(value, "__dict__") and new is object.__new__:
        return [{k: one for k, one in vars(value).items() if k not in _RUNNING_TOTALS}]
    return None
