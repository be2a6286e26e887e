"""Stacks in tests, whose fits are too few and too short for the package to choose one."""

from contextlib import contextmanager
from unittest import mock

from kerastorch._fast.stacked import member
from kerastorch.sklearn import train_together


def low_costs():
    return mock.patch.multiple(member, _STACK_COST=1, _ROUND_COST=0)


@contextmanager
def always_together():
    """Do as `train_together`, but stack any two fits that are alike."""
    with low_costs(), train_together():
        yield
