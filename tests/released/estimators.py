"""The estimators that were pickled, and what is asked of each once it is open again."""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.optim import lr_scheduler

import kerastorch as kt
from kerastorch import callbacks, losses, metrics, optimizers, schedules
from kerastorch.sklearn import (
    Inputs,
    TabularClassifier,
    TabularRegressor,
    TorchClassifier,
    TorchRegressor,
    TorchTransformer,
)
from tests.released import data, users
from tests.released.models import weights

X = data.X.double().numpy()
NAMES = (X, np.array(["cat", "dog", "eel"])[data.LABELS])
YES_NO = (X, X[:, 0] > 0)
FLAGS = (X, (X[:, :3] > 0).astype(int))
PRICES = (X, 150 + 20 * X.sum(1))
SMALL = (X, X[:, :2] / 2)
COUNTS = (X, data.LABELS.double().numpy())
FRAME = (pd.DataFrame(X, columns=list("abcd")), NAMES[1])
TWO_INPUTS = (Inputs(left=X, right=X[::-1].copy()), NAMES[1])
NUMBERS = data.wave(42, 2).double().numpy()
TABLE = pd.DataFrame(
    {
        "area": np.where(np.arange(42) % 9, NUMBERS[:, 0], np.nan),
        "rooms": np.arange(42) % 4,
        "town": ["Ayr", "Bath", None] * 14,
        "sold": pd.date_range("2024-01-01", periods=42, freq="11D"),
        "garden": NUMBERS[:, 1] > 0,
    }
)
TABLE_PRICES = (TABLE, 150 + 20 * NUMBERS.sum(1) + 9 * (np.arange(42) % 3))
TABLE_NAMES = (TABLE, np.array(["cat", "dog", "eel"])[np.digitize(TABLE_PRICES[1], [150, 170])])


def small(cls, module=None, **options):
    width = {"module__width": 3} if module is None else {}
    usual = {"epochs": 3, "batch_size": 4, "learning_rate": 0.02, "random_state": 0}
    return cls(module, **{**usual, **width, "device": "cpu", **options})


def tabular(cls, **options):
    usual = {"members": 2, "width": 3, "epochs": 2, "device": "cpu", "random_state": 0}
    return cls(**usual, **options)


def with_keras_classes():
    return small(
        TorchRegressor,
        optimizer=optimizers.Adam(optimizers.schedules.CosineDecay(0.02, 40)),
        learning_rate=None,
        loss=losses.MeanAbsoluteError(),
        metrics=[metrics.RootMeanSquaredError(), "r2"],
        validation_split=KFold(3),
    )


def stopping():
    return [
        callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
        users.Counter(),
    ]


def pipeline():
    return Pipeline([("scale", StandardScaler()), ("net", small(TorchClassifier))])


