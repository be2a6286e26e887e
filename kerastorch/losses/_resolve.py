"""From what `compile` was given as a loss to something that gives a `Term`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kerastorch._callables import UserFunction
from kerastorch._messages import find_name, look_up, plain_name
from kerastorch._reading import Kind, Reading, Scale
from kerastorch._tree import describe
from kerastorch.losses import _named as formulas
from kerastorch.losses._base import Loss, Term, weighted_mean
from kerastorch.losses._named import NamedLoss
from kerastorch.losses._objects import Dice, Focal, ObjectLoss, TaskLoss
from kerastorch.losses._torch import TorchLoss, as_torch_object, torch_class


def _named(kind: Kind, scale: Scale | None, formula: Any = None, native: Any = None) -> Any:
    return partial(NamedLoss, kind, scale, formula, native)


_SPELLINGS: dict[str, Callable[[], Any]] = {
    "cross_entropy categorical_crossentropy sparse_categorical_crossentropy": _named(
        "categorical", "logits", formulas.cross_entropy, F.cross_entropy
    ),
    "binary_cross_entropy bce bce_with_logits binary_cross_entropy_with_logits": _named(
        "binary", "logits", formulas.binary_cross_entropy, F.binary_cross_entropy_with_logits
    ),
    "nll": _named("categorical", "log_probabilities", formulas.cross_entropy, F.nll_loss),
    "kl_divergence kld kl_div": _named("categorical", "logits", formulas.kl_divergence),
    "hinge": _named("binary", "margins", formulas.hinge),
    "squared_hinge": _named("binary", "margins", formulas.squared_hinge),
    "categorical_hinge": _named("categorical", "margins", formulas.categorical_hinge),
    "mse mean_squared_error": _named("regression", None, native=F.mse_loss),
    "mae mean_absolute_error l1": _named("regression", None, native=F.l1_loss),
    "huber": _named("regression", None, native=F.huber_loss),
    "smooth_l1": _named("regression", None, native=F.smooth_l1_loss),
    "mape mean_absolute_percentage_error": _named("regression", None, formulas.percentage_error),
    "msle mean_squared_logarithmic_error": _named("regression", None, formulas.squared_log_error),
    "log_cosh": _named("regression", None, formulas.log_cosh),
    "poisson poisson_nll": _named("regression", "log_rates", formulas.poisson),
    "cosine cosine_similarity": _named("regression", None, formulas.cosine),
    "focal": Focal,
    "binary_focal_crossentropy": partial(Focal, task="binary"),
    "categorical_focal_crossentropy": partial(Focal, alpha=0.25, task="categorical"),
    "dice": Dice,
}
NAMES = {name: make for names, make in _SPELLINGS.items() for name in names.split()}


class FunctionLoss(Loss):
    """Any other callable. It returns one value a sample (or position), or the batch's mean."""

    per_sample = False
    takes_trees = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module = function
        self._call = UserFunction(function)
        self.label = f"The loss {getattr(function, '__name__', type(function).__name__)}"

    def term(self, y_pred: Any, y_true: Any, weight: Any, reading: Reading, size: int) -> Term:
        values = self._call(y_pred, y_true)
        if not isinstance(values, Tensor):
            raise TypeError(
                f"{self.label} returned {describe(values)}, but a loss must be a tensor computed "
                "with torch, so that it has a gradient. Remove any .item() or NumPy call."
            )
        if values.ndim and (len(values) == size or values.numel() > 1):
            return weighted_mean(values, weight)
        if weight is not None:
            raise ValueError(
                f"{self.label} returns one number for the batch, so sample_weight and class_weight "
                "cannot be applied to it. Return one value a sample (reduction='none')."
            )
        return Term(values.reshape(()), size, getattr(self.module, "reduction", None) == "sum")


def own_loss_of(y_pred: Any) -> Any:
    return y_pred.get("loss") if isinstance(y_pred, Mapping) else getattr(y_pred, "loss", y_pred)


class NoLossError(ValueError):
    """Neither `compile` nor the module gives a loss."""


class OwnLoss(Loss):
    """The loss that the module computes itself."""

    per_sample = False
    takes_trees = True

    def term(self, y_pred: Any, y_true: Any, weight: Any, reading: Reading, size: int) -> Term:
        loss = own_loss_of(y_pred)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (1,)):
            raise NoLossError(
                "compile() was given no loss, so the module must return a scalar or an output "
                f"with a 'loss' entry, but it returned {describe(y_pred)}. Pass one, such as "
                "loss='cross_entropy' or loss='mse', or give the module its labels."
            )
        if weight is not None:
            raise ValueError(
                "The module's own loss is one number for the batch, so sample_weight and "
                "class_weight cannot be applied to it. Pass a loss to compile()."
            )
        return Term(loss.reshape(()), size)


def find_loss(name: str) -> Callable[[], Any] | None:
    return find_name(plain_name(name).removesuffix("loss"), NAMES)


def known_loss(loss: Any) -> Loss | None:
    """Recognise our own objects, and torch's objects and functions."""
    if isinstance(loss, TaskLoss) and type(loss).forward is TaskLoss.forward:
        return ObjectLoss(loss)
    loss = as_torch_object(loss)
    return None if torch_class(loss) is None else TorchLoss(loss)


def resolve_loss(loss: Any) -> Loss:
    if loss is None:
        return OwnLoss()
    if isinstance(loss, str):
        name, loss = loss, (find_loss(loss) or look_up("loss", loss, NAMES))()
        if isinstance(loss, NamedLoss):
            loss.label = f"The loss {name!r}"
            return loss
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an object: {loss.__name__}().")
    if not callable(loss):
        raise TypeError(
            f"A loss must be a name, a torch loss or a function, but got {describe(loss)}."
        )
    return known_loss(loss) or FunctionLoss(loss)
