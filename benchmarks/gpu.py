"""Time `fit` on a GPU beside a textbook loop, in float32, mixed precision and compiled.

Run it as `python benchmarks/gpu.py`, or through `make gpu-check`. `--device cpu` tries the script
itself on a machine with no GPU.
"""

import argparse
import dataclasses
import statistics
from functools import partial

import torch
from loop import ratio
from peers import take_turns
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from workloads import MNIST, RESNET, SMALL, Workload

import kerastorch as kt

WORKLOADS = {
    "small MLP": SMALL,
    "MNIST net": MNIST,
    "ResNet-18": dataclasses.replace(RESNET, rows=8_192, batch_size=256),
}
SETTINGS = {
    "fit": {},
    "fit, mixed": {"precision": "mixed"},
    "fit, compiled": {"jit_compile": True},
}


def measure(title: str, workload: Workload, device: torch.device) -> None:
    x, y = map(torch.from_numpy, workload.data())
    modules = {name: workload.module().to(device) for name in ("textbook loop", *SETTINGS)}
    optimizer = torch.optim.Adam(modules["textbook loop"].parameters())
    loader = DataLoader(TensorDataset(x, y), workload.batch_size, shuffle=True)

    def textbook() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(modules["textbook loop"](inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            loss.item()

    calls = {"textbook loop": textbook}
    for name, settings in SETTINGS.items():
        model = kt.Model(modules[name], device)
        model.compile("adam", "cross_entropy", **settings)
        # fit reads the epoch's loss before it returns, so the GPU has finished by then.
        calls[name] = partial(model.fit, x, y, workload.batch_size, verbose=0)
    times = take_turns(calls, 5)
    for name, seconds in times.items():
        loss = F.cross_entropy(modules[name].eval()(x[:512].to(device)), y[:512].to(device))
        step = statistics.median(seconds) / workload.steps * 1e6
        speed = ratio(times["textbook loop"], seconds)
        print(f"{title:12}{name:16}{step:12,.0f}{loss:8.3f}   {speed}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device)
    found = torch.accelerator.current_accelerator(check_available=True)
    device = parser.parse_args().device or found
    if device is None:
        raise SystemExit("There is no accelerator here, so nothing was measured.")
    on_gpu = device.type != "cpu"
    name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    print(f"torch {torch.__version__} on {name}")
    print(f"{'':28}{'µs a step':>12}{'loss':>8}   speed")
    for title, workload in WORKLOADS.items() if on_gpu else [("small MLP", SMALL)]:
        measure(title, workload, device)
