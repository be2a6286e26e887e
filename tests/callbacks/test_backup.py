import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, Dataset, TensorDataset

import kerastorch as kt
from kerastorch.callbacks import (
    BackupAndRestore,
    Callback,
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)

X, Y = torch.linspace(-9, 9, 40).reshape(10, 4).sin(), torch.arange(10) % 3
BACKUP = "kerastorch-backup.h5"


class Crash(Callback):
    """Raises as a batch begins, once `after` of them have run. It counts the batches, too."""

    def __init__(self, after=None):
        self.after, self.batches = after, 0

    def on_train_batch_begin(self, batch, logs=None):
        if self.batches == self.after:
            raise KeyboardInterrupt
        self.batches += 1


class Restless(nn.Module):
    """Draws from every global generator, and counts its calls."""

    def __init__(self, width=5):
        super().__init__()
        layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3)]
        self.layers, self.calls = nn.Sequential(*layers), 0

    def forward(self, x):
        self.calls += self.training
        noise = (random.random() + np.random.rand() + 1 / self.calls) if self.training else 0
        return self.layers(x * (1 + noise))


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + torch.randn(4) / 10, Y[index]


def stream():
    rows = random.Random(0)
    while True:
        chosen = rows.sample(range(10), 4)
        yield X[chosen], Y[chosen]


def build(make=Restless, optimizer="adam", loss="cross_entropy", **options):
    kt.set_random_seed(0)
    model = kt.Model(make())
    model.compile(optimizer, loss, ["accuracy", "auc"], **{"learning_rate": 0.05, **options})
    return model


def fit(model, *callbacks, **options):
    options = {"x": X, "y": Y, "batch_size": 4, "epochs": 3, "verbose": 0, **options}
    model.fit(callbacks=list(callbacks), validation_data=(X, Y), **options)
    return model


