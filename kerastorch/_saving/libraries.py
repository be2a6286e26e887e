"""What other libraries' constructors and helpers leave on a module that is not data.

Each pair of steps here takes such a thing off when saving, and makes it again with fixed code.
"""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kerastorch._saving.names import derives_from, imported, name_of

_TORCHMETRIC = "torchmetrics.metric:Metric"
_PRETRAINED = "transformers.modeling_utils:PreTrainedModel"
_GRAPH_LAYER = "torch_geometric.nn.conv.message_passing:MessagePassing"
_GRAPH_SEQUENCE = "torch_geometric.nn.sequential:Sequential"
_OBSERVE = "torch.ao.quantization.quantize:_observer_forward_hook"
# The methods whose arguments a graph layer looks up, and those that it supplies itself.
_GRAPH_METHODS: dict[str, list[int | str]] = {
    "message": [],
    "aggregate": [0, "aggr"],
    "message_and_aggregate": [0],
    "update": [0],
    "edge_update": [],
    "explain_message": [0],
}


def _require_grad(module: nn.Module, inputs: Any, output: Tensor) -> None:
    """Checkpointed blocks after a frozen embedding would otherwise get no gradient."""
    output.requires_grad_(True)


def _forward_hooks() -> dict[str, Callable[..., Any]]:
    return {"require_grad": _require_grad, "observe": imported(_OBSERVE)}


def hook_name(hook: Any) -> str | None:
    """Return the word under which a library's forward hook is stored, if we can make it again."""
    name = name_of(hook) if inspect.isfunction(hook) else ""
    if name.startswith(("transformers.", "peft.")) and ".make_inputs_require_grad" in name:
        return "require_grad"
    return next((word for word, known in _forward_hooks().items() if known is hook), None)


def take_off(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Remove from a module's `attributes` what `put_back` makes again."""
    cls, derived = type(module), ["_require_grads_hook", "_require_grads_hooks"]
    if derives_from(cls, _TORCHMETRIC):
        derived += ["update", "compute", "_update_signature"]
    if derives_from(cls, _PRETRAINED) and attributes.get("_weight_conversions"):
        # How from_pretrained renamed a checkpoint's keys. save_pretrained has a default for it.
        derived += ["_weight_conversions"]
    if derives_from(cls, _GRAPH_LAYER):
        derived += ["inspector"]
        derived += [name for name in ("propagate", "edge_updater") if _is_own(module, name)]
    if cls is imported(_GRAPH_SEQUENCE):
        derived += ["forward", "_caller_module"]
        attributes["signature"] = list(attributes["signature"].param_dict)
    for name in derived:
        attributes.pop(name, None)


def _is_own(module: nn.Module, name: str) -> bool:
    method = vars(module).get(name)
    return inspect.ismethod(method) and method.__module__.startswith("torch_geometric.")


def put_back(module: nn.Module) -> None:
    cls = type(module)
    for word in vars(module).pop("_library_hooks", ()):
        nn.Module.register_forward_hook(module, _forward_hooks()[word])
    if derives_from(cls, _TORCHMETRIC):
        imported(_TORCHMETRIC).__setstate__(module, {})
    if derives_from(cls, _GRAPH_LAYER):
        # From the class alone, since the library writes source code from what an inspector holds.
        inspector = vars(module)["inspector"] = imported("torch_geometric.inspector:Inspector")(cls)
        for name, supplied in _GRAPH_METHODS.items():
            inspector.inspect_signature(getattr(module, name), supplied)
    if cls is imported(_GRAPH_SEQUENCE):
        _put_graph_sequence_back(module)
    if derives_from(cls, _PRETRAINED):
        _put_pretrained_back(module)
    if "transformers.modeling_utils" in sys.modules:
        _put_kernel_wrappers_back(module)


def _put_graph_sequence_back(module: nn.Module) -> None:
    library, own = vars(sys.modules["torch_geometric.inspector"]), vars(module)
    inputs = {
        name: library["Parameter"](name, Tensor, "Tensor", inspect.Parameter.empty)
        for name in own["signature"]
    }
    own["signature"] = library["Signature"](inputs, Tensor, "Tensor")
    # The class's own forward is generated code, for whichever instance was built last.
    own["forward"] = types.MethodType(forward, module)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a torch_geometric `Sequential`. A pickle finds a bound method again by this name."""
    values = dict(zip(self.signature.param_dict, args, strict=False), **kwargs)
    layers = vars(self) | self._modules
    for name, takes, gives in self._children:
        result = layers[name](*(values[one] for one in takes))
        values.update(zip(gives, result if len(gives) > 1 else [result], strict=True))
    return result


def _put_pretrained_back(module: nn.Module) -> None:
    # The constructor notes which outputs a class can record, such as its hidden states.
    registry = imported("transformers.modeling_utils:_CAN_RECORD_REGISTRY")
    if registry is not None:
        registry[str(type(module)) if type(registry) is dict else module] = (
            module._can_record_outputs
        )
    handles = []  # With these, disable_input_require_grads finds the hooks.
    for part in module.modules():
        for number, hook in part._forward_hooks.items():
            if hook is _require_grad:
                handles.append(RemovableHandle(part._forward_hooks))
                handles[-1].id = number
    if handles:
        vars(module).update(_require_grads_hooks=handles, _require_grads_hook=handles[0])


def _put_kernel_wrappers_back(module: nn.Module) -> None:
    # With the `kernels` package installed, a layer gets its own wrapper of some functions.
    for base in type(module).__mro__:
        constructor: Any = vars(base).get("__init__")
        if getattr(constructor, "__qualname__", "").startswith("use_kernelized_func."):
            wrappers = vars(module).setdefault("_kernel_funcs", {})
            for shared in inspect.getclosurevars(constructor).nonlocals.get("decorator_args", ()):
                name = getattr(shared, "__name__", None) or shared.kernel_layer_name
                wrapper = wrappers[name] = object.__new__(type(shared))
                if isinstance(wrapper, nn.Module):
                    vars(wrapper).update(vars(nn.Module()))
