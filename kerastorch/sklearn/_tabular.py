"""`TabularClassifier` and `TabularRegressor`."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from kerastorch import device_capabilities
from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch._migrations.tables import as_format_2, format_2_training
from kerastorch.callbacks import Callback
from kerastorch.losses import Poisson, Quantile
from kerastorch.networks import TabularEnsemble, TabularModel
from kerastorch.networks._tabular import ACTIVATIONS, GammaDeviance
from kerastorch.sklearn import _tabular_folds as folding
from kerastorch.sklearn._arguments import estimator_args, tabular_args
from kerastorch.sklearn._classifier import TorchClassifier
from kerastorch.sklearn._estimator import Given
from kerastorch.sklearn._inputs import wrap_dataset
from kerastorch.sklearn._options import named_callbacks
from kerastorch.sklearn._regressor import TorchRegressor
from kerastorch.sklearn._rows import Rows, check_some_weight, hold_out, is_splitter
from kerastorch.sklearn._scaling import Scaling, TargetMoments
from kerastorch.sklearn._tabular_backups import for_two_trainings, resumes_format_2
from kerastorch.sklearn._tabular_blend import set_shares
from kerastorch.sklearn._tabular_encoding import (
    encode,
    has_stray_gap,
    learn_encoding,
    plausible_rows,
    sources,
    usual_ends,
)
from kerastorch.sklearn._tabular_gaps import row_weights
from kerastorch.sklearn._tabular_importances import importances
from kerastorch.sklearn._tabular_intervals import learn_noise, margins
from kerastorch.sklearn._tabular_kernels import fit_kernels, suits_kernels
from kerastorch.sklearn._tabular_linear import LinearProblem
from kerastorch.sklearn._tabular_reading import RawTable, TableEstimator
from kerastorch.sklearn._tabular_start import start
from kerastorch.sklearn._tabular_training import Blending, is_auto, resolved, training_callbacks
from kerastorch.sklearn._tabular_trees import boost

_LOGITS_OF: dict[str, Any] = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}
_LOSSES = {
    "squared_error": "mse",
    "absolute_error": "quantile",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
}
_POSITIVE = ("poisson", "gamma")
_VALUES_A_BATCH = 2**21  # In prediction, where a wide table's bins would else fill the memory.
_LATEST = 0.2  # The share of the rows that `time_column` validates on.
_VALIDATED = 20_000  # So many rows of the folds tell when to stop.
_DRAWS = 16  # So many values of an unknown cell tell how much it widens an interval.
_BLENDED = 5000  # So many rows decide the shares of the blend.


@dataclass
class _Pass:
    """What one training has to remember. A fit in order of time makes two."""

    train: Any = None  # Trains on the arguments of `fit`.
    is_second: bool = False
    callbacks: Any = None  # Of the second.
    is_format_2: bool = False  # It resumes a backup of that format, and finishes as it began.
    has_trend: bool = True
    times: Any = None
    rows: Any = None  # All that were given, before any are merged or held out.
    folds: Any = None  # For each row that is trained on, the member that holds it out.
    held_out_by: Any = None  # The same for each of `rows`.
    validated: Any = None  # Without folds: the places in `rows` that all members hold out,
    validation: Any = None  # and these or `X_val`, encoded.
    forward: Any = None  # Their predictions, if there is to be a second pass.
    trust: Any = None  # A factor on the weight of each row that is trained on.
    problem: Any = None  # The encoded rows, and which of them each member trains on.
    gained: Any = 0.0  # By the trees' splits on each encoded column.


class TabularEstimator(TableEstimator):
    """What the two change in `TorchClassifier` and `TorchRegressor`."""

    time_column: Any = None  # An estimator of format 2 or earlier has none.
    _pass: _Pass  # Only during `fit`.

    @available_if(lambda self: False)  # type: ignore[untyped-decorator]
    def partial_fit(self, *args: Any, **kwargs: Any) -> None:
        """Not available, because a tabular estimator needs all the rows at once.

        Args:
            *args: Not used.
            **kwargs: Not used.
        """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.sparse = inputs.three_d_array = False
        inputs.allow_nan = True
        return tags

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if "_pass" in vars(self) and self._pass.is_second:
            settings = {k: v for k, v in settings.items() if not k.startswith("callbacks__")}
            settings |= {"callbacks": self._pass.callbacks, "validation_split": 0.0}
        return settings | {
            "model_class": TabularModel,
            "scale_target": True,
            "loss": None,
            "optimizer": "adamw",
            "optimizer__betas": (0.9, 0.95),
        }

    def _check_values(
        self, params: dict[str, Any], held_out: Given, groups: Any, partial: bool
    ) -> None:
        split, is_timed = params["validation_split"], params["time_column"] is not None
        if is_timed and (is_splitter(split) or held_out[0] is not None):
            raise ValueError(
                "time_column chooses the latest rows to validate on, but "
                f"{'a splitter' if is_splitter(split) else 'X_val'} is given too. Keep one."
            )
        has_folds = held_out[0] is None and (
            is_timed or not split or isinstance(split, TimeSeriesSplit)
        )
        check_count("members, if each is to hold out a fold,", params["members"], 1 + has_folds)
        if not is_auto(params["patience"]):
            check_count("patience, unless it is 'auto',", params["patience"])
        check_number("sparsity", params["sparsity"])
        if not is_auto(params["weight_decay"]):
            check_number("weight_decay, unless it is 'auto',", params["weight_decay"])
        if not is_auto(params["epochs"]):
            check_count("epochs, unless it is 'auto',", params["epochs"], 0)
        groups = None if has_folds else groups
        super()._check_values(resolved(params, 1) | {"epochs": 0}, held_out, groups, partial)

    def _train(self, data: Given, held_out: Given, *args: Any, **kwargs: Any) -> None:
        self._pass = first = _Pass(
            functools.partial(super()._train, data, held_out, *args, **kwargs)
        )
        try:
            first.train()
            if not self._is_paused():
                self._describe(first)
        finally:
            del self._pass

    def _train_on_all(self, first: _Pass, callbacks: list[Any]) -> None:
        """Train anew with the latest rows too. The record stays that of validating on them."""
        network: Any = self.model_.module
        x, y, weight = self._for_model(first.validation, first.validation.weight)
        first.forward = self._in_units(self._predicted(x, None))

        def loss() -> float:
            logs = self.model_.evaluate(
                x, y, self._rows_a_batch(), sample_weight=weight, verbose=0, return_dict=True
            )
            return float(logs["loss"])

        with_trend = loss()
        network.bounds.trend.zero_()
        self._pass = _Pass(
            is_second=True, callbacks=callbacks, has_trend=with_trend <= loss(), times=first.times
        )
        record, params = (self.history_, self.callbacks_), self._fitted.params
        first.train()
        (self.history_, self.callbacks_), self._fitted.params = record, params

    def _rows(self, x: Any, y: Any, weight: Any, suffix: str) -> Rows:
        rows = self._screened(super()._rows(x, y, weight, suffix), suffix)
        if not suffix:
            self._pass.rows = rows
        return rows

    def _screened(self, rows: Rows, suffix: str) -> Rows:
        """Return the rows, with no weight on those that are not to count."""
        return rows

    def _split(self, rows: Rows, groups: Any, params: dict[str, Any]) -> tuple[Rows, Rows | None]:
        seed, total, now = self._fitted.seed, len(rows.y), self._pass
        if groups is not None and np.shape(groups) != (total,):
            raise ValueError(
                f"groups has shape {np.shape(groups)}, but must hold one group for each of the "
                f"{total} samples."
            )
        asked, numbered = params["validation_split"], replace(rows, x=np.arange(total))
        if params["time_column"] is not None and not now.is_second:
            now.times = folding.read_times(rows.x.columns, params["time_column"])
            is_late = folding.latest(now.times, asked or _LATEST)
            parts = numbered.take(np.flatnonzero(~is_late)), numbered.take(np.flatnonzero(is_late))
        elif isinstance(asked, TimeSeriesSplit):
            now.times, parts = np.arange(total), hold_out(numbered, asked, None, True, seed)
        elif asked:
            parts = hold_out(numbered, asked, groups, True, seed)
        else:
            check_some_weight("training", rows.weight)
            rows, places, stands_for = folding.rows_that_count(rows)
            groups, times = (
                None if v is None else np.asarray(v)[places] for v in (groups, now.times)
            )
            now.folds = folding.deal_folds(rows.y, groups, times, params["members"], seed)
            now.held_out_by = now.folds[stands_for]
            return rows, None
        now.validated = parts[1].x
        training, validation = (replace(part, x=rows.x.take(part.x)) for part in parts)
        return training, validation

    def _check_split(self, training: Rows, validation: Rows) -> None:
        if self._pass.times is None:  # Else the second pass learns from all rows.
            super()._check_split(training, validation)

    def _learn_inputs(self, rows: Rows, callbacks: list[Callback]) -> None:
        self._pass.is_format_2 = resumes_format_2(callbacks)
        self._encoding = learn_encoding(rows.x.columns, rows.y, self._pass.is_format_2)

    def _inputs(self, x: RawTable) -> dict[str, Any]:
        return encode(self._encoding, x.columns)

    def _build(self, x: Any, n_outputs: int, params: dict[str, Any]) -> None:
        super()._build(x, n_outputs, resolved(params, len(x["numbers"])))

    def _network(self, x: Any, n_outputs: int, params: dict[str, Any]) -> TabularEnsemble:
        width, loss = self._task(n_outputs)
        network = TabularEnsemble(
            x["numbers"].shape[1],
            width,
            logits_of=_LOGITS_OF.get(loss),
            activation="silu",
            positive=loss in _POSITIVE,
            # So many rows cannot show that anything is rarer than this.
            smoothing=1 / (len(x["numbers"]) + 1) if loss in _LOGITS_OF else 0.0,
            **{name: self._encoding[name] for name in ("n_levels", "n_frequent")},
            **{name: params[name] for name in ("members", "width", "depth", "dropout")},
        )
        network.bounds.usual.copy_(torch.from_numpy(usual_ends(self._encoding["numbers"])))
        network.adapt(x["numbers"])
        return network

    @abstractmethod
    def _task(self, n_outputs: int) -> tuple[int, str]:
        """Return how many outputs the network has, and the loss as `LinearProblem` names it."""

    def _run(self, rows: Rows, validation: Rows | None, partial: bool) -> None:
        now, callbacks = self._pass, [*named_callbacks({"callbacks": self.callbacks_}).values()]
        if now.times is None or now.is_second or now.is_format_2:
            return self._run_once(rows, validation)
        with for_two_trainings(callbacks, self._is_paused) as second:
            self._run_once(rows, validation)
            if not self._is_paused():
                self._train_on_all(now, second)

    def _run_once(self, rows: Rows, validation: Rows | None) -> None:
        count, factors = self._fitted.params["members"], self._pass.trust
        if factors is not None:
            rows = replace(rows, weight=factors if rows.weight is None else rows.weight * factors)
        if validation is None:
            x, folds = rows.x, self._pass.folds[:, None]
            self._start(rows, folds != np.arange(count))
            validation = replace(rows, x={**x, "members": folds})
            validation = validation.take(np.sort(_some(len(folds), _VALIDATED)))
            members = (folds + np.arange(1, count)) % count
        else:
            validation = self._prepare(validation, fresh=False)  # Classes weigh the same there.
            self._pass.validation = validation
            both = _joined(rows, validation)
            self._start(both, np.arange(len(both.y))[:, None] < len(rows.y))
            x, members = rows.x, np.tile(np.arange(count), (len(rows.y), 1))
        super()._run(replace(rows, x={**x, "members": members}), validation, False)
        self.model_.optimizer.state.clear()  # It belongs to other weights than the best average.
        self.model_.module.zero_grad()
        self._blend()
        self._widen()

    def _blend(self) -> None:
        network, problem = cast(TabularEnsemble, self.model_.module), self._pass.problem
        if not network._added:
            return
        rows = np.flatnonzero(~problem.trains.all(1))
        rows = rows[_some(len(rows), _BLENDED)]
        x = {"numbers": problem.numbers[rows], "levels": problem.levels[rows]}
        members = None if self._pass.folds is None else self._pass.folds[rows]
        means = []
        for outputs in zip(*self._of_members(x, members), strict=True):
            average = network.average(torch.cat(outputs))
            means.append(ACTIVATIONS[network.logits_of](average).numpy(force=True).astype(float))
        set_shares(network, problem, rows, means)

    @torch.no_grad()
    def _of_members(self, x: dict[str, Any], members: Any) -> Iterator[list[Tensor]]:
        """Yield for each batch the outputs of each kind of model, by all members or by one."""
        network = cast(TabularEnsemble, self.model_.module).eval()
        size, device = self._rows_a_batch(members is not None), network.gain.device
        for first in range(0, len(x["numbers"]), size):
            numbers, levels = (torch.as_tensor(x[name][first : first + size]) for name in x)
            listed = None
            if members is not None:
                listed = torch.as_tensor(members[first : first + size, None]).to(device)
            yield network._each_kind(numbers.to(network.gain), levels.to(device), listed)

    def _preprocess_targets(self, rows: Any, fresh: bool, partial: bool) -> None:
        super()._preprocess_targets(rows, fresh, partial)  # type: ignore[safe-super]
        cast(TabularModel, self.model_).estimator_name = type(self).__name__

    def _upgrade_targets(self, old: dict[str, Any]) -> None:
        super()._upgrade_targets(old)  # type: ignore[safe-super]
        cast(TabularModel, self.model_).estimator_name = type(self).__name__

    def _as_learned(self, y: Any) -> NDArray[Any]:
        """Return targets as the network learns them: standardised, or as ids."""
        preprocessor = self.model_.target_preprocessor
        return np.asarray(preprocessor(y) if preprocessor else y)

    def _start(self, rows: Rows, trains: Any) -> None:
        """Fit all that `Model` does not train: the linear models, the processes and the trees."""
        network: Any = self.model_.module
        width, count = self._fitted.width, len(rows.y)
        weight = np.ones(count) if rows.weight is None else rows.weight / rows.weight.mean()
        self._pass.problem = problem = LinearProblem(
            *(rows.x["numbers"], rows.x["levels"], self._encoding["n_levels"]),
            *(self._as_learned(self._targets(rows.y)), width, self._task(width)[1]),
            *(weight.reshape(count, -1), trains),
            groups=[one["levels"] for one in self._encoding["categories"]],
            quantile=self._quantile(),
        )
        start(network, problem, self._fitted.params["sparsity"])
        if self._pass.is_format_2:
            as_format_2(network, self._encoding, self._fitted.params["dropout"])
            return
        if not self._pass.has_trend:
            network.bounds.trend.zero_()
        has_columns = problem.numbers.shape[1] or problem.levels.shape[1]
        # Both of these go by the loss's curvature, and the quantile loss has none.
        if not has_columns or problem.loss == "quantile" or not self._fitted.params["epochs"]:
            return
        if suits_kernels(problem):
            usual = problem.numbers.clip(*network.bounds.usual.numpy(force=True))
            kernels = fit_kernels(replace(problem, numbers=usual), network.members, self._is_time())
            network.kernels = kernels.to(network.gain)
        trees, self._pass.gained = boost(problem, network._level_effects().numpy(force=True))
        network.trees = trees.to(network.gain)

    def _is_time(self) -> NDArray[Any]:
        """Say for each encoded number whether it is a date or `time_column`, or moves with one."""
        bounds = cast(TabularEnsemble, self.model_.module).bounds
        asked = self._fitted.params["time_column"]
        columns = np.array(
            [
                one["kind"] == "date" or (asked is not None and str(one["name"]) == str(asked))
                for one in self._table.rules
            ]
        )
        own = columns[sources(self._encoding)[: len(bounds.partner)]]
        partner, slope = (one.numpy(force=True) for one in (bounds.partner, bounds.partner_slope))
        return np.asarray(own | (own[partner] & (slope != 0)))

    def _quantile(self) -> float:
        return 0.5

    def _describe(self, first: _Pass) -> None:
        """Learn what the fitted model says of the training rows."""
        now, network = self._pass, cast(TabularEnsemble, self.model_.module)
        x = self._inputs(now.rows.x)
        outputs = self._predicted(x, now.held_out_by)
        if now.folds is None:
            outputs[np.setdiff1d(np.arange(len(outputs)), now.validated)] = np.nan
        self.oof_prediction_ = self._held_out(outputs, x, first)
        self.feature_importances_ = importances(
            network, self._encoding, x, now.gained, self._rows_a_batch()
        )

    def _predicted(self, x: dict[str, Any], members: Any) -> NDArray[Any]:
        """Return the outputs of all members together, or for each row of the one in `members`."""
        network = cast(TabularEnsemble, self.model_.module)
        outputs = [network._blended(kinds) for kinds in self._of_members(x, members)]
        return torch.cat(outputs).numpy(force=True).astype(np.float64)

    def _in_units(self, outputs: NDArray[Any]) -> NDArray[Any]:
        return outputs

    @abstractmethod
    def _held_out(self, outputs: NDArray[Any], x: dict[str, Any], first: _Pass) -> NDArray[Any]:
        """Learn from the held-out outputs for the encoded rows, and return them as predictions."""

    def _fit_arguments(self, rows: Rows, params: dict[str, Any]) -> dict[str, Any]:
        is_format_2 = self._pass.is_format_2
        params = format_2_training(params, len(rows.y)) if is_format_2 else params
        values, has_folds = resolved(params, len(rows.y)), self._pass.folds is not None
        self.batch_size_, self.epochs_ = values["batch_size"], values["epochs"]
        arguments = super()._fit_arguments(rows, params)
        own = training_callbacks(params, len(rows.y), has_folds, is_format_2)
        if arguments["callbacks"] and not is_format_2:
            own.append(Blending(self._blend))
        return arguments | {
            "batch_size": self.batch_size_,
            "validation_batch_size": min(self._rows_a_batch(has_folds), 1024),
            "epochs": self.epochs_,
            "callbacks": [*own, *arguments["callbacks"]],
        }

    def _rows_a_batch(self, by_one: bool = False) -> int:
        """Return how many rows to predict at a time, by all members or each by one."""
        network: Any = self.model_.module
        widest = network.members * max(len(network.gain), network.weights[0].shape[1])
        levels = sum(one.get("width", 1) for one in self._encoding["categories"])
        levels *= len(network.linear_bias)
        widest += sum(one.values_a_row for one in network._added) // (
            network.members if by_one else 1
        )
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


def _some(count: int, most: int) -> NDArray[Any]:
    return np.random.default_rng(0).permutation(count)[:most]


def _joined(first: Rows, second: Rows) -> Rows:
    x = {name: np.concatenate([first.x[name], second.x[name]]) for name in first.x}
    weights = [np.ones(len(one.y)) if one.weight is None else one.weight for one in (first, second)]
    weight = np.concatenate([one / one.mean() for one in weights])
    return Rows(x, np.concatenate([first.y, second.y]), weight)


@estimator_args
@tabular_args
class TabularClassifier(TabularEstimator, TorchClassifier):
    """A classifier for raw tables that needs no preprocessing and no tuning.

    `X` may mix numbers on any scale, categories, dates and free text, and any cell may be missing.
    It is read by `kerastorch.preprocessing.Table`, which lists the accepted formats. After `fit`,
    print `columns_` to see how each column was read. `y` may be binary, multi-class or multi-label.

    The model is an ensemble, and each member validates on another fold of the rows. A member has a
    small network that starts from a regularized linear model, a set of gradient-boosted trees, and
    up to about 20,000 rows and 1,000 numeric columns, a Gaussian process. None of them stores the
    training rows. The held-out rows decide how the three are weighted. `history_` and `metrics`
    follow the networks alone, which are validated on at most 20,000 rows of the folds. The loss is
    the log loss.

    The columns are used as follows:

    - A missing cell is information that the model can learn from. If a column of numbers had no
      gaps in training, or only a few that say nothing of the target, a missing number is estimated
      from the other numbers in its row. A regressor gives such training rows less weight.
    - `inf` is a very large number.
    - An integer column such as a store id is also treated as a category when the target does not
      vary smoothly with it.
    - A category that occurs once or never in training has no effect, so a column of unique ids does
      no harm.
    - A date gives a trend, a weekday and a time of day. It also gives a season if the training
      dates span a year.
    - Free text is read as the set of its words.
    - Beyond the training range of a number, predictions stay level, as those of trees do. A trend
      that holds throughout the range is extrapolated for a limited distance.

    The table must be dense and fit in memory, and there is no `partial_fit` or `warm_start`. For
    your own network or loss, use `TorchClassifier`.

    Attributes:
        classes_: The sorted labels, or the column numbers of a multi-label target.
        oof_prediction_: The out-of-fold probabilities of each training row, from the members that
            did not train on it. They are usually a little worse than the whole ensemble's. With
            `validation_split` or `X_val`, the rows that were trained on have NaN.
        feature_importances_: For each column of `X`, an estimate of how far predictions move when
            the column takes another row's value. They add up to 1, and work with `SelectFromModel`
            and `RFE`, though `RFE` itself accepts only numbers.
        epochs_: The maximum number of epochs, with "auto" resolved.
        batch_size_: The batch size, with "auto" resolved.
        history_: A dict from each log key, such as "val_loss", to its value in each epoch.
        callbacks_: The copies of `callbacks` that ran.
        model_: The fitted `Model`. It takes encoded rows, so predict through the estimator.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The names of those columns, if they are all strings.

    Example:
        >>> import pandas as pd
        >>> from kerastorch.sklearn import TabularClassifier
        >>> X = pd.DataFrame({"pet": ["cat", "dog"] * 20, "kg": [4.0, None, 3.5, 30.0] * 10})
        >>> y = ["purrs", "barks"] * 20
        >>> classifier = TabularClassifier(random_state=0).fit(X, y)
        >>> classifier.predict([{"pet": "cat", "kg": 5.0}]).tolist()
        ['purrs']
        >>> classifier.columns_["pet"].kind
        'category'
    """

    def __init__(
        self,
        *,
        column_types: Mapping[Any, str] | None = None,
        members: int = 8,
        width: int = 64,
        depth: int = 2,
        dropout: float | Literal["auto"] = "auto",
        sparsity: float = 0.07,
        learning_rate: float | Literal["auto"] = "auto",
        weight_decay: float | Literal["auto"] = "auto",
        epochs: int | Literal["auto"] = "auto",
        patience: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        validation_split: Any = 0.0,
        time_column: Any = None,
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

    def _held_out(self, outputs: NDArray[Any], x: dict[str, Any], first: _Pass) -> NDArray[Any]:
        if self._picks_one_column():
            return np.asarray(special.softmax(outputs, 1))
        is_binary = self._label_dtype is None
        return np.asarray(special.expit(np.hstack([-outputs, outputs]) if is_binary else outputs))


@estimator_args
@tabular_args
class TabularRegressor(TabularEstimator, TorchRegressor):
    """A regressor for raw tables that needs no preprocessing and no tuning.

    It reads and uses the columns of `X` as `TabularClassifier` does, and has the same limits. `y`
    is one target or several, on any scale. `predict` and `metrics` are in the units of `y`, and
    `predict_interval` gives prediction intervals.

    Predictions go at most a fifth of the training targets' range beyond that range, or one whole
    range where a trend is extrapolated.

    Args:
        loss: The loss, which decides what is predicted. "squared_error" predicts the mean,
            "absolute_error" the median, and "quantile" the given `quantile`. "poisson" predicts the
            mean of counts, and "gamma" the mean of amounts above 0. These two always predict
            positive values. "absolute_error" and "quantile" use only the networks.
        quantile: For `loss="quantile"`, the quantile to predict, between 0 and 1.

    Attributes:
        oof_prediction_: The out-of-fold prediction for each training row, from the members that did
            not train on it. With `validation_split` or `X_val`, the rows that were trained on have
            NaN.
        feature_importances_: For each column of `X`, an estimate of how far predictions move when
            the column takes another row's value. They add up to 1.
        outliers_: The positions of the rows that were left out of training because their target
            looks like a placeholder, such as 99999 among values in the hundreds. That takes a
            single value far beyond all others, in at most two rows or 2% of the rows, which no
            column explains. Several different large targets are kept, unless each is one digit
            repeated, as 88888 and 99999 are.
        epochs_: The maximum number of epochs, with "auto" resolved.
        batch_size_: The batch size, with "auto" resolved.
        history_: A dict from each log key, such as "val_loss", to its value in each epoch.
        callbacks_: The copies of `callbacks` that ran.
        model_: The fitted `Model`. It takes encoded rows, so predict through the estimator.
        n_outputs_: The number of targets.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The names of those columns, if they are all strings.

    Example:
        >>> from kerastorch.sklearn import TabularRegressor
        >>> X = [[town, rooms] for town in ("Ayr", "Bath") for rooms in range(1, 9)]
        >>> y = [100 * rooms + 300 * (town == "Bath") for town, rooms in X]
        >>> TabularRegressor(random_state=0).fit(X, y).predict([["Bath", 12]]).round(-1).tolist()
        [1500.0]
    """

    # An estimator of format 2 or earlier has none of these.
    loss: Any = "squared_error"
    quantile: Any = None
    _noise: Any = None

    def __init__(
        self,
        *,
        loss: Literal[
            "squared_error", "absolute_error", "poisson", "gamma", "quantile"
        ] = "squared_error",
        quantile: float | None = None,
        column_types: Mapping[Any, str] | None = None,
        members: int = 8,
        width: int = 64,
        depth: int = 2,
        dropout: float | Literal["auto"] = "auto",
        sparsity: float = 0.07,
        learning_rate: float | Literal["auto"] = "auto",
        weight_decay: float | Literal["auto"] = "auto",
        epochs: int | Literal["auto"] = "auto",
        patience: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        validation_split: Any = 0.0,
        time_column: Any = None,
        metrics: Any = None,
        callbacks: Any = None,
        device: Any = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int | Literal["auto"] = 0,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    def predict_interval(self, X: Any, coverage: float = 0.9) -> NDArray[Any]:
        """Return a prediction interval for each row.

        The intervals are calibrated on the errors of up to 5,000 rows that were held out in `fit`,
        and are wider for rows like those with larger errors. A missing number or an unknown
        category widens them by as much as that column matters. With `time_column`, they are widened
        if the latest rows were harder to predict.

        Args:
            X: The rows, as for `predict`.
            coverage: The fraction of the targets that should fall inside their intervals. A high
                coverage needs enough held-out rows: 0.99 needs 99.

        Returns:
            The lower and upper ends, in an array of shape `(rows, 2)`, or `(rows, targets, 2)` for
            several targets.
        """
        check_number("coverage", coverage, positive=True, below=1)
        self._check_fitted()
        table = self._check_x(wrap_dataset(X), reset=False)
        x, _ = self._to_predict(table)
        if self._noise is None:
            raise ValueError(
                "This estimator was fitted by an earlier release, which kept no held-out errors. "
                "Fit it again to get intervals."
            )
        if ((count := len(self._noise["scores"])) + 1) * (1 - coverage) < 1 - 1e-9:
            raise ValueError(
                f"coverage is {coverage}, but the {count} held-out rows "
                f"can show no more than {count}/{count + 1}. Ask for less."
            )
        outputs = self._predicted(x, None)
        rows, copies = plausible_rows(self._encoding, table.columns, x, _DRAWS)
        doubt = np.zeros(outputs.shape)
        for one in copies if len(rows) else ():
            doubt[rows] += (self._predicted(one, None) - outputs[rows]) ** 2 / _DRAWS
        ends = outputs[..., None] + margins(self._noise, x, outputs, doubt, coverage)
        ends = ends.clip(0) if self.model_.module.positive else ends
        ends = ends * self.target_scale_[:, None] + self.target_mean_[:, None]
        return np.asarray(ends[:, 0] if self.n_outputs_ == 1 else ends)

    def _check_values(self, params: dict[str, Any], *args: Any) -> None:
        check_choice("loss", self.loss, list(_LOSSES))
        if self.loss == "quantile":
            check_number("quantile, for loss='quantile',", self.quantile, positive=True, below=1)
        super()._check_values(params, *args)

    def _task(self, n_outputs: int) -> tuple[int, str]:
        return n_outputs, _LOSSES[self.loss]

    def _quantile(self) -> float:
        return float(self.quantile) if self.loss == "quantile" else 0.5

    def _choose_loss(self, width: int, asked: Any) -> Any:
        if _LOSSES[self.loss] == "quantile":
            return Quantile(self._quantile())
        return {"poisson": Poisson(), "gamma": GammaDeviance()}.get(self.loss, "mse")

    def _learn_inputs(self, rows: Rows, callbacks: list[Callback]) -> None:
        super()._learn_inputs(rows, callbacks)
        is_guessed = has_stray_gap(self._encoding, rows.x.columns)
        if is_guessed.any() and not self._pass.is_format_2:
            self._pass.trust = row_weights(is_guessed)

    def _loss_is_standardised(self) -> bool:
        return True  # The penalty is in those units.

    def _scaling(self, rows: Rows, moments: TargetMoments) -> Scaling:
        """The losses that depend on where zero is get targets that are only divided."""
        if self.loss not in _POSITIVE:
            return moments.mean, moments.scale
        if not moments.mean.all():
            raise ValueError(f"y is 0 throughout, but loss={self.loss!r} needs some above it.")
        return 0 * moments.mean, moments.mean

    def _screened(self, rows: Rows, suffix: str) -> Rows:
        if self.loss in _POSITIVE:
            wrong = (rows.y < 0 if self.loss == "poisson" else rows.y <= 0).any(1)
            if wrong.any():
                raise ValueError(
                    f"y{suffix} has {rows.y[wrong.argmax()].min():g} in row {wrong.argmax()}, but "
                    f"loss={self.loss!r} needs targets {'of 0 or ' * (self.loss == 'poisson')}"
                    "above 0. Correct it, or choose another loss."
                )
        slipped = folding.slipped_targets(rows)
        if not suffix:
            self.outliers_ = np.flatnonzero(slipped)
        if not slipped.any():
            return rows
        # Even with no weight, the square of such a target could overflow.
        y = np.where(slipped[:, None], np.median(rows.y, 0), rows.y)
        return Rows(rows.x, y, ~slipped * (1.0 if rows.weight is None else rows.weight))

    def _held_out(self, outputs: NDArray[Any], x: dict[str, Any], first: _Pass) -> NDArray[Any]:
        rows, now = replace(self._pass.rows, x=x), self._pass
        if now.folds is None:
            rows = now.validation
        predicted = self._predicted(rows.x, None) if now.folds is None else outputs
        errors = self._as_learned(rows.y) - predicted
        weight = np.ones(len(errors)) if rows.weight is None else rows.weight
        self._noise = learn_noise(rows.x, self._encoding["n_frequent"], predicted, errors, weight)
        if first is not now:  # The future is harder to predict than a gap in the past.
            late = first.validated
            forward = (rows.y[late] - first.forward) / self.target_scale_
            sizes = [weight[late] @ abs(one) + 1e-30 for one in (forward, errors[late])]
            self._noise["scores"] *= np.maximum(sizes[0] / sizes[1], 1)
        return self._in_units(outputs).reshape(len(outputs), *self._target_shape)

    def _in_units(self, outputs: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(outputs * self.target_scale_ + self.target_mean_)
