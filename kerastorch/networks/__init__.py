"""Ready-made modules."""

from kerastorch.networks._tabular import TabularEnsemble, TabularModel

__all__ = ["TabularEnsemble", "TabularModel"]
