import copy
import io
import os
import pickle
import random
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score
from torch import nn

from kerastorch import Model
from kerastorch._base.isolation import open_blocks
from kerastorch.callbacks import EarlyStopping, LambdaCallback
from kerastorch.sklearn import TorchClassifier
from kerastorch.sklearn._copying import copied as copy_to
from tests.sklearn.networks import QUICK, Net, blobs, weights


class Noisy(Net):
    def forward(self, x):
        return super().forward(x + random.random() + np.random.rand() if self.training else x)


def noisy(seed):
    classifier = TorchClassifier(Noisy, module__dropout=0.3, validation_split=0.2)
    return classifier.set_params(batch_size=16, epochs=3, random_state=seed)


def random_state():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def busy_estimator(device):
    """One with tensors in its parameters, loss, metrics, callbacks and optimizer."""
    stopping = EarlyStopping(patience=3, restore_best_weights=True)
    classifier = TorchClassifier(Net(4, 3).to(device), callbacks=[stopping], **QUICK)
    classifier.set_params(loss=nn.CrossEntropyLoss(torch.ones(3)), metrics=["accuracy", "auc"])
    return classifier.set_params(validation_split=0.2, epochs=3, device=device).fit(*blobs())


def devices_in(value):
    found = set()

    class Walker(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, torch.Tensor):
                found.add(item.device.type)
                return "tensor"

    Walker(io.BytesIO()).dump(value)
    return found


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def test_the_seed_fixes_everything_and_leaves_the_callers_state_alone():
    X, y = blobs()
    before = random_state()
    first = noisy(0).fit(X, y)
    first.partial_fit(X, y).predict_proba(X)
    assert random_state() == before

    torch.rand(1), random.random(), np.random.rand()
    assert_array_equal(weights(noisy(0).fit(X, y).partial_fit(X, y)), weights(first))
    assert not np.allclose(weights(noisy(1).fit(X, y).partial_fit(X, y)), weights(first))


def test_a_fit_builds_and_trains_in_one_block_that_can_step_aside_for_other_fits():
    def module():
        blocks.append(list(open_blocks()))
        return Net(4, 3)

    blocks, noting = [], LambdaCallback(lambda *_: blocks.append(list(open_blocks())))
    TorchClassifier(module, callbacks=[noting], epochs=1).fit(*blobs())
    (building,), (training,) = blocks
    assert building is training
    assert not open_blocks()


def test_without_a_seed_fits_differ_and_follow_numpys_generator():
    def two_fits():
        np.random.seed(3)
        return [weights(noisy(None).fit(*blobs())) for _ in range(2)]

    first, second = two_fits()
    assert not np.allclose(first, second)
    assert_array_equal(two_fits(), [first, second])


def test_fits_in_threads_are_repeatable():
    def fit(seed):
        return weights(noisy(seed).fit(X, y))

    X, y = blobs()
    threaded = joblib.Parallel(2, backend="threading")(map(joblib.delayed(fit), range(4)))
    assert_array_equal(threaded, [fit(seed) for seed in range(4)])


@pytest.mark.parametrize(
    "pass_in",
    [
        lambda net: {"module": net},
        lambda net: {"module": lambda: net},
        lambda net: {"module": lambda body: nn.Sequential(body), "module__body": net},
    ],
)
@pytest.mark.sweep
def test_a_module_that_is_passed_in_never_learns_the_labels(pass_in):
    X, y = np.random.randn(120, 40), np.random.permutation(120) % 2
    net = Net(40, 2, width=64)
    before = copy.deepcopy(net.state_dict())
    classifier = TorchClassifier(**pass_in(net), **QUICK)

    assert classifier.fit(X, y).score(X, y) > 0.95
    assert cross_val_score(classifier, X, y, cv=3).mean() < 0.65
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_pretrained_module_keeps_its_weights_and_its_frozen_layers():
    net = Net(4, 3)
    net.hidden.requires_grad_(False)
    trained = TorchClassifier(net, **QUICK).fit(*blobs()).model_.module
    assert torch.equal(trained.hidden.weight.cpu(), net.hidden.weight)
    assert not torch.equal(trained.last.weight.cpu(), net.last.weight)


@pytest.mark.parametrize(
    "duplicate", [lambda value: pickle.loads(pickle.dumps(value)), through_joblib, copy.deepcopy]
)
def test_a_copy_predicts_and_trains_like_the_original_and_apart_from_it(duplicate, device):
    X, y = blobs()
    original = busy_estimator(device.type)
    before = weights(original)
    copied = duplicate(original)

    assert_array_equal(copied.predict_proba(X), original.predict_proba(X))
    assert not np.array_equal(weights(copied.partial_fit(X, y)), before)
    assert_array_equal(weights(original), before)
    assert_array_equal(weights(original.partial_fit(X, y)), weights(copied))


def test_copying_to_a_device_reaches_every_tensor_and_keeps_ties():
    state = vars(busy_estimator("cpu"))
    copied = copy_to(state, "meta")
    assert (devices_in(state), devices_in(copied)) == ({"cpu"}, {"meta"})
    model = copied["model_"]
    assert model.optimizer.param_groups[0]["params"][0] is model.module.hidden.weight


def test_a_pickle_predicts_without_its_device_but_training_asks_for_one(monkeypatch):
    X, y = blobs()
    classifier = busy_estimator("cpu")
    classifier.device = classifier._fitted.device = "cuda:99"
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        opened = pickle.loads(pickle.dumps(classifier))

    assert_array_equal(opened.predict(X), classifier.predict(X))
    with pytest.raises(ValueError, match="device='cpu'"):
        opened.partial_fit(X, y)
    assert opened.set_params(device="cpu").partial_fit(X, y).n_iter_ == classifier.n_iter_ + 1


@pytest.mark.accelerator
def test_an_estimator_from_a_gpu_opens_where_there_is_none(tmp_path, device):
    X, _ = blobs()
    classifier = busy_estimator(device.type)
    assert devices_in(classifier) == {"cpu"}
    assert classifier.model_.module.last.weight.device == device
    joblib.dump((classifier, X), tmp_path / "in")
    script = "import joblib, sys; c, X = joblib.load(sys.argv[1]); print(c.predict_proba(X)[0, 0])"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "in"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert_allclose(float(printed), classifier.predict_proba(X)[0, 0], atol=1e-4)


def test_the_default_network_saves_as_an_ordinary_model(tmp_path):
    X, y = blobs()
    classifier = TorchClassifier(**QUICK).fit(X, y)
    classifier.model_.save(tmp_path / "net.h5")
    loaded = Model.load(tmp_path / "net.h5")
    assert_array_equal(loaded.predict_proba(X, verbose=0), classifier.predict_proba(X))
