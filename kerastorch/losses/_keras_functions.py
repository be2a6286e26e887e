"""Keras's loss functions. Each takes `(y_true, y_pred)`, and returns one value a sample."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kerastorch.losses import _classification as classes
from kerastorch.losses import _regression as numbers
from kerastorch.losses._loss import Loss

# In `compile`, such a function stands for its class with the defaults.
CLASSES: dict[Callable[..., Tensor], type[Loss]] = {}


def _function(name: str, cls: type[Loss]) -> Callable[..., Tensor]:
    def function(y_true: Any, y_pred: Any, **options: Any) -> Tensor:
        return cls(**options).call(y_true, y_pred)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""Return the `{cls.__name__}` loss of each sample, without reduction.

    Passed to `compile`, as a loss or a metric, this function stands for that class with its
    default arguments.

    Args:
        y_true: The targets, as a tensor, an array or a list.
        y_pred: The predictions, in the form that the class takes.
        **options: Arguments of the class.
    """
    CLASSES[function] = cls
    return function


def as_keras_object(loss: Any) -> Any:
    """Return the object that stands for one of these functions, or `loss` unchanged."""
    cls = next((cls for function, cls in CLASSES.items() if function is loss), None)
    return loss if cls is None else cls()


binary_crossentropy = _function("binary_crossentropy", classes.BinaryCrossentropy)
binary_focal_crossentropy = _function("binary_focal_crossentropy", classes.BinaryFocalCrossentropy)
categorical_crossentropy = _function("categorical_crossentropy", classes.CategoricalCrossentropy)
categorical_focal_crossentropy = _function(
    "categorical_focal_crossentropy", classes.CategoricalFocalCrossentropy
)
categorical_hinge = _function("categorical_hinge", classes.CategoricalHinge)
cosine_similarity = _function("cosine_similarity", numbers.CosineSimilarity)
hinge = _function("hinge", classes.Hinge)
huber = _function("huber", numbers.Huber)
kl_divergence = _function("kl_divergence", classes.KLDivergence)
log_cosh = _function("log_cosh", numbers.LogCosh)
mean_absolute_error = _function("mean_absolute_error", numbers.MeanAbsoluteError)
mean_absolute_percentage_error = _function(
    "mean_absolute_percentage_error", numbers.MeanAbsolutePercentageError
)
mean_squared_error = _function("mean_squared_error", numbers.MeanSquaredError)
mean_squared_logarithmic_error = _function(
    "mean_squared_logarithmic_error", numbers.MeanSquaredLogarithmicError
)
poisson = _function("poisson", numbers.Poisson)
sparse_categorical_crossentropy = _function(
    "sparse_categorical_crossentropy", classes.SparseCategoricalCrossentropy
)
squared_hinge = _function("squared_hinge", classes.SquaredHinge)
