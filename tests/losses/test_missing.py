"""Targets of NaN, under `ignore_index=nan` or a weight of 0."""

import copy
import pickle
from functools import partial

import h5py
import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch import losses, metrics

NAN = float("nan")
POSITIVE = torch.tensor([1.0, 2.0, 5.0])


def data(kind="numbers", columns=3):
    """The second batch of 4 has no target at all, and -100 is a value like any other."""
    x = torch.randn(30, 4)
    y = (torch.rand(30, columns) > 0.5).float() if kind == "flags" else torch.rand(30, columns) + 1
    if kind == "signed":
        y[0, 0] = -100
    missing = torch.rand(30, columns) < 0.3
    missing[0], missing[4:8] = False, True
    return x, y.masked_fill(missing, NAN)


def compiled(module, loss, *arguments, **options):
    model = kt.Model(copy.deepcopy(module))
    model.compile("sgd", loss, *arguments, **{"learning_rate": 0.1, "ignore_index": NAN} | options)
    return model


def assert_one_update(model, module, x, y, loss_of, **options):
    """An epoch of accumulated batches must be one step on `loss_of(output)`."""
    module = copy.deepcopy(module)
    (loss := loss_of(module(x))).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    history = model.fit(x, y, 4, shuffle=False, verbose=0, **options)
    assert history.history["loss"] == pytest.approx([loss.item()], rel=1e-4)
    torch.testing.assert_close(model.module.state_dict(), module.state_dict(), check_device=False)


def squared(y_true, y_pred):
    return (y_true - y_pred) ** 2


def by_column(y_true, y_pred):
    return squared(y_true, y_pred) * POSITIVE.to(y_pred.device)


class Squared(losses.Loss):
    def call(self, y_true, y_pred):
        return squared(y_true, y_pred).mean(-1)


bce = partial(F.binary_cross_entropy_with_logits, reduction="none")
ENTRIES = {
    "mse": ("mse", "signed", squared),
    "huber": (losses.Huber(0.5), "signed", partial(F.huber_loss, reduction="none", delta=0.5)),
    "mape": ("mape", "numbers", lambda y, p: 100 * (y - p).abs() / y),
    "poisson": ("poisson", "numbers", lambda y, p: p.exp() - y * p),
    "quantile": (losses.Quantile(0.9), "numbers", lambda y, p: (y - p) * (0.9 - (y < p).float())),
    "bce": ("bce", "flags", lambda y, p: bce(p, y)),
    "hinge": ("hinge", "flags", lambda y, p: (1 - (2 * y - 1) * p).relu()),
    "sum": (losses.Sum("bce", "mse"), "flags", lambda y, p: bce(p, y) + (p.sigmoid() - y) ** 2),
    "torch": (nn.MSELoss(), "signed", squared),
    "pos_weight": (
        nn.BCEWithLogitsLoss(pos_weight=POSITIVE),
        "flags",
        lambda y, p: bce(p, y, pos_weight=POSITIVE),
    ),
    "one number": (lambda y_true, y_pred: squared(y_true, y_pred).mean(), "numbers", squared),
    "one a row": (Squared(), "numbers", squared),
    "by column": (by_column, "numbers", by_column),
}


