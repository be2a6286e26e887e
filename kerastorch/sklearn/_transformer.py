"""`TorchTransformer`: which layer's values are the features, and how they are read."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    MetaEstimatorMixin,
    TransformerMixin,
    clone,
    is_regressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted
from torch import nn

from kerastorch import Model
from kerastorch._base.messages import check_choice, suggest
from kerastorch._base.tree import describe
from kerastorch._saving.plain import expect
from kerastorch.preprocessing import Standardize
from kerastorch.sklearn._arguments import data_args
from kerastorch.sklearn._estimator import TorchEstimator
from kerastorch.sklearn._inputs import DatasetRows, Inputs, count_rows, take_rows, wrap_dataset
from kerastorch.sklearn._rows import with_groups_request
from kerastorch.sklearn._storing import Storable
from kerastorch.sklearn._tabular import TabularEstimator

_WRONG_Y = ("outputs a sample, but y has", "a regressor needs numbers")
Tap = tuple[str, bool]  # A layer's name, and whether its input is wanted rather than its output.


class TorchTransformer(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    MetaEstimatorMixin,  # type: ignore[misc]
    Storable,
):
    """A transformer that trains a network, and outputs one of its hidden layers as features.

    Use it to feed a learned embedding to another estimator, or to reduce dimensions with an
    autoencoder.

    Args:
        estimator: A `TorchClassifier` or `TorchRegressor`. `fit` trains a copy of it, and a search
            reaches its parameters as in `estimator__epochs`. Wrap a fitted estimator in
            scikit-learn's `FrozenEstimator` to use it without training again.
        layer: The layer whose output to return, as a name from the module's `named_modules()`.
            `None` uses "encoder" if there is such a layer. Otherwise it uses the input of the last
            layer to run that has a weight matrix.
        reconstruct: Whether the estimator learns to predict `X` instead of `y`, as an autoencoder
            does. "auto" does so for a regressor that gets no `y`. A pipeline passes `y` to every
            step, so an autoencoder in a supervised pipeline needs `True`.
        random_state: If given, it replaces the estimator's own `random_state`.

    Attributes:
        estimator_: The fitted estimator.

    Example:
        >>> import numpy as np
        >>> from kerastorch.sklearn import TorchRegressor, TorchTransformer
        >>> autoencoder = TorchTransformer(TorchRegressor(module__width=2, epochs=1))
        >>> autoencoder.fit_transform(np.eye(5)).shape
        (5, 2)
    """

    def __init__(
        self,
        estimator: Any,
        layer: str | None = None,
        *,
        reconstruct: bool | Literal["auto"] = "auto",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.random_state = random_state
        self.estimator, self.layer, self.reconstruct = estimator, layer, reconstruct

    @data_args
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> "TorchTransformer":
        """Train a copy of the estimator, and find the layer to read.

        Args:
            X: The samples, in any of the forms that the estimator's `fit` takes.
            y: The targets. Leave it out to train a regressor as an autoencoder.

        Returns:
            The transformer itself.
        """
        check_choice("reconstruct", self.reconstruct, ["auto", True, False])
        frozen = isinstance(self.estimator, FrozenEstimator)
        estimator = self.estimator.estimator if frozen else self.estimator
        if not isinstance(estimator, TorchEstimator) or isinstance(estimator, TabularEstimator):
            raise TypeError(
                "estimator must be a TorchClassifier or a TorchRegressor, whose module has layers "
                f"to read, but got {describe(estimator)}."
            )
        if not frozen:
            estimator = clone(estimator)
            if self.random_state is not None:
                estimator.set_params(random_state=self.random_state)
            if self._reconstructs(y):
                y = _as_targets(estimator, X)
                y_val = None if X_val is None else _as_targets(estimator, X_val)
            given = {"sample_weight": sample_weight, "groups": groups, "X_val": X_val}
            given |= {"y_val": y_val, "sample_weight_val": sample_weight_val}
            try:
                estimator.fit(X, y, **{k: one for k, one in given.items() if one is not None})
            except ValueError as error:
                if is_regressor(estimator) and any(words in str(error) for words in _WRONG_Y):
                    raise ValueError(
                        f"{error} For an autoencoder, pass reconstruct=True."
                    ) from None
                raise
        x, _ = estimator._to_predict(X)
        first = take_rows(x, np.arange(min(2, count_rows(x))))
        tap = _find_tap(estimator.model_, self.layer, first)
        self._n_features_out = _read_features(estimator.model_, tap, first, None).shape[1]
        self.estimator_, self._tap = estimator, tap
        return self

    @data_args
    def transform(self, X: Any) -> NDArray[Any]:
        """Return the layer's output in eval mode, flattened to one row for each sample."""
        check_is_fitted(self)
        x, batch_size = self.estimator_._to_predict(X)
        features = _read_features(self.estimator_.model_, self._tap, x, batch_size)
        is_wide = getattr(x, "dtype", None) == np.float64
        return features.astype(np.float64, copy=False) if is_wide else features

    @property
    def n_features_in_(self) -> int:
        """The number of columns of `X` in `fit`."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The names of the columns of `X` in `fit`, if it was a frame with string names."""
        return np.asarray(self.estimator_.feature_names_in_)

    def get_metadata_routing(self) -> Any:
        """Return the metadata that this transformer requests from searches and pipelines.

        It requests `groups` by default. Call `set_fit_request(groups=False)` to decline them.
        """
        return with_groups_request(super().get_metadata_routing())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = get_tags(self.estimator).input_tags
            frozen = isinstance(self.estimator, FrozenEstimator)
            alone = is_regressor(self.estimator) and self.reconstruct is not False
            tags.target_tags.required = not (frozen or alone)
        return tags

    def _reconstructs(self, y: Any) -> bool:
        if self.reconstruct == "auto":
            return y is None and is_regressor(self.estimator)
        if self.reconstruct and not is_regressor(self.estimator):
            raise ValueError(
                f"reconstruct=True needs a regressor, but estimator is {describe(self.estimator)}."
            )
        return bool(self.reconstruct)

    def _stored_model(self) -> Model:
        model: Model = self.estimator_.model_
        return model

    def _check_loaded(self) -> None:
        expect(self.estimator_, TorchEstimator)._check_loaded()

    def _loaded(self, device: Any) -> None:
        self.estimator_._loaded(device)
        if device is not None and isinstance(self.estimator, TorchEstimator):
            self.estimator.set_params(device=device)


