"""The loss classes: Keras's, and a few more. Each takes `(y_true, y_pred, sample_weight=None)`.

A string in `compile` is a preset of one of them, on logits.
"""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.losses._classification import (
    BinaryCrossentropy,
    BinaryFocalCrossentropy,
    CategoricalCrossentropy,
    CategoricalFocalCrossentropy,
    CategoricalGeneralizedCrossEntropy,
    CategoricalHinge,
    Circle,
    Dice,
    Focal,
    Hinge,
    KLDivergence,
    SparseCategoricalCrossentropy,
    SparseCategoricalFocalCrossentropy,
    SquaredHinge,
    Tversky,
)
from kerastorch.losses._ctc import CTC
from kerastorch.losses._keras_functions import (
    binary_crossentropy,
    binary_focal_crossentropy,
    categorical_crossentropy,
    categorical_focal_crossentropy,
    categorical_hinge,
    cosine_similarity,
    hinge,
    huber,
    kl_divergence,
    log_cosh,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_error,
    mean_squared_logarithmic_error,
    poisson,
    sparse_categorical_crossentropy,
    squared_hinge,
)
from kerastorch.losses._loss import Loss
from kerastorch.losses._regression import (
    CosineSimilarity,
    Huber,
    LogCosh,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Poisson,
    Quantile,
)
from kerastorch.losses._resolve import Sum, output_spec
from kerastorch.losses._spec import OutputSpec

__all__ = [
    "CTC",
    "BinaryCrossentropy",
    "BinaryFocalCrossentropy",
    "CategoricalCrossentropy",
    "CategoricalFocalCrossentropy",
    "CategoricalGeneralizedCrossEntropy",
    "CategoricalHinge",
    "Circle",
    "CosineSimilarity",
    "Dice",
    "Focal",
    "Hinge",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "Loss",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "OutputSpec",
    "Poisson",
    "Quantile",
    "SparseCategoricalCrossentropy",
    "SparseCategoricalFocalCrossentropy",
    "SquaredHinge",
    "Sum",
    "Tversky",
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
    "categorical_hinge",
    "cosine_similarity",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "output_spec",
    "poisson",
    "sparse_categorical_crossentropy",
    "squared_hinge",
]

_ADVICE = {
    "get serialize deserialize": "Pass names and objects to compile(). Model.save stores them.",
    "Reduction": "Pass the reduction as a string, such as reduction='sum'.",
    "circle": "Use Circle(reduction='none').",
    "ctc": "Use CTC(reduction='none').",
    "dice": "Use Dice(), which scores each sample, or Tversky(), whose defaults are Keras's Dice.",
    "tversky": "Use Tversky(reduction='none').",
    "categorical_generalized_cross_entropy": "Use CategoricalGeneralizedCrossEntropy().",
    "sparse_categorical_focal_crossentropy": "Use SparseCategoricalFocalCrossentropy().",
    "MSE mse": "Use mean_squared_error.",
    "MAE mae": "Use mean_absolute_error.",
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
