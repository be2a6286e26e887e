"""PyTorch networks as scikit-learn estimators, for pipelines, searches and ensembles.

- `TorchClassifier` and `TorchRegressor` train your own module, or a default multi-layer perceptron,
  on numeric data.
- `TabularClassifier` and `TabularRegressor` take a raw table, with categories, dates, text and
  missing values, and need no preprocessing.
- `TorchTransformer` turns the output of a hidden layer into features.
- `Inputs` holds several inputs as one `X`.
- `train_together` speeds up a search by training its fits at the same time.

Every estimator has `save` and `load`, and also works with `pickle`, `joblib` and `copy.deepcopy`.
This module needs scikit-learn 1.6 or later.
"""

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
