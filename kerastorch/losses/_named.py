"""The former place of these names."""

from kerastorch.losses._classification import cross_entropy
from kerastorch.losses._loss import EPSILON, line_up

__all__ = ["EPSILON", "cross_entropy", "line_up"]
