"""Turns a graph of Python objects into JSON and named tensors. `decode` is its mirror."""

import enum
import functools
import inspect
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch._base.urls import Url
from kerastorch._devices import shards
from kerastorch._saving import container, generators, inert, limits, names, objects, rows
from kerastorch._saving.objects import Unstorable
from kerastorch._saving.tensors import sparse_parts, viewed_parameter, why_unstorable

MAPPINGS = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}
TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class Encoder:
    """Collects the sections of one file.

    Anything mutable goes into one table and is referred to by its position, so that what was one
    object, like a tied weight or a parameter that an optimizer holds, comes back as one.
    """

    def __init__(self, packers: dict[str, rows.Packer] | None = None) -> None:
        self._packers = {} if packers is None else packers  # By place, from an earlier file.
        self._sections: dict[str, Any] = {}
        self._table: list[Any] = []
        self._tensors: dict[str, Tensor] = {}
        self._links: dict[str, str] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds the value, or its id could be reused.
        self._named: dict[str, Any] = {}
        self._records: dict[str, Any] = {}  # The classes of enums and named tuples.
        self._functions = {id(value): name for name, value in names.function_table().items()}
        # Each `Model` that was met, by id, with the prefix of its sections. They are the caller's.
        self.models: dict[int, tuple[str, Any]] = {}
        self.modes: dict[int, bool] = {}  # To store in place of layers' own, by id of their `vars`.
        self._problems: list[str] = []
        self._data_only = False

    def add(self, section: str, value: Any, data_only: bool = False) -> list[str]:
        """Store `value`, and return a description of each part of it that is not data.

        With `data_only`, that includes whatever could be read back only with `custom_objects`.
        """
        self._problems, self._data_only = [], data_only
        self._sections[section] = self._encode(value, section, 0)
        return self._problems

    def add_weights(self, weights: Mapping[str, Any], prefix: str = "") -> None:
        """Store a `state_dict`. It comes first, so that its tensors get its keys as their names."""
        if problems := self.add(f"{prefix}weights", dict(weights)):
            raise ValueError(
                f"The weights cannot be stored as data: {'; '.join(problems[:3])}. Use "
                "save_weights('weights.pt'), which stores whatever torch.save does."
            )
        for key, value in () if prefix else weights.items():
            if isinstance(value, Tensor) and f"weights/{key}" not in self._tensors:
                entry = self._table[self._seen[id(value)][0]]
                if "dataset" in entry:
                    self._links[f"weights/{key}"] = entry["dataset"]

    def needs(self) -> tuple[list[str], list[str]]:
        """Return what loading must be given in `custom_objects`, and what it must have imported."""
        named = self._named | self._records
        custom = [name for name, one in named.items() if names.needs_custom_object(name, one)]
        modules = {names.package_to_import(name) for name in named if name not in custom}
        return custom, sorted(filter(None, modules))

    def is_plain(self) -> bool:
        """Say whether the file names no class, and no function outside torch's few."""
        return not (self._named or self._records)

    def write(self, path: Path) -> None:
        document = {
            "versions": names.versions(),
            "sections": self._sections,
            "objects": self._table,
        }
        container.write(path, document, self._tensors, self._links)

    def _encode(self, value: Any, where: str, depth: int) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if isinstance(value, nn.Module):
            value = objects.unwrap(value)
        elif cls is inert.Held:
            value = value.__wrapped__
        if id(value) in self._seen:
            return {"ref": self._seen[id(value)][0]}
        if depth >= limits.DEPTH:
            return self._give_up(f"nested more than {limits.DEPTH} deep", where)
        if (node := self._immutable(value, where, depth + 1)) is not None:
            return node
        position = len(self._table)
        self._seen[id(value)] = position, value
        self._table.append(None)
        self._table[position] = self._mutable(value, where, depth + 1)
        return {"ref": position}

    def _each(self, values: Any, where: str, depth: int) -> list[Any]:
        if type(values) is list and set(map(type, values)) <= {int, str}:
            return list(values)  # At C's speed, for the epochs of a long history.
        return [self._encode(item, f"{where}.{i}", depth) for i, item in enumerate(values)]

    def _fields(self, values: Mapping[str, Any], where: str, depth: int) -> dict[str, Any]:
        encoded = {}
        for name, item in values.items():
            unnamed = name in ("_modules", "_parameters", "_buffers")
            encoded[name] = self._encode(item, where if unnamed else f"{where}.{name}", depth)
        return encoded

    def _immutable(self, value: Any, where: str, depth: int) -> dict[str, Any] | None:
        cls = type(value)
        if cls is Unstorable:
            return self._give_up(value.what, where)
        if cls in (float, complex):
            return {cls.__name__: repr(value)}
        if cls in (tuple, frozenset, torch.Size):
            return {cls.__name__: self._each(value, where, depth)}
        if cls is range and value[limits.VALUES :]:
            return self._give_up(f"a range of more than {limits.VALUES} numbers", where)
        if cls in (slice, range):
            return {cls.__name__: self._each((value.start, value.stop, value.step), where, depth)}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls in TORCH_CONSTANTS:
            return {"torch": str(value).removeprefix("torch.")}
        if cls is torch.device:
            return {"device": str(value)}
        if cls is Url:
            return {"url": value.text}
        if isinstance(value, PurePath):
            return {"path": value.as_posix()}
        if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
            return {"scalar": value.dtype.str, "value": value.tobytes().hex()}
        if isinstance(value, enum.Enum) and value.name in cls.__members__:
            return {"enum": self._noted(cls), "member": value.name}
        if names.is_named_tuple(cls):
            return {"named_tuple": self._noted(cls), "items": self._each(value, where, depth)}
        if id(value) in self._functions:
            return {"function": self._functions[id(value)]}
        if inspect.ismethod(value):
            owner = value.__self__
            name = objects.bound_name(value, owner)
            if name not in names.METHODS or not isinstance(owner, nn.Module):
                return self._give_up("a bound method", where)
            return {"method": name, "of": self._encode(owner, where, depth)}
        if isinstance(value, type) or (inspect.isroutine(value) and hasattr(value, "__qualname__")):
            return self._by_name(value, where)
        if names.is_model(cls):
            if self._data_only:
                return self._give_up("a Model", where)
            prefix = f"{where}#{len(self.models)}:"
            return {"model": self.models.setdefault(id(value), (prefix, value))[0]}
        return None

    def _noted(self, cls: type) -> str:
        self._records[name := names.name_of(cls)] = cls
        return name

    def _by_name(self, value: Any, where: str) -> dict[str, Any]:
        name = names.name_of(value)
        if name.endswith("<lambda>"):
            return self._give_up("a lambda", where)
        if self._data_only and not (names.imported(name) is value and names.is_allowed(value)):
            return self._give_up(f"a {name.replace(':', '.')}", where)
        # Two closures of one factory, say: custom_objects could give only one of them back.
        if self._named.setdefault(name, value) is not value:
            return self._give_up(f"one of several different things called {name}", where)
        return {"class" if isinstance(value, type) else "function": name}

    def _mutable(self, value: Any, where: str, depth: int) -> dict[str, Any]:
        cls = shards.class_of(value)
        if isinstance(value, Tensor):
            return self._tensor(shards.whole(value), where, depth)
        if cls is list and self._data_only and len(value) >= rows.FEWEST and type(value[0]) is dict:
            packer = self._packers.pop(where, None) or rows.Packer()  # Ours alone meanwhile.
            packed, self._packers[where] = packer.pack(value), packer
            if packed:
                return {"rows": self._each(packed, where, depth)}
        if cls in (list, set):
            return {cls.__name__: self._each(value, where, depth)}
        if cls is deque:
            return {"deque": self._each(value, where, depth), "maxlen": value.maxlen}
        if cls in MAPPINGS.values():
            return self._mapping(value, where, depth)
        if cls in (np.ndarray, np.memmap) and value.dtype.kind in "biufcSU":
            raw = np.array(value, order="C").reshape(-1).view(np.uint8)
            dataset = self._dataset(torch.from_numpy(raw), where)
            return {"array": value.dtype.str, "shape": value.shape, "dataset": dataset}
        if cls is functools.partial:
            parts = (value.func, value.args, value.keywords)
            return {"partial": self._each(parts, where, depth)}
        if cls is torch.Generator:
            state = self._encode(value.get_state(), where, depth)
            return {"generator": value.device.type, "state": state}
        if cls in generators.KINDS and (drawn := generators.state_of(value)) is not None:
            return {"random": cls.__name__, "state": self._encode(drawn, where, depth)}
        if names.holds_code(cls) or not (names.is_allowed(cls) or is_plain_class(cls)):
            return self._give_up(f"a {cls.__module__}.{cls.__qualname__}", where)
        cls, attributes = objects.take_apart(value)
        if (mode := self.modes.get(id(getattr(value, "__dict__", None)))) is not None:
            attributes["training"] = mode
        if "class" not in (node := self._by_name(cls, where)):
            return node
        return {"object": node["class"], "attributes": self._fields(attributes, where, depth)}

    def _mapping(self, value: dict[Any, Any], where: str, depth: int) -> dict[str, Any]:
        items = []
        for i, (key, item) in enumerate(value.items()):
            place = f"{where}.{key if isinstance(key, str | int) else i}"
            items.append([self._encode(key, place, depth), self._encode(item, place, depth)])
        node: dict[str, Any] = {type(value).__name__: items}
        if factory := getattr(value, "default_factory", None):
            if factory not in FACTORIES.values():
                return self._give_up("a defaultdict with a factory of its own", where)
            node["factory"] = factory.__name__
        return node

    def _tensor(self, value: Tensor, where: str, depth: int) -> dict[str, Any]:
        if what := why_unstorable(value):
            return self._give_up(what, where)
        if (base := viewed_parameter(value)) is not None:
            place = (value.shape, value.stride(), value.storage_offset() - base.storage_offset())
            return {"view": self._each((base, *place), where, depth)}
        node: dict[str, Any] = {"tensor": "parameter" if type(value) is nn.Parameter else "plain"}
        if value.layout == torch.strided:
            node["dataset"] = self._dataset(value, where)
        else:
            parts = (value.layout, value.shape, *sparse_parts(value))
            node["sparse"] = self._each(parts, where, depth)
        if value.requires_grad and value.is_leaf:
            node["requires_grad"] = True
        if not value.is_cpu:
            node["accelerator"] = True
        # Libraries mark parameters this way, for example to spare them weight decay.
        marks = {
            name: mark
            for name, mark in vars(value).items()
            if type(mark) in (bool, int, float, str) and not hasattr(Tensor, name)
        }
        if marks:
            node["marks"] = self._fields(marks, where, depth)
        return node

    def _dataset(self, tensor: Tensor, where: str) -> str:
        section, _, rest = where.partition(".")
        name = f"weights/{rest}" if section == "weights" else f"state/{where}"
        while name in self._tensors or name in self._links:
            name += "'"
        self._tensors[name] = tensor
        return name

    def _give_up(self, what: str, where: str) -> dict[str, Any]:
        self._problems.append(f"{where} is {what}")
        return {"unstored": self._problems[-1]}


def is_plain_class(cls: type) -> bool:
    """Tell a user's class whose instances are nothing but their attributes."""
    return cls is not object and all(
        base.__module__.partition(".")[0] not in (*sys.stdlib_module_names, "torch")
        and not {"__new__", "__reduce__", "__reduce_ex__", "__getstate__"} & vars(base).keys()
        for base in cls.__mro__
        if base is not object and base.__module__ not in ("abc", "typing")
    )
