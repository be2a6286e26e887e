"""Workers compute with their parent's settings, and stop without being terminated."""

import multiprocessing
import os
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import kerastorch as kt
from kerastorch._devices import launch
from tests.devices import scenarios

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("forked_workers")]


def settings():
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    return [
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
        (cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.flash_sdp_enabled()),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ]


class Reports(kt.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.seen = self.fit_state.gather(settings())


def test_cudnn_tf32_and_determinism_settings_reach_every_worker(request):
    cudnn, cuda, defaults = torch.backends.cudnn, torch.backends.cuda, settings()
    for holder, name, value in [
        (cudnn, "enabled", False),
        (cudnn, "benchmark", True),
        (cudnn, "deterministic", True),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cuda.matmul, "fp32_precision", "tf32"),
        (cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    ]:
        # Not monkeypatch, which would delete the attributes that torch only computes.
        request.addfinalizer(partial(setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)
    request.addfinalizer(lambda: cuda.enable_flash_sdp(True))
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    cuda.enable_flash_sdp(False)
    torch.set_deterministic_debug_mode("warn")
    assert all(old != new for old, new in zip(defaults, settings(), strict=True))

    model, reports = kt.Model(scenarios.network(), ["cpu", "cpu"]), Reports()
    model.compile("sgd", "cross_entropy")
    model.fit(*scenarios.data()[:2], verbose=0, callbacks=[reports])
    assert reports.seen == [settings()] * 2


class FailsAsOnWindows(kt.callbacks.Callback):
    """Worker 1 fails while worker 0 is busy, and only a request to stop can end that."""

    def on_train_begin(self, logs=None):
        launch.sys = SimpleNamespace(platform="win32", stdout=sys.stdout)
        os.kill = lambda *_: os._exit(15)  # There, any signal ends a process on the spot.

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            self.fit_state.gather(None)
            if self.model.worker_rank == 1:
                raise KeyError("worker 1")
            while True:
                time.sleep(0.01)


def test_as_on_windows_a_busy_worker_is_asked_to_stop_and_hands_back_its_epochs(monkeypatch):
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "terminate", lambda process: process.kill()
    )
    model = kt.Model(scenarios.network(), ["cpu", "cpu"])
    model.compile("sgd", "cross_entropy")
    with pytest.raises(KeyError, match="worker 1"):
        model.fit(*scenarios.data()[:2], epochs=5, verbose=0, callbacks=[FailsAsOnWindows()])
    assert model.history.epoch == [0, 1]


class ReportsStartMethod(kt.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.seen = self.fit_state.gather(multiprocessing.get_start_method())


def test_a_loader_in_a_worker_starts_its_processes_as_the_caller_would():
    model, reports = kt.Model(scenarios.network(), ["cpu", "cpu"]), ReportsStartMethod()
    model.compile("sgd", "cross_entropy")
    model.fit(*scenarios.data()[:2], verbose=0, callbacks=[reports])
    assert reports.seen == [multiprocessing.get_start_method()] * 2
