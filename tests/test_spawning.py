import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from joblib.externals.loky import get_reusable_executor
from torch import nn
from torch.nn.utils import prune

import kerastorch as kt
from kerastorch import _spawning
from kerastorch._devices import transport
from tests.devices import scenarios
from tests.devices.test_torchrun import ROOT, assert_same

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("forked_workers")]


def assert_no_worker_is_left(folder):
    pids = [int(path.suffix[1:]) for path in Path(folder).glob("pid.*")]
    assert len(pids) >= 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_workers_that_are_killed_and_resumed_hand_back_the_run_of_one_process(count, tmp_path):
    with pytest.raises(RuntimeError, match="Worker 1 was killed by SIGKILL"):
        scenarios.interrupted(["cpu"] * count, tmp_path)
    assert_no_worker_is_left(tmp_path)
    assert list((tmp_path / "backup").iterdir())

    assert_same(scenarios.interrupted(["cpu"] * count, tmp_path), scenarios.everything())


@pytest.mark.slow
def test_a_backup_of_one_process_resumes_on_two_workers(tmp_path):
    def callbacks():
        failure = scenarios.Fails(tmp_path / "raised", "raise", rank=0)
        return [failure, kt.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)]

    with pytest.raises(KeyError):
        scenarios.everything("cpu", callbacks())

    assert_same(scenarios.everything(["cpu", "cpu"], callbacks()), scenarios.everything())


def test_a_workers_exception_reaches_the_caller_who_keeps_the_finished_epochs(tmp_path):
    net, (x, y, _) = scenarios.network(), scenarios.data()
    before = net[0].weight.clone()
    model = kt.Model(net, ["cpu", "cpu"])
    model.compile("sgd", "cross_entropy")
    with pytest.raises(KeyError, match="a fault of the user's") as caught:
        model.fit(x, y, 5, 3, 0, [scenarios.Fails(tmp_path / "raised", "raise")])

    assert "in worker 1" in str(caught.value.__cause__)
    assert_no_worker_is_left(tmp_path)
    assert model.history.epoch == [0]
    assert model.module is net
    assert not torch.equal(net[0].weight, before)
    assert model.predict(x, verbose=0).shape == (23, 3)


class Interrupts(scenarios.Fails):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1 and self.model.worker_rank == 0:
            os.kill(multiprocessing.parent_process().pid, signal.SIGINT)


def test_ctrl_c_ends_the_workers_and_keeps_the_finished_epochs(tmp_path):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    model = kt.Model(scenarios.network(), ["cpu", "cpu"])
    model.compile("sgd", "cross_entropy")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(*scenarios.data()[:2], 5, 10**6, 0, [Interrupts(tmp_path / "x", "", rank=9)])
    finally:
        signal.signal(signal.SIGINT, earlier)

    assert_no_worker_is_left(tmp_path)
    assert model.history.epoch[:2] == [0, 1]


def test_a_lambda_is_refused_before_any_worker_starts():
    model = kt.Model(nn.Linear(4, 3), ["cpu", "cpu"])
    model.compile("sgd", lambda y_pred, y_true: y_pred.sum())
    with pytest.raises(TypeError, match=r"(?s)lambda.*top level of a file"):
        model.fit(*scenarios.data()[:2])


@pytest.mark.slow
def test_a_script_with_no_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, kerastorch\n"
        "model = kerastorch.Model(torch.nn.Linear(1, 1), ['cpu', 'cpu'])\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(torch.ones(4, 1), torch.ones(4))\n"
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "if __name__ == '__main__':" in done.stderr.strip().splitlines()[-1]


def test_arrays_on_disk_reach_workers_by_name_not_by_value(tmp_path):
    values = np.arange(200_000.0).reshape(-1, 4)
    np.save(tmp_path / "x.npy", values)
    memmap = np.load(tmp_path / "x.npy", mmap_mode="r")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = values
    with h5py.File(tmp_path / "x.h5", "r", locking=False) as file:
        transport.pack([memmap, memmap[100:9:-3, 1:], file["x"]], tmp_path / "job")

    whole, part, stored = transport.unpack(tmp_path / "job")

    assert (tmp_path / "job").stat().st_size < 10_000
    assert isinstance(part, np.memmap)
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(part, values[100:9:-3, 1:])
    np.testing.assert_array_equal(stored, values)


