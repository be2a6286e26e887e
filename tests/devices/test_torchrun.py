import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kerastorch as kt
from tests.devices import scenarios

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
ALIKE = [scenario.__name__ for scenario in scenarios.ALIKE]
OTHERS = ["row_ids", "batch_norm_and_dropout", "files", "streams_that_differ"]


def launch(folder, workers, names, nodes=1, module="scenarios"):
    """Start one launcher a node, and return their exit codes and all that they printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    command += [f"--nproc-per-node={workers}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["-m", f"tests.devices.{module}", str(folder), *names]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with open(folder / "output", "w") as output:
        launchers = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", *script],
                cwd=ROOT,
                env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
                stdout=output,
                stderr=output,
            )
            for node in range(nodes)
        ]
    try:
        return [one.wait(timeout=400) for one in launchers], (folder / "output").read_text()
    finally:
        for launcher in launchers:
            launcher.terminate()


def results_of(folder, count):
    return [torch.load(folder / f"results.{rank}", weights_only=False) for rank in range(count)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.fixture(scope="module", params=[(1, 2), (3, 1)], ids=["2 on two nodes", "3 on one node"])
def run(request, tmp_path_factory):
    """A first launch loses a worker to SIGKILL. The second resumes, does the rest, and raises."""
    (workers, nodes), folder = request.param, tmp_path_factory.mktemp("run")
    codes, output = launch(folder, workers, ["interrupted"], nodes)
    assert all(codes), output
    assert "SIGKILL" in output
    assert list((folder / "backup").iterdir())
    codes, output = launch(folder, workers, ["interrupted", *ALIKE, *OTHERS, "raises"], nodes)
    assert (folder / "raised").exists(), output
    return folder, results_of(folder, workers * nodes), output, codes


@pytest.mark.parametrize("name", ALIKE)
def test_every_worker_ends_as_one_process_does(run, name):
    alone = getattr(scenarios, name)()
    for results in run[1]:
        assert_same(results[name], alone)


def test_a_killed_run_resumes_to_the_result_of_an_unbroken_one(run):
    alone = scenarios.everything()
    assert 1 < alone["stopped"] < 29
    for results in run[1]:
        assert_same(results["interrupted"], alone)


def test_workers_reach_the_weights_of_a_plain_loop(run):
    (x, y, _), net = scenarios.data(), scenarios.network()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for rows in 2 * [slice(0, 22), slice(22, 23)]:
        optimizer.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
    assert_same(run[1][-1]["self_sharded_stream"]["weights"], net.state_dict())


def test_a_stream_that_gives_every_worker_every_row_is_an_error_and_a_shard_is_not(run):
    for results in run[1]:
        repeated, unordered, *shards = results["streams_that_differ"]
        assert "same rows in another order" in repeated
        assert "predictions have no order" in unordered
        assert shards == [None, None]


def test_each_row_counts_once_though_there_are_too_few_to_go_round(run):
    for results in run[1]:
        assert results["few_rows"]["losses"] == [1.0, 3.0, 1.0]
        rows = [array.ravel().tolist() for array in results["few_rows"]["rows"]]
        assert rows == [[1, 2, 3], [1, 2, 3], [1]]


def test_a_stop_on_worker_0_stops_all_at_that_batch(run):
    assert [len(results["stops_on_the_chief"]["logged"]) for results in run[1]] == [7] * len(run[1])


@pytest.mark.parametrize("loader", ["plain", "sharded"])
def test_a_loader_is_sharded_once_and_reshuffled_each_epoch(run, loader):
    seen = np.array([results["row_ids"][loader] for results in run[1]]).reshape(len(run[1]), 2, -1)
    for epoch in (0, 1):
        assert sorted(seen[:, epoch].ravel()) == list(range(24))
    assert seen[0, 0].tolist() != seen[0, 1].tolist()


def test_workers_that_began_apart_end_with_the_same_weights_and_statistics(run):
    first, *others = (results["batch_norm_and_dropout"] for results in run[1])
    for other in others:
        torch.testing.assert_close(other["weights"], first["weights"], rtol=0, atol=0)


def test_workers_seeded_alike_draw_their_own_noise_only_during_fit(run):
    drawn = [results["batch_norm_and_dropout"] for results in run[1]]
    assert len({one["during"] for one in drawn}) == len(drawn)
    assert len({one["after"] for one in drawn}) == 1


def test_one_worker_prints_and_writes_and_one_process_loads_it(run):
    folder, everyones, output, _ = run
    assert output.count("Epoch 1/2") == 1
    assert len((folder / "log.csv").read_text().splitlines()) == 3
    weights = everyones[0]["files"]["weights"]
    assert_same(kt.load_model(folder / "best.h5", "cpu").module.state_dict(), weights)
    assert_same(everyones[-1]["files"]["loaded"], weights)


def test_an_exception_in_one_worker_ends_every_launcher_with_the_cause(run):
    *_, output, codes = run
    assert all(codes)
    assert "a fault of the user's" in output


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
def test_a_finished_run_warns_of_nothing_and_leaves_no_thread_that_could_abort_its_exit(tmp_path):
    codes, output = launch(tmp_path, 2, ["threads_after_leaving"])
    assert codes == [0], output
    for results in results_of(tmp_path, 2):
        names = results["threads_after_leaving"]
        assert names
        assert not [name for name in names if "gloo" in name]
