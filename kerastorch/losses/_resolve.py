"""From what `compile` was given as a loss to something that gives a `Term`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kerastorch._base.messages import check_choice, check_number, find_name, look_up, plain_name
from kerastorch._base.tree import describe
from kerastorch.losses import _classification as classes
from kerastorch.losses import _regression as numbers
from kerastorch.losses._arguments import loss_args
from kerastorch.losses._base import LossAdapter
from kerastorch.losses._functions import FunctionLoss
from kerastorch.losses._keras_arguments import checked_share, refuse_keras_object
from kerastorch.losses._keras_functions import as_keras_object
from kerastorch.losses._loss import ClassLoss, Loss, as_tensors, check_order
from kerastorch.losses._order import check_probabilities, checks_order, keywords_needed, snake_case
from kerastorch.losses._spec import OutputSpec
from kerastorch.losses._sum import SumLoss
from kerastorch.losses._torch import TorchLoss, as_torch_object, torch_class

_NLL = partial(classes.CategoricalCrossentropy)  # On log-probabilities, as no option of a class is.
_SPELLINGS: dict[str, Callable[[], Loss]] = {
    "cross_entropy categorical_crossentropy sparse_categorical_crossentropy": partial(
        classes.CategoricalCrossentropy, from_logits=True
    ),
    "binary_cross_entropy bce bce_with_logits binary_cross_entropy_with_logits": partial(
        classes.BinaryCrossentropy, from_logits=True
    ),
    "nll": _NLL,
    "kl_divergence kld kl_div": partial(classes.KLDivergence, from_logits=True),
    "hinge": classes.Hinge,
    "squared_hinge": classes.SquaredHinge,
    "categorical_hinge": classes.CategoricalHinge,
    "mse mean_squared_error": numbers.MeanSquaredError,
    "mae mean_absolute_error l1": numbers.MeanAbsoluteError,
    "huber smooth_l1": numbers.Huber,
    "mape mean_absolute_percentage_error": numbers.MeanAbsolutePercentageError,
    "msle mean_squared_logarithmic_error": numbers.MeanSquaredLogarithmicError,
    "log_cosh": numbers.LogCosh,
    "poisson poisson_nll": partial(numbers.Poisson, from_logits=True),
    "cosine cosine_similarity": numbers.CosineSimilarity,
    "focal": classes.Focal,
    "binary_focal_crossentropy": partial(classes.Focal, task="binary"),
    "categorical_focal_crossentropy": partial(classes.Focal, alpha=0.25, task="categorical"),
    "dice": partial(classes.Dice, from_logits=True),
    "quantile pinball": numbers.Quantile,
}
NAMES = {name: make for names, make in _SPELLINGS.items() for name in names.split()}
# The parts that serve direct calls. As an attribute, they would put private classes in a file.
_PARTS: "WeakKeyDictionary[Sum, dict[str, LossAdapter]]" = WeakKeyDictionary()


class Sum(nn.Module):
    """The weighted sum of several losses of one output, such as `Sum("bce", "dice")`.

    In `compile`, each part is also logged before its weight is applied, as "bce_loss" and
    "dice_loss", unless a metric has that key. The parts must agree on what the output is, such as
    logits. A distance such as "mse" beside a classification loss is computed on the probabilities.

    A direct call reads the output as `compile` does, so strings take logits. If swapped arguments
    would silently give another number, as with "mape", pass `y_true` and `y_pred` by keyword.

    Args:
        *losses: The losses. Each is a string, a loss object or a function.
        weights: A factor for each loss. The default is 1 for all.

    Example:
        >>> from kerastorch.losses import Sum
        >>> Sum("mse", "mae", weights=[1, 10])([0.0], [2.0]).item()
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
        SumLoss(self, self._parts())  # Refuses parts that cannot go together.

    @checks_order
    @loss_args
    def forward(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """Return the weighted sum of the losses, as a scalar. Calling the object runs this."""
        (y_true, y_pred), loss = as_tensors(y_true, y_pred), self._direct()
        if loss.scale == "probabilities":
            check_probabilities("This Sum", y_pred)
        if sample_weight is not None:
            sample_weight = torch.as_tensor(sample_weight, dtype=y_pred.dtype, device=y_pred.device)
        return loss.term(y_pred, y_true, sample_weight, spec_for(loss, None), len(y_pred)).value

    def extra_repr(self) -> str:
        """Return the parts and their weights, as `repr` shows them."""
        return f"{[name_of(loss) for loss in self.losses]}, weights={self.weights}"

    def _check_order(self, y_true: Any, y_pred: Any) -> None:
        loss = self._direct()
        if not (loss.symmetric or loss.quantiles) and loss.scale in (None, "log_rates"):
            raise keywords_needed("Sum(...)")
        check_order("Sum", y_true, y_pred, spec_for(loss, None))

    def _direct(self) -> SumLoss:
        if self not in _PARTS:  # A function among them learns its order once.
            _PARTS[self] = self._parts()
        return SumLoss(self, _PARTS[self])

    def _parts(self) -> dict[str, LossAdapter]:
        parts: dict[str, LossAdapter] = {}
        for index, loss in enumerate(self.losses):
            name = name_of(loss).removesuffix("_loss")
            parts[f"{name}_{index + 1}" if name in parts else name] = resolve_loss(loss)
        return parts


def name_of(given: Any) -> str:
    """Return the name under which a loss or a metric's function is logged."""
    if isinstance(given, str):
        return given
    if isinstance(given, Loss) and given.name:
        return given.name
    given = given if hasattr(given, "__name__") else getattr(given, "func", given)
    return str(getattr(given, "__name__", snake_case(type(given).__name__))).strip("<>")


def find_loss(name: str) -> Callable[[], Loss] | None:
    return find_name(plain_name(name).removesuffix("loss"), NAMES)


def known_loss(loss: Any) -> LossAdapter | None:
    """Recognise our own objects, and torch's objects and functions."""
    loss = as_keras_object(loss)
    forward = getattr(type(loss), "forward", None)  # A subclass with its own is a function.
    if forward is Sum.forward:
        return SumLoss(loss, loss._parts())
    if forward is Loss.forward and type(loss).__call__ is nn.Module.__call__:
        return ClassLoss(loss)
    loss = as_torch_object(loss)
    return None if torch_class(loss) is None else TorchLoss(loss)


def resolve_loss(loss: Any) -> LossAdapter:
    if isinstance(loss, str):
        make = find_loss(loss) or look_up("loss", loss, NAMES)
        return ClassLoss(make(), loss, "log_probabilities" if make is _NLL else None)
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}. Pass an object: {loss.__name__}().")
    refuse_keras_object(loss, "losses")
    if not callable(loss):
        raise TypeError(
            f"A loss must be a name, a torch loss or a function, but got {describe(loss)}."
        )
    label = f"The loss {getattr(loss, '__name__', type(loss).__name__)}"
    return known_loss(loss) or FunctionLoss(loss, label)


