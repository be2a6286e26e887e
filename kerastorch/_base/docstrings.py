"""Descriptions of arguments that many docstrings share, written once."""

import inspect
import re
from typing import TypeVar

Documented = TypeVar("Documented")

_ARGS = re.compile(r"^Args:\n((?:(?: .*)?\n)*)", re.MULTILINE)
_ENTRY = re.compile(r"^    \*{0,2}(\w+):.*\n(?:\n*     .*\n)*", re.MULTILINE)
_SECTION = re.compile(r"^[A-Z][A-Za-z ]*:\n    |\Z", re.MULTILINE)


def _entries(section: str) -> dict[str, str]:
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section)}


class SharedArgs:
    """A decorator that completes the `Args:` section of a function's or a class's docstring.

    It adds the entries for arguments that the signature has and the docstring lacks, and puts
    the section in the order of the signature. Several such decorators can be stacked.

    Example:
        >>> shared = SharedArgs('''
        ...     axis: The axis to reduce.
        ...     name: The key in the logs.
        ... ''')
        >>> @shared
        ... def total(name):
        ...     '''Add up the values.'''
        >>> print(total.__doc__)
        Add up the values.
        <BLANKLINE>
        Args:
            name: The key in the logs.
    """

    def __init__(self, entries: str) -> None:
        lines = inspect.cleandoc("\n" + entries).rstrip().splitlines()
        self._entries = _entries("".join(f"    {line}".rstrip() + "\n" for line in lines))

    def __call__(self, documented: Documented) -> Documented:
        if not documented.__doc__:  # As under python -OO.
            return documented
        text = inspect.cleandoc(documented.__doc__).rstrip() + "\n\n"
        found = _ARGS.search(text)
        own = _entries(found[1]) if found else {}
        known = self._entries | own
        names = inspect.signature(documented).parameters  # type: ignore[arg-type]
        # An entry of its own for an argument that is gone stays, so that the tests see it.
        if section := "".join(known[name] for name in {**names, **own} if name in known):
            first = _SECTION.search(text)
            assert first is not None
            start, end = found.span() if found else (first.start(), first.start())
            documented.__doc__ = f"{text[:start]}Args:\n{section}\n{text[end:]}".rstrip()
        return documented
