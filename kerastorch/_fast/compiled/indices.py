"""Checking indices before compiled code does: on several CPU threads, it aborts the process."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

_ALONG_AN_AXIS = (
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
)
Bounds = tuple[Any, int, int, int | None]  # Indices, the least, the end, and one that is exempt.


def check_indices(graph: GraphModule, labels: set[Node]) -> None:
    """Put a check before each operation of a captured graph that takes indices on the CPU.

    `labels` are checked already, and so is what is made from them alone.
    """
    for node in list(graph.graph.nodes):
        if node.all_input_nodes and labels.issuperset(node.all_input_nodes):
            labels.add(node)
        checks: dict[Node, Node] = {}  # One tensor may index two axes.
        for index, *limits in list(_bounds(node, labels)):
            value = _value(index)
            if isinstance(value, Tensor) and value.is_cpu and _is_index(value):
                before = checks.get(index, index)
                with graph.graph.inserting_before(node):
                    checks[index] = graph.graph.call_function(_check(), (before, *limits))
                node.replace_input_with(before, checks[index])
    graph.recompile()


def _value(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def _bounds(node: Node, labels: set[Node]) -> Iterator[Bounds]:
    def given(place: int, name: str, default: Any = None) -> Any:
        return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)

    first = _value(given(0, "input"))
    if node.op not in ("call_function", "call_method") or not isinstance(first, Tensor):
        return
    name = str(getattr(node.target, "__name__", node.target)).rstrip("_")
    if node.target is torch.index_select:  # torch_geometric replaces it by one of another name.
        name = "index_select"
    if name == "embedding" and node.target is torch.nn.functional.embedding:
        yield given(0, "input"), 0, len(_value(given(1, "weight"))), None
    elif name == "one_hot" and (classes := given(1, "num_classes", -1)) > 0:
        yield given(0, "input"), 0, classes, None  # Compiled, it would give a row of zeros.
    elif torch.get_num_threads() == 1 or not first.ndim:
        return  # The kernel's own error arrives, and a check would slow a tiny step.
    elif name in _ALONG_AN_AXIS:
        least = -first.shape[given(1, "dim")] if name == "index_fill" else 0
        yield given(2, "index"), least, first.shape[given(1, "dim")], None
    elif name in ("take", "take_along_dim"):
        axis = given(2, "dim")
        size = first.numel() if axis is None else first.shape[axis]
        yield given(1, "index" if name == "take" else "indices"), -size, size, None
    elif name in ("cross_entropy", "nll_loss") and given(1, "target") not in labels:
        classes = first.shape[first.ndim > 1]
        yield given(1, "target"), 0, classes, given(4, "ignore_index", -100)
    elif node.target in (operator.getitem, operator.setitem) or name == "index_put":
        yield from _in_brackets(first.shape, given(1, "indices"))


def _in_brackets(shape: torch.Size, key: Any) -> Iterator[Bounds]:
    def axes(part: Any) -> int:
        if isinstance(value := _value(part), Tensor):
            return 1 if _is_index(value) else value.ndim  # A mask takes as many as it has.
        return int(not (part is None or part is ... or isinstance(part, bool)))

    parts, axis = key if isinstance(key, tuple | list) else [key], 0
    for part in parts:
        if isinstance(part, Node) and axes(part):
            yield part, -shape[axis], shape[axis], None
        axis += len(shape) - sum(map(axes, parts)) if part is ... else axes(part)


@functools.cache
def _check() -> Any:
    @torch.library.custom_op("kerastorch::checked_indices", mutates_args=())
    def checked(indices: Tensor, least: int, end: int, exempt: int | None) -> Tensor:
        values = indices.numpy()
        values = values if exempt is None else values[values != exempt]
        if values.size and not (least <= values.min() and values.max() < end):
            bad = values.min() if values.min() < least else values.max()
            raise IndexError(f"The index {bad} is outside {least} to {end - 1}.")
        return indices.clone()

    checked.register_fake(lambda indices, *_: indices.clone())
    return torch.ops.kerastorch.checked_indices.default
