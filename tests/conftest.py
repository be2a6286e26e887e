import gc
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests import simulator
from tests.support.buckets import memory_url, s3_server, s3_url  # noqa: F401
from tests.support.workers import forked_workers  # noqa: F401

# The suite runs one process a core; child processes inherit the limit.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

DEVICE = pytest.StashKey[torch.device]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "sim-cuda", "sim-mps", "cuda", "mps", "accelerator"],
        help="where the tests run: the CPU, a simulated accelerator, or a real one",
    )


def pytest_configure(config):
    asked = config.getoption("device")
    if asked == "cpu":
        _hide_accelerators()
        config.stash[DEVICE] = torch.device("cpu")
    elif asked.startswith("sim-"):
        _hide_cuda()
        config.stash[DEVICE] = simulator.install(simulator.PROFILES[asked.removeprefix("sim-")])
    else:
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or asked not in ("accelerator", found.type):
            raise pytest.UsageError(f"--device={asked}, but torch's accelerator here is {found}.")
        config.stash[DEVICE] = torch.device(found.type, 0)
        # Results are held to the CPU's, and TF32 keeps only ten bits of a convolution's inputs.
        torch.backends.cudnn.allow_tf32 = False


def _hide_cuda():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _hide_accelerators():
    _hide_cuda()
    if torch.accelerator.is_available():  # No variable hides MPS.
        torch.accelerator.current_accelerator = lambda check_available=False: None


def pytest_report_header(config):
    return f"device: {config.getoption('device')}"


def pytest_collection_modifyitems(config, items):
    belongs = {item: _belongs(item, config.getoption("device")) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not belongs[item]])
    items[:] = [item for item in items if belongs[item]]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk every library that the tests have imported.


def _belongs(item, asked):
    kind = item.config.stash[DEVICE].type
    has = {
        "cpu_only": kind == "cpu",
        "accelerator": kind != "cpu",
        "float64": kind != "mps" and asked != "sim-mps",
        "simulator": asked.startswith("sim-"),
        "sweep": not asked.startswith("sim-"),
    }
    if item.get_closest_marker("cuda"):  # Even in a file whose other tests are for the CPU.
        return kind == "cuda"
    if isinstance(item, pytest.DoctestItem):
        return kind == "cpu"
    profiles = [name for marker in item.iter_markers("simulator") for name in marker.args]
    needs_met = all(has.get(marker.name, True) for marker in item.iter_markers())
    return needs_met and all(asked == f"sim-{name}" for name in profiles)


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The device under test. It is also what `device="auto"` finds, so most tests name none."""
    return pytestconfig.stash[DEVICE]


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
