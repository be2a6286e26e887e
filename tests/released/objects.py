"""The other objects that were pickled. Each has a function that makes it and one that uses it."""

import csv
import importlib
import os
import pickle
import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import kerastorch as kt
from kerastorch import callbacks, losses, vision
from tests.released import data, keras_named, models, surface, users

FITTED = models.MODELS["fitted"]


def csv_rows(path):
    with open(path) as file:
        return [
            {key: float(text) for key, text in row.items() if text != "NA"}
            for row in csv.DictReader(file)
        ]


def used(make):
    callback = make()
    FITTED.fit(FITTED.build(), 3, callbacks=[callback])
    return callback


def use_callback(callback, names=""):
    seen = {name: getattr(callback, name) for name in names.split()}
    model = FITTED.build()
    seen["history"] = FITTED.fit(model, 3, callbacks=[callback]).history
    seen["weights"] = models.weights(model)
    seen["files"] = sorted(path.name for path in Path().iterdir())
    return seen


CALLBACKS = {
    "Callback": (callbacks.Callback, ""),
    "EarlyStopping": (
        partial(callbacks.EarlyStopping, min_delta=9, patience=1, restore_best_weights=True),
        "best best_epoch stopped_epoch wait patience monitor",
    ),
    "ReduceLROnPlateau": (
        partial(callbacks.ReduceLROnPlateau, factor=0.5, patience=1, min_delta=9),
        "best wait factor",
    ),
    "LearningRateScheduler": (partial(callbacks.LearningRateScheduler, users.halving), "verbose"),
    "ModelCheckpoint": (
        partial(callbacks.ModelCheckpoint, "best.h5", "val_accuracy", save_best_only=True),
        "best monitor",
    ),
    "BackupAndRestore": (partial(callbacks.BackupAndRestore, "backup"), "save_freq"),
    "CSVLogger": (partial(callbacks.CSVLogger, "log.csv"), "append"),
    "TensorBoard": (partial(callbacks.TensorBoard, "logs"), "update_freq"),
    "TerminateOnNaN": (callbacks.TerminateOnNaN, "raise_error"),
    "WeightAveraging": (partial(callbacks.WeightAveraging, decay=0.5), "mode decay"),
    "LambdaCallback": (
        partial(callbacks.LambdaCallback, on_epoch_end=users.add_twice_the_loss),
        "",
    ),
    "History": (callbacks.History, "epoch"),
    "subclass": (users.Counter, "batches"),
    "Logger": (partial(users.Recorder, log_freq=kt.Every(steps=3)), "run_id"),
    "ModelCheckpoint that keeps two": (
        partial(callbacks.ModelCheckpoint, "{step}.h5", save_freq=kt.Every(steps=5), keep=2),
        "keep",
    ),
    "CSVLogger by step": (partial(callbacks.CSVLogger, "log.csv", log_freq=2), "log_freq"),
}
OBJECTS = {
    f"callback {name}": (partial(used, make), partial(use_callback, names=names))
    for name, (make, names) in CALLBACKS.items()
}


def use_keeper(keeper):
    return [keeper.loss, keeper.batch_logs["loss"], keeper.epoch_logs, FITTED.observe(keeper.owner)]


def pickled_during_fit():
    model, kept = FITTED.build(), []
    listed = [CALLBACKS[name][0]() for name in ("EarlyStopping", "ReduceLROnPlateau")]
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: kept.append(pickle.dumps((model, listed)))
    )
    FITTED.fit(model, 2, callbacks=[*listed, keep])
    return pickle.loads(kept[5])


def use_model_and_callbacks(both):
    model, listed = both
    return [FITTED.observe(model), FITTED.fit(model, 3, callbacks=listed).history]


def use_history(history):
    return [history.history, history.epoch, history.rows, history.to_frame().to_dict("list")]


def used_metrics(make, rows, loss):
    listed = make()
    models.case(rows, loss=loss, metrics=listed).trained()
    return listed


def use_metrics(listed, rows, loss):
    model = models.case(rows, loss=loss, metrics=listed).build()
    return model.evaluate(*rows, 4, 0, return_dict=True)


