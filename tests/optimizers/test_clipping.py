import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch._model import _learner
from tests.support.plain import assert_same_weights, compiled, mlp, table


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_clipnorm": 0.01},
        {"clipvalue": 0.001},
        {"gradient_accumulation_steps": 2},
        {"optimizer_options": {"momentum": 0.9, "nesterov": True, "foreach": True}},
        {"precision": "mixed_float16"},
    ],
    ids=str,
)
def test_the_gradient_norm_is_that_of_the_whole_update_before_clipping(options):
    module, (x, y) = mlp(), table(20)
    reference, seen = copy.deepcopy(module), []
    F.cross_entropy(reference(x), y).backward()
    expected = torch.cat([p.grad.flatten() for p in reference.parameters()]).norm().item()

    model = compiled(module, "sgd", "cross_entropy", learning_rate=0.1, **options)
    updater = _learner(model).setup.updater
    updater.is_watched = True
    read = kt.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(updater.gradient_norm()),
        on_epoch_end=lambda *_: seen.append(updater.gradient_norm()),
    )
    model.fit(x, y, 20 // options.get("gradient_accumulation_steps", 1), 1, 0, [read])
    assert seen == [None, pytest.approx(expected, rel=5e-3 if "precision" in options else 1e-5)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("limit", [{"clipvalue": 0.05}, {"global_clipnorm": 0.1}], ids=str)
def test_sparse_gradients_are_clipped_as_dense_ones_are(limit):
    x, y = torch.tensor([0, 0, 0, 1, 3, 3]), torch.tensor([0, 0, 0, 1, 2, 2])
    sparse, dense = nn.Embedding(5, 3, sparse=True), nn.Embedding(5, 3)
    dense.load_state_dict(sparse.state_dict())
    for module in (sparse, dense):
        compiled(module, "sgd", "cross_entropy", learning_rate=1, **limit).fit(x, y, verbose=0)
    assert_same_weights(sparse, dense)
    model = compiled(sparse, "sparseadam", "cross_entropy", **limit)
    first, second = model.fit(x, y, epochs=2, verbose=0).history["loss"]
    assert second < first
