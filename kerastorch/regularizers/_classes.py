"""Keras's regularizers."""

from torch import Tensor
from torch.nn.functional import normalize

from kerastorch._base.messages import check_choice, check_number


class Regularizer:
    """The base class of regularizers. To write your own, override `__call__`.

    Example:
        >>> import torch
        >>> from kerastorch.regularizers import Regularizer
        >>> class NonNegative(Regularizer):
        ...     def __call__(self, x):
        ...         return 0.5 * torch.relu(-x).sum()
        >>> NonNegative()(torch.tensor([1.0, -3.0]))
        tensor(1.5000)
    """

    def __call__(self, x: Tensor) -> Tensor:
        """Return the penalty for one parameter, as a scalar tensor.

        Args:
            x: The parameter. During training, one in half precision is first converted to float32.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(x).")

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


def _factor(name: str, value: float) -> float:
    check_number(name, value)
    return float(value)


class L1(Regularizer):
    """Penalize the absolute values of the weights, which pushes many of them towards zero.

    The penalty is `l1 * sum(abs(x))`.

    Args:
        l1: The strength of the penalty.

    Example:
        >>> import torch
        >>> from kerastorch.regularizers import L1
        >>> L1(0.5)(torch.tensor([1.0, -3.0]))
        tensor(2.)
    """

    def __init__(self, l1: float = 0.01) -> None:
        self.l1 = _factor("l1", l1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l1 * x.abs().sum()


class L2(Regularizer):
    """Penalize the squares of the weights, which keeps them small.

    The penalty is `l2 * sum(x ** 2)`. Unlike an optimizer's `weight_decay`, it is part of the
    logged loss.

    Args:
        l2: The strength of the penalty.

    Example:
        >>> import torch
        >>> from kerastorch.regularizers import L2
        >>> L2(0.5)(torch.tensor([1.0, 3.0]))
        tensor(5.)
    """

    def __init__(self, l2: float = 0.01) -> None:
        self.l2 = _factor("l2", l2)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l2 * _sum_of_squares(x)


class L1L2(Regularizer):
    """Apply both an L1 and an L2 penalty, as an elastic net does.

    The penalty is `l1 * sum(abs(x)) + l2 * sum(x ** 2)`.

    Args:
        l1: The strength of the penalty on the absolute values.
        l2: The strength of the penalty on the squares.
    """

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1, self.l2 = _factor("l1", l1), _factor("l2", l2)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l1 * x.abs().sum() + self.l2 * _sum_of_squares(x)


def _sum_of_squares(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).square().sum()


class OrthogonalRegularizer(Regularizer):
    """Encourage the rows or the columns of a weight matrix to be orthogonal to each other.

    The penalty is `factor` times the mean absolute cosine over all pairs. A parameter that does not
    have exactly two dimensions is an error.

    Args:
        factor: The strength of the penalty.
        mode: `"rows"` or `"columns"`. Torch stores a `Linear` layer's weight transposed compared
            with a Keras `Dense` kernel, so swap the two when you port a Keras model.
    """

    def __init__(self, factor: float = 0.01, mode: str = "rows") -> None:
        check_choice("mode", mode, ["rows", "columns"])
        self.factor, self.mode = _factor("factor", factor), mode

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            raise ValueError(
                f"OrthogonalRegularizer needs a matrix, but got the shape {tuple(x.shape)}. Give "
                "it a pattern that matches only matrices, such as 'head.weight'."
            )
        units = normalize(x if self.mode == "rows" else x.T, dim=1)
        pairs = max(1, len(units) * (len(units) - 1) // 2)
        return self.factor * (units @ units.T).triu(1).abs().sum() / pairs
