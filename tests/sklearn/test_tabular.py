import datetime
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_absolute_error
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.utils import estimator_checks, get_tags

from kerastorch.callbacks import EarlyStopping
from kerastorch.sklearn import TabularClassifier, TabularRegressor

BOTH = pytest.mark.parametrize("cls", [TabularClassifier, TabularRegressor])
CHECKS = estimator_checks.parametrize_with_checks(
    [cls(epochs=1, members=3, width=8) for cls in (TabularClassifier, TabularRegressor)]
)


def small(cls=TabularRegressor, **options):
    return cls(**{"members": 4, "width": 16, "epochs": 2, "random_state": 0, **options})


def linear(cls=TabularRegressor, **options):
    return small(cls, epochs=0, **options)


def sales(count=200, seed=0):
    """Return a table with a column of each type, and a price that depends on them all."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "area": rng.normal(1e6, 1e5, count),
            "town": rng.choice(["Ayr", "Bath", "Cork"], count),
            "grade": pd.Categorical(rng.choice([3, 1, 2], count)),
            "new": rng.random(count) < 0.5,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, count), "D"),
            "waited": pd.to_timedelta(rng.integers(0, 48, count), "h"),
        }
    )
    y = X.area / 1e5 + 2 * (X.town == "Bath") + 3 * (X.grade == 2) + X.new
    y += 2 * (X.sold.dt.day_of_week == 6) + X.sold.dt.year + X.waited.dt.total_seconds() / 1e5
    for name in ("area", "town", "sold"):
        gaps = rng.random(count) < 0.05
        X[name] = X[name].mask(gaps)
        y += 3 * gaps
    return X, y.to_numpy()


def task(cls, count=200):
    X, y = sales(count)
    return X, np.where(y > np.median(y), "dear", "cheap") if cls is TabularClassifier else y


def outputs(estimator, X):
    return getattr(estimator, "predict_proba", estimator.predict)(X)


def plane(count=300, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, 3))
    return X, X @ [3, -2, 1] + rng.normal(0, 0.3, count)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("estimator", "check"), list(CHECKS.args[1]), **CHECKS.kwargs)
def test_they_pass_scikit_learns_check(estimator, check):
    check(estimator)


@pytest.mark.sweep
@BOTH
def test_no_tag_excuses_a_check(cls):
    tags = get_tags(cls())
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score
    assert not any([tags.non_deterministic, tags.no_validation, tags._skip_test])


def test_every_type_of_column_is_used():
    (X, y), new = sales(600), sales(300, seed=1)
    fitted = linear().fit(X, y)
    error = np.abs(fitted.predict(new[0]) - new[1]).mean()
    assert error < 0.45
    for name in X:
        shuffled = new[0].assign(**{name: new[0][name].array[::-1]})
        assert np.abs(fitted.predict(shuffled) - new[1]).mean() > 1.2 * error, name


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "convert",
    [
        lambda X: pl.DataFrame(
            {name: [None if pd.isna(v) else v for v in X[name].tolist()] for name in X}
        ).with_columns(pl.col("town").cast(pl.Categorical)),
        lambda X: X.astype(object),
        lambda X: X.convert_dtypes(),
        lambda X: X.assign(grade=X.grade.astype(float), town=X.town.astype("category")),
        lambda X: X.assign(sold=X.sold.dt.tz_localize("Asia/Tokyo")),
        lambda X: X.assign(sold=X.sold.dt.date),
    ],
    ids=["polars", "objects", "nullable", "recoded", "zoned", "dates"],
)
def test_the_same_values_in_other_types_predict_the_same(convert):
    X, y = sales(80)
    fitted = linear().fit(X, y)
    np.testing.assert_allclose(fitted.predict(convert(X)), fitted.predict(X))


def test_an_array_and_a_list_train_as_the_frame_does():
    X, y = sales(80)
    X = X.drop(columns="grade")
    expected = small().fit(X, y).predict(X)
    for rows in (X.to_numpy(), X.to_numpy().tolist()):
        np.testing.assert_array_equal(small().fit(rows, y).predict(rows), expected)


def test_a_masked_cell_is_missing_and_a_tensor_is_its_array():
    X, y = plane(60)
    fitted, mask = linear().fit(X, y), X > 1
    masked = fitted.predict(np.ma.array(X, mask=mask))
    np.testing.assert_array_equal(masked, fitted.predict(np.where(mask, np.nan, X)))
    np.testing.assert_array_equal(fitted.predict(torch.tensor(X)), fitted.predict(X))


def test_an_array_of_text_keeps_its_numbers_and_its_codes():
    X = np.array([[code, size] for code in ("01", "1", "A") for size in range(12)])
    y = 20 * (X[:, 0] == "01") + X[:, 1].astype(float)
    predicted = linear().fit(X, y).predict(np.array([["01", "2.5"], ["1", "2.5"]]))
    np.testing.assert_allclose(predicted, [22.5, 2.5], atol=0.1)


def test_one_row_with_nothing_known_gets_an_ordinary_prediction():
    X, y = sales()
    fitted = small().fit(X, y)
    blank = pd.DataFrame([dict.fromkeys(X)])
    for row in (blank, blank.assign(town="Derry", grade=7)):
        assert y.min() < fitted.predict(row)[0] < y.max()


def test_text_in_a_column_of_numbers_is_refused_by_name():
    X, y = sales(40)
    with pytest.raises(ValueError, match="Column 'area' .* such as 'large'.* held numbers"):
        linear().fit(X, y).predict(X.assign(area="large"))


def test_unique_ids_and_constant_or_empty_columns_change_nothing():
    X, y = sales()
    padded = X.assign(id=[f"row {i}" for i in range(len(X))], one=0.1, word="x", none=None)
    expected = small().fit(X, y).predict(X)
    fitted = small().fit(padded, y)
    np.testing.assert_array_equal(fitted.predict(padded), expected)
    np.testing.assert_array_equal(fitted.predict(padded.assign(one=9, none="late")), expected)


@BOTH
def test_a_table_with_nothing_to_learn_from_predicts_the_average(cls):
    fitted = small(cls).fit(np.ones((80, 2)), np.arange(80) % 4 == 0)
    assert outputs(fitted, np.ones((1, 2))).ravel()[-1] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("wild", [-999, 1e9, 1e300, np.inf])
def test_wild_values_spoil_neither_the_fit_nor_a_prediction(wild):
    (X, y), (new, truth) = plane(), plane(seed=1)
    X[:3, 0] = wild
    fitted = small().fit(X, y)
    assert fitted.score(new, truth) > 0.98
    new[:, 1] = wild
    assert np.abs(fitted.predict(new)).max() <= np.abs(y).max() + np.ptp(y)


def test_a_skewed_linear_target_is_followed_beyond_the_training_rows():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1.5, (300, 2))
    y, far = X @ [5, 1] + rng.normal(size=300), [1.8, 0.1] * X.max(0, keepdims=True)
    assert small(epochs=5).fit(X, y).predict(far) == pytest.approx(far @ [5, 1], rel=0.02)


def test_a_giant_in_training_is_no_slip_where_the_target_is_linear(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 2, (300, 2))
    giant = [50, 1] * X.max(0, keepdims=True)
    X = np.vstack([X, giant])
    small().fit(X, X @ [5, 1] + rng.normal(size=len(X))).save(tmp_path / "towns.h5")
    predicted = TabularRegressor.load(tmp_path / "towns.h5").predict(giant)
    assert predicted == pytest.approx(giant @ [5, 1], rel=0.1)  # As a slip, it would be a fiftieth.


def test_a_long_tail_is_not_followed_far_where_the_target_levels_off():
    X = np.random.default_rng(0).lognormal(0, 2, (300, 1))
    near, far = linear().fit(X, np.log(X[:, 0])).predict(X.max() * np.array([[4], [15]]))
    assert near == far


@pytest.mark.sweep
def test_the_layers_learn_what_no_linear_model_can():
    X = np.random.default_rng(0).normal(size=(900, 4))
    y = X[:, 0] * X[:, 1] > 0
    assert small(TabularClassifier, epochs=15).fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.9


@pytest.mark.sweep
def test_repeated_rows_of_few_values_are_all_learned():
    X = np.array([["a", "c"], ["a", "d"], ["b", "c"], ["b", "d"]] * 50)
    y = [0, 1, 1, 0] * 50
    assert small(TabularClassifier, epochs=8).fit(X, y).score(X, y) == 1


@pytest.mark.slow
@pytest.mark.sweep
def test_a_hundred_thousand_categories_are_learned_in_a_small_network():
    ids = np.arange(200_000) % 100_000
    X, y = pd.DataFrame({"id": ids.astype(str)}), ids % 2 + np.random.normal(0, 0.1, len(ids))
    fitted = linear(members=2).fit(X, y)
    assert fitted.score(X[:1000], y[:1000]) > 0.6
    assert sum(weights.nbytes for weights in fitted.model_.get_weights()) < 5e6


def test_a_column_of_many_meaningless_levels_does_not_blur_the_others():
    (X, y), (new, truth) = plane(600), plane(600, seed=1)
    X, new = (pd.DataFrame(one).rename(columns=str) for one in (X, new))
    noise = (np.arange(600) % 200).astype(str)
    error = linear().fit(X.assign(id=noise), y).predict(new.assign(id=noise)) - truth
    assert error.std() < 1.02 * (LinearRegression().fit(X, y).predict(new) - truth).std()


def test_a_shops_number_is_learned_as_a_category():
    rng = np.random.default_rng(0)
    shops, effects = rng.integers(0, 80, (1200, 1)), rng.normal(size=80)
    y = effects[shops[:, 0]] + rng.normal(0, 0.2, 1200)
    assert linear().fit(shops[:800], y[:800]).score(shops[800:], y[800:]) > 0.9


def test_whole_numbers_on_a_curve_are_not_taken_for_codes():
    X = np.arange(0.0, 120, 2).repeat(5)[:, None]
    fitted = linear().fit(X, (X[:, 0] / 60) ** 2)
    X = X[5:-5]
    between = (fitted.predict(X - 1) + fitted.predict(X + 1)) / 2
    np.testing.assert_allclose(fitted.predict(X), between, atol=1e-4)


def test_a_few_useful_columns_among_many_are_found_as_by_the_lasso():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(620, 60))
    y = X[:, :3] @ [3, -2, 1] + rng.normal(size=620)
    ours, lasso = (
        (one.fit(X[:120], y[:120]).predict(X[120:]) - y[120:]).std()
        for one in (linear(), LassoCV())
    )
    assert ours < 1.05 * lasso


@pytest.mark.parametrize("classes", [2, 4])
def test_with_no_epochs_the_classifier_is_as_good_as_logistic_regression(classes):
    X, y = plane(1200)
    y = np.digitize(y + np.random.normal(0, 2, 1200), np.linspace(-4, 4, classes + 1)[1:-1])
    ours, theirs = (
        log_loss(y[600:], one.fit(X[:600], y[:600]).predict_proba(X[600:]))
        for one in (linear(TabularClassifier), LogisticRegression())
    )
    assert ours == pytest.approx(theirs, rel=0.02)


def test_a_class_of_one_sample_and_weighted_labels_train():
    X, y = plane(60)
    classes = np.r_[2, y[1:] > 0]
    assert small(TabularClassifier).fit(X, classes).predict_proba(X).shape == (60, 3)
    labels = np.c_[X[:, :2] > 0, np.zeros(60)].astype(int)
    assert small(TabularClassifier, class_weight="balanced").fit(X, labels).score(X, labels) > 0.9


def test_class_and_sample_weights_move_the_probabilities():
    X, y = np.random.normal(size=(400, 1)), np.arange(400) % 5 == 0
    by_class = small(TabularClassifier, class_weight="balanced").fit(X, y)
    by_sample = small(TabularClassifier).fit(X, y, sample_weight=1 + 3 * y)
    for fitted in (by_class, by_sample):
        assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.04)


def test_copies_and_groups_do_not_leak_into_the_validation_loss():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 40)).repeat(4, 0), rng.normal(size=30).repeat(4)
    blurred = X + rng.normal(0, 0.01, X.shape)
    assert min(small().fit(blurred, y).history_["val_loss"]) < 0.3
    assert min(small().fit(X, y).history_["val_loss"]) > 0.7
    grouped = small().fit(blurred, y, groups=np.arange(120) // 4)
    assert min(grouped.history_["val_loss"]) > 0.7


def test_the_best_epoch_on_the_callers_validation_data_is_kept_with_metrics_in_units_of_y():
    (X, y), (new, truth) = sales(), sales(seed=1)
    fitted = small(epochs=30, patience=3, learning_rate=0.3, metrics=["mae"])
    fitted.fit(X, y, X_val=new, y_val=truth)
    best = np.argmin(fitted.history_["val_loss"])
    error = mean_absolute_error(truth, fitted.predict(new))
    assert best < fitted.n_iter_ - 1
    assert error < 1.05 * fitted.history_["val_mae"][best]
    for one in fitted.model_.module._added:  # The history is that of the networks.
        one.share.zero_()
    error = mean_absolute_error(truth, fitted.predict(new))
    assert fitted.history_["val_mae"][best] == pytest.approx(error, rel=1e-3)


def test_a_splitter_holds_the_same_rows_out_of_every_member():
    X, y = sales(120)
    by_splitter = small(validation_split=TimeSeriesSplit(3)).fit(X, y)
    by_hand = small().fit(X[:90], y[:90], X_val=X[90:], y_val=y[90:])
    assert by_splitter.history_ == by_hand.history_


@pytest.mark.sweep
def test_a_search_reaches_the_callbacks():
    stop = EarlyStopping("learning_rate", mode="min")
    search = GridSearchCV(
        small(epochs=9, callbacks={"stop": stop}), {"callbacks__stop__patience": [2]}, cv=2
    )
    assert search.fit(*sales(60)).best_estimator_.n_iter_ == 3


@pytest.mark.sweep
@BOTH
def test_spelling_out_what_the_defaults_mean_gives_their_result(cls):
    X, y = task(cls, 240)
    default = cls(random_state=0, patience=2).fit(X, y)
    neutral = {"class_weight": {"dear": 1, "cheap": 1}} if cls is TabularClassifier else {}
    spelled = clone(default).set_params(
        epochs=100, batch_size=20, callbacks=[], metrics=[], device=default.model_.device, **neutral
    )
    spelled.fit(X, y, sample_weight=np.ones(len(y)))
    np.testing.assert_allclose(outputs(spelled, X), outputs(default, X), atol=1e-5)


@pytest.mark.parametrize(
    "wrong",
    [
        {"members": 1},
        {"width": 0},
        {"depth": 0},
        {"dropout": 1},
        {"sparsity": -1},
        {"weight_decay": "much"},
        {"epochs": "many"},
        {"patience": 0},
        {"batch_size": 0.5},
        {"optimizer__momentum": 0.9},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_setting_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        small(**wrong).fit(*plane(20))


@BOTH
def test_a_pickle_and_a_file_predict_the_same_and_name_nothing_private(cls, tmp_path):
    X, y = task(cls, 60)
    X["day"] = [datetime.date(2024, 1, 1 + i % 9) for i in range(60)]
    fitted = small(cls).fit(X, y)
    fitted.save(tmp_path / "table.h5")
    for again in (cls.load(tmp_path / "table.h5"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(outputs(again, X), outputs(fitted, X))
    assert b"_Averaging" not in pickle.dumps(fitted) + (tmp_path / "table.h5").read_bytes()


@pytest.mark.slow
@pytest.mark.cpu_only
def test_files_load_in_a_new_process_with_their_labels_and_preprocessing(tmp_path):
    expected = []
    for cls in (TabularClassifier, TabularRegressor):
        X, y = task(cls, 60)
        fitted = small(cls).fit(X, y)
        fitted.save(tmp_path / f"{cls.__name__}.h5")
        expected.append(str(fitted.predict(X).tolist()))
    X.to_pickle(tmp_path / "X.pkl")
    script = """
import pandas
from kerastorch.sklearn import TabularClassifier, TabularRegressor
for cls in (TabularClassifier, TabularRegressor):
    print(cls.load(f"{cls.__name__}.h5").predict(pandas.read_pickle("X.pkl")).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == expected


@pytest.mark.parametrize("loss", ["gamma", "absolute_error"])
def test_a_fit_in_order_of_time_gives_intervals_and_importances_on_any_device(loss):
    X, y = sales()
    fitted = small(loss=loss, time_column="sold").fit(X, y - 2020)
    low, high = fitted.predict_interval(X).T
    assert np.mean((low < y - 2020) & (y - 2020 < high)) > 0.85
    assert fitted.feature_importances_.sum() == pytest.approx(1)
