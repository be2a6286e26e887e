"""Torch networks as scikit-learn estimators, for pipelines, searches and ensembles."""

from kerastorch.sklearn._classifier import TorchClassifier
from kerastorch.sklearn._regressor import TorchRegressor
from kerastorch.sklearn._together import train_together

__all__ = ["TorchClassifier", "TorchRegressor", "train_together"]
