"""What a module's output means, and how it lines up with a target."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from kerastorch._base.docstrings import SharedArgs

Kind = Literal["categorical", "binary", "regression"]
Scale = Literal["logits", "log_probabilities", "probabilities", "margins", "log_rates"]

_batch_args = SharedArgs(
    """
    y_pred: The module's output for one batch.
    y_true: The targets of that batch.
    target: The targets of one batch.
    user: The name of the loss or metric that is asking, for error messages.
    """
)


def align(y_pred: Tensor, y_true: Tensor) -> Tensor:
    """Return the target in the output's shape, refusing anything that would broadcast."""
    if y_pred.shape == y_true.shape:
        return y_true
    if differ_by_a_column(y_pred, y_true):
        return y_true.reshape(y_pred.shape)
    raise ValueError(
        f"The output has shape {tuple(y_pred.shape)} and the target {tuple(y_true.shape)}, but "
        "this loss or metric compares them element by element, so they must match. Give the last "
        "layer one output for each target value, or use 'cross_entropy' for class labels."
    )


def differ_by_a_column(y_pred: Any, y_true: Any) -> bool:
    """Say whether these are tensors like `(N,)` and `(N, 1)`, or `(N, H, W)` and `(N, 1, H, W)`."""
    if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
        return False
    longer, shorter = (y_pred, y_true) if y_pred.ndim > y_true.ndim else (y_true, y_pred)
    shape = tuple(shorter.shape)
    return tuple(longer.shape) in ((*shape, 1), (*shape[:1], 1, *shape[1:]))


def spread(weight: Tensor, values: Tensor) -> Tensor:
    """Return sample weights in the shape of `values`, matching axes from the left."""
    while weight.ndim > values.ndim and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if weight.shape != values.shape[: weight.ndim]:
        raise ValueError(
            f"sample_weight has shape {tuple(weight.shape)}, but the values that it weighs have "
            f"shape {tuple(values.shape)}. Pass one weight a sample, or one a position."
        )
    weight = weight.reshape((*weight.shape, *[1] * (values.ndim - weight.ndim)))
    return weight.expand(values.shape)


