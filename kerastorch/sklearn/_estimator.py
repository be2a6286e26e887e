"""What the classifier and the regressor share: the course of a fit, and of a prediction."""

import time
import uuid
from abc import ABCMeta, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, check_consistent_length, check_random_state
from torch import nn

from kerastorch import LoadError, Model, device_capabilities
from kerastorch._base.isolation import seeded
from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch._base.tree import map_leaves
from kerastorch._base.undo import refill
from kerastorch._migrations.estimators import take_scaling, upgrade_estimator
from kerastorch._saving.plain import expect
from kerastorch.callbacks import Callback
from kerastorch.losses import OutputSpec
from kerastorch.sklearn import _building as building
from kerastorch.sklearn._arguments import data_args
from kerastorch.sklearn._backups import FitBackups
from kerastorch.sklearn._copying import Memo, copied
from kerastorch.sklearn._inputs import (
    DatasetRows,
    as_plain,
    check_x,
    columns_of,
    count_rows,
    shape_of,
    take_rows,
    wrap_dataset,
)
from kerastorch.sklearn._options import callbacks_for_fit, options_for
from kerastorch.sklearn._parameters import Parameters, explains_keywords
from kerastorch.sklearn._pickling import for_pickle, from_pickle
from kerastorch.sklearn._rows import (
    Rows,
    as_weights,
    check_no_gaps,
    check_some_weight,
    hold_out,
    is_routed,
    is_splitter,
    with_groups_request,
)

AUTO_BATCH_SIZE = 200
AnyEstimator = TypeVar("AnyEstimator", bound="TorchEstimator")
Given = tuple[Any, Any, Any]  # X, y and sample_weight, as the caller passed them.
NO_DATA = (None, None, None)
_BUILT_ONCE = ("module", "model_class", "scale_target")


@dataclass
class Fitted:
    """What a later call needs to go on from."""

    params: dict[str, Any]  # As they were at the latest call that trained.
    seed: int
    input_shape: Any  # Of a sample. For several inputs, a dict or list of shapes.
    default_network: bool
    width: int = 0  # Of the module's output.
    meaning: OutputSpec = field(default_factory=OutputSpec)
    device: Any = None  # The value of `device` that the model was last moved for.
    parked: bool = False  # On the CPU only because it was pickled or loaded.
    calls: int = 0
    weight_sum: float = 0.0
    weight_count: int = 0
    name: str = ""  # What `{fit}` stands for.
    columns: dict[str, list[str]] = field(default_factory=dict)  # Of the frames among `Inputs`.
    # While a call with a backup is unfinished, how many values each key had before it.
    history_before: dict[str, int] | None = None

    def in_order(self, x: Any, columns: dict[str, list[str]], estimator: str) -> Any:
        """Check that `x` has the fitted inputs and `columns`, and return them in that order."""
        names, expected = (
            set(shape) if isinstance(shape, dict) else None
            for shape in (shape_of(x), self.input_shape)
        )
        if names != expected:
            got, wanted = (
                f"the inputs {sorted(n)}" if n else "no named inputs" for n in (names, expected)
            )
            raise ValueError(f"X has {got}, but {estimator} was fitted on {wanted}.")
        for name, found in columns.items():
            if found != self.columns.get(name, found):
                raise ValueError(
                    f"X[{name!r}] has the columns {found}, but was fitted with "
                    f"{self.columns[name]}. Pass the same ones, in that order."
                )
        return {name: x[name] for name in self.input_shape} if isinstance(x, dict) else x

    def check_for_default_network(self, shape: Any, gets_nan: bool, estimator: str) -> None:
        if not isinstance(shape, tuple):
            raise ValueError(
                "X has several inputs, but the default network takes one. Pass a module whose "
                "forward takes them all."
            )
        if gets_nan:
            raise ValueError(
                "allow_nan=True is for a module that handles NaN, which the default network does "
                "not. Pass such a module, or use TabularClassifier or TabularRegressor."
            )
        if shape != self.input_shape:  # A module of the user's may take any image size.
            raise ValueError(
                f"X has samples of shape {shape}, but {estimator} was fitted on samples of shape "
                f"{self.input_shape}."
            )

    def relative_weights(self, rows: Rows, partial: bool) -> NDArray[Any] | None:
        """Return the rows' weights, scaled to a mean of 1."""
        # Over all calls of partial_fit, so that a heavy chunk counts for more than a light one.
        if not partial:
            self.weight_sum, self.weight_count = 0.0, 0
        self.weight_sum += len(rows.y) * (1.0 if rows.weight is None else rows.weight.mean())
        self.weight_count += len(rows.y)
        mean = self.weight_sum / self.weight_count
        weight = np.ones(len(rows.y)) if rows.weight is None and mean != 1 else rows.weight
        return None if weight is None else weight / mean


