"""From what `compile` was given as a loss to something that gives a `Term`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kerastorch._base.messages import check_choice, check_number, find_name, look_up, plain_name
from kerastorch._base.tree import describe
from kerastorch.losses import _keras
from kerastorch.losses import _named as formulas
from kerastorch.losses._base import Loss, Term, weighted_mean
from kerastorch.losses._functions import UserFunction, snake_case
from kerastorch.losses._keras_arguments import checked_share, refuse_keras_object
from kerastorch.losses._keras_functions import as_keras_object
from kerastorch.losses._named import NamedLoss
from kerastorch.losses._objects import Dice, Focal, ObjectLoss, Quantile, QuantileLoss, TaskLoss
from kerastorch.losses._spec import Kind, OutputSpec, Scale
from kerastorch.losses._sum import SumLoss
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
    "quantile pinball": Quantile,
}
NAMES = {name: make for names, make in _SPELLINGS.items() for name in names.split()}


class FunctionLoss(Loss):
    """Any other callable. It returns one value a sample (or position), or the batch's mean."""

    per_sample = False
    takes_trees = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module = function
        self._call = UserFunction(function, gradient=True)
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


class Sum(nn.Module):
    """Several losses of one output, added up under `weights`. Each is a name, object or function.

    Example:
        >>> import torch
        >>> Sum("mse", "mae", weights=[1, 10])(torch.tensor([2.0]), torch.tensor([0.0])).item()
        24.0
    """

    def __init__(self, *losses: Any, weights: Sequence[float] | None = None) -> None:
        super().__init__()
        weights = [1.0] * len(losses) if weights is None else weights
        if not losses or any(loss is None for loss in losses):
            raise ValueError(f"Sum needs losses, as in Sum('bce', 'dice'), but got {losses}.")
        if isinstance(weights, Mapping | float | int) or len(weights) != len(losses):
            raise ValueError(
                f"weights must be a list with a number for each of the {len(losses)} losses, "
                f"but got {weights!r}."
            )
        for weight in weights:
            check_number("Each of weights", weight)
        self.losses, self.weights = losses, [float(weight) for weight in weights]
        # So that they move to the device, and their parameters are trained.
        self.held = nn.ModuleList(loss for loss in losses if isinstance(loss, nn.Module))
        self._resolved()  # Refuses parts that cannot go together.

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        loss = self._resolved()
        return loss.term(y_pred, y_true, None, spec_for(loss, None), len(y_pred)).value

    def extra_repr(self) -> str:
        return f"{[name_of(loss) for loss in self.losses]}, weights={self.weights}"

    def _resolved(self) -> SumLoss:
        parts: dict[str, Loss] = {}
        for index, loss in enumerate(self.losses):
            name = name_of(loss).removesuffix("_loss")
            parts[f"{name}_{index + 1}" if name in parts else name] = resolve_loss(loss)
        return SumLoss(self, parts)


def name_of(given: Any) -> str:
    """Return the name under which a loss or a metric's function is logged."""
    if isinstance(given, str):
        return given
    if isinstance(given, _keras.Loss | Dice) and given.name:
        return given.name
    given = given if hasattr(given, "__name__") else getattr(given, "func", given)
    return str(getattr(given, "__name__", snake_case(type(given).__name__))).strip("<>")


def find_loss(name: str) -> Callable[[], Any] | None:
    return find_name(plain_name(name).removesuffix("loss"), NAMES)


def known_loss(loss: Any) -> Loss | None:
    """Recognise our own objects, and torch's objects and functions."""
    loss = as_keras_object(loss)
    forward = getattr(type(loss), "forward", None)  # A subclass with its own is a function.
    if isinstance(loss, TaskLoss) and forward in (TaskLoss.forward, Dice.forward):
        return ObjectLoss(loss)
    if forward is Quantile.forward:
        return QuantileLoss(loss)
    if forward is Sum.forward:
        return Sum._resolved(loss)
    if forward is _keras.Loss.forward and type(loss).__call__ is nn.Module.__call__:
        return _keras.KerasLoss(loss)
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
    refuse_keras_object(loss, "losses")
    if not callable(loss):
        raise TypeError(
            f"A loss must be a name, a torch loss or a function, but got {describe(loss)}."
        )
    return known_loss(loss) or FunctionLoss(loss)


def smooth_labels(losses: Mapping[Any, Loss | None], asked: Any) -> None:
    """Give `compile`'s label_smoothing, a number or a dict by output, to the losses."""
    by_output = asked if isinstance(asked, Mapping) else {None: asked}
    for name, amount in by_output.items():
        if name is not None and name not in losses:
            raise ValueError(
                f"label_smoothing names the output {name!r}, which has no loss. Use loss's keys."
            )
        chosen = [loss for key, loss in losses.items() if loss and name in (None, key)]
        if checked_share("label_smoothing", amount) and not sum(
            loss.smooth(float(amount)) for loss in chosen
        ):
            raise ValueError(
                f"label_smoothing={asked!r} would have no effect: it applies to the named "
                "cross-entropies, 'nll', 'kl_divergence' and 'focal'. Pass the loss by name, or "
                "give the smoothing to the loss's own object."
            )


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
        elif (loss.named and not loss.fixed_scale) or scale is None:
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
            f"class_axis={axis} would not reach {loss.label}, which keeps classes on axis "
            f"{loss.class_axis}. Pass the loss by name."
        )
    ignored = ignored if loss.ignore_index is None else loss.ignore_index
    axis = loss.class_axis or axis
    return OutputSpec(
        loss.kind, scale, axis, int(ignored), keras=loss.keras, quantiles=loss.quantiles
    )


def output_spec(loss: Any, from_logits: bool | None = None) -> OutputSpec:
    """Return what a module's output means under a loss, as `compile` works it out.

    Example:
        >>> spec = output_spec("cross_entropy")
        >>> spec.kind, spec.scale
        ('categorical', 'logits')
    """
    return spec_for(None if loss is None else resolve_loss(loss), from_logits)
