import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.swa_utils import AveragedModel

import kerastorch as kt
from kerastorch.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)


@pytest.fixture
def data():
    return torch.randn(12, 3), torch.randn(12, 1)


def build(net=None, **options):
    torch.manual_seed(1)
    net = net or nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model = kt.Model(net)
    model.compile("sgd", "mse", learning_rate=0.1, **options)
    return model


def floats(module):
    return {k: v for k, v in module.state_dict().items() if v.is_floating_point()}


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("mode", ["ema", "swa"])
def test_weights_and_validation_match_torchs_averaged_model(data, mode, validate):
    x, y = data
    model = build()
    net = copy.deepcopy(model.module).cpu()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def corrected(average, new, count):  # As Adam does it: the sum starts at 0, and is divided.
        return (0.6 * average * (1 - 0.6**count) + 0.4 * new) / (1 - 0.6 ** (count + 1))

    rule = corrected if mode == "ema" else None
    average, val_losses = AveragedModel(net, avg_fn=rule, use_buffers=True).eval(), []
    # torch's rules cannot average this integer, which plays no part here.
    net[1].num_batches_tracked = average.module[1].num_batches_tracked = None
    for epoch in range(4):
        for batch in range(3):
            optimizer.zero_grad()
            mse_loss(net(x.split(4)[batch]), y.split(4)[batch]).backward()
            optimizer.step()
            if epoch >= 1 and (mode == "ema" or batch == 2):
                average.update_parameters(net)
        val_losses.append(mse_loss(average(x), y).item())

    callback = WeightAveraging(mode, decay=0.6, start_epoch=1)
    history = model.fit(
        x, y, 4, 4, 0, [callback], shuffle=False, validation_data=data if validate else None
    )
    torch.testing.assert_close(floats(model.module), floats(average.module), check_device=False)
    if validate:
        assert history.history["val_loss"][1:] == pytest.approx(val_losses[1:], rel=1e-5)


def test_accumulation_averages_once_an_update_including_the_short_last_one(data):
    def weights(batch_size, accumulation):
        torch.manual_seed(2)
        model = build(nn.Linear(3, 1), gradient_accumulation_steps=accumulation)
        model.fit(*data, batch_size, 3, 0, [WeightAveraging(decay=0.5)], shuffle=False)
        return model.module.state_dict()

    torch.testing.assert_close(weights(4, 2), weights(8, 1))


@pytest.mark.parametrize("validate", [False, True])
def test_a_checkpoint_listed_earlier_holds_the_average(data, validate, tmp_path):
    model, callbacks = build(), [ModelCheckpoint(tmp_path / "last.h5"), WeightAveraging("swa")]
    model.fit(*data, 4, 3, 0, callbacks, validation_data=data if validate else None)
    saved = kt.load_model(tmp_path / "last.h5").module
    torch.testing.assert_close(floats(saved), floats(model.module), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["ema", "swa"])
