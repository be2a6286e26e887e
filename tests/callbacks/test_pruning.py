"""`OptunaPruning`, in real studies."""

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, Logger, MLflow, OptunaPruning

optuna = pytest.importorskip("optuna")
X = torch.linspace(-1, 1, 32)[:, None]


def fit(trial, rate, *callbacks, monitor="val_loss", **options):
    torch.manual_seed(0)
    model = kt.Model(nn.Linear(1, 1))
    model.compile("sgd", "mse", ["r2"], learning_rate=rate)
    callbacks = [OptunaPruning(trial, monitor), *callbacks]
    history = model.fit(X, 3 * X, 8, 4, 0, callbacks, validation_data=(X, 3 * X), **options)
    return history.history[monitor][-1]


def run_study(objective, rates):
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1, n_warmup_steps=1))
    study.optimize(lambda trial: objective(trial, rates[trial.number]), len(rates))
    return [(trial.state.name, list(trial.intermediate_values)) for trial in study.trials]


def test_bad_trials_are_pruned_and_leave_no_backup_for_the_next(tmp_path):
    ends = []

    class Tracker(Logger):
        def log_values(self, values, step):
            pass

        def close(self, status):
            ends.append(status)

    def objective(trial, rate):
        assert not list(tmp_path.iterdir())
        return fit(trial, rate, BackupAndRestore(tmp_path / "backup"), Tracker())

    # The third is sound after one epoch, which is backed up, and then diverges.
    whole, pruned = ("COMPLETE", [0, 1, 2, 3]), ("PRUNED", [0, 1])
    assert run_study(objective, [0.05, 1e-4, 1e7, 0.2]) == [whole, pruned, pruned, whole]
    assert ends == ["finished"] * 4


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_pruned_trials_mlflow_run_is_finished(tmp_path):
    mlflow, uri = pytest.importorskip("mlflow"), f"sqlite:///{tmp_path}/runs.db"
    client = mlflow.MlflowClient(uri)
    experiment = client.create_experiment("study", str(tmp_path))
    trials = run_study(lambda *given: fit(*given, MLflow("study", tracking_uri=uri)), [0.05, 1e-4])

    assert trials[1][0] == "PRUNED"
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"] * 2


def test_under_every_it_reports_by_step_and_stops_in_mid_epoch():
    trials = run_study(lambda *given: fit(*given, validation_freq=kt.Every(steps=3)), [0.05, 1e-4])
    assert trials == [("COMPLETE", [3, 6, 9, 12, 15, 16]), ("PRUNED", [3])]


def test_a_monitor_that_improves_against_the_studys_direction_is_refused():
    study = optuna.create_study(direction="maximize")
    with pytest.raises(ValueError, match="is to maximize, but 'val_loss' should be minimized"):
        fit(study.ask(), 0.1)
    assert fit(study.ask(), 0.1, monitor="val_r2") == fit(
        optuna.trial.FixedTrial({}), 0.1, monitor="val_r2"
    )
