"""Torch networks as scikit-learn estimators, for pipelines, searches and ensembles."""

from kerastorch import _migrations
from kerastorch.sklearn._classifier import TorchClassifier
from kerastorch.sklearn._inputs import Inputs
from kerastorch.sklearn._regressor import TorchRegressor
from kerastorch.sklearn._tabular import TabularClassifier, TabularRegressor
from kerastorch.sklearn._together import train_together
from kerastorch.sklearn._transformer import TorchTransformer

__all__ = [
    "Inputs",
    "TabularClassifier",
    "TabularRegressor",
    "TorchClassifier",
    "TorchRegressor",
    "TorchTransformer",
    "train_together",
]

_migrations.install(estimators=True)