def test_a_forward_with_state_of_its_own_ends_as_in_one_process():
    torch.testing.assert_close(
        scenarios.restless(["cpu", "cpu"]), scenarios.restless(), rtol=1e-4, atol=1e-6
    )


class Holds(kt.callbacks.Callback):
    def __init__(self, model, losses):
        self.held, self.losses = [model.optimizer, model.module[0].weight], losses

    def on_train_begin(self, logs=None):
        self.epochs = []

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(logs["loss"])
        self.epochs.append(epoch)
        self.held.append(epoch)


def test_what_a_callback_holds_is_still_the_callers_own_afterwards():
    model, losses = scenarios.fitted().to(["cpu", "cpu"]), []
    callback = Holds(model, losses)
    callback.epochs = earlier = ["replaced, so left alone"]
    callback.nets = {"teacher": (teacher := nn.Linear(1, 1))}
    history = model.fit(*scenarios.data()[:2], epochs=2, verbose=0, callbacks=[callback])
    assert callback.nets["teacher"] is teacher
    assert callback.held[0] is model.optimizer
    assert callback.held[1] is model.module[0].weight
    assert losses == history.history["loss"]
    assert (callback.epochs, len(earlier)) == ([0, 1], 1)


class Prunes(kt.callbacks.Callback):
    def on_train_end(self, logs=None):
        prune.l1_unstructured(self.model.module[0], "weight", 0.5)


def test_results_that_no_longer_fit_the_model_are_kept_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_spawning, "mkdtemp", lambda prefix: tmp_path)
    alone, several = scenarios.fitted(), scenarios.fitted().to(["cpu", "cpu"])
    options = {"verbose": 0, "callbacks": [Prunes()], "shuffle": False}
    alone.fit(*scenarios.data()[:2], **options)
    with pytest.raises(RuntimeError, match=r"do not fit this model.*results\.pt"):
        several.fit(*scenarios.data()[:2], **options)
    kept = torch.load(tmp_path / "results.pt", weights_only=False)
    assert_same(kept["weights"], alone.module.state_dict())


@pytest.mark.slow
def test_workers_start_inside_one_of_joblibs_processes():
    result = get_reusable_executor(1).submit(scenarios.restless, ["cpu", "cpu"]).result(300)
    get_reusable_executor(1).shutdown()
    assert result["calls"] == 6


class Remembers(nn.Linear):
    phase, shapes = "new", ()

    def forward(self, x):
        self.phase, self.shapes = "trained", (*self.shapes, str(x.dtype))
        return super().forward(x)


class Thaws(kt.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.unfreeze()


def test_the_caller_gets_a_layers_attributes_and_weights_that_were_widened_in_the_workers():
    net = nn.Sequential(nn.Linear(16, 16), Remembers(16, 1)).bfloat16()
    before = net[0].weight.clone()
    model = kt.Model(net, ["cpu", "cpu"])
    model.freeze("0")
    model.compile("adamw", "mse", learning_rate=2e-5)
    model.fit(torch.randn(8, 16), torch.randn(8, 1), 8, 2, 0, [Thaws()])
    assert (net[1].phase, net[1].shapes) == ("trained", ("torch.bfloat16",) * 2)
    assert (net[0].weight != before).float().mean() > 0.98


class Collects(kt.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.lock, self.found = threading.Lock(), [logs["loss"], lambda: None]


def test_results_that_cannot_leave_a_worker_are_an_error_once_the_model_is_back():
    model = kt.Model(nn.Linear(2, 1), ["cpu", "cpu"])
    model.compile("adam", "mse")
    with (
        pytest.warns(kt.exceptions.AdviceWarning, match="Collects.lock cannot be pickled"),
        pytest.raises(TypeError, match="Collects.found holds something that cannot be pickled"),
    ):
        model.fit(torch.randn(8, 2), torch.randn(8, 1), verbose=0, callbacks=[Collects()])
    assert model.history.epoch == [0]
