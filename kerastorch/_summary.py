"""The table that `Model.summary` prints: layers, output shapes, parameters and memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._base.messages import check_count
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._base.undo import dry_run
from kerastorch._engine.learner import Learner
from kerastorch._families.keras_layers import children_of, weights_of


@dataclass(slots=True)
class _Calls:
    shapes: list[str] = field(default_factory=list)  # One entry for each call.
    output_bytes: int = 0


def summary_of(
    learner: Learner, run: Callable[[Any, bool], None], example: Any, depth: int | None
) -> str:
    """`run` predicts on a batch, raw or not. With no `example`, it is like the last fit's."""
    if example is not None and not learner.family.is_built:
        run(example, True)  # Keras cannot take a layer's weights back.
        learner.sync_frozen()
    if example is not None:
        return summarize(learner.module, lambda: run(example, True), depth)
    if learner.inputs is not None:
        sample = map_tensors(lambda empty: empty.new_ones(1, *empty.shape[1:]), learner.inputs)
        # A module may refuse made-up values, or a custom step may not have passed it these.
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            text = summarize(learner.module, lambda: run(sample, False), depth)
            return text.replace("for this example", "for one sample")
    return summarize(learner.module, None, depth)


def summarize(
    module: nn.Module, run: Callable[[], object] | None = None, depth: int | None = None
) -> str:
    """Return a table of `module`'s layers, and leave the module and the random state as they were.

    Args:
        module: The network.
        run: Runs one forward pass of `module`, from which the output shapes are read.
        depth: How many levels of submodules to list. A row counts the parameters hidden below it.

    Example:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        >>> print(summarize(net, lambda: net(torch.zeros(2, 4))))
        Layer (type)  Output shape  Parameters  Trainable
        -------------------------------------------------
        Sequential    (2, 8)
          0 (Linear)  (2, 8)                40  yes
          1 (ReLU)    (2, 8)
        -------------------------------------------------
        Total parameters: 40 (160 B)
        Trainable parameters: 40 (160 B)
        Frozen parameters: 0 (0 B)
        Layer outputs for this example: 128 B
    """
    check_count("depth", depth, 0, optional=True)
    if run is None:
        return _text(module, None, depth)
    with dry_run(module):
        # Written before the state is put back, while lazy layers have their sizes.
        return _text(module, _record_calls(module, run), depth)


def _record_calls(module: nn.Module, run: Callable[[], object]) -> dict[nn.Module, _Calls]:
    calls: dict[nn.Module, _Calls] = defaultdict(_Calls)

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[layer].shapes.append(_shape(output))
        if not any(child in calls for child in _parts(layer)[1:]):
            # An in-place layer or a view returns memory that is already counted.
            given = {_address(tensor) for tensor in _tensors(inputs)}
            calls[layer].output_bytes += _bytes(
                tensor for tensor in _tensors(output) if _address(tensor) not in given
            )

    with ExitStack() as undo:
        for layer in _parts(module):
            if not isinstance(layer, torch.jit.ScriptModule):  # These refuse hooks.
                undo.enter_context(layer.register_forward_hook(record))
        run()
    return calls


def _parts(layer: nn.Module) -> list[nn.Module]:
    inner = (part for _, child in children_of(layer) for part in _parts(child))
    return list(dict.fromkeys([layer, *inner]))


def _text(module: nn.Module, calls: dict[nn.Module, _Calls] | None, depth: int | None) -> str:
    rows = [["Layer (type)", "Output shape", "Parameters", "Trainable"]]
    counted: set[int] = set()
    for label, layer, collapsed in _layers(module, type(module).__name__, 0, depth):
        shapes = calls[layer].shapes if calls and layer in calls else []
        first, *others = list(dict.fromkeys(shapes)) or [""]
        if len(shapes) > 1 and not others:
            first += f" x{len(shapes)}"
        held = weights_of(layer, recurse=collapsed)
        rows.append([label, first, _count_cell(held, counted), _trainable_cell(held)])
        rows += [["", shape, "", ""] for shape in others[:3]]
        if others[3:]:
            rows.append(["", f"and {len(others) - 3} more", "", ""])
    return "\n".join([*_table(rows, with_shapes=calls is not None), *_totals(module, calls)])


def _layers(
    layer: nn.Module, label: str, level: int, depth: int | None
) -> Iterator[tuple[str, nn.Module, bool]]:
    yield "  " * level + label, layer, level == depth
    if level != depth:
        for name, child in children_of(layer):
            yield from _layers(child, f"{name} ({type(child).__name__})", level + 1, depth)


def _count_cell(parameters: list[nn.Parameter], counted: set[int]) -> str:
    """Count the parameters that no row above has, so that the column adds up to the total."""
    if any(map(is_lazy, parameters)):
        return "?"
    new = [parameter for parameter in parameters if id(parameter) not in counted]
    counted.update(map(id, new))
    cells = [f"{sum(parameter.numel() for parameter in new):,}"] if new else []
    return " + ".join(cells + ["shared"] * (len(new) < len(parameters)))


def _trainable_cell(parameters: list[nn.Parameter]) -> str:
    flags = {parameter.requires_grad for parameter in parameters}
    return "" if not flags else "partly" if len(flags) == 2 else "yes" if True in flags else "no"


def _table(rows: list[list[str]], with_shapes: bool) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    columns = (0, 1, 2, 3) if with_shapes else (0, 2, 3)
    header, *body = [
        "  ".join(f"{row[i]:{'<<><'[i]}{widths[i]}}" for i in columns).rstrip() for row in rows
    ]
    return [header, "-" * len(header), *body, "-" * len(header)]


def _totals(module: nn.Module, calls: dict[nn.Module, _Calls] | None) -> Iterator[str]:
    known = [parameter for parameter in weights_of(module) if not is_lazy(parameter)]
    groups: dict[str, list[Any]] = {
        "Total parameters": known,
        "Trainable parameters": [parameter for parameter in known if parameter.requires_grad],
        "Frozen parameters": [parameter for parameter in known if not parameter.requires_grad],
    }
    if buffers := [buffer for buffer in module.buffers() if not is_lazy(buffer)]:
        groups["Buffers"] = buffers
    for title, tensors in groups.items():
        yield f"{title}: {sum(t.numel() for t in tensors):,} ({_size(_bytes(tensors))})"
    if calls is not None:
        outputs = sum(call.output_bytes for call in calls.values())
        yield f"Layer outputs for this example: {_size(outputs)}"
    if any(map(is_lazy, module.parameters())):
        yield "Lazy layers (?) are not counted until they run. Pass an example that reaches them."


def _shape(output: Any) -> str:
    if isinstance(output, torch.Tensor):
        return "nested" if output.is_nested else str(tuple(output.shape))
    if isinstance(output, Mapping):
        parts = [f"{key}: {shape}" for key, value in output.items() if (shape := _shape(value))]
    elif isinstance(output, tuple | list):
        parts = [shape for value in output if (shape := _shape(value))]
    else:
        return ""
    text = ", ".join(parts if len(parts) <= 4 else [*parts[:2], f"and {len(parts) - 2} more"])
    return text and (f"{{{text}}}" if isinstance(output, Mapping) else f"[{text}]")


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
