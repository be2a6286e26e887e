"""What the running means cover, and which epochs are validated."""

import csv
import itertools

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch import Every
from kerastorch.callbacks import BackupAndRestore, CSVLogger, EarlyStopping
from tests.support.jobs import AtBatch, X, Y, build, weights

_generator = torch.Generator().manual_seed(2)
SCORES = torch.randn(12, 4, 1, generator=_generator)
LABELS = torch.tensor([0.0, 1.0, 1.0, 0.0]).expand(12, 4)[..., None]
VALIDATED = {"validation_data": (SCORES[0], LABELS[0]), "validation_freq": Every(steps=5)}


class Stream:
    def __init__(self, ends=False):
        self.ends = ends

    def __iter__(self):
        batches = zip(SCORES, LABELS, strict=True)
        return batches if self.ends else itertools.cycle(batches)


def still():
    """A model whose output is its input, so that each batch's scores are known."""
    net = nn.Linear(1, 1)
    net.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    model, metrics = kt.Model(net), ["auc", "accuracy", torchmetrics.MeanAbsoluteError()]
    model.compile("sgd", "binary_cross_entropy", metrics, learning_rate=0.0)
    return model


def assert_covers(row, first, last):
    scores, labels = SCORES[first:last].flatten(), LABELS[first:last].flatten()
    expected = [
        nn.functional.binary_cross_entropy_with_logits(scores, labels).item(),
        roc_auc_score(labels, scores),
        ((scores > 0) == labels).float().mean().item(),
    ]
    np.testing.assert_allclose([row["loss"], row["auc"], row["accuracy"]], expected, rtol=1e-5)
    alone = still().evaluate(scores[:, None], labels[:, None], verbose=0)[-1]
    assert row["mean_absolute_error"] == pytest.approx(alone, rel=1e-5)


def test_an_endless_stream_reports_the_means_since_the_last_validation():
    history = still().fit(Stream(), max_steps=12, verbose=0, **VALIDATED)
    for row, span in zip(history.validations, [(0, 5), (5, 10), (10, 12)], strict=True):
        assert_covers(row, *span)
    assert_covers(history.rows[0], 10, 12)


def test_a_log_by_steps_starts_the_means_again_too(tmp_path):
    logger = CSVLogger(tmp_path / "log.csv", log_freq=4)
    still().fit(Stream(), max_steps=12, verbose=0, callbacks=[logger], **VALIDATED)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().replace("NA", "nan").splitlines())
    for row, span in zip(rows, itertools.pairwise([0, 4, 5, 8, 10, 12]), strict=True):
        assert_covers({key: float(value) for key, value in row.items()}, *span)


@pytest.mark.parametrize("every", [4, 5])
def test_a_stream_that_ends_has_the_whole_epoch_in_its_row(every):
    options = VALIDATED | {"validation_freq": Every(steps=every)}
    history = still().fit(Stream(ends=True), max_steps=24, verbose=0, **options)
    for row in history.rows:
        assert_covers(row, 0, 12)


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("at", [5, 7])
def test_those_means_are_the_same_across_a_resume(tmp_path, ends, at):
    def fit(*callbacks):
        options = {"max_steps": 14, "verbose": 0, "callbacks": list(callbacks), **VALIDATED}
        history = still().fit(Stream(ends), **options)
        return history.rows, history.validations

    fit(BackupAndRestore(tmp_path), AtBatch([at], lambda self: self.fit_state.pause()))
    assert fit(BackupAndRestore(tmp_path)) == fit()


def test_the_last_epoch_is_validated_so_that_it_can_be_the_best():
    model, stopping = kt.Model(nn.Linear(4, 3)), EarlyStopping(restore_best_weights=True)
    model.compile("sgd", "cross_entropy", learning_rate=0.01)
    history = model.fit(X, Y, 28, 9, 0, [stopping], validation_data=(X, Y), validation_freq=5)
    assert ([row["epoch"] for row in history.validations], stopping.best_epoch) == ([4, 8], 8)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(history.history["val_loss"][-1])


def test_that_validation_draws_nothing_from_the_training_that_follows():
    def trained(*ends):
        model, held_out = build(), DataLoader(TensorDataset(X, Y), 14)
        for first, last in itertools.pairwise((0, *ends)):
            options = {"validation_data": held_out, "validation_freq": 2, "initial_epoch": first}
            model.fit(X, Y, 4, last, 0, **options)
        return weights(model)

    assert trained(1, 3) == trained(3)
