"""Parts of a subclassed Keras model that a port may keep, and that nothing here would use."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from kerastorch._base.messages import warn
from kerastorch._engine.learner import Learner


def check_unused_code(model: Any, base: type, learner: Learner) -> None:
    """Warn of a `call` that never runs, and of a `training` that `forward` is never given."""
    own = [vars(cls) for cls in type(model).__mro__ if cls not in base.__mro__]
    functions = (inspect.unwrap(one) for each in own for one in each.values() if callable(one))
    used = {name for one in functions if inspect.isfunction(one) for name in _names(one.__code__)}
    for name in ("call", "forward"):
        if any(name in each for each in own) and name not in used:
            warn(
                f"{type(model).__name__}.{name} never runs: a Model calls its module. Move that "
                "code to the forward of a torch.nn.Module, and pass that to Model."
            )
    flag = learner.forward.signature.parameters.get("training")
    if flag is not None and flag.default in (None, False) and "module" not in used:
        warn(
            f"forward has training={flag.default}, but torch never passes that argument, so it "
            "stays so in fit. Read self.training in its place."
        )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@contextmanager
def watching_outside_layers(model: Any, learner: Learner) -> Iterator[None]:
    """Warn when a gradient reaches a layer that is the model's attribute, and in no optimizer."""
    attributes = vars(model)
    outside = {k: one for k, one in attributes.items() if isinstance(one, nn.Module | nn.Parameter)}
    pending: set[str] = set(outside)

    def notice(name: str, _: Tensor) -> None:
        if name in pending:
            pending.remove(name)
            warn(
                f"The loss depends on self.{name}, which is outside the model's module, so it is "
                "neither trained nor saved as weights. Put it in the module, such as a "
                f"torch.nn.ModuleDict. If it is to stay as it is, call "
                f"self.{name}.requires_grad_(False)."
            )

    with ExitStack() as stack:
        held = _held(attributes, learner) if outside else set()
        for name, part in outside.items():
            for one in part.parameters() if isinstance(part, nn.Module) else [part]:
                if one.requires_grad and id(one) not in held and not is_lazy(one):
                    stack.enter_context(
                        one.register_post_accumulate_grad_hook(partial(notice, name))
                    )
        yield


def _held(attributes: dict[str, Any], learner: Learner) -> set[int]:
    others = [one for one in attributes.values() if isinstance(one, Optimizer)]
    optimizers = [*learner.compiled().updater.optimizers.values(), *others]
    held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    return held.union(map(id, learner.module.parameters()))
