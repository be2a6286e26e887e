"""Data and models are freed at once, with no help from the cycle collector."""

import contextlib
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch import callbacks, schedules
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.support.plain import compiled, mlp, table


@pytest.fixture(autouse=True, scope="module")
def _imports_done():
    # What torch imports on first use keeps the frames that were running then.
    new_model().fit(*table(), verbose=0)


@pytest.fixture(autouse=True)
def _no_collector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.disable()
    yield
    gc.enable()


def new_model(cls=kt.Model, **options):
    net = mlp(3, nn.BatchNorm1d(8))
    return compiled(net, "adam", "cross_entropy", ["accuracy", "auc"], cls=cls, **options)


def arrays():
    return np.random.randn(20, 4).astype("float32"), np.arange(20) % 3


def watch(**objects):
    """Return a function that names those of the objects that are still alive."""
    references = {name: weakref.ref(value) for name, value in objects.items()}
    return lambda: [name for name, reference in references.items() if reference() is not None]


def watch_model(model):
    weight = next(model.module.parameters())
    return watch(model=model, module=model.module, optimizer=model.optimizer, weight=weight)


def dataset(x, y):
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y))  # These keep the arrays alive.


def endless(x, y):
    while True:
        yield x, y


class Stop(Exception):
    pass


def failing_fit(model, x, y):
    def stop(*_):
        raise Stop

    with contextlib.suppress(Stop):
        model.fit(x, y, 5, verbose=0, callbacks=[callbacks.LambdaCallback(on_train_batch_end=stop)])


USES = {
    "fit": lambda model, x, y: model.fit(x, y, verbose=0),
    "fit with a display": lambda model, x, y: model.fit(x, y, verbose=1),
    "validation_split": lambda model, x, y: model.fit(x, y, validation_split=0.3, verbose=0),
    "validation_data": lambda model, x, y: model.fit(*table(), validation_data=(x, y), verbose=0),
    "class_weight": lambda model, x, y: model.fit(x, y, class_weight="balanced", verbose=0),
    "dataset": lambda model, x, y: model.fit(dataset(x, y), verbose=0),
    "loader": lambda model, x, y: model.fit(DataLoader(dataset(x, y), 5), verbose=0),
    "generator": lambda model, x, y: model.fit(endless(x, y), steps_per_epoch=2, verbose=0),
    "a fit that raises": failing_fit,
    "train_on_batch": lambda model, x, y: model.train_on_batch(x, y),
    "evaluate": lambda model, x, y: model.evaluate(x, y, verbose=0),
    "predict": lambda model, x, y: model.predict(x, verbose=0),
    "predict_proba": lambda model, x, y: model.predict_proba(x, 5, verbose=0),
    "abandoned iter_predict": lambda model, x, y: next(model.iter_predict(x, 5)),
}
CALLBACKS = {
    "EarlyStopping": lambda: callbacks.EarlyStopping(restore_best_weights=True),
    "ReduceLROnPlateau": callbacks.ReduceLROnPlateau,
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint("best.h5", save_best_only=True),
    "BackupAndRestore": lambda: callbacks.BackupAndRestore("backup"),
    "CSVLogger": lambda: callbacks.CSVLogger("log.csv"),
    "WeightAveraging": lambda: callbacks.WeightAveraging("swa"),
    "TerminateOnNaN": callbacks.TerminateOnNaN,
    "Callback": callbacks.Callback,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_data_is_freed_when_a_call_returns_and_the_model_at_del(use):
    model, (x, y) = new_model(), arrays()
    data_alive, model_alive = watch(x=x, y=y), watch_model(model)
    result = use(model, x, y)
    del x, y
    assert data_alive() == []
    del model, result
    assert model_alive() == []


@pytest.mark.parametrize("make", CALLBACKS.values(), ids=CALLBACKS)
def test_a_callback_that_is_held_keeps_no_data_and_the_model_is_freed_with_it(make):
    model, callback, (x, y) = new_model(), make(), arrays()
    data_alive, model_alive = watch(x=x, y=y), watch_model(model)
    model.fit(x, y, epochs=2, validation_split=0.3, callbacks=[callback], verbose=0)
    del x, y
    assert data_alive() == []
    del model, callback
    assert model_alive() == []


def test_a_history_outlives_the_name_of_its_model_and_still_has_it():
    history = new_model().fit(*arrays(), verbose=0)
    assert history.model.history is history


def test_a_callback_and_the_history_still_know_a_model_that_is_alive():
    model, callback = new_model(), callbacks.Callback()
    history = model.fit(*arrays(), callbacks=[callback], verbose=0)
    assert callback.model is model
    assert history.model is model


def test_a_history_outlives_its_model():
    history = new_model().fit(*arrays(), epochs=2, verbose=0)
    assert len(history.history["loss"]) == len(history.rows) == 2
    assert pickle.loads(pickle.dumps(history)).history == history.history


class Custom(kt.Model):
    def train_step(self, batch):
        x, y = batch
        loss = self.compute_loss(x, y, self.module(x))
        self.update(loss)
        return {"loss": loss}

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight)


def saved_and_loaded():
    new_model().save("model.h5")
    return kt.load_model("model.h5", "cpu")


def convolutional():
    layers = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.Flatten()]
    return compiled(nn.Sequential(*layers), "adam", "cross_entropy")


MODELS = {
    "custom step": lambda: compiled(mlp(), "adam", "cross_entropy", cls=Custom),
    "schedule": lambda: new_model(scheduler=schedules.WarmupCosine()),
    "torch scheduler": lambda: new_model(scheduler=torch.optim.lr_scheduler.LinearLR),
    "accumulation": lambda: new_model(gradient_accumulation_steps=3, global_clipnorm=1.0),
    "convolutions": convolutional,
    "loaded": saved_and_loaded,
    "unpickled": lambda: pickle.loads(pickle.dumps(new_model())),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_each_kind_of_model_is_freed_at_del(make):
    model = make()
    alive = watch_model(model)
    model.fit(*arrays(), 5, verbose=0)
    model.predict(arrays()[0], verbose=0)
    del model
    assert alive() == []


def test_a_second_compile_frees_the_first_optimizer():
    model = new_model()
    model.fit(*arrays(), verbose=0)
    alive = watch(optimizer=model.optimizer)
    model.compile("adam", "cross_entropy")
    assert alive() == []


@pytest.fixture(params=[TorchClassifier, TorchRegressor])
def new_estimator(request):
    options = {"callbacks": [callbacks.EarlyStopping("loss")], "epochs": 2, "device": "cpu"}
    return lambda: request.param(**options)


def test_an_estimator_keeps_no_data(new_estimator):
    estimator, (x, y) = new_estimator(), arrays()
    alive = watch(x=x, y=y)
    estimator.fit(x, y).partial_fit(x, y).predict(x)
    del x, y
    assert alive() == []


def test_an_estimator_and_its_model_are_freed_at_del(new_estimator):
    estimator = new_estimator().fit(*arrays())
    estimator.predict(arrays()[0])
    alive = watch(estimator=estimator, model=estimator.model_, module=estimator.model_.module)
    del estimator
    assert alive() == []


def test_fitting_an_estimator_again_frees_its_earlier_model(new_estimator):
    estimator = new_estimator().fit(*arrays())
    alive = watch_model(estimator.model_)
    estimator.fit(*arrays())
    assert alive() == []
