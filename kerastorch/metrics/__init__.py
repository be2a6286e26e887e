"""Metric classes, and the strings and functions that `Model.compile` accepts as metrics.

The built-in metrics are computed over the whole pass, so they do not depend on the batch size. In
`compile`, the loss tells them whether the output is logits or probabilities, and a threshold is
always a probability. If an output holds NaN outside its padding, every metric of that output is NaN
for the pass, so a model that has diverged never gets a best score.

**Strings** ignore case and underscores.

| String | Class |
|---|---|
| "accuracy", "acc" | `Accuracy` |
| "binary_accuracy" | `Accuracy(task="binary")` |
| "categorical_accuracy", "sparse_categorical_accuracy" | `Accuracy(task="categorical")` |
| "top_3_accuracy", for any number | `TopKAccuracy(3)` |
| "top_k_accuracy" | `TopKAccuracy(5)` |
| "top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy" | `TopKAccuracy(5)` |
| "precision" | `Precision` |
| "recall" | `Recall` |
| "f1", "f1_score", "dice", "dice_score", "dice_coefficient" | `F1` |
| "iou", "jaccard" | `IoU` |
| "mean_iou" | `IoU("macro")` |
| "auc", "roc_auc", "auroc" | `AUC` |
| "average_precision" | `AveragePrecision` |
| "mse", "mean_squared_error" | `MSE` |
| "rmse", "root_mean_squared_error" | `RMSE` |
| "mae", "mean_absolute_error" | `MAE` |
| "mape", "mean_absolute_percentage_error" | `MAPE` |
| "r2", "r2_score" | `R2` |
| "perplexity" | `Perplexity` |
| "cosine_similarity", "cosine" | `CosineSimilarity(axis=None)` |
| Any other loss, such as "huber" or "dice_loss" | That loss over the whole pass, without weights |

The regression metrics compare values on the scale of the targets. They use the probabilities under
a classification loss, the rates under "poisson", and the median under several quantiles.

**Other metrics** that `compile` accepts:

- Your own function or module gets each batch's target and output, in the order that its parameter
  names show, as a loss does. Return one value for each sample to allow weights.
- A function of `sklearn.metrics`, or a `partial` of one, gets NumPy labels or scores once for the
  whole pass.
- A function of `scipy.stats`, such as `spearmanr`, gets the outputs and targets once for the whole
  pass, and its statistic is logged.
- A torchmetrics object or collection gets each batch without its padding. It gets probabilities for
  classification, labels in its `input_format` for segmentation, and otherwise values on the scale
  of the targets.

The functions of scikit-learn and SciPy keep every output of the pass in memory. torchmetrics and
SciPy take no sample weights, so they are refused in `weighted_metrics`. A metric that returns a
curve or a pair is refused too. For torchmetrics, pick one value with `metric[0]`.

**Log keys.** A metric is logged under its string as you typed it, an object's `name`, or a
function's `__name__`. To rename a `partial` or a torchmetrics object, set its `__name__`. Two
metrics with the same key are an error. Each entry of a dict is logged, a vector is logged as
"f1_0", "f1_1" and so on, and a matrix appears only in `evaluate(return_dict=True)`.

**Direct calls.** The classes take `(y_true, y_pred, sample_weight=None)`, in `update_state` or in a
call, which also returns the result so far. Classification metrics then take probabilities, except
for `F1`, `AveragePrecision` and `Perplexity`, which take logits. Those that only look for the
highest scores take either. A call is an error if the arguments seem to be swapped, unless you pass
them by keyword. On an accelerator, only the first batch after each reset is checked.

Example:
    >>> from kerastorch import metrics
    >>> recall = metrics.Recall()
    >>> recall.update_state([1, 1, 0], [0.9, 0.2, 0.1])
    >>> recall.update_state([1, 1], [0.8, 0.7])
    >>> recall.result()
    0.75
"""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.metrics._base import Metric
from kerastorch.metrics._classification import (
    F1,
    Accuracy,
    BinaryAccuracy,
    CategoricalAccuracy,
    IoU,
    Precision,
    Recall,
    SparseCategoricalAccuracy,
    SparseTopKCategoricalAccuracy,
    TopKAccuracy,
    TopKCategoricalAccuracy,
)
from kerastorch.metrics._counts import (
    BinaryIoU,
    F1Score,
    FalseNegatives,
    FalsePositives,
    FBetaScore,
    MeanIoU,
    OneHotIoU,
    OneHotMeanIoU,
    PrecisionAtRecall,
    RecallAtPrecision,
    SensitivityAtSpecificity,
    SpecificityAtSensitivity,
    TrueNegatives,
    TruePositives,
)
from kerastorch.metrics._losses import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    CategoricalHinge,
    Hinge,
    KLDivergence,
    LogCoshError,
    MeanSquaredLogarithmicError,
    Perplexity,
    Poisson,
    SparseCategoricalCrossentropy,
    SquaredHinge,
)
from kerastorch.metrics._means import Mean, MeanMetricWrapper, Sum
from kerastorch.metrics._ranking import AUC, AveragePrecision
from kerastorch.metrics._regression import (
    MAE,
    MAPE,
    MSE,
    R2,
    RMSE,
    ConcordanceCorrelation,
    CosineSimilarity,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    PearsonCorrelation,
    R2Score,
    RootMeanSquaredError,
)
from kerastorch.metrics._rescaled import Rescaled

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "MAPE",
    "MSE",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BinaryAccuracy",
    "BinaryCrossentropy",
    "BinaryIoU",
    "CategoricalAccuracy",
    "CategoricalCrossentropy",
    "CategoricalHinge",
    "ConcordanceCorrelation",
    "CosineSimilarity",
    "F1Score",
    "FBetaScore",
    "FalseNegatives",
    "FalsePositives",
    "Hinge",
    "IoU",
    "KLDivergence",
    "LogCoshError",
    "Mean",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanIoU",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Metric",
    "OneHotIoU",
    "OneHotMeanIoU",
    "PearsonCorrelation",
    "Perplexity",
    "Poisson",
    "Precision",
    "PrecisionAtRecall",
    "R2Score",
    "Recall",
    "RecallAtPrecision",
    "Rescaled",
    "RootMeanSquaredError",
    "SensitivityAtSpecificity",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossentropy",
    "SparseTopKCategoricalAccuracy",
    "SpecificityAtSensitivity",
    "SquaredHinge",
    "Sum",
    "TopKAccuracy",
    "TopKCategoricalAccuracy",
    "TrueNegatives",
    "TruePositives",
]

_LOSSES = """binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_hinge hinge huber kl_divergence log_cosh
    mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error poisson sparse_categorical_crossentropy squared_hinge"""
_ADVICE = {
    "get serialize deserialize": "Pass names and objects to compile(). Model.save stores them.",
    **{name: f"Use kerastorch.losses.{name}, which is a metric too." for name in _LOSSES.split()},
    "binary_accuracy": "Use BinaryAccuracy().",
    "categorical_accuracy": "Use CategoricalAccuracy().",
    "sparse_categorical_accuracy": "Use SparseCategoricalAccuracy().",
    "top_k_categorical_accuracy": "Use TopKCategoricalAccuracy().",
    "sparse_top_k_categorical_accuracy": "Use SparseTopKCategoricalAccuracy().",
    "pearson_correlation": "Use PearsonCorrelation().",
    "concordance_correlation": "Use ConcordanceCorrelation().",
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
