"""EarlyStopping and ReduceLROnPlateau, and the rule for "improved" that they share."""

import math

import pytest
import torch
from sklearn.metrics import log_loss, matthews_corrcoef
from torch import nn

from kerastorch.callbacks import Callback, EarlyStopping, ReduceLROnPlateau
from tests.support.plain import assert_untouched, compiled, mlp, table, weights

NAN = math.nan


class Script(Callback):
    """Logs the given values under `key`, and keeps each epoch's weights."""

    def __init__(self, values, key="val_loss"):
        self.values, self.key, self.weights = values, key, []

    def on_epoch_end(self, epoch, logs=None):
        logs[self.key] = self.values[epoch]
        self.weights.append(weights(self.model.module))


def run(values, *callbacks, key="val_loss", rate=0.1):
    model = compiled(mlp(3, nn.BatchNorm1d(8)), "sgd", "cross_entropy", learning_rate=rate)
    script = Script(values, key)
    model.fit(*table(), epochs=len(values), verbose=0, callbacks=[script, *callbacks])
    return model, script.weights


def epochs_run(values, key="val_loss", **options):
    return len(run(values, EarlyStopping(key, **options), key=key)[1])


@pytest.mark.parametrize("patience", [10, 2])
def test_the_best_weights_and_buffers_come_back_whether_or_not_it_stopped(patience):
    stopping = EarlyStopping(patience=patience, restore_best_weights=True)
    model, by_epoch = run([3, 1, 2, 2.5], stopping)
    assert_untouched(model.module, by_epoch[1])
    assert not by_epoch[1]["1.running_mean"].equal(by_epoch[3]["1.running_mean"])


@pytest.mark.parametrize(
    ("values", "best", "epoch"),
    [([NAN, 0.5, 0.4], 0.4, 2), ([0.5, NAN, 0.6], 0.5, 0), ([NAN] * 3, None, 2)],
)
def test_nan_is_never_best(values, best, epoch):
    stopping, cutting = EarlyStopping(patience=5, restore_best_weights=True), ReduceLROnPlateau()
    model, by_epoch = run(values, stopping, cutting)
    assert stopping.best == cutting.best == best
    assert_untouched(model.module, by_epoch[epoch])


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1] * 6, {"patience": 2}, 3),
        ([1] * 6, {}, 2),
        ([5, 6, 4, 6, 6, 1], {"patience": 2}, 5),
        ([100, 99.5, 99, 98, 97], {"patience": 2, "min_delta": 1}, 3),
        ([100, 99.5, 98.5, 98, 97], {"patience": 2, "min_delta": 1}, 5),
        ([5, 4, 3, 3, 1], {"patience": 2, "baseline": 0}, 4),
        ([5, 4, 3, 3, 1], {"patience": 2, "baseline": 3.5}, 5),
        ([NAN, 2, 1], {}, 3),
        ([1, 2, 3, 4, 5], {"patience": 1, "start_from_epoch": 2}, 4),
        ([1, 2, 3, 2, 1], {"mode": "max"}, 4),
    ],
)
def test_patience_p_stops_on_the_pth_bad_epoch_in_a_row(values, options, expected):
    assert epochs_run(values, **options) == expected


@pytest.mark.parametrize(
    ("key", "rises"),
    [("val_f1", True), ("val_auc", True), ("val_tag_accuracy", True), ("val_rmse", False)],
)
def test_the_direction_comes_from_the_metrics_name(key, rises):
    assert epochs_run([1, 2, 3], key) == (3 if rises else 2)


@pytest.mark.parametrize(("metric", "sign"), [(matthews_corrcoef, 1), (log_loss, -1), ("f1", 1)])
def test_the_direction_comes_from_the_metric_itself(metric, sign):
    key = getattr(metric, "__name__", metric)
    model = compiled(mlp(), "sgd", "cross_entropy", [metric], learning_rate=1)
    stopping = EarlyStopping(key, patience=9)
    values = model.fit(*table(), epochs=8, verbose=0, callbacks=[stopping]).history[key]
    assert stopping.best == sign * max(sign * value for value in values)
    assert len(set(values)) > 1


@pytest.mark.parametrize("key", ["val_foo", "val_neg_mean_squared_error"])
def test_an_unknown_direction_asks_for_mode(key):
    with pytest.raises(ValueError, match="mode='max' or mode='min'"):
        epochs_run([1, 2], key)


