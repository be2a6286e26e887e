"""Tabular fits that format 2 left unfinished, and the weights of one of its networks.

`python -m tests.released.tabular` wrote their archives, with that release imported.
"""

import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import TimeSeriesSplit

import kerastorch as kt
from kerastorch.networks import TabularEnsemble, TabularModel
from kerastorch.sklearn import TabularClassifier, TabularRegressor

ARCHIVE = Path(__file__).parent / "format-2" / "tabular.zip"
GAP_ARCHIVE = ARCHIVE.with_name("tabular-gap.zip")
STEPS = np.arange(60)
X = pd.DataFrame({"size": np.sin(STEPS * 1.7), "town": ["Ayr", "Bath", "Cork"] * 20})
Y = (100 + 10 * X["size"] ** 2 + 5 * (X["town"] == "Bath") + np.cos(STEPS * 2.3)).to_numpy()
NEW_X = pd.DataFrame(
    {"size": [0.3, -0.8, 2.5, 9.0, 1e4], "town": ["Ayr", "Bath", "Cork", "Ayr", "?"]}
)
FITS = {
    "regressor": (TabularRegressor, Y, {}),
    "classifier": (TabularClassifier, np.where(Y > 106, "dear", "cheap"), {}),
    "forward": (TabularRegressor, Y, {"validation_split": TimeSeriesSplit(3)}),
}
NUMBERS, LEVELS = 3 * torch.arange(40.0).sin().view(20, 2), torch.arange(20).view(20, 1) % 3


class Kill(kt.callbacks.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise KeyboardInterrupt


def predictions(name, killed_at=None):
    kind, y, options = FITS["regressor" if name == "gap" else name]
    callbacks = [kt.callbacks.BackupAndRestore(name), Kill(killed_at)]
    estimator = kind(
        members=2, width=4, epochs=8, callbacks=callbacks, device="cpu", random_state=0, **options
    )
    train, new = (with_gap(one) if name == "gap" else one for one in (X, NEW_X))
    estimator.fit(train, y)
    return getattr(estimator, "predict_proba", estimator.predict)(new), estimator


def with_gap(table):
    return table.assign(double=(2 * table["size"]).mask(table.index == 1))


def network(**options):
    return TabularEnsemble(2, 1, n_levels=2, members=2, width=4, **options)


@contextmanager
def writing(archive_path, names):
    """Leave the fits unfinished in an empty folder, and archive it with the yielded results."""
    from tests.released.write import empty_folder, folder_content

    with empty_folder():
        results = {name: predictions(name)[0] for name in names}
        for name in names:
            with suppress(KeyboardInterrupt):
                predictions(name, killed_at=3)
        yield results
        np.savez("results.npz", **results)
        with zipfile.ZipFile(archive_path, "x") as archive:
            for path, content in folder_content(".").items():
                archive.writestr(zipfile.ZipInfo(path[2:]), content, zipfile.ZIP_DEFLATED, 9)


def main():
    with writing(GAP_ARCHIVE, ["gap"]):
        pass
    with writing(ARCHIVE, FITS) as results:
        model = TabularModel(network(), "cpu")
        model.module.adapt(NUMBERS / 3)
        for parameter in model.module.parameters():
            torch.nn.init.normal_(parameter)
        model.save_weights("network.weights.h5")
        model.save_weights("network.pt")
        results["network"] = model.module.eval()(NUMBERS, LEVELS).detach().numpy()


if __name__ == "__main__":
    main()