class TorchEstimator(Parameters, metaclass=ABCMeta):
    model_: Model
    history_: dict[str, list[Any]]
    _fitted: Fitted
    # For a subclass that does not take these parameters.
    model_class: Any = None
    allow_nan: bool = False
    check_module: bool = True

    @explains_keywords
    @data_args
    def fit(
        self: AnyEstimator,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> AnyEstimator:
        """Train a new network, or with `warm_start=True` continue to train the fitted one.

        Parameter values are checked here. Training that diverges to NaN raises an error.

        With a `BackupAndRestore` callback, a script that is run again resumes where it stopped,
        with the same validation rows. Each fit of a search backs up to a subfolder that is named
        after its parameters and data, so seed a module that you pass already built. With
        `delete_checkpoint=False`, a repeated search skips the fits that have finished. An estimator
        that `TimeLimit` has paused is not fitted: `model_.history.paused` is true, and `predict`,
        `score` and `save` raise `NotFittedError`.

        Args:
            X: The samples. The tabular estimators take a pandas or polars frame, a list of dicts, a
                dict of columns, an array or a list of rows. When they predict, they match columns
                by name, in any order, and ignore extra ones. The other estimators take any of
                these:

                - An array, a tensor or a frame. It may have more than two axes, as images do, or
                  hold integer ids for an embedding.
                - A sparse matrix, which is made dense one batch at a time.
                - An `Inputs` or a dict, for a module with several inputs.
                - A map-style `Dataset` of `x`, `(x, y)` or `(x, y, sample_weight)`. Its inputs are
                  read one batch at a time, and its targets once.

        Returns:
            The estimator itself.

        Note:
            Fits in different threads take turns, because torch's random generators are global.
            `n_jobs` uses processes by default, and pickles the callbacks for each. A callback that
            holds an open file, an in-memory Optuna study or a `shared` list is then an error.
        """
        warm_start = self._settings()["warm_start"]
        check_choice("warm_start", warm_start, [True, False])
        fresh = not (warm_start and hasattr(self, "model_"))
        with self._undone_on_error():
            held_out = (X_val, y_val, sample_weight_val)
            self._train((X, y, sample_weight), held_out, fresh, groups=groups)
        return self

    @property
    def n_iter_(self) -> int:
        """The number of epochs for which the network has been trained, over all calls."""
        return max(map(len, self.history_.values()), default=0)

    def get_metadata_routing(self) -> Any:
        """Return the metadata that this estimator requests from searches and pipelines.

        It requests `groups` by default. Call `set_fit_request(groups=False)` to decline them.
        """
        return with_groups_request(super().get_metadata_routing())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_") and not self._is_paused()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.allow_nan in (True,)
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return for_pickle(super().__getstate__(), self.get_params(deep=False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = from_pickle(upgrade_estimator(state))
        if "_fitted" in state:
            state["_fitted"] = Fitted(**state["_fitted"])
        old = take_scaling(state)
        super().__setstate__(state)
        if "model_" in state:
            self._upgrade_targets(old)

    def __deepcopy__(self: AnyEstimator, memo: Memo) -> AnyEstimator:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copied(self.__reduce_ex__(2)[2], memo=memo))
        return twin

    def _is_paused(self) -> bool:
        history = self.model_.history if hasattr(self, "model_") else None
        return history is not None and history.paused

    def _check_fitted(self) -> None:
        if self._is_paused():
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet: its fit was paused after "
                f"{self.n_iter_} epochs, as TimeLimit does. Run the script again, with a new "
                "TimeLimit, and fit goes on from the backup."
            )
        super()._check_fitted()

    def _forget_unfinished_call(self) -> None:
        """Its backup holds its epochs too, and the call that resumes it will bring them back."""
        if (lengths := self._fitted.history_before) is not None:
            self.history_ = {key: self.history_[key][:count] for key, count in lengths.items()}
            self._fitted = replace(self._fitted, calls=self._fitted.calls - 1, history_before=None)

    def _stored_state(self) -> dict[str, Any]:
        state = super()._stored_state()
        return {**state, "_fitted": dict(vars(self._fitted))} if "_fitted" in state else state

    def _check_loaded(self) -> None:
        super()._check_loaded()
        expect(self._fitted, Fitted)

    def _loaded(self, device: Any) -> None:
        super()._loaded(device)
        self._fitted.parked = True
        if device is not None:
            self._move()

    @abstractmethod
    def _learn_task(self, y: NDArray[Any], classes: Any) -> int:
        """Learn from the first targets what is to be predicted, and return how many outputs."""

    @abstractmethod
    def _encode(self, y: NDArray[Any], name: str) -> NDArray[Any]:
        """Check that targets belong to the task, and return them as numbers."""

    @abstractmethod
    def _preprocess_targets(self, rows: Rows, fresh: bool, partial: bool) -> None:
        """Give the compiled model its `target_preprocessor`, going by the training rows."""

    @abstractmethod
    def _upgrade_targets(self, old: dict[str, Any]) -> None:
        """Give a model of format 2 or earlier its `target_preprocessor`. It had `old` instead."""

    @abstractmethod
    def _choose_loss(self, width: int, asked: Any) -> Any:
        """Check that `width` outputs suit the task, and return the loss."""

    @abstractmethod
    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        """Return encoded targets as the model takes them."""

    @abstractmethod
    def _inspect(self, output: Any, params: dict[str, Any]) -> Any:
        """Learn from a new model's output for the first rows, and return the loss."""

    def _prepare(self, rows: Rows, fresh: bool) -> Rows:
        """Weigh the rows."""
        return rows

    def _as_scores(self, output: Any) -> NDArray[Any]:
        return building.as_scores(output)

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
        self,
        data: Given,
        held_out: Given,
        fresh: bool,
        partial: bool = False,
        classes: Any = None,
        groups: Any = None,
    ) -> None:
        self._checked_params(() if fresh else _BUILT_ONCE)
        params = self._settings()
        self._check_values(params, held_out, groups, partial)
        check_no_gaps("groups", groups)
        if not fresh:
            self._forget_unfinished_call()
        changed = [] if fresh else self._changes(params)
        x, y, weight = self._read(data, "", reset=fresh)
        n_outputs = self._learn_task(y, classes) if fresh else 0
        if fresh:
            is_default = params["module"] is None and type(self)._network is TorchEstimator._network
            self._fitted = Fitted(params, self._draw_seed(), shape_of(x), is_default)
            self._fitted.columns = columns_of(data[0])
        elif "random_state" in changed:
            self._fitted.seed = self._draw_seed()
        fitted = self._fitted
        rows = self._rows(x, y, weight, "")
        validation: Rows | None = None
        if held_out[0] is not None:
            validation = self._rows(*self._read(held_out, "_val", reset=False), "_val")
        fitted.name = (partial and fitted.name) or _new_fit_name()
        identity = rows, validation, None if groups is None else np.asarray(groups), fitted.calls
        backups = FitBackups(params, identity, self._is_clone or fitted.calls > 0)
        if recorded := backups.recorded():
            seed, fitted.name = recorded
            fitted.seed = seed if self.random_state is None else fitted.seed
        if validation is None:
            rows, validation = self._split(rows, groups, params)
            if fresh and not partial and validation is not None:
                self._check_split(rows, validation)
        callbacks = callbacks_for_fit(params, fitted.name)
        for name, folder in backups.folders.items():
            callbacks[name].backup_dir = folder
        if fresh:
            self._learn_inputs(rows, list(callbacks.values()))
        if validation is not None:
            check_some_weight("validation", validation.weight)
            validation = replace(validation, x=self._inputs(validation.x))
        rows = self._prepare(replace(rows, x=self._inputs(rows.x)), fresh)
        check_some_weight("training", rows.weight)
        device = Model(nn.Identity(), self.device).device
        seed = int(np.random.SeedSequence([fitted.seed, fitted.calls]).generate_state(1)[0])
        with backups.in_use(fitted.seed, fitted.name), seeded(seed, device):
            if fresh:
                self._build(rows.x, n_outputs, params)
            else:
                self._update(params, changed)
            fitted.params, fitted.device, fitted.parked = params, self.device, False
            self._preprocess_targets(rows, fresh, partial)
            fitted.calls += 1
            is_named = isinstance(params["callbacks"], Mapping)
            self.callbacks_ = callbacks if is_named else list(callbacks.values())
            if backups.folders:
                fitted.history_before = {key: len(one) for key, one in self.history_.items()}
            self._run(rows, validation, partial)
            if not self._is_paused():
                fitted.history_before = None

    def _check_values(
        self, params: dict[str, Any], held_out: Given, groups: Any, partial: bool
    ) -> None:
        """Check what `Model` will not see as it was given."""
        if self._has_left_its_process:
            raise ValueError(
                "This estimator has been sent to another process, so its callbacks have only "
                "copies of their Optuna study or their shared attributes, and what they report "
                "would be lost. Leave n_jobs out, give the study a storage, or share nothing."
            )
        check_count("epochs", params["epochs"], 0)
        check_choice("allow_nan", params["allow_nan"], [True, False])
        split, batch_size = params["validation_split"], params["batch_size"]
        if not is_splitter(split):
            check_number("validation_split, unless it is a splitter,", split, below=1)
        if not (isinstance(batch_size, str) and batch_size == "auto"):
            check_count("batch_size, unless it is 'auto',", batch_size)
        if partial:
            building.check_open_ended(building.build_scheduler(params))
        if held_out[0] is None and any(part is not None for part in held_out):
            raise ValueError("Validation data needs both X_val and y_val. Pass both, or neither.")
        if held_out[0] is not None and split:
            raise ValueError("Both validation_split and X_val are given. Keep one.")
        if groups is not None and not split and not is_routed():
            raise ValueError(
                "groups is only used to hold out rows, but there is no validation_split. Set that "
                "to a share or a splitter, or leave groups out."
            )

    def _changes(self, params: dict[str, Any]) -> list[str]:
        before = self._fitted.params
        changed = building.changed_names(before, params)
        fixed = [name for name in changed if name.partition("__")[0] in _BUILT_ONCE]
        if fixed := [name for name in fixed if not isinstance(before.get(name), LoadError)]:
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

    def _read(self, given: Given, suffix: str, reset: bool) -> tuple[Any, NDArray[Any], Any]:
        X, y, weight = wrap_dataset(given[0]), *given[1:]
        if isinstance(X, DatasetRows):
            y, weight = X.targets(y, weight)
        if y is None:
            raise ValueError(
                "Validation data needs both X_val and y_val. Pass both, or neither."
                if suffix
                else f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        x = self._check_x(X, reset)
        y = as_plain(y)
        check_no_gaps(f"y{suffix}", y)
        y = check_array(
            y, "csr", ensure_2d=False, allow_nd=True, dtype=None, input_name="y", estimator=self
        )
        check_consistent_length(range(count_rows(x)), y)
        return x, np.asarray(y.toarray() if sparse.issparse(y) else y), weight

    def _check_x(self, X: Any, reset: bool) -> Any:
        """Check `X`, and return it as something whose rows can be picked."""
        x = check_x(self, X, reset, self.allow_nan)
        return x if reset else self._fitted.in_order(x, columns_of(X), type(self).__name__)

    def _rows(self, x: Any, y: Any, weight: Any, suffix: str) -> Rows:
        y = self._encode(y, f"y{suffix}")
        return Rows(x, y, as_weights(f"sample_weight{suffix}", weight, len(y)))

    def _learn_inputs(self, rows: Rows, callbacks: list[Callback]) -> None:
        """Learn from the training rows of a new fit how `_inputs` is to prepare them.

        A backup among `callbacks` may need them prepared as an earlier release did.
        """

    def _inputs(self, x: Any) -> Any:
        """Return checked rows as the model takes them."""
        fitted = self._fitted
        if fitted.default_network:
            gets_nan = self.allow_nan and self.model_class is None
            fitted.check_for_default_network(shape_of(x), gets_nan, type(self).__name__)
        if isinstance(x, DatasetRows):
            return x
        if fitted.default_network and x.dtype.kind != "f":
            return x.astype(np.float64)
        # An Embedding refuses narrow integers.
        if isinstance(x, dict):
            return map_leaves(self._inputs, x)
        return x.astype(np.int32) if x.dtype in (np.int8, np.int16) else x

    def _split(self, rows: Rows, groups: Any, params: dict[str, Any]) -> tuple[Rows, Rows | None]:
        if not (asked := params["validation_split"]):
            return rows, None
        # The same seed in every call, or a warm start would train on what it held out before.
        return hold_out(rows, asked, groups, params["shuffle"], self._fitted.seed)

    def _check_split(self, training: Rows, validation: Rows) -> None:
        """Refuse a split that holds out something that has to be learned."""

    def _network(self, x: Any, n_outputs: int, params: dict[str, Any]) -> nn.Module:
        return building.build_module(
            params["module"], options_for("module", params), shape_of(x), n_outputs
        )

    def _build(self, x: Any, n_outputs: int, params: dict[str, Any]) -> None:
        fitted = self._fitted
        module = self._network(x, n_outputs, params)
        options = options_for("model_class", params)
        model = building.build_model(params["model_class"], options, module, self.device)
        first = take_rows(x, np.arange(min(2, count_rows(x))))
        # Autocast would pass float64 by.
        wide = device_capabilities(model.device).float64 and params["precision"] == "float32"
        if fitted.default_network and wide and getattr(x, "dtype", None) == np.float64:
            module.double()
        # Before compile, since a lazy layer makes its parameters now.
        first = first.stacked(2) if isinstance(first, DatasetRows) else first
        output = model.predict(first, verbose=0)
        fitted.width = self._as_scores(output).shape[1]
        loss = self._inspect(output, params)
        fitted.meaning = building.meaning_of(loss, params["from_logits"])
        building.compile_model(model, params, loss)
        self.history_, self.model_ = {}, model

    def _update(self, params: dict[str, Any], changed: list[str]) -> None:
        fitted = self._fitted
        self._move()
        if any(name.partition("__")[0] in building.COMPILED for name in changed):
            loss = self._choose_loss(fitted.width, building.build_loss(params))
            meaning = building.meaning_of(loss, params["from_logits"])
            building.recompile(self.model_, params, loss, changed)
            fitted.meaning = meaning

    def _move(self) -> None:
        if self._fitted.parked or self._fitted.device != self.device:
            wide = device_capabilities(Model(nn.Identity(), self.device).device).float64
            if self._fitted.default_network and not wide:
                self.model_.module.float()
            self.model_.to(self.device)
            self._fitted.device, self._fitted.parked = self.device, False

    def _fit_arguments(self, rows: Rows, params: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `Model.fit`, other than the data."""
        size, callbacks = params["batch_size"], self.callbacks_
        return {
            "batch_size": AUTO_BATCH_SIZE if size == "auto" else size,
            "callbacks": list(callbacks.values() if isinstance(callbacks, Mapping) else callbacks),
            "check_finite": not params["allow_nan"],
            "check_module": self.check_module,
            **{name: params[name] for name in ("epochs", "shuffle", "verbose")},
        }

    def _run(self, rows: Rows, validation: Rows | None, partial: bool) -> None:
        model, fitted = self.model_, self._fitted
        x, y, weight = self._for_model(rows, fitted.relative_weights(rows, partial))
        arguments = self._fit_arguments(rows, fitted.params)
        if validation is not None:
            given = validation.weight
            held_out = self._for_model(validation, None if given is None else given / given.mean())
            held_out_parts = tuple(part for part in held_out if part is not None)
            arguments["validation_data"] = held_out_parts if held_out_parts[1:] else held_out[0]
        if partial:
            arguments.update(initial_epoch=self.n_iter_, epochs=self.n_iter_ + 1)
        earlier = model.history
        try:
            model.fit(x, y, sample_weight=weight, **arguments)
        finally:
            if model.history is not None and model.history is not earlier:
                for key, values in model.history.history.items():
                    self.history_.setdefault(key, []).extend(values)
        if any(parameter.isnan().any() for parameter in model.module.parameters()):
            raise ValueError(
                "Training diverged, and the network's weights are NaN. Scale X (StandardScaler) "
                "and y, lower learning_rate, or set global_clipnorm."
                + " With allow_nan=True, the module must replace each NaN."
                * bool(self.allow_nan)
            )

    def _for_model(self, rows: Rows, weight: NDArray[Any] | None) -> tuple[Any, Any, Any]:
        y = self._targets(rows.y)
        if isinstance(rows.x, DatasetRows):
            return rows.x.joined(y, weight), None, None
        return rows.x, y, weight

    def _to_predict(self, X: Any) -> tuple[Any, int | None]:
        """Return `X` as the model takes it, and a batch size. The model is then on its device."""
        self._check_fitted()
        x = self._inputs(self._check_x(wrap_dataset(X), reset=False))
        # A pickle from a GPU machine must predict where there is none.
        with suppress(ValueError) if self._fitted.device == self.device else nullcontext():
            self._move()
        # Tables go in large batches. For images and tokens, the user's size is known to fit.
        is_table = getattr(x, "ndim", 0) == 2 and x.dtype.kind == "f"
        batch_size = self._fitted.params["batch_size"]
        return x, None if is_table or batch_size == "auto" else batch_size

    def _call(self, method: str, X: Any, **options: Any) -> Any:
        """Run one of the model's ways to predict."""
        x, batch_size = self._to_predict(X)
        output = getattr(self.model_, method)(x, batch_size, verbose=0, **options)
        # A regressor's NaN shows, but a classifier's would come out as its first class.
        if (self.allow_nan or is_classifier(self)) and np.isnan(self._as_scores(output)).any():
            raise ValueError(
                "The module gives NaN for some rows of X. "
                + (
                    "With allow_nan=True it must replace each NaN in its input, for example with "
                    "torch.nan_to_num."
                    if self.allow_nan
                    else "Look for values that are too large for it, or that it cannot take."
                )
            )
        return output

    def _scores(self, X: Any) -> NDArray[Any]:
        return self._as_scores(self._call("predict", X))


def _new_fit_name() -> str:
    """Return what `{fit}` stands for. No seed bears on it, or the folds would all get the same."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
