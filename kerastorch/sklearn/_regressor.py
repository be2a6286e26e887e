"""`TorchRegressor`."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from kerastorch._base.messages import check_choice
from kerastorch.sklearn._compiling import build_loss, needs_raw_targets
from kerastorch.sklearn._estimator import TorchEstimator
from kerastorch.sklearn._rows import Rows, check_some_weight


class TorchRegressor(RegressorMixin, TorchEstimator):  # type: ignore[misc]
    """A torch network as a scikit-learn regressor, for one target or several.

    Args:
        module: As for `TorchClassifier`. `n_outputs` is the number of targets.
        loss: `None` is the mean squared error.
        scale_target: Whether to train on `y` standardised. "auto" does so for the default network,
            unless the loss depends on where zero is (Poisson, MAPE, MSLE, cosine). `predict` is in
            the units of `y`, but `history_` and `model_` are in the standardised ones.

    The other arguments are those of `TorchClassifier`.

    Attributes:
        model_: The fitted `Model`.
        history_: Each log key's values, one an epoch.
        target_mean_, target_scale_: For each target, what is taken off it and what it is then
            divided by.

    Example:
        >>> X = np.linspace(-1, 1, 50).reshape(-1, 1)
        >>> y = 1000 * X[:, 0] ** 2
        >>> TorchRegressor(learning_rate=0.01, random_state=0).fit(X, y).score(X, y) > 0.9
        True
    """

    def __init__(
        self,
        module: Any = None,
        *,
        optimizer: Any = "adam",
        learning_rate: float | Mapping[str, float] | None = None,
        loss: Any = None,
        metrics: Any = None,
        epochs: int = 100,
        batch_size: int | Literal["auto"] = "auto",
        shuffle: bool = True,
        validation_split: float = 0.0,
        callbacks: Any = None,
        scale_target: bool | Literal["auto"] = "auto",
        scheduler: Any = None,
        scheduler_interval: str | None = None,
        from_logits: bool | None = None,
        gradient_accumulation_steps: int = 1,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        device: Any = "auto",
        precision: str = "float32",
        jit_compile: bool = False,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | Literal["auto"] = 0,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "TorchRegressor":
        """Train for one more epoch on these samples. The first call sets the scaling of `y`."""
        fresh = not self.__sklearn_is_fitted__()
        with self._undone_on_error():
            self._train((X, y, sample_weight), (None, None, None), fresh, partial=True)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return predictions in the units of `y`, with as many axes as it had."""
        scores = torch.from_numpy(self._scores(X).astype(np.float64))
        values = self._fitted.meaning.values(scores).numpy()  # A Poisson loss trains logarithms.
        values = values * self.target_scale_ + self.target_mean_
        return np.asarray(values.reshape(len(values), *self._target_shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _learn_task(self, y: NDArray[Any], classes: Any) -> int:
        self._target_shape: tuple[int, ...] = y.shape[1:]
        self.n_outputs_ = int(y[:1].size)
        return self.n_outputs_

    def _encode(self, y: NDArray[Any], name: str) -> NDArray[Any]:
        columns = check_array(y.reshape(len(y), -1), dtype=np.float64, input_name=name)
        if columns.shape[1] != self.n_outputs_:
            raise ValueError(
                f"{name} has {columns.shape[1]} targets a sample, but the network is fitted for "
                f"{self.n_outputs_}."
            )
        return np.asarray(columns)

    def _prepare(self, rows: Rows, fresh: bool) -> Rows:
        check_choice("scale_target", self.scale_target, ["auto", True, False])
        raw = needs_raw_targets(build_loss(self.get_params(deep=False)))
        if fresh:
            self._scales = self.scale_target
            if self.scale_target == "auto":
                self._scales = self.module is None and not raw
            self._learn_scaling(rows)
        if self._scales and raw:
            raise ValueError(
                f"loss={self.loss!r} depends on where zero is, so it cannot train on standardised "
                "targets. Fit anew with scale_target=False."
            )
        return rows

    def _learn_scaling(self, rows: Rows) -> None:
        self.target_mean_, self.target_scale_ = np.zeros(self.n_outputs_), np.ones(self.n_outputs_)
        if self._scales:
            check_some_weight("training", rows.weight)
            self.target_mean_ = mean = np.average(rows.y, 0, rows.weight)
            spread = np.sqrt(np.average((rows.y - mean) ** 2, 0, rows.weight))
            # A constant target has a spread of rounding errors, which must not be blown up.
            self.target_scale_ = np.where(spread > 1e-13 * np.abs(mean), spread, 1.0)

    def _choose_loss(self, width: int, asked: Any) -> Any:
        if width != self.n_outputs_:
            raise ValueError(
                f"module gives {width} outputs a sample, but y has {self.n_outputs_}. Give it one "
                "for each, or pass a class or function that takes n_outputs."
            )
        return "mse" if asked is None else asked

    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        return np.asarray((y - self.target_mean_) / self.target_scale_)
