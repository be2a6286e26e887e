"""The base of Keras's optimizer classes. Each is a recipe, from which `compile` builds torch's."""

import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from kerastorch._base.messages import check_count, check_number, suggest
from kerastorch._base.missing_names import LeftOut
from kerastorch.optimizers._groups import DECAY, as_groups, split, sync_rate
from kerastorch.optimizers.schedules import LearningRateSchedule
from kerastorch.schedules import Schedule

Rate = float | LearningRateSchedule | Mapping[Any, float]
Decay = float | Mapping[Any, float] | None

# These are arguments of compile too.
_FOR_COMPILE = ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps")
_EMA = "Pass kerastorch.callbacks.WeightAveraging('ema', decay=0.99) to fit()."
# With Keras's defaults, which ask for nothing.
_LEFT_OUT = {
    "use_ema": (False, _EMA),
    "ema_momentum": (0.99, _EMA),
    "ema_overwrite_frequency": (None, _EMA),
    "loss_scale_factor": (None, "compile(precision='mixed_float16') scales the loss by itself."),
}
# Kept apart, so that a copy of a recipe is tied to no model.
_BUILT: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[torch.optim.Optimizer]]" = (
    weakref.WeakKeyDictionary()
)
# The arguments of compile that each of those has had from its recipe, and cannot hold itself.
_BESIDE: "weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[str, Any]]" = (
    weakref.WeakKeyDictionary()
)


