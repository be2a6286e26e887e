"""Rebuilds the plain data that `encode` stored. It imports nothing, and makes nothing callable."""

import copy
import math
from collections import deque
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch._base.files import LoadError, Location
from kerastorch._base.urls import Url
from kerastorch._devices.device import CPU, capabilities
from kerastorch._saving import container, generators, limits, rows
from kerastorch._saving.encode import FACTORIES, MAPPINGS, TORCH_CONSTANTS
from kerastorch._saving.names import MissingObjectError
from kerastorch._saving.tensors import from_sparse_parts

AnyDecoder = TypeVar("AnyDecoder", bound="PlainDecoder")
Node = dict[str, Any]

_FROM_TEXT: Any = {
    "float": float, "complex": complex, "bytes": bytes.fromhex, "path": Path, "url": Url
}  # fmt: skip
_SEQUENCES = {"tuple": tuple, "frozenset": frozenset, "Size": torch.Size}
_NAMED = ("class", "enum", "function", "method", "model", "named_tuple", "object", "partial")


class NotPlainError(LoadError):
    """A file has an object, a class or a function where only data is read."""


class PlainDecoder:
    """Reads one file and gives out its sections. What is not asked for is never built.

    What lay on an accelerator when it was saved goes to `device`; the rest stays on the CPU.
    `file` is `path`, if that is open already.
    """

    def __init__(
        self, path: Location, device: torch.device = CPU, file: BufferedReader | None = None
    ) -> None:
        self.path, self._device, self._prefix = path, device, ""
        with nullcontext(file) if file else container.opened(path) as opened:
            document, self._tensors = container.read(opened, path)
        with container.reading(path):
            self._sections, self._table = dict(document["sections"]), list(document["objects"])
            self.versions = dict(document.get("versions", {}))
        self._built: dict[int | str, Any] = {}  # By place in the table.
        # A walk meets a shared value once for each path to it, and 60 levels could take for ever.
        self._sizes: dict[int, int] = {}  # How many values it would meet in each that is built.
        self._met = self._decoded = 0

    def __contains__(self, section: str) -> bool:
        return self._prefix + section in self._sections

    def within(self: AnyDecoder, prefix: str) -> AnyDecoder:
        """Return a decoder of the sections whose names start so. It shares this one's objects."""
        part = copy.copy(self)
        part._prefix = prefix
        return part

    def get(self, section: str, kind: Any = object) -> Any:
        """Return a section, which must be a `kind`. It shares values with the others, as saved."""
        section, earlier = self._prefix + section, len(self._built)
        with container.reading(self.path):
            try:
                value = self._decode(self._sections[section], 0)
            except LoadError as error:
                # Another section must not be handed the half-built objects of this one.
                while len(self._built) > earlier:
                    self._built.popitem()
                raise type(error)(
                    f"Cannot load {section!r} from {self.path}: {error}."
                ) from error.__cause__
            finally:
                self._met = self._decoded = 0
            return expect(value, kind)

    def _decode(self, node: Any, depth: int) -> Any:
        self._met += 1
        self._decoded += 1
        if isinstance(node, bool | int | float | str | None):
            return node
        kind, value = next(iter(node.items()))
        if kind == "ref" and expect(value, int) in self._built:
            self._count_unwritten(self._sizes.get(value, 0))
            return self._built[value]
        if depth >= limits.DEPTH:
            raise LoadError(f"it nests values more than {limits.DEPTH} deep")
        if kind != "ref":
            return self._immutable(kind, value, node, depth + 1)
        before = self._met
        built = self._built[value] = self._mutable(value, depth + 1)
        if isinstance(
            built, nn.Module
        ):  # Walks stop at a module, and modules have their own count.
            self._met = before
        self._sizes[value] = self._met - before
        return built

    def _count_unwritten(self, count: int) -> None:
        """Note values that the file holds without writing each of them out."""
        self._met += count
        if self._met - self._decoded > limits.VALUES:
            raise LoadError(f"it declares more than {limits.VALUES} values that it does not hold")

    def _each(self, nodes: list[Any], depth: int) -> list[Any]:
        return [self._decode(node, depth) for node in expect(nodes, list)]

    def _immutable(self, kind: str, value: Any, node: Node, depth: int) -> Any:
        match kind:
            case _ if kind in _FROM_TEXT:
                return _FROM_TEXT[kind](expect(value, str))
            case _ if kind in _SEQUENCES:
                return _SEQUENCES[kind](self._each(value, depth))
            case "slice":
                return slice(*self._each(value, depth))
            case "range":
                numbers = range(*self._each(value, depth))
                self._count_unwritten(len(numbers[: limits.VALUES + 1]))
                return numbers
            case "torch" if type(vars(torch)[value]) in TORCH_CONSTANTS:
                return vars(torch)[value]
            case "device":
                return torch.device(value) if value in ("cpu", "meta") else self._device
            case "scalar":
                dtype = _numpy_dtype(value)
                raw = bytes.fromhex(node["value"])
                return np.frombuffer(raw, dtype)[0] if dtype.itemsize else dtype.type()
            case "unstored":
                raise MissingObjectError(f"{value}, which a file cannot hold")
            case _ if kind in _NAMED:
                raise NotPlainError(f"it holds the {kind} {value!s:.80}, which is not plain data")
        raise ValueError(f"it has a value of the unknown kind {kind!r}")

    def _mutable(self, position: int, depth: int) -> Any:
        # A container is registered before it is filled, since its contents may refer back to it.
        node = self._table[position]
        kind, value = next(iter(node.items()))
        built: Any
        match kind:
            case "tensor":
                return self._tensor(node, depth)
            case "view":
                return self._view(*self._each(value, depth))
            case "rows":
                layouts, *arrays = self._each(value, depth)
                return rows.unpack(layouts, *(expect(one, np.ndarray) for one in arrays))
            case "random":
                return generators.rebuild(value, self._decode(node["state"], depth))
            case "list" | "deque":
                built = [] if kind == "list" else deque(maxlen=node["maxlen"])
                self._built[position] = built
                built.extend(self._each(value, depth))
            case "set":
                built = self._built[position] = set()
                built.update(self._each(value, depth))
            case _ if kind in MAPPINGS:
                built = self._built[position] = MAPPINGS[kind]()
                if "factory" in node:
                    built.default_factory = FACTORIES[node["factory"]]
                for key, item in value:
                    built[self._decode(key, depth)] = self._decode(item, depth)
            case "array":
                limits.check_shape(node["shape"])
                raw = self._tensors[node["dataset"]].numpy()
                return raw.view(_numpy_dtype(value)).reshape(node["shape"])
            case "generator":
                built = torch.Generator(CPU if value == "cpu" else self._device)
                if built.device.type == value:  # Kinds of device do not share an algorithm.
                    built.set_state(self._decode(node["state"], depth))
            case _ if kind in _SEQUENCES:  # Shared, they could nest deep enough to crash `hash`.
                raise ValueError(f"it has a {kind} in its table of mutable values")
            case _:
                return self._immutable(kind, value, node, depth)
        return built

    def _view(self, base: Any, shape: Any, strides: Any, offset: int) -> Tensor:
        limits.check_shape(shape)
        self._count_unwritten(max(0, math.prod(shape) - expect(base, Tensor).numel()))
        with torch.enable_grad():
            return Tensor.as_strided(base, shape, strides, base.storage_offset() + offset)

    def _tensor(self, node: Node, depth: int) -> Tensor:
        if "sparse" in node:
            tensor = from_sparse_parts(*self._each(node["sparse"], depth))
        else:
            tensor = self._tensors[node["dataset"]].detach()
        # What the device cannot hold stays here, until the model narrows it or explains.
        fits = tensor.dtype is not torch.float64 or capabilities(self._device).float64
        if node.get("accelerator") and fits:
            tensor = tensor.to(self._device)
        if node["tensor"] == "parameter":
            tensor = nn.Parameter(tensor, requires_grad=False)
        for name, mark in node.get("marks", {}).items():
            if not hasattr(Tensor, name):
                vars(tensor)[name] = expect(self._decode(mark, depth), int | float | str)
        return tensor.requires_grad_(node.get("requires_grad", False))


def expect(value: Any, kind: Any) -> Any:
    """Return `value` if it is a `kind`. Any other could have attributes that pass for methods."""
    if not isinstance(value, kind):
        wanted = getattr(kind, "__name__", kind)
        raise ValueError(f"it has a {type(value).__name__} in the place of a {wanted}")
    return value


def _numpy_dtype(code: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(expect(code, str))
    if dtype.kind not in "biufcSU":
        raise ValueError(f"it has an array of the type {code!r}")
    return dtype
