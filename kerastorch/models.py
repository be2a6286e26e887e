"""`Model` and `load_model`, at the place where Keras has them.

They do the same as `kerastorch.Model` and `kerastorch.load_model`. For `Sequential`, use
`Model(torch.nn.Sequential(...))`.
"""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch._model import Model

load_model = Model.load

__all__ = ["Model", "load_model"]

_ADVICE = {
    "Sequential": "Use Model(torch.nn.Sequential(...)).",
    "clone_model": "Use Model(copy.deepcopy(model.module)), which keeps the weights.",
    "save_model model_from_json": "Use model.save(path) and load_model(path).",
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
