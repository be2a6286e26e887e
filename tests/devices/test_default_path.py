"""What a default run asks of an accelerator."""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch._devices.transfer import send
from kerastorch.callbacks import LambdaCallback
from tests.simulator import count_waits
from tests.support.plain import compiled, mlp, table

OURS, TORCHS = (f"{Path(package.__file__).parent}/" for package in (kt, torch))


@contextmanager
def private_calls():
    """Collect the names with a leading underscore, in torch, that our code calls directly."""
    names = set()

    def watch(frame, event, function):
        if event == "c_call":
            caller, name = frame, function.__name__
            owner = function.__module__ or type(function.__self__).__module__
            of_torch = owner.startswith("torch")
        elif event == "call" and frame.f_back is not None:
            caller, name = frame.f_back, frame.f_code.co_name
            of_torch = frame.f_code.co_filename.startswith(TORCHS)
        else:
            return
        private = name.startswith("_") and not name.endswith("__")
        if private and of_torch and caller.f_code.co_filename.startswith(OURS):
            names.add(name)

    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [("adam", "float32"), ("sgd", "float32"), ("adamw", "mixed_float16")],
)
def test_private_operators_are_called_only_on_the_cpu(optimizer, precision, device):
    x, y = torch.randn(8, 1, 4, 4), torch.arange(8) % 3
    module = nn.Sequential(nn.Conv2d(1, 3, 3), nn.MaxPool2d(2), nn.Flatten())
    with private_calls() as names:
        model = kt.Model(module)
        model.compile(optimizer, "cross_entropy", ["accuracy"], precision=precision)
        model.fit(x, y, batch_size=4, validation_data=(x, y), verbose=0)
        model.predict(x, verbose=0)
    names -= {"_wrapped_call_impl"}  # That is `module(x)`.
    if device.type != "cpu":
        assert names == set()
    elif precision == "float32":
        assert f"_fused_{optimizer}_" in names


@pytest.mark.simulator("cuda")
def test_no_wait_comes_round_in_a_long_epoch():
    model, counts = compiled(mlp(), "adam", "cross_entropy", ["accuracy"]), []
    with ExitStack() as stack:

        def count(batch, logs):
            if batch == 2:
                counts.append(stack.enter_context(count_waits()))
            elif batch == 299:
                counts.append(stack.close())

        model.fit(*table(300), 1, verbose=0, callbacks=[LambdaCallback(on_train_batch_begin=count)])
    waits, _ = counts
    assert waits.for_results + waits.uploads == []


@pytest.mark.simulator("cuda")
def test_a_column_of_a_wide_table_pins_only_its_own_bytes(device, monkeypatch):
    pinned, pin = [], torch.Tensor.pin_memory
    column = torch.randn(8, 1000)[:, :2]
    send(column, device)  # The first one also finds out what the device can do.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(t) or pin(t))
    assert torch.equal(send(column, device).cpu(), column)
    assert [tensor.untyped_storage().nbytes() for tensor in pinned] == [8 * 2 * 4]


@pytest.mark.accelerator
@pytest.mark.parametrize("is_buffer", [False, True])
def test_two_names_for_one_tensor_are_still_one_tensor_on_the_device(is_buffer, device):
    module, shared = mlp(), torch.zeros(2)
    for layer in module[0], module[-1]:
        layer.memory = nn.Buffer(shared) if is_buffer else shared
    module[-1].memory = module[0].memory
    module.kept = [module[0].memory]
    kt.Model(module)
    module[0].memory += 1
    for other in module[-1].memory, module.kept[0]:
        assert (other.device, other.tolist()) == (device, [1, 1])
