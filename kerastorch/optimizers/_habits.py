"""Keras's habits that torch's objects would accept and then ignore."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from kerastorch._base.messages import check_number, plain_name, warn
from kerastorch.optimizers._rates import get_rate, set_rate

_SHOWN = "_learning_rate_shown"
_TOLD = "_attributes_warned_of"
# What a Keras script may set on its optimizer, and where torch's has it.
_SETTINGS = {
    "lr": "Set learning_rate.",
    "momentum": "Set 'momentum' in each of its param_groups.",
    "weight_decay": "Set 'weight_decay' in each of its param_groups.",
    "epsilon": "Set 'eps' in each of its param_groups.",
    **dict.fromkeys(["beta_1", "beta_2"], "Set 'betas' in each of its param_groups."),
    **dict.fromkeys(["clipnorm", "clipvalue", "global_clipnorm"], "Pass it to compile()."),
}
# Keras's default and torch's, where they are ten times apart or more.
_DEFAULT_RATES = {
    "SGD": (0.01, 0.001),
    "RMSprop": (0.001, 0.01),
    "Adagrad": (0.001, 0.01),
    "Adadelta": (0.001, 1.0),
}


def sync_rate(optimizer: Optimizer) -> bool:
    """Keep `optimizer.learning_rate` true, and say whether someone had set it.

    It is a plain attribute, since a property would need another class than torch's own.
    """
    own = vars(optimizer)
    if _SHOWN not in own and hasattr(optimizer, "learning_rate"):
        return False  # It is the optimizer's own.
    if not own.keys().isdisjoint(_SETTINGS) and type(optimizer).__module__.startswith("torch."):
        for name in sorted((own.keys() & _SETTINGS) - own.setdefault(_TOLD, set())):
            own[_TOLD].add(name)
            warn(f"optimizer.{name} has been set, but torch ignores that. {_SETTINGS[name]}")
    was_set = _SHOWN in own and own.get("learning_rate", own[_SHOWN]) != own[_SHOWN]
    if was_set:
        rate, own["learning_rate"] = own["learning_rate"], own[_SHOWN]
        rate = rate.item() if hasattr(rate, "item") else rate
        check_number("optimizer.learning_rate", rate)
        set_rate([optimizer], rate)
    own["learning_rate"] = own[_SHOWN] = get_rate(optimizer)
    return bool(was_set)


def warn_of_default_rate(asked: Any) -> None:
    for name, (of_keras, of_torch) in _DEFAULT_RATES.items():
        if isinstance(asked, str) and plain_name(asked) == name.lower():
            warn(
                f"No learning_rate is given, so {asked!r} has torch's default of {of_torch}, where "
                f"Keras has {of_keras}. Pass learning_rate=, or kerastorch.optimizers.{name}() for "
                "Keras's defaults."
            )


def warn_of_trainable(module: nn.Module, warned: set[str]) -> None:
    """Warn of a `layer.trainable` that is not so. It is no error: the layer may own that name."""
    for name, part in module.named_modules():
        asked = vars(part).get("trainable")
        if not isinstance(asked, bool) or name in warned:
            continue
        trains = [parameter.requires_grad for parameter in part.parameters()]
        if trains and any(trains) != asked:
            warned.add(name)
            call = f"model.{'unfreeze' if asked else 'freeze'}({repr(name) if name else ''})"
            warn(
                f"{f'The layer {name!r}' if name else 'The module'} has trainable={asked}, but "
                f"torch ignores that, and its parameters {'stay frozen' if asked else 'will train'}"
                f". Call {call} instead."
            )
