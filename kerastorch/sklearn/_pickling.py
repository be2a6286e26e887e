"""An estimator's attributes as a pickle holds them: on the CPU, and naming no private class."""

import multiprocessing
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from kerastorch._saving.objects import parametrized_class
from kerastorch.sklearn._copying import Memo, copied, reports_to_this_process


def for_pickle(state: dict[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    model = state.get("model_")
    # A parameter, such as a pretrained module, may be on a GPU too.
    away = torch.accelerator.is_available() or (model and model.device.type != "cpu")
    held = [*params.values(), model and model.module]
    modules = [one for one in held if isinstance(one, nn.Module)]
    if away or any(_is_parametrized(part) for one in modules for part in one.modules()):
        memo: Memo = {}
        state = copied(state, "cpu" if away else None, memo)
        if model and away:
            state["model_"].to("cpu")
            state["_fitted"].parked = True
        state["_parametrized"] = _without_parametrizations(memo)
    callbacks = [value for name, value in params.items() if name.startswith("callbacks")]
    if model is None and reports_to_this_process(callbacks):  # As a search sends it to a worker.
        state = {**state, "_home_process": os.getpid()}
    # A private class that a pickle names could never move again.
    return {**state, "_fitted": vars(state["_fitted"])} if "_fitted" in state else state


def from_pickle(state: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(state)
    # A script that opens a pickle has the only copy. A worker's is thrown away with its task.
    if state.pop("_home_process", os.getpid()) != os.getpid() and multiprocessing.parent_process():
        state["_has_left_its_process"] = True
    for module in state.pop("_parametrized", ()):
        module.__class__ = parametrized_class(type(module), module.parametrizations)
    return state


def _without_parametrizations(memo: Mapping[int, Any]) -> list[nn.Module]:
    """Make the parametrized modules of a deep copy fit for pickle, and return them.

    Torch gives each a generated class, which refuses to be pickled.
    """
    modules = [one for key, one in memo.items() if _is_parametrized(one) and key != id(one)]
    for module in modules:
        module.__class__ = parametrize.type_before_parametrizations(module)
        hooks = module._load_state_dict_pre_hooks
        for key, hook in list(hooks.items()):
            # A local function, which only renames the keys of the old weight_norm.
            if getattr(hook, "hook", hook).__module__ == "torch.nn.utils.parametrizations":
                del hooks[key]
    return modules


def _is_parametrized(value: Any) -> bool:
    return isinstance(value, nn.Module) and parametrize.is_parametrized(value)
