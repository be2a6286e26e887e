"""The classes of kerastorch's warnings, for `warnings.filterwarnings`.

No warning stands in for a right result: where a result would be wrong, kerastorch raises.

Example:
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", PerformanceWarning)
"""

__all__ = [
    "AdviceWarning",
    "FileWarning",
    "KerastorchWarning",
    "PerformanceWarning",
    "TrackerWarning",
]


class KerastorchWarning(UserWarning):
    """The base of every warning that kerastorch gives."""


class AdviceWarning(KerastorchWarning):
    """The call does what it says, but another would probably serve you better."""


class FileWarning(KerastorchWarning):
    """A file needs help to load, or holds more than was loaded from it."""


class PerformanceWarning(KerastorchWarning):
    """The result is right, but comes more slowly than it could."""


class TrackerWarning(KerastorchWarning):
    """A tracker did not get something. Training is not affected."""
