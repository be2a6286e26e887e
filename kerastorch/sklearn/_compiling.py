"""From an estimator's parameters to `Model.compile`, at first and when training goes on."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kerastorch import Model
from kerastorch._base.messages import plain_name
from kerastorch.losses import OutputSpec, output_spec
from kerastorch.schedules import Schedule
from kerastorch.sklearn._options import configured, options_for

_AS_GIVEN = (
    "learning_rate",
    "metrics",
    "scheduler_interval",
    "from_logits",
    "precision",
    "gradient_accumulation_steps",
    "global_clipnorm",
    "clipvalue",
    "jit_compile",
)
COMPILED = ("optimizer", "loss", "scheduler", *_AS_GIVEN)
_RELATIVE_LOSSES = (
    "mape",
    "meanabsolutepercentageerror",
    "msle",
    "meansquaredlogarithmicerror",
    "cosine",
    "cosinesimilarity",
)


def changed_names(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def same(old: Any, new: Any) -> bool:
        try:
            return old is new or bool(old == new)
        except (RuntimeError, ValueError):  # Two arrays.
            return False

    return [name for name in now if name not in before or not same(before[name], now[name])]


def build_loss(params: Mapping[str, Any]) -> Any:
    return configured(params["loss"], options_for("loss", params))


def build_scheduler(params: Mapping[str, Any]) -> Any:
    given = params["scheduler"]
    ours = isinstance(given, type) and issubclass(given, Schedule)
    return configured(given, options_for("scheduler", params), build=ours)


def meaning_of(loss: Any, from_logits: bool | None) -> OutputSpec:
    """Return what a module's output means under this loss."""
    if isinstance(loss, list | tuple | Mapping):
        raise TypeError(f"loss must be one name, torch loss or function, but got {loss!r}.")
    return output_spec(loss, from_logits)


def needs_raw_targets(loss: Any) -> bool:
    """Say whether a loss is known to change its sense when the targets are shifted."""
    meaning = meaning_of(loss, None)
    if meaning.scale is not None or isinstance(loss, nn.PoissonNLLLoss):
        return True
    return isinstance(loss, str) and plain_name(loss).removesuffix("loss") in _RELATIVE_LOSSES


def compile_model(model: Model, params: Mapping[str, Any], loss: Any) -> None:
    optimizer, options = params["optimizer"], options_for("optimizer", params)
    if isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "optimizer must be a name such as 'adam', a class, or a function of the parameters, "
            f"since each fit builds its own, but got {optimizer and type(optimizer).__name__}."
        )
    if not isinstance(optimizer, str | type):
        optimizer, options = configured(optimizer, options), {}
    model.compile(
        optimizer,
        loss,
        optimizer_options=options,
        scheduler=build_scheduler(params),
        **{name: copy.deepcopy(params[name]) for name in _AS_GIVEN},
    )


def recompile(model: Model, params: Mapping[str, Any], loss: Any, changed: list[str]) -> None:
    """Compile with new parameters, keeping the optimizer's moments wherever they still fit."""
    before = model.optimizers
    compile_model(model, params, loss)
    # These decide which tensors an optimizer keeps.
    reshaping = {"optimizer", "optimizer__amsgrad", "optimizer__centered", "optimizer__fused"}
    if reshaping.isdisjoint(changed):
        for name, optimizer in model.optimizers.items():
            had_momentum = bool(before[name].defaults.get("momentum"))
            if had_momentum or not optimizer.defaults.get("momentum"):
                optimizer.state.update(before[name].state)


def check_open_ended(scheduler: Any) -> None:
    if isinstance(scheduler, Schedule) and scheduler.total_steps is None:
        try:
            scheduler.factor(0, None)
        except ValueError:
            raise ValueError(
                f"scheduler is a {type(scheduler).__name__}, which needs the run's length, and "
                "partial_fit does not know it. Pass scheduler__total_steps, or use fit."
            ) from None