def fed_metrics():
    listed = [*models.metric_objects(), *models.regression_metric_objects()]
    for metric in listed:
        metric.reset_state()
    return feed(listed, slice(8))


def feed(listed, rows):
    for index, metric in enumerate(listed):
        target = data.LABELS if index < len(models.metric_objects()) else data.VALUES
        metric.update_state(y_pred=data.X[rows, :3], y_true=target[rows])
    return listed


def use_fed_metrics(listed):
    before = [metric.result() for metric in listed]
    return [before, [metric.result() for metric in feed(listed, slice(8, None))]]


def write_images():
    for index in range(8):
        path = Path("pets", ["cat", "dog"][index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 3), (30 * index, 100, 255 - 20 * index)).save(path)
    Path("pets.csv").write_text("filename,label\ncat/0.png,cat\ndog/1.png,dog\n")


def image_datasets():
    write_images()
    options = {"image_size": (2, 2), "transform": v2.Normalize([0.5] * 3, [0.25] * 3)}
    from_folders = partial(vision.image_dataset_from_directory, "pets", **options)
    datasets = [
        *from_folders(validation_split=0.25, subset="both", augmentation=v2.RandomInvert()),
        from_folders(batch_size=8, shuffle=False, label_mode="categorical"),
        vision.image_dataset_from_csv("pets.csv", "pets", pad_to_aspect_ratio=True, **options),
    ]
    for one in [*datasets, datasets[2].dataset]:  # So that they can be read in any folder.
        one.file_paths[:] = [os.path.relpath(path) for path in one.file_paths]
    return datasets


def use_image_datasets(datasets):
    write_images()
    kt.set_random_seed(1)
    return [
        [one.class_names, [Path(path).name for path in one.file_paths], next(iter(one))]
        for one in datasets
    ]


def loaded_model():
    FITTED.trained().save("model.h5")
    return kt.load_model("model.h5", "cpu")


