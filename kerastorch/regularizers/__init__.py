"""Penalties on weights, which count in the loss: `compile(regularizers={"*.weight": L2(1e-4)})`."""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.regularizers._classes import L1, L1L2, L2, OrthogonalRegularizer, Regularizer

l1, l2, l1_l2, orthogonal_regularizer = L1, L2, L1L2, OrthogonalRegularizer

__all__ = [
    "L1",
    "L1L2",
    "L2",
    "OrthogonalRegularizer",
    "Regularizer",
    "l1",
    "l1_l2",
    "l2",
    "orthogonal_regularizer",
]

_ADVICE = {"get serialize deserialize": "Pass the object to compile(). Model.save stores it."}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
