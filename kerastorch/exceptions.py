"""The categories of kerastorch's warnings, for use with Python's `warnings` filters.

A warning never means that a result is wrong: in that case kerastorch raises an error. Errors are
Python's built-in exceptions, apart from `kerastorch.LoadError`.

Example:
    >>> import warnings
    >>> import kerastorch as kt
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", kt.exceptions.PerformanceWarning)
"""

__all__ = [
    "AdviceWarning",
    "FileWarning",
    "KerastorchWarning",
    "PerformanceWarning",
    "TrackerWarning",
]


class KerastorchWarning(UserWarning):
    """The base class of every warning that kerastorch issues."""


class AdviceWarning(KerastorchWarning):
    """The call does what it says, but another choice would probably serve you better.

    For example, `"sgd"` with no `learning_rate` has torch's default rate, a tenth of Keras's.
    """


class FileWarning(KerastorchWarning):
    """A file will need help to load, or holds more than was loaded from it.

    For example, a saved model names a function that you will have to pass in `custom_objects`.
    """


class PerformanceWarning(KerastorchWarning):
    """The result is correct, but takes longer than it could.

    For example, `jit_compile=True` has fallen back to eager training.
    """


class TrackerWarning(KerastorchWarning):
    """A logger could not deliver some of its logs. Training is not affected.

    For example, an MLflow server was still unreachable when `fit` ended.
    """
