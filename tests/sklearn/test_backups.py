"""Estimators that are killed or paused, and searches that back up, held to unbroken fits."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted
from torch import nn
from torch.utils.data import TensorDataset

from kerastorch.callbacks import BackupAndRestore, Callback, CSVLogger, EarlyStopping, TimeLimit
from kerastorch.sklearn import TabularClassifier, TorchClassifier, TorchRegressor
from tests.sklearn.networks import Net, blobs
from tests.support.stacking import always_together

X, Y = blobs(rows=30)
ONE_SPLIT = ShuffleSplit(1, test_size=0.3, random_state=0)


class Job(Callback):
    """Counts the epochs of a job's fits, and pauses or kills the one that passes `limit`."""

    epochs, limit, kills = 0, None, False

    def on_epoch_end(self, epoch, logs=None):
        Job.epochs += 1
        if Job.epochs == Job.limit and not Job.kills:
            self.fit_state.pause()

    def on_epoch_begin(self, epoch, logs=None):
        if Job.epochs == Job.limit and Job.kills:
            raise KeyboardInterrupt


def start_job(limit=None, kills=False):
    Job.epochs, Job.limit, Job.kills = 0, limit, kills


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_job()


def small(callbacks=None, cls=TorchClassifier, **params):
    width = {"members": 2, "width": 4} if cls is TabularClassifier else {"module": Net}
    return cls(**{"epochs": 4, "random_state": 0, "callbacks": callbacks, **width, **params})


def backing_up(folder="backup", **options):
    return [BackupAndRestore(folder, **options), Job()]


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor, TabularClassifier])
def test_an_estimator_that_time_limit_paused_is_not_fitted_until_it_resumes(cls):
    paused = small([BackupAndRestore("backup"), TimeLimit(seconds=1e-6)], cls).fit(X, Y)
    for one in (paused, pickle.loads(pickle.dumps(paused))):
        with pytest.raises(NotFittedError):
            check_is_fitted(one)
        with pytest.raises(NotFittedError, match="was paused.*TimeLimit"):
            one.predict(X)
    with pytest.raises(NotFittedError, match="was paused"):
        paused.save("net.h5")
    resumed = paused.set_params(callbacks=[BackupAndRestore("backup")]).fit(X, Y)
    unbroken = small(cls=cls).fit(X, Y)
    assert resumed.history_ == unbroken.history_
    assert_array_equal(resumed.predict(X), unbroken.predict(X))
    assert list(Path("backup").iterdir()) == []


@pytest.mark.parametrize("limit", [2, 6])
@pytest.mark.parametrize(("keeps", "kills"), [(False, False), (True, False), (False, True)])
def test_a_paused_or_interrupted_warm_start_resumes_with_each_epoch_once(limit, keeps, kills):
    start_job(limit, kills)
    estimator = small(backing_up(delete_checkpoint=not keeps), warm_start=True, batch_size=8)
    unbroken = small(warm_start=True, batch_size=8).fit(X, Y).fit(X, Y)
    for _ in range(3):
        try:
            estimator.fit(X, Y)
        except KeyboardInterrupt:
            Job.limit = None
    assert (estimator.history_, Job.epochs) == (unbroken.history_, 8)


def test_an_unseeded_fit_resumes_with_its_split_and_its_name():
    def unseeded(*more):
        return small([*more], random_state=None, validation_split=0.3)

    np.random.seed(0)
    unbroken = unseeded().fit(X, Y)
    np.random.seed(0)
    start_job(2)
    unseeded(*backing_up(), CSVLogger("runs/{fit}.csv")).fit(X, Y)
    resumed = unseeded(*backing_up(), CSVLogger("runs/{fit}.csv")).fit(X, Y)
    assert (resumed.history_, Job.epochs) == (unbroken.history_, 4)
    assert [pd.read_csv(path).epoch.tolist() for path in Path("runs").iterdir()] == [[0, 1, 2, 3]]


def pretrained(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 3)


GRIDS = {
    "rate": {"net__learning_rate": [0.1, 0.01]},
    "epochs": {"net__epochs": [4, 2]},
    "seed": {"net__random_state": [0, 1]},
    "first weights": {"net__module": [pretrained(0), pretrained(1)]},
    "lambdas": {"net__module": [lambda seed=seed: pretrained(seed) for seed in (0, 1)]},
    "a callback's option": {"net__callbacks__0__patience": [1, 2]},
    "an earlier step": {"scale": [StandardScaler(), MinMaxScaler()]},
}


def scores(grid, callbacks, cv=ONE_SPLIT):
    stopping = EarlyStopping("loss", min_delta=9, patience=9)
    pipeline = Pipeline([("scale", StandardScaler()), ("net", small([stopping, *callbacks]))])
    search = GridSearchCV(pipeline, grid, cv=cv, scoring="neg_log_loss", error_score="raise")
    return search.set_params(refit=False).fit(X, Y).cv_results_["mean_test_score"].tolist()


@pytest.mark.parametrize("name", GRIDS)
def test_each_candidate_gets_its_own_score_and_a_second_search_trains_nothing(name):
    expected = scores(GRIDS[name], [])
    assert len(set(expected)) == 2
    assert scores(GRIDS[name], backing_up(delete_checkpoint=False)) == expected
    start_job()
    assert scores(GRIDS[name], backing_up(delete_checkpoint=False)) == expected
    assert Job.epochs == 0


@pytest.mark.parametrize("folder", ["backup", "runs/{fit}/backup", "memory://estimators/backup"])
def test_a_killed_search_resumes_the_fold_that_it_was_in(folder):
    expected = scores(GRIDS["rate"], [], cv=2)
    start_job(4 + 3, kills=True)
    with pytest.raises(KeyboardInterrupt):
        scores(GRIDS["rate"], backing_up(folder), cv=2)
    start_job()
    assert scores(GRIDS["rate"], backing_up(folder), cv=2) == expected
    assert Job.epochs == 4 * 4 - 3


def test_folds_of_a_dataset_with_equal_targets_back_up_apart():
    order = np.argsort(Y, kind="stable")
    dataset = TensorDataset(torch.tensor(X[order]).float(), torch.tensor(Y[order]))
    found = [
        cross_val_score(small(callbacks), dataset, Y[order], cv=2, scoring="neg_log_loss")
        for callbacks in ([], backing_up(delete_checkpoint=False))
    ]
    assert_array_equal(*found)


def test_fits_that_train_together_back_up_apart():
    with always_together():
        together = scores(GRIDS["rate"], backing_up(), cv=2)
    assert_allclose(together, scores(GRIDS["rate"], [], cv=2), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.sweep
def test_another_process_finds_a_searchs_backups():
    script = (
        "from tests.sklearn.test_backups import *; import os, sys; os.chdir(sys.argv[1]); "
        "scores(GRIDS['first weights'], backing_up(delete_checkpoint=False))"
    )
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, str(Path.cwd())], check=True, cwd=root)
    assert scores(GRIDS["first weights"], backing_up(delete_checkpoint=False))
    assert Job.epochs == 0
