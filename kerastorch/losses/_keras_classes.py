"""Keras's loss classes, with its arguments and defaults, over our own formulas."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_number
from kerastorch.losses import _named as formulas
from kerastorch.losses._keras import Loss, Values
from kerastorch.losses._keras_arguments import checked_share
from kerastorch.losses._named import EPSILON, expected, line_up, smoothed
from kerastorch.losses._objects import binary_focal, categorical_focal
from kerastorch.losses._spec import Kind, OutputSpec, align

Reduction = str | None
_MEAN = "sum_over_batch_size"


class _Formula(Loss):
    _kind: Kind = "regression"
    _by_element = True
    _name: str

    def __init__(self, reduction: Reduction = _MEAN, name: str | None = None, dtype: Any = None):
        super().__init__(name or self._name, reduction, dtype)

    def _values(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Values:
        scores, target, kept = line_up(y_pred, y_true, spec)
        return self._formula(scores, target, spec), kept

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec, /) -> Tensor:
        raise NotImplementedError


class MeanSquaredError(_Formula):
    """The mean of `(y_true - y_pred) ** 2`."""

    _name = "mean_squared_error"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return F.mse_loss(scores, target, reduction="none")


class MeanAbsoluteError(_Formula):
    """The mean of `abs(y_true - y_pred)`."""

    _name = "mean_absolute_error"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return F.l1_loss(scores, target, reduction="none")


class MeanAbsolutePercentageError(_Formula):
    """The mean absolute error, in percent of the target."""

    _name = "mean_absolute_percentage_error"
    _formula = staticmethod(formulas.percentage_error)


class MeanSquaredLogarithmicError(_Formula):
    """The mean squared error of `log(1 + value)`."""

    _name = "mean_squared_logarithmic_error"
    _formula = staticmethod(formulas.squared_log_error)


class LogCosh(_Formula):
    """The mean of `log(cosh(y_pred - y_true))`."""

    _name = "log_cosh"
    _formula = staticmethod(formulas.log_cosh)


class Poisson(_Formula):
    """The Poisson loss of an output that is a rate. The name "poisson" takes its log instead."""

    _name = "poisson"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return scores - target * (scores + EPSILON).log()


class Huber(_Formula):
    """Quadratic for errors up to `delta`, and linear beyond."""

    def __init__(
        self,
        delta: float = 1.0,
        reduction: Reduction = _MEAN,
        name: str = "huber_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        check_number("delta", delta, positive=True)
        self.delta = delta

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return F.huber_loss(scores, target, reduction="none", delta=self.delta)


class CosineSimilarity(_Formula):
    """Minus the cosine of the angle between output and target."""

    _by_element = False

    def __init__(
        self,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "cosine_similarity",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.axis = axis

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if scores.ndim == 1 and spec.class_axis is None and not spec.keras:  # A call on one vector.
            return -torch.cosine_similarity(scores, target, dim=0)
        return -replace(spec, class_axis=self.axis).cosines(scores, target)


class Hinge(_Formula):
    """`max(1 - y_true * y_pred, 0)`, for targets of -1 and 1, or of 0 and 1."""

    _name, _kind, _scale = "hinge", "binary", "margins"
    _formula = staticmethod(formulas.hinge)


class SquaredHinge(_Formula):
    """The square of `Hinge`."""

    _name, _kind, _scale = "squared_hinge", "binary", "margins"
    _formula = staticmethod(formulas.squared_hinge)


class CategoricalHinge(_Formula):
    """How far the true class's score is from leading all others by 1."""

    _name, _kind, _scale, _by_element = "categorical_hinge", "categorical", "margins", False
    _formula = staticmethod(formulas.categorical_hinge)


class KLDivergence(_Formula):
    """The Kullback-Leibler divergence of an output of probabilities from the target."""

    _name, _kind, _scale, _by_element = "kl_divergence", "categorical", "probabilities", False
    _formula = staticmethod(formulas.kl_divergence)


