"""The losses of classes and masks. Those with Keras's names have its arguments and defaults."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_choice, check_number
from kerastorch.losses._arguments import loss_args
from kerastorch.losses._base import Term, mean_of, weighted_mean
from kerastorch.losses._keras_arguments import checked_share
from kerastorch.losses._loss import (
    EPSILON,
    MEAN,
    FormulaLoss,
    LinedUp,
    Loss,
    Reduction,
    Values,
    line_up,
)
from kerastorch.losses._spec import Kind, OutputSpec, Scale, align, as_rows, has_classes_last

TaskName = Literal["auto", "binary", "categorical"]


def log_probabilities(scores: Tensor, spec: OutputSpec) -> Tensor:
    if spec.scale == "probabilities":
        return scores.clamp(min=EPSILON).log()
    if spec.scale == "log_probabilities":
        return scores
    if has_classes_last(scores):
        return scores.movedim(1, -1).log_softmax(-1).movedim(-1, 1)
    return scores.log_softmax(1)


def as_distribution(target: Tensor, scores: Tensor) -> Tensor:
    if target.ndim == scores.ndim:
        return target
    return torch.zeros_like(scores).scatter(1, target.unsqueeze(1), 1.0)


def expected(values: Tensor, target: Tensor) -> Tensor:
    """Pick each position's value at its label, or average over its distribution."""
    if target.ndim == values.ndim:
        # A class that is masked to -inf must add 0, not NaN.
        return (torch.where(target > 0, values, 0) * target).sum(1)
    return values.gather(1, target.unsqueeze(1)).squeeze(1)


