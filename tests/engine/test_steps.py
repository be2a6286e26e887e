import copy
import csv
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch import Every
from kerastorch.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ReduceLROnPlateau,
    WeightAveraging,
)
from tests.support.jobs import SETS, X, Y, build, endless, weights


def steps_of(history):
    return [row["step"] for row in history.validations]


def scores(*values):
    """A callback that adds `val_score` to each validation."""
    left = list(values)
    return LambdaCallback(on_validation_result=lambda logs: logs.update(val_score=left.pop(0)))


def by_steps(model, *callbacks, every=2, max_steps=12, **options):
    options = {"validation_data": (X, Y), "validation_freq": Every(steps=every), **options}
    return model.fit(X, Y, 4, 1, 0, list(callbacks), max_steps=max_steps, **options)


@pytest.mark.parametrize(
    ("window", "epochs", "max_steps", "batches", "closed"),
    [(1, 1, 10, 10, 2), (1, 1, 7, 7, 1), (2, 1, 6, 11, 2), (1, 2, 99, 14, 2), (1, 5, 9.0, 9, 2)],
)
def test_the_first_of_max_steps_and_epochs_ends_the_run(window, epochs, max_steps, batches, closed):
    seen = []
    counter = LambdaCallback(on_train_batch_end=lambda *_: seen.append(1))
    watched, plain = build(window), build(window)
    for model, hooks in ((watched, [counter]), (plain, [])):
        kt.set_random_seed(0)
        history = model.fit(X, Y, 4, epochs, 0, hooks, max_steps=max_steps)
        assert history.epoch == list(range(closed))
    assert len(seen) == batches
    assert weights(plain) == weights(watched)


def test_max_steps_on_a_stream_is_a_plain_loop_whose_schedule_knows_the_length():
    net = nn.Linear(4, 3)
    reference, schedule = copy.deepcopy(net), kt.schedules.WarmupCosine(2)
    optimizer = torch.optim.SGD(reference.parameters())
    batches = [batch for batch, _ in zip(endless(), range(12), strict=False)]
    for step in range(5):
        optimizer.param_groups[0]["lr"] = 0.1 * schedule.factor(step, 5)
        optimizer.zero_grad()
        for x, y in batches[2 * step : 2 * step + 2]:
            (F.cross_entropy(reference(x), y) / 2).backward()
        optimizer.step()
    model, stream = kt.Model(net), iter(batches)
    options = {"scheduler": schedule, "gradient_accumulation_steps": 2}
    model.compile("sgd", "cross_entropy", learning_rate=0.1, **options)
    model.fit(stream, max_steps=5, verbose=0)
    torch.testing.assert_close(net.weight.cpu(), reference.weight)
    assert len(list(stream)) == 2


def test_max_steps_counts_from_each_fit_and_its_end_validates():
    model = build()
    for _ in range(2):
        history = model.fit(X, Y, 4, 1, 0, validation_data=(X, Y), validation_freq=[5], max_steps=9)
        assert steps_of(history) == [9]
    assert history.history["val_loss"] == [pytest.approx(model.evaluate(X, Y, verbose=0)[0])]


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("kind", ["arrays", "endless", "generator of its own"])
@pytest.mark.parametrize("every", [Every(steps=3), Every(minutes=1e-9)], ids=repr)
def test_validating_and_saving_change_no_weight_and_no_log(tmp_path, window, kind, every):
    def run(**options):
        model, own = build(window), torch.Generator().manual_seed(0)
        data = {
            "arrays": (X, Y, 4),
            "endless": (endless(),),
            "generator of its own": (DataLoader(TensorDataset(X, Y), 4, True, generator=own),),
        }[kind]
        if options:
            loader = DataLoader(TensorDataset(X, Y), 14, generator=own)
            options["validation_sets"] = {"own": loader, **SETS}
        history = model.fit(*data, max_steps=8, verbose=0, **options)
        # On an endless stream the last row covers only the steps since the last validation.
        keys = () if kind == "endless" else ("loss", "accuracy")
        return weights(model), [history.history[key] for key in keys]

    saver = ModelCheckpoint(tmp_path / "{step}.pt", save_weights_only=True, save_freq=every)
    assert run(validation_freq=every, callbacks=[saver]) == run()
    saved = sorted(int(path.stem) for path in tmp_path.iterdir())
    assert saved == ([3, 6] if every.steps else list(range(1, 9)))


