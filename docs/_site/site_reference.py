"""Writes the reference from each public module's `__all__`: a page for each name.

Each method of `Model` has a page too. A name that is exported twice is documented where it is
defined, and the other module's table links there.
"""

import functools
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import kerastorch
from kerastorch._base.missing_names import LeftOut

_ONLY_RETURNED = ("Comparison", "FitState", "Report")  # Their constructors take private objects.


@functools.cache
def modules() -> list[ModuleType]:
    """Return the package, and every module in it that has no underscore before its name."""

    def walk(module: ModuleType) -> Iterator[ModuleType]:
        yield module
        for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
            if not found.name.startswith("_"):
                yield from walk(importlib.import_module(f"{module.__name__}.{found.name}"))

    return list(walk(kerastorch))


def exports(module: ModuleType) -> dict[str, Any]:
    """Return what `module` exports, by name, without its submodules."""
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


@functools.cache
def homes() -> dict[str, str]:
    """Map each public path to the path under which its object is documented."""
    paths: dict[object, list[tuple[bool, bool, str]]] = {}
    for module in modules():
        for name, value in exports(module).items():
            path = f"{module.__name__}.{name}"
            if not _has_page(value):
                paths[path] = [(False, False, path)]
                continue
            # The best path is in the package that defines the object, and ends in its own name.
            rank = (not value.__module__.startswith(module.__name__), name != value.__name__)
            paths.setdefault((value.__module__, value.__qualname__), []).append((*rank, path))
    return {
        path: min(same, key=lambda one: (*one[:2], one[2].count(".")))[2]
        for same in paths.values()
        for *_, path in same
    }


def pages() -> Iterator[tuple[str, str]]:
    """Yield the name and the reStructuredText of each page."""
    for module in modules():
        prefix, rows, children, aliases = module.__name__, [], [], []
        for name, value in exports(module).items():
            path = f"{prefix}.{name}"
            if not _has_page(value):
                aliases.append(f".. autodata:: {name}\n   :no-value:\n")
            elif (home := homes()[path]) != path:
                rows.append([f":py:obj:`{name} <{home}>`", f"Another name for `{home}`."])
            else:
                rows.append([f":py:obj:`{name} <{home}>`", _summary(value)])
                children.append(path)
                yield from _object_pages(prefix, name, value)
        parts = [f".. automodule:: {prefix}\n", _table(rows), *aliases, _toctree(children)]
        yield _page(prefix, prefix, parts)


def _has_page(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def _object_pages(prefix: str, name: str, value: Any) -> Iterator[tuple[str, str]]:
    path, current = f"{prefix}.{name}", f".. currentmodule:: {prefix}\n"
    if not inspect.isclass(value):
        yield _page(path, name, [current, f".. autofunction:: {name}\n"])
        return
    members = _members(value)
    apart = [one for one in members if value is kerastorch.Model and callable(getattr(value, one))]
    here = [one for one in members if one not in apart]
    parts = [current, f".. autoclass:: {name}{'()' * (name in _ONLY_RETURNED)}"]
    if here:
        parts += [f"   :members: {', '.join(here)}", "   :member-order: bysource"]
    bases = [_path_of(base) for base in value.__mro__[1:] if _path_of(base)]
    if bases:
        parts.append(f"\n   It has the methods of its base class, :py:class:`~{bases[0]}`.")
    if apart:
        rows = [[f":py:obj:`~{path}.{one}`", _summary(getattr(value, one))] for one in apart]
        entries = [f"{one} <{path}.{one}>" for one in apart]
        parts += ["\nMethods\n-------\n", _table(rows), _toctree(entries)]
    yield _page(path, name, parts)
    for one in apart:
        yield _page(f"{path}.{one}", f"{name}.{one}", [current, f".. automethod:: {name}.{one}\n"])


def _path_of(cls: type) -> str | None:
    """Return the public path of one of our classes, or None for any other class."""
    for module in modules():
        if cls.__name__ in module.__all__ and getattr(module, cls.__name__) is cls:
            return homes()[f"{module.__name__}.{cls.__name__}"]
    return None


def _members(cls: type) -> list[str]:
    """Return the documented members that no public base class shows on a page of its own."""
    shown = {one for base in cls.__mro__[1:] if _path_of(base) for one in base.__mro__}
    owners = [c for c in cls.__mro__ if c.__module__.startswith("kerastorch") and c not in shown]
    names = dict.fromkeys(name for owner in owners for name in vars(owner))
    return [
        name
        for name in names
        if (name == "__call__" or not name.startswith("_"))
        and not re.fullmatch(r"set_\w+_request", name)  # scikit-learn adds these to each class.
        and hasattr(type(member := inspect.getattr_static(cls, name)), "__get__")
        and not inspect.ismemberdescriptor(member)
        and not isinstance(member, LeftOut)
        and member.__doc__
    ]


def _summary(value: object) -> str:
    return " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())


def _page(path: str, title: str, parts: list[str]) -> tuple[str, str]:
    title = title.replace("_", r"\_")
    return f"reference/{path}.rst", "\n".join([title, "=" * len(title), "", *parts, ""])


def _toctree(names: list[str]) -> str:
    return "".join([".. toctree::\n   :hidden:\n\n", *(f"   {name}\n" for name in names)])


def _table(rows: list[list[str]], header: bool = False) -> str:
    cells = [f"   {' ' if i else '*'} - {cell}" for row in rows for i, cell in enumerate(row)]
    head = [".. list-table::", f"   :header-rows: {int(header)}", ""]
    return "\n".join([*head, *cells, ""]) if rows else ""


def convert_markdown(*arguments: Any) -> None:
    """Rewrite the Markdown in a docstring as reStructuredText: tables, and plurals of code."""
    lines, converted = arguments[-1], []
    text = re.sub(r"(`[^`]+`)(\w?)", lambda m: m[1] + (m[2] and f"\\ {m[2]}"), "\n".join(lines))
    lines[:] = text.split("\n")
    for is_table, run in itertools.groupby(lines, lambda line: bool(re.match(r" *\|.*\|$", line))):
        group = list(run)
        if is_table and len(group) > 2 and re.fullmatch(r"[ |:-]+", group[1]):
            indent = group[0][: group[0].index("|")]
            rows = [[c.strip() for c in line.split("|")[1:-1]] for line in group[:1] + group[2:]]
            group = [indent + line for line in ["", *_table(rows, header=True).split("\n")]]
        converted += group
    lines[:] = converted
