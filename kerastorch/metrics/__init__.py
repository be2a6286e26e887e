"""Metrics with options, and the base class for your own. All are exact over the whole data."""

from kerastorch.metrics._base import Metric
from kerastorch.metrics._classification import F1, Accuracy, IoU, Precision, Recall, TopKAccuracy
from kerastorch.metrics._losses import Perplexity
from kerastorch.metrics._means import Mean, Sum
from kerastorch.metrics._ranking import AUC, AveragePrecision
from kerastorch.metrics._regression import MAE, MAPE, MSE, R2, RMSE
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
    "IoU",
    "Mean",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "Rescaled",
    "Sum",
    "TopKAccuracy",
]
