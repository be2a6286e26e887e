"""Submits a job again and again, to real processes that get real signals, and writes a report."""

import json
import os
import signal
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # Each forked worker would otherwise spend seconds on this.
from torch.utils.data import TensorDataset

from kerastorch import Every, callbacks
from tests.support.jobs import SETS, AtBatch, X, Y, build, endless, job, outcome, weights


def submit(work, workers=1):
    children = []
    with tempfile.TemporaryDirectory() as meeting:
        for rank in range(workers):
            if child := os.fork():
                children.append(child)
                continue
            try:
                os.setpgid(0, 0)  # So that a signal to its group reaches nobody else.
                if workers > 1:
                    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                    store = torch.distributed.FileStore(f"{meeting}/store", workers)
                    torch.distributed.init_process_group(
                        "gloo", store=store, rank=rank, world_size=workers
                    )
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def run(way, folder, at):
    def send(callback):
        if way == "group":
            os.killpg(os.getpid(), signal.SIGTERM)
        elif callback.model.worker_rank == callback.model.worker_count - 1:
            os.kill(os.getpid(), signal.SIGKILL if way == "sigkill" else signal.SIGTERM)

    def count(callback):
        if callback.model.worker_rank == 0:
            with (folder / "batches").open("a") as file:
                file.write(".")

    loaded = {
        "data": (TensorDataset(X, Y),),
        "loader_options": {"num_workers": 1, "prefetch_factor": 1},
    }
    options = loaded if way == "group" else {}
    more = AtBatch(range(99), count), AtBatch([at], send)
    model, history = job(folder, *more, device="cpu", **options)
    if model.worker_rank == 0 and not history.paused:
        (folder / "outcome").write_text(json.dumps(outcome(folder, model)))


class Noter(callbacks.Logger):
    def __init__(self, path):
        super().__init__(log_freq=2)
        self.path = path

    def log_values(self, values, step):
        with self.path.open("a") as file:
            print(self.model.worker_rank, step, file=file)


def watched_and_plain(folder):
    def fit(data, every=None, *more):
        model, options = build(2, "cpu"), {}
        if every is not None:
            hooks = [callbacks.BackupAndRestore(folder / "backup", every), *more]
            options = {"validation_sets": SETS, "validation_freq": every, "callbacks": hooks}
        history = model.fit(*data, verbose=0, max_steps=9, **options)
        steps = [row["step"] for row in history.validations]
        # On a stream the last row covers only the steps since the last validation.
        return [weights(model), history.history["accuracy"] if len(data) > 1 else []], steps

    results = {
        "by steps": [fit((X, Y, 4), Every(steps=3), Noter(folder / "logged")), fit((X, Y, 4))],
        "by minutes, on a stream": [fit([endless()], Every(minutes=1e-9)), fit([endless()])],
    }
    if torch.distributed.get_rank() == 0:
        (folder / "two").write_text(json.dumps(results))


def main(root):
    torch.set_num_threads(1)  # A fork would wait for ever on its parent's thread pool.
    run("plain", root / "whole", None)  # Here, so that each fork has what torch imports late.
    report = {}
    for way in ("sigterm", "sigkill", "group", "one of two workers"):
        whole, cut, workers = root / "whole", root / way / "cut", 1 + ("two" in way)
        if not way.startswith("sig"):
            submit(partial(run, way, whole := root / way / "whole", None), workers)
        codes, files = [], []
        for at in (5, 10 + (way == "sigkill"), None):
            codes.append(submit(partial(run, way, cut, at), workers))
            files.append(len(list(cut.glob("last/*.pt"))))
        counts = [len((folder / "batches").read_text()) for folder in (cut, whole)]
        report[way] = {
            "codes": codes,
            "outcome": (cut / "outcome").read_text(),
            "unbroken": (whole / "outcome").read_text(),
            "fewest files": min(files),
            "batches taken again": counts[0] - counts[1],
        }
    submit(partial(watched_and_plain, root), 2)
    report["two workers"] = json.loads((root / "two").read_text())
    report["logged"] = sorted(set((root / "logged").read_text().splitlines()))
    (root / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