def cross_entropy(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    return -expected(log_probabilities(scores, spec), target)


def binary_cross_entropy(
    scores: Tensor, target: Tensor, spec: OutputSpec, reduction: str = "none"
) -> Tensor:
    if spec.scale == "probabilities":
        return F.binary_cross_entropy(scores, target, reduction=reduction)
    return F.binary_cross_entropy_with_logits(scores, target, reduction=reduction)


def _power(p: Tensor, exponent: float) -> Tensor:
    # For an exponent below 1, the gradient is infinite at 0.
    return p.clamp(min=torch.finfo(p.dtype).tiny).pow(exponent)


def categorical_focal(
    scores: Tensor, target: Tensor, spec: OutputSpec, gamma: float, alpha: Tensor | float
) -> Tensor:
    # A class that is masked to -inf would give the product below a NaN gradient.
    log_p = log_probabilities(scores, spec).clamp(min=torch.finfo(scores.dtype).min)
    values = _power(-log_p.expm1(), gamma) * log_p
    if isinstance(alpha, Tensor):  # One a class.
        return -expected(values * alpha, target)
    return -expected(values, target) * alpha


def binary_focal(
    scores: Tensor, target: Tensor, spec: OutputSpec, gamma: float, alpha: float | None
) -> Tensor:
    p = spec.probabilities(scores, "binary", "Focal")
    doubt = target * (1 - p) + (1 - target) * p
    values = _power(doubt, gamma) * binary_cross_entropy(scores, target, spec)
    return values if alpha is None else values * (target * alpha + (1 - target) * (1 - alpha))


@loss_args
class Hinge(FormulaLoss):
    """The hinge loss, which is the mean of `max(1 - y_true * y_pred, 0)`.

    `y_pred` holds raw scores. The targets are -1 and 1, and a target of 0 counts as -1.
    """

    _name, _kind, _scale, _by_element = "hinge", "binary", "margins", True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return F.relu(1 - torch.where(target > 0, scores, -scores))


@loss_args
class SquaredHinge(FormulaLoss):
    """The squared hinge loss, which is the mean of `max(1 - y_true * y_pred, 0) ** 2`.

    `y_pred` holds raw scores. The targets are -1 and 1, and a target of 0 counts as -1.
    """

    _name, _kind, _scale, _by_element = "squared_hinge", "binary", "margins", True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return F.relu(1 - torch.where(target > 0, scores, -scores)).square()


@loss_args
class CategoricalHinge(FormulaLoss):
    """The hinge loss for several classes, on raw scores.

    It is `max(1 + other - true, 0)`, where `true` is the score of the true class, and `other` is
    the highest score of another class, or 0 if that is higher. The targets are one-hot rows or
    class indices.
    """

    _name, _kind, _scale = "categorical_hinge", "categorical", "margins"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        target = as_distribution(target, scores)
        return F.relu(1 + ((1 - target) * scores).amax(1) - (target * scores).sum(1))


class _OfProbabilities(FormulaLoss):
    _kind: Kind | None = "categorical"
    from_logits: bool | None = False
    label_smoothing = 0.0

    @property
    def _scale(self) -> Scale:  # type: ignore[override]
        return "logits" if self.from_logits else "probabilities"

    def _lined_up(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float
    ) -> LinedUp:
        scores, target, kept = line_up(y_pred, y_true, spec)
        if amount := smoothing or self.label_smoothing:
            classes = scores.shape[1] if spec.kind == "categorical" else 2
            target = as_distribution(target, scores) * (1 - amount) + amount / classes
        return scores, target, kept


@loss_args
class KLDivergence(_OfProbabilities):
    """The Kullback-Leibler divergence, `sum(y_true * log(y_true / y_pred))` over the classes.

    Use it when the targets are distributions, as in distillation.
    """

    _smooths = True

    def __init__(
        self,
        reduction: Reduction = MEAN,
        name: str = "kl_divergence",
        dtype: Any = None,
        *,
        from_logits: bool = False,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.from_logits = bool(from_logits)

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        loss = cross_entropy(scores, target, spec)
        return loss + torch.xlogy(target, target).sum(1) if target.ndim == scores.ndim else loss


@loss_args
class CategoricalGeneralizedCrossEntropy(_OfProbabilities):
    """The generalized cross-entropy, a classification loss that is robust to wrong labels.

    It is `(1 - p ** q) / q`, where `p` is the predicted probability of the true class.

    Args:
        q: A number between 0 and 1. Near 0 the loss is the cross-entropy, and near 1 it is `1 - p`,
            which wrong labels affect least.
    """

    def __init__(
        self,
        q: float = 0.5,
        reduction: Reduction = MEAN,
        name: str = "categorical_generalized_cross_entropy",
        dtype: Any = None,
        *,
        from_logits: bool = False,
    ) -> None:
        super().__init__(reduction, name, dtype)
        check_number("q", q, positive=True, below=1)
        self.q, self.from_logits = q, bool(from_logits)

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        p = expected(scores.softmax(1) if self.from_logits else scores, target)
        return (1 - _power(p, self.q)) / self.q


class _Crossentropy(_OfProbabilities):
    _smooths = True

    def _configure(self, from_logits: bool, label_smoothing: float, axis: int) -> None:
        self.from_logits, self.axis = bool(from_logits), axis
        self.label_smoothing = checked_share("label_smoothing", label_smoothing)

    def _lined_up(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float
    ) -> LinedUp:
        scores, target, kept = super()._lined_up(y_pred, y_true, spec, smoothing)
        clips = spec.scale == "probabilities" and self._as_keras
        return self._clipped(scores) if clips else scores, target, kept

    def _clipped(self, p: Tensor) -> Tensor:
        if self._kind == "categorical":
            p = p / p.sum(1, keepdim=True).clamp(min=EPSILON)
        return p.clamp(EPSILON, 1 - EPSILON)


class _CategoricalCrossentropy(_Crossentropy):
    _formula = staticmethod(cross_entropy)

    def _fused(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float
    ) -> Term | None:
        scores, labels = spec.classes(y_pred, y_true)
        smoothing = smoothing or self.label_smoothing
        if labels.ndim == scores.ndim:
            return None
        scores, labels = as_rows(scores, labels)
        options: dict[str, Any] = {}
        if spec.may_ignore:
            options = {"ignore_index": spec.ignore_index, "reduction": "sum"}
        if spec.scale == "logits":
            value = F.cross_entropy(scores, labels, label_smoothing=smoothing, **options)
        elif spec.scale == "log_probabilities" and not smoothing:
            value = F.nll_loss(scores, labels, **options)
        elif spec.scale == "probabilities" and self._as_keras and not smoothing:
            value = F.nll_loss(self._clipped(scores).log(), labels, **options)
        else:
            return None
        if spec.may_ignore:
            return mean_of(value, (labels != spec.ignore_index).sum())
        return Term(value, labels.numel())


@loss_args
class CategoricalCrossentropy(_CategoricalCrossentropy):
    """The cross-entropy for several classes, with one-hot or soft targets.

    It also accepts class indices. A target row that is all zeros is padding, and is left out.

    Example:
        >>> from kerastorch.losses import CategoricalCrossentropy
        >>> round(CategoricalCrossentropy()([[0, 1]], [[0.5, 0.5]]).item(), 4)
        0.6931
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = MEAN,
        name: str = "categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)


@loss_args
class SparseCategoricalCrossentropy(_CategoricalCrossentropy):
    """The cross-entropy for several classes, with class indices as the targets.

    Example:
        >>> from kerastorch.losses import SparseCategoricalCrossentropy
        >>> loss = SparseCategoricalCrossentropy(from_logits=True)
        >>> round(loss([1], [[2.0, 2.0]]).item(), 4)
        0.6931
    """

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: Reduction = MEAN,
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)
        self.ignore_class = ignore_class


@loss_args
class BinaryCrossentropy(_Crossentropy):
    """The cross-entropy for binary and multi-label targets, which lie between 0 and 1.

    Args:
        label_smoothing: A number from 0 to 1. Each target moves that fraction of the way to 0.5.
        axis: The axis over which a sample's labels are averaged, before the reduction.

    Example:
        >>> from kerastorch.losses import BinaryCrossentropy
        >>> round(BinaryCrossentropy(from_logits=True)([[1.0]], [[0.0]]).item(), 4)
        0.6931
    """

    _kind, _by_element = "binary", True
    _formula = staticmethod(binary_cross_entropy)

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = MEAN,
        name: str = "binary_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)

    def _fused(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float) -> Term:
        scores, target, kept = self._lined_up(y_pred, y_true, spec, smoothing)
        if kept is None and not smoothing and (self._as_keras or spec.scale == "logits"):
            return Term(binary_cross_entropy(scores, target, spec, "mean"), scores.numel())
        return weighted_mean(binary_cross_entropy(scores, target, spec), None, kept)


@loss_args
class BinaryFocalCrossentropy(_Crossentropy):
    """The focal loss for binary and multi-label targets, which concentrates on hard samples.

    It is `BinaryCrossentropy` times `(1 - p) ** gamma`, where `p` is the predicted probability of
    the true answer.

    Args:
        apply_class_balancing: Whether to weight the two answers by `alpha`.
        alpha: The weight of the positives. The negatives get `1 - alpha`. Setting it without
            `apply_class_balancing=True` is an error.
        label_smoothing: A number from 0 to 1. Each target moves that fraction of the way to 0.5.
        axis: The axis over which a sample's labels are averaged, before the reduction.
    """

    _kind, _by_element = "binary", True

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = MEAN,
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

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        alpha = self.alpha if self.apply_class_balancing else None
        return binary_focal(scores, target, spec, self.gamma, alpha)


class _CategoricalFocal(_Crossentropy):
    def _focus(self, alpha: Any, gamma: float) -> None:
        check_number("gamma", gamma)
        self.gamma, self.alpha = gamma, torch.as_tensor(alpha, dtype=torch.float64).tolist()
        self.register_buffer("_alphas", torch.tensor(self.alpha), persistent=False)

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if isinstance(self.alpha, float):
            return categorical_focal(scores, target, spec, self.gamma, self.alpha)
        if len(self.alpha) != scores.shape[1]:
            raise ValueError(
                f"alpha has {len(self.alpha)} entries, but the output has {scores.shape[1]} "
                "classes. Pass one number, or one a class."
            )
        alpha = self.get_buffer("_alphas").to(scores).reshape(-1, *[1] * (scores.ndim - 2))
        return categorical_focal(scores, target, spec, self.gamma, alpha)


@loss_args
class CategoricalFocalCrossentropy(_CategoricalFocal):
    """The focal loss for several classes, with one-hot targets.

    It is `CategoricalCrossentropy` times `alpha * (1 - p) ** gamma`, where `p` is the predicted
    probability of the true class. So it concentrates on hard samples.

    Args:
        alpha: A factor on the whole loss, or a list with a weight for each class.
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: Reduction = MEAN,
        name: str = "categorical_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, label_smoothing, axis)
        self._focus(alpha, gamma)


@loss_args
class SparseCategoricalFocalCrossentropy(_CategoricalFocal):
    """The focal loss for several classes, with class indices as the targets.

    It has the formula of `CategoricalFocalCrossentropy`.

    Args:
        alpha: A factor on the whole loss, or a list with a weight for each class.
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        ignore_class: int | None = None,
        axis: int = -1,
        reduction: Reduction = MEAN,
        name: str = "sparse_categorical_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(from_logits, 0.0, axis)
        self._focus(alpha, gamma)
        self.ignore_class = ignore_class


class _OfEitherKind(_OfProbabilities):
    """A loss of binary and categorical targets alike."""

    from_logits = None  # In `compile`, logits unless that says otherwise.
    _as_keras = False

    def _configure(self, task: TaskName, from_logits: bool | None) -> None:
        check_choice("task", task, ["auto", "binary", "categorical"])
        check_choice("from_logits", from_logits, [None, True, False])
        self.task, self.from_logits = task, from_logits

    @property
    def _kind(self) -> Kind | None:  # type: ignore[override]
        return None if self.task == "auto" else self.task

    def _lined_up(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float
    ) -> LinedUp:
        if spec.kind is None:
            spec.kind = self._guess_kind(y_pred, y_true, spec)
        return super()._lined_up(y_pred, y_true, spec, smoothing)

    def _guess_kind(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
        return spec.kind_for(y_pred, y_true, type(self).__name__)


@loss_args
class Focal(_OfEitherKind):
    """The focal loss on logits, for binary or multi-class targets. The string is "focal".

    It is the cross-entropy times `(1 - p) ** gamma`, where `p` is the predicted probability of the
    true class. So it concentrates on hard samples, which helps when classes are imbalanced.

    Args:
        alpha: For binary targets, the weight of the positives, with `1 - alpha` for the negatives.
            For multi-class targets it is a factor on the whole loss, as in Keras.
        task: "binary", "categorical" or "auto". "auto" is binary for a single output, and
            categorical for class indices. For multi-label or one-hot targets you must say which.
        from_logits: Whether `y_pred` holds logits. `None` means that it does, unless `compile` has
            `from_logits=False`.

    Example:
        >>> from kerastorch.losses import Focal
        >>> round(Focal(gamma=2)([0], [[0.0, 0.0]]).item(), 4)  # ln 2 / 4
        0.1733
    """

    _smooths = True

    def __init__(
        self,
        gamma: float = 2.0,
        alpha: float | None = None,
        task: TaskName = "auto",
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__()
        self._configure(task, from_logits)
        check_number("gamma", gamma)
        if alpha is not None:
            check_number("alpha", alpha, below=1)
        self.gamma, self.alpha = gamma, alpha

    @property
    def _scale(self) -> Scale:  # type: ignore[override]
        return "logits" if self.from_logits in (None, True) else "probabilities"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if spec.kind == "categorical":
            return categorical_focal(scores, target, spec, self.gamma, self.alpha or 1)
        return binary_focal(scores, target, spec, self.gamma, self.alpha)


@loss_args
class Dice(_OfEitherKind):
    """The Dice loss for segmentation, computed for each sample.

    It is `1 - (2 * sum(p * y_true) + smooth) / (sum(p) + sum(y_true) + smooth)`, where `p` is the
    predicted probability. Keras's Dice computes one ratio for the whole batch, as `Tversky()`
    does here.

    Args:
        smooth: A small number that keeps the ratio defined for an empty mask.
        task: "binary" turns logits into probabilities with a sigmoid. "categorical" uses a softmax,
            and averages the loss over the classes. "auto" is binary for a target of the output's
            size, and categorical for class indices.
        from_logits: Whether `y_pred` holds logits. With `None`, a direct call takes probabilities,
            and `compile` takes logits unless it has `from_logits=False`.
        axis: The axes to sum over. By default they are all the positions of one sample.

    Example:
        >>> from kerastorch.losses import Dice
        >>> round(Dice()([[1, 1, 1, 1]], [[0.5, 0.5, 0.5, 0.5]]).item(), 4)
        0.3333
    """

    axis: Any = None

    def __init__(
        self,
        smooth: float = 1e-7,
        task: TaskName = "auto",
        *,
        from_logits: bool | None = None,
        axis: int | Sequence[int] | None = None,
        reduction: Reduction = MEAN,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self._configure(task, from_logits)
        check_number("smooth", smooth)
        self.smooth, self.axis = smooth, axis

    @property
    def _per_sample(self) -> bool:  # type: ignore[override]
        return self.axis is None or 0 not in torch.tensor(self.axis).flatten().tolist()

    def _guess_kind(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
        return "binary" if y_pred.numel() == y_true.numel() else "categorical"

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        scores, target, kept = self._lined_up(y_pred, y_true, spec, smoothing)
        assert spec.kind is not None
        p = spec.probabilities(scores, spec.kind, "Dice")
        groups = 1
        if spec.kind == "categorical":
            target, groups = as_distribution(target, scores), scores.shape[1]
            kept = None if kept is None else kept.unsqueeze(1)
        if kept is not None:
            p, target = p * kept, target * kept
        if self.axis is None:
            kept = None if kept is None else kept.reshape(len(p), -1).any(1)
            p, target = p.reshape(len(p), groups, -1), target.reshape(len(p), groups, -1)
            return 1 - self._ratio(p, target, 2).mean(1), kept
        place = spec.known_axis(p) if spec.kind == "categorical" else None
        if kept is not None:
            kept = kept.expand_as(p)
            kept = (kept if place is None else kept.movedim(1, place)).sum(self.axis) > 0
        if place is not None:  # The axes are those of the module's output.
            p, target = p.movedim(1, place), target.movedim(1, place)
        return 1 - self._ratio(p, target, self.axis), kept

    def _ratio(self, p: Tensor, target: Tensor, axis: Any) -> Tensor:
        sizes = (p + target).sum(axis) + self.smooth
        return (2 * (p * target).sum(axis) + self.smooth) / sizes.clamp(min=1e-12)


@loss_args
class Tversky(_OfProbabilities):
    """The Tversky loss, a Dice loss with separate weights for the two kinds of error.

    It is `1 - TP / (TP + alpha * FP + beta * FN)`, where the true positives, false positives and
    false negatives are sums of probabilities. With the defaults it is Keras's Dice.

    Args:
        alpha: The weight of the false positives.
        beta: The weight of the false negatives.
        axis: The axes to sum over. `None` sums over the whole batch, as in Keras, so the loss then
            depends on the batch size.
        from_logits: Whether `y_pred` holds logits, to which a sigmoid is applied. By default it
            holds probabilities, in `compile` too.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: Reduction = MEAN,
        name: str = "tversky",
        axis: int | Sequence[int] | None = None,
        dtype: Any = None,
        *,
        from_logits: bool = False,
    ) -> None:
        super().__init__(reduction, name, dtype)
        check_number("alpha", alpha)
        check_number("beta", beta)
        self.alpha, self.beta, self.from_logits = alpha, beta, bool(from_logits)
        self.axis: Any = axis
        self._per_sample = axis is not None

    @property
    def _kind(self) -> Kind | None:  # type: ignore[override]
        return "binary" if self.from_logits else None  # Probabilities may be a softmax's.

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        p, target, kept = line_up(y_pred, y_true, replace(spec, kind="binary"))
        p = p.sigmoid() if self.from_logits else p
        p = p if kept is None else p * kept
        hits, predicted, true = (one.sum(self.axis) for one in (p * target, p, target))
        errors = self.alpha * (predicted - hits) + self.beta * (true - hits)
        return 1 - hits / (hits + errors + EPSILON), None


@loss_args
class Circle(Loss):
    """The circle loss for metric learning, which pulls embeddings with the same label together.

    `y_pred` holds L2-normalized embeddings of shape `(batch, size)`, and `y_true` holds a label for
    each. The pairs are formed within a batch, so the loss depends on which samples share one. A
    sample is left out unless its batch has both a positive and a negative for it.

    Args:
        gamma: The scale of the similarities. The higher it is, the more the hardest pairs count.
        margin: The relaxation margin. Positive pairs should have a cosine similarity above
            `1 - margin`, and negative pairs one below `margin`.
        remove_diagonal: Whether to leave out the pair of each sample with itself.
    """

    _per_sample = False

    def __init__(
        self,
        gamma: float = 80.0,
        margin: float = 0.4,
        remove_diagonal: bool = True,
        reduction: Reduction = MEAN,
        name: str = "circle",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        check_number("gamma", gamma, positive=True)
        check_number("margin", margin)
        self.gamma, self.margin, self.remove_diagonal = gamma, margin, remove_diagonal

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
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
