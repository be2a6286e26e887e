"""`train_together`, held to the same calls outside it."""

import contextlib
import os
import random
import signal
import threading
import warnings
from typing import ClassVar

import numpy as np
import pytest
import torch
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn.base import clone
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import smacof
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import kerastorch as kt
from kerastorch._fast.stacked.stack import Stack
from kerastorch.sklearn import TabularClassifier, TorchClassifier, TorchRegressor, train_together
from tests.support.stacking import low_costs

X, Y = make_classification(62, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
CLOSE = {"rtol": 2e-3, "atol": 2e-5}


@pytest.fixture(autouse=True)
def stacks(monkeypatch, request):
    """How many fits each stack held. No test may leave a thread behind."""
    sizes, run, before = [], Stack.run, set(threading.enumerate())

    def counted(stack):
        run(stack)
        sizes.append(len(stack._shares))

    monkeypatch.setattr(Stack, "run", counted)
    with contextlib.nullcontext() if "real_costs" in request.fixturenames else low_costs():
        yield sizes
    assert set(threading.enumerate()) <= before


@pytest.fixture
def real_costs():
    """Leave it to the package's own estimate whether a stack pays."""


def small(module=None, cls=TorchClassifier, **params):
    width = {"module__width": 6} if module is None else {}
    return cls(module, **{"epochs": 3, "batch_size": 8, "random_state": 0, **width, **params})


def fit_each(estimators, x=X, y=Y):
    """Fit each on another number of rows, through joblib as scikit-learn's tools do."""
    fits = [delayed(clone(one).fit)(x[3 * i :], y[3 * i :]) for i, one in enumerate(estimators)]
    return Parallel()(fits)


def assert_as_alone(estimators, x=X, y=Y):
    with train_together():
        together = fit_each(estimators, x, y)
    for ours, alone in zip(together, fit_each(estimators, x, y), strict=True):
        for one in (
            ours,
            alone,
        ):  # It goes on as an ordinary estimator, from the optimizer's state.
            one.partial_fit(x, y)
        torch.testing.assert_close(ours.history_, alone.history_, **CLOSE)
        states = [one.model_.module.state_dict() for one in (ours, alone)]
        torch.testing.assert_close(*states, **CLOSE)


def normed(n_features, n_outputs):
    layers = nn.Linear(n_features, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(6, n_outputs))


class Tied(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(5, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.again = nn.Linear(4, 4)
        self.again.weight = self.twice.weight
        self.offset, self.activate = torch.randn(4), lambda x: (scale * x).tanh()
        self.first.bias.requires_grad = False

    def forward(self, x):
        return self.last(self.again(self.activate(self.twice(self.first(x) + self.offset))))


def reparametrized():
    return nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))


VARIED = {
    "rates and seeds": [
        small(learning_rate=r, random_state=i) for i, r in enumerate([0.1, 0, 0.01])
    ],
    "decay and betas": [
        small(optimizer="adamw", optimizer__weight_decay=decay, optimizer__betas=(beta, 0.9))
        for decay, beta in ((0, 0.5), (0.5, 0.9))
    ],
    "sgd": [
        small(
            optimizer="sgd",
            learning_rate=0.1,
            optimizer__momentum=momentum,
            optimizer__nesterov=True,
        )
        for momentum in (0.5, 0.9)
    ],
    "rmsprop": [small(optimizer="rmsprop", optimizer__centered=True)] * 2,
    "amsgrad, by pattern": [small(optimizer__amsgrad=True, learning_rate={"0.*": 0.1, "*": 0.01})]
    * 2,
    "clipping": [small(global_clipnorm=limit, clipvalue=0.05) for limit in (0.1, 10)],
    "schedules and epochs": [
        small(scheduler=kt.schedules.Noam(3), learning_rate=0.1, epochs=4),
        small(scheduler=torch.optim.lr_scheduler.ExponentialLR, scheduler__gamma=0.5, epochs=2),
        small(),
    ],
    "early stopping": [
        small(
            callbacks=[kt.callbacks.EarlyStopping(min_delta=delta, restore_best_weights=True)],
            validation_split=0.2,
        )
        for delta in (0, 9)
    ],
    "a batch hook": [small(callbacks=[kt.callbacks.WeightAveraging(decay=0.1)]), small()],
    "summed metrics": [small(metrics=["accuracy", "f1"], class_weight={0: w}) for w in (2, 5)],
    "a metric of all rows": [small(metrics=["auc"])] * 2,
    "batch norm": [small(normed, random_state=seed) for seed in (0, 1, 2)],
    "weight norm": [small(reparametrized, random_state=seed) for seed in (0, 1)],
    "tied, frozen and plain tensors": [small(Tied, random_state=seed) for seed in (0, 1)],
}


@pytest.mark.parametrize("name", VARIED)
def test_fits_that_differ_stack_and_each_comes_out_as_alone(name, stacks):
    assert_as_alone(VARIED[name])
    assert max(stacks) == len(VARIED[name])


@pytest.mark.parametrize(
    ("estimators", "largest"),
    [
        ([small(batch_size=2, epochs=1)] * 5, 5),
        ([small(batch_size=2, epochs=1)] * 3, 0),
        ([small(batch_size=32)] * 5, 0),
        ([small(batch_size=2, epochs=1, callbacks=[kt.callbacks.WeightAveraging()])] * 5, 0),
        pytest.param(
            [small(batch_size=2, epochs=1, module__width=20_000, module__depth=1, optimizer="sgd")]
            * 5,
            0,
            marks=pytest.mark.cpu_only,
        ),
    ],
    ids=["enough", "too few", "short epochs", "a batch hook", "large steps"],
)
@pytest.mark.usefixtures("real_costs")
def test_fits_stack_only_where_that_is_faster(estimators, largest, stacks):
    assert_as_alone(estimators)
    assert max(stacks, default=0) == largest


def test_fits_with_equal_settings_and_unequal_counts_of_steps_get_their_own_bias_correction(stacks):
    assert_as_alone([small(batch_size=3, learning_rate=0.05)] * 3)
    assert max(stacks) == 3


IDS = np.arange(len(Y) * 2).reshape(-1, 2) % 5


def embedded(**options):
    return nn.Sequential(nn.Embedding(5, 2, **options), nn.Flatten(), nn.Linear(4, 3))


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"padding_idx": -2, "max_norm": 1.0}])
def test_every_fit_leaves_its_padding_row_alone(options, stacks):
    assert_as_alone([small(lambda: embedded(**options), learning_rate=0.1)] * 3, IDS)
    assert max(stacks) == 3


