"""`train_together` with `n_jobs`, held to the same calls outside it."""

import os
import signal
import threading
import time

import joblib
import numpy as np
import pytest
import torch
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, cross_val_score
from torch import nn

from kerastorch.exceptions import PerformanceWarning
from kerastorch.sklearn import TorchClassifier, train_together

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores"),
    pytest.mark.slow,
]
X, Y = make_classification(100, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
SMALL = TorchClassifier(module__width=6, epochs=2, batch_size=4, random_state=0, device="cpu")


@pytest.fixture(scope="module", autouse=True)
def _no_workers_afterwards():
    yield
    get_reusable_executor(reuse=True).shutdown()


def test_each_process_stacks_its_half_of_a_search_and_the_scores_are_the_same():
    largest = [1]  # Each process gets a copy, which its fits share.

    class Watched(nn.Linear):
        def forward(self, x):
            if (whole := torch.func.debug_unwrap(x)) is not x:
                largest[0] = len(whole)
            return super().forward(x)

    scoring = {
        "loss": "neg_log_loss",
        "process": lambda *_: os.getpid(),
        "stack": lambda *_: largest[0],
    }
    net = TorchClassifier(
        lambda: Watched(5, 3), epochs=2, batch_size=4, random_state=0, device="cpu"
    )
    search = GridSearchCV(net, {"learning_rate": [0.01, 0.1]}, scoring=scoring, refit=False)
    alone = clone(search).fit(X, Y).cv_results_
    with train_together():
        found = search.set_params(n_jobs=2).fit(X, Y).cv_results_
    for fold in range(5):
        key = f"split{fold}_test_"
        np.testing.assert_allclose(found[key + "loss"], alone[key + "loss"], rtol=2e-3)
        assert os.getpid() not in found[key + "process"]
        assert found[key + "stack"].tolist() == [5, 5]


def test_fits_that_cannot_stack_in_a_worker_give_one_warning_here():
    with pytest.warns(PerformanceWarning, match="accumulate") as caught, train_together():
        cross_val_score(clone(SMALL).set_params(gradient_accumulation_steps=2), X, Y, n_jobs=2)
    assert len(caught) == 1


def test_a_fit_that_fails_in_a_worker_gets_the_error_score():
    search = GridSearchCV(
        SMALL, {"optimizer": ["none such", "adam"]}, cv=2, error_score=-9, n_jobs=2
    )
    with pytest.warns(FitFailedWarning, match="none such"), train_together():
        scores = search.fit(X, Y).cv_results_["mean_test_score"]
    assert scores.tolist() == [-9, pytest.approx(cross_val_score(SMALL, X, Y, cv=2).mean())]


@pytest.mark.parametrize("return_as", ["list", "generator"])
def test_more_tasks_than_are_dispatched_at_once_come_back_in_order(return_as):
    with train_together():
        found = list(Parallel(2, return_as=return_as)(delayed(abs)(-i) for i in range(600)))
    assert found == list(range(600))


def test_a_call_inside_a_task_stays_in_that_tasks_process():
    def inner():
        return {os.getpid(), *Parallel(2)(delayed(os.getpid)() for _ in range(3))}

    with train_together():
        assert list(map(len, Parallel(2)(delayed(inner)() for _ in range(2)))) == [1, 1]


@pytest.mark.parametrize(
    ("outside", "options"),
    [("loky", {"require": "sharedmem"}), ("loky", {"prefer": "threads"}), ("threading", {})],
)
def test_work_that_asks_for_threads_shares_this_processs_memory(outside, options):
    seen = []
    with parallel_config(outside), train_together():
        Parallel(2, **options)(delayed(seen.append)(i) for i in range(3))
    assert seen == [0, 1, 2]


def test_an_error_in_a_worker_is_raised_here_and_the_block_goes_on():
    with train_together():
        with pytest.raises(ValueError, match="invalid literal"):
            Parallel(2)(delayed(int)(text) for text in "12x4")
        assert Parallel(2)(delayed(int)(text) for text in "56") == [5, 6]


def test_ctrl_c_ends_the_workers(tmp_path):
    if threading.current_thread() is not threading.main_thread() or os.name == "nt":
        pytest.skip("needs POSIX signals on the main thread")

    def interrupt(parent):
        (tmp_path / "worker").write_text(str(os.getpid()))
        os.kill(parent, signal.SIGINT)
        time.sleep(600)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), train_together():
            Parallel(2)([delayed(interrupt)(os.getpid()), delayed(time.sleep)(600)])
    finally:
        signal.signal(signal.SIGINT, earlier)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "worker").read_text()), 0)
