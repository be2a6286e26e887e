"""What `predict` makes of outputs that are not arrays with rows of one shape."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import kerastorch as kt
from tests.support.plain import Echo, Then, mlp


def predict(function, x, batch_size=None, **options):
    return kt.Model(Then(Echo(), function)).predict(x, batch_size, 0, **options)


@pytest.mark.parametrize("value", [0, -100, 0.5])
def test_lengths_that_vary_are_padded_to_the_longest(value):
    batches = [torch.ones(2, 2), torch.full((1, 3), 2.0), torch.full((1, 1), 3.0)]
    found = predict(lambda p: p.to(torch.uint8), iter(batches), pad_value=value)
    assert found.tolist() == [[1, 1, value], [1, 1, value], [2, 2, 2], [3, value, value]]
    with pytest.raises(ValueError, match="pad_value="):
        predict(torch.clone, iter(batches))


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_lists_with_an_item_for_each_sample_are_joined(batch_size):
    def output(p):
        lengths = p.long().tolist()
        return {
            "text": ["a" * n for n in lengths],
            "found": [{"n": p.new_ones(n)} for n in lengths],
        }

    found = predict(output, [3.0, 4.0, 2.0, 2.0, 0.0], batch_size)
    assert found["text"] == ["aaa", "aaaa", "aa", "aa", ""]
    assert [one["n"].shape for one in found["found"]] == [(3,), (4,), (2,), (2,), (0,)]


def test_a_list_of_outputs_as_long_as_the_batch_is_still_joined_by_rows():
    first, second = predict(lambda p: [p, {"a": -p}], [1.0, 2.0, 3.0], 2)
    assert (first.tolist(), second["a"].tolist()) == ([1, 2, 3], [-1, -2, -3])


def test_scalars_and_caches_are_left_out_by_predict_only():
    class KeyCache:
        pass

    model = kt.Model(Then(Echo(), lambda p: {"y": p, "aux": p.sum(), "past": KeyCache()}))
    assert list(model.predict([1.0, 2.0, 3.0], 2, 0)) == ["y"]
    assert list(model.predict(iter([torch.ones(1), torch.ones(2)]), verbose=0)) == ["y"]
    assert list(model.predict([1.0, 2.0], 1, 0)) == ["y", "aux"]
    assert list(next(model.iter_predict([1.0, 2.0]))) == ["y", "aux", "past"]


@pytest.mark.cpu_only
def test_unlabelled_packed_sequences_are_predicted_in_order():
    module = Then(nn.GRU(2, 3), lambda pair: (pair[0], pair[1][0]))
    rows = [torch.randn(n, 2) for n in (2, 4, 1, 3, 2)]
    batches = [pack_sequence(part, False) for part in (rows[:3], rows[3:])]
    steps, last = kt.Model(module).predict(batches, verbose=0, pad_value=0)
    expected = [module.inner(row)[0].detach() for row in rows]
    torch.testing.assert_close(steps, nn.utils.rnn.pad_sequence(expected, True).numpy())
    torch.testing.assert_close(last, torch.stack([one[-1] for one in expected]).numpy())


@pytest.mark.parametrize("width", [4, 40])
def test_one_sample_without_its_first_axis_gets_the_advice(width):
    with pytest.raises((ValueError, RuntimeError), match=r"x\[:1\]"):
        kt.Model(nn.Linear(width, 3)).predict(np.ones(width), verbose=0)


def test_a_loader_whose_sampler_makes_the_batches_is_put_in_order():
    data = TensorDataset(torch.arange(7.0))
    sampler = BatchSampler(RandomSampler(data), 2, True)
    assert predict(torch.clone, DataLoader(data, None, sampler=sampler)).tolist() == [*range(7)]


class Overtaken(torch.utils.data.Dataset):
    """Its first sample is not ready until the other worker has gone on to the last."""

    def __init__(self):
        self.has_gone_on = torch.multiprocessing.get_context("fork").Event()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0:
            self.has_gone_on.wait(60)
        elif index == 3:
            self.has_gone_on.set()
        return float(index)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
def test_loader_processes_do_not_overtake_each_other():
    loader = DataLoader(Overtaken(), num_workers=2, in_order=False, multiprocessing_context="fork")
    assert predict(torch.clone, loader).tolist() == [0, 1, 2, 3]


def test_the_default_batch_is_small_where_each_feature_has_a_network():
    def largest_batch(module, width):
        sizes = []
        module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        kt.Model(module).predict(np.ones((300, width), "float32"), verbose=0)
        return max(sizes)

    each = nn.Sequential(nn.Unflatten(1, (100, 1)), nn.Linear(1, 512), nn.Linear(512, 1))
    assert largest_batch(each, 100) < 64
    assert largest_batch(mlp(), 4) == 300
