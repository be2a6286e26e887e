"""From what `compile` was given as a metric to a `Metric`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from kerastorch._base.messages import find_name, look_up, plain_name
from kerastorch._base.tree import describe
from kerastorch.losses._keras_arguments import refuse_keras_object
from kerastorch.losses._order import snake_case
from kerastorch.losses._resolve import find_loss, known_loss, name_of, resolve_loss
from kerastorch.metrics._adapters import FunctionMetric, ScipyMetric, SklearnMetric, TorchMetric
from kerastorch.metrics._base import Metric
from kerastorch.metrics._classification import F1, Accuracy, IoU, Precision, Recall, TopKAccuracy
from kerastorch.metrics._losses import LossMetric, Perplexity
from kerastorch.metrics._means import Mean, Sum
from kerastorch.metrics._ranking import AUC, AveragePrecision
from kerastorch.metrics._regression import MAE, MAPE, MSE, R2, RMSE, CosineSimilarity
from kerastorch.metrics._torchmetrics import is_torchmetric

_SPELLINGS: dict[str, Callable[..., Metric]] = {
    "accuracy acc": Accuracy,
    "binary_accuracy": partial(Accuracy, task="binary"),
    "categorical_accuracy sparse_categorical_accuracy": partial(Accuracy, task="categorical"),
    "top_k_accuracy top_k_categorical_accuracy sparse_top_k_categorical_accuracy": TopKAccuracy,
    "precision": Precision,
    "recall": Recall,
    "f1 f1_score dice dice_score dice_coefficient": F1,
    "iou jaccard": IoU,
    "mean_iou": partial(IoU, "macro"),
    "auc roc_auc auroc": AUC,
    "average_precision": AveragePrecision,
    "mse mean_squared_error": MSE,
    "rmse root_mean_squared_error": RMSE,
    "mae mean_absolute_error": MAE,
    "mape mean_absolute_percentage_error": MAPE,
    "r2 r2_score": R2,
    "perplexity": Perplexity,
    "cosine_similarity cosine": partial(CosineSimilarity, axis=None),
}
NAMES = {name: make for names, make in _SPELLINGS.items() for name in names.split()}


def find_metric(name: str) -> Callable[..., Metric] | None:
    top = re.fullmatch(r"top([1-9]\d*)(accuracy|acc)?", plain_name(name))
    return partial(TopKAccuracy, int(top[1])) if top else find_name(name, NAMES)


def direction_of(key: str) -> str | None:
    """Return whether "min" or "max" is better for a log key, as far as its name tells."""
    # One value of a vector is as the vector, and scikit-learn's recall_score is a recall.
    words = re.sub(r"(_score)?(_\d+)?$", "", key).split("_")
    if {"neg", "negative", "minus", "inverse"}.intersection(words):
        return None
    if words[-1] == "loss":
        return "min"
    if re.search(r"(^|_)(map|mar)(_small|_medium|_large|_per_class)?$", "_".join(words)):
        return "max"  # A detector's mean average precision and recall.
    endings = (find_metric("_".join(words[start:])) for start in range(len(words)))
    return next((make().direction for make in endings if make is not None), None)


def resolve_metric(metric: Any) -> Metric:
    if isinstance(metric, str):
        if find_metric(metric) is None and find_loss(metric) is not None:
            return LossMetric(resolve_loss(metric), metric)
        return (find_metric(metric) or look_up("metric", metric, NAMES))(name=metric)
    if (loss := known_loss(metric)) is not None and not loss.takes_trees:
        return LossMetric(loss, name_of(metric))
    if type(metric) in (Mean, Sum):
        raise TypeError(
            f"{type(metric).__name__} takes values, not outputs and targets, so compile() cannot "
            "feed it. Call its update_state in your own train_step, or pass a function."
        )
    if isinstance(metric, Metric):
        metric.name = metric.name or snake_case(type(metric).__name__)
        return metric
    if isinstance(metric, type):
        raise TypeError(f"The metric {metric.__name__} is a class. Pass {metric.__name__}().")
    refuse_keras_object(metric, "metrics")
    if is_torchmetric(metric):
        return TorchMetric(metric)
    if not callable(metric):
        raise TypeError(
            f"A metric must be a name, a Metric or a function, but got {describe(metric)}."
        )
    source = getattr(getattr(metric, "func", metric), "__module__", None) or ""
    if source.startswith("scipy.stats"):
        return ScipyMetric(metric)
    return SklearnMetric(metric) if source.startswith("sklearn.") else FunctionMetric(metric)
