import copy
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler, Subset, TensorDataset

import kerastorch as kt


def digits():
    x, y = load_digits(return_X_y=True)
    return x / 16, y


def classifier(**options):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    model = kt.Model(net.append(nn.Linear(32, 10)))
    model.compile(**{"loss": "cross_entropy", **options})
    return model


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_curve_is_that_of_a_plain_loop_and_stops_when_it_blows_up(accumulation):
    x, y, net = torch.randn(8, 3), torch.randn(8, 1), nn.Linear(3, 1)
    reference, raw = copy.deepcopy(net), []
    for rate in np.geomspace(1e-3, 100, 50):
        reference.zero_grad()
        loss = nn.functional.mse_loss(reference(x), y)
        loss.backward()
        torch.optim.SGD(reference.parameters(), rate).step()
        raw.append(loss.item())

    model = kt.Model(net)
    model.compile(
        "sgd", "mse", gradient_accumulation_steps=accumulation, scheduler=lambda o: StepLR(o, 1)
    )
    sweep = model.find_learning_rate(
        x, y, 8 // accumulation, start=1e-3, end=100, steps=50, shuffle=False
    )

    assert 25 < len(sweep.rates) < 50
    assert sweep.losses[3:25] == pytest.approx(np.convolve(raw, np.ones(7) / 7, "valid")[:22], 1e-4)
    assert sweep.suggestion == pytest.approx(sweep.rates[np.argmin(sweep.losses)] / 10, rel=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_suggestion_trains_better_than_rates_far_from_it(optimizer):
    x, y = digits()
    suggestion = classifier(optimizer=optimizer).find_learning_rate(x, y).suggestion
    low, found, high = (
        classifier(optimizer=optimizer, learning_rate=suggestion * factor)
        .fit(x, y, verbose=0)
        .history["loss"][0]
        for factor in (0.01, 1, 300)
    )
    assert found < low / 2
    assert found < high / 2 or math.isnan(high)


@pytest.mark.parametrize("interrupted", [False, True])
def test_training_goes_on_exactly_as_if_there_had_been_no_sweep(interrupted):
    x, y = digits()

    def batches():
        yield from [(x[:32], y[:32])] * 60
        raise KeyboardInterrupt

    def run(sweep):
        model = classifier(
            learning_rate={"0.*": 1e-3, "*": 1e-2}, scheduler=lambda o: StepLR(o, 1, 0.5)
        )
        history = model.fit(x[:200], y[:200], verbose=0)
        if sweep and interrupted:
            with pytest.raises(KeyboardInterrupt):
                model.find_learning_rate(batches())
        elif sweep:
            model.find_learning_rate(x, y, class_weight="balanced")
        assert model.history is history
        assert history.epoch == [0]
        logs = model.fit(x[:200], y[:200], epochs=2, verbose=0).history
        return model.module.state_dict(), logs

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_lazy_module_is_left_lazy():
    model = kt.Model(nn.LazyLinear(10))
    model.compile("adam", "cross_entropy")
    model.find_learning_rate(*digits())
    assert model.module.has_uninitialized_params()
    assert (model.history, model.optimizer.state, model.learning_rate) == (None, {}, 1e-3)


def test_the_plot_is_saved(tmp_path):
    sweep = classifier().find_learning_rate(*digits(), steps=40)
    [axes] = sweep.plot(tmp_path / "rates.png").axes
    assert list(axes.lines[0].get_xdata()) == sweep.rates
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


def test_a_range_that_ends_too_soon_gets_a_warning():
    x, y = digits()
    with pytest.warns(UserWarning, match="no more than its noise"):
        classifier().find_learning_rate(x, y, end=1e-6, steps=20)
    model = kt.Model(nn.Linear(64, 10))
    model.compile("sgd", "cross_entropy")
    with pytest.warns(UserWarning, match="still falling at end=0.1"):
        model.find_learning_rate(x[:32], y[:32], end=0.1, steps=30)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": 20}, ValueError, "start must be .*below 10"),
        ({"steps": 3}, ValueError, "steps must be"),
        ({"epochs": 3}, TypeError, "epochs.*class_weight"),
        ({"start": 1e30, "end": 1e31}, ValueError, "NaN or infinite.*lower start"),
    ],
)
def test_a_sweep_that_cannot_work_is_an_error(options, error, message):
    with pytest.raises(error, match=message):
        classifier().find_learning_rate(*digits(), **options)


def test_half_accumulated_gradients_are_not_thrown_away():
    x, y = digits()
    model = classifier(gradient_accumulation_steps=2)
    model.train_on_batch(x[:8], y[:8])
    with pytest.raises(RuntimeError, match="accumulating"):
        model.find_learning_rate(x, y)


class Jittered(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.noise = {"source": np.random.default_rng(0)}

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.noise["source"].normal() / 10, y


class Rotating(Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(np.arange(40), 3 * self.passes).tolist())


def seeded():
    return torch.Generator().manual_seed(1)


DATA = {
    "a loader's generator": lambda rows: {"x": DataLoader(rows, 8, True, generator=seeded())},
    "a sampler's generator": lambda rows: {
        "x": DataLoader(
            rows, batch_sampler=BatchSampler(RandomSampler(rows, generator=seeded()), 8, False)
        )
    },
    "a sampler that counts": lambda rows: {"x": DataLoader(rows, 8, sampler=Rotating())},
    "loader_options": lambda rows: {
        "x": rows,
        "loader_options": {"sampler": RandomSampler(rows, generator=seeded())},
    },
    "a dataset's generator": lambda rows: {"x": Subset(Jittered(*rows.tensors), range(40))},
}


@pytest.mark.filterwarnings("ignore::kerastorch.exceptions.AdviceWarning")
@pytest.mark.parametrize("case", DATA)
def test_the_fit_after_a_sweep_is_the_fit_without_one(case):
    class Annealed(kt.Model):
        batches = 0

        def compute_loss(self, x, y, y_pred, sample_weight=None):
            self.batches += 1
            return super().compute_loss(x, y, y_pred / self.batches, sample_weight)

    def weights(sweeps):
        torch.manual_seed(0)
        data = DATA[case](TensorDataset(torch.randn(40, 4), torch.randint(2, (40,))))
        layers = nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(2)
        model = Annealed(nn.Sequential(*layers))
        model.compile("adam", "cross_entropy")
        if sweeps:
            model.find_learning_rate(**data, steps=14, end=0.1)
        model.fit(**data, epochs=2, verbose=0)
        return model.module.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)
