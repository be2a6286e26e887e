"""Nested tuples, lists, mappings and dataclasses, walked leaf by leaf."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    # A PackedSequence is a named tuple, but one of its fields has to stay on the CPU.
    if tree is None or isinstance(tree, torch.Tensor | PackedSequence):
        return None
    if isinstance(tree, tuple | list):
        return enumerate(tree)
    if isinstance(tree, Mapping):
        return tree.items()
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(f.name, getattr(tree, f.name)) for f in dataclasses.fields(tree) if f.init]
    return None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to every leaf but `None`. A mapping of any class becomes a `dict`."""
    children = _children(tree)
    if children is None:
        return None if tree is None else function(tree)
    mapped = {key: map_leaves(function, child) for key, child in children}
    if isinstance(tree, Mapping):
        return mapped
    if isinstance(tree, list):
        return list(mapped.values())
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(mapped.values())
    return dataclasses.replace(tree, **mapped)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf but `None`, with the expression that reaches it, such as `x['image']`."""
    children = _children(tree)
    if children is not None:
        for key, child in children:
            yield from named_leaves(child, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def leaves(tree: Any) -> list[Any]:
    if type(tree) is torch.Tensor:
        return [tree]
    return [] if tree is None else [leaf for _, leaf in named_leaves(tree)]


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """Return `tree` with its leaves replaced by `values`, in order."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return function(tree)
    return map_leaves(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, tree)


def describe(tree: Any) -> str:
    """Say what a value is, for an error message."""
    if tree is None:
        return "None"
    if isinstance(tree, Mapping):
        return f"a mapping with the keys {list(tree)}"
    if isinstance(tree, tuple | list):
        return f"a {type(tree).__name__} of {len(tree)}"
    if hasattr(tree, "shape"):
        return f"a {type(tree).__name__} of shape {tuple(tree.shape)}"
    return f"a {type(tree).__name__}"


def with_batch_axis(output: torch.Tensor, size: int) -> torch.Tensor:
    """Give back the first axis that `squeeze()` takes from a batch of one row."""
    return output.unsqueeze(0) if size == 1 and 1 not in output.shape else output
