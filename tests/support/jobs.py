"""A job with all that could go astray in a resume, and the pieces that the tests share."""

import itertools

import torch
from torch import nn
from torch.utils.data import TensorDataset

import kerastorch as kt
from kerastorch import Every, callbacks

_generator = torch.Generator().manual_seed(1)
X, Y = torch.randn(28, 4, generator=_generator), torch.randint(3, (28,), generator=_generator)
SETS = {"clean": (X[:12], Y[:12]), "noisy": TensorDataset(X[12:] + 1, Y[12:])}


def build(window=1, device="auto", **options):
    kt.set_random_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    model = kt.Model(net, device)
    options = {"learning_rate": 0.1, "gradient_accumulation_steps": window, **options}
    model.compile("adam", "cross_entropy", ["accuracy"], **options)
    return model


def endless():
    for _ in itertools.count():
        rows = torch.randint(28, (4,))
        yield X[rows], Y[rows]


def weights(model):
    return [one.tolist() for one in model.get_weights()]


class AtBatch(callbacks.Callback):
    """Calls `action(self)` after the batches, counted over restarts, that are in `batches`."""

    def __init__(self, batches, action):
        self.batches, self.action = batches, action

    def on_train_batch_end(self, batch, logs=None):
        if self.fit_state.total_batches in self.batches:
            self.action(self)


def job(folder, *more, data=(X, Y), device="auto", save_freq=None, **options):
    """Nine steps, of which each fourth is a short window at the end of an epoch."""
    model = build(2, device, scheduler=kt.schedules.WarmupCosine(2))
    monitor = "val_clean_loss"
    history = model.fit(
        *data,
        batch_size=4,
        max_steps=9,
        validation_sets=SETS,
        validation_freq=Every(steps=2),
        verbose=0,
        callbacks=[
            callbacks.WeightAveraging(decay=0.5),
            callbacks.ReduceLROnPlateau(monitor, 0.5, 1, min_delta=0.05),
            callbacks.EarlyStopping(monitor, patience=9, restore_best_weights=True),
            callbacks.ModelCheckpoint(folder / "best/{step}.pt", monitor, 0, True, True, keep=2),
            callbacks.ModelCheckpoint(
                folder / "last/{step}.pt", save_weights_only=True, save_freq=Every(steps=1), keep=2
            ),
            callbacks.CSVLogger(folder / "log.csv", log_freq=3),
            callbacks.BackupAndRestore(folder / "backup", save_freq or Every(steps=3)),
            *more,
        ],
        **options,
    )
    return model, history


def outcome(folder, model):
    files = {
        str(path.relative_to(folder)): [v.tolist() for v in torch.load(path).values()]
        for path in folder.glob("*/*.pt")
    }
    history, log = model.history, (folder / "log.csv").read_text()
    return [weights(model), history.rows, history.validations, files, log]
