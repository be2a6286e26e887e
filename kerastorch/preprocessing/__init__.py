"""Preprocessors turn raw data into tensors, and are saved with the model.

Pass one to `Model` as its `preprocessor`, for the inputs, or as its `target_preprocessor`.
Training, evaluation and prediction then all take raw data.

- `Standardize` scales numbers to mean 0 and standard deviation 1.
- `Lookup` turns strings or integers into ids for an embedding.
- `Text` turns sentences into word ids.
- `Tokenizer` turns sentences into the inputs of a Hugging Face model.
- `Table` turns a raw data frame into features.
- `Labels` turns class labels into ids, and back.
- `Preprocessor` is the base class for your own.

`fit` adapts each preprocessor that is not adapted yet, which costs one pass over the training data.
It uses only the training rows, so nothing leaks from validation. A later `fit` leaves the
preprocessors as they are. To adapt one yourself, call `Preprocessor.adapt`. It is an error to
predict or evaluate before they are adapted.

For several inputs or outputs, pass a dict or a tuple with the structure of the data. A part that
has no entry, or `None`, is passed through unchanged. A dict may also name columns of a frame, and
then only those columns are inputs. A preprocessor that is used in two places adapts to both, which
gives two inputs one vocabulary.

For data in memory, `fit` preprocesses each row once if the result takes at most 256 MiB. Larger
data, memory maps, datasets and loaders are preprocessed as they are read.

Example:
    >>> from torch import nn
    >>> import kerastorch as kt
    >>> from kerastorch import preprocessing as prep
    >>> net = nn.Sequential(nn.EmbeddingBag(100, 8, padding_idx=0), nn.Linear(8, 2))
    >>> model = kt.Model(net, preprocessor=prep.Text(100), target_preprocessor=prep.Labels())
    >>> model.compile("adam", "cross_entropy", learning_rate=0.1)
    >>> history = model.fit(["A good film", "A dull film"], ["pos", "neg"], epochs=30, verbose=0)
    >>> model.predict_labels(["a DULL film!"], verbose=0).tolist()
    ['neg']
"""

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