def crash(model, after, *callbacks, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(model, Crash(after), *callbacks, **options)
    return model


def assert_same_run(first, second):
    assert first.history.history == second.history.history
    assert first.history.epoch == second.history.epoch
    states = [model.module.state_dict() for model in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def loader(**options):
    data = DataLoader(Augmented(), 4, shuffle=True, **options)
    return {"x": data, "y": None, "batch_size": None}


# Each gives the arguments of compile, the arguments of fit, and further callbacks.
SCRIPTS = {
    "arrays and a schedule": lambda: ({"scheduler": kt.schedules.OneCycle()}, {}, []),
    "a lambda scheduler": lambda: ({"scheduler": lambda o: LambdaLR(o, lambda e: 0.5**e)}, {}, []),
    "a dataset": lambda: ({}, {"x": Augmented(), "y": None}, []),
    "a loader": lambda: ({}, loader(), []),
    "a loader with its own generator": lambda: ({}, loader(generator=torch.Generator()), []),
    "epochs that span passes": lambda: ({}, {"steps_per_epoch": 2, "epochs": 5}, []),
    "a stream": lambda: (
        {},
        {"x": stream(), "y": None, "batch_size": None, "steps_per_epoch": 3},
        [],
    ),
    "accumulation": lambda: ({"gradient_accumulation_steps": 2}, {}, []),
    "loss scaling": lambda: ({"precision": "mixed_float16"}, {}, []),
    "callbacks with state": lambda: (
        {},
        {"epochs": 9},
        [
            LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            ReduceLROnPlateau(patience=1, min_delta=9),
            EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
        ],
    ),
}


def run_script(name, folder, save_freq, counter):
    compiling, fitting, callbacks = SCRIPTS[name]()
    backup = [] if folder is None else [BackupAndRestore(folder, save_freq)]
    return fit(build(**compiling), *backup, counter, *callbacks, **fitting)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_that_crashes_after_every_batch_ends_as_an_unbroken_one(tmp_path, name):
    whole = Crash()
    unbroken = run_script(name, None, 1, whole)
    each = 2 if name == "accumulation" else 1  # A backup waits for the update.
    for crashes in range(whole.batches):
        try:
            resumed = run_script(name, tmp_path, 1, Crash(after=each))
            break
        except KeyboardInterrupt:
            assert crashes < whole.batches - 1
    assert crashes >= whole.batches // each - 1
    assert_same_run(resumed, unbroken)


@pytest.mark.parametrize(("save_freq", "batches_left"), [("epoch", 3), (4, 5), (5, 4)])
def test_a_rerun_starts_at_the_batch_of_the_last_backup(tmp_path, save_freq, batches_left):
    crash(build(), 7, BackupAndRestore(tmp_path, save_freq))
    counter = Crash()
    resumed = fit(build(), counter, BackupAndRestore(tmp_path, save_freq))
    assert counter.batches == batches_left
    assert_same_run(resumed, fit(build()))


def test_a_loader_with_worker_processes_resumes_exactly(tmp_path):
    crash(build(), 5, BackupAndRestore(tmp_path, 1), **loader(num_workers=1))
    resumed = fit(build(), BackupAndRestore(tmp_path, 1), **loader(num_workers=1))
    assert_same_run(resumed, fit(build(), **loader(num_workers=1)))


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("own_loader", [True, False])
def test_a_loader_with_persistent_workers_resumes_in_the_same_order(tmp_path, own_loader):
    def data():
        rows, options = TensorDataset(X, Y), {"num_workers": 1, "persistent_workers": True}
        if own_loader:
            return {"x": DataLoader(rows, 4, True, **options), "y": None, "batch_size": None}
        return {"x": rows, "y": None, "loader_options": options}

    crash(build(), 5, BackupAndRestore(tmp_path, 1), **data())
    assert_same_run(fit(build(), BackupAndRestore(tmp_path, 1), **data()), fit(build(), **data()))


def test_the_interrupted_model_and_callback_can_themselves_resume(tmp_path):
    backup = BackupAndRestore(tmp_path, 2)
    assert_same_run(fit(crash(build(), 5, backup), backup), fit(build()))


def test_lazy_layers_resume(tmp_path):
    def lazy():
        return build(lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))

    crash(lazy(), 4, BackupAndRestore(tmp_path, 2))
    assert_same_run(fit(lazy(), BackupAndRestore(tmp_path, 2)), fit(lazy()))


def test_what_a_callback_thawed_before_the_crash_stays_thawed(tmp_path):
    def script(*callbacks):
        model = build()
        model.freeze("layers.0", "layers.1")
        thaw = LambdaCallback(on_epoch_end=lambda epoch, logs: epoch or model.unfreeze())
        return fit(model, thaw, *callbacks)

    with pytest.raises(KeyboardInterrupt):
        script(Crash(7), BackupAndRestore(tmp_path))
    assert_same_run(script(BackupAndRestore(tmp_path)), script())


def test_a_crash_after_early_stopping_has_decided_trains_no_further(tmp_path):
    def fail(logs):
        raise KeyboardInterrupt

    def stopper():
        return EarlyStopping(patience=1, min_delta=9, restore_best_weights=True)

    crash(build(), None, stopper(), LambdaCallback(on_train_end=fail), BackupAndRestore(tmp_path))
    resumed = fit(build(), Crash(0), stopper(), BackupAndRestore(tmp_path))
    assert_same_run(resumed, fit(build(), stopper()))


@pytest.mark.parametrize(
    ("other", "options", "reason"),
    [
        (lambda: build(lambda: Restless(6)), {}, "different model.*layers.0.*out_features=5"),
        (lambda: build(optimizer="sgd"), {}, "different model.*Adam.*SGD"),
        (lambda: build(learning_rate=0.1), {}, "different model.*lr.*0.05 in the file, 0.1 here"),
        (lambda: build(loss=kt.losses.Focal()), {}, "different model.*cross_entropy.*Focal"),
        (build, {"x": X.flip(0)}, "other data"),
        (build, {"y": Y.roll(1)}, "other data"),
        (build, {"batch_size": 2}, "same data and batch size"),
        (build, {"epochs": 1}, "past epochs=1"),
    ],
)
def test_a_backup_of_another_model_or_run_is_refused_and_kept(tmp_path, other, options, reason):
    crash(build(), 5, BackupAndRestore(tmp_path, 1))
    backup, model = (tmp_path / BACKUP).read_bytes(), other()
    with pytest.raises(ValueError, match=reason):
        fit(model, BackupAndRestore(tmp_path, 1), **options)
    assert (tmp_path / BACKUP).read_bytes() == backup
    assert not model.optimizer.state
    torch.testing.assert_close(model.module.state_dict(), other().module.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        lambda value: {"learning_rate": {"layers.0": 0.1, "*": value}},
        lambda value: {"optimizer": torch.optim.Adam, "learning_rate": value},
        lambda value: {
            "optimizer": lambda parameters: torch.optim.Adam(parameters),
            "learning_rate": value,
        },
        lambda value: {"loss": nn.CrossEntropyLoss(label_smoothing=value)},
        lambda value: {"scheduler": lambda optimizer: StepLR(optimizer, 1, value)},
    ],
)
def test_a_setting_that_the_backup_would_overwrite_is_refused_if_it_has_changed(tmp_path, options):
    crash(build(**options(0.5)), 5, BackupAndRestore(tmp_path, 1))
    with pytest.raises(ValueError, match="0.5 in the file, 0.25 here"):
        fit(build(**options(0.25)), BackupAndRestore(tmp_path, 1))
    resumed = fit(kt.load_model(tmp_path / BACKUP), BackupAndRestore(tmp_path, 1))
    assert_same_run(resumed, fit(build(**options(0.5))))