def loaded_without_its_loss():
    models.MODELS["loss function"].trained().save("model.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kt.load_model("model.h5", "cpu")


def use_without_loss(model):
    with pytest.raises(RuntimeError, match="error_per_sample"):
        model.fit(*data.NUMBERS, verbose=0)
    return model.predict(data.X, verbose=0)


def load_errors():
    Path("damaged.h5").write_text("Not a model.")
    kt.Model(torch.nn.Sequential(type("Local", (torch.nn.Linear,), {})(1, 1))).save("local.h5")
    errors = []
    for name in ("damaged.h5", "local.h5"):
        with pytest.raises(kt.LoadError) as caught:
            kt.load_model(name)
        caught.value.args = ("It cannot be loaded.",)  # The message holds the working directory.
        errors.append(caught.value)
    return errors


def public_objects():
    found = {name: value for name, value in surface.public_objects().items() if callable(value)}
    return {name: value for name, value in found.items() if not name.endswith(".load_model")}


def use_public_objects(found):
    places = {name: name.rpartition(".") for name in found}
    return {
        name: found[name] is getattr(importlib.import_module(module), last)
        for name, (module, _, last) in places.items()
    }


def sweep(model):
    labels = data.X[:, :3].argmax(1)
    return model.find_learning_rate(data.X, labels, data.ROWS, start=1e-3, end=100, steps=50)


def summarised():
    model = FITTED.trained()
    model.summary(data.X, print_fn=len)
    sweep(model)
    model.predict_proba(data.X, verbose=0)
    return model


def use_summarised(model):
    lines = []
    model.summary(data.X, print_fn=lines.append)
    return [lines, model.predict_proba(data.X, verbose=0), FITTED.observe(model)]


def use_keras_optimizers(found):
    cases = {name: models.case(optimizer=one, learning_rate=None) for name, one in found.items()}
    return {name: case.trained().history.history["loss"] for name, case in cases.items()}


def trackers():
    """They are never opened, so they reach no server."""
    settings = {"log_freq": kt.Every(minutes=2), "settings": {"width": 3}}
    return [
        callbacks.MLflow("pets", run_name="first", **settings),
        callbacks.WandB("pets", **settings),
    ]


def use_trackers(listed):
    return [[type(one).__name__, one.log_freq.minutes, one.settings] for one in listed]


def use_time_limit(limit):
    limit._made = max(limit._made, time.time())  # Its hour has long passed.
    listed = [limit, callbacks.BackupAndRestore("backup")]
    return FITTED.fit(FITTED.build(), 2, callbacks=listed).history


def use_timing(timing):
    return FITTED.fit(FITTED.build(), 2, callbacks=[timing]).history["loss"]


FRAME = pd.DataFrame(data.X.numpy(), columns=list("abcd"))


def fitted_on_a_frame():
    model = FITTED.build()
    model.fit(FRAME, data.LABELS, 4, 2, 0, validation_split=0.3, validation_freq=kt.Every(steps=2))
    return model


def use_with_a_frame(model):
    steps = [row["step"] for row in model.history.validations]
    return [steps, model.predict(FRAME, verbose=0), model.evaluate(FRAME, data.LABELS, verbose=0)]


OF_CLASSES = {"rows": data.CLASSES, "loss": "cross_entropy"}
OF_NUMBERS = {"rows": data.NUMBERS, "loss": "mse"}
OBJECTS |= {
    "callback that keeps the model": (partial(used, users.Keeper), use_keeper),
    "model and callbacks during fit": (pickled_during_fit, use_model_and_callbacks),
    "history": (lambda: FITTED.trained().history, use_history),
    "used metrics": (
        partial(used_metrics, models.metric_objects, **OF_CLASSES),
        partial(use_metrics, **OF_CLASSES),
    ),
    "used regression metrics": (
        partial(used_metrics, models.regression_metric_objects, **OF_NUMBERS),
        partial(use_metrics, **OF_NUMBERS),
    ),
    "half-fed metrics": (fed_metrics, use_fed_metrics),
    "losses": (
        lambda: [losses.Focal(1.5, 0.3), losses.Dice(0.5, "categorical")],
        lambda listed: [  # Called directly, a Dice takes probabilities.
            listed[0](data.LABELS, data.X[:, :3]),
            listed[1](data.LABELS, data.X[:, :3].softmax(1)),
        ],
    ),
    "schedules": (
        lambda: models.SCHEDULES,
        lambda listed: [[one.factor(step, 12) for step in range(12)] for one in listed],
    ),
    "rate sweep": (
        lambda: sweep(FITTED.build()),
        lambda found: [found.suggestion, found.rates, found.losses, callable(found.plot)],
    ),
    "model after summary and rate finder": (summarised, use_summarised),
    "lbfgs": (models.LBFGS.trained, lambda model: model.evaluate(*data.CLASSES, verbose=0)),
    "loaded model": (loaded_model, FITTED.observe),
    "model loaded without its loss": (loaded_without_its_loss, use_without_loss),
    "image datasets": (image_datasets, use_image_datasets),
    "load errors": (
        load_errors,
        lambda errors: [[isinstance(error, kt.LoadError), str(error)] for error in errors],
    ),
    "public classes and functions": (public_objects, use_public_objects),
    "keras losses": (keras_named.all_losses, keras_named.use_losses),
    "half-fed keras metrics": (keras_named.half_fed_metrics, keras_named.use_half_fed_metrics),
    "keras schedules": (
        partial(keras_named.made, keras_named.SCHEDULES),
        keras_named.use_schedules,
    ),
    "regularizers": (
        partial(keras_named.made, keras_named.REGULARIZERS),
        keras_named.use_regularizers,
    ),
    "keras optimizers in bfloat16": (
        partial(keras_named.made, keras_named.OPTIMIZERS),
        use_keras_optimizers,
    ),
    "time limit": (partial(callbacks.TimeLimit, hours=1), use_time_limit),
    "trackers": (trackers, use_trackers),
    "timing": (partial(used, partial(callbacks.Timing, verbose=0)), use_timing),
    "model fitted on a frame": (fitted_on_a_frame, use_with_a_frame),
}
