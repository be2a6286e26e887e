"""What can go wrong when a file is read."""

from __future__ import annotations


class LoadError(ValueError):
    """A file is damaged, is of another kind, or does not fit the model it is loaded into."""

    __module__ = "kerastorch"


class MissingObjectError(LoadError):
    """A sound file needs a class, function or value that this process does not have."""