def test_a_release_of_torch_that_words_its_layers_otherwise_resumes_the_same_shapes(
    tmp_path, monkeypatch
):
    crash(build(), 5, BackupAndRestore(tmp_path, 1))
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda self: "worded=(anew)")
    with pytest.raises(ValueError, match="different model.*anew"):
        fit(build(), BackupAndRestore(tmp_path, 1))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("99.0"))
    with pytest.raises(ValueError, match=r"different model.*\(5, 4.*\(6, 4"):
        fit(build(lambda: Restless(6)), BackupAndRestore(tmp_path, 1))
    assert_same_run(fit(build(), BackupAndRestore(tmp_path, 1)), fit(build()))


def test_a_damaged_backup_is_an_error_unless_there_is_a_second(tmp_path):
    crash(build(), 7, BackupAndRestore(tmp_path / "one"))
    crash(build(), 7, BackupAndRestore(tmp_path / "two", double_checkpoint=True))
    for folder in ("one", "two"):
        os.truncate(tmp_path / folder / BACKUP, 1000)
    with pytest.raises(kt.LoadError, match="truncated.*delete the file"):
        fit(build(), BackupAndRestore(tmp_path / "one"))
    with pytest.warns(UserWarning, match="the backup before it"):
        resumed = fit(build(), BackupAndRestore(tmp_path / "two", double_checkpoint=True))
    assert_same_run(resumed, fit(build()))
    assert list((tmp_path / "two").iterdir()) == []


def test_clean_up_removes_only_what_was_written(tmp_path):
    (tmp_path / "notes.h5").touch()
    fit(build(), BackupAndRestore(tmp_path), BackupAndRestore(tmp_path / "new"))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.h5"]


def test_a_kept_backup_lets_a_finished_run_go_on(tmp_path):
    fit(build(), BackupAndRestore(tmp_path, delete_checkpoint=False), epochs=2)
    assert_same_run(fit(build(), Crash(3), BackupAndRestore(tmp_path)), fit(build()))


def test_a_folder_that_cannot_be_written_is_an_error_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write"):
        fit(build(), Crash(0), BackupAndRestore(tmp_path / "file"))


def test_state_that_could_not_be_restored_is_an_error_now_rather_than_after_a_crash(tmp_path):
    class Holder(Callback):
        def state_dict(self):
            return {"helper": Augmented}

    with pytest.raises(TypeError, match="plain data.*helper is a .*Augmented"):
        fit(build(), Holder(), BackupAndRestore(tmp_path))


@pytest.mark.parametrize("save_freq", [0, "batch", 1.5, False])
def test_a_bad_save_freq_is_refused(save_freq):
    with pytest.raises(ValueError, match="save_freq"):
        BackupAndRestore("backup", save_freq)


