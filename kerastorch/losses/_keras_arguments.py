"""What the losses and metrics with Keras's names have in common."""

from typing import Any

from kerastorch._base.messages import check_choice

REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None]


def check_dtype(dtype: Any) -> None:
    if dtype is not None and "float32" not in f"{dtype}":
        raise ValueError(
            f"dtype={dtype!r} cannot be chosen: losses and metrics work in the output's dtype, "
            "and in float32 at least. Leave it out. For float64, call module.double()."
        )


def checked_reduction(reduction: Any) -> Any:
    check_choice("reduction", reduction, REDUCTIONS)
    return reduction


def checked_share(name: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, but got {value!r}.")
    return float(value)


def refuse_keras_object(given: Any, package: str) -> None:
    """Keras's own objects would be called with their arguments swapped, and never reset."""
    of_keras = [
        cls
        for cls in type(given).__mro__
        if cls.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
    ]
    if of_keras:
        ours = f"kerastorch.{package}.{of_keras[0].__name__}"
        raise TypeError(
            f"{type(given).__name__} is an object of Keras itself, which cannot run here. "
            + (
                f"Use {ours}."
                if of_keras[0] is type(given)
                else f"Derive it from {ours} instead, and compute with torch."
            )
        )
