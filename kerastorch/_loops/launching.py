"""`fit` on a list of devices: start a process for each, watch them, and take the results back."""

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any

import torch

from kerastorch import _workers
from kerastorch._loops import parcels
from kerastorch._loops.fitting import FitArguments, fit
from kerastorch._random import get_random_state, set_random_state
from kerastorch.callbacks._base import Callback
from kerastorch.callbacks._history import History
from kerastorch.callbacks._list import as_callbacks

if TYPE_CHECKING:
    from kerastorch._model import Model

_GRACE_SECONDS = 15  # For worker 0 to hand back what it has, once a run has failed.
_PICKLE_FIX = (
    "Workers get the model, the data and the callbacks by pickle. Define classes and functions at "
    "the top level of a file (no lambdas, generators or notebook cells), or start the script with "
    "torchrun and pass device='auto'."
)


class WorkerTraceback(Exception):
    """Where in a worker an exception came from."""


def fit_on_workers(model: "Model", arguments: FitArguments) -> History:
    state, callbacks = model._state, as_callbacks(arguments.callbacks)
    arguments.check()
    state.check_parameters()
    state.compiled().updater.flush()
    for callback in callbacks:
        callback.set_model(model)  # Here, where it can tell this model from one it served before.
    with TemporaryDirectory(prefix="kerastorch-") as name:
        folder = Path(name)
        job = (model, arguments, get_random_state(state.device))
        try:
            parcels.pack(job, folder / "job")
        except parcels.UNPICKLABLE as error:
            raise TypeError(f"{error}. {_PICKLE_FIX}") from error
        try:
            _run_workers(folder, state.devices)
        finally:
            # Also after Ctrl-C or an error: the epochs that were trained are not lost.
            if (folder / "results").exists():
                _take_results(model, callbacks, folder / "results")
    own = next((one for one in callbacks if isinstance(one, History)), None)
    state.history = own or state.history
    assert state.history is not None
    return state.history


def _take_results(model: "Model", callbacks: list[Callback], path: Path) -> None:
    try:
        parcels.take_results(model, callbacks, parcels.unpack(path))
    except Exception as error:
        kept = shutil.move(path, Path(mkdtemp(prefix="kerastorch-results-"), "results.pt"))
        raise RuntimeError(
            "The workers' results do not fit this model, as happens when training adds parameter "
            "groups or changes layers. Do that between two fits, or use torchrun. The trained "
            f"weights are torch.load({str(kept)!r}, weights_only=False)['weights']."
        ) from error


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


def _run_workers(folder: Path, devices: list[torch.device]) -> None:
    context = get_context("spawn")
    settings = _torch_settings(len(devices))
    processes = []
    try:
        for rank in range(len(devices)):
            process = context.Process(target=_work, args=(folder, rank, devices, settings))
            with _standard_start_method():
                process.start()
            processes.append(process)
        while not any(codes := [process.exitcode for process in processes]) and None in codes:
            wait([p.sentinel for p, code in zip(processes, codes, strict=True) if code is None])
        if any(codes):
            time.sleep(0.2)  # The cause may exit a moment after a worker that it brought down.
            raise _cause(folder, [process.exitcode for process in processes])
    finally:
        _end(processes)


def _end(processes: Sequence[Any]) -> None:
    try:
        for process in processes:
            process.terminate()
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


def _torch_settings(count: int) -> dict[str, Any]:
    """Return the calls that make a worker compute as this process does."""
    settings: dict[str, Any] = {
        "set_num_threads": max(1, torch.get_num_threads() // count),
        "set_default_dtype": torch.get_default_dtype(),
    }
    if torch.are_deterministic_algorithms_enabled():  # Setting it imports the compiler.
        settings["use_deterministic_algorithms"] = True
    # Torch refuses to say if it was set backend by backend, and 2.9 warns about being asked.
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            settings["set_float32_matmul_precision"] = precision
    return settings


def _work(folder: Path, rank: int, devices: list[torch.device], settings: dict[str, Any]) -> None:
    (folder / f"started.{rank}").touch()
    _follow_parent()
    for setter, value in settings.items():
        getattr(torch, setter)(value)
    model, earlier, results, code = None, None, None, 0
    try:
        model, arguments = _set_up(folder, rank, devices)
        earlier = model.history
        results = None if rank else parcels.Results(model, as_callbacks(arguments.callbacks))
        fit(model, arguments)
    except BaseException as error:
        _report(folder, rank, error)
        code = 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if results is not None and model is not None and model.history is not earlier:
        parcels.pack(results.gather(), folder / "unfinished")
        (folder / "unfinished").replace(folder / "results")
    if code:
        sys.stdout.flush()
        os._exit(code)  # An orderly exit could wait for workers that are gone.
    _workers.leave()


def _set_up(folder: Path, rank: int, devices: list[torch.device]) -> tuple["Model", FitArguments]:
    try:
        job = parcels.unpack(folder / "job", {str(devices[0]): str(devices[rank])})
    except (AttributeError, ImportError) as error:
        raise TypeError(f"{error}. {_PICKLE_FIX}") from error
    model, arguments, random_state = job
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if loopback is not None:  # All on one machine, so no port need be open to the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    store = torch.distributed.FileStore(str(folder / "meeting"), len(devices))  # type: ignore[attr-defined]
    model._state.workers = _workers.join(
        devices[rank], store=store, rank=rank, world_size=len(devices)
    )
    model._state.move([devices[rank]])
    set_random_state(random_state, devices[rank])
    return model, arguments


def _follow_parent() -> None:
    """Stop when the parent says so, and at once if it dies."""

    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    def watch() -> None:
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