def _as_targets(estimator: TorchEstimator, X: Any) -> Any:
    X = wrap_dataset(X)
    X = X.stacked(len(X)) if isinstance(X, DatasetRows) else X
    if isinstance(X, Inputs | dict) and not sparse.issparse(X):
        raise ValueError("X has several inputs, so pass the one to reconstruct as y.")
    return clone(estimator)._check_x(X, reset=True)  # So that a fault is called X's, and not y's.


def _find_tap(model: Model, name: str | None, first: Any) -> Tap:
    """Return where the features are read. The `first` rows show in which order the layers run."""
    layers = dict(model.module.named_modules(remove_duplicate=False))
    if name is None and "encoder" not in layers:
        return _last_to_run(model, first), True
    if (name := "encoder" if name is None else name) not in layers:
        raise ValueError(
            f"layer={name!r} is not in the module.{suggest(str(name), layers)} Its layers are "
            f"{list(layers)[1:30]}."
        )
    return name, False


def _last_to_run(model: Model, first: Any) -> str:
    # A parametrized layer keeps its weights in a child, which runs when they are read.
    owners = {
        name.rpartition(".")[0].partition(".parametrizations.")[0]
        for name, parameter in model.module.named_parameters(remove_duplicate=False)
        if parameter.ndim > 1
    }
    layers = {layer: name for name, layer in model.module.named_modules() if name in owners}
    ran: list[str] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda one, *_: ran.append(layers[one]))
            )
        model.predict(first, verbose=0)
    if not (inner := [name for name in ran if name]):
        raise ValueError(
            f"The module, a {type(model.module).__name__}, runs no layer with weights, whose input "
            "could be the features. Name the one that you want with layer=, or add a hidden layer."
        )
    return inner[-1]


def _read_features(model: Model, tap: Tap, x: Any, batch_size: int | None) -> NDArray[Any]:
    # Both expect the module's own output.
    is_scaled = isinstance(model.target_preprocessor, Standardize)
    if is_scaled or type(model).predict_step is not Model.predict_step:
        model = Model(model.module, model.device)
    with _tapped(model.module, tap):
        features: Any = model.predict(x, batch_size, verbose=0)
    if len(features) != count_rows(x):
        raise ValueError(
            f"layer={tap[0]!r} gives {len(features)} rows for {count_rows(x)} samples. Name a "
            "layer whose first axis is the batch."
        )
    return np.asarray(features).reshape(len(features), -1)


@contextmanager
def _tapped(module: nn.Module, tap: Tap) -> Iterator[None]:
    """Make the module return that layer's output, in this thread only."""
    name, wants_input = tap
    layer = module.get_submodule(name)
    thread, seen = threading.get_ident(), []

    def keep(_: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            value = inputs if wants_input else output
            # A recurrent or attention layer gives its output first, and a model has a name for it.
            value = next(iter(value.values())) if isinstance(value, dict) else value
            value = value[0] if isinstance(value, tuple | list) and value else value
            # A copy, since the next layer may work in place.
            seen.append(value.clone() if isinstance(value, torch.Tensor) else value)

    def replace(*_: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        if len(seen) != 1 or not isinstance(seen[0], torch.Tensor):
            raise ValueError(
                f"layer={name!r} must run once in forward and give a tensor, but it gave "
                f"{[describe(value) for value in seen] or 'nothing'}. Name another layer."
            )
        return seen.pop()

    with layer.register_forward_hook(keep), module.register_forward_hook(replace):
        yield