class OneHot(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(10, 3)

    def forward(self, ids):
        return self.last(nn.functional.one_hot(ids, num_classes=5).flatten(1).float())


@pytest.mark.parametrize(("module", "wrong"), [(embedded, 5), (embedded, -1), (OneHot, 5)])
def test_an_id_out_of_range_fails_its_own_fit_and_touches_no_other(module, wrong):
    def history(ids):
        try:
            return small(module, shuffle=False, learning_rate=0.1).fit(ids, Y).history_["loss"]
        except (IndexError, RuntimeError, ValueError):
            return [-1.0]

    spoilt = IDS.copy()
    spoilt[30] = wrong
    calls = [delayed(history)(ids) for ids in (IDS, spoilt, IDS)]
    with pytest.warns(UserWarning, match="trained alone"), train_together():
        together = Parallel()(calls)
    assert [one == [-1.0] for one in together] == [False, True, False]
    torch.testing.assert_close(together, Parallel()(calls), **CLOSE)


def test_regressors_stack(stacks):
    assert_as_alone([small(cls=TorchRegressor, metrics=["r2"])] * 2, *make_regression(40, 3))
    assert set(stacks) == {2}


UNLIKE = {
    "widths": [small(module__width=width) for width in (4, 6)],
    "activations": [small(module__activation=name) for name in ("relu", "tanh")],
    "a number in a closure": [small(Tied, module__scale=scale) for scale in (1.0, 3.0)],
    "options of the loss": [small(loss=nn.CrossEntropyLoss(label_smoothing=s)) for s in (0.0, 0.5)],
    "metrics": [small(metrics=[kt.metrics.TopKAccuracy(k, name="top")]) for k in (1, 2)],
    "batch sizes": [small(batch_size=size) for size in (8, 9)],
}


@pytest.mark.parametrize("name", UNLIKE)
def test_fits_that_compute_otherwise_go_into_stacks_of_their_own(name, stacks):
    assert_as_alone(UNLIKE[name] * 2)
    assert set(stacks) == {2}


def test_a_grid_search_over_a_pipeline_gives_the_same_scores(stacks):
    pipeline = make_pipeline(StandardScaler(), small())
    grid = {"torchclassifier__learning_rate": [0.01, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="neg_log_loss")
    alone = clone(search).fit(X, Y)
    with train_together():
        search.fit(X, Y)
    assert set(stacks) == {6}
    scores = [one.cv_results_["mean_test_score"] for one in (search, alone)]
    np.testing.assert_allclose(*scores, **CLOSE)
    np.testing.assert_array_equal(search.predict_proba(X), alone.predict_proba(X))


def test_a_bagging_inside_cross_validation_is_one_stack(stacks):
    def mean_doubt(fitted, x, y):
        return (1 - fitted.predict_proba(x)[np.arange(len(y)), y]).mean()

    bagging = BaggingClassifier(small(batch_size=64), 3, n_jobs=-1, random_state=0)
    in_turn = clone(bagging).set_params(n_jobs=None)
    alone = cross_val_score(in_turn, X[:60], Y[:60], cv=2, scoring=mean_doubt)
    with train_together():
        together = cross_val_score(bagging, X[:60], Y[:60], cv=2, scoring=mean_doubt)
    np.testing.assert_allclose(together, alone, **CLOSE)
    assert set(stacks) == {6}


def test_folds_whose_encoded_widths_differ_stack_apart(stacks):
    codes = np.r_[7, 7, np.arange(60) % 3].reshape(-1, 1)  # Only the first fold's training lacks 7.
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), small())
    alone = cross_val_score(pipeline, codes, Y, cv=KFold(3), scoring="neg_log_loss")
    with train_together():
        together = cross_val_score(pipeline, codes, Y, cv=KFold(3), scoring="neg_log_loss")
    np.testing.assert_allclose(together, alone, **CLOSE)
    assert set(stacks) == {2}


