import copy
import pickle
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from kerastorch import Model
from kerastorch._summary import summarize


def row(text, start):
    [line] = [line for line in text.splitlines() if line.strip().startswith(start)]
    return re.split(r"\s{2,}", line.strip())[1:]


def conv_net():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(144, 10),
    )


def test_shapes_counts_and_memory_are_those_worked_by_hand():
    net = conv_net()
    net[0][0].requires_grad_(False)
    text = summarize(net, lambda: net(torch.zeros(1, 1, 8, 8)))
    assert row(text, "0 (Conv2d)") == ["(1, 4, 6, 6)", "40", "no"]
    assert row(text, "3 (Linear)") == ["(1, 10)", "1,450", "yes"]
    assert text.splitlines()[-5:] == [
        "Total parameters: 1,498 (5.9 KiB)",
        "Trainable parameters: 1,458 (5.7 KiB)",
        "Frozen parameters: 40 (160 B)",
        "Buffers: 9 (40 B)",
        f"Layer outputs for this example: {(144 + 144 + 10) * 4 / 1024:.1f} KiB",
    ]


def test_without_an_example_there_are_no_shapes_and_depth_gathers_the_counts():
    net = conv_net()
    net[0][0].requires_grad_(False)
    text = summarize(net, depth=1)
    assert "shape" not in text
    assert "Conv2d" not in text
    assert row(text, "0 (Sequential)") == ["48", "partly"]
    with pytest.raises(ValueError, match="depth must be"):
        summarize(net, depth=-1)


def test_after_a_fit_the_shapes_need_no_example():
    model, texts = Model(conv_net()), []
    model.compile("adam", "cross_entropy")
    model.fit(torch.randn(6, 1, 8, 8), torch.arange(6), verbose=0)
    model.summary(print_fn=texts.append)
    assert row(texts[0], "0 (Conv2d)") == ["(1, 4, 6, 6)", "40", "yes"]


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, left, right):
        a, b = (self.lstm(self.embed(side))[0][:, -1] for side in (left, right))
        return {"logits": self.head(a) + self.head(b), "extra": None}


def test_shared_layers_and_tied_weights_count_once_and_show_every_call():
    net = Twins()
    text = summarize(net, lambda: net(torch.ones(2, 3).long(), torch.ones(2, 5).long()))
    assert row(text, "Twins") == ["{logits: (2, 7)}", "2", "yes"]
    assert row(text, "embed") == ["(2, 3, 4)", "28", "yes"]
    assert re.search(r"^ +\(2, 5, 4\)$", text, re.MULTILINE)
    assert row(text, "lstm")[0] == "[(2, 3, 4), [(1, 2, 4), (1, 2, 4)]]"
    assert row(text, "head") == ["(2, 7) x2", "7 + shared", "yes"]
    assert f"Total parameters: {2 + 28 + 160 + 7} " in text


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 4, max_norm=0.1)
        self.norm = nn.BatchNorm1d(4)
        self.drop = nn.Dropout().eval()
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.sizes = 0, []

    def forward(self, x, fail):
        self.calls += 1
        self.seen += 1
        self.sizes.append(len(x))
        self.noise = random.random() + np.random.rand() + torch.rand(())
        if fail:
            raise RuntimeError("no good")
        return self.drop(self.norm(self.embed(x)))


@pytest.mark.parametrize("fail", [False, True])
def test_no_state_changes_even_if_forward_fails(fail):
    def random_state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    net = Restless()
    weights, seen, before = copy.deepcopy(net.state_dict()), net.seen, random_state()
    if fail:
        with pytest.raises(RuntimeError, match="no good"):
            summarize(net, lambda: net(torch.tensor([0]), True))
    else:
        assert "(1, 4)" in summarize(net, lambda: net(torch.tensor([0]), False))
    assert random_state() == before
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net.seen is seen
    assert (net.calls, net.sizes, hasattr(net, "noise")) == (0, [], False)
    assert [layer.training for layer in net.modules()] == [True, True, True, False]
    pickle.dumps(net)  # A hook left behind is a local function, which cannot be pickled.


def test_lazy_layers_are_counted_with_an_example_and_stay_lazy():
    net = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    weight = net[0].weight
    assert row(summarize(net), "0 (") == ["?", "yes"]
    assert "Total parameters: 21 " in summarize(net, lambda: net(torch.zeros(2, 4)))
    assert type(net[0]) is nn.LazyLinear
    assert net(torch.randn(2, 9)).shape == (2, 3)
    assert net[0].weight is weight
    assert weight.shape == (3, 9)


def test_a_transformer_with_padding_shows_its_inner_layers():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    text = summarize(net, lambda: net(torch.zeros(2, 3, 8), src_key_padding_mask=padding))
    assert row(text, "linear1")[0] == "(2, 3, 16)"
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_compiled_module_is_summarised_without_compiling():
    graphs = []
    net = torch.compile(conv_net(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert row(summarize(net, lambda: net(torch.zeros(2, 1, 8, 8))), "3 (")[0] == "(2, 10)"
    assert not graphs
