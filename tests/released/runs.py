"""Seeded fits: some that ran to their end, and some that were killed and left a backup."""

import warnings
from dataclasses import replace
from pathlib import Path

from torch.utils.data import DataLoader

import kerastorch as kt
from kerastorch import callbacks, schedules
from tests.released import data, estimators, users
from tests.released.models import ADAM, LBFGS, MODELS, SINCE_FORMAT_2, Case, case, weights
from tests.released.objects import csv_rows

FITTED = MODELS["fitted"]
WEIGHTED = case(metrics=["f1"], weighted_metrics=["accuracy"])


def run(chosen=FITTED, options=dict):
    """Return a function that builds a model and fits it. `options` makes arguments of `fit`."""

    def fit(*more):
        model = chosen.build()
        x, y = chosen.rows
        arguments = {"x": x, "y": y, "batch_size": 4, "epochs": 3, "verbose": 0, **options()}
        history = model.fit(**{**arguments, "callbacks": [*arguments.get("callbacks", ()), *more]})
        return {"epochs": history.epoch, "history": history.history, "weights": weights(model)}

    return fit


def stream(x, **options):
    return {"x": x, "y": None, "batch_size": None, **options}


def validated(*listed, **options):
    return {"validation_data": data.CLASSES, "callbacks": listed, **options}


def with_dataset():
    return stream(data.DATASET, batch_size=4, validation_data=data.DATASET)


def with_loader():
    return stream(DataLoader(data.DATASET, 4, True), validation_data=DataLoader(data.DATASET, 5))


def with_generator():
    return stream(data.batches(), steps_per_epoch=4)


def stateful():
    return validated(
        callbacks.WeightAveraging(decay=0.5),
        callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=9),
        users.Counter(),
        epochs=6,
    )


def writing():
    return validated(
        callbacks.ModelCheckpoint("best.h5", "val_loss", save_best_only=True, mode="max"),
        callbacks.CSVLogger("log.csv"),
        callbacks.WeightAveraging("swa"),
    )


def with_logger():
    return validated(
        users.Recorder(log_freq=2),
        callbacks.CSVLogger("log.csv", log_freq=2),
        callbacks.TensorBoard("logs"),
        callbacks.ModelCheckpoint("best.h5", save_best_only=True),
        callbacks.TerminateOnNaN(),
    )


def by_steps():
    return validated(
        callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        callbacks.ModelCheckpoint("kept/{step}.h5", save_best_only=True, keep=2),
        epochs=1,
        max_steps=12,
        validation_freq=kt.Every(steps=2),
    )


def sorted_split(share):
    """A backup of format 2 has held out the last rows, whatever their classes."""
    fit = run(
        case(data.SORTED, metrics=["accuracy"]),
        lambda: {"validation_split": share, "batch_size": 3},
    )

    def quiet_fit(*more):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "validation_split")
            return fit(*more)

    return quiet_fit


def estimator_fit(*more):
    net = estimators.small(estimators.TorchRegressor, callbacks=list(more))
    return {"predictions": net.fit(*estimators.PRICES).predict(estimators.X)}


def estimator_history(name):
    return lambda: estimators.trained(name).history_


RUNS = {
    "arrays": run(),
    "numpy in order": run(options=lambda: {"x": data.X.double().numpy(), "shuffle": False}),
    "dataset": run(options=with_dataset),
    "loader": run(options=with_loader),
    "generator": run(options=with_generator),
    "list of batches": run(options=lambda: stream(list(data.batches(1)))),
    "steps per epoch": run(options=lambda: {"steps_per_epoch": 3, "epochs": 4}),
    "initial epoch": run(MODELS["schedule WarmupCosine"], lambda: {"initial_epoch": 1}),
    "validation split": run(options=lambda: {"validation_split": 0.3}),
    "split dataset": run(options=lambda: stream(data.DATASET, batch_size=4, validation_split=0.3)),
    "validation every other epoch": run(
        options=lambda: validated(
            epochs=4, validation_freq=2, validation_steps=2, validation_batch_size=3
        )
    ),
    "sample weights": run(
        WEIGHTED, lambda: {"sample_weight": data.WEIGHTS, "validation_split": 0.3}
    ),
    "class weights": run(WEIGHTED, lambda: validated(class_weight={0: 3, 1: 1, 2: 0.5})),
    "balanced classes": run(WEIGHTED, lambda: {"class_weight": "balanced"}),
    "accumulated tokens": run(
        case(data.PADDED, users.tagger, gradient_accumulation_steps=3, metrics=["accuracy"])
    ),
    "accumulated stream": run(MODELS["accumulation"], with_generator),
    "accumulated schedule": run(
        case(gradient_accumulation_steps=3, scheduler=schedules.OneCycle(), global_clipnorm=0.3)
    ),
    "accumulated custom step": run(
        Case(options={**ADAM, "gradient_accumulation_steps": 3}, cls=users.Distiller)
    ),
    "lbfgs": run(LBFGS),
    "plateau": run(MODELS["scheduler ReduceLROnPlateau"], lambda: validated(epochs=5)),
    "rate callback": run(options=lambda: validated(callbacks.LearningRateScheduler(users.halving))),
    "stateful callbacks": run(options=stateful),
    "mean of epochs": run(options=lambda: validated(callbacks.WeightAveraging("swa", 0.9, 1))),
    "classifier": estimator_history("early stopping"),
    "regressor": estimator_history("early stopping regressor"),
}
AS_THEY_ARE = [
    "subclass",
    "penalty",
    "gan with schedules",
    "rates by pattern",
    "frozen",
    "clipping",
    "mixed_float16",
    "mixed_bfloat16",
    "convolutions",
    "outputs by name",
    "outputs by position",
    "module's own loss",
    "scheduler OneCycleLR",
    "loss with parameters",
    "loss torch sum",
    "metrics of flags",
]
RUNS |= {name: run(MODELS[name]) for name in AS_THEY_ARE}
RUNS |= {name: run(one) for name, one in SINCE_FORMAT_2.items() if type(one) is Case}

