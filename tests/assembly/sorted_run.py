"""A fit on rows sorted by class. `sorted_backup.h5` is from its 7th batch under release 0.1."""

import torch
from torch import nn

import kerastorch as kt

X, Y = torch.linspace(-2, 2, 80).reshape(20, 4).sin(), torch.tensor([0] * 9 + [1] * 8 + [2] * 3)


def fit(folder, fatal_batch=None, **options):
    """Return the model. `fatal_batch` counts the batches of this call, from 1."""
    batches = []

    def count(*_):
        batches.append(None)
        if len(batches) == fatal_batch:
            raise KeyboardInterrupt

    kt.set_random_seed(0)
    model = kt.Model(nn.Linear(4, 3), "cpu")
    model.compile("sgd", "cross_entropy", learning_rate=0.1)
    backup = kt.callbacks.BackupAndRestore(folder, save_freq=2)
    model.fit(
        **(options or {"x": X, "y": Y, "validation_split": 0.2}),
        batch_size=4,
        epochs=4,
        verbose=0,
        class_weight="balanced",
        callbacks=[backup, kt.callbacks.LambdaCallback(on_train_batch_begin=count)],
    )
    return model
