"""Attributes of a user's model that formats 1 and 2 could hold under a name of `Model`'s."""

from typing import Any

_TAKEN = (
    *("layers", "trainable", "trainable_weights", "get_layer"),
    *("count_params", "parameters", "loss_weights", "metrics_names"),
    *("preprocessor", "target_preprocessor", "predict_labels"),
)


def rename_hidden(attributes: dict[str, Any], cls: type, base: type) -> None:
    """Add an underscore to each such name, unless the user's class defines the name itself."""
    for name in _TAKEN:
        if name in attributes and getattr(cls, name) is getattr(base, name):
            attributes[f"{name}_"] = attributes.pop(name)
