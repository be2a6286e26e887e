"""Starting a process for each of a list of devices, watching them, and ending them."""

import _thread
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from kerastorch._devices import flags, transport, workers

_GRACE_SECONDS = 15  # For worker 0 to hand back what it has, once a run has failed.
PICKLE_FIX = (
    "Workers get the model, the data and the callbacks by pickle. Define classes and functions at "
    "the top level of a file (no lambdas, generators or notebook cells), or start the script with "
    "torchrun and pass device='auto'."
)


class WorkerTraceback(Exception):
    """Where in a worker an exception came from."""


@contextmanager
def _standard_start_method() -> Iterator[None]:
    """A child takes its parent's start method, and would not know that of joblib's processes."""
    method = multiprocessing.get_start_method(allow_none=True)
    if method not in (None, *multiprocessing.get_all_start_methods()):
        multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def run_workers(folder: Path, devices: list[torch.device]) -> None:
    """Have each worker `run` the object in `folder / "job"`, and write its `results`, if any.

    torch.multiprocessing would not do: it loses an exception's class, and ends the other workers
    with `terminate`, which on Windows leaves them no time to hand anything back.
    """
    context = get_context("spawn")
    settings = flags.read(len(devices))
    processes, (asked_to_stop, keep_going) = [], context.Pipe(duplex=False)
    try:
        for rank in range(len(devices)):
            process = context.Process(
                target=_work, args=(folder, rank, devices, settings, asked_to_stop)
            )
            with _standard_start_method():
                process.start()
            processes.append(process)
        while not any(codes := [process.exitcode for process in processes]) and None in codes:
            wait([p.sentinel for p, code in zip(processes, codes, strict=True) if code is None])
        if any(codes):
            time.sleep(0.2)  # The cause may exit a moment after a worker that it brought down.
            raise _cause(folder, [process.exitcode for process in processes])
    finally:
        with suppress(OSError):
            keep_going.send(None)
        _end(processes)


def _end(processes: Sequence[Any]) -> None:
    try:
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()


def _cause(folder: Path, codes: list[int | None]) -> BaseException:
    """Tell the first failure from the errors of the workers that then lost their connection."""
    reports = {int(path.suffix[1:]): path for path in folder.glob("error.*")}
    for rank, code in enumerate(codes):
        if not code or rank in reports:
            continue
        if code < 0:
            return RuntimeError(
                f"Worker {rank} was killed by {signal.Signals(-code).name}. If nobody killed it, "
                "the machine may be out of memory: each worker holds a copy of the model and of "
                "in-memory data."
            )
        if not (folder / f"started.{rank}").exists():
            return RuntimeError(
                f"Worker {rank} failed while it imported your script. Each worker imports it, so "
                "the code that calls fit() must be under `if __name__ == '__main__':`."
            )
        return RuntimeError(f"Worker {rank} exited with the code {code} in the middle of fit().")
    _, rank, text, pickled = min(pickle.loads(path.read_bytes()) for path in reports.values())
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(text.strip().splitlines()[-1])
    error.__cause__ = WorkerTraceback(f"in worker {rank}\n\n{text}")
    return error


def _work(
    folder: Path, rank: int, devices: list[torch.device], settings: dict[str, Any], stop: Any
) -> None:
    (folder / f"started.{rank}").touch()
    _follow_parent(stop)
    flags.apply(settings)
    job, code = None, 0
    try:
        try:
            job = transport.unpack(folder / "job", {str(devices[0]): str(devices[rank])})
        except (AttributeError, ImportError) as error:
            raise TypeError(f"{error}. {PICKLE_FIX}") from error
        job.run(devices[rank], _meet(folder, rank, devices))
    except BaseException as error:
        _report(folder, rank, error)
        code = 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if job is not None and (results := job.results()) is not None:
        transport.pack(results, folder / f"unfinished.{rank}")
        (folder / f"unfinished.{rank}").replace(folder / f"results.{rank}")
    if code:
        sys.stdout.flush()
        os._exit(code)  # An orderly exit could wait for workers that are gone.
    workers.leave()


def _meet(folder: Path, rank: int, devices: list[torch.device]) -> workers.Workers:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if loopback is not None:  # All on one machine, so no port need be open to the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    store = torch.distributed.FileStore(str(folder / "meeting"), len(devices))  # type: ignore[attr-defined]
    return workers.join(devices[rank], store=store, rank=rank, world_size=len(devices))


def _follow_parent(stop: Any) -> None:
    """Stop when the parent says so, and at once if it dies."""

    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    def watch() -> None:
        if stop in wait([stop, parent.sentinel]):
            # A real signal also wakes a sleeping thread, but on Windows it would kill the process.
            if sys.platform == "win32":
                _thread.interrupt_main(signal.SIGTERM)
            else:
                os.kill(os.getpid(), signal.SIGTERM)
        wait([parent.sentinel])
        os._exit(1)

    parent: Any = multiprocessing.parent_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too.
    signal.signal(signal.SIGTERM, interrupt)
    threading.Thread(target=watch, daemon=True).start()


def _report(folder: Path, rank: int, error: BaseException) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pickled = b""
    with suppress(Exception):
        pickled = pickle.dumps(error)
    # A worker's peers fail only once it has exited, so the earliest report is the cause.
    report = (time.time(), rank, traceback.format_exc(), pickled)
    (folder / f"report.{rank}").write_bytes(pickle.dumps(report))
    (folder / f"report.{rank}").replace(folder / f"error.{rank}")
