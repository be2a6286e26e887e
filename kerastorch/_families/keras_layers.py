"""Keras's own layers, which are modules on its torch backend, alone or inside a torch module.

They ignore torch's modes, keep their extra losses and constraints to themselves, and know which
weights train by flags of their own.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kerastorch._base.layers import check_patterns, first_parameter, matches
from kerastorch._base.tree import leaves
from kerastorch._families.plain import Arguments, Family, Pass

T = TypeVar("T")


def is_keras_layer(value: object) -> bool:
    layer = getattr(sys.modules.get("keras"), "Layer", None)
    return isinstance(layer, type) and isinstance(value, layer)


def keras_layers_in(module: nn.Module) -> list[Any]:
    """Return the outermost ones."""
    if is_keras_layer(module):
        return [module]
    children = module.children() if "keras" in sys.modules else ()
    return list(dict.fromkeys(layer for child in children for layer in keras_layers_in(child)))


def children_of(layer: Any) -> list[tuple[str, nn.Module]]:
    """Return a module's named children. Torch does not know those of a Keras layer."""
    if not is_keras_layer(layer) or isinstance(getattr(layer, "module", None), nn.Module):
        children = layer.named_children()
        return [(name, child) for name, child in children if name != "_torch_params"]
    is_model = isinstance(layer, sys.modules["keras"].Model)
    return [(one.name, one) for one in (layer.layers if is_model else layer._layers)]


def weights_of(layer: Any, recurse: bool = True) -> list[nn.Parameter]:
    """Return a module's parameters, without the seeds that Keras keeps among them."""
    if not is_keras_layer(layer):
        found = list(layer.parameters(recurse=False))
        found += [p for child in layer.children() for p in weights_of(child)] if recurse else []
        return list({id(one): one for one in found}.values())
    inner = set() if recurse else {id(p) for _, one in children_of(layer) for p in weights_of(one)}
    return [one.value for one in layer.weights if id(one.value) not in inner]


@functools.cache
def _scope_class() -> Any:
    class Scope(sys.modules["keras"].Layer):  # type: ignore[misc]
        """Keras hands the `training` of the outermost call to every layer that runs within it."""

        def call(self, *, run: Callable[[], None], training: bool = False) -> None:
            run()

    return Scope


