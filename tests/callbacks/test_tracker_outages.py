"""Real MLflow clients against a server that fails. Events order the steps, and nothing is timed."""

import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kerastorch.callbacks import BackupAndRestore, LambdaCallback, MLflow
from kerastorch.exceptions import TrackerWarning
from tests.engine.test_steps import by_steps
from tests.support.jobs import AtBatch, build, weights
from tests.support.mlflow_server import Server

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PATIENCE = 60  # Seconds, which only a failing test waits.


@pytest.fixture
def server(monkeypatch):
    for name in (
        "MLFLOW_DISABLE_TELEMETRY",
        "DO_NOT_TRACK",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT",
    ):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.01")
    pytest.importorskip("mlflow")
    with Server() as server:
        yield server
    for thread in threading.enumerate():  # Or its retries would go on into another test.
        if thread.name == "kerastorch-log":
            thread.join(PATIENCE)


def outage(server, mood, failures=1, ends_at=None):
    """From batch 3 on the server fails, and at batch 6 it has done so that often."""

    def act(callback):
        batch = callback.fit_state.total_batches
        if batch == 3:
            assert server.arrived.wait(PATIENCE)
            server.mood = mood
        for _ in range(failures if batch == 6 else 0):
            assert server.failures.acquire(timeout=PATIENCE)
        if batch == ends_at:
            server.mood = "up"

    return AtBatch(range(99), act)


def shortening(logger):
    """Only the wait at the end is short, so a slow machine still opens the run."""
    return AtBatch([2], lambda _: setattr(logger, "timeout", 0.05))


def test_an_outage_loses_nothing_and_its_retries_draw_none_of_the_trainings_numbers(server):
    def drawn(*callbacks):
        model, numbers = build(), []
        draw = LambdaCallback(on_train_batch_end=lambda *_: numbers.append(random.random()))
        by_steps(model, draw, *callbacks)
        return weights(model), numbers

    logger = MLflow(tracking_uri=server.uri, log_freq=1)
    assert drawn(logger, outage(server, "503", failures=4, ends_at=6)) == drawn()
    assert (server.steps("loss"), server.status) == (list(range(1, 13)), "FINISHED")


@pytest.mark.parametrize("mood", ["503", "silent"])
def test_training_ends_while_the_tracker_is_down(server, mood):
    logger, model = MLflow(tracking_uri=server.uri, log_freq=1), build()
    with pytest.warns(TrackerWarning, match="MLflow failed") as caught:
        by_steps(model, logger, outage(server, mood), shortening(logger))
    by_steps(plain := build())
    assert (weights(model), len(caught)) == (weights(plain), 1)
    assert max(server.steps("loss")) < 6


def test_what_a_paused_job_could_not_send_is_sent_by_the_next(server, tmp_path):
    logger = MLflow(tracking_uri=server.uri, log_freq=1)
    pause = AtBatch([8], lambda self: self.fit_state.pause())
    more = outage(server, "silent"), shortening(logger), pause
    with pytest.warns(TrackerWarning, match="still lacks"):
        by_steps(build(), logger, BackupAndRestore(tmp_path), *more)
    # The next job starts while the server is still down.
    server.mood = "503"
    logger, recover = MLflow(tracking_uri=server.uri, log_freq=1), outage(server, "up", 0, 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MLflow, "_warn_of", lambda self, error: None)  # It may or may not notice.
        by_steps(build(), logger, BackupAndRestore(tmp_path), recover)
    assert (server.steps("loss"), server.status) == (list(range(1, 13)), "FINISHED")


@pytest.mark.parametrize("mood", ["503", "silent"])
def test_a_tracker_that_cannot_open_is_an_error_before_the_first_step(server, mood):
    server.mood, model = mood, build()
    before = weights(model)
    with pytest.raises(Exception, match="did not open a run within 0.5 seconds|503"):
        by_steps(model, MLflow(tracking_uri=server.uri, timeout=0.5))
    assert weights(model) == before


@pytest.mark.slow
def test_the_process_exits_while_a_request_hangs(server):
    script = """
import sys
from kerastorch.callbacks import MLflow
from tests.support.jobs import AtBatch, X, Y, build

def hush(_):
    logger.timeout = 0.2
    print("open", flush=True)
    sys.stdin.readline()

logger = MLflow(tracking_uri=sys.argv[1], log_freq=1)
build(device="cpu").fit(X, Y, 4, verbose=0, callbacks=[logger, AtBatch([2], hush)])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command, root = [sys.executable, "-c", script, server.uri], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "open\n"
            server.mood = "silent"
            errors = child.communicate("\n", PATIENCE)[1]
        finally:
            child.kill()
    assert (child.returncode, "TrackerWarning" in errors) == (0, True)
