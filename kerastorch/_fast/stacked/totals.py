"""Adding up what the steps of a stack have logged, so that each fit is told once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._engine.tracker import KeyKind
from kerastorch._fast.compiled.compiler import Output
from kerastorch._fast.compiled.notes import Note, filled


def notes_of_each(notes: list[Note], steps: Sequence[Sequence[Tensor]]) -> list[list[Note]]:
    """Return each fit's own notes, with values. Every output of `steps` has a row for each fit."""
    count = len(steps[0][0])

    def over_steps(value: Any) -> Any:
        if type(value) is not Output:
            return np.full((len(steps), count), value, np.float64)
        return torch.stack([outputs[value.index] for outputs in steps]).cpu().double().numpy()

    each: list[list[Note]] = [[] for _ in range(count)]
    latest: list[list[Note]] = [[] for _ in range(count)]  # Of the last step alone.
    for call, key, values in notes:
        if call == "add":
            means, counts = map(over_steps, values)
            with np.errstate(invalid="ignore", over="ignore"):
                total = (np.where(counts > 0, means, 0) * counts).sum(0)
            columns = [total / np.where(counts.any(0), counts.sum(0), 1), counts.sum(0)]
            if key[0] is KeyKind.LOGGED:
                for own, mean, size in zip(latest, means[-1], counts[-1], strict=True):
                    own.append(("latest", key[1], (mean, size)))
        elif call == "sum":
            columns = [over_steps(value).sum(0) for value in values]
        else:  # Such a metric needs the rows themselves.
            for outputs in steps:
                for own, rows in zip(
                    each, zip(*map(Tensor.unbind, outputs), strict=True), strict=True
                ):
                    own.append((call, key, filled(values, rows)))
            continue
        for own, row in zip(each, zip(*columns, strict=True), strict=True):
            own.append((call, key, row))
    return [totals + last for totals, last in zip(each, latest, strict=True)]
