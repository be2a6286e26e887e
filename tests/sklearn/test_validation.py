import numpy as np
import pytest
import sklearn
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from kerastorch.callbacks import EarlyStopping
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Net, blobs


def rows_trained_on(estimator, y, calls=1):
    seen = set()

    class Spy(Net):
        def forward(self, x):
            seen.update(x[:, 0].int().tolist() if self.training else ())
            return super().forward(x)

    estimator.set_params(module=Spy, epochs=1)
    for _ in range(calls):
        estimator.fit(np.arange(len(y), dtype=float)[:, None], y)
    return sorted(seen)


def test_the_split_is_stratified_and_keeps_a_class_of_one_in_training():
    y = np.repeat([0, 1, 2, 3], [60, 30, 9, 1])
    trained = rows_trained_on(TorchClassifier(validation_split=0.3), y)
    assert np.bincount(y[trained]).tolist() == [42, 21, 6, 1]


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_the_split_is_shuffled_by_the_seed(cls):
    y = np.arange(40) % 2
    first, again, other = (
        rows_trained_on(cls(validation_split=0.25, random_state=seed), y) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(first) == 30
    assert first not in (list(range(30)), list(range(10, 40)))


def test_a_warm_start_never_trains_on_what_it_held_out():
    classifier = TorchClassifier(validation_split=0.25, warm_start=True)
    assert len(rows_trained_on(classifier, np.arange(40) % 2, calls=3)) == 30


def test_validation_is_weighted_by_its_own_weights_and_not_by_class():
    X, y = blobs()
    weight = np.random.rand(30) * 50
    classifier = TorchClassifier(class_weight={0: 9}, epochs=2)
    classifier.fit(X[30:], y[30:], X_val=X[:30], y_val=y[:30], sample_weight_val=weight)
    expected = log_loss(y[:30], classifier.predict_proba(X[:30]), sample_weight=weight)
    assert classifier.history_["val_loss"][-1] == pytest.approx(expected)


def test_the_targets_scaling_does_not_see_the_validation_rows():
    regressor, y = TorchRegressor(validation_split=0.5, scale_target=True), np.random.rand(20)
    trained = rows_trained_on(regressor, y)
    assert regressor.target_mean_ == pytest.approx(y[trained].mean())


@pytest.mark.float64
@pytest.mark.parametrize("transform_input", [["X_val"], None])
def test_a_pipeline_scales_x_val_only_with_transform_input(transform_input):
    X, y = blobs()
    X = 100 * X + 1000
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = TorchClassifier(**QUICK).set_fit_request(X_val=True, y_val=True)
        steps = [("scale", StandardScaler()), ("net", classifier)]
        pipeline = Pipeline(steps, transform_input=transform_input)
        pipeline.fit(X[30:], y[30:], X_val=X[:30], y_val=y[:30])
        expected = log_loss(y[:30], pipeline.predict_proba(X[:30]))
    was_scaled = classifier.history_["val_loss"][-1] == pytest.approx(expected)
    assert was_scaled == (transform_input is not None)


def test_patience_is_searched_and_the_callback_passed_in_is_never_used():
    stopping = EarlyStopping(min_delta=100)  # Nothing improves on the first epoch by that much.
    classifier = TorchClassifier(validation_split=0.2, callbacks=[stopping], random_state=0)
    grid = {"callbacks__0__patience": [2, 5]}
    search = GridSearchCV(classifier, grid, cv=2, scoring=lambda fitted, X, y: fitted.n_iter_)
    assert search.fit(*blobs()).cv_results_["mean_test_score"].tolist() == [3, 6]
    classifier.fit(*blobs())
    assert stopping.best is None
    assert classifier.callbacks_[0].best is not None


@pytest.mark.parametrize(
    ("split", "arguments", "message"),
    [
        (0, lambda X, y: {"X_val": X}, "both X_val and y_val"),
        (0, lambda X, y: {"sample_weight_val": y}, "both X_val and y_val"),
        (0.2, lambda X, y: {"X_val": X, "y_val": y}, "Keep one"),
        (0, lambda X, y: {"X_val": X[:, :2], "y_val": y}, "2 features"),
        (0, lambda X, y: {"X_val": X, "y_val": y + 1}, r"y_val has the labels \[3\]"),
        (0, lambda X, y: {"sample_weight": y - 1}, "0 or more"),
        (0.99, lambda X, y: {}, "one of each class left"),
    ],
)
def test_unusable_data_is_an_error(split, arguments, message):
    X, y = blobs()
    with pytest.raises(ValueError, match=message):
        TorchClassifier(validation_split=split).fit(X, y, **arguments(X, y))
