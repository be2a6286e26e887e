import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt
from kerastorch._devices import precision as _precision
from kerastorch._devices.device import Capabilities

MODES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def one_weight():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    return net


def mean_output(y_pred, y_true):
    return y_pred.mean()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_mixed_precision_equals_a_hand_written_loop_through_an_overflow(mode, accumulation, device):
    x, y = torch.randn(48, 4, device=device), torch.randint(3, (48,), device=device)
    net = mlp().to(device)
    x[17] *= 1e3
    y[17] = net(x[17]).argmin()  # So wrong that its scaled gradient is far beyond float16.
    reference = copy.deepcopy(net)
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device.type, enabled=mode == "mixed_float16")
    skipped = 0
    for index, (inputs, labels) in enumerate(zip(x.split(8), y.split(8), strict=True)):
        with torch.autocast(device.type, MODES[mode]):
            loss = F.cross_entropy(reference(inputs).float(), labels)
        scaler.scale(loss / accumulation).backward()
        if (index + 1) % accumulation == 0:
            scaler.unscale_(optimizer)
            overflowed = not nn.utils.clip_grad_norm_(reference.parameters(), 0.5).isfinite()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            skipped += overflowed
            if not overflowed:
                scheduler.step()

    model = kt.Model(net, device)
    model.compile(
        "adam",
        "cross_entropy",
        learning_rate=0.01,
        precision=mode,
        global_clipnorm=0.5,
        gradient_accumulation_steps=accumulation,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        scheduler_interval="update",
    )
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)

    assert bool(skipped) == (mode == "mixed_float16")
    assert skipped < 6 // accumulation
    torch.testing.assert_close(net.state_dict(), reference.state_dict())
    assert model.learning_rate == pytest.approx(scheduler.get_last_lr()[0])


def test_clipping_sees_the_true_gradient_not_the_scaled_one():
    model = kt.Model(one_weight())
    model.compile("sgd", mean_output, learning_rate=1, global_clipnorm=1, precision="mixed_float16")
    model.train_on_batch(np.full((4, 1), 0.5), np.zeros((4, 1)))
    assert model.module.weight.item() == -0.5


def test_an_update_skipped_for_overflow_does_not_advance_the_schedule():
    model = kt.Model(one_weight())
    schedule = kt.schedules.StepDecay(1, 0.5)
    model.compile(
        "sgd", mean_output, learning_rate=1, scheduler=schedule, precision="mixed_float16"
    )
    x = np.repeat([0.5, 1000.0, 0.5], 4)[:, None]
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    assert model.module.weight.item() == -(1 * 0.5 + 0.5 * 0.5)


@pytest.mark.parametrize("mode", MODES)
def test_the_module_runs_in_half_precision_and_all_else_in_float32(mode):
    seen = {}

    def loss(y_pred, y_true):
        seen["loss"] = (y_pred @ y_pred.T).dtype
        return F.cross_entropy(y_pred, y_true)

    def metric(y_pred, y_true):
        seen["metric"] = (y_pred @ y_pred.T).dtype
        return 0.0

    net, x = mlp(), torch.randn(8, 4)
    net.register_forward_hook(lambda *call: seen.update(module=call[2].dtype))
    model = kt.Model(net)
    model.compile("sgd", loss, [metric], precision=mode)
    model.fit(x, torch.randint(3, (8,)), verbose=0)

    assert seen == {"module": MODES[mode], "loss": torch.float32, "metric": torch.float32}
    assert {parameter.dtype for parameter in net.parameters()} == {torch.float32}
    assert model.predict(x, verbose=0).dtype == np.float32
    assert seen["module"] == MODES[mode]


def test_metrics_are_not_summed_in_bfloat16():
    model = kt.Model(one_weight())
    model.compile("sgd", "mse", ["mae"], precision="mixed_bfloat16")
    y = np.linspace(1, 2, 3001)
    assert model.evaluate(np.ones((3001, 1)), y, 1000, 0) == pytest.approx([np.mean(y**2), 1.5])


@pytest.mark.parametrize("mode", MODES)
def test_a_second_update_in_a_custom_step_sees_the_weights_of_the_first(mode):
    class Twice(kt.Model):
        def train_step(self, batch):
            for _ in range(2):
                output = self.module(batch)
                assert output.dtype == MODES[mode]
                loss = (output.float() - 0.25).square().mean()
                self.update(loss)
            return {"loss": loss}

    model = Twice(one_weight())
    model.compile("sgd", learning_rate=0.25, precision=mode)
    model.fit(np.ones((4, 1)), verbose=0)
    assert model.module.weight.item() == 0.125 + 0.0625


def test_the_loss_scale_survives_a_file(tmp_path):
    model = kt.Model(mlp())
    model.compile("adam", "cross_entropy", precision="mixed_float16")
    x, y = torch.randn(32, 4) * 30, torch.randint(3, (32,))
    model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    steps = int(model.optimizer.state[model.module[0].weight]["step"])
    assert 0 < steps < 16  # The scale has come down.
    model.save(tmp_path / "model.h5")
    loaded = kt.load_model(tmp_path / "model.h5")
    for one in (model, loaded):
        one.fit(x, y, batch_size=2, shuffle=False, verbose=0)

    torch.testing.assert_close(
        loaded.module.state_dict(), model.module.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_custom_step_that_changes_the_weights_between_two_passes_sees_the_new_ones(mode):
    class Perturbing(kt.Model):
        def train_step(self, batch):
            first = self.module(batch).mean()
            with torch.no_grad():
                self.module.weight += 1
            second = self.module(batch).mean()
            self.update(second)
            return {"first": first, "second": second}

    model = Perturbing(one_weight())
    model.compile("sgd", learning_rate=0.25, precision=mode)
    logs = model.train_on_batch(np.ones((4, 1)), return_dict=True)
    assert (logs["first"], logs["second"]) == (0, 1)


def test_an_unknown_precision_lists_the_known():
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        kt.Model(mlp()).compile("sgd", "mse", precision="bf16")


@pytest.mark.cpu_only
@pytest.mark.parametrize(("is_fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_mixed_picks_bfloat16_only_on_a_cpu_that_has_it(monkeypatch, is_fast, dtype):
    able = Capabilities(torch.device("cpu"))
    vars(able)["fast_bfloat16"] = is_fast
    monkeypatch.setattr(_precision, "capabilities", lambda device: able)
    net, seen = mlp(), []
    net.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    model = kt.Model(net)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.compile("adam", "mse", precision="mixed")
        model.predict(torch.zeros(1, 4), verbose=0)
        assert not caught
        model.compile("adam", "mse", precision="mixed_bfloat16")

    assert seen == [dtype]
    assert ["emulated" in str(one.message) for one in caught] == ([] if is_fast else [True])


@pytest.mark.sweep
def test_both_mixed_modes_learn_digits_to_within_a_point_of_float32(device):
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)
    accuracies = {}
    for mode in ("float32", *MODES):
        kt.set_random_seed(0)
        model = kt.Model(nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)), device)
        schedule = kt.schedules.WarmupCosine()
        model.compile(
            "adam",
            "cross_entropy",
            "accuracy",
            learning_rate=0.02,
            scheduler=schedule,
            precision=mode,
        )
        model.fit(x, y, epochs=8, verbose=0)
        accuracies[mode] = model.evaluate(x_test, y_test, verbose=0)[1]

    assert accuracies["float32"] > 0.95
    assert accuracies == pytest.approx(dict.fromkeys(accuracies, accuracies["float32"]), abs=0.01)
