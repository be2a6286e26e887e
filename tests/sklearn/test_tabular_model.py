"""What the tabular estimators predict beyond their rows, and what else they say of a table."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import log_loss, mean_squared_error, r2_score
from sklearn.model_selection import TimeSeriesSplit

from kerastorch.callbacks import CSVLogger
from kerastorch.sklearn import TabularClassifier, TabularRegressor
from kerastorch.sklearn._tabular_intervals import quantile

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def small(cls=TabularRegressor, **options):
    return cls(**{"members": 4, "width": 16, "epochs": 6, "random_state": 0, **options})


def kept_loss(fitted, rows):
    losses = fitted.history_["val_loss"]
    return [one for one in losses if one <= min(losses) * (1 + 1.5 / rows**0.5)][-1]


def days(rng, count):
    return pd.DataFrame({"x": rng.normal(size=count), "day": pd.date_range("2024", periods=count)})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("span", [30, 90, 250])
def test_a_date_that_means_nothing_does_no_harm_in_the_months_after(span, seed):
    rng = np.random.default_rng(seed)
    X = days(rng, span + 120)
    y = 3 * X.x + rng.normal(0, 0.3, len(X))
    dated, plain = (
        small(epochs=2).fit(one[:span], y[:span]).score(one[span:], y[span:])
        for one in (X, X[["x"]])
    )
    assert dated > plain - 0.01


def test_a_steady_trend_goes_on_and_a_step_does_not(rng):
    X = days(rng, 150)
    noise = rng.normal(0, 0.1, 90)
    rising = small().fit(X[:90], np.arange(90) / 10 + noise).predict(X[90:])
    np.testing.assert_allclose(rising, np.arange(90, 150) / 10, atol=0.3)
    stepped = small(epochs=20).fit(X[:90], 5.0 * (np.arange(90) > 45) + noise).predict(X[90:])
    np.testing.assert_allclose(stepped, 5, atol=1)


def test_a_season_is_learned_from_whole_years(rng):
    X = days(rng, 1000)
    y = np.sin(np.arange(1000) / 365.25 * 2 * np.pi) + rng.normal(0, 0.1, 1000)
    assert small(epochs=1).fit(X[:750], y[:750]).score(X[750:], y[750:]) > 0.95


def test_a_date_beside_its_own_year_and_month_predicts_the_next_years(rng):
    day = pd.Series(pd.date_range("2001", "2010", freq="3D"))
    X = pd.DataFrame(
        {part: getattr(day.dt, part) for part in ("year", "month", "day", "day_of_year")}
    )
    y = X.day_of_year - 30.4 * X.month - X.day + rng.normal(0, 0.1, len(X))
    X, early = X.assign(date=day), X.year < 2008
    fitted = small(epochs=1).fit(X[early], y[early])
    assert fitted.score(X[~early], y[~early]) > 0.9
    for one in fitted.model_.module._added:  # Only the linear model can tell that 2008 leaps.
        one.share.zero_()
    assert fitted.score(X[~early], y[~early]) > 0.97


@pytest.mark.parametrize("columns", [2, 4])
def test_a_slip_in_one_of_columns_that_move_together_stays_near_the_targets(rng, columns):
    size = rng.uniform(4, 8, 400)
    X = size[:, None] + rng.normal(0, 0.05, (400, columns))
    y = size + 2 * (X[:, 0] - X[:, 1]) + rng.normal(0, 0.05, 400)
    fitted, margin = small().fit(X, y), 0.3 * np.ptp(y)
    for factor in (0, 0.1, 10, -1, 1e12):
        for slip in 1 + (factor - 1) * np.eye(columns):
            predicted = fitted.predict(X * slip)
            assert y.min() - margin < predicted.min() <= predicted.max() < y.max() + margin
    assert fitted.predict(np.full((1, columns), 11.0)) == pytest.approx(11, abs=0.3)


@pytest.mark.parametrize("cls", [TabularClassifier, TabularRegressor])
def test_a_prediction_never_turns_back_however_large_the_debt(rng, cls):
    X = rng.uniform(0, 100, (400, 2))
    y = X[:, 0] + rng.normal(0, 10, 400)
    fitted = small(cls).fit(X, y > 60 if cls is TabularClassifier else y)
    debts = np.c_[np.r_[np.geomspace(100, 1e300, 2999), np.inf], np.full(3000, 50)]
    predicted = getattr(fitted, "predict_proba", fitted.predict)(debts).reshape(3000, -1)[:, -1]
    assert (np.diff(predicted) > -1e-12).all()
    assert 0.95 < predicted[-1] <= y.max() + np.ptp(y)


@pytest.mark.slow
def test_a_few_huge_amounts_are_learned_as_frauds_and_not_as_missing(rng):
    X, y = rng.uniform(1, 100, (1000, 3)), np.arange(1000) < 15
    X[:15, 0], X[15:200, 0] = rng.uniform(5000, 9000, 15), np.nan
    fitted = TabularClassifier(random_state=0, epochs=30).fit(X, y)
    chances = fitted.predict_proba([[amount, 50, 50] for amount in (5500, 2e4, 90, np.nan)])[:, 1]
    assert chances[:2].min() > 0.5
    assert chances[2:].max() < 0.05


@pytest.mark.parametrize(
    "slips", [[88_888, 99_999], [99_999], [-9999], [3000], [99_999] * 5, [1e300, -999_999]]
)
def test_a_slipped_target_is_left_out_and_listed(rng, slips):
    X = rng.uniform(size=(400, 3))
    y = 60 + 340 * X[:, 0]
    fitted = small(epochs=1).fit(X, np.r_[slips, y[len(slips) :]])
    assert fitted.outliers_.tolist() == list(range(len(slips)))
    assert fitted.score(X, y) > 0.99


def test_large_targets_that_are_explained_or_many_are_kept(rng):
    X, y = pd.DataFrame({"x": rng.normal(size=400), "kind": "car"}), rng.uniform(60, 400, 400)
    ships = X.assign(kind=["ship"] * 3 + ["car"] * 397), np.r_[[99_999] * 3, y[3:]]
    giant = X.assign(x=np.r_[300, X.x[1:]]), np.r_[99_999, y[1:]]
    payouts = X, np.r_[20_000, 90_000, y[2:]]
    for table in (ships, giant, payouts, (X, rng.lognormal(0, 2, 400))):
        assert not len(small(epochs=0).fit(*table).outliers_)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["splitter", "column"])
def test_a_late_shift_shows_in_validation_and_is_then_trained_on(rng, by, tmp_path):
    X, log = days(rng, 350), tmp_path / "log.csv"
    y = 10.0 * (np.arange(350) >= 272) + rng.normal(0, 0.1, 350)
    order = np.arange(320) if by == "splitter" else rng.permutation(320)
    how = {"validation_split": TimeSeriesSplit(4)} if by == "splitter" else {"time_column": "day"}
    fitted = small(epochs=25, metrics=["mae"], callbacks=[CSVLogger(log)], **how)
    fitted.fit(X.iloc[order], y[order])
    assert fitted.history_["val_mae"][0] == pytest.approx(7.5, abs=0.3)
    assert pd.read_csv(log).val_mae.tolist() == pytest.approx(fitted.history_["val_mae"])
    assert fitted.predict(X[320:]).mean() == pytest.approx(10, abs=1)
    assert np.isfinite(fitted.oof_prediction_).all()


def test_a_class_that_only_the_latest_rows_have_is_learned(rng):
    X, y = days(rng, 100), np.array([*"ab" * 45, *"c" * 10])
    fitted = small(TabularClassifier, time_column="day").fit(X.assign(x=y == "c"), y)
    assert (fitted.predict(X.assign(x=y == "c"))[90:] == "c").all()


def test_one_curved_column_among_300_is_found_in_100_rows(rng):
    X = rng.normal(size=(400, 300))
    y = 3 * abs(X[:, 0])
    ours, boosting = (
        one.fit(X[:100], y[:100]).score(X[100:], y[100:])
        for one in (small(epochs=25), HistGradientBoostingRegressor())
    )
    assert ours > boosting


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"loss": "poisson"}, 1),
        ({"loss": "gamma"}, 1),
        ({"loss": "absolute_error"}, stats.gamma(2, scale=0.5).median()),
        ({"loss": "quantile", "quantile": 0.9}, stats.gamma(2, scale=0.5).ppf(0.9)),
    ],
)
def test_each_loss_predicts_its_own_statistic_and_survives_a_file(rng, options, factor, tmp_path):
    X = rng.uniform(-1, 1, (2000, 2))
    means = 500 * np.exp(X[:, 0])
    y = means * rng.gamma(2, 0.5, 2000)
    fitted = small(metrics=["mae"], **options).fit(X, y)
    assert abs(fitted.predict(X) / (factor * means) - 1).mean() < 0.1
    assert fitted.history_["val_mae"][-1] == pytest.approx(abs(fitted.predict(X) - y).mean(), 0.1)
    fitted.save(tmp_path / "loss.h5")
    loaded = TabularRegressor.load(tmp_path / "loss.h5")
    np.testing.assert_array_equal(loaded.predict_interval(X), fitted.predict_interval(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss.*squared_error"),
        ({"loss": "quantile"}, "quantile"),
        ({"loss": "poisson"}, "-1 in row 3"),
        ({"loss": "gamma"}, "0 in row 2"),
        ({"time_column": "date"}, "only the columns"),
        ({"time_column": "day", "validation_split": TimeSeriesSplit()}, "Keep one"),
    ],
)
def test_what_cannot_be_trained_is_refused(rng, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small(**options).fit(days(rng, 6), [2, 1, 0, -1, 1, 2])


def test_out_of_fold_predictions_are_those_that_were_validated(rng, monkeypatch):
    monkeypatch.setattr("kerastorch.sklearn._tabular_blend.best_share", lambda *_: 0.0)
    X = rng.normal(size=(200, 5))
    y = 100 * X[:, 0] ** 2 + rng.normal(0, 50, 200)
    fitted = small().fit(X, y)
    error = mean_squared_error(y, fitted.oof_prediction_) / y.var()
    assert error == pytest.approx(kept_loss(fitted, 200), rel=1e-3)
    for labels in (y > 50, np.digitize(y, [0, 100])):
        fitted = small(TabularClassifier).fit(X, labels)
        error = log_loss(labels, fitted.oof_prediction_)
        assert error == pytest.approx(kept_loss(fitted, 200), rel=0.02)
    assert np.isfinite(small(validation_split=0.25).fit(X, y).oof_prediction_).sum() == 50


def test_copies_of_a_row_are_held_out_together_and_keep_their_places(rng):
    X, noise = rng.normal(size=(40, 30)), rng.normal(size=40)
    rows = rng.permutation(np.arange(120) % 40)
    assert r2_score(noise[rows], small().fit(X[rows], noise[rows]).oof_prediction_) < 0.2
    assert r2_score(X[rows, 0], small().fit(X[rows, :3], X[rows, 0]).oof_prediction_) > 0.99


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_both_the_quiet_and_the_noisy_rows(rng, coverage):
    X = pd.DataFrame({"x": rng.normal(size=6000), "z": rng.uniform(-1, 1, 6000)})
    X["shop"] = rng.choice(["calm", "wild"], 6000)
    noise = np.exp(X.z) * np.where(X.shop == "wild", 3, 1)
    y = (5 * X.x + rng.normal(0, noise)).to_numpy()
    low, high = small(epochs=1).fit(X[:2000], y[:2000]).predict_interval(X[2000:], coverage).T
    covered = pd.Series((low <= y[2000:]) & (y[2000:] <= high))
    by_noise = covered.groupby(pd.qcut(noise[2000:].to_numpy(), 3), observed=True).mean()
    np.testing.assert_allclose(by_noise, coverage, atol=0.05)


def test_a_coverage_that_so_few_rows_cannot_show_is_refused(rng):
    X = rng.normal(size=(99, 2))
    fitted = small(epochs=0).fit(X, rng.normal(size=99))
    assert fitted.predict_interval(X, 0.99).shape == (99, 2)
    with pytest.raises(ValueError, match="99 held-out rows"):
        fitted.predict_interval(X, 0.995)


def test_several_targets_get_an_interval_each_also_from_validation_data(rng):
    X = rng.normal(size=(900, 2))
    y = (X + rng.normal(size=X.shape)) * [1, 1000]
    fitted = small(epochs=0).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    widths = np.diff(fitted.predict_interval(X))[..., 0].mean(0)
    np.testing.assert_allclose(widths, np.array([1, 1000]) * 2 * stats.norm.ppf(0.95), rtol=0.1)


@pytest.mark.parametrize("cls", [TabularClassifier, TabularRegressor])
def test_importances_find_lines_curves_categories_and_dates(rng, cls):
    X = days(rng, 600).assign(none=0, curve=rng.normal(size=600), noise=rng.normal(size=600))
    X = X.assign(town=rng.choice([*"abc"], 600), shop=rng.choice([*"xyz"], 600))
    y = X.x + 2 * X.curve.abs() + 2 * (X.town == "a") + 2 * (X.day.dt.day_of_week > 4)
    y = pd.qcut(y, 3, labels=False) if cls is TabularClassifier else y
    selector = SelectFromModel(small(cls, epochs=15)).fit(X, y)
    assert selector.get_feature_names_out().tolist() == ["x", "day", "curve", "town"]
    assert selector.estimator_.feature_importances_.sum() == pytest.approx(1)


def test_importances_of_a_plane_are_its_slopes_and_drive_rfe(rng):
    X = rng.normal(size=(600, 4))
    y = X @ [3, 0, -1, 0]
    importances = small(epochs=0).fit(X, y).feature_importances_
    np.testing.assert_allclose(importances, [0.75, 0, 0.25, 0], atol=0.03)
    assert RFE(small(epochs=0)).fit(X, y).support_.tolist() == [True, False, True, False]


@pytest.mark.parametrize("level", [0, 0.05, 0.5, 0.9, 1])
@pytest.mark.parametrize("shape", [(40,), (40, 1)])
def test_a_weighted_quantile_is_numpys_of_the_repeated_rows(rng, level, shape):
    values, counts = rng.normal(size=(40, 3)), rng.integers(0, 4, 40)
    counts[values.argmin(0)] = counts[values.argmax(0)] = 0
    expected = np.quantile(values.repeat(counts, 0), level, 0, method="inverted_cdf")
    np.testing.assert_array_equal(quantile(values, counts.reshape(shape), level), expected)