@dataclass  # With slots, a field that an older pickle lacks would have no default.
class OutputSpec:
    """What a module's output means, as `output_spec` returns it.

    The loss and the arguments of `compile` decide this, never the output's values. Most code needs
    only `kind`, `scale` and `values`. The other methods are those with which the built-in losses
    and metrics match an output to its targets.

    Attributes:
        kind: "categorical", "binary" or "regression", or `None` if the loss does not say.
        scale: "logits", "log_probabilities", "probabilities", "margins" or "log_rates", or `None`
            if the loss does not say. A regression output has "probabilities", because an estimate
            of targets that are 0 or 1 is one.
        class_axis: The axis of the classes, if it was given.
        ignore_index: The label that marks padding.
        found_axis: The axis of the classes, as an earlier batch showed it.
        may_ignore: Whether the targets may contain `ignore_index`.
        targets_checked: Whether the range of the targets has been checked already.
        keras: Whether the classes are on the last axis when axis 1 would fit too, as in Keras.
        quantiles: The quantiles on the output's last axis, if there are several.
        skips_nan: Whether a target of NaN is missing, and is left out.
    """

    kind: Kind | None = None
    scale: Scale | None = None
    class_axis: int | None = None
    ignore_index: int = -100
    found_axis: int | None = None  # From an earlier batch, since a later one may have T == C.
    may_ignore: bool = True  # False once all targets are known to be free of ignore_index.
    targets_checked: bool = False
    # The loss or metric has one of Keras's names, so classes are last where two axes fit.
    keras: bool = False
    quantiles: tuple[float, ...] = ()  # Where the last axis has a column for each of several.
    skips_nan: bool = False  # A target of NaN is missing, and does not count.

    @_batch_args
    def classes(self, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores, with the classes on axis 1, and the targets to match.

        The targets are class indices without that axis, or floats in the shape of the scores.
        """
        if self.skips_nan and (known := self.known(y_true)) is not None:
            if y_true.shape == y_pred.shape:  # An empty row is padding.
                y_true = y_true.where(known.all(self._axis(y_pred, y_true.nan_to_num()), True), 0)
            else:
                y_true = y_true.where(known, self.ignore_index)
        if y_pred.ndim == 2 and y_true.ndim == 1 and y_pred.shape[1] > 1:
            return y_pred, y_true if y_true.dtype is torch.int64 else y_true.long()
        axis = self._axis(y_pred, y_true)
        if y_true.shape == y_pred.shape:
            return y_pred.movedim(axis, 1), y_true.movedim(axis, 1).to(y_pred.dtype)
        labels = y_true.squeeze(axis) if y_true.ndim == y_pred.ndim else y_true
        return y_pred.movedim(axis, 1), labels.long()

    @_batch_args
    def labels(self, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the scores, the class indices, and a mask of those that count or `None`."""
        scores, target = self.classes(y_pred, y_true)
        if target.ndim == scores.ndim:
            return scores, target.argmax(1), self.kept_rows(target)
        kept = self.kept(target)
        if self._must_check("categorical"):
            values = target if kept is None else target[kept]
            if len(bad := values[(values < 0) | (values >= scores.shape[1])]):
                raise ValueError(
                    f"The targets hold the label {bad[0]}, but the module gives {scores.shape[1]} "
                    "scores, so a metric would count it as wrong. Number the classes from 0, or "
                    f"pass ignore_index={bad[0]} if it is padding."
                )
            self.targets_checked = True
        return scores, target, kept

    def _must_check(self, kind: Kind) -> bool:
        # Such a loss checks its own targets. Here one batch must do: reading makes a GPU wait.
        return self.kind != kind and not torch.compiler.is_compiling() and not self.targets_checked

    @_batch_args
    def flags(self, y_pred: Tensor, y_true: Tensor, user: str) -> tuple[Tensor, Tensor | None]:
        """Return which binary targets are positive, and a mask of those that count or `None`."""
        target = align(y_pred, y_true)
        kept = self.kept_flags(target)
        if self._must_check("binary"):
            values = (target if kept is None else target[kept]).float()
            bad = values[(values > 1) | (values < (0 if self.kind == "regression" else -1))]
            if len(bad):
                raise ValueError(
                    f"{user} takes a single output for a choice between the labels 0 and 1, but "
                    f"the targets hold {bad[0]:g}. For regression, use 'mae', 'rmse' or 'r2'."
                )
            self.targets_checked = True
        return target > (0.5 if target.is_floating_point() else 0), kept

    @_batch_args
    def kept_rows(self, target: Tensor) -> Tensor:
        """Return a mask of the one-hot targets that are neither all zero nor the ignored class."""
        kept = target.sum(1) > 0
        if 0 <= self.ignore_index < target.shape[1]:
            return kept & (target[:, self.ignore_index] < 1)
        return kept

    @_batch_args
    def kept_flags(self, target: Tensor) -> Tensor | None:
        """Return a mask of the binary targets that count, or `None` if all do."""
        # Where 0 pads another output's tokens, it is still one of a binary output's two answers.
        return self.known(target) if self.ignore_index in (0, 1) else self.kept(target)

    @_batch_args
    def kept_values(self, target: Tensor) -> Tensor | None:
        """Return a mask of the targets that count in a distance, or `None` if all do.

        In regression, -100 is an ordinary value.
        """
        return self.kept_flags(target) if self.kind == "binary" else self.known(target)

    @_batch_args
    def can_miss(self, target: Any) -> bool:
        """Return whether `target` could hold a NaN that stands for a missing value."""
        is_tensor = self.skips_nan and isinstance(target, Tensor) and target.ndim > 0
        return is_tensor and (target.is_floating_point() or target.is_complex())

    @_batch_args
    def known(self, target: Tensor) -> Tensor | None:
        """Return a mask of the targets that are not missing, or `None` if none can be missing."""
        return ~target.isnan() if self.skips_nan and self.can_miss(target) else None

    @_batch_args
    def without_missing(self, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Return the output and the targets with 0 where a target is missing, and `known`.

        Masking only the loss would not be enough, because its gradient would be 0 times NaN.
        """
        if not self.skips_nan or (known := self.known(y_true)) is None:
            return y_pred, y_true, None
        return y_pred.where(known, 0), y_true.where(known, 0), known

    @_batch_args
    def kept(self, target: Tensor) -> Tensor | None:
        """Return a mask of the targets that are neither ignored nor missing, or `None` for all."""
        if self.skips_nan and (known := self.known(target)) is not None:
            return known & (target != self.ignore_index)
        if not self.may_ignore or target.dtype is torch.bool:
            return None
        if target.dtype is torch.uint8 and self.ignore_index < 0:
            return None  # -100 would wrap round to the label 156.
        return target != self.ignore_index

    @_batch_args
    def kind_for(self, y_pred: Tensor, y_true: Tensor, user: str) -> Kind:
        """Return "binary" or "categorical", going by the shapes if the loss does not say."""
        if self.kind in ("categorical", "binary"):
            return self.kind
        if y_pred.numel() != y_true.numel():
            return "categorical"
        if y_pred.ndim == 1 or y_pred.shape[1] == 1:
            return "binary"
        raise ValueError(
            f"{user} cannot tell whether a target of shape {tuple(y_true.shape)} is one-hot or "
            "multi-label, since the loss does not say. Pass class indices, or use a name that "
            "says which, such as 'categorical_accuracy' or 'binary_focal_crossentropy'."
        )

    @_batch_args
    def probabilities(self, y_pred: Tensor, kind: Kind, user: str) -> Tensor:
        """Return the output as probabilities.

        Args:
            y_pred: The module's output, with any classes on axis 1.
            kind: "categorical" applies a softmax to logits, and "binary" a sigmoid.
        """
        if self.scale == "probabilities":
            return y_pred
        if self.scale in ("logits", "log_probabilities"):
            return y_pred.softmax(1) if kind == "categorical" else y_pred.sigmoid()
        raise self.scale_unknown(user)

    @_batch_args
    def scale_unknown(self, user: str) -> ValueError:
        """Return the error to raise when probabilities are needed and `scale` is not known."""
        return ValueError(
            f"{user} needs probabilities, but the loss does not say whether the module gives "
            "logits or probabilities. Pass from_logits=True or from_logits=False to compile()."
        )

    @_batch_args
    def values(self, y_pred: Tensor) -> Tensor:
        """Return the output on the scale of the targets.

        Logits become probabilities, logarithms are exponentiated, and anything else is unchanged.
        """
        if self.scale == "log_rates" or self.scale == "log_probabilities":
            return y_pred.exp()
        if self.scale == "logits" and self.kind == "binary":
            return y_pred.sigmoid()
        if self.scale == "logits" and self.kind == "categorical":
            return y_pred.softmax(self.known_axis(y_pred))
        return y_pred

    @_batch_args
    def cosines(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """Return the cosine similarity of the vectors on `class_axis` or the last axis."""
        axis = -1 if self.class_axis is None else self.class_axis
        if y_pred.ndim < 2 or y_pred.shape[axis] == 1:
            raise ValueError(
                f"A cosine compares vectors, but the output has shape {tuple(y_pred.shape)}. "
                "Give each sample several outputs, or use 'mse'."
            )
        return torch.cosine_similarity(y_pred, y_true, dim=axis)

    @_batch_args
    def known_axis(self, y_pred: Tensor) -> int:
        """Return the axis of the classes, or raise a `ValueError` if it is not known yet."""
        axis = self.found_axis if self.class_axis is None else self.class_axis
        if axis is None and y_pred.ndim > 2:
            raise ValueError(
                f"The output has shape {tuple(y_pred.shape)}, and no target has shown which axis "
                "holds the classes. Pass class_axis=1 or class_axis=-1 to compile()."
            )
        return -1 if axis is None else axis

    def _axis(self, y_pred: Tensor, y_true: Tensor) -> int:
        shape, target = tuple(y_pred.shape), tuple(y_true.shape)
        if len(shape) < 2 or max(shape[1:]) == 1:
            raise ValueError(
                f"The output has shape {shape}, but a choice between classes needs one score for "
                "each class. With a single logit, use loss='binary_cross_entropy'."
            )

        def fits(axis: int) -> bool:
            if not -len(shape) < axis < len(shape):
                return False
            before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
            return shape[axis] > 1 and target in (shape, before + after, (*before, 1, *after))

        if self.class_axis is not None:
            axes = [self.class_axis]
        elif len(shape) == 2:
            axes = [1]
        elif self.found_axis is not None and fits(self.found_axis):
            return self.found_axis
        else:
            axes = [1, -1]
        fitting = [axis for axis in axes if fits(axis)]
        if not fitting:
            raise ValueError(
                f"The output has shape {shape}, with classes on axis "
                f"{' or '.join(map(str, axes))}, but the target has shape {target}. Pass labels in "
                "the output's shape without that axis, or one-hot rows in its whole shape. Torch's "
                "loss objects keep classes on axis 1; loss='cross_entropy' also takes them last."
            )
        if len(fitting) == 2 and target == shape and shape[1] != shape[-1]:
            fitting = _one_hot_axes(y_true)
        elif len(fitting) == 2 and self.keras:
            fitting = [-1]
        if len(fitting) != 1:
            raise ValueError(
                f"With an output of shape {shape} and a target of shape {target}, the classes "
                "could be on axis 1 or on the last axis. Pass class_axis=1 or class_axis=-1 "
                "to compile()."
            )
        if len(axes) == 2:
            self.found_axis = fitting[0]
        return fitting[0]


def _one_hot_axes(target: Tensor) -> list[int]:
    """Return the axes along which `target` sums to 1, or failing that to 1 or 0 (padding)."""
    sums = {axis: target.float().clamp(min=0).sum(axis) for axis in (1, -1)}
    ones = {axis: (total - 1).abs() < 1e-3 for axis, total in sums.items()}
    whole = [axis for axis in sums if ones[axis].all()]
    return whole or [axis for axis in sums if (ones[axis] | (sums[axis] == 0)).all()]


def has_classes_last(scores: Tensor) -> bool:
    """Say whether `(N, C, ...)` on an accelerator is a view of memory with the classes last."""
    return scores.ndim > 2 and not scores.is_cpu and scores.stride(1) == 1


def as_rows(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten the positions of `(N, C, ...)`, where an accelerator's cross-entropy needs that.

    Over positions, CUDA's sum has no deterministic form, and its softmax would first transpose.
    """
    if scores.ndim <= 2 or scores.is_cpu:
        return scores, target
    if not (has_classes_last(scores) or torch.are_deterministic_algorithms_enabled()):
        return scores, target
    is_soft = target.ndim == scores.ndim
    target = target.movedim(1, -1).flatten(0, -2) if is_soft else target.flatten()
    return scores.movedim(1, -1).flatten(0, -2), target
