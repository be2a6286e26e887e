"""`TorchRegressor`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from torch import nn

from kerastorch._base.isolation import seeded
from kerastorch._base.messages import check_choice
from kerastorch.losses import Huber, Quantile
from kerastorch.losses._resolve import resolve_loss
from kerastorch.losses._torch import as_torch_object
from kerastorch.preprocessing import Standardize
from kerastorch.sklearn import _scaling
from kerastorch.sklearn._arguments import data_args, estimator_args
from kerastorch.sklearn._building import (
    aims_at_targets,
    as_scores,
    build_loss,
    meaning_of,
    moves_with_targets,
    overrides,
)
from kerastorch.sklearn._estimator import NO_DATA, TorchEstimator
from kerastorch.sklearn._inputs import DatasetRows
from kerastorch.sklearn._rows import Rows
from kerastorch.sklearn._scaling import Scaling, TargetMoments

_HAS_A_LINK = "reads the output as a rate, a logarithm or a probability"
_UNPLACED = "takes outputs that are not all in the units of y"
_LINKS: dict[Any, str] = {
    ("log_rates", "regression"): "exp",
    ("log_probabilities", "categorical"): "exp",
    ("logits", "binary"): "sigmoid",
    ("logits", "categorical"): "softmax",
}
_SAMPLE_ROWS = 16  # So many show what a module's output is like.
_VERY_FAR = 20  # From 0. Training would seldom get there.


@estimator_args
class TorchRegressor(RegressorMixin, TorchEstimator):  # type: ignore[misc]
    """A PyTorch network as a scikit-learn regressor, for one target or several.

    Numeric inputs should be on a scale of about 1, so put a `StandardScaler` in front. The targets
    may be on any scale. For a raw table, with categories, dates or missing values, use
    `TabularRegressor`.

    Args:
        loss: A name, a loss object or class, or a function, as in `Model.compile`. `None` is the
            mean squared error. With a Poisson loss, the module returns logarithms and `predict`
            returns counts. The module may have more outputs than there are targets if the loss
            takes them, as `losses.Quantile([0.1, 0.5, 0.9])` does. With `nn.GaussianNLLLoss`, it
            returns the mean and the variance as a pair.
        scale_target: Whether the module learns standardized targets, using the mean and standard
            deviation of the training rows. `False` never standardizes. `True` always does, and
            raises an error if the loss or a bounded output rules that out. "auto" decides as
            follows:

            - The default network learns standardized targets. With a relative loss such as MAPE,
              MSLE or cosine, it does so only if they are larger than about 20.
            - Your own module does if `y` is far from unit scale: its standard deviation is above 5
              or below 0.05, or its mean is far from 0. A trained module that already predicts in
              the units of `y` stays in them.
            - If the output has one bound, as after a softplus, `y` is only divided. If it has two,
              as after a sigmoid, `y` is left alone. It is an error if the output then cannot reach
              `y`.
            - If the loss reads the output as a logarithm or a probability, as Poisson does, `y` is
              left alone.
            - If `model_class` overrides `train_step`, `y` is left alone. If it is far from unit
              scale, an error asks you to choose `True` or `False`.

    Attributes:
        history_: A dict from each log key, such as "val_loss", to its value in each epoch.
        callbacks_: The copies of `callbacks` that ran.
        model_: The fitted `Model`, which predicts and exports in the units of `y`. The trained
            network is `model_.module`.
        n_outputs_: The number of targets.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The names of those columns, if `X` was a frame with string names.

    Note:
        `predict`, the `metrics`, relative losses such as MAPE, and a loss or `compute_loss` of your
        own are always in the units of `y`. The built-in squared, absolute, Huber, quantile and
        Gaussian losses are in standardized units, and so are their "loss" and "val_loss". A Huber
        loss's `delta` or `beta` that you set is in the units of `y`, or with `scale_target=True` in
        standard deviations.

    Example:
        >>> import numpy as np
        >>> from kerastorch.sklearn import TorchRegressor
        >>> X = np.linspace(-1, 1, 50).reshape(-1, 1)
        >>> y = 1000 * X[:, 0] ** 2
        >>> TorchRegressor(learning_rate=0.01, random_state=0).fit(X, y).score(X, y) > 0.9
        True
    """

    _has_variances = False  # The outputs are means, and then their variances.
    _is_split = False  # The module returns a tuple.
    _output_shape: tuple[int, ...] | None = None  # Of a sample, if it has several axes.
    _seen: dict[str, Any] | None = None  # The `TargetMoments` of a series of partial_fit calls.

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
        check_module: bool = True,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    @data_args
    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None
    ) -> "TorchRegressor":
        """Train for one more epoch on the given samples.

        The optimizer keeps its state between calls, and `history_` grows. Callbacks start afresh in
        each call, so `EarlyStopping` cannot end a series of calls. See `set_params` for the
        parameters that can change between calls.

        The first call sets the scaling of `y`. It is chosen again only if the first 32 rows show it
        to be far off, or if most of a later call's targets are over ten standard deviations away.

        Returns:
            The estimator itself.
        """
        fresh = not hasattr(self, "model_")
        with self._undone_on_error():
            self._train((X, y, sample_weight), NO_DATA, fresh, partial=True, groups=groups)
        return self

    @property
    def target_mean_(self) -> NDArray[np.float64]:
        """The value that is subtracted from each target, or 0 if `y` is not standardized."""
        scaler = self.model_.target_preprocessor
        return scaler.mean.flatten() if scaler else np.zeros(self.n_outputs_)

    @property
    def target_scale_(self) -> NDArray[np.float64]:
        """The value by which each target is then divided, or 1 if `y` is not scaled."""
        scaler = self.model_.target_preprocessor
        return scaler.scale.flatten() if scaler else np.ones(self.n_outputs_)

    @data_args
    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the targets of each sample, in the units of `y`.

        Returns:
            A float64 array with the axes that `y` had. If the module has more outputs than there
            are targets, as for quantiles or variances, it has a column for each output.
        """
        values = self._scores(X).astype(np.float64, copy=False)
        is_wide = self._fitted.width != self.n_outputs_
        return np.asarray(values if is_wide else values.reshape(len(values), *self._target_shape))

    @data_args
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², of the predictions.

        If the module also predicts a variance, the mean is scored. If it predicts several
        quantiles, this raises an error, so give a search its own `scoring` function.

        Args:
            y: The true targets.
            sample_weight: A weight for each sample.
        """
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

    def _upgrade_targets(self, old: dict[str, Any]) -> None:
        if "target_mean_" in old:
            self._scale_by((old["target_mean_"], old["target_scale_"]))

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
            import pandas as pd

            place = int(pd.isna(pd.to_numeric(y.astype(str).ravel(), errors="coerce")).argmax())
            raise ValueError(
                f"{name} holds values such as {str(y.flat[place])!r}, but a regressor needs "
                f"numbers. See row {place // y[:1].size}. Drop rows that have no target, turn "
                "amounts and dates into plain numbers, and give labels to a classifier."
            ) from None
        columns = check_array(numbers.reshape(len(y), -1), input_name=name)
        if columns.shape[1] != self.n_outputs_:
            raise ValueError(
                f"{name} has {columns.shape[1]} targets a sample, but the network is fitted for "
                f"{self.n_outputs_}."
            )
        return np.asarray(columns)

    def _as_scores(self, output: Any) -> NDArray[Any]:
        if isinstance(output, tuple | list):  # Such as a mean and a variance.
            return np.hstack([self._as_scores(part) for part in output])
        is_deep = isinstance(output, np.ndarray) and output.ndim > 2
        return as_scores(output.reshape(len(output), -1) if is_deep else output)

    def _inspect(self, output: Any, params: dict[str, Any]) -> Any:
        check_choice("scale_target", params["scale_target"], ["auto", True, False])
        loss, width = build_loss(params), self._fitted.width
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
        return self._choose_loss(width, loss)

    def _preprocess_targets(self, rows: Rows, fresh: bool, partial: bool) -> None:
        scaler, moments = self.model_.target_preprocessor, TargetMoments.of(rows.y, rows.weight)
        chooses = fresh
        if partial and self._seen and not fresh:
            moments += (before := TargetMoments(**self._seen))
            chooses = _scaling.is_outgrown(scaler, before, moments, rows.y)
        self._seen = vars(moments) if partial and (fresh or self._seen) else None
        scaling = (self.target_mean_, self.target_scale_)
        self._scale_by(self._scaling(rows, moments) if chooses else scaling)

    def _scale_by(self, scaling: Scaling | None) -> None:
        count, shape = self.n_outputs_, self._output_shape or (self.n_outputs_,)
        mean, scale = scaling or (np.zeros(count), np.ones(count))
        meaning = self._fitted.meaning
        link = _LINKS.get((meaning.scale, meaning.kind))
        scaler = None
        # With a link, one that scales nothing still has `model_` give counts, not logarithms.
        if mean.any() or (scale != 1).any() or link:
            mean, scale = (one.reshape(shape if count > 1 else ()) for one in (mean, scale))
            axis = range(1, 1 + len(shape)) if shape[1:] else -1
            scaler = Standardize(axis, mean=mean, variance=scale**2)
            scaler._link, scaler._by_estimator = link, True
            scaler._for_every_loss = bool(link) or self._loss_is_standardised()
        self.model_.target_preprocessor = scaler

    def _loss_is_standardised(self) -> bool:
        """Under scale_target=True, a Huber loss's threshold is a number of standard deviations."""
        params = self._fitted.params
        if params["scale_target"] == "auto" or overrides(params["model_class"], "compute_loss"):
            return False
        with suppress(TypeError):  # Its file could not hold the loss.
            loss = as_torch_object(build_loss(params))
            return isinstance(loss, Huber | nn.HuberLoss | nn.SmoothL1Loss)
        return False

    def _scaling(self, rows: Rows, moments: TargetMoments) -> Scaling | None:
        """Return each target's mean and scale, or None to leave `y` as it is."""
        params, (asked, loss) = self._settings(), self._asked_and_loss()
        if not asked:
            return None
        picked = np.arange(len(rows.y)) if rows.weight is None else rows.weight.nonzero()[0]
        counted, picked = rows.y[picked], picked[:: -(-len(picked) // _SAMPLE_ROWS)]
        sample = rows.take(picked)
        x = sample.x.stacked(len(picked)) if isinstance(sample.x, DatasetRows) else sample.x
        is_auto, is_very_far = asked == "auto", moments.distance(0).max() > _VERY_FAR
        if reason := self._why_unscalable(loss):
            if not is_auto:
                raise _unscalable(loss, reason)
            is_stuck = reason == _UNPLACED and moments.distance(0).max() > 5 * _VERY_FAR
            if is_stuck and np.abs(self._module_scores(x)).max() < _VERY_FAR:
                raise _too_far(moments, f"loss={loss!r} {reason}. Bring y near 1 yourself")
            return None
        is_custom, is_narrow = meaning_of(loss, None).kind is None, self._is_narrow()
        is_custom = is_custom and is_narrow
        if is_auto and is_custom and not aims_at_targets(loss, self._targets(sample.y)):
            return None
        wanted = not is_auto or moments.are_far()
        cls = params["model_class"]  # With these overrides, it works in the module's units.
        has_own_step = overrides(cls, "train_step")
        has_own_step |= overrides(cls, "test_step") and overrides(cls, "compute_loss")
        if self._fitted.default_network and is_auto and not has_own_step:
            by_error = loss == "mse" or is_custom or not is_narrow
            wanted = by_error or is_very_far or moves_with_targets(loss, *[self.n_outputs_] * 2)
        elif is_auto and wanted:
            scores = self._module_scores(x)
            scores = scores[:, : self.n_outputs_] if self._has_variances else scores
            wanted = not moments.are_given_by(scores, sample.y)
            if wanted and has_own_step:
                raise _too_far(
                    moments,
                    "a train_step of your own would get y standardised, which ruins a loss that "
                    "depends on where zero is. If yours does not, pass scale_target=True",
                )
        scaling = (moments.mean, moments.scale) if wanted else None
        if self._fitted.default_network or has_own_step:
            return scaling
        return self._within_bounds(x, counted, moments, scaling)

    def _within_bounds(
        self, x: Any, y: NDArray[Any], moments: TargetMoments, scaling: Scaling | None
    ) -> Scaling | None:
        """Return `scaling`, or another one that a bounded output can follow."""
        bounds, count = _scaling.bounds_of(self.model_.module, x, self._as_scores), self.n_outputs_
        if bounds is None or len(bounds[0]) != self._fitted.width:
            return scaling
        low, high = (one[:count] for one in bounds)
        if not (self._is_narrow() or self._has_variances):  # Quantiles of one target.
            low, high = bounds[0].min(keepdims=True), bounds[1].max(keepdims=True)
        asked, _ = self._asked_and_loss()
        options = [scaling] if scaling and asked != "auto" else []
        options += [_scaling.about_bound(moments, low, high)] if scaling else []
        for option in options or [(np.zeros(count), np.ones(count))]:
            if _scaling.is_reached(y, moments, option, low, high):
                return option
        if overrides(self._settings()["model_class"], "compute_loss"):  # It may have a link.
            return None
        raise ValueError(
            f"The module's output stays between {low.min():.3g} and {high.max():.3g}, as after a "
            f"sigmoid or a softplus, so it cannot reach y, which runs from {y.min():.3g} to "
            f"{y.max():.3g}. Remove the last activation, so that scale_target can standardise y, "
            "or bring y into that range yourself. To train all the same, pass scale_target=False."
        )

    def _asked_and_loss(self) -> tuple[Any, Any]:
        params = self._settings()
        return params["scale_target"], "mse" if params["loss"] is None else build_loss(params)

    def _is_narrow(self) -> bool:
        return self._fitted.width == self.n_outputs_

    def _module_scores(self, x: Any) -> NDArray[Any]:
        model = self.model_
        scaler, model.target_preprocessor = model.target_preprocessor, None
        try:
            with seeded(0, model.device):
                return self._as_scores(model.predict(x, verbose=0)).astype(np.float64)
        finally:
            model.target_preprocessor = scaler

    def _why_unscalable(self, loss: Any) -> str | None:
        width, count = self._fitted.width, self.n_outputs_
        if resolve_loss(loss).scale is not None or isinstance(loss, nn.PoissonNLLLoss):
            return _HAS_A_LINK
        if self._has_variances or width == count:
            return None
        is_placed = not (count > 1 or self._is_split or loss == "mse")
        return None if is_placed and moves_with_targets(loss, width, count) else _UNPLACED

    def _choose_loss(self, width: int, asked: Any) -> Any:
        loss = "mse" if asked is None else asked
        custom_step = overrides(self._settings()["model_class"], "compute_loss", "train_step")
        if width != self.n_outputs_ and not custom_step and not self._takes_more(loss, width):
            raise ValueError(
                f"module gives {width} outputs a sample, but y has {self.n_outputs_}. Give it one "
                "for each, or pass a class or function that takes n_outputs, or a loss that takes "
                "them all."
            )
        return loss

    def _update(self, params: dict[str, Any], changed: list[str]) -> None:
        is_scaled = self.target_mean_.any() or (self.target_scale_ != 1).any()
        is_new = is_scaled and any(name.partition("__")[0] == "loss" for name in changed)
        if is_new and (reason := self._why_unscalable(loss := self._asked_and_loss()[1])):
            raise _unscalable(loss, reason)
        super()._update(params, changed)

    def _takes_more(self, loss: Any, width: int) -> bool:
        if width < self.n_outputs_:
            return False
        if meaning_of(loss, None).kind is not None:
            try:
                moves_with_targets(loss, width, self.n_outputs_)
            except ValueError:  # It compares element by element.
                return False
        return True

    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return y.reshape(len(y), *self._output_shape) if self._output_shape else y


def _unscalable(loss: Any, reason: str) -> ValueError:
    return ValueError(
        f"loss={loss!r} {reason}, so it cannot train on standardised targets. Fit anew with "
        "scale_target=False."
    )


def _too_far(moments: TargetMoments, advice: str) -> ValueError:
    at = moments.distance(0).argmax()
    return ValueError(
        f"y has a mean of {moments.mean[at]:.3g} and a spread of {moments.scale[at]:.3g}, but the "
        f"module starts near 1 and may never get there, and {advice}. To train on y as it is, "
        "pass scale_target=False."
    )
