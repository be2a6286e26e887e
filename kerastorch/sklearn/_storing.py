"""`save` and `load`. The file is the `Model`'s, and the rest travels as an attribute of plain data.

There, a list `[kind, ...]` stands for whatever the format cannot be given as it is. So a class or
function that is missing costs one parameter, and not the whole file.
"""

import copy
import datetime
import inspect
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePath
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator, BaseShuffleSplit
from sklearn.utils.validation import check_is_fitted
from torch import nn, optim

from kerastorch import LoadError, Model
from kerastorch._base.files import as_path
from kerastorch._base.messages import warn
from kerastorch._saving import container, inert, names, objects
from kerastorch._saving.plain import expect
from kerastorch.callbacks import Callback
from kerastorch.exceptions import FileWarning
from kerastorch.metrics import Metric
from kerastorch.schedules import Schedule
from kerastorch.typing import Device, PathLike

AnyEstimator = TypeVar("AnyEstimator", bound="Storable")
_ATTRIBUTE = "kerastorch_estimator"
_VERSION = 2
_AS_FILE = "_kerastorch_file"
_IS_PICKLING = ContextVar("is_pickling", default=False)
_AS_THEY_ARE = (bool, int, float, str, bytes, type(None), PurePath, torch.dtype, torch.Tensor)
_FROM_TEXT: dict[Any, Any] = {
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    Decimal: Decimal,
    torch.device: torch.device,
}
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_SPLITTERS = (BaseCrossValidator, BaseShuffleSplit)
_PARTS = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, Model)
_PACKAGES = ("kerastorch", "torch", "sklearn")
_OUR_MODULES = tuple(
    f"kerastorch{part}" for part in ("", ".losses", ".optimizers", ".regularizers")
)
_FUNCTION_MODULES = ("torch.nn.functional", "sklearn.metrics", "kerastorch.losses")
_PUBLIC_MODULES = (*_FUNCTION_MODULES, "sklearn.model_selection")  # Private ones may move.


class Storable(BaseEstimator):  # type: ignore[misc]
    def save(self, path: PathLike) -> None:
        """Save the fitted estimator to one HDF5 file, without pickle.

        The file holds the parameters, the labels, the preprocessing and the history, and everything
        that `Model.save` writes. A parameter that it cannot hold, such as a lambda, is left out
        with a `FileWarning`. The loaded estimator still predicts, and its `fit` asks for that
        parameter.

        To save a whole pipeline, use `joblib`. skops and `mlflow.sklearn` also work, and store this
        file. Pass them the types that `skops.io.get_untrusted_types` lists, as `trusted` or
        `skops_trusted_types`.

        Args:
            path: A file path or a URL.
        """
        self._check_fitted()
        model = copy.copy(self._stored_model())  # It shares all but its attributes.
        writer = _Writer(self._stored_model())
        setattr(model, _ATTRIBUTE, {"version": _VERSION, "estimator": writer.write(self)})
        model.save(path)
        if writer.lost:
            warn(
                f"The estimator is saved, but {' and '.join(writer.lost.values())}. It will load "
                "and predict; to fit it again, pass that to set_params first.",
                FileWarning,
            )

    @classmethod
    def load(
        cls: type[AnyEstimator],
        path: PathLike,
        device: Device | None = None,
        custom_objects: Any = None,
    ) -> AnyEstimator:
        """Load an estimator that `save` wrote.

        `kerastorch.load_model` opens the same file, but returns only the estimator's `model_`.
        A file that `ModelCheckpoint` writes during a fit holds only that model too.

        Args:
            path: A file path or a URL.
            device: If given, it replaces the saved `device`.
            custom_objects: Your own classes and functions that the file refers to, as for
                `Model.load`. Loading runs no code that the file chooses, so a class with a
                `__setstate__` or a `__del__` must be listed. If only a parameter needs a missing
                object, the estimator still predicts, and `fit` asks for that parameter.

        Returns:
            The fitted estimator.
        """
        known = {} if cls.__module__.startswith("kerastorch.") else {cls.__name__: cls}
        known |= names.by_name(custom_objects)
        with inert.opening():
            model = Model.load(path, "cpu", known)
            if (stored := vars(model).get(_ATTRIBUTE)) is None:
                raise LoadError(
                    f"{path} holds a Model, and no estimator. Use Model.load(path), or put an "
                    "estimator's checkpoint into the fitted estimator with "
                    "estimator.model_.load_weights(path). To keep a whole estimator, use its save."
                )
            with container.reading(as_path(path)):
                if expect(stored, dict)["version"] > _VERSION:
                    raise LoadError(f"{path} is of a later release. Upgrade kerastorch to open it.")
                estimator = read_estimator(model, known)
                del vars(model)[_ATTRIBUTE]
                if not isinstance(estimator, cls):
                    name = type(estimator).__name__
                    raise LoadError(
                        f"{path} holds a {name}, not a {cls.__name__}. Use {name}.load."
                    )
                estimator._check_loaded()
            estimator._loaded(device)
        return estimator

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        token = _IS_PICKLING.set(True)
        try:
            return super().__reduce_ex__(protocol)
        finally:
            _IS_PICKLING.reset(token)

    def __getstate__(self) -> dict[str, Any]:
        """Give pickle and copy the attributes, and skops, which holds no tensors, the file."""
        if not _IS_PICKLING.get():
            with suppress(NotFittedError), tempfile.TemporaryDirectory() as folder:
                self.save(path := Path(folder, "estimator.h5"))
                return {_AS_FILE: path.read_bytes()}
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _AS_FILE not in state:
            super().__setstate__(state)
            return
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "estimator.h5")).write_bytes(state[_AS_FILE])
            self.__dict__.update(vars(self.load(path)))

    def _check_fitted(self) -> None:
        check_is_fitted(self)

    def _stored_model(self) -> Model:
        model: Model = self.model_
        return model

    def _stored_state(self) -> dict[str, Any]:
        """Return the attributes that a file holds. `__setstate__` takes them up."""
        # The callbacks that ran hold open files and spare weights.
        return {k: [] if k == "callbacks_" else value for k, value in vars(self).items()}

    def _check_loaded(self) -> None:
        """Refuse attributes that are not what `_loaded` takes them for."""
        expect(self._stored_model(), Model)

    def _loaded(self, device: Any) -> None:
        """Finish loading. The model is on the CPU."""
        if device is not None:
            self.device = device


