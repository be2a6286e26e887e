"""Takes objects apart into plain attributes, and puts them together without their constructors.

This knows what torch keeps in an object besides data: hook tables, weak references, patched
methods and generated classes. `libraries` knows the same of other packages.
"""

import inspect
import types
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from kerastorch._base.files import LoadError
from kerastorch._devices import shards, units
from kerastorch._saving import libraries
from kerastorch._saving.names import TORCH_HOOKS, derives_from, name_of
from kerastorch.metrics._base import BuiltIn
from kerastorch.optimizers._scheduling import StepTracker
from kerastorch.preprocessing import Preprocessor

_BLANK_MODULE = vars(nn.Module())
# Made again on loading, or on first use.
_DERIVED = {
    "_compiled_call_impl",
    "_flat_weight_refs",
    "_flat_weights",
    "_is_full_backward_hook",
    "_kernel_funcs",
    "_output_capturing_hooks_installed",
    "__deepcopy__",
    "__orig_class__",
}
_OF_SHARDING = ("_is_fsdp_", "_fsdp_", "__composable_api_", units.ATTRIBUTE)
_METHODS = (types.FunctionType, types.MethodDescriptorType, staticmethod, classmethod)


@dataclass(frozen=True)
class Unstorable:
    """Stands in for a value that is not data."""

    what: str


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any `torch.compile`, DDP or `DataParallel` wrappers."""
    while name := wrapped_child(module):
        module = getattr(module, name)
    return module


def wrapped_child(module: nn.Module) -> str | None:
    """Return the name under which a wrapper holds its module, or None if this is no wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    if derives_from(type(module), "torch._dynamo.eval_frame:OptimizedModule"):
        return "_orig_mod"
    return None


def shadows_method(cls: type, name: str) -> bool:
    """Tell whether an attribute called `name` would replace some of the class's behaviour."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return name.startswith("__") or isinstance(base.__dict__[name], _METHODS)
    return name.startswith("__")


def take_apart(value: Any) -> tuple[type, dict[str, Any]]:
    """Return the class to rebuild `value` from, and its attributes."""
    cls = type(value)
    own = getattr(value, "__dict__", {})
    attributes = {name: item for name, item in own.items() if name not in _DERIVED}
    attributes |= {name: getattr(value, name) for name in slots(cls) if hasattr(value, name)}
    if isinstance(value, nn.Module):
        cls = shards.class_of(value)
        cls = cls.__bases__[0] if parametrize.is_parametrized(value) else cls
        attributes = {k: item for k, item in attributes.items() if not k.startswith(_OF_SHARDING)}
        _take_module_apart(attributes)
        if any(parameter._backward_hooks for parameter in value.parameters(recurse=False)):
            attributes["_backward_hooks"] = Unstorable("a hook on a parameter")
        libraries.take_off(value, attributes)
        # A wrapper that patches a method for a while leaves the original behind as an attribute.
        attributes = {k: v for k, v in attributes.items() if bound_name(v, value) != k}
    elif derives_from(cls, "torch.ao.quantization.observer:_PartialWrapper"):
        # That closure only tells new observers the device of the module.
        late = attributes["callable_args"]
        attributes["callable_args"] = {k: v for k, v in late.items() if k != "factory_kwargs"}
    elif isinstance(value, Preprocessor):
        attributes = value.__getstate__()
    elif isinstance(value, BuiltIn):  # What it has gathered may be the user's data.
        attributes = {k: item for k, item in attributes.items() if k not in ("_sums", "_parts")}
    elif isinstance(value, Optimizer):
        for name in [name for name in attributes if name.startswith("_optimizer_")]:
            if attributes.pop(name):
                attributes[name] = Unstorable("a hook")
        if hasattr(attributes.get("step"), "_wrapped_by_lr_sched"):
            del attributes["step"]
            attributes["_wrapped_by_lr_sched"] = True
    return cls, without_shadows(cls, attributes)


def bound_name(method: Any, owner: Any) -> str | None:
    """Return the name of a method that is bound to `owner`, if it is that of the owner's class."""
    if not inspect.ismethod(method) or method.__self__ is not owner:
        return None
    name = getattr(method, "__name__", "")
    return name if getattr(type(owner), name, None) is method.__func__ else None


