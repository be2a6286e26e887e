"""What the classifier and the regressor share: fitting, going on, predicting and pickling."""

from abc import ABCMeta, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from kerastorch import Model, device_capabilities
from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch._base.undo import refill
from kerastorch.losses import OutputSpec
from kerastorch.sklearn import _compiling as compiling
from kerastorch.sklearn._isolation import copy_to, seeded
from kerastorch.sklearn._network import as_scores, build_module
from kerastorch.sklearn._options import configured, listed, options_for
from kerastorch.sklearn._parameters import Parameters
from kerastorch.sklearn._rows import Rows, as_weights, check_some_weight, hold_out

AUTO_BATCH_SIZE = 200
AnyEstimator = TypeVar("AnyEstimator", bound="TorchEstimator")
Given = tuple[Any, Any, Any]  # X, y and sample_weight, as the caller passed them.
_ARRAYS = {"accept_sparse": "csr", "allow_nd": True}


@dataclass
class Fitted:
    """What a later call needs to go on from."""

    params: dict[str, Any]  # As they were at the latest call that trained.
    seed: int
    input_shape: tuple[int, ...]
    default_network: bool
    width: int = 0  # Of the module's output.
    meaning: OutputSpec = field(default_factory=OutputSpec)
    device: Any = None  # The value of `device` that the model was last moved for.
    parked: bool = False  # On the CPU only because it was pickled.
    calls: int = 0
    weight_sum: float = 0.0
    weight_count: int = 0


