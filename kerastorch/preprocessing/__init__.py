"""Steps from raw data to tensors, which adapt to the training rows and are saved with the model."""

from kerastorch.preprocessing._base import Preprocessor
from kerastorch.preprocessing._table import Table

__all__ = [
    "Preprocessor",
    "Table",
]