@pytest.mark.parametrize(("save_freq", "stop_at"), [("epoch", 7), (1, 1), (1, 7), (1, 9)])
def test_an_interrupted_run_resumes_to_the_same_average(data, tmp_path, mode, save_freq, stop_at):
    def run(batches):
        def count(batch, logs):
            if next(batches) == stop_at:
                raise KeyboardInterrupt

        model = build()
        callbacks = [
            LambdaCallback(on_train_batch_begin=count),
            BackupAndRestore(tmp_path, save_freq),
            WeightAveraging(mode, decay=0.6),
        ]
        history = model.fit(*data, 4, 4, 0, callbacks, validation_data=data)
        return model.module.state_dict(), history.history

    expected = run(iter(range(100, 200)))
    with pytest.raises(KeyboardInterrupt):
        run(iter(range(100)))
    torch.testing.assert_close(run(iter(range(100, 200))), expected, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_restores_the_average_that_scored_best(data, order):
    x, y = data
    model = build()
    callbacks = [EarlyStopping(patience=9, restore_best_weights=True), WeightAveraging("swa")]
    losses = model.fit(x, y, 4, 8, 0, callbacks[::order], validation_data=(x, -y)).history[
        "val_loss"
    ]
    assert min(losses) < losses[-1]
    assert model.evaluate(x, -y, verbose=0) == pytest.approx(min(losses))


def test_a_mask_of_minus_infinity_and_frozen_weights_are_untouched(data):
    model = build()
    model.module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.freeze("0", "1")
    before = copy.deepcopy(model.module[:2].state_dict())
    model.fit(*data, 4, 3, 0, [WeightAveraging(decay=0.5)])
    assert model.module.mask.tolist() == [0, -torch.inf]
    torch.testing.assert_close(model.module[:2].state_dict(), before, rtol=0, atol=0)


def test_a_part_unfrozen_on_the_way_is_averaged_over_the_whole_run(data):
    def run(*callbacks):
        model, seen = build(), []
        model.freeze("0")

        def end(epoch, logs):
            seen.append(model.module[0].weight.detach().clone())
            model.unfreeze()

        model.fit(*data, 4, 3, 0, [*callbacks, LambdaCallback(on_epoch_end=end)])
        return torch.stack(seen)

    torch.testing.assert_close(run(WeightAveraging("swa"))[-1], run().mean(0))


def test_bfloat16_weights_are_averaged_without_rounding_small_steps_away():
    net = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(net.weight)
    model = kt.Model(net)
    model.compile("sgd", "mse", learning_rate=0.5, precision="bfloat16")
    # Each update lands on the batch's target.
    y = torch.tensor([1.0] + [1.25] * 299)
    model.fit(torch.ones(300, 1), y, 1, 1, 0, [WeightAveraging(decay=0.99)], shuffle=False)
    assert net.weight.item() == 1.25


class Uncorrected(WeightAveraging):
    """Has the state that earlier releases kept."""

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if key != "mass"}


@pytest.mark.parametrize("is_older", [False, True])
def test_the_first_weights_count_least_unless_an_older_backup_is_resumed(is_older, tmp_path):
    def fit(epochs):
        model = kt.Model(nn.Linear(1, 1, bias=False))
        model.compile("sgd", "mse", learning_rate=0.5)  # Each update lands on the batch's target.
        averaging = Uncorrected() if is_older else WeightAveraging()
        callbacks = [averaging, BackupAndRestore(tmp_path, delete_checkpoint=False)]
        model.fit(x, y, 1, epochs, 0, callbacks, shuffle=False, steps_per_epoch=1)
        return model.module.weight.item()

    x, y = torch.ones(20, 1), torch.arange(1.0, 21)
    assert fit(1) == pytest.approx(1)
    shares = 0.01 * 0.99 ** (20 - y)
    if is_older:
        shares[0] = 0.99**19
    assert fit(20) == pytest.approx(float(shares @ y / shares.sum()), rel=1e-5)


def test_a_start_after_the_last_epoch_is_refused_and_an_early_stop_before_it_is_told(data):
    with pytest.raises(ValueError, match="start_epoch=2.*nothing would be averaged"):
        build().fit(*data, 4, 2, 0, [WeightAveraging(start_epoch=2)])
    model = build()
    stop = LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
    with pytest.warns(kt.exceptions.AdviceWarning, match="averaged nothing"):
        model.fit(*data, 4, 2, 0, [WeightAveraging(start_epoch=1), stop])


def test_one_callback_serves_two_models_and_does_nothing_in_evaluate(data):
    callback, first, second = WeightAveraging("swa"), build(), build()
    for model in (first, second):
        model.fit(*data, 4, 3, 0, [callback], shuffle=False)
    second.evaluate(*data, verbose=0, callbacks=[callback])
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict())


@pytest.mark.parametrize("options", [{"mode": "mean"}, {"decay": 1}, {"start_epoch": 0.75}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        WeightAveraging(**options)
