"""Tiny steps run on one thread, and everything else on as many as the user set."""

import pytest
import torch
from torch import nn

from kerastorch.callbacks import LambdaCallback
from tests.support.plain import compiled, mlp, table

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def threads_in_forward(module, x, y, **options):
    seen = []
    module.register_forward_hook(
        lambda part, *_: seen.append((part.training, torch.get_num_threads()))
    )
    compiled(module, "adam", "cross_entropy").fit(x, y, verbose=0, **options)
    return set(seen)


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_end"])
def test_only_the_tiny_steps_lose_their_second_thread(hook):
    in_hook = set()
    watch = LambdaCallback(**{hook: lambda *_: in_hook.add(torch.get_num_threads())})
    seen = threads_in_forward(
        mlp(), *table(), batch_size=4, callbacks=[watch], validation_split=0.3
    )
    assert (seen, in_hook, torch.get_num_threads()) == ({(True, 1), (False, 2)}, {2}, 2)


@pytest.mark.parametrize(
    ("module", "shape", "batch_size"),
    [
        (nn.Linear(600, 300), (4, 600), 4),
        (nn.Linear(100, 100), (400, 100), 400),
        (nn.Sequential(nn.Conv1d(1, 3, 4), nn.Flatten()), (4, 1, 4), 4),
    ],
)
def test_larger_work_keeps_its_threads(module, shape, batch_size):
    x, y = torch.randn(shape), torch.zeros(shape[0], dtype=torch.long)
    assert threads_in_forward(module, x, y, batch_size=batch_size) == {(True, 2)}


def test_the_setting_comes_back_after_an_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        threads_in_forward(nn.Linear(9, 3), *table())
    assert torch.get_num_threads() == 2
