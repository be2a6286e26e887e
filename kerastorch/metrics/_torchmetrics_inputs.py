"""What each family of torchmetrics must be given. Left to itself, it guesses from the values."""

import inspect
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerastorch._devices.transfer import to_float64
from kerastorch.losses._spec import Kind, OutputSpec, align, differ_by_a_column
from kerastorch.metrics._base import estimates
from kerastorch.metrics._classification import decide, predicted_and_true
from kerastorch.metrics._thresholds import by_label
from kerastorch.metrics._torchmetrics import stateful_parts

Pair = tuple[Tensor, Tensor]
_RANKS = ("AUROC", "AveragePrecision", "LogAUC", "EER", "RankingLoss", "CoverageError")

# The families and tasks whose inputs `prepare` rids of padding and of missing targets.
MASKED = {
    ("classification", "Binary"),
    ("classification", "Multiclass"),
    ("segmentation", "one-hot"),
}


class Wants(NamedTuple):
    """Metrics that agree in this take the same inputs."""

    family: str = ""  # The package under torchmetrics. Empty for a class of the user's own.
    task: str = ""  # Binary, Multiclass or Multilabel; or a segmentation metric's input_format.
    classes: int | None = None
    ranks: bool = False  # Only the order of the scores matters.


def _library_class(metric: Any) -> type | None:
    found = (cls for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics."))
    cls = next(found, None)
    return None if cls is None or cls.__module__ == "torchmetrics.metric" else cls


def _innermost(metric: Any) -> list[Any]:
    return [part for part in stateful_parts(metric) if len(stateful_parts(part)) == 1]


def check_can_be_fed(metric: Any) -> None:
    for part in _innermost(metric):
        cls = _library_class(part)
        if cls is None or type(part).update is not cls.update:  # type: ignore[attr-defined]
            continue
        parameters = list(inspect.signature(type(part).update).parameters.values())[1:]
        needed = [one.name for one in parameters if one.default is one.empty]
        if len(needed) != 2 or needed[1] in ("real", "text"):
            raise TypeError(
                f"{cls.__name__}.update takes ({', '.join(one.name for one in parameters)}), but "
                "compile() can give a metric only an output and its target. Update it yourself, "
                "in a subclass of kerastorch.metrics.Metric or in your own test_step."
            )


def ignored_label(metric: Any) -> int:
    """Return the label that a multi-label metric leaves out. One that has none is given one."""
    parts = _innermost(metric)
    labels = {part.ignore_index for part in parts} - {None} or {-100}
    if len(labels) > 1:
        raise ValueError(
            f"The metrics of one collection ignore {labels}. Give them one ignore_index."
        )
    for part in parts:
        part.ignore_index = min(labels)
    return int(min(labels))


def wants_of(metric: Any) -> Wants:
    part = next(iter(_innermost(metric)), metric)
    if (cls := _library_class(part)) is None:
        return Wants()
    family, name = cls.__module__.split(".")[1], cls.__name__
    if family == "classification":
        task = next((t for t in ("Binary", "Multiclass", "Multilabel") if name.startswith(t)), "")
        exact = name.endswith(_RANKS) and getattr(part, "thresholds", None) is None
        return Wants(family, task, None, exact)
    if family == "segmentation":
        return Wants(family, part.input_format, part.num_classes)
    if name == "Perplexity":
        return Wants("perplexity")
    if "data" in inspect.signature(cls.update).parameters:  # type: ignore[attr-defined]
        return Wants("features")
    return Wants("raw" if getattr(part, "log_prob", False) else family)


def with_plain_masks(samples: Any) -> Any:
    """Return detections with masks as booleans `(N, H, W)`. Torchvision gives probabilities."""
    if not isinstance(samples, list | tuple) or not all(type(one) is dict for one in samples):
        return samples

    def plain(masks: Tensor) -> Tensor:
        masks = masks.squeeze(1) if masks.ndim == 4 else masks
        return masks > 0.5 if masks.is_floating_point() else masks.bool()

    return [
        one | {"masks": plain(one["masks"])} if torch.is_tensor(one.get("masks")) else one
        for one in samples
    ]


def prepare(wants: Wants, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, user: str) -> Pair:
    if wants.family == "classification" and spec.scale is not None:
        return _scores(wants, y_pred, y_true, spec, user)
    if wants.family == "segmentation":
        return _masks(wants, y_pred, y_true, spec, user)
    if wants.family == "perplexity":
        scores, labels = _real_rows(*spec.labels(y_pred, y_true), flat=True)
        return (scores.log() if spec.scale == "probabilities" else scores)[None], labels[None]
    if wants.family in ("nominal", "clustering") and spec.kind in ("binary", "categorical"):
        predicted, true, kept, classes = predicted_and_true(y_pred, y_true, spec, None, user)
        if not classes and by_label(true, spec).shape[1] > 1:
            raise ValueError(
                f"{user} compares one label a sample, but the output is multi-label. Use one of "
                "torchmetrics' Multilabel classes."
            )
        return _real_elements(predicted.flatten().long(), true.flatten().long(), kept)
    if wants.family == "features":
        is_one_hot = spec.kind == "categorical" and y_true.shape == y_pred.shape
        return y_pred, y_true.argmax(1) if is_one_hot else y_true.flatten()
    if wants.family in ("", "classification", "raw"):
        if spec.kind == "categorical" and "perplexity" not in user and wants.family != "raw":
            return _real_rows(*spec.labels(y_pred, y_true))
        return _in_one_shape(y_pred, y_true)
    y_pred, y_true = _in_one_shape(estimates(y_pred, spec, user), y_true, wants.family == "image")
    if wants.family in ("regression", "image") and not y_true.is_floating_point():
        y_true = y_true.to(y_pred.dtype)
    if spec.kind == "binary":
        return _real_elements(y_pred, y_true, spec.kept_flags(y_true))
    return y_pred, y_true


def _in_one_shape(y_pred: Tensor, y_true: Tensor, longer: bool = False) -> Pair:
    if not differ_by_a_column(y_pred, y_true):
        return y_pred, y_true
    shape = (max if longer else min)(y_pred.shape, y_true.shape, key=len)
    return y_pred.reshape(shape), y_true.reshape(shape)


def _real_rows(scores: Tensor, labels: Tensor, kept: Tensor | None, flat: bool = False) -> Pair:
    if kept is not None and not kept.all():
        return scores.movedim(1, -1)[kept], labels[kept]
    return (scores.movedim(1, -1).flatten(0, -2), labels.flatten()) if flat else (scores, labels)


def _real_elements(y_pred: Tensor, y_true: Tensor, kept: Tensor | None) -> Pair:
    if kept is None or kept.all():
        return y_pred, y_true
    kept = kept.reshape(y_true.shape).to(y_pred.device)
    return y_pred[kept], y_true.to(y_pred.device)[kept]


def _kind(wants: Wants, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
    if spec.kind in ("binary", "categorical"):
        return spec.kind
    one_hot = wants.task == "Multiclass" and y_pred.ndim > 1 and y_pred.shape[1] > 1
    return "categorical" if one_hot or y_pred.numel() != y_true.numel() else "binary"


def _squashed(scores: Tensor) -> Tensor:
    """Map scores into (0, 1) in their order. A sigmoid ties them from 17 up, or 37 in float64."""
    return 0.5 + to_float64(scores).atan() / math.pi


def _scores(wants: Wants, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, user: str) -> Pair:
    kind = _kind(wants, y_pred, y_true, spec)
    if spec.kind == "regression" and wants.task == "Multiclass" and y_pred.numel() == len(y_pred):
        return y_pred.flatten().round().long(), y_true.flatten().long()
    read = replace(spec, scale="logits") if spec.scale == "margins" else spec
    if kind == "categorical":
        scores, labels = _real_rows(*spec.labels(y_pred, y_true))
        if wants.task == "Binary" and scores.shape[1] != 2:
            raise ValueError(
                f"{user} is for two classes, but the module gives {scores.shape[1]} scores. "
                "Use the metric's Multiclass form."
            )
        if wants.task == "Binary" and wants.ranks:
            return _squashed(scores[:, 1] - scores[:, 0]), labels
        p = read.probabilities(to_float64(scores) if wants.ranks else scores, kind, user)
        if wants.task == "Multilabel":
            return p, torch.zeros_like(scores).scatter(1, labels.unsqueeze(1), 1.0).long()
        return p[:, 1] if wants.task == "Binary" else p, labels
    y_pred, y_true = _in_one_shape(y_pred, y_true)
    kept = spec.kept_flags(y_true)
    if y_true.is_floating_point():  # Other values may be the metric's own ignore_index.
        y_true = torch.where((y_true > 0) & (y_true < 1), y_true > 0.5, y_true)
    if spec.scale == "margins":
        y_true = y_true.masked_fill(y_true == -1, 0)
    p = _squashed(y_pred) if wants.ranks else read.probabilities(y_pred, kind, user).clamp(0, 1)
    if wants.task == "Multilabel":
        axis = spec.class_axis or 1
        return p.movedim(axis, 1), y_true.long().movedim(axis, 1)
    p, y_true = _real_elements(*_in_one_shape(p, align(p, y_true).long()), kept)
    if wants.task == "Multiclass":
        return torch.stack([1 - p.flatten(), p.flatten()], 1), y_true.flatten()
    return p, y_true


def _masks(wants: Wants, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, user: str) -> Pair:
    """Return whole numbers, since it takes the argmax of floats, even over a single channel."""
    if not y_pred.is_floating_point():
        return y_pred, y_true
    one_hot = wants.task == "one-hot"
    channels = y_pred.shape[spec.class_axis or 1] if y_pred.ndim > 3 or spec.class_axis else 1
    if y_pred.ndim == 3 and y_pred.shape[1] == wants.classes:
        channels = y_pred.shape[1]
    is_binary = _kind(wants, y_pred, y_true, spec) == "binary"
    if is_binary and (spec.kind == "binary" or channels == 1):
        true, kept = spec.flags(y_pred, y_true, user)
        predicted, classes = decide(y_pred, spec, None, user), 2
        if channels > 1 or wants.classes in (1, None):  # Each channel is a mask of its own.
            if not one_hot:
                raise ValueError(
                    f"{user} has input_format={wants.task!r}, but each channel of the output is a "
                    "mask of its own. Use 'one-hot', or num_classes=2 for a single mask."
                )
            pair = [(one if kept is None else one & kept).long() for one in (predicted, true)]
            if channels > 1:
                return pair[0].movedim(spec.class_axis or 1, 1), pair[1].movedim(
                    spec.class_axis or 1, 1
                )
            return _single_map(pair[0]).unsqueeze(1), _single_map(pair[1]).unsqueeze(1)
        predicted, true = _single_map(predicted).long(), _single_map(true).long()
        kept = None if kept is None else _single_map(kept)
    else:
        scores, true, kept = spec.labels(y_pred, y_true)
        predicted, classes = scores.argmax(1), scores.shape[1]
    if not one_hot and kept is not None and not kept.all():
        raise ValueError(
            f"The targets hold ignored positions, which {user} cannot skip with "
            f"input_format={wants.task!r}. Use input_format='one-hot'."
        )

    def spread_out(labels: Tensor) -> Tensor:
        masks = torch.stack([labels == one for one in range(classes)], 1)
        return (masks if kept is None else masks & kept.unsqueeze(1)).long()

    if wants.task == "index":
        return predicted, true
    return spread_out(predicted), spread_out(true) if one_hot else true


def _single_map(values: Tensor) -> Tensor:
    """Drop the channel axis of one mask, if it has one."""
    if values.ndim > 2 and values.shape[1] == 1:
        return values.squeeze(1)
    return values.squeeze(-1) if values.ndim > 2 else values
