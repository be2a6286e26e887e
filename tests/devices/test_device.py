import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch._data import readers
from kerastorch._devices.device import Capabilities
from tests.devices import scenarios

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


class Greedy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.empty(2**55, device=x.device)


def test_running_out_of_memory_suggests_accumulation_and_mixed_precision(device):
    model = kt.Model(Greedy(1, 1), device)
    model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match=r"(?s)gradient_accumulation_steps.*precision='mixed'"):
        model.fit(np.ones((2, 1)), np.ones(2), verbose=0)


def test_float64_data_never_reaches_a_float32_module_or_its_loss():
    """MPS has no float64, so the cast must come before the move."""
    seen = []

    class Watching(kt.Model):
        def train_step(self, batch):
            seen.extend(part.dtype for part in batch)
            return super().train_step(batch)

    model = Watching(nn.Linear(1, 1))
    model.compile("sgd", "mse")
    x, y = np.ones((4, 1)), np.ones(4)
    model.fit(x, y, sample_weight=y, verbose=0)
    model.fit([(x, y, y)], verbose=0)
    assert seen == [torch.float32] * 6


def trained(net, device, *data, **options):
    model = kt.Model(copy.deepcopy(net), device)
    model.compile("adam", "cross_entropy", ["accuracy", "f1", "auc"], learning_rate=0.01)
    torch.manual_seed(0)
    model.fit(*data, epochs=2, verbose=0, **options)
    return model


@pytest.mark.accelerator
@pytest.mark.float64
@pytest.mark.parametrize("route", ["resident", "pinned", "loader"])
def test_every_route_to_the_gpu_trains_as_the_cpu_does(route, monkeypatch):
    (x, y, _), net = scenarios.data(500), scenarios.network()
    if route == "pinned":
        monkeypatch.setattr(Capabilities, "has_room_for", lambda self, size: False)
    data = (DataLoader(TensorDataset(x, y), 32),) if route == "loader" else (x, y)
    on_cpu, on_gpu = (trained(net, device, *data) for device in ("cpu", "auto"))
    torch.testing.assert_close(on_gpu.get_weights(), on_cpu.get_weights())
    torch.testing.assert_close(on_gpu.history.history, on_cpu.history.history)


@pytest.mark.accelerator
@pytest.mark.float64
def test_a_model_moved_between_devices_trains_on_with_its_optimizer_state():
    (x, y, _), net = scenarios.data(100), scenarios.network()
    stays, moves = (trained(net, "cpu", x, y) for _ in range(2))
    for device in ("auto", "cpu"):
        stays.fit(x, y, shuffle=False, verbose=0)
        moves.to(device).fit(x, y, shuffle=False, verbose=0)
    torch.testing.assert_close(moves.get_weights(), stays.get_weights())


@pytest.mark.cuda
def test_training_on_a_gpu_does_not_wait_for_it_at_each_batch():
    (x, y, _), waits = scenarios.data(400), []

    def watch(batch, logs):
        torch.cuda.set_sync_debug_mode("error" if 2 <= batch < 10 else "default")
        waits.append(batch)

    hook = kt.callbacks.LambdaCallback(on_train_batch_begin=watch)
    try:
        trained(scenarios.network(), "cuda", x, y, callbacks=[hook])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 26


@pytest.mark.accelerator
def test_a_label_outside_the_classes_is_caught_before_it_reaches_the_gpu():
    x, y, _ = scenarios.data(100)
    y[-1] = 3
    with pytest.raises(ValueError, match="label 3"):
        trained(scenarios.network().float(), "auto", DataLoader(TensorDataset(x, y), 32))


@pytest.mark.cuda
@two_gpus
def test_two_gpus_with_shared_batch_norm_train_as_one_does():
    x, y, _ = scenarios.data(64)
    net = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3)).double()
    alone = trained(net, 0, x, y)
    model = kt.Model(net, [0, 1], sync_batch_norm=True)
    model.compile("adam", "cross_entropy", learning_rate=0.01)
    torch.manual_seed(0)
    model.fit(x, y, epochs=2, verbose=0)
    torch.testing.assert_close(model.get_weights(), alone.get_weights(), rtol=1e-5, atol=1e-6)


@pytest.mark.cpu_only
def test_data_that_is_moved_to_the_device_whole_trains_as_data_that_is_not(monkeypatch):
    (x, y, _), net = scenarios.data(500), scenarios.network()
    in_pieces = trained(net, "cpu", x.float().numpy(), y.tolist())
    monkeypatch.setattr(Capabilities, "has_room_for", lambda self, size: True)
    monkeypatch.setattr(readers, "BLOCK_BYTES", 1000)
    whole = trained(net, "cpu", x.float().numpy(), y.tolist())
    torch.testing.assert_close(whole.get_weights(), in_pieces.get_weights(), rtol=0, atol=0)
