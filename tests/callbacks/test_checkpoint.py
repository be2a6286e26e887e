import math

import pytest
import torch
from torch import nn

from kerastorch import Model
from kerastorch._base.files import as_path, list_folder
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


FORMATS = ["best.h5", "best.weights.h5", "best.pt", "best.safetensors"]


def best_at(path, **options):
    only = not str(path).endswith("best.h5")
    return ModelCheckpoint(path, save_best_only=True, save_weights_only=only, **options)


def scores_in(folder):
    return {path.name: score_in(path) for path in list_folder(as_path(folder))}


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("memory_url")


@pytest.mark.parametrize("name", FORMATS)
def test_another_runs_file_is_set_aside_unless_it_is_known_to_be_worse(folder, name):
    def run(*scores):
        fit(build(), scores, best_at(f"{folder}/{name}"))
        return {k.removesuffix(name[4:]): v for k, v in scores_in(folder).items()}

    assert run(9, 5) == {"best": 5}
    assert run(4) == {"best": 4}
    assert run(8, 3) == {"best": 3, "best.previous": 4}
    assert run(7) == {"best": 7, "best.previous": 3}
    assert run(8) == {"best": 8, "best.previous": 3, "best.previous.2": 7}


@pytest.mark.parametrize(
    "other",
    [
        {"validation_data": (X + 1, Y)},
        {"validation_data": [(X, Y)]},
        {"validation_batch_size": 2, "validation_steps": 1},
        {"loss": "mae"},
        {"monitor": "loss"},
        {"mode": "max"},
    ],
    ids=lambda other: list(other)[-1],
)
def test_a_score_on_another_scale_does_not_show_that_a_file_is_worse(tmp_path, other):
    fit(build(), [90], best_at(tmp_path / "best.h5"))
    model, other = build(), dict(other)
    model.compile("sgd", other.pop("loss", "mse"))
    own = {name: other.pop(name) for name in ("monitor", "mode") if name in other}
    fit(model, [1], best_at(tmp_path / "best.h5", **own), **other)
    assert scores_in(tmp_path) == {"best.h5": 1, "best.previous.h5": 90}


@pytest.mark.parametrize(("seed", "count"), [(0, 2), (1, 4)])
def test_a_file_with_the_same_score_is_set_aside_only_if_its_weights_differ(tmp_path, seed, count):
    for one in (0, seed):
        torch.manual_seed(one)
        fit(build(), [2, 1], best_at(tmp_path / "{epoch}.pt"))
    assert len(names(tmp_path)) == count


def test_a_file_with_no_score_is_set_aside(tmp_path):
    fit(build(), [7]).save(tmp_path / "best.h5")
    fit(build(), [3, 2], best_at(tmp_path / "best.h5"))
    assert scores_in(tmp_path) == {"best.h5": 2, "best.previous.h5": 7}


def test_keep_deletes_neither_another_runs_files_nor_what_it_set_aside(folder):
    fit(build(), [2, 1], best_at(f"{folder}/{{epoch}}.pt", keep=1))
    fit(build(), [9, 8, 7], best_at(f"{folder}/{{epoch}}.pt", keep=1))
    assert scores_in(folder) == {"2.previous.pt": 1, "3.pt": 7}


def test_a_loaded_model_on_other_validation_data_starts_with_no_score(tmp_path):
    fit(build(), [1], best_at(tmp_path / "best.h5"))
    loaded = Model.load(tmp_path / "best.h5")
    fit(loaded, [5], best_at(tmp_path / "best.h5"), validation_data=(X + 1, Y))
    assert scores_in(tmp_path) == {"best.h5": 5, "best.previous.h5": 1}


@pytest.mark.parametrize(
    ("text", "name"), [("../x", ".._x"), ("..", "_"), ("", "_"), ("/etc", "_etc"), ("a b", "a b")]
)
def test_a_text_in_a_field_cannot_change_the_folder(tmp_path, text, name):
    adder = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(tag=text))
    fit(build(), [1], adder, ModelCheckpoint(tmp_path / "run" / "{tag}" / "m.h5"))
    assert names(tmp_path) == [f"run/{name}/m.h5"]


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


def test_a_second_fits_score_on_other_data_does_not_cost_the_first_ones_file(tmp_path):
    model, best = build(), best_at(tmp_path / "best.h5")
    fit(model, [2], best)
    fit(model, [1], best, validation_data=(X + 1, Y))
    assert scores_in(tmp_path) == {"best.h5": 1, "best.previous.h5": 2}


def test_a_fit_on_workers_refuses_a_path_in_their_memory():
    model = Model(nn.Linear(1, 1), device=["cpu", "cpu"])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"memory://run/model\.h5 in a worker process"):
        model.fit(X, Y, callbacks=[ModelCheckpoint("memory://run/model.h5")], verbose=0)