@pytest.mark.parametrize(("loss", "kind", "entries"), ENTRIES.values(), ids=ENTRIES)
def test_accumulated_batches_give_the_gradient_of_the_mean_over_known_entries(loss, kind, entries):
    (x, y), module = data(kind), nn.Linear(4, 3)
    model = compiled(module, copy.deepcopy(loss), gradient_accumulation_steps=8)
    assert_one_update(
        model, module, x, y, lambda out: entries(y.nan_to_num(1), out)[~y.isnan()].mean()
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "focal", nn.CrossEntropyLoss()], ids=str)
@pytest.mark.parametrize("one_hot", [False, True])
def test_rows_without_a_class_score_as_if_they_were_not_there(loss, one_hot):
    x, labels = torch.randn(30, 4), torch.arange(30) % 3
    y, known = (F.one_hot(labels) if one_hot else labels).float(), torch.rand(30) < 0.7
    y[~known] = NAN
    scores = ["accuracy", "f1", "auc", reference.balanced_accuracy_score]
    model = compiled(
        nn.Linear(4, 3),
        losses.Focal(task="categorical") if loss == "focal" else loss,
        [*scores, torchmetrics.Accuracy("multiclass", num_classes=3)],
    )
    model.fit(x, y, 4, class_weight="balanced", validation_split=0.2, verbose=0)
    expected = model.evaluate(x[known], labels[known], verbose=0)
    assert model.evaluate(x, y, 4, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_each_output_counts_its_own_targets():
    class Two(nn.Linear):
        def forward(self, x):
            return dict(zip("ab", super().forward(x).split([3, 1], 1), strict=True))

    (x, a), (_, b), module = data(), data("flags", 1), Two(4, 4)
    loss = {"a": "mse", "b": "bce"}
    model = compiled(module, loss, gradient_accumulation_steps=8)

    def both(out):
        first = F.mse_loss(out["a"][~a.isnan()], a[~a.isnan()])
        return first + bce(out["b"][~b.isnan()], b[~b.isnan()]).mean()

    assert_one_update(model, module, x, {"a": a, "b": b}, both)
    with pytest.raises(ValueError, match=r"y\['b'\] holds NaN"):
        compiled(module, loss, ignore_index={"a": NAN}).fit(x, {"a": a, "b": b})


class Worst(metrics.Metric):
    def reset_state(self):
        self.worst = 0.0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst = max(self.worst, (y_true - y_pred).abs().max().item())

    def result(self):
        return self.worst


def pooled(score):
    return lambda y, p: score(y[~np.isnan(y)], p[~np.isnan(y)])


def averaged(score):
    return lambda y, p: np.mean([pooled(score)(*pair) for pair in zip(y.T, p.T, strict=True)])


def by_row(score, least):
    def mean(y, p):
        rows = np.flatnonzero((~np.isnan(y)).sum(1) >= least)
        return np.mean([pooled(score)(y[row], p[row]) for row in rows])

    return mean


def assert_scores(kind, loss, pairs, columns=3):
    x, y = data(kind, columns)
    model = compiled(nn.Linear(4, columns), loss, [metric for metric, _ in pairs])
    expected = [score(y.numpy(), model.predict(x, verbose=0)) for _, score in pairs]
    assert model.evaluate(x, y, 4, verbose=0)[1:] == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_regression_metrics_match_scikit_learn_on_the_known_entries():
    mse, mae = pooled(reference.mean_squared_error), pooled(reference.mean_absolute_error)
    pairs = [
        ("mae", mae),
        ("rmse", pooled(reference.root_mean_squared_error)),
        ("r2", averaged(reference.r2_score)),
        ("log_cosh", pooled(lambda y, p: np.logaddexp(y - p, p - y).mean() - np.log(2))),
        ("cosine_similarity", by_row(lambda y, p: y @ p / np.sqrt((y @ y) * (p @ p)), 1)),
        (metrics.PearsonCorrelation(), by_row(lambda y, p: np.corrcoef(y, p)[0, 1], 2)),
        (reference.median_absolute_error, averaged(reference.median_absolute_error)),
        (torchmetrics.MeanSquaredError(), mse),
        (nn.L1Loss(), mae),
        (squared, mse),
        (Worst(), pooled(reference.max_error)),
    ]
    assert_scores("signed", "mse", pairs)
    spearman = pooled(lambda y, p: scipy.stats.spearmanr(y, p).statistic)
    pairs = [
        (scipy.stats.spearmanr, spearman),
        (torchmetrics.R2Score(), pooled(reference.r2_score)),
    ]
    assert_scores("numbers", "mse", pairs, columns=1)


def test_multi_label_metrics_match_scikit_learn_on_the_known_entries():
    def cut(score):
        return lambda y, p: score(y, p > 0)

    auc, f1 = averaged(reference.roc_auc_score), averaged(cut(reference.f1_score))
    pairs = [
        ("accuracy", pooled(cut(reference.accuracy_score))),
        ("auc", auc),
        ("f1", f1),
        (metrics.TruePositives(), pooled(lambda y, p: (y * (p > 0)).sum())),
        (metrics.MeanIoU(2), pooled(cut(partial(reference.jaccard_score, average="macro")))),
        (reference.roc_auc_score, auc),
        (torchmetrics.F1Score("multilabel", num_labels=3, average="macro"), f1),
        (torchmetrics.Recall("binary"), pooled(cut(reference.recall_score))),
    ]
    assert_scores("flags", "bce", pairs)


def test_r2_leaves_out_a_column_that_has_no_target():
    x, y = data()
    y[:, 2] = NAN
    model = compiled(nn.Linear(4, 3), "mse", ["r2"])
    expected = averaged(reference.r2_score)(y.numpy()[:, :2], model.predict(x, verbose=0)[:, :2])
    assert model.evaluate(x, y, verbose=0)[1] == pytest.approx(expected, rel=1e-5)


def test_what_needs_whole_rows_gets_those_and_refuses_a_part_of_one():
    def distance(y_true, y_pred):
        return (y_true - y_pred).norm(dim=1).mean()

    (x, partly), module = data(), nn.Linear(4, 3)
    y = partly.masked_fill(partly.isnan().any(1, keepdim=True), NAN)
    rows, model = ~y.isnan().any(1), compiled(module, distance, gradient_accumulation_steps=8)
    assert_one_update(model, module, x, y, lambda out: distance(y[rows], out[rows]))
    for loss, metric in [(distance, None), ("mse", distance), ("mse", torchmetrics.R2Score())]:
        with pytest.raises(ValueError, match="scores a row's targets together"):
            compiled(module, loss, metric).fit(x, partly, verbose=0)


def sources(x, y, weight, folder):
    yield (x, y), {"sample_weight": weight}
    yield (DataLoader(TensorDataset(x, y, weight), 32),), {}
    with h5py.File(folder / "y.h5", "w") as file:
        yield (x, file.create_dataset("y", data=y.numpy())), {"sample_weight": weight}


def test_only_the_targets_may_be_missing_and_none_may_be_infinite(tmp_path):
    (x, y), model, ones = data(), compiled(nn.Linear(4, 3), "mse"), torch.ones(30)
    expected = model.evaluate(x, y, verbose=0)
    for given, options in sources(x, y, ones, tmp_path):
        assert model.evaluate(*given, **options, verbose=0) == pytest.approx(expected)
    for bad_x, bad_y in [(x.where(x < 1, NAN), y), (x, y.masked_fill(y > 1.9, torch.inf))]:
        for given, options in sources(bad_x, bad_y, ones, tmp_path):
            with pytest.raises(ValueError, match="holds NaN or infinity"):
                model.fit(*given, **options, verbose=0)
    with pytest.raises(ValueError, match=r"y holds NaN.*ignore_index=float\('nan'\)"):
        compiled(nn.Linear(4, 3), "mse", ignore_index=-100).fit(x, y)


@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize(("kind", "loss"), [("numbers", "mse"), ("flags", nn.BCEWithLogitsLoss())])
def test_a_nan_target_whose_weight_is_0_does_not_count(kind, loss, check_finite, tmp_path):
    (x, y), module = data(kind, 1), nn.Linear(4, 1)
    known = ~y.isnan()[:, 0]
    weight, options = known * torch.rand(30), {"verbose": 0, "check_finite": check_finite}
    expected = compiled(module, loss, ["mae", squared], ignore_index=-100)
    expected.fit(x, y.nan_to_num(1), sample_weight=weight, shuffle=False, verbose=0)
    scores = expected.evaluate(x[known], y[known], verbose=0)[1:]
    for given, more in sources(x, y, weight, tmp_path):
        model = compiled(module, loss, ["mae", squared], ignore_index=-100)
        model.fit(*given, **more, shuffle=False, **options)
        torch.testing.assert_close(model.module.state_dict(), expected.module.state_dict())
        assert model.evaluate(*given, **more, **options)[1:] == pytest.approx(scores, rel=1e-5)
    with pytest.raises(ValueError, match="y holds NaN"):
        model.fit(x, y, sample_weight=weight + 1)


def test_a_saved_or_pickled_model_still_leaves_them_out(tmp_path):
    (x, y), model = data(), compiled(nn.Linear(4, 3), nn.MSELoss(), ["r2"])
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.h5")
    for again in (kt.load_model(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert again.evaluate(x, y, verbose=0) == model.evaluate(x, y, verbose=0)


def test_the_loss_of_the_module_itself_cannot_leave_them_out():
    class Own(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.mse_loss(super().forward(x), labels)}

    with pytest.raises(ValueError, match="cannot reach the loss that the module computes"):
        compiled(Own(4, 3), None).fit(*data(), verbose=0)