def test_data_that_differs_by_rounding_or_that_a_callback_rewrites_is_the_same_data(tmp_path):
    x = X.clone()
    rewrite = LambdaCallback(on_epoch_begin=lambda *_: x.add_(1))
    crash(build(), 5, rewrite, BackupAndRestore(tmp_path, 1), x=x)
    counter = Crash()
    fit(build(), counter, BackupAndRestore(tmp_path, 1), x=X * (1 + 1e-6))
    assert counter.batches == 4


def test_a_rate_that_was_set_by_hand_and_differs_from_the_backups_takes_effect(tmp_path):
    def at(rate):
        model = build()
        model.learning_rate = rate
        return model

    crash(at(0.1), 5, BackupAndRestore(tmp_path, 1))
    crash(at(0.1), 1, BackupAndRestore(tmp_path, 1))
    assert crash(at(0.01), 1, BackupAndRestore(tmp_path, 1)).learning_rate == 0.01
    assert fit(at(0.01), BackupAndRestore(tmp_path, 1)).learning_rate == 0.01


def test_a_schedule_stretches_over_epochs_that_are_added_on_resuming(tmp_path):
    def rates(*callbacks, epochs):
        model = build(scheduler=kt.schedules.WarmupLinear(0))
        return fit(model, *callbacks, epochs=epochs).history.history["learning_rate"]

    rates(BackupAndRestore(tmp_path, delete_checkpoint=False), epochs=2)
    assert rates(BackupAndRestore(tmp_path), epochs=5)[2:] == rates(epochs=5)[2:]


class Annealed(nn.Module):
    beta = 0.0

    def forward(self, y_pred, y_true):
        return nn.functional.cross_entropy(y_pred, y_true) + self.beta * y_pred.square().mean()


class Errors(kt.metrics.Metric):
    def __init__(self):
        super().__init__()
        self.theirs = torchmetrics.F1Score("multiclass", num_classes=3)

    def reset_state(self):
        self.parts = {"rows": 0}
        self.theirs.reset()

    def update_state(self, y_pred, y_true, sample_weight=None):
        self.parts["rows"] += len(y_true)
        self.parts.setdefault("ours", kt.metrics.Accuracy()).update_state(y_true, y_pred)
        self.theirs.update(y_pred.cpu(), y_true.cpu())

    def result(self):
        return {
            "right": self.parts["ours"].result() * self.parts["rows"],
            "f1": self.theirs.compute(),
        }


