"""Running a module without leaving a mark on it."""

import copy
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._base.random import keeping_random_state


@contextmanager
def keeping_layers(module: nn.Module) -> Iterator[None]:
    """Undo what the block does to each layer's mode, attributes, hooks and buffers."""
    with ExitStack() as undo:
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            # A lazy layer changes its class when it first runs.
            undo.callback(object.__setattr__, layer, "__class__", type(layer))
            for held in (vars(layer), *vars(layer).values()):
                if type(held) in (dict, OrderedDict, list, set):
                    undo.callback(refill, held, copy.copy(held))
            for name, buffer in list(layer.named_buffers(recurse=False)):
                if is_lazy(buffer):  # Unlike a lazy parameter, it cannot be copied.
                    like: dict[str, Any] = {"device": buffer.device, "dtype": buffer.dtype}
                    setattr(layer, name, nn.UninitializedBuffer(**like))
                else:
                    undo.callback(_put_back, buffer, buffer.detach().clone())
        yield


def _put_back(buffer: torch.Tensor, value: torch.Tensor) -> None:
    # An expanded buffer cannot be written to, and so cannot have changed.
    if buffer.layout != torch.strided or 0 not in buffer.stride():
        buffer.data.copy_(value)


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


@contextmanager
def dry_run(module: nn.Module) -> Iterator[None]:
    """Let the block run `module` in eval mode, layer by layer, and then undo all that it did."""
    device = next(module.parameters(), torch.empty(0)).device
    with ExitStack() as undo:
        undo.enter_context(keeping_layers(module))
        undo.enter_context(keeping_random_state(device))
        undo.enter_context(torch.no_grad())
        for layer in module.modules():
            # Set directly, since an overridden train() may do more than can be put back.
            layer.training = False
            for name, parameter in list(layer.named_parameters(recurse=False)):
                # An embedding with max_norm rescales its own weight as it runs.
                if is_lazy(parameter) or getattr(layer, "max_norm", None) is not None:
                    setattr(layer, name, copy.deepcopy(parameter))
        # Attention's fused path skips the layers inside it.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Importing the compiler takes seconds, and without it nothing can have been compiled.
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
