"""scikit-learn's `get_params` and `set_params`, extended to names such as `module__width`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from kerastorch import LoadError
from kerastorch._base.messages import suggest
from kerastorch.callbacks import CSVLogger
from kerastorch.sklearn._building import FROM_DATA, default_network
from kerastorch.sklearn._copying import copied
from kerastorch.sklearn._options import REQUIRED, Part, arguments_of, named_callbacks
from kerastorch.sklearn._storing import Storable

AnyEstimator = TypeVar("AnyEstimator", bound="Parameters")
AnyMethod = TypeVar("AnyMethod", bound=Callable[..., Any])
# What skorch, SciKeras, boosting and scikit-learn's MLP call our parameters.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "learning_rate_init": "learning_rate",
    "criterion": "loss",
    "max_epochs": "epochs",
    "max_iter": "epochs",
    "n_epochs": "epochs",
    "num_epochs": "epochs",
    "solver": "optimizer",
    "model": "module",
    "train_split": "validation_split",
    "validation_fraction": "validation_split",
    "early_stopping": "callbacks",
    "seed": "random_state",
    "hidden_layer_sizes": "module__width",
    "weight_decay": "optimizer__weight_decay",
    "alpha": "optimizer__weight_decay",
    "momentum": "optimizer__momentum",
    "iterator_train__shuffle": "shuffle",
    "eval_metric": "metrics",
    "n_estimators": "members",
    "random_seed": "random_state",
    **dict.fromkeys(["early_stopping_rounds", "n_iter_no_change"], "patience"),
    **dict.fromkeys(
        ["cat_features", "categorical_feature", "categorical_features"], "column_types"
    ),
    "text_features": "column_types",
}
_VALIDATION_DATA = ("eval_set", "evals", "valid_sets", "validation_data", "eval_sample_weight")


def _is_nested(name: str) -> bool:
    return "__" in name and not name.startswith("_")


def _our_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence with what we call another library's parameter, or nothing."""
    if name in _VALIDATION_DATA:
        return " Pass validation data as fit(X, y, X_val=..., y_val=..., sample_weight_val=...)."
    if name == "warm_start" and name not in known:
        return " It has no warm start: each fit begins anew, so fit on all the rows."
    head, dunder, option = name.partition("__")
    ours = _OTHER_NAMES.get(name) or _OTHER_NAMES.get(head, "") + dunder + option
    return f" Here it is called {ours!r}." if ours.partition("__")[0] in known else ""


def explains_keywords(fit: AnyMethod) -> AnyMethod:
    """Answer another library's keyword with ours. `**kwargs` would hide the real signature."""
    names = list(inspect.signature(fit).parameters)

    @wraps(fit)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name in sorted(kwargs.keys() - names):
            known = self.get_params(deep=False)
            advice = _our_name(name, known)
            if name in known or _OTHER_NAMES.get(name) in known:
                advice += " Give it to the constructor or to set_params."
            raise TypeError(
                f"{type(self).__name__}.fit got an unexpected keyword argument {name!r}."
                f"{advice or suggest(name, names)}"
            )
        return fit(self, *args, **kwargs)

    return cast(AnyMethod, checked)


@dataclass
class _Copy:
    """Hands `clone` a copy that is made already."""

    value: Any

    def __sklearn_clone__(self) -> Any:
        return self.value


