"""The tabular estimators on tables as files give them."""

import io
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

from kerastorch.sklearn import TabularClassifier, TabularRegressor

pytestmark = pytest.mark.cpu_only
DIRTY = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "dirty.py"))
WORDS = ["the", "room", "was", "clean", "noisy", "near", "a", "park", "好", "👍"]


def linear(cls=TabularRegressor, **options):
    return cls(**{"members": 3, "width": 8, "epochs": 0, "random_state": 0, **options})


def sales(count=400, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "price": rng.uniform(-2000, 50_000, count).round(2),
            "rooms": rng.integers(1, 6, count),
            "town": rng.choice(["Ayr", "Bath", "New Ross"], count),
            "sold": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, count), "D"),
        }
    )
    y = X.price / 1e4 + X.rooms + 3 * (X.town == "Bath") + 2 * (X.sold.dt.day_of_week == 6)
    return X, y.to_numpy() + rng.normal(0, 0.3, count)


def through_csv(X):
    return pd.read_csv(io.StringIO(X.to_csv(index=False)))


def through_json(X):
    return json.loads(X.to_json(orient="records", date_format="iso", double_precision=15))


@pytest.mark.parametrize("kind", DIRTY["DIRT"])
def test_a_dirty_copy_trains_as_the_clean_table_does(kind):
    (X, y), (new, truth) = sales(), sales(seed=1)
    clean = linear().fit(X, y)
    for seed in range(3):
        dirty = DIRTY["dirty"](X, kind, seed)
        assert not dirty.astype(str).equals(X.astype(str))
        fitted = linear().fit(dirty, y)
        if kind == "stray cells":
            assert fitted.score(new, truth) == pytest.approx(clean.score(new, truth), abs=0.002)
        else:
            np.testing.assert_allclose(fitted.predict(dirty), clean.predict(X), atol=1e-6)
            np.testing.assert_allclose(clean.predict(dirty.assign(sold=X.sold)), clean.predict(X))


def random_table(rng, count):
    """Return some of the columns that files and JSON change most, with gaps, and a target."""
    a, b = rng.normal(size=count), rng.integers(0, 4, count)
    moments = pd.Timestamp("2022") + pd.to_timedelta(rng.integers(0, 10**8, count), "s")
    options = [
        a * 10.0 ** rng.integers(-6, 9),
        b,
        a > 0,
        pd.Categorical(b),
        [f"${v:,.2f}" for v in a * 3000],
        [f"{v:.1f}".replace(".", ",") for v in a * 30],
        np.where(rng.random(count) < 0.05, "?", a.round(3).astype(str)),
        *(
            np.array(levels)[b]
            for levels in (
                ["01", "02", "03", "2A"],
                ["1.10", "1.2", "TRUE", "beta"],
                ["NA", "EU", "eu ", "AS"],
                ["AA", "Aa", "aa", "ab"],
            )
        ),
        moments,
        moments.tz_localize("UTC").tz_convert("America/New_York"),
        moments.strftime("%d/%m/%Y"),
        moments.to_period("D").to_timestamp().date,
        moments.time,
        moments - moments[0],
        [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(count)],
    ]
    X = pd.DataFrame({f"c{i}": options[i] for i in rng.choice(len(options), 9, replace=False)})
    X = X.mask((rng.random(X.shape) < 0.1) & (rng.random(X.shape[1]) < 0.5))
    return X, a + b + moments.day_of_week.to_numpy() / 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_rows_prediction_is_the_same_alone_in_any_batch_and_through_csv_and_json(seed):
    rng = np.random.default_rng(seed)
    X, y = random_table(rng, 160)
    cls, y = (TabularClassifier, y > 2) if seed % 2 else (TabularRegressor, y)
    training = through_csv(X[:120]) if seed % 4 > 1 else X[:120]
    fitted = linear(cls, epochs=1).fit(training, y[:120])
    predict = getattr(fitted, "predict_proba", fitted.predict)
    expected = predict(X)
    assert all(column.used for column in fitted.columns_.values())
    for size in (1, 1, 1, 1, 1, 2, 3, 40):
        rows = rng.choice(len(X), size, replace=False)
        some = X.iloc[rows, rng.permutation(X.shape[1])]
        for batch in (some, through_csv(some), through_json(some)):
            np.testing.assert_allclose(predict(batch), expected[rows], atol=1e-6)


def test_free_text_is_read_as_words():
    rng = np.random.default_rng(0)
    words = [rng.choice(WORDS + [f"w{i}" for i in range(40)], 8) for _ in range(500)]
    X = pd.DataFrame({"review": [" ".join(one).capitalize() + "!" for one in words]})
    y = np.array([3 * ("clean" in one) - 2 * ("noisy" in one) + ("👍" in one) for one in words])
    fitted = linear(epochs=1).fit(X[:300], y[:300], X_val=X[300:320], y_val=y[300:320])
    assert fitted.columns_["review"].kind == "text"
    assert fitted.score(X[320:], y[320:]) > 0.99


def test_column_types_and_what_was_read_survive_a_file(tmp_path):
    X, y = sales(60)
    X = X.assign(sold=np.resize(["03/04/2024", "05/06/2024"], 60), rare=["a", "b"] + ["c"] * 58)
    with pytest.raises(ValueError, match="Column 'sold'.*column_types="):
        linear().fit(X, y)
    types = {"sold": "%d/%m/%Y", "rooms": "category", "price": "ignore"}
    fitted = linear(column_types=types).fit(X, y)
    fitted.save(tmp_path / "m.h5")
    loaded = TabularRegressor.load(tmp_path / "m.h5")
    assert loaded.columns_ == fitted.columns_
    assert loaded.columns_["rooms"].levels == ["1", "2", "3", "4", "5"]
    row = {"town": X.town[0], "sold": "2024-04-03", "rooms": X.rooms[0], "rare": "a", "more": 1}
    assert loaded.predict([row]) == pytest.approx(fitted.predict(X[:1]))


def test_a_column_that_the_model_does_not_use_says_so_and_may_be_left_out():
    X, y = sales(12)
    fitted = linear().fit(X.assign(name=list("abcdefghijkl")), y)
    assert (fitted.columns_["name"].used, bool(fitted.columns_["name"].reason)) == (False, True)
    np.testing.assert_array_equal(fitted.predict(X), fitted.predict(X.assign(name=7)))


def test_records_train_as_the_frame_does_and_a_fold_may_hold_only_new_levels():
    X, y = sales(90)
    X = X.sort_values("town")
    scores = [cross_val_score(linear(), rows, y, cv=3) for rows in (X, through_json(X))]
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_a_target_that_is_no_number_is_named_with_its_row():
    with pytest.raises(ValueError, match=r"such as '\?', but a regressor needs numbers. See row 2"):
        TabularRegressor().fit(np.eye(4), pd.Series(["1.5", "2", "?", "4"]))
