"""The same run on the CPU and on the device under test."""

from unittest import mock

import torch

import kerastorch as kt


def no_accelerator():
    """Return a context in which "auto" finds only the CPU."""
    return mock.patch.object(torch.accelerator, "current_accelerator", return_value=None)


def on_both(run):
    """Return `run(device)` for the CPU and for "auto", from the same seed."""
    results = []
    for device in ("cpu", "auto"):
        kt.set_random_seed(0)
        results.append(run(device))
    return results


def assert_trained_alike(on_cpu, on_device, **tolerances):
    assert on_device.device.type != "cpu"
    tolerances = tolerances or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(on_device.get_weights(), on_cpu.get_weights(), **tolerances)
    torch.testing.assert_close(on_device.history.history, on_cpu.history.history, **tolerances)
