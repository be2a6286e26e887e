"""Loss classes and functions, and the strings that `Model.compile` accepts as losses.

**Strings.** A string is a preset of one of the classes. Unlike in Keras, the classification losses
then take logits: "bce" is `BinaryCrossentropy(from_logits=True)`. Strings ignore case and
underscores and may end in "loss", so "CrossEntropyLoss" works too.

| String | The module returns | Targets |
|---|---|---|
| "cross_entropy" | Logits | Class indices, or one-hot or soft rows |
| "categorical_crossentropy", "sparse_categorical_crossentropy" | Logits | The same |
| "kl_divergence", "kld", "kl_div" | Logits | The same |
| "categorical_focal_crossentropy" | Logits | The same |
| "nll" | Log-probabilities | The same |
| "binary_cross_entropy", "bce" | A logit for each label | 0 to 1 |
| "bce_with_logits", "binary_cross_entropy_with_logits" | A logit for each label | 0 to 1 |
| "binary_focal_crossentropy" | A logit for each label | 0 to 1 |
| "focal" | Logits | Class indices, or 0 to 1 for a single logit |
| "dice" | Logits | A mask of the output's size, or class indices |
| "hinge", "squared_hinge" | Margins | 0 and 1, or -1 and 1 |
| "categorical_hinge" | Margins | Class indices or one-hot rows |
| "mse", "mean_squared_error" | Values | Values |
| "mae", "mean_absolute_error", "l1" | Values | Values |
| "mape", "mean_absolute_percentage_error" | Values | Values |
| "msle", "mean_squared_logarithmic_error" | Values | Values |
| "huber", "smooth_l1", "log_cosh" | Values | Values |
| "quantile", "pinball" | The median | Values |
| "poisson", "poisson_nll" | The logarithms of rates | Counts |
| "cosine", "cosine_similarity" | Vectors | Vectors |

If the module ends in a softmax or a sigmoid, or for "poisson" in an exponential, a softplus or a
ReLU, pass `from_logits=False` to `compile`. Otherwise that is an error, because the loss would
apply an activation a second time. Only the squared, absolute and Huber losses accept complex
numbers.

**Classes.** Every class is called as `loss(y_true, y_pred, sample_weight=None)`, with the target
first. Those with Keras's names take probabilities unless they have `from_logits=True`, and a value
outside 0 to 1 is an error. `Dice` differs from Keras's. A direct call is also an error if the
arguments seem to be swapped, because the first cannot be a target or is the only one with a
gradient. Passing them by keyword skips that check.

**PyTorch's losses**, such as `nn.CrossEntropyLoss(weight=...)` or `F.l1_loss`, work in `compile` as
they do in a plain loop. A loss that is a module moves to the model's device, and its parameters are
trained. With `reduction="sum"`, the gradients are summed, and the logged value is the total divided
by the number of samples.

**Your own function** takes the target and the output, in the order that its parameter names show.
One clear name is enough, in any letter case, in the plural or as a word in a longer name. So
`(y, y_hat)` and `(logits, mask)` are both understood.

| Role | Names |
|---|---|
| The target | `y_true`, `target`, `label`, `gt`, `truth`, `actual`, `reference`, `teacher` |
| The output | `y_pred`, `y_hat`, `prediction`, `output`, `logits`, `probs`, `scores`, `recon` |

With no clear name, the function is tried in both orders on the first batch. It is accepted if only
one order runs, or if both give the same value and gradient.

Return one value for each sample, so that weights can be applied. A single number is taken to be the
mean over the batch's samples, or over its real tokens if the function skips padding. With
`ignore_index=float("nan")`, your function never sees a missing target. If it needs whole rows, a
row that is only partly missing is an error.

Example:
    >>> from kerastorch import losses
    >>> losses.MeanSquaredError()([[1.0], [3.0]], [[1.0], [1.0]]).item()
    2.0
    >>> losses.mean_squared_error([[1.0], [3.0]], [[1.0], [1.0]])
    tensor([0., 4.])
"""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.losses._classification import (
    BinaryCrossentropy,
    BinaryFocalCrossentropy,
    CategoricalCrossentropy,
    CategoricalFocalCrossentropy,
    CategoricalGeneralizedCrossEntropy,
    CategoricalHinge,
    Circle,
    Dice,
    Focal,
    Hinge,
    KLDivergence,
    SparseCategoricalCrossentropy,
    SparseCategoricalFocalCrossentropy,
    SquaredHinge,
    Tversky,
)
from kerastorch.losses._ctc import CTC
from kerastorch.losses._keras_functions import (
    binary_crossentropy,
    binary_focal_crossentropy,
    categorical_crossentropy,
    categorical_focal_crossentropy,
    categorical_hinge,
    cosine_similarity,
    hinge,
    huber,
    kl_divergence,
    log_cosh,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_error,
    mean_squared_logarithmic_error,
    poisson,
    sparse_categorical_crossentropy,
    squared_hinge,
)
from kerastorch.losses._loss import Loss
from kerastorch.losses._regression import (
    CosineSimilarity,
    Huber,
    LogCosh,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Poisson,
    Quantile,
)
from kerastorch.losses._resolve import Sum, output_spec
from kerastorch.losses._spec import OutputSpec

__all__ = [
    "CTC",
    "BinaryCrossentropy",
    "BinaryFocalCrossentropy",
    "CategoricalCrossentropy",
    "CategoricalFocalCrossentropy",
    "CategoricalGeneralizedCrossEntropy",
    "CategoricalHinge",
    "Circle",
    "CosineSimilarity",
    "Dice",
    "Focal",
    "Hinge",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "Loss",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "OutputSpec",
    "Poisson",
    "Quantile",
    "SparseCategoricalCrossentropy",
    "SparseCategoricalFocalCrossentropy",
    "SquaredHinge",
    "Sum",
    "Tversky",
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
    "categorical_hinge",
    "cosine_similarity",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "output_spec",
    "poisson",
    "sparse_categorical_crossentropy",
    "squared_hinge",
]

_ADVICE = {
    "get serialize deserialize": "Pass names and objects to compile(). Model.save stores them.",
    "Reduction": "Pass the reduction as a string, such as reduction='sum'.",
    "circle": "Use Circle(reduction='none').",
    "ctc": "Use CTC(reduction='none').",
    "dice": "Use Dice(), which scores each sample, or Tversky(), whose defaults are Keras's Dice.",
    "tversky": "Use Tversky(reduction='none').",
    "categorical_generalized_cross_entropy": "Use CategoricalGeneralizedCrossEntropy().",
    "sparse_categorical_focal_crossentropy": "Use SparseCategoricalFocalCrossentropy().",
    "MSE mse": "Use mean_squared_error.",
    "MAE mae": "Use mean_absolute_error.",
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)
