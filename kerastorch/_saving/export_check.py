"""Whether an exported program gives the model's answer, and why one cannot be made."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def check_same(
    found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float | None
) -> None:
    """Compare each output, to a share of its largest value. With no `tolerance`, only its shape."""
    shapes = [[one.shape for one in arrays] for arrays in (found, expected)]
    if shapes[0] != shapes[1]:
        raise _differs(f"outputs of the shapes {shapes[0]}", shapes[1])
    for got, wanted in zip(found, expected, strict=True) if tolerance else ():
        assert tolerance is not None
        if wanted.dtype.kind in "fc":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.01)
            wrong, allowed = ~np.isclose(got, wanted, 0, tolerance * largest, equal_nan=True), 0.0
        else:  # Rounding may decide a tie the other way.
            wrong, allowed = got != wanted, 2 * tolerance * wanted.size
        if wrong.sum() > allowed:
            raise _differs(f"{got[wrong][0]:.6g}", f"{wanted[wrong][0]:.6g}")


def _differs(found: object, expected: object) -> RuntimeError:
    return RuntimeError(
        f"On the example, the exported program gives {found} where the model gives {expected}, so "
        "no file was written. A program holds torch's operations only: whatever forward or "
        "predict_step gets from Python or NumPy, such as a counter or a random number, becomes a "
        "constant. Compute it with torch, or use save()."
    )


def onnx_outputs(path: Path, inputs: Sequence[Tensor]) -> list[NDArray[Any]]:
    onnxruntime = import_module("onnxruntime")

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        pairs = zip(session.get_inputs(), inputs, strict=True)
        return list(session.run(None, {one.name: x.numpy(force=True) for one, x in pairs}))
    except Exception as error:
        raise RuntimeError(
            "onnxruntime cannot run the exported program, so no file was written. It has some "
            "operators in float32 only: if the module has another dtype, call module.float() "
            f"first. Or export to .pt2. It says: {error}"
        ) from error


class _LenCalls(TorchFunctionMode):
    """Finds the lines that take the `len` of a tensor with a given number of rows."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.lines: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__len__ and result == self._rows:
            frames = [f for f in traceback.extract_stack() if not f.filename.startswith(_LIBRARIES)]
            self.lines += [f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in frames[-1:]]
        return result


def why_not_traced(error: Exception, run: Callable[[], object], rows: int) -> str:
    """Name the cause of the tracer's error. `run` calls the function on so many `rows`."""
    with suppress(Exception), _LenCalls(rows) as calls:
        run()
    if "DataDependent" in type(error).__name__:
        return (
            "it branches on a tensor's values, or makes a Python number of one. Use torch.where "
            "or torch.cond"
        )
    if ".numpy()" in str(error):
        return "it calls NumPy, which a program cannot hold. Use torch, or output='module'"
    if calls.lines:
        return (
            f"{calls.lines[0]} calls len(x) on a tensor, which fixes the batch size. Write "
            "x.shape[0] in its place"
        )
    return "it must not branch on tensor values, or assume the size of a free axis"
