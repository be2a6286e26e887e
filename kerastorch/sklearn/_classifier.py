"""`TorchClassifier`, and its `class_weight` as a weight for each sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from kerastorch._base.messages import check_number
from kerastorch.preprocessing import Labels
from kerastorch.sklearn._arguments import data_args, estimator_args
from kerastorch.sklearn._building import build_loss, meaning_of
from kerastorch.sklearn._estimator import NO_DATA, TorchEstimator
from kerastorch.sklearn._rows import Rows


def _gives_margins(classifier: "TorchClassifier") -> bool:
    if hasattr(classifier, "model_"):
        return classifier._fitted.meaning.scale == "margins"
    try:
        return meaning_of(getattr(classifier, "loss", None), None).scale == "margins"
    except (TypeError, ValueError):  # fit will explain.
        return False


def _gives_probabilities(classifier: "TorchClassifier") -> bool:
    return not _gives_margins(classifier)


@estimator_args
class TorchClassifier(ClassifierMixin, TorchEstimator):  # type: ignore[misc]
    """A PyTorch network as a scikit-learn classifier.

    `y` holds one label for each sample (strings, integers or booleans), or a matrix of 0s and 1s
    for a multi-label task. The module should return logits, with one for each class or label. For
    two classes, a single output also works.

    Numeric inputs should be on a scale of about 1, so put a `StandardScaler` in front. For a raw
    table, with categories, dates or missing values, use `TabularClassifier`.

    Args:
        loss: A name, a loss object or class, or a function, as in `Model.compile`. `None` is
            cross-entropy, or binary cross-entropy for multi-label targets and for a module with one
            output. The loss receives each label as its index in `classes_`. A binary loss with one
            output for each class trains each class against the rest. With a hinge loss, the
            estimator has `decision_function` instead of `predict_proba`. With a function of your
            own, set `from_logits` too, so that the outputs can be turned into probabilities.

    Attributes:
        classes_: The sorted labels, or the column numbers of a multi-label target.
        history_: A dict from each log key, such as "val_loss", to its value in each epoch.
        callbacks_: The copies of `callbacks` that ran.
        model_: The fitted `Model`. Its `fit`, `evaluate` and `predict_labels` use the original
            labels, and the trained network is `model_.module`.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: The names of those columns, if `X` was a frame with string names.

    Example:
        >>> from torch import nn
        >>> from kerastorch.sklearn import TorchClassifier
        >>> X, y = [[-2.0], [-1.0], [1.0], [2.0]], ["no", "no", "yes", "yes"]
        >>> TorchClassifier(module__width=32, random_state=0).fit(X, y).predict([[3.0]]).tolist()
        ['yes']

        A function builds your own network to fit the data:

        >>> def make_net(n_features, n_outputs, width=16):
        ...     return nn.Sequential(
        ...         nn.Linear(n_features, width), nn.ReLU(), nn.Linear(width, n_outputs)
        ...     )
        >>> classifier = TorchClassifier(make_net, module__width=8, epochs=2).fit(X, y)
        >>> classifier.predict_proba(X).shape
        (4, 2)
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
        validation_split: Any = 0.0,
        callbacks: Any = None,
        class_weight: Any = None,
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
        model_class: Any = None,
        allow_nan: bool = False,
        check_module: bool = True,
        **part__option: Any,
    ) -> None:
        self._store(locals())

    @data_args
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
    ) -> "TorchClassifier":
        """Train for one more epoch on the given samples.

        The optimizer keeps its state between calls, and `history_` grows. Callbacks start afresh in
        each call, so `EarlyStopping` cannot end a series of calls. See `set_params` for the
        parameters that can change between calls.

        Args:
            classes: All the labels that will ever occur. The first call needs them, unless the task
                is multi-label.

        Returns:
            The estimator itself.
        """
        fresh = not hasattr(self, "model_")
        if fresh and classes is None and np.shape(y)[1:] in ((), (1,)):
            raise ValueError(
                "classes must be passed on the first call to partial_fit, since later samples may "
                "have labels that these lack."
            )
        if not (fresh or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise ValueError(
                f"classes={np.unique(classes).tolist()} differs from the fitted classes "
                f"{self.classes_.tolist()}. Leave it out, or start again with fit."
            )
        if isinstance(asked := self._settings()["class_weight"], str) and asked == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the data, which partial_fit does not see. Pass "
                "a dict, for example from sklearn.utils.class_weight.compute_class_weight."
            )
        with self._undone_on_error():
            self._train((X, y, sample_weight), NO_DATA, fresh, True, classes, groups)
        return self

    @data_args
    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the label of each sample.

        Returns:
            An array of labels from `classes_`, or a matrix of 0s and 1s for a multi-label task.
        """
        scores = self._scores(X)
        if self._picks_one_column():
            return np.asarray(self.classes_[scores.argmax(1)])
        activation = "sigmoid" if _gives_margins(self) else self._activation()
        if activation == "softmax":
            yes = special.softmax(scores, axis=1) > 0.5
        else:
            yes = scores > {"sigmoid": 0.0, "linear": 0.5, "exp": np.log(0.5)}[activation]
        if self._label_dtype is not None:
            return np.asarray(yes, dtype=self._label_dtype)
        return np.asarray(self.classes_[yes[:, 0].astype(np.intp)])

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    @data_args
    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Predict the probability of each class. It is not available with a hinge loss.

        Returns:
            An array with a row for each sample and a column for each of `classes_`. The rows add up
            to 1, unless the task is multi-label.
        """
        self._check_fitted()
        proba: NDArray[Any] = self._call("predict_proba", X, activation=self._activation())
        if self._one_against_rest():
            proba = np.maximum(proba, np.finfo(proba.dtype).tiny)
            proba /= proba.sum(1, keepdims=True)
        return proba

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    @data_args
    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of `predict_proba`.

        If the module returns logits, the result stays finite where a probability rounds to 0.
        """
        self._check_fitted()
        if self._fitted.meaning.scale != "logits" or self._one_against_rest():
            with np.errstate(divide="ignore"):
                return np.asarray(np.log(self.predict_proba(X)))
        scores = self._scores(X)
        if self._activation() == "softmax":
            return np.asarray(special.log_softmax(scores, axis=1))
        both = np.hstack([-scores, scores]) if self._fitted.width == 1 else scores
        return np.asarray(special.log_expit(both))

    @available_if(_gives_margins)  # type: ignore[untyped-decorator]
    @data_args
    def decision_function(self, X: Any) -> NDArray[Any]:
        """Predict the margin of each class. It is available only with a hinge loss.

        Returns:
            An array with a column for each of `classes_`. For two classes it has one number for
            each sample, which is positive for `classes_[1]`.
        """
        scores = self._scores(X)
        if self._label_dtype is not None or len(self.classes_) > 2:
            return scores
        return np.asarray(scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _picks_one_column(self) -> bool:
        return self._label_dtype is None and self._fitted.width > 1

    def _one_against_rest(self) -> bool:
        """Say whether an element-wise loss has to choose one class from several outputs."""
        return self._picks_one_column() and self._fitted.meaning.kind in ("binary", "regression")

    def _activation(self) -> str:
        meaning = self._fitted.meaning
        if meaning.scale == "logits":
            chooses = meaning.kind == "categorical" or self._picks_one_column()
            return "softmax" if chooses and not self._one_against_rest() else "sigmoid"
        if meaning.scale not in ("probabilities", "log_probabilities"):
            raise ValueError(
                "The loss does not tell whether the module gives logits or probabilities. "
                "Fit with from_logits=True or from_logits=False."
            )
        return "linear" if meaning.scale == "probabilities" else "exp"

    def _learn_task(self, y: NDArray[Any], classes: Any) -> int:
        if y.ndim > 2:
            raise ValueError(f"y has shape {y.shape}, but must hold a label or a row a sample.")
        check_classification_targets(y if classes is None else np.asarray(classes))
        multi_label = y.ndim == 2 and y.shape[1] > 1
        self._label_dtype = y.dtype if multi_label else None  # None unless it is multi-label.
        if multi_label:
            self.classes_ = np.arange(y.shape[1])
        else:
            self.classes_ = np.unique(y if classes is None else classes)
        if len(self.classes_) < 2:
            raise ValueError(
                f"There is only one class, {self.classes_.tolist()}, but a classifier needs "
                "samples of at least two."
            )
        return len(self.classes_)

    def _encode(self, y: NDArray[Any], name: str) -> NDArray[Any]:
        if self._label_dtype is not None:
            if y.shape[1:] != self.classes_.shape or not np.isin(y, (0, 1)).all():
                raise ValueError(
                    f"A multi-label {name} must have {len(self.classes_)} columns of 0s and 1s, "
                    f"but got shape {y.shape} and values such as {np.unique(y)[:5].tolist()}. For "
                    "several targets with their own classes, use sklearn's MultiOutputClassifier."
                )
            return y.astype(np.int64)
        y = column_or_1d(y, warn=True)
        if unknown := list(set(y.tolist()).difference(self.classes_.tolist())):
            raise ValueError(
                f"{name} has the labels {sorted(unknown, key=str)[:5]}, which are not among the "
                f"classes {self.classes_.tolist()}. The first fit or partial_fit must be given "
                "them all."
            )
        labels = Labels(classes=self._named(self.classes_))
        return np.asarray(labels(self._named(y.astype(self.classes_.dtype))))

    def _named(self, labels: NDArray[Any]) -> Any:
        """Return labels as `Labels` takes them: as text, if no file holds them or -100 is one."""
        are_plain = all(
            isinstance(one, str | int | float) and one != -100 for one in self.classes_.tolist()
        )
        return labels if are_plain else np.array([str(one) for one in labels.tolist()])

    def _preprocess_targets(self, rows: Rows | None, fresh: bool, partial: bool) -> None:
        if self._label_dtype is None:
            labels = self.model_.target_preprocessor = Labels(classes=self._named(self.classes_))
            labels._by_estimator = True
            if self._one_against_rest() or self._fitted.width == 1:
                labels._floats = "binary" if self._fitted.width == 1 else "one_hot"

    def _upgrade_targets(self, old: dict[str, Any]) -> None:
        if self.model_.target_preprocessor is None:
            self._preprocess_targets(None, False, False)

    def _prepare(self, rows: Rows, fresh: bool) -> Rows:
        if (asked := self._settings()["class_weight"]) is None:
            return rows
        return replace(rows, weight=_weigh_classes(asked, self.classes_, rows))

    def _check_split(self, training: Rows, validation: Rows) -> None:
        if training.y.ndim == 1 and len(lost := np.setdiff1d(validation.y, training.y)):
            raise ValueError(
                f"validation_split holds out every sample of the classes "
                f"{self.classes_[lost[:5]].tolist()}, so they would never be learned. If the rows "
                "are sorted by class, use shuffle=True or a stratified splitter. Or choose the "
                "rows yourself, and pass them as X_val and y_val."
            )

    def _inspect(self, output: Any, params: dict[str, Any]) -> Any:
        loss = self._choose_loss(self._fitted.width, build_loss(params))
        if meaning_of(loss, params["from_logits"]).scale == "log_probabilities":
            scores = self._as_scores(output).astype(np.float64)
            if (np.abs(special.logsumexp(scores, axis=1)) > 0.1).any():
                raise ValueError(
                    "The loss takes log-probabilities, but the module gives values such as "
                    f"{scores[0, :4].round(3).tolist()}, which are none. End it in log_softmax. Or "
                    "leave loss out, with from_logits=False if it ends in a softmax."
                )
        return loss

    def _choose_loss(self, width: int, asked: Any) -> Any:
        count, multi_label = len(self.classes_), self._label_dtype is not None
        if width != count and (width != 1 or count != 2 or multi_label):
            raise ValueError(
                f"module gives {width} outputs a sample, but y has {count} "
                f"{'labels' if multi_label else 'classes'}. Give it one for each, or pass a class "
                "or function that takes n_outputs."
            )
        if asked is not None:
            return asked
        return "binary_cross_entropy" if multi_label or width == 1 else "cross_entropy"

    def _targets(self, y: NDArray[Any]) -> NDArray[Any]:
        is_multi_label = self._label_dtype is not None
        return y.astype(np.float32) if is_multi_label else self._named(self.classes_)[y]


def _weigh_classes(asked: Any, classes: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """Return the rows' weights times their classes'. Multi-label rows get one for each label."""
    weight = np.ones(len(rows.y)) if rows.weight is None else rows.weight
    if rows.y.ndim == 1:
        return _weigh(asked, classes.tolist(), rows.y, weight)
    each = asked if isinstance(asked, list | tuple) else [asked] * len(classes)
    if len(each) != len(classes):
        raise ValueError(
            f"class_weight has {len(each)} entries, but y has {len(classes)} labels. Pass one "
            "such as {0: 1, 1: 5} for each."
        )
    columns = zip(each, rows.y.T, strict=True)
    return np.column_stack([_weigh(one, [0, 1], column, weight) for one, column in columns])


def _weigh(asked: Any, labels: list[Any], y: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any]:
    if isinstance(asked, str) and asked == "balanced":
        totals = np.bincount(y, weight, len(labels))
        table = totals.sum() / np.where(totals > 0, np.count_nonzero(totals) * totals, np.inf)
        return np.asarray(weight * table[y])
    if not isinstance(asked, Mapping):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict from label to weight, "
            f"but got {asked!r}."
        )
    unknown = [label for label in asked if label not in labels]
    # As in scikit-learn: a fold may lack a rare class, if every class that it has is weighted.
    if unknown and any(label not in asked for label in labels):
        raise ValueError(
            f"class_weight has the keys {unknown}, but the classes are {labels}. "
            "Use the labels as they are in y."
        )
    for label, value in asked.items():
        check_number(f"class_weight[{label!r}]", value)
    return np.asarray(weight * np.array([asked.get(label, 1) for label in labels], float)[y])