class Optimizer:
    """What Keras's optimizers share. `compile` builds a torch optimizer, `model.optimizer`.

    `learning_rate` is a number or one of `optimizers.schedules`. `weight_decay` shrinks the weights
    apart from the gradient, as in AdamW. Either may be a dict of patterns, as in `compile`. Each
    class also takes `clipnorm`, `clipvalue`, `global_clipnorm` and `gradient_accumulation_steps`.
    """

    _kind: ClassVar[type[torch.optim.Optimizer]]

    def __init__(
        self,
        learning_rate: Rate,
        weight_decay: Decay = None,
        *,
        name: str | None = None,
        **common: Any,
    ) -> None:
        if not hasattr(self, "_kind"):
            raise TypeError("To write an optimizer of your own, subclass torch.optim.Optimizer.")
        self.learning_rate, self.weight_decay, self.name = learning_rate, weight_decay, name
        if not isinstance(weight_decay, Mapping | None):
            check_number("weight_decay", weight_decay)
        for key in _FOR_COMPILE:
            setattr(self, key, value := common.pop(key, None))
            if key == "gradient_accumulation_steps":
                check_count(key, value, optional=True)
            elif value is not None:
                check_number(key, value, positive=True)
        for key, value in common.items():
            if key not in _LEFT_OUT:
                hint = " Use learning_rate." if key == "lr" else suggest(key, vars(self))
                raise TypeError(f"{type(self).__name__} has no argument {key!r}.{hint}")
            if value != _LEFT_OUT[key][0]:
                raise ValueError(f"{key}={value!r} is not an optimizer's job. {_LEFT_OUT[key][1]}")
        self._spared: tuple[list[Any], list[str]] = ([], [])

    @property
    def learning_rate(self) -> Any:
        """The rate. After `compile` it is the model's current one, and setting it sets that."""
        if (built := built_from(self)) is None:
            return self._rate
        sync_rate(built)
        return vars(built)["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        if (built := built_from(self)) is not None:
            if isinstance(self._rate, LearningRateSchedule):
                raise TypeError("The rate follows a schedule, so it cannot be set. Compile anew.")
            check_number("After compile(), learning_rate", rate)
            vars(built)["learning_rate"] = rate
            sync_rate(built)
        elif isinstance(rate, Schedule) and not isinstance(rate, LearningRateSchedule):
            raise TypeError(
                f"This {type(rate).__name__} is a factor, not a rate. Pass the peak rate here, and "
                "the schedule to compile(scheduler=...)."
            )
        elif not isinstance(rate, LearningRateSchedule | Mapping):
            check_number(
                "learning_rate, unless it is one of kerastorch.optimizers.schedules,", rate
            )
        vars(self)["_rate"] = rate

    _rate: Any
    apply = apply_gradients = LeftOut(
        "Give it to compile(), and call self.update(loss) in train_step. For several, as in a "
        "GAN, use compile({'submodule': optimizer, ...}) and self.update(loss, 'submodule')."
    )

    def exclude_from_weight_decay(
        self, var_list: Iterable[nn.Parameter] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare these parameters, and those whose names hold one of these regular expressions."""
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self._spared = (list(var_list or ()), names)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "learning_rate" and built_from(self) is not None:
            raise AttributeError(
                f"compile() has built torch's optimizer from this {type(self).__name__}, so only "
                "learning_rate can still be set. Compile with a new one, or change "
                "model.optimizer.param_groups."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = {"learning_rate": self._rate, **vars(self)}
        settings = (f"{k}={v!r}" for k, v in shown.items() if v is not None and k[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"

    def _options(self) -> dict[str, Any]:
        """Return the arguments of torch's class, other than the rate and the decay."""
        raise NotImplementedError

    def _decays_apart(self) -> bool:
        """Say whether torch's class does with `weight_decay` what Keras's does."""
        return False

    def _arrange(self, groups: list[Any], module: nn.Module) -> list[Any]:
        return groups


def built_from(recipe: Any) -> torch.optim.Optimizer | None:
    """Return what the latest `compile` has built from `recipe`, if it is still in use."""
    found = _BUILT.get(recipe) if isinstance(recipe, Optimizer) else None
    return None if found is None else found()


def note_built(recipe: Optimizer, optimizer: torch.optim.Optimizer) -> None:
    _BUILT[recipe] = weakref.ref(optimizer)
    _BESIDE[optimizer] = {key: value for key in _FOR_COMPILE if (value := vars(recipe)[key])}
    if isinstance(recipe._rate, LearningRateSchedule):
        _BESIDE[optimizer]["scheduler"] = recipe._rate


def options_of(recipe: Optimizer) -> dict[str, Any]:
    """Return all the arguments of torch's class. The rate and the decay may be by pattern."""
    rate, decay = recipe._rate, recipe.weight_decay
    if isinstance(rate, LearningRateSchedule):
        rate = 1.0  # Until the schedule is attached. Some classes refuse a rate of 0.
    rate = rate if isinstance(rate, Mapping) else float(rate)
    return {**recipe._options(), "lr": rate, "weight_decay": decay or 0.0}


def arrange(
    recipe: Optimizer, groups: list[Any], shared: dict[str, Any], module: nn.Module
) -> list[Any]:
    """Return the groups that make torch's class act as Keras's, and change `shared` to suit."""
    shared.setdefault("weight_decay", 0.0)
    groups = recipe._arrange(groups, module)
    parameters, expressions = recipe._spared
    named = dict(module.named_parameters())
    spared = set(map(id, parameters))
    if not spared <= set(map(id, named.values())):
        raise ValueError("exclude_from_weight_decay got a var_list that is not of this module.")
    for expression in expressions:
        if not (found := {id(p) for name, p in named.items() if re.search(expression, name)}):
            raise ValueError(
                f"exclude_from_weight_decay: {expression!r} is in no parameter's name. They have "
                f"torch's names, such as {list(named)[:2]}."
            )
        spared |= found
    if spared:
        groups = split(groups, spared, weight_decay=0.0)
    if recipe.weight_decay and not recipe._decays_apart():
        groups, decay = as_groups(groups), shared.pop("weight_decay")
        for group in groups:
            group[DECAY] = group.pop("weight_decay", decay)
    return groups


def _kept_settings(optimizer: torch.optim.Optimizer, given: Mapping[str, Any]) -> dict[str, Any]:
    """In Keras, `compile(model.optimizer)` keeps settings that torch's optimizer does not hold."""
    unset = {"gradient_accumulation_steps": 1}
    kept = {k: value for k, value in _BESIDE.get(optimizer, {}).items() if given[k] == unset.get(k)}
    if "scheduler" in kept:
        raise ValueError(
            "model.optimizer is torch's, so it does not hold the schedule "
            f"{kept['scheduler']!r} of the optimizer that it was built from. Pass compile() a new "
            "one of kerastorch.optimizers, or add scheduler= with a schedule for what is left."
        )
    if given["clipnorm"] or given["global_clipnorm"]:  # Either takes the place of the other.
        return {key: value for key, value in kept.items() if not key.endswith("clipnorm")}
    return kept


def moved_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `compile` that came inside an optimizer, or as its rate."""
    asked, rate, scheduler = given["optimizer"], given["learning_rate"], given["scheduler"]
    by_name = asked if isinstance(asked, Mapping) else {"": asked}
    recipes = {name: one for name, one in by_name.items() if isinstance(one, Optimizer)}
    moved: dict[str, Any] = {}
    for one in by_name.values():
        if isinstance(one, torch.optim.Optimizer):
            moved |= _kept_settings(one, given)
    for key in _FOR_COMPILE if recipes else ():
        values = {vars(one)[key] if name in recipes else None for name, one in by_name.items()}
        unset = 1 if key == "gradient_accumulation_steps" else None
        if values != {None} and (len(values) > 1 or given[key] not in (unset, *values)):
            raise ValueError(
                f"The optimizers and compile() differ in {key}, and a model has only one. "
                "Give it once, to compile()."
            )
        moved |= {} if values == {None} else {key: values.pop()}
    rates = {name: one._rate for name, one in recipes.items()}
    inside = {name: one for name, one in rates.items() if isinstance(one, LearningRateSchedule)}
    has_rate = rate is not None or recipes
    if (inside or isinstance(rate, LearningRateSchedule)) and scheduler is not None:
        raise ValueError("learning_rate is a schedule, and scheduler is given too. Keep one.")
    if isinstance(scheduler, LearningRateSchedule) and has_rate:
        raise ValueError(
            f"This {type(scheduler).__name__} gives the rate itself, so the optimizer's would do "
            "nothing. Pass it as learning_rate, in place of scheduler."
        )
    if inside:
        moved["scheduler"] = inside if isinstance(asked, Mapping) else inside[""]
    elif isinstance(rate, LearningRateSchedule) and not recipes:
        moved |= {"scheduler": rate, "learning_rate": 1.0}  # Until it is attached.
    return moved
