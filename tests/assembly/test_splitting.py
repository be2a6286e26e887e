"""`validation_split` holds out the last rows, or the last of each class if they are sorted."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_iris
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import kerastorch as kt
from kerastorch._base.stratifying import is_sorted_by_class
from kerastorch.sklearn import TorchClassifier
from tests.assembly import sorted_run
from tests.data.test_streams import Samples, pairs
from tests.support.plain import Echo, Then, assert_same_weights, assert_untouched, compiled, mlp

SORTED = np.repeat([0, 1, 2], [30, 20, 10])
LAST_FIFTHS = [*range(24, 30), *range(46, 50), 58, 59]
X = np.arange(60.0)[:, None]


def held_out(x, y=None, loss="cross_entropy", metrics=None, module=None, share=0.2, **options):
    """Return the numbers of the rows that were validated on. The others must be trained on."""
    module, seen = module or nn.Linear(1, 3), {True: [], False: []}

    def note(module, inputs, keywords):
        seen[module.training] += [*inputs, *keywords.values()][0][:, 0].long().tolist()

    module.register_forward_pre_hook(note, with_kwargs=True)
    model = compiled(module, "sgd", loss, metrics, learning_rate=0)
    model.fit(x, y, validation_split=share, verbose=0, **options)
    assert sorted(seen[True] + seen[False]) == [*range(len(seen[True] + seen[False]))]
    return seen[False]


def with_targets(x, y):
    data = Samples(pairs(x, y))
    data.targets = y.tolist()
    return data


FORMS = {
    "labels": lambda: held_out(X, SORTED),
    "falling": lambda: held_out(X, 2 - SORTED),
    "in no order of classes": lambda: held_out(X, (SORTED + 1) % 3),
    "one-hot": lambda: held_out(X, np.eye(3)[SORTED]),
    "one-hot flags": lambda: held_out(X, np.eye(3)[SORTED], "bce"),
    "frames": lambda: held_out(pd.DataFrame(X), pd.DataFrame({"kind": SORTED})),
    "a key": lambda: held_out({"input": X, "kind": SORTED}, "kind"),
    "tensors": lambda: held_out(TensorDataset(torch.tensor(X), torch.tensor(SORTED))),
    "targets": lambda: held_out(with_targets(X, SORTED)),
    "wrapped targets": lambda: held_out(
        Subset(with_targets(X[39::-1], SORTED[39::-1]), range(39, -1, -1))
        + with_targets(X[40:], SORTED[40:])
    ),
    "no targets": lambda: held_out(Samples(pairs(X, SORTED))),
    "a list": lambda: held_out([*pairs(X, SORTED)], loader_options={"collate_fn": default_collate}),
    "a function": lambda: held_out(
        X, SORTED, lambda y_pred, y_true: F.cross_entropy(y_pred, y_true)
    ),
    "a second output": lambda: held_out(
        X,
        {"size": np.ones((60, 3)), "kind": SORTED},
        {"size": "mse", "kind": "cross_entropy"},
        module=Then(nn.Linear(1, 3), lambda output: {"size": output, "kind": output}),
    ),
    "the module's loss": lambda: held_out({"x": X, "labels": SORTED}, None, None, module=OwnLoss()),
    "samples for the module's loss": lambda: held_out(
        Samples({"x": x, "labels": y} for x, y in pairs(X, SORTED)), None, None, module=OwnLoss()
    ),
}


class OwnLoss(nn.Linear):
    def __init__(self):
        super().__init__(1, 3)

    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("form", FORMS)
def test_sorted_rows_give_the_last_share_of_each_class(form):
    assert FORMS[form]() == LAST_FIFTHS


def test_two_classes_may_be_floats_and_a_class_of_one_row_is_trained_on():
    found = held_out(X, (SORTED > 0).astype(float), "bce", module=nn.Linear(1, 1))
    assert found == [*range(24, 30), *range(54, 60)]
    assert held_out(X[:10], [0] * 9 + [1]) == [7, 8]


@pytest.mark.parametrize(
    "y",
    [
        np.tile(np.repeat([0, 1, 2], 10), 2),  # Two sorted files, joined.
        np.r_[SORTED[:5], 2, SORTED[6:55], 0, SORTED[56:]],  # Two rows in the wrong place.
        np.r_[np.tile([0, 1], 24), [2] * 12],
    ],
)
def test_rows_that_are_nearly_sorted_are_validated_on_in_proportion(y):
    assert np.bincount(y[held_out(X, y)]) == pytest.approx(np.bincount(y) / 5, abs=0.9)


def test_iris_as_shipped_is_learnt_and_scored_on_every_class():
    model = compiled(mlp(), "adam", "cross_entropy", ["accuracy"], learning_rate=0.05)
    history = model.fit(*load_iris(return_X_y=True), epochs=20, validation_split=1 / 3, verbose=0)
    assert history.history["val_accuracy"][-1] > 0.85


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    ("y", "options"),
    [
        (np.arange(60) % 3, {}),
        (np.arange(60) // 4 % 3, {}),  # Runs in time, with each class on both sides.
        (np.r_[np.arange(59) % 2, 2], {}),
        (np.zeros(60, int), {}),
        (SORTED, {"loss": "mse", "module": Echo()}),
        (np.repeat([0, 1], [20, 40]), {"shuffle": False}),
        (np.r_[np.arange(48) % 2, [-100] * 6, [0] * 6], {"shuffle": False}),
        (np.r_[:20, [0, 1] * 19, 20, 21], {"shuffle": False, "module": nn.Linear(1, 22)}),
    ],
)
def test_other_rows_keep_the_plain_tail(y, options, as_dataset):
    data = [Samples(pairs(X, y))] if as_dataset else [X, y]
    assert held_out(*data, **options) == [*range(48, 60)]


def test_shuffled_rows_do_not_pass_for_sorted():
    random = np.random.default_rng(0)
    for _ in range(2000):
        rows, classes = random.integers(30, 300), random.integers(3, 30)
        y = random.choice(classes, rows, p=random.dirichlet(np.ones(classes)))
        assert not is_sorted_by_class(np.unique(y, return_inverse=True)[1], int(0.8 * rows))


@pytest.mark.parametrize("as_dataset", [False, True])
def test_rows_in_time_order_are_an_error_if_training_lacks_a_class(as_dataset):
    data = [Samples(pairs(X, SORTED))] if as_dataset else [X, SORTED]
    with pytest.raises(ValueError, match=r"classes \[2\].*never be trained on.*shuffle=True"):
        held_out(*data, shuffle=False)


def test_looking_at_a_datasets_labels_changes_no_random_number():
    class Noisy(Samples):
        def __init__(self, samples):
            super().__init__(samples)
            self.steps = [{"noise": np.random.default_rng(0)}]

        def __getitem__(self, index):
            x, y = self.samples[index]
            return x / 60 + self.steps[0]["noise"].random() + torch.rand(()).item(), y

    modules = []
    for splits in (True, False):
        kt.set_random_seed(0)
        data, model = (
            Noisy(pairs(X, np.arange(60) % 3)),
            compiled(nn.Linear(1, 3), "sgd", "cross_entropy"),
        )
        model.fit(
            data if splits else Subset(data, range(48)), validation_split=0.2 * splits, verbose=0
        )
        modules.append(model.module)
    assert_untouched(*modules)


def test_weights_go_along_with_their_rows():
    model, weight = compiled(Echo(), "sgd", "cross_entropy", learning_rate=0), np.arange(60.0)
    logs = model.fit(np.zeros((60, 3)), SORTED, None, 1, 0, None, 0.2, sample_weight=weight).history
    means = [np.delete(weight, LAST_FIFTHS).mean(), weight[LAST_FIFTHS].mean()]
    assert logs["loss"] + logs["val_loss"] == pytest.approx(np.log(3) * np.array(means))


def test_a_sampler_for_validation_cannot_reach_the_training_rows():
    with pytest.raises(ValueError, match="no sampler"):
        held_out(X, SORTED, validation_loader_options={"sampler": [0, 1]})


@pytest.mark.cpu_only
def test_the_run_of_an_older_backup_keeps_the_plain_tail_through_a_second_kill(tmp_path):
    x, y = sorted_run.X, sorted_run.Y
    plain = sorted_run.fit(tmp_path, x=x[:16], y=y[:16], validation_data=(x[16:], y[16:]))
    shutil.copy(Path(__file__).with_name("sorted_backup.h5"), tmp_path / "kerastorch-backup.h5")
    with pytest.raises(KeyboardInterrupt):
        sorted_run.fit(tmp_path, fatal_batch=6)
    resumed = sorted_run.fit(tmp_path)
    assert_same_weights(resumed.module, plain.module)
    assert resumed.history.history["val_loss"] == pytest.approx(plain.history.history["val_loss"])


@pytest.mark.cpu_only
def test_a_run_that_was_split_by_class_resumes_so(tmp_path):
    whole = sorted_run.fit(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        sorted_run.fit(tmp_path, fatal_batch=7)
    assert_untouched(sorted_run.fit(tmp_path).module, whole.module)


def test_an_estimator_splits_only_once():
    class Counting(nn.Linear):
        def forward(self, x):
            rows.append(len(x) * self.training)
            return super().forward(x)

    rows = []
    TorchClassifier(Counting(1, 3), epochs=1, validation_split=0.2).fit(X, SORTED)
    assert sum(rows) == 48
