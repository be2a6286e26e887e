import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn

from kerastorch.sklearn import TabularRegressor, TorchClassifier, TorchRegressor, TorchTransformer
from tests.sklearn.networks import QUICK, Net, blobs, weights
from tests.sklearn.parts import Autoencoder, TwoInputs, two_inputs


def by_hand(layer, X):
    return nn.functional.linear(
        torch.tensor(X).float(), layer.weight.cpu(), layer.bias.cpu()
    ).detach()


def test_an_autoencoder_learns_x_and_gives_its_code_before_any_in_place_layer():
    X, y = blobs()
    regressor = TorchRegressor(Autoencoder, **QUICK)
    transformer = TorchTransformer(regressor, layer="encoder").fit(X)
    assert not hasattr(regressor, "model_")
    assert_array_equal(weights(transformer.estimator_), weights(regressor.fit(X, X)))
    code = transformer.transform(X)
    assert_allclose(code, by_hand(regressor.model_.module.encoder, X), atol=1e-5)
    assert code.min() < 0
    assert transformer.estimator_.predict(X).shape == (90, 4)
    assert_array_equal(TorchTransformer(regressor, reconstruct=True).fit_transform(X, y), code)
    for labels in (y, np.array(["cat", "dog", "eel"])[y]):
        with pytest.raises(ValueError, match="reconstruct=True"):
            transformer.fit(X, labels)


def test_by_default_the_features_are_what_the_last_layer_gets_in_eval_mode():
    X, y = blobs()
    transformer = TorchTransformer(TorchClassifier(Net, module__dropout=0.5, epochs=1)).fit(X, y)
    expected = by_hand(transformer.estimator_.model_.module.hidden, X).relu()
    assert_allclose(transformer.transform(X), expected, atol=1e-5)


def test_an_autoencoder_of_images_keeps_their_axes():
    X = np.random.default_rng(0).random((12, 1, 4, 4))
    module = nn.Sequential(nn.Conv2d(1, 3, 2, 2), nn.ConvTranspose2d(3, 1, 2, 2))
    regressor = TorchRegressor(module, epochs=1, scale_target=True, metrics=["mae"])
    transformer = TorchTransformer(regressor, "0").fit(X, X_val=X)
    assert transformer.transform(X).shape == (12, 12)
    error = np.abs(transformer.estimator_.predict(X) - X).mean()
    assert transformer.estimator_.history_["val_mae"] == [pytest.approx(error, rel=1e-4)]


@pytest.mark.sweep
def test_it_is_searched_in_a_pipeline_and_names_its_columns():
    X, y = blobs()
    transformer = TorchTransformer(TorchRegressor(Autoencoder, **QUICK), reconstruct=True)
    pipeline = make_pipeline(transformer, LogisticRegression()).set_output(transform="pandas")
    frame, grid = pd.DataFrame(X, columns=list("abcd")), [1, 3]
    search = GridSearchCV(pipeline, {"torchtransformer__estimator__module__size": grid}, cv=2)
    best = search.fit(frame, y).best_estimator_[0]
    assert list(best.transform(frame)) == [f"torchtransformer{i}" for i in range(3)]


def test_a_frozen_estimator_with_several_inputs_is_used_as_it_is():
    X, y = two_inputs()
    classifier = TorchClassifier(TwoInputs, epochs=1).fit(X, y)
    table = classifier.model_.module.embedding.weight.detach().cpu()
    features = TorchTransformer(FrozenEstimator(classifier), "embedding").fit_transform(X)
    assert_array_equal(features, table[X["ids"]])


@pytest.mark.parametrize(
    ("layer", "message"), [("hiden", "Did you mean 'hidden'"), ("spare", "must run once")]
)
def test_a_layer_that_gives_no_features_is_an_error(layer, message):
    module = Net(4, 3)
    module.spare = nn.ReLU()
    with pytest.raises(ValueError, match=message):
        TorchTransformer(TorchClassifier(module, epochs=0), layer).fit(*blobs())


def test_the_last_layer_is_the_last_matrix_to_run_wherever_it_is_defined():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))
            self.body, self.norm = nn.Linear(4, 5), nn.BatchNorm1d(3)

        def forward(self, x):
            return self.norm(self.head(self.body(x)))

    X, y = blobs()
    transformer = TorchTransformer(TorchClassifier(Backwards, epochs=1)).fit(X, y)
    expected = by_hand(transformer.estimator_.model_.module.body, X)
    assert_allclose(transformer.transform(X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="add a hidden layer"):
        TorchTransformer(TorchClassifier(nn.Linear(4, 3), epochs=0)).fit(X, y)


@pytest.mark.parametrize("estimator", [LogisticRegression(), TabularRegressor()])
def test_an_estimator_with_no_layers_to_read_is_refused_before_it_trains(estimator):
    with pytest.raises(TypeError, match="must be a TorchClassifier or a TorchRegressor"):
        TorchTransformer(estimator).fit(*blobs())