def test_dropout_repeats_for_a_seed_and_differs_between_fits(stacks):
    def weights():
        fit = small(module__dropout=0.5, shuffle=False).fit
        with train_together():
            fitted = Parallel()(delayed(clone(fit.__self__).fit)(X, Y) for _ in range(2))
        return [one.model_.module[0].weight for one in fitted]

    first, second = weights(), weights()
    assert set(stacks) == {2}
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(*first)


def test_unseeded_fits_draw_their_seeds_as_they_would_in_turn_and_leave_the_same_state():
    def run():
        np.random.seed(3)
        before = torch.get_rng_state(), random.getstate()
        scores = cross_val_score(small(random_state=None), X, Y, cv=3, scoring="neg_log_loss")
        assert torch.equal(torch.get_rng_state(), before[0])
        assert random.getstate() == before[1]
        return [*scores, np.random.rand()]

    with train_together():
        together = run()
    np.testing.assert_allclose(together, run(), **CLOSE)


class Restless(nn.Linear):
    def __init__(self, habit):
        super().__init__(5, 3)
        self.habit, self.calls = habit, 0
        if habit == "hook":
            self.register_forward_hook(lambda _, __, output: 2 * output)
        if habit == "alias":
            self.listed = [self.bias]
        if habit == "spare":
            self.spare = nn.Parameter(torch.ones(1))

    def forward(self, x):
        self.calls += self.habit == "count"
        scale = 1 + self.calls / 9 + (random.random() if self.habit == "random" else 0)
        output = super().forward(-x if self.habit == "branch" and x.sum() > 0 else scale * x)
        if self.habit == "reverse" and output.requires_grad:
            output.register_hook(torch.neg)
        return output


