"""A report's numbers, held to scikit-learn's and to plain torch's."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

import kerastorch as kt
from kerastorch import preprocessing as prep

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 3)).astype(np.float32)
Y = (X + RANDOM.normal(size=X.shape)).argmax(1)
TAGS = (X + RANDOM.normal(size=X.shape) > 0.4).astype(np.float32)
VALUES = (X + RANDOM.normal(size=X.shape)).astype(np.float32)
WEIGHTS = RANDOM.integers(0, 4, 90) / 2
GROUPS = RANDOM.choice(["a", "b", "c"], 90)
each_weighting = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])


class Same(nn.Module):
    """Its output is its input, so that the references need no model."""

    def __init__(self, arrange=None):
        super().__init__()
        self.scale, self.arrange = nn.Parameter(torch.ones(())), arrange

    def forward(self, x):
        return x * self.scale if self.arrange is None else self.arrange(x * self.scale)


def compiled(loss, *metrics, module=None, kind=kt.Model, **options):
    model = kind(module or Same())
    model.compile("sgd", loss, list(metrics), **options)
    return model


def close(actual, expected, **options):
    np.testing.assert_allclose(np.asarray(actual, float), expected, 2e-5, 2e-6, **options)


def cross_entropies(logits=X, labels=Y, **options):
    arguments = torch.as_tensor(logits), torch.as_tensor(labels)
    return F.cross_entropy(*arguments, reduction="none", **options).numpy()


@each_weighting
def test_a_classifiers_frames_equal_scikit_learns(weights):
    model = compiled("cross_entropy", "accuracy", weighted_metrics=["f1", "auc"])
    report = model.report(X, Y, by=GROUPS, sample_weight=weights, batch_size=32, verbose=0)

    assert report.scores == model.evaluate(X, Y, 32, 0, weights, return_dict=True)
    said, chances, weighing = X.argmax(1), softmax(X, 1), {"sample_weight": weights}
    expected = metrics.precision_recall_fscore_support(Y, said, **weighing)
    close(report.per_class[["precision", "recall", "f1", "support"]].T, expected)
    truth = np.eye(3)[Y]
    close(report.per_class["auc"], metrics.roc_auc_score(truth, chances, average=None, **weighing))
    areas = metrics.average_precision_score(truth, chances, average=None, **weighing)
    close(report.per_class["average_precision"], areas)
    close(report.samples[["target", "prediction", "confidence"]].T, [Y, said, chances.max(1)])
    close(report.samples["loss"], cross_entropies())
    for group, row in report.slices.iterrows():
        own = group == GROUPS
        part = np.ones(own.sum()) if weights is None else weights[own]
        f1 = metrics.f1_score(Y[own], said[own], average="macro", sample_weight=part)
        auc = metrics.roc_auc_score(truth[own], chances[own], sample_weight=part)
        loss, accuracy = (cross_entropies()[own] * part).mean(), (said == Y)[own].mean()
        close(row, [own.sum(), loss, accuracy, f1, auc])
    assert list(report.slices.index) == ["a", "b", "c"]


@each_weighting
def test_a_multi_label_report_equals_scikit_learns(weights):
    frame = pd.DataFrame(TAGS, columns=["sea", "sky", "sun"])
    report = compiled("bce").report(X, frame, sample_weight=weights, verbose=0)

    expected = metrics.precision_recall_fscore_support(TAGS, X > 0, sample_weight=weights)
    close(report.per_class[["precision", "recall", "f1", "support"]].T, expected)
    assert list(report.per_class.index) == list(report.best_threshold().index) == list(frame)
    assert list(report.samples["target"]) == [tuple(frame.columns[row > 0]) for row in TAGS]
    losses = F.binary_cross_entropy_with_logits(*map(torch.tensor, (X, TAGS)), reduction="none")
    close(report.samples["loss"], losses.mean(1))


@each_weighting
def test_a_regressions_slices_equal_scikit_learns(weights):
    model = compiled("huber", weighted_metrics=["mae", "r2", metrics.mean_squared_error])
    by = {"group": GROUPS, "sign": X[:, 1] > 0}
    report = model.report(X[:, :1], VALUES[:, 0], by=by, sample_weight=weights, verbose=0)

    close(report.samples[["target", "prediction"]].T, [VALUES[:, 0], X[:, 0]])
    functions = metrics.mean_absolute_error, metrics.r2_score, metrics.mean_squared_error
    for (group, sign), row in report.slices.iterrows():
        own = (group == GROUPS) & (by["sign"] == sign)
        part = None if weights is None else weights[own]
        close(row[2:], [one(VALUES[own, 0], X[own, 0], sample_weight=part) for one in functions])
    assert len(report.slices) == 6
    with pytest.raises(ValueError, match="no classes"):
        _ = report.per_class


@pytest.mark.cpu_only
@each_weighting
@pytest.mark.parametrize(
    ("metric", "function"),
    [
        ("f1", metrics.f1_score),
        ("mcc", metrics.matthews_corrcoef),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        (metrics.accuracy_score, metrics.accuracy_score),
    ],
)
def test_no_threshold_beats_the_best(weights, metric, function):
    logits, y, weights = (
        X[:40, :1].round(1),
        TAGS[:40, 0],
        None if weights is None else weights[:40],
    )
    report = compiled("bce").report(logits, y, sample_weight=weights, verbose=0)

    def score(threshold):
        return function(y, expit(logits[:, 0]) > threshold, sample_weight=weights)

    close(score(report.best_threshold(metric)), max(map(score, np.unique(expit(logits))[:-1])))


def mean_error(y_true, y_pred):
    return (y_true - y_pred).abs().mean()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0])
ERRORS = np.abs(VALUES - X)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        (
            lambda: nn.CrossEntropyLoss(CLASS_WEIGHTS.clone()),
            Y,
            cross_entropies(weight=CLASS_WEIGHTS),
        ),
        (lambda: "cross_entropy", np.eye(3)[Y], cross_entropies()),
        (lambda: nn.L1Loss(reduction="sum"), VALUES, ERRORS.sum(1)),
        (lambda: kt.losses.MeanAbsoluteError("mean_with_sample_weight"), VALUES, ERRORS.mean(1)),
        (
            lambda: kt.losses.Sum("mae", "mse", weights=[1, 2]),
            VALUES,
            (ERRORS + 2 * ERRORS**2).mean(1),
        ),
        (lambda: mean_error, VALUES, ERRORS.mean(1)),
        (lambda: lambda logits, target: F.cross_entropy(logits, target), Y, cross_entropies()),
    ],
)
def test_each_rows_loss_is_what_it_would_have_alone(loss, y, expected):
    model = compiled(loss())
    with torch.inference_mode():
        report = model.report(X, y, by=GROUPS, batch_size=32, verbose=0)

    close(report.samples["loss"], expected)
    assert list(report.worst(5).index) == list(np.argsort(-expected)[:5])
    close(report.slices["loss"]["b"], model.evaluate(X[GROUPS == "b"], y[GROUPS == "b"], verbose=0))


def test_rows_with_no_target_or_no_weight_are_not_among_the_worst_and_nan_is_first():
    order, x, y, weights = np.argsort(-cross_entropies()), X.copy(), Y.copy(), np.ones(90)
    y[order[0]], weights[order[1]], x[order[-1]] = -100, 0, np.nan
    model = compiled("cross_entropy")
    report = model.report(x, y, sample_weight=weights, verbose=0, check_finite=False)

    assert list(report.worst(90).index) == [order[-1], *order[2:-1]]
    assert report.per_class["support"].sum() == 88
    assert pd.isna(report.samples["target"][order[0]])


def test_missing_targets_are_left_out_entry_by_entry():
    y = np.where(RANDOM.random(VALUES.shape) < 0.3, np.nan, VALUES)
    y[:, 0] = VALUES[:, 0]
    model = compiled("mae", "rmse", ignore_index=float("nan"))
    report = model.report(X, y, by=GROUPS, verbose=0)

    close(report.samples["loss"], np.nanmean(np.abs(y - X), 1))
    errors = (y - X)[GROUPS == "a"]
    close(report.slices.loc["a"][1:], [np.nanmean(np.abs(errors)), np.nanmean(errors**2) ** 0.5])


def test_a_frames_index_and_columns_name_the_rows_and_the_groups():
    frame = pd.DataFrame(X, [f"id{row}" for row in range(90)], ["a", "b", "c"])
    groups = pd.Series(GROUPS, frame.index, name="site").where(GROUPS != "c")
    model = compiled("cross_entropy", "accuracy")
    report = model.report(frame, Y, by=groups[::-1], verbose=0)

    row = cross_entropies().argmax()
    assert report.worst(1)["input"].to_dict() == {f"id{row}": frame.iloc[row].to_dict()}
    assert list(report.slices["rows"]) == [(one == GROUPS).sum() for one in "abc"]
    close(report.slices["accuracy"], [(X.argmax(1) == Y)[one == GROUPS].mean() for one in "abc"])
    shuffled = pd.DataFrame(X).sample(60, random_state=0)
    part = model.report(shuffled, Y[shuffled.index], by=pd.Series(GROUPS), verbose=0)
    assert list(part.samples["by"]) == list(GROUPS[shuffled.index])
    by_name = model.report(frame.assign(c=np.sign(frame["c"])), Y, by="c", verbose=0)
    assert by_name.slices["rows"].to_dict() == {-1: (X[:, 2] < 0).sum(), 1: (X[:, 2] > 0).sum()}
    with pytest.raises(ValueError, match="by has 89 values, but the data has 90"):
        model.report(X, Y, by=GROUPS[1:], verbose=0)


@pytest.mark.parametrize("rows", [range(90), [70, 3, 41, 8, 55, 9, 10]], ids=["all", "some"])
def test_a_shuffled_loaders_rows_keep_their_places_in_the_dataset(rows):
    data, rows = TensorDataset(torch.tensor(X), torch.tensor(Y)), list(rows)
    order = {"shuffle": True} if len(rows) == 90 else {"sampler": SubsetRandomSampler(rows)}
    loader = DataLoader(data, 4, drop_last=True, **order)
    report = compiled("cross_entropy").report(loader, by=GROUPS, verbose=0, max_inputs=3)

    assert list(report.samples.index) == rows
    assert list(report.samples["by"]) == list(GROUPS[rows])
    close(report.samples["loss"], cross_entropies()[rows])
    worst = report.worst(4)
    close(list(worst["input"][:3]), X[worst.index[:3]])
    assert worst["input"].iloc[3] is None


def test_a_report_holds_neither_the_inputs_nor_the_module():
    batches = []

    def stream():
        for x, y in zip(torch.tensor(X).split(10), torch.tensor(Y).split(10), strict=True):
            batches.append(weakref.ref((x := x.clone()).untyped_storage()))
            yield x, y

    model, x = compiled("cross_entropy", "auc"), X.copy()
    reports = [model.report(stream(), verbose=0), model.report(x, Y, verbose=0)]
    held = [*batches, weakref.ref(x), weakref.ref(model.module)]
    del model, x
    gc.collect()
    assert [one() for one in held] == [None] * 11
    assert reports[0].interval("auc", resamples=5) == reports[1].interval("auc", resamples=5)


def test_several_outputs_each_have_their_columns():
    module = Same(lambda x: {"kind": x, "size": x[:, :1], "ok": x[:, 1]})
    model = kt.Model(module)
    losses = {"kind": "cross_entropy", "size": "mse", "ok": "bce"}
    model.compile("sgd", losses, {"kind": "accuracy", "size": "mae"}, loss_weights={"size": 0.5})
    y = {"kind": Y, "size": VALUES[:, 0], "ok": TAGS[:, 1]}
    report = model.report(X, y, by=GROUPS, verbose=0)

    samples, own = report.samples, GROUPS == "c"
    close(samples["loss"], cross_entropies() + ERRORS[:, 0] ** 2 / 2 + samples["ok_loss"])
    expected = model.evaluate(
        X[own], {k: v[own] for k, v in y.items()}, verbose=0, return_dict=True
    )
    assert dict(report.slices.loc["c"]) == pytest.approx({"rows": own.sum(), **expected}, 1e-5)
    close(report.per_class.loc["kind", "f1"], metrics.f1_score(Y, X.argmax(1), average=None))
    assert 0 < report.best_threshold() < 1
    low, high = report.interval("ok_auc", resamples=30)
    assert low < metrics.roc_auc_score(TAGS[:, 1], X[:, 1]) < high


class Pairs(Dataset):
    def __init__(self, *columns):
        self.rows = list(zip(*columns, strict=True))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Lengths(prep.Preprocessor):
    takes = "arrays"

    def transform(self, rows):
        return torch.tensor([[float(len(word)) for word in row.split()] for row in rows])


@pytest.mark.parametrize("is_loader", [False, True])
def test_the_worst_rows_show_raw_sentences_and_class_names(is_loader):
    sentences, labels = ["so good", "awful film", "a delight", "terrible it"], ["pos", "neg"] * 2
    labels[3] = "pos"
    model = kt.Model(
        Same(), preprocessor=Lengths(), target_preprocessor=prep.Labels().adapt(labels)
    )
    model.compile("sgd", "cross_entropy")
    data = [DataLoader(Pairs(sentences, labels), 2, True)] if is_loader else [sentences, labels]
    report = model.report(*data, verbose=0)

    worst = report.worst(1)[["input", "target", "prediction"]]
    assert worst.T.to_dict("list") == {3: ["terrible it", "pos", "neg"]}
    assert report.per_class["support"].to_dict() == {"neg": 1, "pos": 3}


@pytest.mark.parametrize("loss", ["mse", "mape"])
def test_a_standardized_target_is_reported_in_its_own_units(loss):
    y = 5000 + 300 * VALUES[:, :1].astype(float)
    model = kt.Model(Same(), target_preprocessor=prep.Standardize().adapt(y))
    model.compile("sgd", loss, ["mae"])
    report = model.report(X[:, :1], y, by=GROUPS, verbose=0)

    said = model.predict(X[:, :1], verbose=0)
    close(report.samples[["target", "prediction"]], np.c_[y, said])
    close(report.samples["loss"].mean(), report.scores["loss"])
    own = GROUPS == "a"
    close(report.slices.loc["a"][1:], model.evaluate(X[own, :1], y[own], verbose=0))


def test_a_gaussian_outputs_prediction_is_its_mean():
    model = compiled(nn.GaussianNLLLoss(), module=Same(lambda x: (x[:, 0], x[:, 1].exp())))
    report, own = model.report(X, VALUES[:, 0], by=GROUPS, verbose=0), GROUPS == "a"

    close(report.samples["prediction"], X[:, 0])
    close(report.samples["loss"], (X[:, 1] + ERRORS[:, 0] ** 2 / np.exp(X[:, 1])) / 2)
    close(report.slices["loss"]["a"], model.evaluate(X[own], VALUES[own, 0], verbose=0))


def test_a_modules_own_loss_and_a_penalty_still_have_slices():
    class Classifier(Same):
        def forward(self, x, labels=None):
            return {"loss": F.cross_entropy(x * self.scale, labels), "logits": x * self.scale}

    linear = nn.Linear(3, 3)
    penalized = compiled("cross_entropy", module=linear, regularizers={"weight": "l1"})
    for model in (compiled(None, "accuracy", module=Classifier()), penalized):
        report, own = model.report(X, Y, by=GROUPS, verbose=0), GROUPS == "a"
        close(report.slices.loc["a"][1:], model.evaluate(X[own], Y[own], verbose=0))


def test_what_cannot_be_computed_again_gets_no_interval():
    class Doubled(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    report = compiled("cross_entropy", "accuracy", kind=Doubled).report(X, Y, by=GROUPS, verbose=0)
    assert list(report.slices) == ["rows", "accuracy"]
    with pytest.raises(ValueError, match="'loss' cannot be computed again"):
        report.interval("loss")
    with pytest.raises(ValueError, match="no score named 'acuracy'.*'accuracy'"):
        report.interval("acuracy")


def test_a_class_for_each_token_is_refused():
    with pytest.raises(ValueError, match="For tokens, masks and boxes"):
        compiled("cross_entropy").report(X.reshape(18, 5, 3), Y.reshape(18, 5), verbose=0)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_95_percent_intervals_cover_the_truth_about_as_often():
    random, hits = np.random.default_rng(1), []
    model = compiled("bce", weighted_metrics=["accuracy"])

    def draw(count):
        logits = random.normal(0, 1.5, count).astype(np.float32)
        return logits, random.random(count) < expit(logits), 1 + (logits > 1) + random.random(count)

    logits, y, weights = draw(2_000_000)
    truth = {"accuracy": np.average((logits > 0) == y, weights=weights)}
    truth["loss"] = (np.logaddexp(0, np.where(y, -logits, logits)) * weights).mean()
    for _ in range(200):
        logits, y, weights = draw(300)
        report = model.report(logits, y, sample_weight=weights, batch_size=300, verbose=0)
        ends = {name: report.interval(name, resamples=39) for name in truth}
        hits.append([low <= truth[name] <= high for name, (low, high) in ends.items()])
    assert all(0.92 <= share <= 0.98 for share in np.mean(hits, 0)), np.mean(hits, 0)


@pytest.mark.parametrize("is_loader", [False, True])
@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (lambda rows: sorted(rows, key=lambda row: float(row[0][0])), "changes the order"),
        (lambda rows: [row for row in rows if row[0][0] > -1], "fewer rows"),
    ],
)
def test_a_collator_that_moves_or_drops_rows_is_refused(arrange, words, is_loader):
    data = TensorDataset(torch.tensor(X), torch.tensor(Y))
    options = {"collate_fn": lambda rows: default_collate(arrange(rows))}
    data, options = (DataLoader(data, 16, **options), None) if is_loader else (data, options)
    with pytest.raises(ValueError, match=words):
        compiled("cross_entropy").report(data, loader_options=options, verbose=0)


def test_a_collator_may_take_its_samples_apart_add_noise_and_put_the_steps_first():
    def collate(rows):
        y = torch.tensor([row.pop("y") for row in rows])
        x = torch.stack([row["x"] for row in rows])
        return x + torch.randn(2, *x.shape), y

    model = compiled("cross_entropy", module=Same(lambda x: x.mean(0)))
    found = []
    for call in (model.report, model.evaluate):
        torch.manual_seed(0)
        rows = [{"x": torch.tensor(x), "y": y} for x, y in zip(X, Y, strict=True)]
        found.append(call(DataLoader(rows, 16, collate_fn=collate), verbose=0))
    assert found[0].samples["target"].tolist() == Y.tolist()
    close(found[0].scores["loss"], found[1])


@pytest.mark.parametrize("loss", ["bce", "cross_entropy"])
def test_each_classs_auc_ranks_logits_whose_probabilities_round_to_one(loss):
    logits, y = X[:, :1] + 50, TAGS[:, 0].astype(int)
    x = logits if loss == "bce" else np.c_[0 * logits, logits]
    found = compiled(loss).report(x, y, verbose=0).per_class["auc"]
    close(found, [metrics.roc_auc_score(y, logits)] * 2)
