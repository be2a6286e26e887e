"""A model made of other models' modules takes turns with every one of them."""

from functools import partial

import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.engine.test_threads import fitted_model, modes, overlap, plain_output
from tests.support.plain import assert_untouched, table, weights


class Mean(nn.ModuleList):
    def forward(self, x):
        return sum(member(x) for member in self) / len(self)


@pytest.mark.parametrize("member", [0, 1, 2])
def test_an_ensemble_and_any_of_its_members_serve_overlapping_calls(member):
    members, (x, _) = [fitted_model() for _ in range(3)], table()
    pair = kt.Model(Mean(one.module for one in members[1:]))
    ensemble = kt.Model(Mean([members[0].module, pair.module]))
    models = [members[member], ensemble]
    before, modes_before = weights(ensemble.module), modes(ensemble.module)
    expected = tuple(plain_output(model.module, x) for model in models)

    results = overlap(*(partial(model.predict, x, verbose=0) for model in models))

    torch.testing.assert_close(results, expected)
    assert_untouched(ensemble.module, before)
    assert modes(ensemble.module) == modes_before
