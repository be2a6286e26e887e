"""What a clone, a copy and a fit share with the estimator that they came from."""

import copy
import multiprocessing
import os
import pickle
import queue
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from torch import nn

from kerastorch.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
)
from kerastorch.sklearn import TorchClassifier
from tests.sklearn.networks import QUICK, blobs, weights
from tests.sklearn.parts import normed


class Reporter(Callback):
    def __init__(self, report):
        self.report, self.epochs = report, []

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(epoch)
        self.report(self, epoch, logs)


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer)


@pytest.mark.cpu_only
def test_an_optuna_study_prunes_trials_through_a_callback():
    optuna = pytest.importorskip("optuna")

    class Pruning(Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_epoch_end(self, epoch, logs=None):
            self.trial.report(logs["loss"], epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        rate = [0.03, 1e-5, 0.1, 1e-6][trial.number]
        classifier = TorchClassifier(callbacks={"prune": Pruning(trial)}, **QUICK)
        return clone(classifier).set_params(learning_rate=rate, epochs=3).fit(*blobs()).n_iter_

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1, n_warmup_steps=1))
    study.optimize(objective, n_trials=4)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"] * 2
    assert [len(trial.intermediate_values) for trial in study.trials] == [3, 2, 3, 2]


def test_files_queues_and_shared_attributes_are_the_real_ones_and_the_rest_is_copied(tmp_path):
    def report(callback, epoch, logs):
        callback.outlets["file"].write("x")
        callback.outlets["queue"].put(epoch)
        callback.kept.append(epoch)

    with (tmp_path / "log").open("w") as file:
        reporter = Reporter(report)
        reporter.outlets = {"file": file, "queue": queue.Queue()}
        reporter.kept, reporter.shared = [], ("kept",)
        classifier = TorchClassifier(callbacks=[reporter], epochs=2)
        cross_val_score(copy.deepcopy(classifier), *blobs(), cv=2, error_score="raise")
    assert (tmp_path / "log").read_text() == "xxxx"
    assert list(reporter.outlets["queue"].queue) == reporter.kept == [0, 1, 0, 1]
    assert reporter.epochs == []


def test_a_method_of_what_cannot_be_copied_reaches_the_real_object():
    waiting = queue.Queue()
    callback = LambdaCallback(on_train_end=waiting.put)
    clone(TorchClassifier(callbacks=[callback], epochs=1)).fit(*blobs())
    assert "loss" in waiting.get_nowait()


def test_shared_must_be_names_of_attributes():
    reporter = Reporter(None)
    reporter.shared = {"epochs": 0}
    with pytest.raises(TypeError, match="Reporter.shared must name the attributes"):
        TorchClassifier(callbacks=reporter, epochs=1).fit(*blobs())


@pytest.mark.sweep
def test_named_callbacks_are_searched_replaced_and_turned_off():
    stopping = EarlyStopping("loss", min_delta=100)
    classifier = TorchClassifier(callbacks={"stop": stopping}, epochs=7)
    assert classifier.get_params()["callbacks__stop__patience"] == 0
    grid = [
        {"callbacks__stop__patience": [2, 4]},
        {"callbacks__stop": [None, EarlyStopping("loss", 100, patience=3)]},
    ]
    search = GridSearchCV(classifier, grid, cv=2, scoring=lambda fitted, X, y: -fitted.n_iter_)
    assert search.fit(*blobs()).cv_results_["mean_test_score"].tolist() == [-3, -5, -7, -4]
    assert search.best_estimator_.callbacks_["stop"].patience == 2
    with pytest.raises(ValueError, match="must start with.*callbacks__stop__"):
        classifier.set_params(callbacks__halt__patience=1)


def test_fit_in_a_path_differs_between_seeded_fits_and_not_between_callbacks(tmp_path):
    callbacks = [
        ModelCheckpoint(f"{tmp_path}/runs/{{fit}}/{{epoch}}.h5"),
        CSVLogger(Path(tmp_path, "runs", "{fit}", "log.csv")),
    ]
    cross_val_score(TorchClassifier(callbacks=callbacks, epochs=1, random_state=0), *blobs(), cv=2)
    folders = [sorted(file.name for file in one.iterdir()) for one in (tmp_path / "runs").iterdir()]
    assert folders == [["1.h5", "log.csv"]] * 2


@pytest.mark.parametrize("kind", [old_weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_module_with_weight_norm_is_cloned_copied_and_pickled(kind, duplicate):
    X, y = blobs()
    given = TorchClassifier(normed(kind), **QUICK).set_params(epochs=2)
    original = clone(duplicate(given)).fit(X, y)
    twin = duplicate(original)
    assert_array_equal(twin.predict_proba(X), original.predict_proba(X))
    before = weights(original)
    assert not np.allclose(weights(twin.partial_fit(X, y)), before)
    assert_array_equal(weights(original), before)
    assert_allclose(twin.predict_proba(X), original.partial_fit(X, y).predict_proba(X), atol=1e-6)
    assert_array_equal(weights(given.fit(X, y)), before)


@pytest.mark.cpu_only
def test_a_worker_refuses_to_report_to_a_copy(tmp_path, monkeypatch):
    optuna = pytest.importorskip("optuna")
    journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "study"))
    in_memory = optuna.create_study()
    on_disk = optuna.create_study(storage=optuna.storages.JournalStorage(journal))
    keeping = Reporter(None)
    keeping.shared = "epochs"
    *lossy, safe = (
        pickle.dumps(TorchClassifier(callbacks=[callback]))
        for callback in (keeping, *map(Reporter, (in_memory, in_memory.ask(), on_disk.ask())))
    )
    assert vars(pickle.loads(lossy[0])).keys() == vars(TorchClassifier()).keys()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    pickle.loads(lossy[0]).set_params(epochs=0).fit(*blobs())  # As a later script opens it.
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    pickle.loads(safe).set_params(epochs=0).fit(*blobs())
    for sent in lossy:
        with pytest.raises(ValueError, match="what they report would be lost"):
            clone(pickle.loads(sent)).fit(*blobs())