_OBJECTS = (Storable, Callback, Metric, Schedule, *_SPLITTERS)


def read_estimator(model: Model, custom_objects: Mapping[str, Any]) -> Any:
    """Return the estimator that a loaded model has as an attribute."""
    stored = vars(model)[_ATTRIBUTE]["estimator"]
    return expect(_Reader(model, custom_objects).read(stored), Storable)


def _name_of(value: Any) -> str:
    public = (f"{module}:{value.__name__}" for module in _PUBLIC_MODULES)
    return next((name for name in public if names.imported(name) is value), names.name_of(value))


class _Writer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._done: dict[int, tuple[Any, Any]] = {}  # What was one object is loaded as one.
        self.lost: dict[str, str] = {}

    def write(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "biufcU" or (value.dtype.kind == "S" and value.ndim):
                return np.asarray(value) if isinstance(value, np.ndarray) else value
        elif isinstance(value, (*_AS_THEY_ARE, nn.Module, np.random.RandomState)):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, None
            try:
                self._done[id(value)] = value, list(self._node(value))
            except TypeError:
                del self._done[id(value)]
                raise
        if (node := self._done[id(value)][1]) is None:
            raise TypeError("an object that holds itself")
        return node

    def _node(self, value: Any) -> tuple[Any, ...]:
        cls = type(value)
        if value is self._model:
            return ("model",)
        if cls in _COLLECTIONS.values():
            return cls.__name__, [self.write(item) for item in value]
        if isinstance(value, Mapping):
            return "dict", [(self.write(key), self.write(item)) for key, item in value.items()]
        if cls in _FROM_TEXT:
            return "text", cls.__name__, str(value)
        if isinstance(value, np.dtype):
            return "dtype", value.str
        if isinstance(value, np.ndarray | np.generic):
            flat = np.ravel(value)
            items = flat.view(np.int64) if flat.dtype.kind in "mM" else flat.tolist()
            dtype = "O" if flat.dtype.kind == "T" else flat.dtype.str
            return "array", dtype, value.shape, self.write(items)
        if cls is FrozenEstimator:
            return "frozen", self.write(value.estimator)
        if cls is partial:
            return "partial", self.write((value.func, value.args, value.keywords))
        if isinstance(value, type) or (inspect.isroutine(value) and not inspect.ismethod(value)):
            if value.__name__ == "<lambda>":
                raise TypeError("a lambda")
            return "name", _name_of(value)
        if isinstance(value, Storable):
            return "object", _name_of(cls), self._estimator(value)
        if isinstance(value, _OBJECTS) or cls.__module__.startswith("kerastorch."):
            state = value.__reduce_ex__(2)[2:3] or [{}]
            return "object", _name_of(cls), self.write(state[0] or {})
        raise TypeError(f"a {cls.__name__}")

    def _estimator(self, estimator: Storable) -> Any:
        """Write its attributes. Any of its parameters may be lost, and nothing else."""
        params = estimator.get_params(deep=False)
        state = {k: v for k, v in estimator._stored_state().items() if k not in _SCIKIT_LEARNS}
        # As they were at the latest fit.
        earlier = state["_fitted"].pop("params") if "_fitted" in state else {}
        state = {name: value for name, value in state.items() if name not in params}
        try:
            return self._parameters(params), self._parameters(earlier), self.write(state)
        except TypeError as error:
            raise TypeError(
                f"{type(estimator).__name__} cannot be saved, since its fitted state holds "
                f"{error}. Keep that as plain data, or use pickle."
            ) from None

    def _parameters(self, params: Mapping[str, Any]) -> dict[str, Any]:
        written = {}
        for name, value in params.items():
            try:
                if isinstance(value, LoadError):
                    written[name] = ["lost", str(value)]
                else:
                    written[name] = self.write(value)
            except TypeError as error:
                self.lost[name] = f"{name} is or holds {error}, which a file cannot hold"
                written[name] = ["lost", self.lost[name]]
        return written


# What set_fit_request and a meta-estimator leave on an estimator.
_SCIKIT_LEARNS = ("_metadata_request", "_skl_callbacks", "_parent_callback_ctx")


class _Reader:
    def __init__(self, model: Model, custom_objects: Mapping[str, Any]) -> None:
        self._model, self._custom = model, custom_objects
        self._done: dict[int, Any] = {}

    def read(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        if id(node) not in self._done:
            self._done[id(node)] = self._value(*node)
        return self._done[id(node)]

    def _value(self, kind: str, *parts: Any) -> Any:
        match kind:
            case "model":
                return self._model
            case _ if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](map(self.read, parts[0]))
            case "dict":
                return {self.read(key): self.read(item) for key, item in parts[0]}
            case "text":
                return {cls.__name__: make for cls, make in _FROM_TEXT.items()}[parts[0]](parts[1])
            case "dtype":
                return np.dtype(expect(parts[0], str))
            case "array":
                items, dtype = self.read(parts[2]), np.dtype(expect(parts[0], str))
                flat = np.fromiter(items, object) if isinstance(items, list) else items
                # A width that the file declares could ask for any amount of memory.
                flat = expect(flat, np.ndarray).astype(dtype if dtype.kind in "mMO" else dtype.kind)
                return flat.reshape(parts[1])[()]
            case "partial":
                function, arguments, keywords = self.read(parts[0])
                return partial(function, *arguments, **keywords)
            case "frozen":
                return FrozenEstimator(self.read(parts[0]))
            case "name":
                return self._find(parts[0])
            case "object":
                return self._object(self._find(parts[0]), parts[1])
        raise LoadError(parts[0] if kind == "lost" else f"it has the unknown kind {kind!r}")

    def _object(self, cls: type, stored: Any) -> Any:
        if _runs_code(expect(cls, type)) and cls not in self._custom.values():
            raise _needs(names.name_of(cls))
        value: Any = object.__new__(cls)
        if isinstance(value, Storable):
            params, earlier = map(self._parameters, stored[:2])
            state = {**params, **self.read(stored[2])}
            for name in state:
                if objects.shadows_method(cls, name) or name in ("_parametrized", _AS_FILE):
                    raise LoadError(f"it replaces {cls.__name__}.{name}, which a file may not do")
            if "_fitted" in state:
                # The same objects, or going on would take them for changes.
                lost = {k: params[k] for k in params if isinstance(earlier.get(k), LoadError)}
                state["_fitted"]["params"] = earlier | lost
        else:
            state = self.read(stored)
        if hasattr(cls, "__setstate__"):
            cls.__setstate__(value, inert.held_back(value, state) if type(state) is dict else state)
            return value
        for part in state if isinstance(state, tuple) else [state]:  # Slots come second in a pair.
            for name, item in inert.held_back(value, expect(part or {}, dict)).items():
                object.__setattr__(value, name, item)
        return value

    def _parameters(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        params = {}
        for name, node in expect(stored, dict).items():
            try:
                params[name] = self.read(node)
            except LoadError as error:
                params[name] = LoadError(str(error))
        return params

    def _find(self, name: str) -> Any:
        """Return what the caller has passed, or what is imported and of a kind that is a part."""
        module, _, qualified = name.partition(":")
        found = names.imported(name)
        if isinstance(found, type):
            is_part = issubclass(found, (*_OBJECTS, *_PARTS)) or module in _OUR_MODULES
        else:
            is_part = callable(found) and module in _FUNCTION_MODULES
        if is_part and module.partition(".")[0] in _PACKAGES:
            return found
        for key in (f"{module}.{qualified}", qualified, qualified.rpartition(".")[2]):
            if key in self._custom:
                return self._custom[key]
        if is_part:
            return found
        raise _needs(name)


def _runs_code(cls: type) -> bool:
    """Say whether rebuilding or dropping an instance would run code that is the user's."""
    bases = (one for one in cls.__mro__ if one.__module__.partition(".")[0] not in _PACKAGES)
    return any(hook in vars(base) for base in bases for hook in ("__setstate__", "__del__"))


def _needs(name: str) -> LoadError:
    full = name.replace(":", ".")
    short = full.rpartition(".")[2]
    return LoadError(f"it needs {full}, so load it with custom_objects={{{short!r}: {short}}}")
