"""Files: whole models, weights and exported programs. `docs/file-format.md` has the format."""

from kerastorch._saving.errors import LoadError
from kerastorch._saving.weights import load_weights, save_weights

__all__ = ["LoadError", "load_weights", "save_weights"]
