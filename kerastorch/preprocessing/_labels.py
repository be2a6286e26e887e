"""`Labels`: class labels to ids, and back."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import suggest
from kerastorch._data.batch import unpack
from kerastorch.preprocessing._base import Preprocessor, is_missing
from kerastorch.preprocessing._lookup import (
    as_array,
    count_values,
    distinct,
    in_order,
    plain_values,
)

_PADDING = -100  # The default of ignore_index, in torch and in compile.


class Labels(Preprocessor):
    """Turn class labels into ids from 0, in sorted order, and back.

    Use it as a `target_preprocessor`. The labels may be strings, integers, booleans or NumPy dates.
    `predict` still returns scores, `predict_labels` returns labels, and the keys of `class_weight`
    are labels too. For one output under a regression loss, `predict_labels` returns the nearest
    class.

    A label that training did not have is an error, which `fit` raises before the first update if it
    is in the validation data. A missing label becomes NaN, which is an error unless you compile
    with `ignore_index=float("nan")`. The label -100 is padding, and stays -100. Any other
    `ignore_index` refers to an id, not to a label.

    Args:
        classes: All the labels, in the order of their ids. If given, no adapting is needed.

    Example:
        >>> from kerastorch.preprocessing import Labels
        >>> labels = Labels().adapt(["pos", "neg", "pos"])
        >>> labels(["pos", "neg"])
        tensor([1, 0])
        >>> labels.inverse([0]).tolist()
        ['neg']
    """

    takes = "arrays"
    gives_ids = True
    _has_dates = False  # Which are kept as strings, since those are plain data.
    _row_shape: tuple[int, ...] = ()  # Of the rows that it was adapted to.
    # The estimators set this where the loss takes floats: "one_hot", or "binary" for one column.
    _floats: str | None = None

    def __init__(self, *, classes: Sequence[Any] | None = None) -> None:
        if classes is not None:
            self._classes = distinct("classes", classes)
            self.width, self._adapted = len(self._classes), True

    @property
    def classes(self) -> NDArray[Any]:
        """The labels, in the order of their ids and of the columns of `predict_proba`."""
        self._check_adapted()
        return np.array(self._classes, "M8") if self._has_dates else as_array(self._classes)

    def reset_state(self) -> None:
        self._seen: set[Any] = set()

    def update_state(self, rows: NDArray[Any]) -> None:
        self._seen.update(count_values(rows, "Labels"))
        self._has_dates = rows.dtype.kind == "M"
        self._row_shape = rows.shape[1:]

    def finish(self) -> None:
        self._classes = in_order(vars(self).pop("_seen") - {_PADDING})
        if not self._classes:
            raise ValueError("Labels would have no classes, since every label is missing.")
        self.width = len(self._classes)

    @cached_property
    def _ids(self) -> dict[Any, int]:
        return {_PADDING: _PADDING} | {label: index for index, label in enumerate(self._classes)}

    def transform(self, rows: NDArray[Any]) -> Tensor:
        labels = plain_values(rows, "Labels")
        ids: Any = np.fromiter(map(self._ids.get, labels, repeat(-1)), np.int64, len(labels))
        if others := [labels[index] for index in np.flatnonzero(ids == -1).tolist()]:
            for label in (one for one in others if not is_missing(one)):
                shown = ", ".join(map(repr, self._classes[:8])) + ", ..." * (len(self._classes) > 8)
                names = list(map(str, self._classes))
                hint = " Its type differs." if str(label) in names else suggest(str(label), names)
                raise ValueError(
                    f"The label {label!r} is not among those of the training rows: {shown}.{hint} "
                    "Train on some rows that have it, drop it, or list every class: "
                    "Labels(classes=[...])."
                )
            ids = np.where(ids == -1, np.nan, ids)
        if self._floats:
            columns = np.arange(self._floats == "binary", len(self._classes))
            return torch.from_numpy((ids[:, None] == columns).astype(np.float32))
        return torch.from_numpy(ids.reshape(rows.shape))

    def inverse(self, values: Any) -> NDArray[Any]:
        """Return the label of each id, as a NumPy array.

        Args:
            values: Ids, of any shape.
        """
        return np.take(self.classes, torch.as_tensor(values).numpy(force=True))

    def _default_part(self, batch: Any) -> Any:
        x, y, _ = unpack(batch)
        return x if y is None else y