def without_shadows(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    shadow = Unstorable("an attribute that replaces a method")
    return {name: shadow if shadows_method(cls, name) else v for name, v in attributes.items()}


def put_together(value: Any, attributes: dict[str, Any]) -> None:
    """Fill `value`, fresh from `allocate`, with what `take_apart` gave."""
    cls = type(value)
    for name, item in attributes.items():
        is_hook = isinstance(value, Optimizer) and name.startswith("_optimizer_")
        if shadows_method(cls, name) or name in _DERIVED or is_hook:
            raise LoadError(f"it replaces {cls.__name__}.{name}, which a file may not do")
        # Transformers takes "owner/name" here as a kernel to download and run.
        if name.endswith("_implementation_internal") and "/" in str(item):
            raise LoadError(f"it asks transformers to download the kernel {item!r}")
    for name in slots(cls):
        if name in attributes:
            object.__setattr__(value, name, attributes.pop(name))
    if isinstance(value, nn.Module):
        _put_module_together(value, attributes)
    elif isinstance(value, Optimizer):
        scheduled = attributes.pop("_wrapped_by_lr_sched", False)
        Optimizer.__setstate__(value, attributes)
        if scheduled:
            StepTracker(value)
    elif isinstance(value, BuiltIn):
        BuiltIn.__setstate__(value, {k: item for k, item in attributes.items() if k != "_sums"})
    elif attributes:
        vars(value).update(attributes)
    if isinstance(value, BuiltIn):
        value.reset_state()


def allocate(cls: type) -> Any:
    """Return an instance of `cls` on which none of the class's own code has run."""
    value: Any = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    if isinstance(value, nn.Module):
        vars(value).update(vars(nn.Module()))
    return value


def slots(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member)
    ]


def _take_module_apart(attributes: dict[str, Any]) -> None:
    for name, blank in _BLANK_MODULE.items():
        if "_hooks" not in name:
            if name in attributes and attributes[name] == blank and name != "training":
                del attributes[name]
            continue
        table = attributes.pop(name, {})
        words = [libraries.hook_name(hook) for hook in table.values()]
        if name == "_forward_hooks" and any(words):
            attributes["_library_hooks"] = [word for word in words if word]
            table = {key: hook for key, hook in table.items() if not libraries.hook_name(hook)}
        if name.endswith("_hooks"):  # The other tables hold flags of these hooks.
            kept = [
                hook if derives_from(type(hook), *TORCH_HOOKS) else Unstorable("a hook")
                for hook in table.values()
                if not _is_dispensable(name, hook)
            ]
            if kept:
                attributes[name] = kept


def _is_dispensable(table: str, hook: Any) -> bool:
    """Tell a library's hook that only renames old keys, or that the library installs on demand."""
    hook = getattr(hook, "hook", hook)
    owner = name_of(hook if hasattr(hook, "__qualname__") else type(hook))
    if owner.startswith(("torch.distributed.fsdp.", units.__name__)):
        return True
    if "state_dict" in table:
        return owner.startswith(("torch.", "torchvision.", "transformers.", "timm.", "peft."))
    return owner.startswith("transformers.utils.output_capturing:")


def _put_module_together(module: nn.Module, attributes: dict[str, Any]) -> None:
    cls = type(module)
    check_tables(attributes)
    hooks = attributes.pop("_forward_pre_hooks", [])
    if any("_hooks" in name and name in attributes for name in _BLANK_MODULE) or not all(
        derives_from(type(hook), *TORCH_HOOKS) for hook in hooks
    ):
        raise LoadError(f"it puts a hook on {cls.__name__} that is not one of torch's own")
    parametrized = attributes.get("_modules", {}).get("parametrizations")
    if isinstance(parametrized, nn.ModuleDict):
        module.__class__ = parametrized_class(cls, parametrized)
    vars(module).update(attributes)
    for hook in hooks:  # Registered anew, since a hook's number is unique only in its process.
        nn.Module.register_forward_pre_hook(module, hook)
    if isinstance(module, nn.RNNBase):
        forget_flat_weights(module)
    libraries.put_back(module)


def parametrized_class(cls: type, names: Iterable[str]) -> Any:
    """Return the subclass that torch generates for a module whose `names` are parametrized."""
    blank = allocate(cls)
    for name in names:
        nn.Module.register_buffer(blank, name, torch.empty(0))
        parametrize.register_parametrization(blank, name, nn.Identity(), unsafe=True)
    return type(blank)


def check_tables(attributes: Mapping[str, Any]) -> None:
    """Refuse a module whose children, parameters or buffers are something else."""
    for name, kind in (("_modules", nn.Module), ("_parameters", Tensor), ("_buffers", Tensor)):
        table = attributes.get(name, {})
        if not isinstance(table, dict) or not all(
            isinstance(key, str) and isinstance(one, kind | None) for key, one in table.items()
        ):
            raise ValueError(f"one of its modules has something else among its {name[1:]}")


def forget_flat_weights(module: Any) -> None:
    """Have a recurrent layer's first forward collect its weights, by dead references."""
    if type(module._flat_weights_names) is not list:  # A range may be of any length.
        raise ValueError("a recurrent layer has something else than a list of its weights' names")
    weights = [module._parameters.get(name) for name in module._flat_weights_names]
    references = [weakref.ref(torch.empty(0))] * len(weights)
    vars(module).update(_flat_weights=weights, _flat_weight_refs=references)
