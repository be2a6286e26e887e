"""From what `compile` was given as a loss to something that gives a `Term`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_choice, find_name, look_up, plain_name
from kerastorch._base.tree import describe
from kerastorch.losses import _named as formulas
from kerastorch.losses._base import Loss, Term, weighted_mean
from kerastorch.losses._functions import UserFunction
from kerastorch.losses._named import NamedLoss
from kerastorch.losses._objects import Dice, Focal, ObjectLoss, TaskLoss
from kerastorch.losses._spec import Kind, OutputSpec, Scale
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

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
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


class OwnLoss(Loss):
    """The loss that the module computes itself."""

    per_sample = False
    takes_trees = True

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        loss = own_loss_of(y_pred)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (1,)):
            raise ValueError(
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


def spec_for(
    loss: Loss | None, from_logits: Any, axis: Any = None, ignored: Any = -100
) -> OutputSpec:
    """Return what an output means, from its loss and `compile`'s three arguments for it."""
    check_choice("from_logits", from_logits, [None, True, False])
    check_choice("class_axis", axis, [None, -1, 1, 2, 3, 4, -2, -3])
    if isinstance(ignored, bool) or not hasattr(ignored, "__index__"):
        raise ValueError(f"ignore_index must be a whole number, but got {ignored!r}.")
    loss = loss or Loss()
    scale, asked = loss.scale, from_logits
    if asked is not None and scale != "margins":
        if scale == "log_rates" and loss.named:
            scale = scale if asked else None
        elif loss.named or scale is None:
            scale = "logits" if asked else "probabilities"
        elif asked == (scale == "probabilities"):
            raise ValueError(
                f"from_logits={asked} contradicts {loss.label}, which takes {scale}. "
                "Remove from_logits, or pass the loss by name."
            )
    if loss.kind == "regression" and scale is None:
        scale = "probabilities"  # The output estimates the target, so for 0 and 1 it is one.
    if loss.ignore_index is not None and ignored not in (-100, loss.ignore_index):
        raise ValueError(
            f"ignore_index={ignored} would not reach {loss.label}, which has its own. "
            "Pass it to that loss instead, or pass the loss by name."
        )
    if loss.class_axis is not None and axis not in (None, loss.class_axis):
        raise ValueError(
            f"class_axis={axis} would not reach {loss.label}, which keeps classes on axis 1. "
            "Pass the loss by name."
        )
    ignored = ignored if loss.ignore_index is None else loss.ignore_index
    return OutputSpec(loss.kind, scale, loss.class_axis or axis, int(ignored))


def output_spec(loss: Any, from_logits: bool | None = None) -> OutputSpec:
    """Return what a module's output means under a loss, as `compile` works it out.

    Example:
        >>> spec = output_spec("cross_entropy")
        >>> spec.kind, spec.scale
        ('categorical', 'logits')
    """
    return spec_for(None if loss is None else resolve_loss(loss), from_logits)
