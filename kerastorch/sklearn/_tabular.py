"""`TabularClassifier` and `TabularRegressor`, and the folds of their members."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.metaestimators import available_if

from kerastorch import device_capabilities
from kerastorch._base.messages import check_count, check_number
from kerastorch.callbacks import EarlyStopping, WeightAveraging
from kerastorch.networks import TabularEnsemble, TabularModel
from kerastorch.sklearn._classifier import TorchClassifier
from kerastorch.sklearn._estimator import Given
from kerastorch.sklearn._regressor import TorchRegressor
from kerastorch.sklearn._rows import Rows, check_some_weight, hold_out
from kerastorch.sklearn._tabular_encoding import encode, follow_tails, learn_encoding
from kerastorch.sklearn._tabular_linear import LinearProblem, fit_linear
from kerastorch.sklearn._tabular_reading import RawTable, TableEstimator

_LOGITS_OF: dict[str, Any] = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}
_NEARLY_LINEAR = 0.1  # The share of the target's variance that the linear model may leave.
_VALUES_A_BATCH = 2**21  # In prediction, where a wide table's bins would else fill the memory.
_MOST_COPIES = 5  # On average. With more, holding out all of a row's would leave a gap.


class _Averaging(WeightAveraging):
    """Keeps its bias towards the first weights, since those are the fitted linear model."""

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._mass = 1.0

    def on_train_end(self, logs: Any = None) -> None:
        """Do not warn that nothing was averaged: `epochs=0` asks for the linear model."""


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


class TabularEstimator(TableEstimator):
    """What the two change in `TorchClassifier` and `TorchRegressor`."""

    @available_if(lambda self: False)  # type: ignore[untyped-decorator]
    def partial_fit(self, *args: Any, **kwargs: Any) -> None:
        """Not available: the encoding, the folds and the linear model need all the rows."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.sparse = inputs.three_d_array = False
        inputs.allow_nan = True
        return tags

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        return settings | {
            "model_class": TabularModel,
            "scale_target": True,
            "optimizer": "adamw",
            "optimizer__betas": (0.9, 0.95),
            "optimizer__weight_decay": settings["weight_decay"],
        }

    def _check_values(
        self, params: dict[str, Any], held_out: Given, groups: Any, partial: bool
    ) -> None:
        has_folds = held_out[0] is None and not params["validation_split"]
        check_count("members, if each is to hold out a fold,", params["members"], 1 + has_folds)
        check_count("patience", params["patience"])
        check_number("sparsity", params["sparsity"])
        check_number("weight_decay", params["weight_decay"])
        if not _is_auto(params["epochs"]):
            check_count("epochs, unless it is 'auto',", params["epochs"], 0)
        groups = None if has_folds else groups
        super()._check_values({**params, "epochs": 0}, held_out, groups, partial)

    def _split(self, rows: Rows, groups: Any, params: dict[str, Any]) -> tuple[Rows, Rows | None]:
        seed, count, total = self._fitted.seed, params["members"], len(rows.y)
        if asked := params["validation_split"]:
            parts = hold_out(replace(rows, x=np.arange(total)), asked, groups, True, seed)
            training, validation = (replace(part, x=rows.x.take(part.x)) for part in parts)
            return training, validation
        if groups is not None and np.shape(groups) != (total,):
            raise ValueError(
                f"groups has shape {np.shape(groups)}, but must hold one group for each of the "
                f"{total} samples."
            )
        check_some_weight("training", rows.weight)
        rows, places = _rows_that_count(rows)
        groups = None if groups is None else np.asarray(groups)[places]
        return replace(
            rows, x=replace(rows.x, folds=_deal_folds(rows.y, groups, count, seed))
        ), None

    def _learn_inputs(self, rows: Rows) -> None:
        self._encoding = learn_encoding(rows.x.columns, rows.y)

    def _inputs(self, x: RawTable) -> dict[str, Any]:
        return encode(self._encoding, x.columns) | ({} if x.folds is None else {"folds": x.folds})

    def _build(self, x: Any, n_outputs: int, params: dict[str, Any]) -> None:
        super()._build({name: x[name] for name in ("numbers", "levels")}, n_outputs, params)

    def _network(self, x: Any, n_outputs: int, params: dict[str, Any]) -> TabularEnsemble:
        width, loss = self._task(n_outputs)
        network = TabularEnsemble(
            x["numbers"].shape[1],
            width,
            logits_of=_LOGITS_OF.get(loss),
            # So many rows cannot show that anything is rarer than this.
            smoothing=1 / (len(x["numbers"]) + 1) if loss in _LOGITS_OF else 0.0,
            **{name: self._encoding[name] for name in ("n_levels", "n_frequent")},
            **{name: params[name] for name in ("members", "width", "depth", "dropout")},
        )
        network.adapt(x["numbers"])
        return network

    def _task(self, n_outputs: int) -> tuple[int, str]:
        """Return how many outputs the network has, and its loss."""
        return n_outputs, "mse"

    def _run(self, rows: Rows, validation: Rows | None, partial: bool) -> None:
        count = self._fitted.params["members"]
        if validation is None:
            x = dict(rows.x)
            folds = x.pop("folds")[:, None]
            self._start_from_linear(rows, folds != np.arange(count))
            validation = replace(rows, x={**x, "members": folds})
            members = (folds + np.arange(1, count)) % count
        else:
            validation = self._prepare(validation, fresh=False)  # Classes weigh the same there.
            both = _joined(rows, validation)
            self._start_from_linear(both, np.arange(len(both.y))[:, None] < len(rows.y))
            x, members = rows.x, np.tile(np.arange(count), (len(rows.y), 1))
        super()._run(replace(rows, x={**x, "members": members}), validation, partial)
        self.model_.optimizer.state.clear()  # It belongs to other weights than the best average.
        self.model_.module.zero_grad()
        self._widen()

    def _start_from_linear(self, rows: Rows, trains: Any) -> None:
        network: Any = self.model_.module
        width, count = self._fitted.width, len(rows.y)
        weight = np.ones(count) if rows.weight is None else rows.weight / rows.weight.mean()
        problem = LinearProblem(
            *(rows.x["numbers"], rows.x["levels"], self._encoding["n_levels"]),
            *(self._targets(rows.y), width, self._choose_loss(width, None)),
            *(weight.reshape(count, -1), trains),
            groups=[one["levels"] for one in self._encoding["categories"]],
        )
        numbers, levels, bias, loss = fit_linear(problem)
        network.set_linear(numbers, levels, bias, math.sqrt(loss) if problem.loss == "mse" else 1.0)
        if problem.loss == "mse" and loss < _NEARLY_LINEAR:
            follow_tails(self._encoding)
        # As in the lasso, a column has to show more than chance would in so many rows.
        network.sparsity = float(self._fitted.params["sparsity"] * loss / math.sqrt(count))

    def _fit_arguments(self, rows: Rows, params: dict[str, Any]) -> dict[str, Any]:
        count, size, epochs = len(rows.y), params["batch_size"], params["epochs"]
        self.batch_size_ = min(max(count // 12, 16), 512) if _is_auto(size) else size
        budget = min(max(round(100 * (3000 / count) ** 0.6), 8), 100)
        self.epochs_ = budget if _is_auto(epochs) else epochs
        steps = math.ceil(count / self.batch_size_)
        # The average is over about an epoch and a half, but never much of the run.
        span = max(steps * min(1.5, self.epochs_ / 12), 1)
        stopping = EarlyStopping(patience=params["patience"], restore_best_weights=True)
        arguments = super()._fit_arguments(rows, params)
        return arguments | {
            "batch_size": self.batch_size_,
            "validation_batch_size": min(self._rows_a_batch(), 512),
            "epochs": self.epochs_,
            "callbacks": [_Averaging(decay=1 - 1 / span), stopping, *arguments["callbacks"]],
        }

    def _rows_a_batch(self) -> int:
        network: Any = self.model_.module
        widest = network.members * max(len(network.gain), network.weights[0].shape[1])
        levels = sum(one.get("width", 1) for one in self._encoding["categories"])
        levels *= len(network.linear_bias)
        return int(max(_VALUES_A_BATCH // (network.bin_slopes.numel() + widest + levels), 16))

    def _to_predict(self, X: Any) -> tuple[Any, int | None]:
        return super()._to_predict(X)[0], self._rows_a_batch()

    def _move(self) -> None:
        if self._fitted.parked or self._fitted.device != self.device:
            self.model_.module.float()
            try:
                super()._move()
            finally:
                self._widen()

    def _widen(self) -> None:
        """Predict in float64, so that a row's result does not depend on the rows beside it."""
        if device_capabilities(self.model_.device).float64:
            self.model_.module.double()


def _joined(first: Rows, second: Rows) -> Rows:
    x = {name: np.concatenate([first.x[name], second.x[name]]) for name in first.x}
    weights = [np.ones(len(one.y)) if one.weight is None else one.weight for one in (first, second)]
    weight = np.concatenate([one / one.mean() for one in weights])
    return Rows(x, np.concatenate([first.y, second.y]), weight)


class TabularClassifier(TabularEstimator, TorchClassifier):
    """A classifier for a raw table, which needs no preprocessing and no tuning.

    `X` is a pandas or polars frame, an array or a list of dicts, as `preprocessing.Table` reads it:
    numbers on any scale, categories, dates and free text, with any missing or stray cells. `y` is
    binary, multi-class or multi-label.

    It trains a `kerastorch.networks.TabularEnsemble`. Each member holds out another fold of the
    rows, starts from a regularised linear model, and is kept as it was when the loss on the
    held-out folds was least.

    Args:
        column_types: Overrules how some columns are read, as in `preprocessing.Table`.
        members, width, depth, dropout: How many networks there are, and their hidden layers.
        sparsity: How strongly columns that add little are dropped from the hidden layers.
        epochs: The most to train for. "auto" is 100, and fewer above 3,000 rows. With 0 the model
            is linear.
        patience: After how many epochs without a better `val_loss` training stops.
        batch_size: "auto" is a twelfth of the rows, from 16 to 512.
        validation_split: A share or a splitter, for rows that all members hold out. With 0, and no
            `X_val`, they hold out folds, which keep `fit`'s `groups` whole.

    The other arguments are those of `TorchClassifier`.

    Attributes:
        model_, history_, classes_: As for `TorchClassifier`.
        columns_: For each column's name, how it was read and whether it is used.
        epochs_, batch_size_: What "auto" came to.

    Example:
        >>> X = [["cat", 4.0], ["dog", None], ["cat", 3.5], ["dog", 30.0]] * 10
        >>> y = ["purrs", "barks"] * 20
        >>> TabularClassifier(random_state=0).fit(X, y).predict([["cat", 5.0]]).tolist()
        ['purrs']
    """

    def __init__(
        self,
        *,
        column_types: Mapping[Any, str] | None = None,
        members: int = 8,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        sparsity: float = 0.07,
        learning_rate: float = 0.03,
        weight_decay: float = 0.04,
        epochs: int | Literal["auto"] = "auto",
        patience: int = 10,
        batch_size: int | Literal["auto"] = "auto",
        validation_split: Any = 0.0,
        class_weight: Any = None,
        metrics: Any = None,
        callbacks: Any = None,
        device: Any = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int | Literal["auto"] = 0,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    def _task(self, n_outputs: int) -> tuple[int, str]:
        width = 1 if n_outputs == 2 and self._label_dtype is None else n_outputs
        return width, self._choose_loss(width, None)


class TabularRegressor(TabularEstimator, TorchRegressor):
    """A regressor for a raw table, for one target or several, by least squares.

    The arguments are those of `TabularClassifier`. `predict` and `metrics` are in the units of `y`.

    Example:
        >>> X = [[town, rooms] for town in ("Ayr", "Bath") for rooms in range(1, 9)]
        >>> y = [100 * rooms + 300 * (town == "Bath") for town, rooms in X]
        >>> TabularRegressor(random_state=0).fit(X, y).predict([["Bath", 12]]).round(-1).tolist()
        [1500.0]
    """

    def __init__(
        self,
        *,
        column_types: Mapping[Any, str] | None = None,
        members: int = 8,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        sparsity: float = 0.07,
        learning_rate: float = 0.03,
        weight_decay: float = 0.04,
        epochs: int | Literal["auto"] = "auto",
        patience: int = 10,
        batch_size: int | Literal["auto"] = "auto",
        validation_split: Any = 0.0,
        metrics: Any = None,
        callbacks: Any = None,
        device: Any = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int | Literal["auto"] = 0,
        **part__option: Any,
    ) -> None:
        self._store(locals())


def _rows_that_count(rows: Rows) -> tuple[Rows, NDArray[Any]]:
    """Return the rows that have weight, with copies merged, and their places.

    Copies come from resampling, and one that is held out while another is trained on would reward
    memorising. But where equal inputs have different targets, or most rows repeat, the columns
    just have few values, and each row is a sample of its own.
    """
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    places = np.flatnonzero(weight)
    inputs = np.zeros(len(places), np.int64)
    for column in (one for each in rows.x.columns for one in np.atleast_2d(each.values.T)):
        values, ranks = np.unique(column[places], return_inverse=True)
        inputs = np.unique(inputs * len(values) + ranks, return_inverse=True)[1]
        if inputs.max() + 1 == len(places):
            break
    first = places[np.unique(inputs, return_index=True)[1]]
    if len(places) <= _MOST_COPIES * len(first) and (rows.y[first][inputs] == rows.y[places]).all():
        places, weight = first, np.bincount(inputs, weight[places])
    else:
        weight = weight[places]
    kept = Rows(rows.x.take(places), rows.y[places], weight)
    return replace(kept, weight=None) if (weight == 1).all() else kept, places


def _deal_folds(y: NDArray[Any], groups: Any, count: int, seed: int) -> NDArray[Any]:
    """Return each row's fold. Groups stay whole, and without them classes are shared out evenly."""
    generator = np.random.default_rng(seed)
    if groups is not None:
        names, group = np.unique(groups, return_inverse=True)
        if len(names) < 2:
            raise ValueError("groups has only one group, but one must be held out from training.")
        return np.asarray(generator.permutation(len(names))[group] % count)
    order = generator.permutation(len(y))
    if y.ndim == 1:
        order = order[np.argsort(y[order], kind="stable")]
    return np.asarray(np.argsort(order) % count)