ESTIMATORS = {
    "default classifier": (NAMES, lambda: TorchClassifier(random_state=0, device="cpu")),
    "default regressor": (PRICES, lambda: TorchRegressor(random_state=0, device="cpu")),
    "unfitted classifier": (NAMES, lambda: small(TorchClassifier, module__depth=2)),
    "unfitted regressor": (PRICES, lambda: small(TorchRegressor, callbacks=[users.Counter()])),
    "unseeded": (NAMES, lambda: small(TorchClassifier, random_state=None, module__dropout=0.2)),
    "module class": (NAMES, lambda: small(TorchClassifier, users.Net, module__width=3)),
    "module function": (SMALL, lambda: small(TorchRegressor, users.mlp, metrics=["mae"])),
    "built module": (NAMES, lambda: small(TorchClassifier, users.normed())),
    "one logit": (YES_NO, lambda: small(TorchClassifier, users.mlp(1), metrics=["auc"])),
    "multi-label": (FLAGS, lambda: small(TorchClassifier, class_weight={0: 1, 1: 2})),
    "balanced": (NAMES, lambda: small(TorchClassifier, class_weight="balanced")),
    "hinge": (NAMES, lambda: small(TorchClassifier, loss="categorical_hinge")),
    "poisson": (COUNTS, lambda: small(TorchRegressor, loss="poisson")),
    "named loss": (SMALL, lambda: small(TorchRegressor, loss="huber")),
    "frame": (FRAME, lambda: small(TorchClassifier)),
    "class weights": (
        NAMES,
        lambda: small(TorchClassifier, class_weight={"cat": 3, "dog": 1, "eel": 0.5}),
    ),
    "early stopping": (
        NAMES,
        lambda: small(TorchClassifier, epochs=9, validation_split=0.3, callbacks=stopping()),
    ),
    "early stopping regressor": (
        PRICES,
        lambda: small(TorchRegressor, epochs=9, validation_split=0.3, callbacks=stopping()),
    ),
    "options of parts": (
        NAMES,
        lambda: small(
            TorchClassifier,
            optimizer="adamw",
            optimizer__weight_decay=0.1,
            loss=nn.CrossEntropyLoss,
            loss__label_smoothing=0.1,
            scheduler=schedules.StepDecay(5),
            scheduler__decay_rate=0.5,
            gradient_accumulation_steps=2,
            global_clipnorm=0.5,
        ),
    ),
    "torch scheduler": (
        PRICES,
        lambda: small(TorchRegressor, scheduler=lr_scheduler.StepLR, scheduler__step_size=2),
    ),
    "warm start": (PRICES, lambda: small(TorchRegressor, warm_start=True)),
    "pipeline": (NAMES, pipeline),
    "search": (NAMES, lambda: GridSearchCV(pipeline(), {"net__module__width": [2, 3]}, cv=2)),
    "two inputs": (TWO_INPUTS, lambda: small(TorchClassifier, users.TwoInputs())),
    "model class": (NAMES, lambda: small(TorchClassifier, model_class=users.Penalised)),
    "keras classes": (PRICES, with_keras_classes),
    "tabular classifier": (TABLE_NAMES, lambda: tabular(TabularClassifier, metrics=["accuracy"])),
    "tabular regressor": (TABLE_PRICES, lambda: tabular(TabularRegressor, metrics=["mae"])),
    "tabular multi-label": (FLAGS, lambda: tabular(TabularClassifier, validation_split=0.3)),
    "transformer": (NAMES, lambda: TorchTransformer(small(TorchClassifier))),
    "transformer that reconstructs": (
        (X, None),
        lambda: TorchTransformer(small(TorchRegressor), random_state=1),
    ),
    "transformer of a frozen estimator": (
        NAMES,
        lambda: TorchTransformer(FrozenEstimator(trained("built module")), layer="2"),
    ),
}
# These were also written with `save`.
SAVED = [
    name
    for name in ESTIMATORS
    if not name.startswith(("unfitted", "default", "pipeline", "search"))
]


def trained(name):
    kt.set_random_seed(0)
    rows, make = ESTIMATORS[name]
    return make() if name.startswith("unfitted") else make().fit(*rows)


def observe(name, whole):
    kt.set_random_seed(1)
    (x, y), _ = ESTIMATORS[name]
    if name.startswith("unfitted"):
        whole.fit(x, y)
    methods = ("predict", "predict_proba", "decision_function", "transform")
    seen = {method: getattr(whole, method)(x) for method in methods if hasattr(whole, method)}
    if isinstance(whole, TorchTransformer):
        seen["names"] = whole.get_feature_names_out()
        return seen | {"fitted again": whole.fit(x, y).transform(x)}
    seen["score"] = whole.score(x, y)
    if isinstance(whole, TabularClassifier | TabularRegressor):
        return seen | {"history": whole.history_, "fitted again": clone(whole).fit(x, y).history_}
    last = getattr(whole, "best_estimator_", whole)
    if isinstance(last, Pipeline):
        x, last = last[:-1].transform(x), last[-1]
    seen["n_iter"] = last.n_iter_
    seen["callbacks"] = [type(callback).__name__ for callback in last.callbacks_]
    if getattr(last, "class_weight", None) != "balanced":  # partial_fit refuses that.
        last.partial_fit(x, y)
    seen["history"] = {key: values[-4:] for key, values in last.history_.items()}
    seen["weights"] = [array[:24] for array in weights(last.model_)]
    rate = {} if name == "keras classes" else {"learning_rate": 0.01}
    last.set_params(warm_start=True, epochs=1, **rate).fit(x, y)
    seen["loss after a change of rate"] = last.history_["loss"][-1]
    # Format 1 took a named loss for one that must not see standardised targets.
    as_released = {"scale_target": False} if name == "named loss" else {}
    seen["loss of a clone"] = clone(last).set_params(**as_released).fit(x, y).history_["loss"]
    return seen
