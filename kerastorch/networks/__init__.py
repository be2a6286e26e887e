"""The network behind the tabular estimators, for use in your own code.

For a raw table, use `kerastorch.sklearn.TabularClassifier` or `TabularRegressor`, which encode the
columns and train this network for you.
"""

from kerastorch.networks._tabular import TabularEnsemble, TabularModel

__all__ = ["TabularEnsemble", "TabularModel"]
