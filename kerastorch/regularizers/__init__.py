"""Penalties on the weights, which are added to the loss.

A torch layer has no `kernel_regularizer`, so pass `compile` a dict that says which parameters get
which penalty.

Example:
    >>> import torch, kerastorch as kt
    >>> from kerastorch.regularizers import L1, L2
    >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    >>> model = kt.Model(net)
    >>> model.compile("adam", "mse", regularizers={"0.weight": L1(1e-5), "*.weight": L2(1e-4)})

A key is a glob pattern of parameter names, a module class, or a tuple of classes. A class matches
every parameter inside such a module. Each parameter takes the first key that matches it, and `"*"`
takes those that are left. A key that would apply to nothing is an error.

A value is a `Regularizer`, the string `"l1"` or `"l2"` for that class with its default factor, a
function from a parameter to a scalar tensor, or `None` for no penalty.

As in Keras, the penalty is included in both `loss` and `val_loss`, and a frozen parameter adds
nothing. `Model.compute_loss` adds it, so an override gets it by calling `super()`.
"""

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