class TorchEstimator(Parameters, metaclass=ABCMeta):
    model_: Model
    history_: dict[str, list[Any]]
    _fitted: Fitted

    def fit(
        self: AnyEstimator,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> AnyEstimator:
        """Train a new network for `epochs`, or with `warm_start` the fitted one for as many more.

        `X_val` and `y_val` are validation data, in place of `validation_split`. A `Pipeline`
        transforms `X_val` only if it has `transform_input=["X_val"]`.
        """
        check_choice("warm_start", self.warm_start, [True, False])
        fresh = not (self.warm_start and self.__sklearn_is_fitted__())
        with self._undone_on_error():
            self._train((X, y, sample_weight), (X_val, y_val, sample_weight_val), fresh)
        return self

    @property
    def n_iter_(self) -> int:
        """How many epochs the network has been trained for, over all calls."""
        return len(self.history_.get("loss", ()))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        away = "model_" in state and self.model_.device.type != "cpu"
        # A parameter, such as a pretrained module, may be on a GPU too.
        if away or torch.accelerator.is_available():
            state = copy_to(state, "cpu")
            if "model_" in state:
                state["model_"].to("cpu")
                state["_fitted"].parked = True
        # A pickle must name no private class, which could never move again.
        return {**state, "_fitted": vars(state["_fitted"])} if "_fitted" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("_fitted"), dict):
            state = {**state, "_fitted": Fitted(**state["_fitted"])}
        super().__setstate__(state)

    @abstractmethod
    def _learn_task(self, y: NDArray[Any], classes: Any) -> int:
        """Learn from the first targets what is to be predicted, and return how many outputs."""

    @abstractmethod
    def _encode(self, y: NDArray[Any], name: str) -> NDArray[Any]:
        """Check that targets belong to the task, and return them as numbers."""

    @abstractmethod
    def _prepare(self, rows: Rows, fresh: bool) -> Rows:
        """Learn from the training rows, or weigh them."""

    @abstractmethod
    def _choose_loss(self, width: int, asked: Any) -> Any:
        """Check that `width` outputs suit the task, and return the loss."""

    @abstractmethod
    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        """Return encoded targets as the loss takes them."""

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Never leave new classes beside an old network. Ctrl-C keeps a new one that has begun."""
        before = dict(vars(self))
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) or vars(self).get("model_") is before.get("model_"):
                refill(vars(self), before)
            raise

    def _train(
        self, data: Given, held_out: Given, fresh: bool, partial: bool = False, classes: Any = None
    ) -> None:
        params = self._checked_params()
        self._check_values(params, held_out, partial)
        changed = [] if fresh else self._changes(params)
        x, y = validate_data(self, data[0], data[1], reset=fresh, multi_output=True, **_ARRAYS)
        n_outputs = self._learn_task(_dense(y), classes) if fresh else 0
        if fresh:
            self._fitted = Fitted(params, self._draw_seed(), x.shape[1:], self.module is None)
        elif "random_state" in changed:
            self._fitted.seed = self._draw_seed()
        fitted = self._fitted
        rows, validation = self._split(self._rows(x, y, data[2], ""), held_out)
        rows = self._prepare(rows, fresh)
        check_some_weight("training", rows.weight)
        callbacks = [
            configured(callback, options_for(f"callbacks__{index}", params))
            for index, callback in enumerate(listed(self.callbacks))
        ]
        device = Model(nn.Identity(), self.device).device
        seed = np.random.SeedSequence([fitted.seed, fitted.calls]).generate_state(1)
        with seeded(int(seed[0]), device):
            if fresh:
                self._build(rows.x, n_outputs, params)
            else:
                self._update(params, changed)
            fitted.params, fitted.device, fitted.parked = params, self.device, False
            fitted.calls += 1
            self.callbacks_ = callbacks
            self._run(rows, validation, partial)

    def _check_values(self, params: dict[str, Any], held_out: Given, partial: bool) -> None:
        """Check what `Model` will not see as it was given."""
        check_count("epochs", self.epochs, 0)
        check_number("validation_split", self.validation_split, below=1)
        if not (isinstance(self.batch_size, str) and self.batch_size == "auto"):
            check_count("batch_size, unless it is 'auto',", self.batch_size)
        if partial:
            compiling.check_open_ended(compiling.build_scheduler(params))
        x_val, y_val, _ = held_out
        if (x_val is None or y_val is None) and any(part is not None for part in held_out):
            raise ValueError("Validation data needs both X_val and y_val. Pass both, or neither.")
        if x_val is not None and self.validation_split:
            raise ValueError("Both validation_split and X_val are given. Keep one.")

    def _changes(self, params: dict[str, Any]) -> list[str]:
        changed = compiling.changed_names(self._fitted.params, params)
        if fixed := [n for n in changed if n.partition("__")[0] in ("module", "scale_target")]:
            raise ValueError(
                f"{fixed[0]} has changed, but partial_fit and warm_start go on with the fitted "
                "network, so it would have no effect. Set it back, or fit with warm_start=False."
            )
        return changed

    def _draw_seed(self) -> int:
        try:
            return int(check_random_state(self.random_state).randint(2**31 - 1))
        except ValueError:
            raise ValueError(
                "random_state must be None, a whole number from 0 to 2**32 - 1 or a NumPy "
                f"RandomState, but got {self.random_state!r}."
            ) from None

    def _rows(self, x: Any, y: Any, weight: Any, suffix: str) -> Rows:
        y = self._encode(_dense(y), f"y{suffix}")
        return Rows(self._inputs(x), y, as_weights(f"sample_weight{suffix}", weight, len(y)))

    def _inputs(self, x: Any) -> Any:
        fitted = self._fitted
        # A module of the user's own may well take images of any size.
        if fitted.default_network and x.shape[1:] != fitted.input_shape:
            raise ValueError(
                f"X has samples of shape {x.shape[1:]}, but {type(self).__name__} was fitted on "
                f"samples of shape {fitted.input_shape}."
            )
        if fitted.default_network and x.dtype.kind != "f":
            return x.astype(np.float64)
        # An Embedding refuses narrow integers.
        return x.astype(np.int32) if x.dtype in (np.int8, np.int16) else x

    def _split(self, rows: Rows, held_out: Given) -> tuple[Rows, Rows | None]:
        if held_out[0] is not None:
            x, y = validate_data(self, *held_out[:2], reset=False, multi_output=True, **_ARRAYS)
            validation = self._rows(x, y, held_out[2], "_val")
        elif self.validation_split:
            # The same seed in every call, or a warm start would train on what it held out before.
            rows, validation = hold_out(rows, self.validation_split, self._fitted.seed)
        else:
            return rows, None
        check_some_weight("validation", validation.weight)
        return rows, validation

    def _build(self, x: Any, n_outputs: int, params: dict[str, Any]) -> None:
        fitted = self._fitted
        module = build_module(self.module, options_for("module", params), x.shape[1:], n_outputs)
        model = Model(module, self.device)
        # Autocast would pass float64 by.
        allows_float64 = device_capabilities(model.device).float64 and self.precision == "float32"
        if fitted.default_network and x.dtype == np.float64 and allows_float64:
            module.double()
        # Before compile, since a lazy layer makes its parameters now.
        fitted.width = as_scores(model.predict(x[:2], verbose=0)).shape[1]
        loss = self._choose_loss(fitted.width, compiling.build_loss(params))
        fitted.meaning = compiling.meaning_of(loss, self.from_logits)
        compiling.compile_model(model, params, loss)
        self.history_, self.model_ = {}, model

    def _update(self, params: dict[str, Any], changed: list[str]) -> None:
        fitted = self._fitted
        self._move()
        if any(name.partition("__")[0] in compiling.COMPILED for name in changed):
            loss = self._choose_loss(fitted.width, compiling.build_loss(params))
            meaning = compiling.meaning_of(loss, self.from_logits)
            compiling.recompile(self.model_, params, loss, changed)
            fitted.meaning = meaning

    def _move(self) -> None:
        if self._fitted.parked or self._fitted.device != self.device:
            wide = device_capabilities(Model(nn.Identity(), self.device).device).float64
            if self._fitted.default_network and not wide:
                self.model_.module.float()
            self.model_.to(self.device)
            self._fitted.device, self._fitted.parked = self.device, False

    def _run(self, rows: Rows, validation: Rows | None, partial: bool) -> None:
        model, fitted = self.model_, self._fitted
        # Over all calls of partial_fit, so that a heavy chunk counts for more than a light one.
        if not partial:
            fitted.weight_sum, fitted.weight_count = 0.0, 0
        fitted.weight_sum += len(rows.y) * (1.0 if rows.weight is None else rows.weight.mean())
        fitted.weight_count += len(rows.y)
        mean = fitted.weight_sum / fitted.weight_count
        weight = np.ones(len(rows.y)) if rows.weight is None and mean != 1 else rows.weight
        held_out: tuple[Any, ...] | None = None
        if validation is not None:
            held_out = (validation.x, self._targets(validation.y))
            if validation.weight is not None:
                held_out += (validation.weight / validation.weight.mean(),)
        first, earlier = self.n_iter_ if partial else 0, model.history
        try:
            model.fit(
                rows.x,
                self._targets(rows.y),
                batch_size=AUTO_BATCH_SIZE if self.batch_size == "auto" else self.batch_size,
                epochs=first + 1 if partial else self.epochs,
                verbose=self.verbose,
                callbacks=self.callbacks_,
                validation_data=held_out,
                shuffle=self.shuffle,
                sample_weight=None if weight is None else weight / mean,
                initial_epoch=first,
            )
        finally:
            if model.history is not None and model.history is not earlier:
                for key, values in model.history.history.items():
                    self.history_.setdefault(key, []).extend(values)
        if any(parameter.isnan().any() for parameter in model.module.parameters()):
            raise ValueError(
                "Training diverged, and the network's weights are NaN. Scale X (StandardScaler) "
                "and y, lower learning_rate, or set global_clipnorm."
            )

    def _call(self, method: str, X: Any, **options: Any) -> Any:
        """Run one of the model's ways to predict."""
        check_is_fitted(self)
        x = self._inputs(validate_data(self, X, reset=False, **_ARRAYS))
        # A pickle from a GPU machine must predict where there is none.
        with suppress(ValueError) if self._fitted.device == self.device else nullcontext():
            self._move()
        # Tables go in large batches. For images and tokens, the user's size is known to fit.
        is_table = x.ndim == 2 and x.dtype.kind == "f"
        batch_size = self._fitted.params["batch_size"]
        batch_size = None if is_table or batch_size == "auto" else batch_size
        return getattr(self.model_, method)(x, batch_size, verbose=0, **options)

    def _scores(self, X: Any) -> NDArray[Any]:
        return as_scores(self._call("predict", X))


def _dense(y: Any) -> NDArray[Any]:
    return np.asarray(y.toarray() if sparse.issparse(y) else y)