class Annealed:
    calls = 0

    def __call__(self, output, y):
        self.calls += 1
        return nn.functional.cross_entropy(output, y, label_smoothing=1 / self.calls)


class PenalisedByRate(kt.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        penalty = sum(self.learning_rate * one.square().sum() for one in self.module.parameters())
        return super().compute_loss(x, y, y_pred, sample_weight) + penalty


class ReadsByName(kt.Model):
    """Its code names no attribute, and swallows any error."""

    def __init__(self, module, device, attribute):
        super().__init__(module, device)
        self.attribute = attribute

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        factor = 1
        with contextlib.suppress(Exception):
            found = getattr(self, self.attribute)
            factor += len(found.epoch if self.attribute == "history" else found.param_groups)
        return factor * super().compute_loss(x, y, y_pred, sample_weight)


class ReportsRate(kt.Model):
    def report(self):
        return self.learning_rate, self.history


def test_a_subclass_that_reads_its_rate_only_outside_the_step_stacks(stacks):
    assert_as_alone([small(model_class=ReportsRate, learning_rate=r) for r in (0.1, 0.01)])
    assert set(stacks) == {2}


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (small(Restless, module__habit="count"), "changes an attribute"),
        (small(Restless, module__habit="random"), "draws from Python's"),
        (small(Restless, module__habit="hook"), "has a hook"),
        (small(Restless, module__habit="branch"), "vmap cannot run"),
        (small(Restless, module__habit="spare"), "does not reach the loss"),
        (small(Restless, module__habit="alias"), "not through its layer"),
        (small(Restless, module__habit="reverse"), "reads a tensor's requires_grad"),
        (small(loss=Annealed(), from_logits=True), "the loss changes an attribute"),
        (small(model_class=PenalisedByRate), "reads learning_rate"),
        (small(model_class=ReadsByName, model_class__attribute="history"), "ReadsByName reads"),
        (small(model_class=ReadsByName, model_class__attribute="optimizer"), "ReadsByName reads"),
        (small(optimizer="nadam"), "not NAdam"),
        (small(gradient_accumulation_steps=2), "accumulate"),
    ],
)
def test_what_cannot_stack_trains_alone_with_one_warning(estimator, reason, stacks):
    with pytest.warns(kt.exceptions.PerformanceWarning, match=reason) as caught:
        assert_as_alone([estimator] * 3)
    assert (len(caught), stacks) == (1, [])


class Acts(kt.callbacks.Callback):
    epochs_seen: ClassVar[list[int]] = []

    def __init__(self, act=None):
        self.act = act

    def on_epoch_end(self, epoch, logs=None):
        Acts.epochs_seen.append(epoch)
        if epoch == 0 and self.act == "raise":
            raise KeyError("a fault of the user's")
        if epoch == 0 and self.act == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        if self.act == "stir":
            self.model.module.habit = "count"
        if self.act == "thaw":
            self.model.unfreeze() if epoch else self.model.freeze("0")


def test_a_fit_that_fails_or_diverges_gets_the_error_score_and_harms_no_other():
    grid = [{"callbacks__0__act": [None, "raise"]}, {"learning_rate": [1e300]}]
    search = GridSearchCV(small(callbacks=[Acts()]), grid, cv=2, error_score=-9, refit=False)
    with pytest.warns(FitFailedWarning), train_together():
        scores = search.fit(X, Y).cv_results_["mean_test_score"]
    assert scores.tolist() == [pytest.approx(cross_val_score(small(), X, Y, cv=2).mean()), -9, -9]


def test_a_callback_may_freeze_and_thaw_in_the_middle():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*taken more steps")
        assert_as_alone([small(callbacks=[Acts("thaw")], epochs=4)] * 2)


def test_a_module_that_turns_restless_in_the_middle_goes_on_alone(stacks):
    with pytest.warns(UserWarning, match="changes an attribute"):
        assert_as_alone([small(Restless, module__habit="", callbacks=[Acts("stir")])] * 2)
    assert stacks == [2]


