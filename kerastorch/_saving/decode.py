"""Rebuilds what `encode` stored, calling nothing that the file chooses."""

import functools
import types
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch._base.files import LoadError, Location
from kerastorch._base.urls import Url
from kerastorch._devices.device import capabilities
from kerastorch._saving import container, generators, names, objects, rows
from kerastorch._saving.encode import FACTORIES, MAPPINGS, MAX_DEPTH, TORCH_CONSTANTS
from kerastorch._saving.names import MissingObjectError
from kerastorch._saving.tensors import from_sparse_parts

MAX_MODULES = 1_000_000
_CPU = torch.device("cpu")
_FROM_TEXT: Any = {
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "path": Path,
    "url": Url,
}
_SEQUENCES = {"tuple": tuple, "frozenset": frozenset, "Size": torch.Size}


class Decoder:
    """Reads one file and gives out its sections. What is not asked for is never built.

    What lay on an accelerator when it was saved goes to `device`; the rest stays on the CPU.
    """

    def __init__(
        self,
        path: Location,
        custom_objects: names.CustomObjects = None,
        device: torch.device = _CPU,
        file: BinaryIO | None = None,
    ) -> None:
        self.path = path
        self._resolver = names.Resolver(custom_objects)
        self._device = device
        with nullcontext(file) if file else container.opened(path) as file:
            document, self._tensors = container.read(file, path)
        with container.reading(path):
            self._sections, self._table = dict(document["sections"]), list(document["objects"])
            self.versions = dict(document.get("versions", {}))
        self._built: dict[int, Any] = {}
        self._module_counts: dict[int, int] = {}

    def __contains__(self, section: str) -> bool:
        return section in self._sections

    def get(self, section: str) -> Any:
        """Return a section. It shares objects with the other sections, as it did when saved."""
        before = dict(self._built), dict(self._module_counts)
        with container.reading(self.path):
            try:
                return self._decode(self._sections[section], 0)
            except LoadError as error:
                # Another section must not be handed the half-built objects of this one.
                self._built, self._module_counts = before
                raise type(error)(
                    f"Cannot load {section!r} from {self.path}: {error}."
                ) from error.__cause__

    def adopt(self, section: str, live: Mapping[str, Any]) -> None:
        """Let objects that already exist stand for the values of a section that is a dict."""
        with container.reading(self.path):
            for key, node in self._table[self._sections[section]["ref"]]["dict"]:
                if key in live and isinstance(node, dict) and "ref" in node:
                    self._built[node["ref"]] = live[key]

    def _decode(self, node: Any, depth: int) -> Any:
        if isinstance(node, bool | int | float | str | None):
            return node
        ((kind, value), *_) = node.items()
        if kind == "ref" and value in self._built:
            return self._built[value]
        if depth >= MAX_DEPTH:
            raise LoadError(f"it nests values more than {MAX_DEPTH} deep")
        if kind == "ref":
            self._built[value] = self._mutable(value, depth + 1)
            return self._built[value]
        return self._immutable(kind, value, node, depth + 1)

    def _each(self, nodes: list[Any], depth: int) -> list[Any]:
        return [self._decode(node, depth) for node in nodes]

    def _immutable(self, kind: str, value: Any, node: dict[str, Any], depth: int) -> Any:
        match kind:
            case _ if kind in _FROM_TEXT:
                return _FROM_TEXT[kind](value)
            case _ if kind in _SEQUENCES:
                return _SEQUENCES[kind](self._each(value, depth))
            case "slice" | "range":
                return (slice if kind == "slice" else range)(*self._each(value, depth))
            case "torch" if type(vars(torch)[value]) in TORCH_CONSTANTS:
                return vars(torch)[value]
            case "device":
                return torch.device(value) if value in ("cpu", "meta") else self._device
            case "scalar":
                dtype = _numpy_dtype(value)
                raw = bytes.fromhex(node["value"])
                return np.frombuffer(raw, dtype)[0] if dtype.itemsize else dtype.type()
            case "enum":
                return self._resolver.class_(value).__members__[node["member"]]  # type: ignore[attr-defined]
            case "named_tuple":
                return tuple.__new__(self._resolver.class_(value), self._each(node["items"], depth))
            case "function":
                return self._resolver.function(value)
            case "method":
                owner = self._decode(node["of"], depth)
                if value not in names.METHODS or not isinstance(owner, nn.Module):
                    raise LoadError(f"it names the method {value}, which a file may not do")
                return types.MethodType(getattr(type(owner), value), owner)
            case "class":
                return self._resolver.class_(value)
            case "unstored":
                raise MissingObjectError(f"{value}, which a file cannot hold")
        raise ValueError(f"it has a value of the unknown kind {kind!r}")

    def _mutable(self, position: int, depth: int) -> Any:
        # A container is registered before it is filled, since its contents may refer back to it.
        node = self._table[position]
        ((kind, value), *_) = node.items()
        built: Any
        match kind:
            case "tensor":
                return self._tensor(node, depth)
            case "view":
                base, shape, strides, offset = self._each(value, depth)
                with torch.enable_grad():
                    return Tensor.as_strided(base, shape, strides, base.storage_offset() + offset)
            case "rows":
                return rows.unpack(*self._each(value, depth))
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
                raw = self._tensors[node["dataset"]].numpy()
                return raw.view(_numpy_dtype(value)).reshape(node["shape"])
            case "partial":
                function, arguments, keywords = self._each(value, depth)
                return functools.partial(function, *arguments, **keywords)
            case "generator":
                built = torch.Generator(_CPU if value == "cpu" else self._device)
                if built.device.type == value:  # Kinds of device do not share an algorithm.
                    built.set_state(self._decode(node["state"], depth))
            case "object":
                built = self._built[position] = objects.allocate(self._resolver.class_(value))
                stored = node["attributes"].items()
                objects.put_together(built, {k: self._decode(item, depth) for k, item in stored})
                if isinstance(built, nn.Module):
                    self._count_modules(built)
            case _:
                return self._immutable(kind, value, node, depth)
        return built

    def _tensor(self, node: dict[str, Any], depth: int) -> Tensor:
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
                vars(tensor)[name] = self._decode(mark, depth)
        return tensor.requires_grad_(node.get("requires_grad", False))

    def _count_modules(self, module: nn.Module) -> None:
        # Torch walks a shared child once for each path to it: 60 levels could take for ever.
        children = vars(module)["_modules"].values()
        count = 1 + sum(self._module_counts.get(id(child), 0) for child in children)
        if count > MAX_MODULES:
            raise LoadError(f"it has more than {MAX_MODULES} modules")
        self._module_counts[id(module)] = count


def _numpy_dtype(code: str) -> np.dtype[Any]:
    dtype = np.dtype(code)
    if dtype.kind not in "biufcSU":
        raise ValueError(f"it has an array of the type {code!r}")
    return dtype
