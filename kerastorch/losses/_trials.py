"""Trying a user's function on the side, with no effect on it, the device or the random state."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._devices.device import CPU

_FAILED = object()
_BROADCASTS, _FAILS = 1, 2
_MARKERS = (0.0, -100.0, -1.0, 1.0, 255.0)  # Values that a function may skip in its target.


class _Sandbox(TorchFunctionMode):
    """Runs on the CPU, since a bad index on a GPU ends the process, and notices broadcasting."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.broadcasts = rows, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(Tensor.cpu, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if "reduction" in kwargs:
            # Torch's own losses broadcast inside, so only their arguments show it.
            self.broadcasts |= len({arg.shape for arg in args[:2] if isinstance(arg, Tensor)}) > 1
        elif isinstance(result, Tensor) and self.rows > 1:
            self.broadcasts |= result.shape.count(self.rows) > 1
        return result


class _SharingWeights(TorchFunctionMode):
    """Keeps `deepcopy` from a network's large parameters, and from tensors that it cannot copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A Parameter copies itself with clone.
        is_large = func is Tensor.clone and args[0].numel() > 2**16
        if is_large or (func is Tensor.__deepcopy__ and args[0].grad_fn is not None):
            return args[0]
        return func(*args, **(kwargs or {}))


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Return a copy that a call may change. That of a function has copies of its variables."""
    if isinstance(value, partial) and isinstance(value.func, FunctionType):
        memo[id(value.func)] = _copied(value.func, memo)
    if id(value) in memo or not isinstance(value, FunctionType):
        try:
            with _SharingWeights():
                return copy.deepcopy(value, memo)
        except Exception:  # It is a Python module, or holds a lock or a file.
            return value
    if (value.__module__ or "").partition(".")[0] in ("torch", "kerastorch", "numpy"):
        return value
    outer, cells = dict(value.__globals__), [CellType() for _ in value.__closure__ or ()]
    twin = memo[id(value)] = FunctionType(value.__code__, outer, None, None, tuple(cells))
    twin.__defaults__ = _copied(value.__defaults__, memo)
    twin.__kwdefaults__ = _copied(value.__kwdefaults__, memo)
    vars(twin).update(vars(value))
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet.
            cell.cell_contents = _copied(original.cell_contents, memo)
    with suppress(ValueError):
        for name, used in inspect.getclosurevars(value).globals.items():
            # Not another file's functions, which would lead through all of a library.
            if not isinstance(used, FunctionType) or used.__globals__ is value.__globals__:
                outer[name] = _copied(used, memo)
    return twin


