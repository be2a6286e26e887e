"""Metrics with options, and the base class for your own. All are exact over the whole data."""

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
