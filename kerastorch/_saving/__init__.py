"""Files: whole models, weights and exported programs. `docs/file-format.md` has the format."""

from kerastorch._base.files import LoadError
from kerastorch._saving.arguments import one_path
from kerastorch._saving.backups import Backups
from kerastorch._saving.export import DynamicAxes, Exported, export_program
from kerastorch._saving.gate import NonFiniteError, discard, non_finite, set_aside
from kerastorch._saving.inert import opening
from kerastorch._saving.loading import load_into, load_model, load_weights
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.weight_files import read_note
from kerastorch._saving.writing import save_model, save_weights

__all__ = [
    "Backups", "DynamicAxes", "Exported", "LoadError", "NonFiniteError", "SavedModel", "discard",
    "export_program", "load_into", "load_model", "load_weights", "non_finite", "one_path",
    "opening", "read_note", "save_model", "save_weights", "set_aside",
]  # fmt: skip