class Parameters(Storable):
    _default_network = staticmethod(default_network)
    _is_clone = False  # So other fits may have the same callbacks, as those of a search have.
    _has_left_its_process = False  # And has callbacks that report to something there.

    def _store(self, arguments: dict[str, Any]) -> None:
        """Keep a constructor's `locals()` as attributes, unchanged and unchecked."""
        nested = arguments.get("part__option", {})
        named = {k: v for k, v in arguments.items() if k != "self" and "__" not in k}
        for name in nested:
            if not _is_nested(name):
                advice = _our_name(name, named) or suggest(name, named) + (
                    f" An argument of the module or optimizer is written module__{name} or "
                    f"optimizer__{name}."
                ) * ("module" in named)
                raise TypeError(f"{type(self).__name__} has no parameter {name!r}.{advice}")
        self.__dict__.update(named, **nested)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the estimator's parameters.

        Args:
            deep: Whether to include the options of its parts, such as `module__width`, even where
                they have their default values.

        Returns:
            A dict from each parameter's name to its value.
        """
        params: dict[str, Any] = super().get_params(deep=False)
        params.update({name: value for name, value in vars(self).items() if _is_nested(name)})
        for prefix, part in self._parts(params).items() if deep else ():
            for option, value in part.options.items():
                if value is not REQUIRED and option not in (*FROM_DATA, "lr"):
                    params.setdefault(f"{prefix}__{option}", value)
        return params

    def set_params(self: AnyEstimator, **params: Any) -> AnyEstimator:
        """Set parameters of the estimator, or options of its parts.

        A name with two underscores sets an option of a part, here, in a search's grid or in the
        constructor. The tabular estimators take only those of the callbacks.

        - `module__width` is an argument of the module's class or function.
        - `optimizer__weight_decay` is an argument of the optimizer.
        - `loss__label_smoothing` is an argument of a loss that is a class, an object or a function.
        - `scheduler__warmup` is an argument of the schedule, or of a torch scheduler's class.
        - `model_class__alpha` is an argument of your subclass of `Model`.
        - `callbacks__stop__patience` is an argument of the callback in `callbacks={"stop": ...}`.
          In a list, the first callback is `callbacks__0`.
        - `callbacks__stop` replaces that callback, and `None` turns it off.

        Between calls of `partial_fit`, or of `fit` with `warm_start=True`, you can change the
        arguments of `Model.compile`. The optimizer keeps its moments, the rate returns to
        `learning_rate`, and a torch scheduler starts again. Changing `optimizer` itself, `amsgrad`
        or `centered`, or turning on `momentum`, gives a fresh optimizer. Changing `module`,
        `model_class`, their options or `scale_target` makes the next such call raise an error.

        Args:
            **params: The new values, by name. The values are not checked until `fit`.

        Returns:
            The estimator itself.

        Raises:
            ValueError: If a name would have no effect, such as a misspelled one, or `module__width`
                for a module that is already built. So a grid never compares identical models. The
                options of a part that takes `**kwargs` cannot be checked.
        """
        known = self.get_params(deep=False)
        for name in params.keys() - known.keys():
            if not _is_nested(name):
                raise ValueError(
                    f"Invalid parameter {name!r} for estimator {type(self).__name__}."
                    f"{_our_name(name, known) or suggest(name, known)} "
                    f"Valid parameters are: {sorted(known)}."
                )
            self._check_name(name, {**known, **params})
        self.__dict__.update(params)
        return self

    def __sklearn_clone__(self) -> Any:
        # scikit-learn's own deep copy would copy a study, and fail on a file or on weight_norm.
        params = self.get_params(deep=False)
        plain = copied({k: value for k, value in params.items() if not _clones_itself(value)})
        for callback in named_callbacks(plain).values():
            if isinstance(callback, CSVLogger):
                callback._share_between_clones()  # Or each fold would replace the rows of the last.
        stand_in: Any = object.__new__(type(self))
        vars(stand_in).update(vars(self), **{name: _Copy(value) for name, value in plain.items()})
        twin = Storable.__sklearn_clone__(stand_in)
        twin._is_clone, twin._has_left_its_process = True, self._has_left_its_process
        return twin

    def _settings(self) -> dict[str, Any]:
        """Return the parameters, with the default of each that a subclass does not take."""
        settings: dict[str, Any] = {}
        for cls in reversed(type(self).__mro__):
            if issubclass(cls, Parameters) and cls.__module__.startswith("kerastorch."):
                settings |= arguments_of(vars(cls).get("__init__"))
        settings.pop("self", None)
        # A subclass may have passed on values of its own, which are no parameters of its.
        settings |= {name: value for name, value in vars(self).items() if name in settings}
        return settings | self.get_params(deep=False)

    def _parts(self, params: Mapping[str, Any]) -> dict[str, Part]:
        prefixes = ("module", "optimizer", "loss", "scheduler", "model_class")
        given = {name: params[name] for name in prefixes if name in params}
        if "module" in given and given["module"] is None:
            given["module"] = self._default_network
        given |= {f"callbacks__{name}": one for name, one in named_callbacks(params).items()}
        return {prefix: Part(prefix, part) for prefix, part in given.items()}

    def _check_name(self, name: str, params: Mapping[str, Any]) -> None:
        parts = self._parts(params)
        if name in parts:  # It replaces a callback.
            return
        for prefix, part in parts.items():
            if name.startswith(f"{prefix}__"):
                return part.check(name.removeprefix(f"{prefix}__"))
        raise ValueError(
            f"{name} would have no effect: it must start with one of "
            f"{', '.join(f'{prefix}__' for prefix in parts)}.{_our_name(name, params)} A callback "
            "goes by its key in a dict, as in callbacks__stop__patience, or by its place in a "
            "list, as in callbacks__0__patience."
        )

    def _checked_params(self, spare: Iterable[str] = ()) -> dict[str, Any]:
        """Return the parameters for a fit. It can do without the parts in `spare`."""
        params = self.get_params(deep=False)
        for name, value in params.items():
            if isinstance(value, LoadError) and name.partition("__")[0] not in spare:
                raise LoadError(
                    f"This {type(self).__name__} was loaded without its {name}, which fit needs: "
                    f"{value}. Call set_params({name}=...) first."
                )
        for name in filter(_is_nested, params):
            self._check_name(name, params)
        return params


def _clones_itself(value: Any) -> bool:
    return hasattr(value, "__sklearn_clone__") and not isinstance(value, type)
