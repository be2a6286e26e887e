"""scikit-learn's `get_params` and `set_params`, extended to names such as `module__width`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from sklearn.base import BaseEstimator

from kerastorch._base.messages import suggest
from kerastorch.sklearn._network import FROM_DATA, default_network
from kerastorch.sklearn._options import REQUIRED, Part, listed

AnyEstimator = TypeVar("AnyEstimator", bound="Parameters")


def _is_nested(name: str) -> bool:
    return "__" in name and not name.startswith("_")


def _parts(params: Mapping[str, Any]) -> dict[str, Part]:
    given = {"module": default_network if params["module"] is None else params["module"]}
    given |= {name: params[name] for name in ("optimizer", "loss", "scheduler")}
    given |= {f"callbacks__{i}": one for i, one in enumerate(listed(params["callbacks"]))}
    return {prefix: Part(prefix, part) for prefix, part in given.items()}


def _check_name(name: str, params: Mapping[str, Any]) -> None:
    parts = _parts(params)
    for prefix, part in parts.items():
        if name.startswith(f"{prefix}__"):
            return part.check(name.removeprefix(f"{prefix}__"))
    raise ValueError(
        f"{name} would have no effect: it must start with one of "
        f"{', '.join(f'{prefix}__' for prefix in parts)}. A callback goes by its place in "
        "callbacks, as in callbacks__0__patience."
    )


class Parameters(BaseEstimator):  # type: ignore[misc]
    def _store(self, arguments: dict[str, Any]) -> None:
        """Keep a constructor's `locals()` as attributes, unchanged and unchecked."""
        nested = arguments["part__option"]
        named = {k: v for k, v in arguments.items() if k not in ("self", "part__option")}
        for name in nested:
            if not _is_nested(name):
                raise TypeError(
                    f"{type(self).__name__} has no parameter {name!r}.{suggest(name, named)} "
                    f"An argument of the module or optimizer is written module__{name} or "
                    f"optimizer__{name}."
                )
        self.__dict__.update(named, **nested)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. `deep` adds the parts' options that are at their defaults."""
        params: dict[str, Any] = super().get_params(deep=False)
        params.update({name: value for name, value in vars(self).items() if _is_nested(name)})
        for prefix, part in _parts(params).items() if deep else ():
            for option, value in part.options.items():
                if value is not REQUIRED and option not in (*FROM_DATA, "lr"):
                    params.setdefault(f"{prefix}__{option}", value)
        return params

    def set_params(self: AnyEstimator, **params: Any) -> AnyEstimator:
        """Set parameters. A name that cannot take effect is an error; values wait for `fit`."""
        known = self.get_params(deep=False)
        for name in params.keys() - known.keys():
            if not _is_nested(name):
                raise ValueError(
                    f"Invalid parameter {name!r} for estimator {type(self).__name__}."
                    f"{suggest(name, known)} Valid parameters are: {sorted(known)}."
                )
            _check_name(name, {**known, **params})
        self.__dict__.update(params)
        return self

    def _checked_params(self) -> dict[str, Any]:
        params = self.get_params(deep=False)
        for name in filter(_is_nested, params):
            _check_name(name, params)
        return params