@pytest.mark.parametrize("cls", [EarlyStopping, ReduceLROnPlateau])
@pytest.mark.parametrize(
    ("monitor", "split", "message"),
    [("val_acc", 0.3, "'val_accuracy'"), ("val_loss", 0, "'loss'.*validation_data")],
)
def test_a_key_that_cannot_appear_is_an_error_before_training(cls, monitor, split, message):
    model = compiled(mlp(), "sgd", "cross_entropy", ["accuracy"])
    before = weights(model.module)
    with pytest.raises(ValueError, match=message):
        model.fit(*table(), verbose=0, callbacks=[cls(monitor)], validation_split=split)
    assert_untouched(model.module, before)


@pytest.mark.parametrize("cls", [EarlyStopping, ReduceLROnPlateau])
def test_a_verbose_callback_says_from_what_to_what_a_value_improved(cls, capsys):
    run([3, 2, 2.5], cls(patience=5, verbose=1))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Epoch 2: val_loss improved from 3 to 2.",
        "Epoch 3: val_loss did not improve from 2.",
    ]


def test_a_validation_freq_that_never_comes_round_is_an_error():
    options = {"validation_data": table(), "validation_freq": 5, "callbacks": [EarlyStopping()]}
    with pytest.raises(ValueError, match="validation_freq"):
        compiled(mlp(), "sgd", "cross_entropy").fit(*table(), epochs=4, **options)


def test_a_key_that_a_callback_never_adds_is_an_error_after_one_epoch():
    with pytest.raises(ValueError, match="'val_f1'.*'val_auc'"):
        run([1, 2], EarlyStopping("val_f1"), key="val_auc")


def test_one_early_stopping_serves_two_models_without_mixing_them():
    stopping = EarlyStopping(patience=2, restore_best_weights=True)
    run([0.1, 1, 1], stopping)
    model, by_epoch = run([5, 4, 3, 2, 1], stopping)
    assert len(by_epoch) == 5
    assert_untouched(model.module, by_epoch[4])


def test_epochs_with_no_validation_use_no_patience():
    model, callbacks = (
        compiled(mlp(), "sgd", "cross_entropy", learning_rate=1e-9),
        [EarlyStopping(patience=2, min_delta=1), ReduceLROnPlateau(patience=1, min_delta=1)],
    )
    options = {"validation_data": table(), "validation_freq": 2, "callbacks": callbacks}
    logs = model.fit(*table(), epochs=10, verbose=0, **options).history
    assert [rate / 1e-9 for rate in logs["learning_rate"]] == pytest.approx([1] * 4 + [0.1] * 2)
    assert len(logs["val_loss"]) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 0.1, 0.1, 0.01]),
        ({"min_lr": 0.05}, [1, 1, 1, 0.1, 0.1, 0.05]),
        ({"cooldown": 2}, [1, 1, 1, 0.1, 0.1, 0.1, 0.01]),
    ],
)
def test_a_plateau_cuts_the_rate_on_the_pth_bad_epoch(options, expected):
    model, _ = run([1] * len(expected), ReduceLROnPlateau(patience=2, **options), rate=1)
    assert model.history.history["learning_rate"] == pytest.approx(expected)


def test_a_cut_scales_every_group_and_never_raises_one_to_min_lr():
    cutting = ReduceLROnPlateau(patience=2, min_lr=1e-4)
    model, _ = run([1] * 3, cutting, rate={"0": 1e-5, "1": 0.1, "*": 1})
    rates = [group["lr"] for group in model.optimizer.param_groups]
    assert rates == pytest.approx([1e-5, 0.01, 0.1])


@pytest.mark.parametrize("cls", [EarlyStopping, ReduceLROnPlateau])
def test_state_dict_carries_the_best_value_and_the_patience_used(cls):
    first, second = cls(patience=9), cls(patience=9)
    run([3, 1, 2, 2], first)
    second.load_state_dict(first.state_dict())
    assert (second.best, second.wait) == (1, 2)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (EarlyStopping, {"patience": -1}),
        (EarlyStopping, {"mode": "lowest"}),
        (EarlyStopping, {"monitor": None}),
        (EarlyStopping, {"baseline": "0.5"}),
        (ReduceLROnPlateau, {"factor": 1}),
        (ReduceLROnPlateau, {"min_lr": -1}),
    ],
)
def test_a_bad_argument_is_an_error_that_names_it(cls, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cls(**options)


def test_torchs_scheduler_among_the_callbacks_names_the_right_argument():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1)
    with pytest.raises(TypeError, match="scheduler="):
        run([1], scheduler)
