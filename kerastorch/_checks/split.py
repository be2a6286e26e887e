"""Noticing a `validation_split` that cuts sorted data between its classes."""

from collections.abc import Iterable
from typing import Any

import torch

from kerastorch._base.messages import warn
from kerastorch._data.batch import Source
from kerastorch._engine.objective import Objective
from kerastorch.losses._class_weights import count_labels
from kerastorch.losses._heads import Head


def _labels(output: Head, x: Any, head: Source, tail: Source) -> list[Iterable[Any]] | None:
    """Return each side's targets, where they are cheap to read and one label a row."""
    if head.in_memory:
        first = output.target(next(head.targets(), None))
        if not torch.is_tensor(first):
            return None
        # Among tokens or pixels, rare ones are always missing somewhere.
        if first.ndim > 2 or (first[0].numel() > 1 and first.max() > 1):
            return None
        return [map(output.target, side.targets()) for side in (head, tail)]
    try:
        labels = torch.as_tensor(x.targets)  # torchvision's datasets have them.
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return [[labels[: head.rows]], [labels[head.rows :]]]


def warn_of_one_sided_classes(objective: Objective, x: Any, head: Source, tail: Source) -> None:
    for output in objective.losses:
        measured = any(one.head is output and one.metric._of_classes for one in objective.metrics)
        if output.spec.kind not in ("categorical", "binary") and not measured:
            continue
        sides = _labels(output, x, head, tail)
        if sides is None:
            continue
        trained, held_out = (count_labels(side, output.spec) for side in sides)
        # A class too rare to be expected in the tail is no sign of sorted data.
        share = held_out.total() / max(1, trained.total())
        unseen = [label for label, n in trained.items() if label not in held_out and n * share >= 3]
        if untrained := sorted(set(held_out) - set(trained)):
            problem = f"the classes {untrained} only there, so they are never trained on"
        elif unseen:
            problem = f"none of the classes {sorted(unseen)} there, so they are never validated"
        else:
            continue
        warn(
            f"validation_split holds out the last rows, and this data has {problem}. Shuffle the "
            "rows first, or split with sklearn's train_test_split(..., stratify=y) and pass "
            "validation_data."
        )