@pytest.mark.parametrize(
    ("freq", "steps"),
    [
        (Every(steps=4), [4, 8, 10]),
        (Every(steps=5), [5, 10]),
        (Every(epochs=2), [8, 10]),
        (1, [4, 8, 10]),
    ],
    ids=repr,
)
def test_validation_comes_once_at_each_due_step_and_at_the_end(freq, steps):
    history = by_steps(build(2), max_steps=10, validation_freq=freq)
    assert steps_of(history) == steps
    assert len(history.history["loss"]) == 3
    assert history.history["val_loss"][-1] == history.validations[-1]["val_loss"]


def test_a_stream_of_unknown_length_is_not_validated_twice_at_its_end():
    class Stream:
        def __iter__(self):
            return iter([(X, Y)] * 4)

    history = build().fit(
        Stream(), epochs=2, verbose=0, validation_data=(X, Y), validation_freq=Every(steps=2)
    )
    assert steps_of(history) == [2, 4, 6, 8]
    assert history.history["val_loss"] == [history.validations[i]["val_loss"] for i in (1, 3)]


def test_each_validation_set_logs_what_evaluate_gives_and_survives_saving(tmp_path):
    model = build()
    history = model.fit(X, Y, 4, 1, 0, validation_data=(X, Y), validation_sets=SETS)
    for prefix, data in {"": (X, Y), "clean_": SETS["clean"], "noisy_": (SETS["noisy"],)}.items():
        for key, value in model.evaluate(*data, verbose=0, return_dict=True).items():
            assert history.history[f"val_{prefix}{key}"] == [pytest.approx(value)]
    model.save(tmp_path / "model.h5")
    for other in (kt.Model.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert other.history.validations == history.validations != []


def test_validation_loader_options_keep_the_training_collator_out():
    def mix(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x.flip(0), y

    model, data = build(), TensorDataset(X, Y)
    options = {"loader_options": {"collate_fn": mix}, "validation_loader_options": {}}
    history = model.fit(data, verbose=0, validation_data=data, **options)
    assert history.history["val_loss"] == [pytest.approx(model.evaluate(data, verbose=0)[0])]


def test_patience_counts_validations_and_the_best_step_is_restored(capsys):
    model, kept = build(), []
    keeper = LambdaCallback(on_validation_result=lambda logs: kept.append(weights(model)))
    stopper = EarlyStopping("val_score", 0, 2, 1, "min", restore_best_weights=True)
    history = by_steps(model, scores(3, 1, 2, 2), keeper, stopper, every=1)
    assert (steps_of(history), history.epoch, stopper.best_step) == ([1, 2, 3, 4], [0], 2)
    assert weights(model) == kept[1]
    assert "step 2: val_score improved from 3 to 1" in capsys.readouterr().out


def test_both_kinds_of_plateau_act_at_each_validation():
    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)

    callback = ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99)
    for history in (by_steps(build(), callback), by_steps(build(scheduler=plateau))):
        rates = [row["learning_rate"] for row in history.validations]
        assert rates == pytest.approx([0.1, 0.1, 0.05, 0.025, 0.0125, 0.00625])


