import math

import pytest
import torch
from torch import nn

from kerastorch import Model
from kerastorch.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

X, Y = torch.linspace(0, 1, 6).reshape(6, 1), torch.zeros(6, 1)


def build():
    model = Model(nn.Linear(1, 1))
    model.compile("sgd", "mse")
    return model


def fit(model, scores, *callbacks, **options):
    """Run an epoch for each score. It is logged as val_loss, and the bias is set to it."""

    def score(epoch, logs):
        if scores[epoch] == "crash":
            raise KeyboardInterrupt
        logs["val_loss"] = scores[epoch]
        model.module.bias.data.fill_(0 if math.isnan(scores[epoch]) else scores[epoch])

    callbacks = [LambdaCallback(on_epoch_end=score), *callbacks]
    options = {"verbose": 0, "validation_data": (X, Y), **options}
    model.fit(X, Y, batch_size=2, epochs=len(scores), callbacks=callbacks, **options)
    return model


def score_in(path):
    model = build()
    model.load_weights(path)
    return round(model.module.bias.item(), 5)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_the_path_takes_the_epoch_from_1_and_log_values_also_in_folders(tmp_path):
    fit(build(), [3, 0.25], ModelCheckpoint(tmp_path / "run {epoch:02d}" / "{val_loss:.2f}.h5"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run 01", "run 02"]
    assert names(tmp_path) == ["run 01/3.00.h5", "run 02/0.25.h5"]
    assert Model.load(tmp_path / "run 02/0.25.h5").history.epoch == [0, 1]


@pytest.mark.parametrize(
    ("scores", "options", "saved"),
    [
        ([3, 1, 1, 2], {}, [1, 2]),
        ([3, 1, 4], {"mode": "max"}, [1, 3]),
        ([math.nan, 0.5, 0.4], {}, [2, 3]),
        ([0.5, math.nan, 0.6], {}, [1]),
        ([math.nan, math.nan], {}, []),
        ([3, 2, 1], {"initial_value_threshold": 2}, [3]),
    ],
)
def test_save_best_only_saves_on_strict_improvement(tmp_path, scores, options, saved):
    fit(build(), scores, ModelCheckpoint(tmp_path / "{epoch}.h5", save_best_only=True, **options))
    assert names(tmp_path) == [f"{epoch}.h5" for epoch in saved]


@pytest.mark.parametrize("name", ["w.weights.h5", "w.pt", "w.safetensors"])
def test_save_weights_only_writes_the_format_of_the_extension(tmp_path, name):
    checkpoint = ModelCheckpoint(tmp_path / name, save_best_only=True, save_weights_only=True)
    fit(build(), [3, 1, 2], checkpoint)
    assert score_in(tmp_path / name) == checkpoint.best == 1


def test_save_freq_counts_batches_across_epochs(tmp_path):
    fit(build(), [1, 1], ModelCheckpoint(tmp_path / "{epoch}-{batch}.h5", save_freq=2))
    assert names(tmp_path) == ["1-2.h5", "2-1.h5", "2-3.h5"]


def test_epochs_with_no_validation_are_not_judged(tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path / "best-{epoch}.h5", save_best_only=True),
        ModelCheckpoint(tmp_path / "all-{val_loss:.0e}.h5"),
    ]
    build().fit(
        X, Y, epochs=2, verbose=0, callbacks=callbacks, validation_data=(X, Y), validation_freq=2
    )
    assert {"all-nan.h5", "best-2.h5"} < set(names(tmp_path))
    assert len(names(tmp_path)) == 3


def test_the_best_is_kept_across_fits_of_one_model_but_not_for_another(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path / "best.h5", save_best_only=True)
    fit(fit(build(), [0.1], checkpoint), [0.5], checkpoint)
    assert score_in(tmp_path / "best.h5") == 0.1
    fit(build(), [5], checkpoint)
    assert score_in(tmp_path / "best.h5") == 5


@pytest.mark.parametrize("name", ["best.h5", "best.pt"])
def test_the_best_survives_a_run_resumed_from_a_backup(tmp_path, name):
    def callbacks():
        best = ModelCheckpoint(tmp_path / name, "val_loss", 0, True, name.endswith(".pt"))
        return best, BackupAndRestore(tmp_path / "backup")

    with pytest.raises(KeyboardInterrupt):
        fit(build(), [0.1, "crash"], *callbacks())
    fit(build(), ["crash", 0.5], *callbacks())
    assert score_in(tmp_path / name) == 0.1


@pytest.mark.parametrize("source", ["best.h5", "last.h5"])
def test_the_best_survives_a_run_resumed_by_loading_a_checkpoint(tmp_path, source):
    def callbacks():
        last = ModelCheckpoint(tmp_path / "last.h5")
        return last, ModelCheckpoint(tmp_path / "best.h5", save_best_only=True)

    fit(build(), [0.3, 0.1], *callbacks())
    resumed = fit(Model.load(tmp_path / source), [0, 0, 0.2], *callbacks(), initial_epoch=2)
    assert score_in(tmp_path / "best.h5") == 0.1
    fit(resumed, [0.05], *callbacks())
    assert score_in(tmp_path / "best.h5") == 0.05


def test_a_new_model_replaces_the_better_file_of_an_earlier_run(tmp_path):
    for score in (0.1, 0.5):
        fit(build(), [score], ModelCheckpoint(tmp_path / "best.h5", save_best_only=True))
    assert score_in(tmp_path / "best.h5") == 0.5


def test_verbose_says_what_was_saved_and_what_was_not(tmp_path, capsys):
    fit(build(), [1, 2], ModelCheckpoint(tmp_path / "m.h5", verbose=1, save_best_only=True))
    assert capsys.readouterr().out.splitlines() == [
        f"Epoch 1: val_loss improved from inf to 1; saving to {tmp_path / 'm.h5'}.",
        "Epoch 2: val_loss did not improve from 1.",
    ]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("file/m.h5", {}, OSError, "Cannot write"),
        ("file/{epoch}/m.h5", {}, OSError, "Cannot write"),
        ("m.pt", {}, ValueError, r"\.h5.*save_weights_only=True"),
        ("m.ckpt", {"save_weights_only": True}, ValueError, r"\.safetensors"),
        ("{los}.h5", {}, ValueError, "Did you mean 'loss'"),
        ("m.h5", {"save_best_only": True}, ValueError, "Pass validation_data"),
        ("m.h5", {"save_best_only": True, "save_freq": 2}, ValueError, "only after an epoch"),
        ("m.h5", {"save_freq": 0}, ValueError, "save_freq"),
        ("m.h5", {"mode": "best"}, ValueError, "mode"),
    ],
)
def test_what_cannot_work_is_an_error_before_training(tmp_path, name, options, error, message):
    (tmp_path / "file").touch()
    model = build()
    before = model.module.weight.clone()
    with pytest.raises(error, match=message):
        model.fit(X, Y, verbose=0, callbacks=[ModelCheckpoint(tmp_path / name, **options)])
    assert torch.equal(model.module.weight, before)
