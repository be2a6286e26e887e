"""Steps from raw data to tensors, which adapt to the training rows and are saved with the model."""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing
from kerastorch.preprocessing._base import Preprocessor
from kerastorch.preprocessing._labels import Labels
from kerastorch.preprocessing._lookup import Lookup
from kerastorch.preprocessing._standardize import Standardize
from kerastorch.preprocessing._table import Table
from kerastorch.preprocessing._text import Text
from kerastorch.preprocessing._tokenizer import Tokenizer

__all__ = [
    "Labels",
    "Lookup",
    "Preprocessor",
    "Standardize",
    "Table",
    "Text",
    "Tokenizer",
]

_ADVICE = {
    "Normalization": "Use Standardize.",
    "StringLookup IntegerLookup": "Use Lookup, or Labels for classes.",
    "TextVectorization text": "Use Text.",
    "image": "Use torchvision.transforms.v2, or kerastorch.vision.",
    "sequence": "Use kerastorch.utils.pad_sequences or timeseries_dataset_from_array.",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = explain_missing(__name__, _ADVICE)