class Trial:
    """A function with one order of its arguments, and one batch."""

    def __init__(
        self,
        function: Callable[..., Any],
        target_first: bool,
        y_true: Any,
        y_pred: Any,
        may_broadcast: bool = True,
    ) -> None:
        self.function, self.target_first = function, target_first
        self.y_true, self.y_pred, self._may_broadcast = y_true, y_pred, may_broadcast

    @cached_property
    def fault(self) -> int:
        """0 if it runs, more if it broadcasts `(N,)` against `(N, 1)`, and most if it fails."""
        sandbox = _Sandbox(0 if self._may_broadcast else len(self.y_pred))
        if self.run(self.y_true, self.y_pred, sandbox) is _FAILED:
            return _FAILS
        return _BROADCASTS if sandbox.broadcasts and not self._may_broadcast else 0

    @property
    def fails(self) -> bool:
        return self.fault == _FAILS

    def outcome(self, vary_true: Any, vary_pred: Any, gradient: bool) -> list[Any] | None:
        """Return the result on other values, and then its gradients. `None` if it fails."""
        y_true, y_pred = map_tensors(vary_true, self.y_true), map_tensors(vary_pred, self.y_pred)
        if (result := self.run(y_true, y_pred, _Sandbox(0))) is _FAILED:
            return None
        slopes: Any = self.run(y_true, y_pred, _Sandbox(0), True) if gradient else _FAILED
        return [*leaves(result), *([] if slopes is _FAILED else slopes)]

    def result(self) -> Any:
        """Return what the function gives, or `None` if it fails."""
        result = self.run(self.y_true, self.y_pred, _Sandbox(0))
        return None if result is _FAILED else result

    def gradient(self) -> Tensor | None:
        """Return the result's gradient with respect to the output. `None` if it fails."""
        slopes = self.run(self.y_true, self.y_pred, _Sandbox(0), True)
        return None if slopes is _FAILED else slopes[0]

    def run(self, y_true: Any, y_pred: Any, sandbox: _Sandbox, gradient: bool = False) -> Any:
        tensors = (leaf for leaf in leaves(self.y_pred) if isinstance(leaf, Tensor))
        device = next((tensor.device for tensor in tensors), CPU)
        function = _copied(self.function, {})
        with keeping_random_state(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Copies, since the function may write to its arguments.
            y_true, y_pred = map_tensors(lambda t: t.detach().to(CPU, copy=True), (y_true, y_pred))
            inputs = [t for t in leaves(y_pred) if torch.is_tensor(t) and t.is_floating_point()]
            try:
                with torch.set_grad_enabled(gradient), sandbox:
                    if gradient:
                        inputs = [tensor.requires_grad_() for tensor in inputs]
                        y_pred = map_tensors(torch.clone, y_pred)
                    pair = (y_true, y_pred) if self.target_first else (y_pred, y_true)
                    result = function(*pair)
                    if not gradient:
                        return result
                    return torch.autograd.grad(result.sum(), inputs, materialize_grads=True)
            except Exception:  # Whatever a function raises at arguments that it cannot take.
                return _FAILED


def _varied(how: str, seed: int, tensor: Tensor) -> Tensor:
    """Return other values of the same shape and dtype, which depend only on the size."""
    generator, size = np.random.default_rng(seed), tensor.numel()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        values: Any = generator.integers(2, size=size)
    elif how == "markers":
        values = np.resize(_MARKERS, size)
    else:
        low, high = (0.05, 0.95) if how == "shares" else (-20, 20)
        values = generator.uniform(low, high, size)
    return torch.from_numpy(values).to(tensor.dtype).reshape(tensor.shape)


def agree_when_swapped(usual: Trial, swapped: Trial, gradient: bool) -> bool:
    """Say whether two orders give the same. The batch itself may be too plain to show it."""
    as_it_is, has_run = Tensor.detach, False
    for vary_true, vary_pred, with_gradient in [
        (as_it_is, partial(_varied, "shares", 0), gradient),
        (partial(_varied, "shares", 1), partial(_varied, "shares", 2), gradient),
        (partial(_varied, "numbers", 3), partial(_varied, "numbers", 4), gradient),
        (as_it_is, partial(_varied, "markers", 5), False),  # At a tie, gradients may differ.
    ]:
        one, other = (t.outcome(vary_true, vary_pred, with_gradient) for t in (usual, swapped))
        if one is None and other is None:
            continue
        if one is None or other is None or len(one) != len(other):
            return False
        if not all(map(_are_close, one, other)):
            return False
        has_run = True
    return has_run


def _are_close(*pair: Any) -> bool:
    one, other = (np.ravel(x.detach().cpu().tolist() if torch.is_tensor(x) else x) for x in pair)
    if one.shape != other.shape or one.dtype.kind not in "fc":
        return np.array_equal(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=1e-4, atol=1e-7 + 1e-5 * scale, equal_nan=True)


@dataclass(frozen=True)
class Padding:
    """The targets that a function leaves out of its mean."""

    labels: tuple[int, ...] = ()
    first: int = 0  # 1 where each position is scored against the next label.

    def count(self, y_true: Tensor) -> Tensor:
        y_true = y_true[:, self.first :] if self.first else y_true
        return reduce(torch.logical_and, (y_true != label for label in self.labels)).sum()


def find_padding(trial: Trial, ignored: int) -> Padding:
    """Find the labels that a function skips, if it returns the mean over all the others.

    Its value for two batches together then lies between theirs, as their counts weigh them.
    """
    y_true, y_pred = trial.y_true.detach(), trial.y_pred.detach()
    if not (y_true.ndim and y_pred.ndim and y_true.numel()) or len(y_true) != len(y_pred):
        return Padding()
    if y_true.ndim == 2 and y_pred.ndim == 3 and y_pred[0].numel() > 2**20:  # A large vocabulary.
        axis = 1 if y_pred.shape[1] == y_true.shape[1] else 2
        y_true, y_pred = y_true[:, :8], y_pred.narrow(axis, 0, min(8, y_pred.shape[axis]))
    y_true, half = y_true.cpu(), -(-5 // y_true[0].numel())  # Rows enough for 5 targets.
    if y_true.dtype is torch.bool or y_true.is_complex():
        return Padding()
    if y_true.is_floating_point() or y_true[0].numel() == 1:
        # These are seldom padded, so a function is not tried until its batch shows it.
        markers = [ignored] if y_true.is_floating_point() else [ignored, -100, -1]
        candidates = [label for label in set(markers) if (y_true.double() == label).any()]
    else:  # Every worker makes as many calls, as each may be a collective.
        last, limits = int(y_true[..., -1].flatten().mode().values), torch.iinfo(y_true.dtype)
        markers = [*{ignored, -100, -1, 0, 1, 255}, last]
        candidates = [label for label in markers if limits.min <= label <= limits.max]
    if not candidates:
        return Padding()
    output = _varied("shares", 0, torch.empty(2 * half, *y_pred.shape[1:], dtype=y_pred.dtype))
    found: dict[int, int] = {}
    for label in candidates:
        real = y_true[(y_true != label) & (y_true != ignored) & (y_true >= 0)].unique()
        target = y_true.new_full((2, half * y_true[0].numel()), label)
        target[0, :5] = target[1, :2] = real[len(real) // 2] if len(real) else int(label != 1)
        target = target.reshape(2 * half, *y_true.shape[1:])
        share = _share_of_first_half(trial, target, output)
        for first in range(1 + (y_true.ndim == 2)):
            counts = [int(Padding((label,), first).count(part)) for part in target.chunk(2)]
            if counts[1] and abs(share - counts[0] / sum(counts)) < 0.002:
                found.setdefault(label, first)
    return Padding(tuple(found), max(found.values(), default=0))


def _share_of_first_half(trial: Trial, y_true: Tensor, y_pred: Tensor) -> float:
    results = []
    for pair in (*zip(y_true.chunk(2), y_pred.chunk(2), strict=True), (y_true, y_pred)):
        try:
            results.append(float(trial.run(*pair, _Sandbox(0))))
        except (TypeError, ValueError, RuntimeError):  # It failed, or gave no single number.
            return math.nan
    one, other, both = results
    return (both - other) / (one - other) if abs(one - other) > 1e-4 * abs(both) else math.nan