class KerasLayers(Family):
    adds_losses = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.why_eager = "the module has layers of Keras."
        self._layers = keras_layers_in(module)
        self._scope = _scope_class()(name="kerastorch", autocast=False)
        self._scope.parts, self._scope.built = list(self._layers), True
        self._trains: dict[int, bool] = {}  # By variable, what Keras said when we last asked.
        self.is_built = False
        self.sync_weights()

    def _signature(self) -> inspect.Signature:
        if is_keras_layer(self.module):
            return inspect.signature(lambda inputs: None)
        return super()._signature()

    def bind(self, x: Any, labels: Any = None) -> Arguments:
        """Keras takes several inputs as one list or dict."""
        if not is_keras_layer(self.module):
            return super().bind(x, labels)
        return (list(x) if isinstance(x, tuple) else x,), {}

    def run(self, x: Any, labels: Any = None) -> Any:
        self._scope._clear_losses()  # Keras does that only as the outermost call begins.
        return super().run(x, labels)

    def in_mode(self, training: bool, function: Callable[[], T]) -> T:
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(Family.in_mode(self, training, function))
            except Exception as error:  # Keras would reword it as an error of the scope's.
                errors.append(error)

        weight = first_parameter(self.module)
        with sys.modules["keras"].device(str(weight.device) if weight is not None else "cpu"):
            self._scope(run=run, training=training)
        if errors:
            raise errors.pop()
        return results[0]

    def read(self, x: Any, y: Any, y_pred: Any, purpose: Pass) -> tuple[Any, Any]:
        return super().read(x, y, self._by_name(y, y_pred), purpose)

    def _by_name(self, y: Any, y_pred: Any) -> Any:
        """A functional model gives a list, whose entries Keras knows by their layers' names."""
        names = getattr(self.module, "output_names", None) or ()
        if isinstance(y, Mapping) and isinstance(y_pred, list | tuple) and set(y) <= set(names):
            return dict(zip(names, y_pred, strict=True))
        return y_pred

    def scored(self, x: Any, y: Any, y_pred: Any, weight: Any, purpose: Pass) -> tuple[Any, ...]:
        """Leave out the steps that a mask hides, as after `Embedding(mask_zero=True)`."""
        y_pred = self._by_name(y, y_pred)
        if not any(getattr(one, "_keras_mask", None) is not None for one in leaves(y_pred)):
            return y, y_pred, weight
        if isinstance(y_pred, Tensor):
            return _unmasked(y, y_pred, weight)
        # Each output has a mask of its own, and so its own part of what they share.
        is_named = isinstance(y_pred, Mapping)
        keys = list(y_pred if is_named else range(len(y_pred)))
        parts = [_unmasked(_part(y, key), y_pred[key], _part(weight, key)) for key in keys]
        joined = (
            {k: v for k, v in zip(keys, one, strict=True) if v is not None} if is_named else one
            for one in zip(*parts, strict=True)
        )
        y, y_pred, weights = joined
        return y, y_pred, None if weight is None else weights

    def with_losses(self, loss: Tensor) -> Tensor:
        with sys.modules["keras"].device(str(loss.device)):
            return sum((one.sum() for one in self._scope.losses), loss)

    def after_update(self) -> None:
        for variable in self._scope.trainable_weights:
            if variable.constraint is not None:
                with torch.no_grad(), sys.modules["keras"].device(str(variable.value.device)):
                    variable.assign(variable.constraint(variable))

    def set_frozen(self, patterns: Sequence[str], on: bool) -> Sequence[str]:
        """Keras's layers also go by their own names, and can be frozen before they have weights."""
        parts = dict(self.module.named_modules(remove_duplicate=False))
        names = [*parts, *dict(self.module.named_parameters(remove_duplicate=False))]
        layers = [(one.name, one) for one in self._inner_layers()]
        check_patterns("freeze" if on else "unfreeze", patterns, [*dict(layers), *names])
        for name, layer in [*layers, *parts.items()]:
            if is_keras_layer(layer) and any(matches(name, one) for one in patterns or ["*"]):
                layer.trainable = not on
        self.sync_weights()
        return [one for one in patterns or ["*"] if any(matches(name, one) for name in names)]

    def sync_weights(self, frozen_by_us: bool = False) -> None:
        layers = list(self._inner_layers()) if frozen_by_us else []
        asked = {id(v): v.value.requires_grad for one in layers for v in one._trainable_variables}
        for layer, was in [(one, one.trainable) for one in layers]:
            # A layer sets the flags of those inside it too, and they come later.
            own = [v for one in layer._flatten_layers() for v in one._trainable_variables]
            layer.trainable = any(asked[id(v)] for v in own) if own else was
            for variable in layer._trainable_variables:
                variable.trainable = variable.value.requires_grad = asked[id(variable)]
        variables = self._scope.variables
        if len(variables) != len(self._trains):
            self._name_weights()
        for variable in variables:
            trains = variable.trainable
            # Only a change counts, so that torch's requires_grad_(False) holds too.
            if trains != self._trains.get(id(variable), True) or not trains:
                variable.value.requires_grad = trains
            self._trains[id(variable)] = trains
        self.is_built = self.is_built or all(layer.built for layer in self._layers)

    def weights_apart(self) -> list[nn.Parameter]:
        """Keras pickles a layer as a file of its own, from which it makes new weights."""
        return [variable.value for variable in self._scope.variables]

    def take_weights(self, weights: list[nn.Parameter]) -> None:
        for variable, weight in zip(self._scope.variables, weights, strict=bool(weights)):
            variable._value = weight
        self._name_weights()

    def _inner_layers(self) -> Iterator[Any]:
        for layer in self._layers:
            yield from layer._flatten_layers()

    def _name_weights(self) -> None:
        """Name the weights by their place, so that they fit the network when it is built again.

        Keras's names count all the layers of the process, and it sorts the weights by them.
        """
        for layer in filter(is_keras_layer, list(self.module.modules())):
            if isinstance(weights := layer.torch_params, nn.ParameterDict):
                weights.clear()
                for place, variable in enumerate(layer.variables):  # type: ignore[arg-type]
                    weights[f"{place}_{variable.name.rstrip('_0123456789')}"] = variable.value


def _part(tree: Any, key: Any) -> Any:
    """Return one output's target or weight. A single array serves every output."""
    if isinstance(tree, Mapping):
        return tree.get(f"output_{key + 1}" if isinstance(key, int) else key)
    return dict(enumerate(tree)).get(key) if isinstance(tree, list | tuple) else tree


def _unmasked(y: Any, y_pred: Any, weight: Any) -> tuple[Any, Any, Any]:
    mask = getattr(y_pred, "_keras_mask", None)
    if mask is None or not isinstance(y, Tensor) or y.shape[: mask.ndim] != mask.shape:
        return y, y_pred, weight
    if weight is not None:
        weight = weight.reshape(*weight.shape, *[1] * (mask.ndim - weight.ndim))
        weight = weight.expand(*mask.shape, *weight.shape[mask.ndim :])[mask]
    return y[mask], y_pred[mask], weight
