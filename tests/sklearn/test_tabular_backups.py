"""A tabular fit that is killed or paused ends as an unbroken one, in either of its trainings."""

import time

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from kerastorch import LoadError
from kerastorch.callbacks import BackupAndRestore, ModelCheckpoint, TimeLimit
from kerastorch.sklearn import TabularRegressor

pytestmark = pytest.mark.cpu_only
X = np.column_stack([np.arange(60), np.random.default_rng(0).normal(size=60)])
Y = X[:, 0] / 20 + abs(X[:, 1])
EPOCHS = 3


@pytest.fixture
def epochs(monkeypatch):
    """Counts the epochs of both trainings, and calls `then` before the one numbered `last`."""

    class Epochs:
        count, last, then = 0, None, None

    def on_epoch_begin(self, epoch, logs=None):
        Epochs.count += 1
        if Epochs.count == Epochs.last:
            Epochs.then(self.model)

    monkeypatch.setattr(BackupAndRestore, "on_epoch_begin", on_epoch_begin)
    return Epochs


def small(*callbacks, **options):
    options = {"members": 2, "width": 4, "epochs": EPOCHS, "random_state": 0, **options}
    return TabularRegressor(callbacks=list(callbacks), **options)


def kill(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("time_column", "last", "made"), [(None, 2, None), (0, 2, None), (0, 5, None), (0, 5, clone)]
)
def test_a_killed_fit_repeats_no_epoch_and_ends_as_an_unbroken_one(
    tmp_path, epochs, time_column, last, made
):
    def fit():
        best = ModelCheckpoint(tmp_path / "best.h5", save_best_only=True)
        estimator = small(BackupAndRestore(tmp_path / "backup"), best, time_column=time_column)
        return (made(estimator) if made else estimator).fit(X, Y)

    unbroken = small(time_column=time_column).fit(X, Y)
    epochs.last, epochs.then = last, kill
    with pytest.raises(KeyboardInterrupt):
        fit()
    resumed = fit()
    assert epochs.count == 1 + EPOCHS * (1 if time_column is None else 2)
    np.testing.assert_array_equal(resumed.predict_interval(X), unbroken.predict_interval(X))
    assert resumed.history_ == unbroken.history_
    assert not list((tmp_path / "backup").glob("*"))


def test_a_time_limit_pauses_the_training_on_all_rows(tmp_path, epochs, monkeypatch):
    def fit():
        callbacks = BackupAndRestore(tmp_path), TimeLimit(hours=1)
        return small(*callbacks, time_column=0, random_state=None).fit(X, Y)

    now = time.time
    epochs.last = EPOCHS
    epochs.then = lambda model: monkeypatch.setattr(time, "time", lambda: now() + 7200)
    with pytest.raises(NotFittedError, match="paused"):
        fit().predict(X)
    assert (tmp_path / "all-rows" / "kerastorch-backup.h5").exists()
    assert fit().score(X, Y) > 0.5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_a_checkpoint_loads_only_into_the_network_that_scales_the_columns_alike(tmp_path, loss):
    path = tmp_path / "last.h5"
    small(ModelCheckpoint(path), loss=loss).fit(X, Y).model_.load_weights(path)
    fitted = small(ModelCheckpoint(path), loss=loss, time_column=0).fit(X, Y)
    before = fitted.predict(X)
    with pytest.raises(LoadError, match=r"other rows.*time_column"):
        fitted.model_.load_weights(path)
    np.testing.assert_array_equal(fitted.predict(X), before)


@pytest.mark.parametrize("split", [0.0, 0.25])
def test_a_checkpoint_predicts_as_a_fit_that_ended_there(tmp_path, split):
    path, options = tmp_path / "{epoch}.h5", {"learning_rate": 0.03, "validation_split": split}
    fitted = small(ModelCheckpoint(path), epochs=1, **options).fit(X, Y)
    expected = fitted.predict(X)
    assert fitted.model_.module.kernels.share > 0.5
    fitted.model_.load_weights(tmp_path / "1.h5")
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-6)
    with_checkpoints = small(ModelCheckpoint(tmp_path / "last.h5"), **options).fit(X, Y)
    assert with_checkpoints.history_ == small(**options).fit(X, Y).history_
