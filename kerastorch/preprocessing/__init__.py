"""Steps from raw data to tensors, which adapt to the training rows and are saved with the model."""

from kerastorch.preprocessing._base import Preprocessor
from kerastorch.preprocessing._labels import Labels
from kerastorch.preprocessing._lookup import Lookup
from kerastorch.preprocessing._standardize import Standardize
from kerastorch.preprocessing._table import Table

__all__ = [
    "Labels",
    "Lookup",
    "Preprocessor",
    "Standardize",
    "Table",
]
