"""Torch's process-wide settings, which a worker needs in order to compute as its parent does."""

import multiprocessing
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

# Under torch.backends. A general setting comes before the particular ones that it overwrites.
_ATTRIBUTES = (
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "fp32_precision",
    *(f"{name}.fp32_precision" for name in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
    *(f"mkldnn.{name}.fp32_precision" for name in ("conv", "rnn", "matmul")),
)


def _start_method() -> str:
    method, known = multiprocessing.get_start_method(True), multiprocessing.get_all_start_methods()
    return method if method in known else known[0]  # The first is the default.


def _settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Return how to get and how to set each."""

    def attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        owner, _, name = f"backends.{path}".rpartition(".")
        holder = attrgetter(owner)
        return lambda: getattr(holder(torch), name), lambda to: setattr(holder(torch), name, to)

    cuda = torch.backends.cuda
    return {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        # Of a loader's processes. Else it would be "spawn", by which the worker itself began.
        "start_method": (_start_method, partial(multiprocessing.set_start_method, force=True)),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        **{path: attribute(path) for path in _ATTRIBUTES},
        **{
            name: (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in ("flash", "mem_efficient", "math", "cudnn")
        },
    }


def _ask(get: Callable[[], Any]) -> Any:
    # Torch refuses to give an old TF32 flag once a newer one is set, and 2.9 warns of the old.
    with suppress(RuntimeError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return get()
    return None


def read(worker_count: int) -> dict[str, Any]:
    values = {name: _ask(get) for name, (get, _) in _settings().items()}
    return values | {"threads": max(1, values["threads"] // worker_count)}


def apply(values: dict[str, Any]) -> None:
    for name, (get, put) in _settings().items():
        # Only what differs: to set an inherited value would stop it from following its parent.
        if values[name] not in (None, _ask(get)):
            put(values[name])