class Mixing(kt.Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scale, self.shifts = np.float64(1), {"all": [0.0], "each": np.zeros(4, "float32")}
        self.noise = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def train_step(self, batch):
        self.scale = np.sqrt(self.scale + sum(one.random() for one in self.noise))
        self.shifts["all"][0] += 0.1
        self.shifts["each"] += 0.1
        shift = self.shifts["all"][0] + torch.from_numpy(self.shifts["each"]).to(self.device)
        return super().train_step((batch[0] * self.scale + shift, batch[1]))


def test_numbers_on_a_loss_numpys_values_own_generators_and_nested_metrics_resume(tmp_path):
    def script(*callbacks):
        kt.set_random_seed(0)
        model, loss = Mixing(Restless()), Annealed()
        model.compile("adam", loss, [Errors()])
        anneal = LambdaCallback(on_epoch_end=lambda *_: setattr(loss, "beta", loss.beta + 0.5))
        return fit(model, anneal, *callbacks)

    with pytest.raises(KeyboardInterrupt):
        script(Crash(5), BackupAndRestore(tmp_path, 1))
    assert_same_run(script(BackupAndRestore(tmp_path, 1)), script())


def test_neither_a_resume_nor_a_load_writes_into_settings_that_training_left_alone(tmp_path):
    def configured(epochs):
        model = build()
        model.module.settings, model.module.mean = {"epochs": epochs}, np.full(2, epochs)
        return model

    crash(configured(3), 5, BackupAndRestore(tmp_path, 1))
    for model in (
        configured(4).load(tmp_path / BACKUP),
        fit(configured(4), BackupAndRestore(tmp_path)),
    ):
        assert (model.module.settings, model.module.mean.tolist()) == ({"epochs": 4}, [4, 4])


def test_a_best_file_that_the_script_no_longer_names_is_left_alone(tmp_path):
    def best(name):
        return ModelCheckpoint(tmp_path / name, "learning_rate", save_best_only=True, mode="min")

    crash(build(), 7, best("old.h5"), BackupAndRestore(tmp_path))
    (tmp_path / "old.h5").unlink()
    fit(build(), best("new.h5"), BackupAndRestore(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["new.h5"]
    assert kt.load_model(tmp_path / "new.h5").history.epoch == [0]  # No later one is better.


@pytest.mark.parametrize("name", ["best.h5", "best.pt"])
@pytest.mark.parametrize("links", [True, False])
def test_a_rerun_of_an_earlier_stage_does_not_cost_the_best_checkpoint(
    tmp_path, monkeypatch, name, links
):
    def script(folder, after=None):
        model, best = build(), ModelCheckpoint(folder / name, "score", 0, True, True, "max")
        for stage, scores in enumerate([[1, 2, 3], [9, 4, 5]]):
            score = LambdaCallback(on_epoch_end=lambda e, logs, s=scores: logs.update(score=s[e]))
            backup = BackupAndRestore(folder / str(stage))
            model.compile("adam", "cross_entropy")
            fit(model, score, best, Crash(after if stage else None), backup)
        assert all(path.name.startswith("best.") for path in folder.iterdir() if path.is_file())
        assert not list(folder.glob("*/*"))
        model.load_weights(folder / name)
        return model.module.state_dict()

    def refuse(*_):
        raise OSError("Invalid cross-device link")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "killed", after=7)
    torch.testing.assert_close(
        script(tmp_path / "killed"), script(tmp_path / "whole"), rtol=0, atol=0
    )


def test_the_best_checkpoint_is_put_back_also_from_the_backup_before_a_damaged_one(tmp_path):
    def callbacks():
        score = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=epoch))
        best = ModelCheckpoint(tmp_path / "best.h5", "score", save_best_only=True, mode="max")
        return score, best, BackupAndRestore(tmp_path, double_checkpoint=True)

    crash(build(), 7, *callbacks())
    best = (tmp_path / "best.h5").read_bytes()
    (tmp_path / "best.h5").unlink()
    (tmp_path / BACKUP).write_text("damaged")
    with pytest.warns(UserWarning, match="backup before it"):
        crash(build(), 0, *callbacks())
    assert (tmp_path / "best.h5").read_bytes() == best


def test_a_structure_that_training_changes_is_warned_of_and_resumes_from_the_loaded_backup(
    tmp_path,
):
    def start():
        return build(optimizer=lambda parameters: torch.optim.Adam(parameters[2:]))

    def grow(model):
        def hook(epoch, logs):
            if epoch == 0:
                model.optimizer.add_param_group({"params": model.module.layers[0].parameters()})

        return LambdaCallback(on_epoch_end=hook)

    model = start()
    with pytest.warns(UserWarning, match="changed the optimizer's groups.*Model.load"):
        crash(model, 7, grow(model), BackupAndRestore(tmp_path))
    with pytest.raises(kt.LoadError, match="go on from Model.load"):
        fit(start(), BackupAndRestore(tmp_path))
    resumed = fit(kt.load_model(tmp_path / BACKUP), BackupAndRestore(tmp_path))
    unbroken = start()
    assert_same_run(resumed, fit(unbroken, grow(unbroken)))


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and stops processes")
def test_twenty_kills_always_leave_files_that_load_and_change_nothing_in_the_end(tmp_path):
    command = [sys.executable, "-m", "tests.saving.killed_run", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["killed"] == 20
    assert report["in_a_write"] >= 3
    assert report["files_loaded"] >= 20
    assert report["batches_in_last_run"] < 12
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    for name in ("final.h5", "best.h5"):
        assert_same_run(kt.load_model(killed / name), kt.load_model(unbroken / name))
    assert (killed / "log.csv").read_text() == (unbroken / "log.csv").read_text()
    assert list((killed / "backup").iterdir()) == []