def test_an_error_ends_the_search_and_its_threads():
    search = GridSearchCV(small(callbacks=[Acts()]), {"callbacks__0__act": ["raise", None]})
    with pytest.raises(KeyError, match="of the user's"), train_together():
        search.set_params(error_score="raise").fit(X, Y)


def test_ctrl_c_ends_every_fit_and_leaves_estimators_working():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    endless = small(callbacks=[Acts("interrupt")], epochs=10**6)
    try:
        with pytest.raises(KeyboardInterrupt), train_together():
            fit_each([small(epochs=10**6), endless, small(epochs=10**6)])
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert small().fit(X, Y).n_iter_ == 3


def test_a_search_past_the_memory_bound_goes_in_waves(stacks):
    with train_together(max_memory=30_000):
        together = cross_validate(small(), X, Y, cv=8, scoring="neg_log_loss")["test_score"]
    assert 1 < max(stacks) < 8
    alone = cross_val_score(small(), X, Y, cv=8, scoring="neg_log_loss")
    np.testing.assert_allclose(together, alone, **CLOSE)


@pytest.mark.parametrize("other", [LogisticRegression(), RandomForestClassifier(4, random_state=0)])
def test_other_libraries_estimators_work_inside_the_block(other):
    filters = warnings.filters[:]
    with train_together():
        inside = cross_val_score(other, X, Y, cv=2)
    assert inside.tolist() == cross_val_score(other, X, Y, cv=2).tolist()
    assert warnings.filters == filters


def test_other_libraries_count_the_workers_that_they_would_outside_the_block():
    def run():
        points = smacof(abs(X[:6, :1] - X[:6, 0]), n_init=2, random_state=0, max_iter=2, eps=0.1)
        return [effective_n_jobs(n) for n in (None, 2)], points[0].tolist()

    with train_together():
        inside = run()
    assert inside == run()


def test_tasks_run_under_the_callers_settings():
    def settings():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), np.geterr()["divide"]

    with train_together(), torch.no_grad(), torch.autocast("cpu"), np.errstate(divide="raise"):
        seen = Parallel()(delayed(settings)() for _ in range(2))
    has_context = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
    assert seen == [(False, True, "raise" if has_context else "warn")] * 2


def test_fits_under_autocast_train_alone(stacks):
    with pytest.warns(UserWarning, match="mixed precision"), torch.autocast("cpu"):
        assert_as_alone([small(normed, device="cpu")] * 2)
    assert not stacks


@pytest.mark.parametrize("table", [X, np.c_[X.astype(object), np.array(["a", "b", "c"])[Y]]])
def test_tabular_estimators_train_one_by_one(table, stacks, real_costs):
    net = TabularClassifier(epochs=2, members=2, width=4, random_state=0)
    search = GridSearchCV(net, {"learning_rate": [0.01, 0.1]}, cv=2, scoring="neg_log_loss")
    alone = clone(search.set_params(refit=False)).fit(table, Y).cv_results_["mean_test_score"]
    with train_together():
        together = search.fit(table, Y).cv_results_["mean_test_score"]
    np.testing.assert_allclose(together, alone, **CLOSE)
    assert not stacks


class BatchLosses(kt.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["last_batch"] = self.fit_state.batch_loss


def test_the_latest_batchs_loss_is_that_of_the_fit_alone(stacks):
    assert_as_alone([small(batch_size=3, callbacks=[BatchLosses()])] * 2, X[:48], Y[:48])
    assert 2 in stacks


def test_r2_on_targets_far_from_zero_is_that_of_the_fit_alone(stacks):
    x, y = make_regression(60, 3, random_state=0)
    regressor = small(cls=TorchRegressor, metrics=["r2"], scale_target=False)
    assert_as_alone([regressor] * 2, x, y / 50 + 5)
    assert 2 in stacks


def test_the_backend_answers_as_joblib_before_1_5_calls_it():
    ended = []
    with train_together():
        job = get_active_backend()[0].apply_async(lambda: [7], callback=ended.append)
        assert job.get() == [7]
    assert len(ended) == 1
