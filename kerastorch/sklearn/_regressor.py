"""`TorchRegressor`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from torch import nn

from kerastorch._base.messages import check_choice, warn
from kerastorch.exceptions import AdviceWarning
from kerastorch.losses import Quantile
from kerastorch.metrics import Rescaled
from kerastorch.sklearn._building import (
    as_scores,
    build_loss,
    meaning_of,
    moves_with_targets,
    overrides_loss,
)
from kerastorch.sklearn._estimator import NO_DATA, TorchEstimator
from kerastorch.sklearn._rows import Rows, check_some_weight

_HAS_A_ZERO = "depends on where zero is"
_UNPLACED = "takes outputs that are not all in the units of y"


class TorchRegressor(RegressorMixin, TorchEstimator):  # type: ignore[misc]
    """A torch network as a scikit-learn regressor, for one target or several.

    Args:
        module: As for `TorchClassifier`. `n_outputs` is the number of targets.
        loss: `None` is the mean squared error.
        scale_target: Whether to train on `y` standardised. "auto" does so for the default network,
            unless the loss depends on where zero is (Poisson, MAPE, MSLE, cosine). `predict` and
            `metrics` are in the units of `y`, but the loss and `model_` are in standardised ones.

    The other arguments are those of `TorchClassifier`.

    Attributes:
        model_: The fitted `Model`.
        history_: Each log key's values, one an epoch.
        target_mean_, target_scale_: For each target, what is taken off it and what it is then
            divided by.

    Example:
        >>> X = np.linspace(-1, 1, 50).reshape(-1, 1)
        >>> y = 1000 * X[:, 0] ** 2
        >>> TorchRegressor(learning_rate=0.01, random_state=0).fit(X, y).score(X, y) > 0.9
        True
    """

    _has_variances = False  # The outputs are means, and then their variances.
    _is_split = False  # The module returns a tuple.
    _output_shape: tuple[int, ...] | None = None  # Of a sample, if it has several axes.

    def __init__(
        self,
        module: Any = None,
        *,
        optimizer: Any = "adam",
        learning_rate: float | Mapping[str, float] | None = None,
        loss: Any = None,
        metrics: Any = None,
        epochs: int = 100,
        batch_size: int | Literal["auto"] = "auto",
        shuffle: bool = True,
        validation_split: Any = 0.0,
        callbacks: Any = None,
        scale_target: bool | Literal["auto"] = "auto",
        scheduler: Any = None,
        scheduler_interval: str | None = None,
        from_logits: bool | None = None,
        gradient_accumulation_steps: int = 1,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        device: Any = "auto",
        precision: str = "float32",
        jit_compile: bool = False,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | Literal["auto"] = 0,
        model_class: Any = None,
        allow_nan: bool = False,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None
    ) -> "TorchRegressor":
        """Train for one more epoch on these samples. The first call sets the scaling of `y`."""
        fresh = not hasattr(self, "model_")
        with self._undone_on_error():
            self._train((X, y, sample_weight), NO_DATA, fresh, partial=True, groups=groups)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return predictions in the units of `y`, with as many axes as it had.

        With more outputs than targets, as for quantiles, there is a column for each output.
        """
        scores = torch.from_numpy(self._scores(X).astype(np.float64))
        values = self._fitted.meaning.values(scores).numpy()  # A Poisson loss trains logarithms.
        scale, mean = self.target_scale_, self.target_mean_
        if self._has_variances:
            scale, mean = np.r_[scale, scale**2], np.r_[mean, 0 * mean]
        if self._scales:
            values = values * scale + mean
        is_wide = self._fitted.width != self.n_outputs_
        return np.asarray(values if is_wide else values.reshape(len(values), *self._target_shape))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², of the mean if the module also gives a variance."""
        predicted, count = self.predict(X), self.n_outputs_
        if self._fitted.width != count and not self._has_variances:
            raise ValueError(
                f"predict gives {self._fitted.width} columns for {count} targets, and R² does not "
                "know which to take. Pass a scoring function of your own."
            )
        if self._has_variances or predicted.ndim > 2:
            predicted = predicted.reshape(len(predicted), -1)[:, :count]
            y = np.asarray(y).reshape(len(y), -1)
        return float(r2_score(y, predicted, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _learn_task(self, y: NDArray[Any], classes: Any) -> int:
        self._target_shape: tuple[int, ...] = y.shape[1:]
        self.n_outputs_ = int(y[:1].size)
        loss = build_loss(self._settings())
        each = len(loss.quantiles) if isinstance(loss, Quantile) and self.n_outputs_ == 1 else 1
        return self.n_outputs_ * each

    def _encode(self, y: NDArray[Any], name: str) -> NDArray[Any]:
        try:
            if y.dtype.kind in "mM":  # They would become counts of a unit that nobody chose.
                raise TypeError
            numbers = y.astype(np.float64, copy=False)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} holds values such as {str(y.flat[0])!r}, but a regressor needs numbers. "
                "Turn dates into numbers in a unit of your choice, and give labels to a classifier."
            ) from None
        columns = check_array(numbers.reshape(len(y), -1), input_name=name)
        if columns.shape[1] != self.n_outputs_:
            raise ValueError(
                f"{name} has {columns.shape[1]} targets a sample, but the network is fitted for "
                f"{self.n_outputs_}."
            )
        return np.asarray(columns)

    def _prepare(self, rows: Rows, fresh: bool) -> Rows:
        asked = self._settings()["scale_target"]
        check_choice("scale_target", asked, ["auto", True, False])
        if fresh:
            check_some_weight("training", rows.weight)
            # What the scaling would be. Whether there is any depends on the output and the loss.
            self.target_mean_ = mean = np.average(rows.y, 0, rows.weight)
            spread = np.sqrt(np.average((rows.y - mean) ** 2, 0, rows.weight))
            # A constant target has a spread of rounding errors, which must not be blown up.
            self.target_scale_ = np.where(spread > 1e-13 * np.abs(mean), spread, 1.0)
        return rows

    def _as_scores(self, output: Any) -> NDArray[Any]:
        if isinstance(output, tuple | list):  # Such as a mean and a variance.
            return np.hstack([self._as_scores(part) for part in output])
        is_deep = isinstance(output, np.ndarray) and output.ndim > 2
        return as_scores(output.reshape(len(output), -1) if is_deep else output)

    def _inspect(self, output: Any, params: dict[str, Any]) -> Any:
        asked, loss, width = params["scale_target"], build_loss(params), self._fitted.width
        self._has_variances = isinstance(loss, nn.GaussianNLLLoss)
        self._is_split = isinstance(output, tuple | list)
        self._output_shape = None
        if width == self.n_outputs_ and isinstance(output, np.ndarray) and output.ndim > 2:
            self._output_shape = output.shape[1:]
            if len(self._target_shape) > 1 and self._output_shape != self._target_shape:
                raise ValueError(
                    f"module gives samples of shape {self._output_shape}, but those of y have "
                    f"shape {self._target_shape}. Give them the same."
                )
        self._scales = False
        loss = self._choose_loss(width, loss)
        is_auto, is_known = asked == "auto", meaning_of(loss, None).kind is not None
        if not is_auto:
            self._scales = bool(asked)
            self._check_scalable(loss)
        elif params["module"] is None and not self._why_unscalable(loss):
            self._scales = True
            self._warn_of_scaling(loss, params["model_class"])
        elif params["module"] is not None or not is_known:
            self._warn_of_far_targets(loss, self._as_scores(output))
        if not self._scales:
            self.target_mean_ = np.zeros(self.n_outputs_)
            self.target_scale_ = np.ones(self.n_outputs_)
        return loss

    def _why_unscalable(self, loss: Any) -> str | None:
        meaning, width, count = meaning_of(loss, None), self._fitted.width, self.n_outputs_
        if self._has_variances or (width == count and (meaning.kind is None or loss == "mse")):
            return None
        if meaning.scale not in (None, "probabilities") or isinstance(loss, nn.PoissonNLLLoss):
            return _HAS_A_ZERO
        if width != count and (count > 1 or self._is_split or loss == "mse"):
            return _UNPLACED
        if not moves_with_targets(loss, width, count):
            return _HAS_A_ZERO if width == count else _UNPLACED
        return None

    def _check_scalable(self, loss: Any) -> None:
        if self._scales and (reason := self._why_unscalable(loss)):
            raise ValueError(
                f"loss={loss!r} {reason}, so it cannot train on standardised targets. Fit anew "
                "with scale_target=False."
            )

    def _warn_of_scaling(self, loss: Any, model_class: Any) -> None:
        """Say where "auto" may have changed what the user's loss means."""
        is_custom = meaning_of(loss, None).kind is None and self._fitted.width == self.n_outputs_
        options = loss.keywords if isinstance(loss, partial) else getattr(loss, "__dict__", {})
        if is_custom or overrides_loss(model_class):
            harm = "ruins one that depends on where zero is, such as MAPE or Tweedie"
        elif name := next((key for key in ("delta", "beta") if options.get(key, 1) != 1), None):
            harm = f"makes its {name}={options[name]} a number of standard deviations of y"
        else:
            return
        warn(
            f"Your loss is given y standardised, which {harm}. Pass scale_target=False to give it "
            "y as it is, or scale_target=True if this is what you want.",
            AdviceWarning,
        )

    def _warn_of_far_targets(self, loss: Any, scores: NDArray[Any]) -> None:
        """A new network gives values of about 1, and a fit's updates take it only so far."""
        sizes = np.hypot(self.target_mean_, self.target_scale_)
        too_large = sizes.max() > max(20, 3 * np.abs(scores).max())
        too_small = self.target_scale_.min() < 0.01 and scores.std(0).max() > 0.01
        if (too_large or too_small) and meaning_of(loss, None).scale in (None, "probabilities"):
            at = sizes.argmax() if too_large else self.target_scale_.argmin()
            advice = (
                "bring y near 1 yourself" if self._why_unscalable(loss) else "scale_target=True"
            )
            warn(
                f"y has a mean of {self.target_mean_[at]:.3g} and a spread of "
                f"{self.target_scale_[at]:.3g}, but the module starts on another scale, and may "
                f"never get there. To train on y standardised: {advice}. To keep y as it is, pass "
                "scale_target=False.",
                AdviceWarning,
            )

    def _choose_loss(self, width: int, asked: Any) -> Any:
        loss = "mse" if asked is None else asked
        custom_step = overrides_loss(self._settings()["model_class"])
        if width != self.n_outputs_ and not custom_step and not self._takes_more(loss, width):
            raise ValueError(
                f"module gives {width} outputs a sample, but y has {self.n_outputs_}. Give it one "
                "for each, or pass a class or function that takes n_outputs, or a loss that takes "
                "them all."
            )
        self._check_scalable(loss)
        return loss

    def _takes_more(self, loss: Any, width: int) -> bool:
        if width < self.n_outputs_:
            return False
        if meaning_of(loss, None).kind is not None:
            try:
                moves_with_targets(loss, width, self.n_outputs_)
            except ValueError:  # It compares element by element.
                return False
        return True

    def _metrics(self, asked: Any) -> Any:
        if asked is None or not self._scales:
            return asked
        if isinstance(asked, list | tuple):
            return [self._metrics(metric) for metric in asked]
        if type(asked) is dict:
            return {name: self._metrics(metrics) for name, metrics in asked.items()}
        shape = self._output_shape or -1
        return Rescaled(asked, self.target_scale_.reshape(shape), self.target_mean_.reshape(shape))

    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        scaled = np.asarray((y - self.target_mean_) / self.target_scale_)
        return scaled.reshape(len(y), *self._output_shape) if self._output_shape else scaled
