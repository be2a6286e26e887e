"""Graphs, Hugging Face's models and Keras's layers: sound ones, and one mistake in each."""

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.checks.networks import Net
from tests.product.stock import SIZES, Rows, pad, sentences
from tests.support.plain import compiled

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


def found(model, *data, **options):
    return [(one.kind, one.where) for one in model.check(*data, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["graph", "node"])
def test_a_graph_is_one_sample(level):
    geometric = pytest.importorskip("torch_geometric")

    def graph(nodes):
        y = torch.randint(3, (1 if level == "graph" else nodes,))
        edges = torch.randint(nodes, (2, 9))
        return geometric.data.Data(torch.randn(nodes, 4), edges, y=y)

    def model(passes_batch):
        def forward(m, data):
            h = m.norm(m.conv(data.x, data.edge_index), data.batch if passes_batch else None)
            return m.head(m.pool(h.relu(), data.batch) if level == "graph" else h)

        parts = {"conv": geometric.nn.GCNConv(4, 6), "norm": geometric.nn.GraphNorm(6)}
        net = Net(forward, **parts, pool=geometric.nn.Set2Set(6, 2), head=nn.LazyLinear(3))
        return compiled(net, "adam", "cross_entropy")

    graphs = [graph(nodes) for nodes in (3, 5, 4, 6, 8, 4, 5, 7)]
    assert found(model(False), graphs, "y") == [("mixes_samples", "norm")]
    assert found(model(True), graphs, "y") == []
    model(True).fit(graphs, "y", verbose=0)
    if level == "node":
        assert found(model(False), graphs[4], "y") == []


def test_a_language_model_must_be_a_decoder():
    hf = pytest.importorskip("transformers")
    data, options = Rows(sentences()), {"loader_options": {"collate_fn": pad}}
    for is_decoder in (False, True):
        net = hf.BertLMHeadModel(hf.BertConfig(**SIZES, is_decoder=is_decoder))
        kinds = [kind for kind, _ in found(compiled(net, "adam"), data, **options)]
        assert kinds == ["sees_future"] * (not is_decoder)


@pytest.mark.parametrize("is_built", [True, False])
def test_keras_layers_are_sound_and_a_check_leaves_their_seeds_alone(is_built):
    from tests.support.keras_twin import keras

    x, y = np.random.randn(16, 8, 4), np.arange(16) % 3

    def run(checks, axis=-1):
        kt.set_random_seed(0)
        layers = keras.layers
        middle = [layers.GRU(4), layers.BatchNormalization(), layers.Dropout(0.3)]
        middle += [layers.Softmax(axis, name="soft"), layers.Dense(3, kernel_regularizer="l2")]
        model = compiled(
            keras.Sequential([keras.Input((8, 4))] * is_built + middle), "adam", "cross_entropy"
        )
        findings = model.check(x, y, overfit=is_built) if checks else []
        return [one.kind for one in findings], model.fit(x, y, 8, verbose=0).history

    assert run(True) == run(False)
    assert run(True, axis=0)[0] == ["mixes_samples"]
