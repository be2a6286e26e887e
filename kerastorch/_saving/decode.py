"""Rebuilds the modules and other objects that `encode` stored, calling nothing that it names."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from kerastorch._base.files import LoadError, Location
from kerastorch._devices.device import CPU
from kerastorch._saving import container, inert, limits, names, objects
from kerastorch._saving.names import MissingObjectError
from kerastorch._saving.plain import Node, PlainDecoder, expect


class Decoder(PlainDecoder):
    """Also gives out objects, classes and functions. Use them within `inert.opening()`."""

    def __init__(
        self, path: Location, custom_objects: names.CustomObjects = None, device: torch.device = CPU
    ) -> None:
        self._resolver = names.Resolver(custom_objects)
        super().__init__(path, device)
        self._module_counts: dict[int, int] = {}

    def get(self, section: str, kind: Any = object) -> Any:
        earlier = len(self._built)
        with inert.opening(), container.reading(self.path):
            value = super().get(section, kind)
            # Again, since in a circle of references a module may get a table that is not yet full.
            for built in list(self._built.values())[earlier:]:
                if isinstance(built, nn.Module):
                    objects.check_tables(vars(built))
        return value

    def adopt(self, section: str, live: Mapping[str, Any]) -> None:
        """Let objects that already exist stand for the values of a section that is a dict."""
        with container.reading(self.path):
            for key, node in self._table[self._sections[self._prefix + section]["ref"]]["dict"]:
                if key in live and isinstance(node, dict) and "ref" in node:
                    self._built[expect(node["ref"], int)] = live[key]

    def adopt_model(self, model: object) -> None:
        """Let `model` stand for the `Model` whose sections these are."""
        self._built[self._prefix] = model

    def models(self) -> dict[str, Any]:
        """Return the `Model`s so far, by the prefix of their sections. New ones are still blank."""
        return {key: model for key, model in self._built.items() if isinstance(key, str)}

    def _immutable(self, kind: str, value: Any, node: Node, depth: int) -> Any:
        match kind:
            case "enum":
                return self._resolver.class_(value).__members__[node["member"]]  # type: ignore[attr-defined]
            case "named_tuple":
                cls: Any = self._resolver.class_(value)
                items = self._each(node["items"], depth)
                for name, item in zip(cls._fields, items, strict=False):
                    if hasattr(dict, name) and callable(item) and not isinstance(item, nn.Module):
                        raise LoadError(f"it gives {cls.__name__} a method {name}")
                return tuple.__new__(cls, items)
            case "function":
                return self._resolver.function(value)
            case "method":
                owner = self._decode(node["of"], depth)
                if value not in names.METHODS or not isinstance(owner, nn.Module):
                    raise LoadError(f"it names the method {value}, which a file may not do")
                return types.MethodType(getattr(type(owner), value), owner)
            case "class":
                return self._resolver.class_(value)
            case "model":
                if expect(value, str) not in self._built:
                    cls = self._decode(self._sections[f"{value}class"], depth)
                    if not names.is_model(expect(cls, type)):
                        raise ValueError(f"it has a {cls.__name__} in the place of a Model")
                    self._built[value] = objects.allocate(cls)
                return self._built[value]
        return super()._immutable(kind, value, node, depth)

    def _mutable(self, position: int, depth: int) -> Any:
        node = self._table[position]
        match next(iter(node.items())):
            case "partial", value:
                function, arguments, keywords = self._each(value, depth)
                return functools.partial(
                    function, *expect(arguments, tuple), **expect(keywords, dict)
                )
            case "object", name:
                cls = self._resolver.class_(name)
                if names.is_model(cls):
                    raise MissingObjectError("it holds a Model, which its release could not save")
                built = self._built[position] = objects.allocate(cls)
                stored = {k: self._decode(item, depth) for k, item in node["attributes"].items()}
                inert.fill(built, stored)
                if isinstance(built, nn.Module):
                    self._count_modules(built)
                return built
            case "named_tuple", _:
                raise ValueError("it has a named tuple in its table of mutable values")
        return super()._mutable(position, depth)

    def _count_modules(self, module: nn.Module) -> None:
        # Torch walks a shared child once for each path to it.
        children = vars(module)["_modules"].values()
        count = 1 + sum(self._module_counts.get(id(child), 0) for child in children)
        if count > limits.MODULES:
            raise LoadError(f"it has more than {limits.MODULES} modules")
        self._module_counts[id(module)] = count
