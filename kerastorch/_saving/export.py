"""Programs that run without the module's class or kerastorch: `.pt2` and `.onnx`."""

import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.passes import move_to_device_pass

from kerastorch._base.files import PathLike, as_path
from kerastorch._base.isolation import seeded
from kerastorch._base.tree import leaves, with_leaves
from kerastorch._base.undo import refill
from kerastorch._data.joining import as_numpy, is_cache
from kerastorch._devices.precision import HALF, at_least_float32, autocast_needed_by
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._engine.modes import switch
from kerastorch._families import Family
from kerastorch._families.plain import Arguments
from kerastorch._saving import export_check, gate
from kerastorch._saving.objects import wrapped_child

_ONNX_LIMIT = 2**31 - 2**24  # Protocol buffers end at 2 GiB; the graph needs some of that.
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
Axes = int | Sequence[int] | Mapping[int, str]
DynamicAxes = Axes | Mapping[str, Axes] | None


@dataclass
class Exported:
    """A function to export, and what to check it against."""

    family: Family  # Of the module that holds its weights.
    function: Callable[[Any], Any]
    example: Any  # Its argument: tensors, which may be nested.
    predict: Callable[[], Any] | None = None  # Its result, reached in the model's usual way.
    autocasts: bool = False  # As `predict` runs. The program never does.

    def bind(self, x: Any) -> Arguments:
        """Return the program's arguments. They are those of `forward`, if they fit it."""
        try:
            return self.family.bind(x)
        except TypeError:
            if isinstance(x, Mapping):
                return (), dict(x)
            return tuple(x) if isinstance(x, tuple | list) else (x,), {}


def export_program(
    learner: Learner, path: PathLike, exported: Exported, dynamic_axes: DynamicAxes
) -> None:
    """Write the function in eval mode, for the CPU and for any batch size."""
    path = as_path(path)
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(
            f"export writes .pt2 or .onnx, but the name is {path.name!r}. For a model that can "
            "train on, use save('model.h5')."
        )
    if suffix == ".onnx" and not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        raise ImportError(f"Exporting to .onnx needs `pip install {' '.join(_ONNX_PACKAGES)}`.")
    # An export from a callback must not change the random numbers that training draws.
    with seeded(0, learner.device):
        gate.write(learner, path, partial(_write, exported, dynamic_axes, suffix, learner.device))


def _write(
    exported: Exported, dynamic_axes: DynamicAxes, suffix: str, device: torch.device, local: Path
) -> None:
    family, module = exported.family, exported.family.module
    x = _map(lambda tensor: tensor.detach().clone(), exported.example)  # forward may write to it.
    is_half = exported.autocasts or any(one.dtype in HALF for one in module.parameters())
    expected = exported.predict and exported.predict()
    with ExitStack() as undo, warnings.catch_warnings():
        # Torch's exporters warn each other about their own internals.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", r"The tensor attributes? .*_flat_weights")
        undo.callback(switch(module, False))
        for part in module.modules():  # Those of torch.compile and DDP only get in the way.
            if inner := wrapped_child(part):
                undo.callback(refill, vars(part), dict(vars(part)))
                vars(part)["forward"] = getattr(part, inner).__call__
        if autocast_needed_by(module):  # It runs only under autocast, which is tied to one device.
            x = _map(at_least_float32, x)
            for tensor in (*module.parameters(), *module.buffers()):
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = at_least_float32(tensor.data)
        # Tracing would take a batch size of 1 for a constant.
        args, kwargs = exported.bind(_map(_two_rows, x))
        inputs = dict(zip(family.signature.parameters, args, strict=False)) | kwargs
        free = _free_axes((args, kwargs), inputs, dynamic_axes)
        whole = _Function(exported, x, kwargs)
        undo.enter_context(IntegerCasts(module, x, {"uint8"}).applied())
        # An example that does not fit gives the module's own error here, not the tracer's.
        before = _random_state(device)
        with torch.no_grad():
            output = family.in_mode(False, lambda: whole(*leaves(_map(Tensor.clone, x))))
        samples = not torch.equal(before, _random_state(device))
        program = family.in_mode(False, partial(_trace, whole, args, kwargs, free))
        x = _map(Tensor.cpu, x)
        if suffix == ".onnx":
            named = len(inputs) == len(args) + len(kwargs)
            labels = [axes for _, axes in free]
            _write_onnx(program, local, _names(inputs) if named else None, _names(output), labels)
            found: Any = export_check.onnx_outputs(local, _tensors(x))
        else:
            with local.open("wb") as file:
                torch.export.save(program, file)
            args, kwargs = exported.bind(x)
            with torch.no_grad():
                found = program.module()(*args, **kwargs)
    # An accelerator may multiply with fewer digits than float32 has.
    tolerance = 0.15 if is_half else 1e-3 if device.type == "cpu" else 2e-2
    found, expected = map(_arrays, (found, output if expected is None else expected))
    export_check.check_same(found, expected, None if samples else tolerance)


def _arrays(output: Any) -> list[Any]:
    """Return the arrays in an output, without the axes that `predict` adds for a single row."""
    return [one.squeeze() for one in leaves(as_numpy(output, 0)) if isinstance(one, np.ndarray)]


def _random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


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


class _Function(nn.Module):
    """Returns dicts and tuples, since an output class would have to be there on loading."""

    def __init__(self, exported: Exported, example: Any, keywords: Iterable[str]) -> None:
        super().__init__()
        self.module = exported.family.module

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = exported.function(with_leaves(example, leaves((args, kwargs))))
            if isinstance(output, Mapping) and getattr(output.get("loss"), "ndim", None) == 0:
                output = {key: value for key, value in output.items() if key != "loss"}
            return _map(lambda tensor: tensor, output)

        # Torch 2.9 cannot match dynamic shapes to **kwargs, so each keyword is spelled out.
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in keywords]
        if parameters:
            vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping) or is_dataclass(value):
        items = (value if isinstance(value, Mapping) else vars(value)).items()
        return {key: _map(function, item) for key, item in items if not is_cache(item)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map(function, v) for v in value)
    return function(value) if isinstance(value, Tensor) else value


def _two_rows(tensor: Tensor) -> Tensor:
    return torch.cat([tensor[:1], tensor[-1:]]) if tensor.ndim else tensor


def _trace(
    whole: _Function, args: Any, kwargs: Any, free: list[tuple[Tensor, dict[int, str]]]
) -> ExportedProgram:
    shapes: Any = ShapesCollection()
    for tensor, axes in free:
        if axes:
            shapes[tensor] = dict.fromkeys(axes, Dim.DYNAMIC)
    whole.training = False
    try:
        program = torch.export.export(whole, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        cause = export_check.why_not_traced(error, partial(whole, *args, **kwargs), 2)
        raise RuntimeError(
            f"{type(whole.module).__name__} cannot be exported for any batch size: {cause}. "
            f"save() has no such limit. Torch says: {str(error).strip().splitlines()[0]}"
        ) from error
    if any(not one.is_cpu for one in (*whole.state_dict().values(), *_tensors((args, kwargs)))):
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
