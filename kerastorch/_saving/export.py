"""Programs that run without the module's class or kerastorch: `.pt2` and `.onnx`."""

import copy
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.passes import move_to_device_pass

from kerastorch._base.files import PathLike, as_path
from kerastorch._devices.precision import at_least_float32, autocast_needed_by
from kerastorch._devices.shards import is_sharded
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._saving import gate
from kerastorch._saving.objects import unwrap

_ONNX_LIMIT = 2**31 - 2**24  # Protocol buffers end at 2 GiB; the graph needs some of that.
Axes = int | Sequence[int] | Mapping[int, str]
DynamicAxes = Axes | Mapping[str, Axes] | None


def check_exportable(module: nn.Module) -> None:
    if is_sharded(module):
        raise ValueError(
            "A sharded model cannot be exported, as each worker holds only a part of it. Call "
            "model.save(path), and in one process Model.load(path).export(...)."
        )


def export_module(
    learner: Learner,
    path: PathLike,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_axes: DynamicAxes = None,
) -> None:
    """Write `module(*args, **kwargs)` in eval mode, for the CPU and for any batch size."""
    path = as_path(path)
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(
            f"export writes .pt2 or .onnx, but the name is {path.name!r}. For a model that can "
            "train on, use save('model.h5')."
        )
    if suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("Exporting to .onnx needs `pip install onnx onnxscript`.")

    def fill(local: Path) -> None:
        write = partial(_write, unwrap(learner.module), args, kwargs, dynamic_axes, suffix, local)
        learner.family.in_mode(False, write)

    gate.write(learner, path, fill)


def _write(
    module: nn.Module, args: Any, kwargs: Any, dynamic_axes: DynamicAxes, suffix: str, local: Path
) -> None:
    if autocast_needed_by(module):  # It runs only under autocast, which is tied to one device.
        module = copy.deepcopy(module).float()
        args, kwargs = _map(at_least_float32, (tuple(args), dict(kwargs)))
    # Tracing would take a batch size of 1 for a constant.
    args, kwargs = _map(_two_rows, (tuple(args), dict(kwargs)))
    parameters = list(inspect.signature(module.forward).parameters)
    inputs = dict(zip(parameters, args, strict=False)) | kwargs
    free = _free_axes((args, kwargs), inputs, dynamic_axes)
    shapes = ShapesCollection()
    for tensor, axes in free:
        if axes:
            shapes[tensor] = dict.fromkeys(axes, Dim.DYNAMIC)
    with ExitStack() as undo, warnings.catch_warnings():
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        # Torch's exporters warn each other about their own internals.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", r"The tensor attributes? .*_flat_weights")
        plain = _PlainOutputs(module, kwargs).eval()
        undo.enter_context(IntegerCasts(module, (args, kwargs), set()).applied())
        # An example that does not fit gives the module's own error here, not the tracer's.
        output = plain(*args, **kwargs)
        program = _trace(plain, args, kwargs, shapes)
        if suffix == ".onnx":
            named = len(inputs) == len(args) + len(kwargs)
            labels = [axes for _, axes in free]
            _write_onnx(program, local, _names(inputs) if named else None, _names(output), labels)
        else:
            with local.open("wb") as file:
                torch.export.save(program, file)


def _free_axes(
    example: Any, inputs: Mapping[str, Any], asked: DynamicAxes
) -> list[tuple[Tensor, dict[int, str]]]:
    """Return each tensor of the example, with its axes that take any size and their names."""
    free = {id(x): (x, {0: "batch"} if x.ndim else {}) for x in _tensors(example)}
    by_input: Any = {} if asked is None else {None: asked}
    if isinstance(asked, Mapping) and all(isinstance(key, str) for key in asked):
        by_input = asked
    for name, axes in by_input.items():
        if name is not None and name not in inputs:
            raise ValueError(
                f"dynamic_axes names {name!r}, but the inputs are {list(inputs)}. Name only "
                "these: the axes of the outputs follow from them."
            )
        tensors = _tensors(example if name is None else inputs[name])
        for axis in axes if isinstance(axes, Iterable) else [axes]:
            having = [x for x in tensors if type(axis) is int and -x.ndim <= axis < x.ndim]
            if not having or any(x.shape[axis] < 2 for x in having):
                raise ValueError(
                    f"dynamic_axes has the axis {axis!r}, but the example has the shapes "
                    f"{[tuple(x.shape[1:]) for x in tensors]} after the batch. Give the number of "
                    "an axis on which it has a size of 2 or more, as in dynamic_axes=[1]."
                )
            for x in having:
                place, (number, own) = axis % x.ndim, (list(free).index(id(x)), free[id(x)][1])
                own.setdefault(place, f"input{number}_axis{place}")
                if isinstance(axes, Mapping):
                    own[place] = str(axes[axis])
    return list(free.values())


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(found.append, value)
    return found


class _PlainOutputs(nn.Module):
    """Returns dicts and tuples, since an output class would have to be there on loading."""

    def __init__(self, module: nn.Module, keywords: Iterable[str]) -> None:
        super().__init__()
        self.module = module

        def forward(*args: Any, **kwargs: Any) -> Any:
            return _map(lambda tensor: tensor, self.module(*args, **kwargs))

        # Torch 2.9 cannot match dynamic shapes to **kwargs, so each keyword is spelled out.
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in keywords]
        if parameters:
            vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map(function, v) for v in value)
    return function(value) if isinstance(value, Tensor) else value


def _two_rows(tensor: Tensor) -> Tensor:
    return torch.cat([tensor[:1], tensor[-1:]]).detach() if tensor.ndim else tensor


def _trace(plain: _PlainOutputs, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    try:
        program = torch.export.export(plain, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        raise RuntimeError(
            f"{type(plain.module).__name__} cannot be exported for any batch size: its forward "
            "must not branch on tensor values or assume the size of a free axis. save() has no "
            "such limit. "
            f"Torch says: {str(error).strip().splitlines()[0]}"
        ) from error
    if any(not tensor.is_cpu for tensor in plain.state_dict().values()):
        program = move_to_device_pass(program, "cpu")
    program.example_inputs = None  # They are the user's data, and would be written to the file.
    return program


def _names(values: Any) -> list[str] | None:
    """Return names for a tensor or a flat mapping of them. Torch names anything else."""
    if isinstance(values, Tensor):
        return ["output"]
    flat = isinstance(values, Mapping) and all(isinstance(v, Tensor) for v in values.values())
    return [str(key) for key in values] if flat else None


def _write_onnx(
    program: ExportedProgram,
    local: Path,
    inputs: list[str] | None,
    outputs: list[str] | None,
    labels: list[dict[int, str]],
) -> None:
    size = sum(tensor.nbytes for tensor in (*program.parameters(), *program.buffers()))
    if size > _ONNX_LIMIT:
        raise ValueError(
            f"The weights take {size / 2**30:.1f} GiB, and one .onnx file holds 2. Export to .pt2, "
            "or call torch.onnx.export, which writes the weights to a second file."
        )
    if set(inputs or ()) & set(outputs or ()):  # The two share one namespace.
        outputs = [f"output_{name}" for name in outputs or ()]
    result = torch.onnx.export(
        program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
    )
    assert result is not None
    model = result.model_proto
    graph = model.graph
    symbols: dict[str, str] = {}
    for value, axes in zip(graph.input, labels, strict=False):
        for place, label in axes.items():
            symbols.setdefault(value.type.tensor_type.shape.dim[place].dim_param, label)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param in symbols:
                axis.dim_param = symbols[axis.dim_param]
    local.write_bytes(model.SerializeToString())
