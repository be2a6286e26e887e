"""Steps from raw data to tensors, which adapt to the training rows and are saved with the model."""

from kerastorch.preprocessing._base import Preprocessor

__all__ = [
    "Preprocessor",
]
