"""What a file holds so that it can be put into a model that already exists."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._devices.shards import class_of
from kerastorch._engine.learner import Learner
from kerastorch._saving.names import imported, is_model
from kerastorch._saving.objects import unwrap
from kerastorch._saving.weights import plain_names

_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class SavedModel(NamedTuple):
    """What is saved. Of the `Model` itself, that is only the class and the user's attributes."""

    model: object
    learner: Learner


def parts(subject: SavedModel) -> dict[str, nn.Module]:
    """Return every submodule under its plain name."""
    names = plain_names(subject.learner.module)
    modules = subject.learner.module.named_modules(remove_duplicate=False)
    return {names[name]: unwrap(part) for name, part in modules}


def attributes(subject: SavedModel) -> dict[str, Any]:
    """Return what a subclass, or the user, has put on the model."""
    own = vars(subject.model).items()
    return {k: value for k, value in own if value is not subject.learner and k != "stop_training"}


def of(model: Any) -> SavedModel:
    """Return what is saved of a `Model`."""
    imported("kerastorch:Model").module.fget(model)  # One from a pickle is built on first use.
    return SavedModel(model, next(one for one in vars(model).values() if type(one) is Learner))


def inner_models(subject: SavedModel) -> dict[str, SavedModel]:
    """Return the `Model`s among the attributes, such as teachers, and theirs, by their places."""
    found, seen = {}, {id(subject.model)}
    queue: list[tuple[str, Any, int]] = [("", attributes(subject), 0)]
    for place, value, depth in queue:
        if is_model(type(value)) and id(value) not in seen:
            seen.add(id(value))
            found[place] = of(value)
            queue.append((place, attributes(found[place]), 0))
        elif type(value) in (dict, list, tuple) and depth < 3:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if not isinstance(item, int | float | str):
                    queue.append((f"{place}.{key}", item, depth + 1))
    return found


def helpers(subject: SavedModel) -> dict[str, Any]:
    """Return the attributes that have a `state_dict` of their own, such as a teacher network."""
    module, setup = subject.learner.module, subject.learner.setup
    known = [*module.modules(), *(setup.updater.optimizers.values() if setup else ())]
    return {
        name: value
        for name, value in attributes(subject).items()
        if not is_model(type(value))
        and hasattr(value, "load_state_dict")
        and not any(value is one for one in known)
    }


def signature(subject: SavedModel) -> dict[str, dict[str, str]]:
    """Describe the model in words that differ if a saved state would not belong to it."""
    setup = subject.learner.setup
    described: dict[str, dict[str, str]] = {
        "model": {"": type(subject.model).__name__},
        "layer": {name: _describe(part) for name, part in parts(subject).items()},
        **{kind: {} for kind in ("optimizer", "options", "scheduler", "loss", "metrics")},
    }
    for place, one in subject.learner.preprocessors().items():
        if not one._by_estimator:  # It follows from the data, and a backup of format 2 has none.
            described["model"][f"preprocessor of {place}"] = _settings(one)
    if setup is None:
        return described
    for name, optimizer in setup.updater.optimizers.items():
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        described["optimizer"][name] = f"{type(optimizer).__name__} over {sizes} tensors"
        for option, value in optimizer.defaults.items():
            if option not in _DEVICE_OPTIONS and isinstance(value, int | float | tuple):
                described["options"][f"{name}.{option}"] = repr(value)
    for name, driver in setup.updater.drivers.items():
        described["scheduler"][name] = type(driver.scheduler).__name__
    described["options"] |= setup.updater.first_options
    for key, loss in setup.objective.modules().items():
        options = inspect.signature(type(loss)).parameters
        numbers = {k: v for k, v in vars(loss).items() if k in options and type(v) in (int, float)}
        described["options"] |= {f"{key}.{name}": repr(value) for name, value in numbers.items()}
    described["loss"] = describe_loss(subject)
    described["metrics"][""] = str([tracked.key for tracked in setup.objective.metrics])
    return described


def describe_loss(subject: SavedModel) -> dict[str, str]:
    setup = subject.learner.setup
    return {} if setup is None else {"": _name(setup.settings.loss)}


def without_settings(described: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only each layer's class and shapes. Releases of torch word the rest differently."""
    layers = {
        name: re.sub(r"(?s)\(.*?\)(?= with \{|$)", "", text, count=1)
        for name, text in described["layer"].items()
    }
    return {**described, "layer": layers}


def difference(saved: Mapping[str, Any], own: Mapping[str, Any], *kinds: str) -> str | None:
    """Return the first way in which two signatures differ, in these kinds of fact."""
    for kind in kinds:
        for name in {**saved[kind], **own[kind]}:
            there, here = saved[kind].get(name, "absent"), own[kind].get(name, "absent")
            # Training widens half-precision weights, and earlier releases did not.
            is_same = len({re.sub("'b?float16'", "'float32'", one) for one in (there, here)}) == 1
            # Another torch may have other options, and a used optimizer shows no first ones.
            if not is_same and not (kind == "options" and "absent" in (there, here)):
                which = f"{kind} {name!r}" if name not in ("", "optimizer") else kind
                return f"{which}: {there} in the file, {here} here"
    return None


def _settings(preprocessor: object) -> str:
    """Name the class and its simple arguments. What it has learnt is restored, not compared."""
    names, own = inspect.signature(type(preprocessor)).parameters, vars(preprocessor)
    simple = (bool, int, float, str, type(None))
    shown = [f"{k}={own[k]!r:.40}" for k in names if k in own and type(own[k]) in simple]
    return f"{type(preprocessor).__name__}({', '.join(shown)})"


def _describe(part: nn.Module) -> str:
    own = part.named_parameters(recurse=False)
    shapes = {name: "lazy" if is_lazy(p) else (*p.shape, str(p.dtype)[6:]) for name, p in own}
    settings = re.sub(r" at 0x\w+", "", part.extra_repr())
    return f"{class_of(part).__name__}({settings})" + (f" with {shapes}" if shapes else "")


def _name(loss: Any) -> str:
    if isinstance(loss, Mapping):
        return str({key: _name(one) for key, one in loss.items()})
    if isinstance(loss, list | tuple):
        return str([_name(one) for one in loss])
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