class CategoricalGeneralizedCrossEntropy(_Formula):
    """`(1 - p ** q) / q` of the true class's probability, which wrong labels disturb less."""

    _kind, _scale, _by_element = "categorical", "probabilities", False

    def __init__(
        self,
        q: float = 0.5,
        reduction: Reduction = _MEAN,
        name: str = "categorical_generalized_cross_entropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        check_number("q", q, positive=True, below=1)
        self.q = q

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        # The power's gradient is infinite at 0.
        p = expected(scores, target).clamp(min=torch.finfo(scores.dtype).tiny)
        return (1 - p.pow(self.q)) / self.q


class _Crossentropy(_Formula):
    _kind: Kind = "categorical"
    _by_element = False

    def _configure(self, from_logits: bool, label_smoothing: float, axis: int) -> None:
        self.from_logits, self.axis = bool(from_logits), axis
        self.label_smoothing = checked_share("label_smoothing", label_smoothing)

    @property
    def _scale(self) -> Any:  # type: ignore[override]
        return "logits" if self.from_logits else "probabilities"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if spec.scale == "probabilities":
            if self._kind == "categorical":
                scores = scores / scores.sum(1, keepdim=True).clamp(min=EPSILON)
            scores = scores.clamp(EPSILON, 1 - EPSILON)
        return self._entropy(scores, smoothed(target, scores, spec, self.label_smoothing), spec)

    def _entropy(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return formulas.cross_entropy(scores, target, spec)


class CategoricalCrossentropy(_Crossentropy):
    """Cross-entropy against one-hot or soft rows. It takes probabilities unless `from_logits`.

    Example:
        >>> round(CategoricalCrossentropy()([[0, 1]], [[0.5, 0.5]]).item(), 4)
        0.6931
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)


class SparseCategoricalCrossentropy(_Crossentropy):
    """Cross-entropy against class indices. It takes probabilities unless `from_logits`."""

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: Reduction = _MEAN,
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)
        self.ignore_class = ignore_class


class BinaryCrossentropy(_Crossentropy):
    """Cross-entropy of each yes or no. It takes probabilities unless `from_logits`."""

    _kind, _by_element = "binary", True
    _entropy = staticmethod(formulas.binary_cross_entropy)

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "binary_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)


class BinaryFocalCrossentropy(_Crossentropy):
    """`BinaryCrossentropy` times `(1 - p) ** gamma`. `alpha` needs `apply_class_balancing`."""

    _kind, _by_element = "binary", True

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "binary_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)
        check_number("gamma", gamma)
        if alpha != 0.25 and not apply_class_balancing:
            raise ValueError(f"alpha={alpha} would have no effect. Add apply_class_balancing=True.")
        self.apply_class_balancing, self.gamma = apply_class_balancing, gamma
        self.alpha = checked_share("alpha", alpha)

    def _entropy(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        alpha = self.alpha if self.apply_class_balancing else None
        return binary_focal(scores, target, spec, self.gamma, alpha)


class _CategoricalFocal(_Crossentropy):
    def _focus(self, alpha: Any, gamma: float) -> None:
        check_number("gamma", gamma)
        self.gamma, self.alpha = gamma, torch.as_tensor(alpha, dtype=torch.float64).tolist()
        self.register_buffer("_alphas", torch.tensor(self.alpha), persistent=False)

    def _entropy(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if isinstance(self.alpha, float):
            return categorical_focal(scores, target, spec, self.gamma, self.alpha)
        if len(self.alpha) != scores.shape[1]:
            raise ValueError(
                f"alpha has {len(self.alpha)} entries, but the output has {scores.shape[1]} "
                "classes. Pass one number, or one a class."
            )
        alpha = self.get_buffer("_alphas").to(scores).reshape(-1, *[1] * (scores.ndim - 2))
        return categorical_focal(scores, target, spec, self.gamma, alpha)


class CategoricalFocalCrossentropy(_CategoricalFocal):
    """`CategoricalCrossentropy` times `alpha * (1 - p) ** gamma`. `alpha` may be one a class."""

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "categorical_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)
        self._focus(alpha, gamma)


class SparseCategoricalFocalCrossentropy(_CategoricalFocal):
    """`CategoricalFocalCrossentropy` against class indices."""

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
        reduction: Reduction = _MEAN,
        name: str = "sparse_categorical_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, 0.0, axis)
        self._focus(alpha, gamma)
        self.ignore_class = ignore_class


class Tversky(Loss):
    """A Dice loss of probabilities that weighs false alarms by `alpha` and misses by `beta`.

    It sums over `axis`. As in Keras, None is the whole batch, so the batch size then matters.
    """

    _scale = "probabilities"

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: Reduction = _MEAN,
        name: str = "tversky",
        axis: int | Sequence[int] | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        check_number("alpha", alpha)
        check_number("beta", beta)
        self.alpha, self.beta = alpha, beta
        self.axis: Any = axis
        self._per_sample = axis is not None

    def _values(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Values:
        p, target, kept = line_up(y_pred, y_true, replace(spec, kind="binary"))
        p = p if kept is None else p * kept
        hits, predicted, true = (one.sum(self.axis) for one in (p * target, p, target))
        errors = self.alpha * (predicted - hits) + self.beta * (true - hits)
        return 1 - hits / (hits + errors + EPSILON), None


class CTC(Loss):
    """Connectionist temporal classification of logits `(N, T, C)`. Label 0 is blank and padding."""

    def __init__(self, reduction: Reduction = _MEAN, name: str = "ctc", dtype: Any = None) -> None:
        super().__init__(name, reduction, dtype)

    def _values(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Values:
        if y_pred.ndim != 3 or y_true.ndim != 2:
            raise ValueError(
                "CTC takes logits of shape (N, T, classes) and labels of shape (N, length), but "
                f"got {tuple(y_pred.shape)} and {tuple(y_true.shape)}."
            )
        # Torch's kernel reads outside the logits for a label that they lack.
        labels, (rows, steps, classes) = y_true.long().cpu(), y_pred.shape
        labels = labels.masked_fill(labels == spec.ignore_index, 0)
        if len(bad := labels[(labels < 0) | (labels >= classes)]):
            raise ValueError(
                f"The targets hold the label {bad[0]}, but the module gives {classes} scores a "
                f"step. Number the labels from 1 to {classes - 1}, and pad with 0."
            )
        log_p, lengths = y_pred.log_softmax(2).transpose(0, 1), (labels != 0).sum(1).tolist()
        labels = labels.to(y_pred.device)
        return F.ctc_loss(log_p, labels, [steps] * rows, lengths, reduction="none"), None  # type: ignore[arg-type]


class Circle(Loss):
    """Draws the unit embeddings of one label together, and others apart, within each batch."""

    _per_sample = False

    def __init__(
        self,
        gamma: float = 80.0,
        margin: float = 0.4,
        remove_diagonal: bool = True,
        reduction: Reduction = _MEAN,
        name: str = "circle",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        check_number("gamma", gamma, positive=True)
        check_number("margin", margin)
        self.gamma, self.margin, self.remove_diagonal = gamma, margin, remove_diagonal

    def _values(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Values:
        labels = align(y_pred[:, 0], y_true)
        distance, margin = F.relu(1 - y_pred @ y_pred.T), self.margin
        same = labels[:, None] == labels
        alike = same & ~torch.diag(same[0] | True) if self.remove_diagonal else same
        pulls = self.gamma * (distance + margin) * (distance - margin)
        pushes = self.gamma * F.relu(1 + margin - distance) * (1 - margin - distance)
        kept = alike.any(1) & (~same).any(1)
        # A row with no pair gets finite values, or its gradient would be NaN.
        pull, push = (
            values.masked_fill(~pairs & kept[:, None], -torch.inf).logsumexp(1)
            for values, pairs in ((pulls, alike), (pushes, ~same))
        )
        return F.softplus(pull + push), kept
