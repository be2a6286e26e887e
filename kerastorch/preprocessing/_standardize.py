"""`Standardize`: each feature to mean 0 and spread 1."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kerastorch._devices.device import capabilities
from kerastorch._devices.transfer import send
from kerastorch.preprocessing._base import Preprocessor

_EPSILON = np.finfo(np.float64).eps


class Standardize(Preprocessor):
    """Shift and scale each feature to mean 0 and standard deviation 1.

    NaN is left out of the statistics, and stays NaN. A constant feature is only shifted.

    As a `target_preprocessor`, it makes the module learn standardized targets, while you see the
    original units. Targets whose `sample_weight` is 0 are left out of the statistics. A module that
    ends in a sigmoid, a softplus or a ReLU cannot reach standardized targets, and is refused. For a
    positive output, use `Standardize(mean=0, variance=size**2)`, which only divides.

    With a standardized target, the units are as follows:

    - `predict`, `model(x)` and the metrics are in the target's units. So is the variance that a
      module predicts under `nn.GaussianNLLLoss`. `predict` returns float64 if the mean is so large
      that float32 would lose the detail.
    - The squared, absolute, Huber, log-cosh, quantile and Gaussian losses are in standardized
      units, so the usual learning rates work. So is a loss that the module computes itself. The
      logged loss is then in these units too.
    - Any other loss is in the target's units: "mape", a Huber loss whose `delta` you set, or your
      own function. So is an override of `compute_loss` or `compute_metrics`.
    - Your own `train_step`, `test_step` or `predict_step` works in standardized units, and so does
      a `compute_loss` that you override along with one of the first two. Whatever `predict_step`
      returns is converted back as if it were values of the target.

    Args:
        axis: The axis of the features, where the samples are axis 0. Use -1 for a table or a time
            series, and 1 for the channels of images. It may also be a tuple of axes, or `None` for
            one mean of all values. Data with a single axis is one feature.
        mean: Known means, one for each feature. With `variance`, no adapting is needed.
        variance: Known variances, one for each feature.

    Attributes:
        mean: The mean of each feature, as a float64 array.
        scale: The standard deviation of each feature, or 1 where it is constant.

    Example:
        >>> from kerastorch.preprocessing import Standardize
        >>> standardize = Standardize().adapt([[1.0, 10.0], [3.0, 10.0]])
        >>> standardize([[3.0, 12.0]]).tolist()
        [[1.0, 2.0]]
    """

    # The estimators set these for their targets.
    _for_every_loss = False  # A loss of any kind gets the standardised targets.
    _link: str | None = None  # What turns the module's output into a value, as "exp" does a log.
    _is_centred = False  # On the data's own mean, so about half of the results are below 0.
    _needs_float64 = False  # Float32 would round the values by a thousandth of their spread.

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        *,
        mean: ArrayLike | None = None,
        variance: ArrayLike | None = None,
    ) -> None:
        axes = list(axis) if isinstance(axis, Sequence) else [] if axis is None else [axis]
        if not all(isinstance(one, int | np.integer) and one != 0 for one in axes):
            raise ValueError(
                f"axis={axis!r} must name the axis of the features, and axis 0 has the rows. "
                "Pass -1 for a table, 1 for the channels of images, or None for a single mean."
            )
        self.axis = tuple(map(int, axes)) if len(axes) > 1 else int(axes[0]) if axes else None
        if mean is None and variance is None:
            return
        means, variances = np.broadcast_arrays(np.array(mean, float), np.array(variance, float))
        if not (np.isfinite([means, variances]).all() and (variances >= 0).all()):
            raise ValueError(
                f"Standardize got mean={mean!r} and variance={variance!r}. Pass both, as finite "
                "numbers with no variance below 0, or neither."
            )
        self.axis = self.axis if means.ndim else None
        self._set(means.copy(), np.sqrt(np.where(variances > 0, variances, 1)))
        self._adapted = True

    def reset_state(self) -> None:
        self._totals: Any = None  # For each feature: the count, the mean and the squared errors.

    def update_state(self, rows: Tensor) -> None:
        if rows.is_complex():
            raise TypeError("Standardize takes real numbers. Pass torch.view_as_real(x).")
        axes, values = self._axes(rows), rows.detach().cpu().double().numpy()
        shape = tuple(values.shape[axis] for axis in axes)
        values = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(-1, *shape or [1])
        count, known = np.full(values.shape[1:], len(values)), np.isfinite(values)
        if not known.all():
            if np.isinf(values).any():
                raise ValueError("Standardize cannot adapt to infinity. Drop or clip such values.")
            count, values = known.sum(0), np.where(known, values, 0)
        mean = values.sum(0) / count.clip(1)
        errors = (values - mean) * known
        squares = np.einsum("i...,i...->...", errors, errors)
        if self._totals is not None:
            # Chan's way to join two parts. A sum of squares would lose a small spread.
            count_before, mean_before, squares_before = self._totals
            self._check_features(rows, mean_before.shape)
            share, gap = count / (count + count_before).clip(1), mean - mean_before
            squares += squares_before + gap**2 * count_before * share
            count, mean = count + count_before, mean_before + gap * share
        self._totals = count, mean, squares

    def _counted(self, rows: Tensor, counts: Tensor) -> Tensor:
        if counts.shape != rows.shape[: counts.ndim]:
            counts = counts.reshape(len(rows), -1).any(1)
        counts = counts.reshape(*counts.shape, *[1] * (rows.ndim - counts.ndim))
        return rows.cpu().double().where(counts, torch.nan)

    def finish(self) -> None:
        count, mean, squares = vars(self).pop("_totals")
        variance = squares / count.clip(1)
        # What rounding alone leaves of a constant feature's variance.
        varies = variance > (np.sqrt(count) * mean * _EPSILON) ** 2 * 64
        self._set(mean, np.sqrt(np.where(varies, variance, 1)))
        self._is_centred = bool(varies.any())

    def _set(self, mean: NDArray[np.float64], scale: NDArray[np.float64]) -> None:
        self.mean, self.scale, self.width = np.atleast_1d(mean), np.atleast_1d(scale), mean.size
        self._needs_float64 = bool((np.abs(mean) > 1e4 * scale).any())

    def transform(self, rows: Tensor) -> Tensor:
        self._check_features(rows, self.mean.shape)
        rows, mean, rest, scale = self._operands(rows)
        return (rows - mean) / scale if rest is None else (rows - mean - rest) / scale

    def inverse(self, values: Tensor) -> Tensor:
        """Return standardized values in the original units.

        Args:
            values: A tensor with its features on `axis`.
        """
        self._check_adapted()
        if self.mean.size > 1:
            self._check_features(values, self.mean.shape)
        values, mean, _, scale = self._operands(values)
        return torch.addcmul(mean, values, scale)

    def _axes(self, values: Tensor) -> list[int]:
        if self.axis is None or (values.ndim <= 1 and self.axis == -1):
            return []
        axes = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        if not all(0 < abs(axis) < values.ndim for axis in axes):
            raise ValueError(
                f"Standardize has axis={self.axis}, but the data has the shape "
                f"{tuple(values.shape)}, with the rows on axis 0. Name an axis of features."
            )
        return sorted(axis % values.ndim for axis in axes)

    def _check_features(self, values: Tensor, expected: tuple[int, ...]) -> None:
        if (tuple(values.shape[axis] for axis in self._axes(values)) or (1,)) != expected:
            raise ValueError(
                f"Standardize was adapted to {' x '.join(map(str, expected))} features on axis "
                f"{self.axis}, but got the shape {tuple(values.shape)}. Pass the same features, "
                "with the rows on axis 0. If that axis varies in length, pass another axis=."
            )

    @cached_property
    def _placed(self) -> dict[Any, list[Tensor]]:
        return {}

    def _operands(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Return `values` as floats, and in their dtype the mean, its remainder and the scale."""
        key = (values.ndim, values.dtype, values.device)
        mean, rest, scale = vars(self).get("_placed", {}).get(key) or self._place(values, key)
        values = values if values.dtype is mean.dtype else values.to(mean.dtype)
        return values, mean, None if mean.dtype is torch.float64 else rest, scale

    def _place(self, values: Tensor, key: Any) -> list[Tensor]:
        is_traced = torch.compiler.is_compiling()
        is_wide = values.dtype in (torch.float64, torch.int64, torch.int32)
        is_wide = is_wide and (is_traced or capabilities(values.device).float64)
        dtype = torch.float64 if is_wide else torch.float32
        sizes = dict(zip(self._axes(values), self.mean.shape, strict=False))
        shape = tuple(sizes.get(axis, 1) for axis in range(values.ndim))
        mean, scale = torch.from_numpy(self.mean.copy()), torch.from_numpy(self.scale.copy())
        # Float32 would round a large mean by more than a small spread.
        parts = [part.to(dtype).reshape(shape) for part in (mean, mean - mean.to(dtype), scale)]
        if is_traced:
            return [part.to(values.device) for part in parts]
        with torch.inference_mode(False):  # Or training could not use them later.
            self._placed[key] = [send(part.clone(), values.device) for part in parts]
        return self._placed[key]
