"""Keras's regularizers."""

from torch import Tensor
from torch.nn.functional import normalize

from kerastorch._base.messages import check_choice, check_number


class Regularizer:
    """The base class. A subclass writes `__call__`, from one parameter to its penalty."""

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(x).")

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


def _factor(name: str, value: float) -> float:
    check_number(name, value)
    return float(value)


class L1(Regularizer):
    """`l1` times the sum of the absolute values."""

    def __init__(self, l1: float = 0.01) -> None:
        self.l1 = _factor("l1", l1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l1 * x.abs().sum()


class L2(Regularizer):
    """`l2` times the sum of the squares.

    Example:
        >>> import torch
        >>> L2(0.5)(torch.tensor([1.0, 3.0]))
        tensor(5.)
    """

    def __init__(self, l2: float = 0.01) -> None:
        self.l2 = _factor("l2", l2)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l2 * _sum_of_squares(x)


class L1L2(Regularizer):
    """The sum of an `L1` and an `L2`."""

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1, self.l2 = _factor("l1", l1), _factor("l2", l2)

    def __call__(self, x: Tensor) -> Tensor:
        return self.l1 * x.abs().sum() + self.l2 * _sum_of_squares(x)


def _sum_of_squares(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).square().sum()


class OrthogonalRegularizer(Regularizer):
    """`factor` times the mean absolute cosine between two rows, or two columns, of a matrix.

    These are of torch's matrix: a `Linear`'s rows are the columns of a Keras `Dense`'s kernel.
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
