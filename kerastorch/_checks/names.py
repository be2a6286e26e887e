"""Names that would be mixed up: log keys, loss weights, and the columns of frames."""

from collections.abc import Mapping
from typing import Any

from kerastorch._base.messages import warn
from kerastorch._engine.objective import Objective


def check_objective(objective: Objective, adds_terms: bool) -> None:
    """`adds_terms` says that the model has a `compute_loss` or a step of its own."""
    if not (adds_terms or objective.own_loss):
        objective.check_names("loss_weights", objective.term_weights)
    keys = list(dict.fromkeys(["loss", *objective.loss_keys()]))
    for tracked in objective.metrics:
        prefix = tracked.key.removesuffix(tracked.metric.name)
        keys += [
            prefix + name
            for name in getattr(tracked.metric, "_log_names", lambda t=tracked: [t.metric.name])()
        ]
    taken = ["epoch", "learning_rate", *keys, *(f"val_{key}" for key in keys)]
    for key in keys:
        if taken.count(key) > 1:
            raise ValueError(
                f"Two values would be logged as {key!r}. Rename the output or the metric: the logs "
                "have 'epoch' and 'learning_rate', and put 'val_' before the keys of validation."
            )


def check_columns(known: dict[str, list[str]], x: Any, y: Any, training: bool) -> None:
    """Warn of a frame that has training's columns in another order. Training fills `known`."""
    for name, part in (("x", x), ("y", y)):
        frames: Any = [(name, part)]
        if isinstance(part, Mapping):
            frames = [(f"{name}[{key!r}]", item) for key, item in part.items()]
        elif isinstance(part, tuple | list) and len(part) <= 64:
            frames = [(f"{name}[{index}]", item) for index, item in enumerate(part)]
        for place, frame in frames:
            if not (hasattr(type(frame), "columns") and hasattr(frame, "to_numpy")):
                continue
            columns, before = list(map(str, frame.columns)), known.get(place, [])
            if columns != before and sorted(columns) == sorted(before):
                warn(
                    f"{place} has the columns {columns}, but the model was trained on {before}, "
                    "and columns go by position. Put them in that order: frame[columns]."
                )
            if training:
                known[place] = columns