# Each was killed in its second epoch, after the backup of that epoch's second batch.
KILLED = {
    "stateful callbacks": run(options=stateful),
    "callbacks that write": run(options=writing),
    "gan": run(MODELS["gan with schedules"]),
    "subclass": run(MODELS["subclass"]),
    "frozen with a schedule": run(
        replace(MODELS["frozen"], options={**ADAM, "scheduler": schedules.WarmupCosine(0.25)})
    ),
    "torch scheduler": run(MODELS["scheduler OneCycleLR"]),
    "accumulation": run(MODELS["outputs by position"]),
    "mixed_float16": run(MODELS["mixed_float16"]),
    "loss with parameters": run(MODELS["loss with parameters"]),
    "metric functions": run(MODELS["metric functions"]),
    "torchmetrics": run(MODELS["torchmetrics"]),
    "weights and a split": run(
        WEIGHTED,
        lambda: {"sample_weight": data.WEIGHTS, "validation_split": 0.2, "batch_size": 3},
    ),
    "dataset": run(options=with_dataset),
    "loader": run(options=with_loader),
    "generator": run(options=with_generator),
    "split of sorted classes": sorted_split(0.15),
    "split that holds out a whole class": sorted_split(0.28),
    "loggers": run(options=with_logger),
    "validation by steps": run(options=by_steps),
    "keras optimizer": run(MODELS["keras schedule CosineDecay"]),
    "keras flags": run(MODELS["keras flags"]),
    "keras one-hot": run(MODELS["keras one-hot"]),
    "keras numbers": run(MODELS["keras numbers"]),
    "metric objects": run(MODELS["metric objects"]),
    "metrics in attributes": run(MODELS["metrics in attributes"]),
    "regularizers": run(MODELS["regularizers"]),
    "estimator": estimator_fit,
}
BACKUP = Path("backup", "kerastorch-backup.h5")


class Watcher(callbacks.Callback):
    """Counts batches, which tells a resumed run from a new one, and can kill the run."""

    def __init__(self, fatal=None):
        self.batches, self.fatal = 0, fatal

    def __deepcopy__(self, memo):
        return self  # An estimator would count on a copy.

    def on_train_batch_begin(self, batch, logs=None):
        if self.batches == self.fatal:
            raise KeyboardInterrupt
        self.batches += 1


def with_backup(name, fatal=None):
    watcher = Watcher(fatal)
    seen = KILLED[name](callbacks.BackupAndRestore(BACKUP.parent, save_freq=2), watcher)
    if Path("log.csv").exists():
        seen |= {"log": csv_rows("log.csv"), "best": weights(kt.load_model("best.h5", "cpu"))}
    return {**seen, "batches run": watcher.batches}


WEIGHT_FILES = ["weights.h5", "weights.pt", "weights.safetensors", "epoch-2.weights.h5"]
TRAINABLE_FILES = ["trainable.h5", "trainable.pt", "trainable.safetensors"]


def write_checkpoints():
    model = FITTED.build()
    listed = [
        callbacks.ModelCheckpoint("epoch-{epoch}.weights.h5", save_weights_only=True),
        callbacks.ModelCheckpoint("batch-{epoch}-{batch}.keras", save_freq=6),
        callbacks.ModelCheckpoint("best.h5", save_best_only=True, mode="max"),
    ]
    FITTED.fit(model, 2, callbacks=listed)
    for name in WEIGHT_FILES[:3]:
        model.save_weights(name)
    for name in TRAINABLE_FILES:
        MODELS["frozen"].trained().save_weights(name, trainable_only=True)


def observe_trainable(path):
    model = MODELS["frozen"].build()
    return [model.load_weights(path), MODELS["frozen"].observe(model)]


def observe_weights(path):
    model = FITTED.build()
    return [model.load_weights(path), FITTED.observe(model)]


def observe_best():
    """The loss only falls, so under mode="max" the file's recorded score is never beaten."""
    kt.set_random_seed(1)
    model = kt.load_model("best.h5", "cpu")
    best = callbacks.ModelCheckpoint("best.h5", save_best_only=True, mode="max")
    history = FITTED.fit(model, 3, initial_epoch=1, callbacks=[best]).history
    return [history, best.best, weights(kt.load_model("best.h5", "cpu"))]


CHECKPOINTS = {name: lambda name=name: observe_weights(name) for name in WEIGHT_FILES}
CHECKPOINTS["mid-epoch"] = lambda: FITTED.observe(kt.load_model("batch-2-2.keras", "cpu"))
CHECKPOINTS["best"] = observe_best
CHECKPOINTS |= {name: lambda name=name: observe_trainable(name) for name in TRAINABLE_FILES}