@pytest.mark.parametrize("mode", ["ema", "swa"])
def test_validation_in_an_epoch_sees_the_average_and_training_does_not(mode):
    seen = {}

    def look(logs):
        seen[len(seen) + 1] = weights(model)

    model = build()
    by_steps(model, WeightAveraging(mode, 0.5), LambdaCallback(on_validation_result=look), every=1)
    for steps in (10, 12) if mode == "ema" else (7, 12):
        plain = build()
        plain.fit(X, Y, 4, 1, 0, [WeightAveraging(mode, 0.5)], max_steps=steps)
        assert seen[steps] == weights(plain)


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1e-3}, {"clipvalue": 1e-3}])
def test_fit_state_has_the_batchs_own_loss_and_the_norm_before_clipping(options):
    class Watcher(Callback):
        def on_train_batch_begin(self, batch, logs=None):
            net, rows = copy.deepcopy(self.model.module).cpu(), slice(7 * batch, 7 * batch + 7)
            loss = F.cross_entropy(net(X[rows]), Y[rows])
            gradients = torch.autograd.grad(loss, list(net.parameters()))
            norm = torch.cat([one.flatten() for one in gradients]).norm()
            expected.extend([batch + 1, loss.item(), norm.item()])

        def on_train_batch_end(self, batch, logs=None):
            state = self.fit_state
            found.extend([state.step, state.batch_loss, state.gradient_norm])

    expected, found, model = [], [], kt.Model(nn.Linear(4, 3))
    model.compile("adam", "cross_entropy", **options)
    model.fit(X, Y, 7, 1, 0, [Watcher()], shuffle=False)
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_csv_file_has_one_row_for_each_step_with_news(tmp_path):
    history = by_steps(build(), CSVLogger(tmp_path / "log.csv", log_freq=3), every=4)
    with (tmp_path / "log.csv").open() as file:
        rows = {int(row["step"]): row["val_loss"] for row in csv.DictReader(file)}
    validated = {row["step"]: str(row["val_loss"]) for row in history.validations}
    assert rows == {3: "NA", 6: "NA", 7: "NA", 9: "NA", **validated}
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 8


def test_the_flags_stop_an_endless_evaluation_or_prediction_and_only_that_one():
    class Stop(Callback):
        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = batch == 1

        def on_predict_batch_end(self, batch, logs=None):
            self.model.stop_predicting = np.bool_(batch == 1)

    model = build()
    assert len(model.predict(endless(), verbose=0, callbacks=[Stop()])) == 8
    assert len(model.predict(X, 5, 0, callbacks=[Stop()])) == 10
    assert model.evaluate(X, Y, 5, 0, callbacks=[Stop()]) == model.evaluate(X[:10], Y[:10], 5, 0)
    assert len(model.predict(X, 5, 0)) == 28


@pytest.mark.parametrize("arguments", [{}, {"steps": 1, "epochs": 1}, {"steps": 0}, {"minutes": 0}])
def test_every_takes_one_positive_amount(arguments):
    with pytest.raises(ValueError, match="Every"):
        Every(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 0}, "max_steps"),
        ({"steps_per_epoch": 8.5}, "steps_per_epoch"),
        ({"validation_freq": Every(steps=2)}, "nothing to validate on"),
        ({"validation_loader_options": {}}, "nothing to validate on"),
        ({"validation_sets": [(X, Y)]}, "maps names to data"),
        ({"validation_sets": SETS, "callbacks": EarlyStopping()}, "val_clean_loss"),
        (
            {
                "validation_split": 0.5,
                "callbacks": ModelCheckpoint("{val_loss}.h5", save_freq=Every(steps=2)),
            },
            "multiple of validation_freq",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message):
    model = build()
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, Y, verbose=0, **options)
    assert weights(model) == before


@pytest.mark.parametrize("data", [lambda: (endless(),), lambda: (X, Y, 4)])
def test_what_would_wait_for_an_epoch_that_never_comes_gets_a_warning(data):
    def fit(model, **options):
        return model.fit(*data(), max_steps=4, verbose=0, **options)

    def halving(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    with pytest.warns(UserWarning, match=r"Every\(steps=2\)"):
        assert len(fit(build(), validation_data=(X, Y), validation_freq=2).validations) == 1
    with pytest.raises(ValueError, match="scheduler_interval='update'"):
        fit(build(scheduler=halving))
    history = fit(
        build(scheduler=halving), steps_per_epoch=2, validation_data=(X, Y), validation_freq=2
    )
    assert history.history["learning_rate"] == [0.1, 0.05]
