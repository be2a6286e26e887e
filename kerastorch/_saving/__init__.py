"""Files: whole models, weights and exported programs. `docs/file-format.md` has the format."""

from kerastorch._files import LoadError
from kerastorch._saving.loading import load_into, load_model
from kerastorch._saving.store import Store
from kerastorch._saving.weights import load_weights, save_weights
from kerastorch._saving.writing import save_model

__all__ = [
    "LoadError",
    "Store",
    "load_into",
    "load_model",
    "load_weights",
    "save_model",
    "save_weights",
]
