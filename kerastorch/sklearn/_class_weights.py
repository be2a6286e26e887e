"""`class_weight` in scikit-learn's terms, by label, as a weight for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerastorch._base.messages import check_number
from kerastorch.sklearn._rows import Rows


def weigh_classes(asked: Any, classes: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the rows' weights times their classes'. Multi-label rows get one for each label."""
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    if rows.y.ndim == 1:
        return _weigh(asked, classes.tolist(), rows.y, weight)
    each = asked if isinstance(asked, list | tuple) else [asked] * len(classes)
    if len(each) != len(classes):
        raise ValueError(
            f"class_weight has {len(each)} entries, but y has {len(classes)} labels. Pass one "
            "such as {0: 1, 1: 5} for each."
        )
    columns = zip(each, rows.y.T, strict=True)
    return np.column_stack([_weigh(one, [0, 1], column, weight) for one, column in columns])


def _weigh(asked: Any, labels: list[Any], y: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any]:
    if isinstance(asked, str) and asked == "balanced":
        totals = np.bincount(y, weight, len(labels))
        table = totals.sum() / np.where(totals > 0, np.count_nonzero(totals) * totals, np.inf)
        return np.asarray(weight * table[y])
    if not isinstance(asked, Mapping):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict from label to weight, "
            f"but got {asked!r}."
        )
    unknown = [label for label in asked if label not in labels]
    # As in scikit-learn: a fold may lack a rare class, if every class that it has is weighted.
    if unknown and any(label not in asked for label in labels):
        raise ValueError(
            f"class_weight has the keys {unknown}, but the classes are {labels}. "
            "Use the labels as they are in y."
        )
    for label, value in asked.items():
        check_number(f"class_weight[{label!r}]", value)
    return np.asarray(weight * np.array([asked.get(label, 1) for label in labels], float)[y])
