"""Samples with their targets and weights, and the split that holds some of them out."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from kerastorch._base.stratifying import held_out_first


@dataclass
class Rows:
    x: Any
    y: NDArray[Any]  # One class index a sample, or else a column for each label or target.
    weight: NDArray[Any] | None

    def take(self, index: NDArray[Any]) -> "Rows":
        weight = None if self.weight is None else self.weight[index]
        return Rows(self.x[index], self.y[index], weight)


def as_weights(name: str, given: Any, count: int) -> NDArray[Any] | None:
    if given is None:
        return None
    if isinstance(given, numbers.Real):
        given = np.full(count, given)
    weight: NDArray[Any] = check_array(given, ensure_2d=False, dtype=np.float64, input_name=name)
    if weight.shape != (count,):
        raise ValueError(
            f"{name} has shape {weight.shape}, but must hold one weight for each of the {count} "
            "samples."
        )
    if weight.min() < 0:
        raise ValueError(f"{name} holds {weight.min()}, but weights must be 0 or more.")
    return weight


def check_some_weight(name: str, weight: NDArray[Any] | None) -> None:
    if weight is not None and not weight.any():
        raise ValueError(
            f"Every weight of the {name} samples is zero, so none of them would count. "
            "Give at least one a weight above zero."
        )


def hold_out(rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
    """Return the rows to train on, and a random `fraction` to validate on."""
    count, stratify = len(rows.y), rows.y.ndim == 1
    classes = rows.y if stratify else np.zeros(count, dtype=np.int64)
    order, spare = held_out_first(classes, np.random.default_rng(seed).permutation(count))
    wanted = math.ceil(count * fraction - 1e-9)
    if not 0 < wanted <= spare:
        raise ValueError(
            f"validation_split={fraction} holds out {wanted} of n_samples={count}, but at least "
            f"one must be held out, and one{' of each class' * stratify} left to train on. "
            "Change it, or add data."
        )
    return rows.take(np.sort(order[wanted:])), rows.take(np.sort(order[:wanted]))
