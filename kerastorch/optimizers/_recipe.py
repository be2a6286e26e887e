"""The base of Keras's optimizer classes. Each is a recipe, from which `compile` builds torch's."""

import inspect
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from kerastorch._base.docstrings import SharedArgs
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

optimizer_args = SharedArgs("""
    learning_rate: A number, one of `optimizers.schedules`, or a dict of rates such as
        `{"backbone.*": 1e-5, "*": 1e-3}`. A key is a glob pattern of parameter names, a module
        class or a tuple of classes. Each parameter takes the first key that matches it, and `"*"`
        takes the rest. Without `"*"`, the rest get the default of this argument.
    weight_decay: Decoupled weight decay, as in AdamW. Each update shrinks a weight by the
        fraction `learning_rate * weight_decay`, independently of its gradient. It is a number, or
        a dict by pattern as for `learning_rate`.
    beta_1: The decay rate of the moving average of the gradient.
    beta_2: The decay rate of the moving average of the squared gradient.
    epsilon: A small number that keeps the denominator away from zero.
    amsgrad: Whether to use AMSGrad, which divides by the largest average of the squared gradient
        so far.
    **common: Options that all these optimizers take. The first four are also arguments of
        `compile`, and a model's optimizers must agree on them.

        - `clipnorm` limits the norm of each parameter's gradient.
        - `global_clipnorm` limits the norm of all the gradients together.
        - `clipvalue` limits the absolute value of each element of the gradients.
        - `gradient_accumulation_steps` is the number of batches in each update. Unlike in Keras,
          batches are weighted by their size, and the end of an epoch completes an update.
        - `name` is accepted for compatibility with Keras, and has no effect.

        Keras's `use_ema` and `loss_scale_factor` are refused. Use the `WeightAveraging` callback
        and `compile(precision="mixed_float16")` instead.
""")


@optimizer_args
class Optimizer:
    """The base class of the optimizers with Keras's arguments.

    Such an object holds only settings. `compile` builds a torch optimizer from it, which is
    `model.optimizer`. After that, only `learning_rate` can still be set on it. To change anything
    else, edit `model.optimizer.param_groups` or compile again. Calling `compile(model.optimizer)`
    keeps the clipping and accumulation that were given here.

    To write an optimizer of your own, subclass `torch.optim.Optimizer` instead of this class.

    Args:
        name: Accepted for compatibility with Keras. It has no effect.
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
        """The learning rate. After `compile`, it reads and sets the model's current rate.

        It cannot be set while the rate follows one of `optimizers.schedules`.
        """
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
        """Turn off weight decay for some parameters. Call it before `compile`.

        A second call replaces the first. A name or a parameter that the module does not have is an
        error in `compile`.

        Args:
            var_list: The parameters to exclude.
            var_names: Regular expressions. A parameter is excluded if one of them occurs in its
                name in `named_parameters()`.

        Example:
            >>> import torch, kerastorch as kt
            >>> optimizer = kt.optimizers.AdamW(weight_decay=0.05)
            >>> optimizer.exclude_from_weight_decay(var_names=["bias"])
            >>> model = kt.Model(torch.nn.Linear(4, 1))
            >>> model.compile(optimizer, "mse")
            >>> [group["weight_decay"] for group in model.optimizer.param_groups]
            [0.05, 0.0]
        """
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
    # What no pattern matches would otherwise get torch's default, which for Adadelta is 1,000 times
    # Keras's. A user's subclass may have another signature.
    ours = next(kind for kind in type(recipe).__mro__ if "_kind" in vars(kind))
    defaults = inspect.signature(ours).parameters
    if isinstance(recipe._rate, Mapping) and "*" not in recipe._rate:
        shared["lr"] = defaults["learning_rate"].default
    if isinstance(recipe.weight_decay, Mapping) and "*" not in recipe.weight_decay:
        shared["weight_decay"] = defaults["weight_decay"].default or 0.0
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