def smooth_labels(losses: Mapping[Any, LossAdapter | None], asked: Any) -> None:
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
    loss: LossAdapter | None, from_logits: Any, axis: Any = None, ignored: Any = -100
) -> OutputSpec:
    """Return what an output means, from its loss and `compile`'s three arguments for it."""
    check_choice("from_logits", from_logits, [None, True, False])
    check_choice("class_axis", axis, [None, -1, 1, 2, 3, 4, -2, -3])
    skips_nan = isinstance(ignored, Real) and math.isnan(ignored)
    ignored = -100 if skips_nan else ignored
    if isinstance(ignored, bool) or not hasattr(ignored, "__index__"):
        raise ValueError(
            f"ignore_index must be a whole number or float('nan'), but got {ignored!r}."
        )
    loss = loss or LossAdapter()
    scale, asked = loss.scale, from_logits
    if asked is not None and scale != "margins":
        if scale == "log_rates" and loss.named and not loss.fixed_scale:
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
        loss.kind,
        scale,
        axis,
        int(ignored),
        keras=loss.keras,
        quantiles=loss.quantiles,
        skips_nan=skips_nan,
    )


def output_spec(loss: Any, from_logits: bool | None = None) -> OutputSpec:
    """Work out what a module's output means under a loss, as `compile` does.

    Args:
        loss: A string, a loss object or a function.
        from_logits: Whether the output is logits, as in `compile`. `None` lets the loss decide.

    Returns:
        An `OutputSpec`.

    Example:
        >>> from kerastorch.losses import output_spec
        >>> spec = output_spec("cross_entropy")
        >>> spec.kind, spec.scale
        ('categorical', 'logits')
    """
    return spec_for(None if loss is None else resolve_loss(loss), from_logits)
