import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from torch import nn

from kerastorch.sklearn import TorchClassifier
from tests.sklearn.networks import QUICK, Net, blobs, weights


def images():
    y = np.arange(40) % 2
    return np.random.rand(40, 3, 6, 6) + y[:, None, None, None] - 1, y


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frame_trains_like_its_values(frame):
    X, y = blobs()
    table = frame({"a": X[:, 0], "b": X[:, 1] > 0, "c": X[:, 2].round().astype(int)})
    classifier = TorchClassifier(**QUICK).fit(table, pd.Series(y, index=np.arange(90)[::-1]))
    reference = TorchClassifier(**QUICK).fit(table.to_numpy().astype(float), y)

    if frame is pd.DataFrame:  # scikit-learn 1.6 cannot read the column names of polars 2.
        assert classifier.feature_names_in_.tolist() == ["a", "b", "c"]
    assert classifier.n_features_in_ == 3
    assert_array_equal(weights(classifier), weights(reference))


def test_tfidf_features_are_never_dense_as_a_whole(monkeypatch):
    texts = [f"{'good' if row % 2 else 'bad'} word{row} other{row}" for row in range(1200)]
    y, made_dense, original = np.arange(1200) % 2, [], sparse.csr_matrix.toarray

    def toarray(matrix, *args, **kwargs):
        made_dense.append(matrix.shape[0])
        return original(matrix, *args, **kwargs)

    monkeypatch.setattr(sparse.csr_matrix, "toarray", toarray)
    monkeypatch.setattr(sparse.csr_array, "toarray", toarray)
    classifier = TorchClassifier(Net, validation_split=0.02, **QUICK).set_params(epochs=4)
    pipeline = make_pipeline(TfidfVectorizer(), classifier).fit(texts, y)

    assert pipeline.score(texts, y) > 0.95
    assert 0 < max(made_dense) < 300


def test_images_reach_a_conv_net_with_their_axes():
    def conv_net(n_features, n_outputs):
        return nn.Sequential(
            nn.Conv2d(n_features, n_outputs, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    X, y = images()
    classifier = TorchClassifier(conv_net, **QUICK).fit(X, y)
    assert classifier.score(X, y) == 1
    assert classifier.score(X[..., :5], y) == 1


def test_the_default_network_flattens_images_of_the_fitted_shape():
    X, y = images()
    classifier = TorchClassifier(**QUICK).fit(X, y)
    assert classifier.score(X, y) == 1
    with pytest.raises(ValueError, match=r"shape \(3, 6, 5\).*shape \(3, 6, 6\)"):
        classifier.predict(X[..., :5])


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.uint16])
def test_token_ids_reach_an_embedding(dtype):
    def text_net(input_shape, n_outputs):
        return nn.Sequential(
            nn.Embedding(20, 4), nn.Flatten(), nn.Linear(4 * input_shape[0], n_outputs)
        )

    y = np.arange(60) % 2
    X = (np.random.randint(10, size=(60, 5)) + 10 * y[:, None]).astype(dtype)
    assert TorchClassifier(text_net, **QUICK).fit(X, y).score(X, y) == 1


@pytest.mark.float64
@pytest.mark.parametrize(
    ("module", "given", "expected"),
    [
        (None, np.float32, torch.float32),
        (None, np.float64, torch.float64),
        (None, np.uint8, torch.float64),
        (Net, np.float64, torch.float32),
        (Net(4, 3).double(), np.float32, torch.float64),
    ],
)
def test_only_the_default_network_follows_the_inputs_dtype(module, given, expected):
    X, y = blobs()
    classifier = TorchClassifier(module, epochs=1).fit(abs(X).astype(given), y)
    assert {parameter.dtype for parameter in classifier.model_.module.parameters()} == {expected}
    assert_allclose(classifier.predict_proba(X).sum(1), 1, atol=1e-6)


def test_lazy_layers_and_batch_norm_work_with_a_leftover_row():
    X, y = blobs(rows=33)
    net = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    assert TorchClassifier(net, batch_size=32, **QUICK).fit(X, y).score(X, y) == 1


def test_an_output_with_logits_is_read_and_a_tuple_is_refused():
    class Wrapped(Net):
        def forward(self, x):
            return {"logits": super().forward(x), "inputs": x}

    X, y = blobs()
    classifier = TorchClassifier(Wrapped, **QUICK).fit(X, y)
    assert_array_equal(classifier.predict_proba(X).argmax(1), classifier.predict(X))
    with pytest.raises(ValueError, match="returned a tuple of 2"):
        TorchClassifier(lambda: type("Pair", (Net,), {"forward": lambda _, x: (x, x)})(4, 3)).fit(
            X, y
        )


def test_a_bfloat16_tensor_trains_like_its_values():
    X, y = blobs()
    X, classifier = torch.tensor(X).bfloat16(), TorchClassifier(epochs=1, random_state=0)
    assert_array_equal(weights(classifier.fit(X, y)), weights(classifier.fit(X.float().numpy(), y)))
