"""What the losses and metrics with Keras's names have in common."""

from typing import Any


def check_dtype(dtype: Any) -> None:
    if dtype is not None and "float32" not in f"{dtype}":
        raise ValueError(
            f"dtype={dtype!r} cannot be chosen: losses and metrics work in the output's dtype, "
            "and in float32 at least. Leave it out. For float64, call module.double()."
        )
