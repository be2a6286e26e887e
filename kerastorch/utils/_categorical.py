"""Class labels as one-hot rows."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerastorch._base.messages import check_count


def to_categorical(x: Any, num_classes: int | None = None) -> NDArray[np.float32] | torch.Tensor:
    """Convert class indices to one-hot vectors.

    The loss `"cross_entropy"` accepts class indices directly, so you need this only for a loss that
    expects one-hot targets, such as `losses.CategoricalCrossentropy`.

    Args:
        x: Whole numbers from 0, as a list, an array or a tensor of any shape. Fractions, negative
            numbers and indices beyond `num_classes` are errors.
        num_classes: The length of each vector. By default, the largest index plus 1. Pass it if a
            part of your data may lack the last class.

    Returns:
        A float32 NumPy array, or a tensor on the same device if `x` is a tensor. It has the shape
        of `x` with the classes as a new last axis. As in Keras, a column of shape `(n, 1)` gives
        `(n, num_classes)`.

    Example:
        >>> from kerastorch.utils import to_categorical
        >>> to_categorical([0, 2]).tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    if isinstance(x, torch.Tensor):
        return torch.as_tensor(to_categorical(x.numpy(force=True), num_classes)).to(x.device)
    check_count("num_classes", num_classes, optional=True)
    given = np.asarray(x)
    given = given[..., 0] if given.ndim > 1 and given.shape[-1] == 1 else given
    try:
        values = given.astype(np.float64)  # OpenML's labels, for one, are digits as text.
    except ValueError as error:
        raise ValueError(
            f"to_categorical needs class numbers ({error}). Use sklearn's LabelEncoder first."
        ) from error
    wrong = ~((values >= 0) & (values < (num_classes or np.inf)) & (values == np.floor(values)))
    if wrong.any():
        most = f" to {num_classes - 1}" if num_classes else ""
        raise ValueError(
            f"to_categorical needs whole numbers from 0{most}, but got {values[wrong].flat[0]:g}."
        )
    labels = values.astype(np.int64)
    rows = np.zeros((*labels.shape, num_classes or labels.max(initial=-1) + 1), np.float32)
    np.put_along_axis(rows, labels[..., None], 1, axis=-1)
    return rows
