"""A fixture for tests that train on a list of devices."""

import multiprocessing

import pytest

from kerastorch._devices import launch


@pytest.fixture
def forked_workers(monkeypatch):
    """Fork the workers from a server that has imported torch, which takes each one many seconds.

    They get the server's environment variables. The tests of trackers, of the main guard and of
    examples/several_workers.py start their workers as users do.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "kerastorch", "tests.devices.scenarios"])
    monkeypatch.setattr(launch, "get_context", lambda _: context)
