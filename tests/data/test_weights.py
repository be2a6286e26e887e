"""A sample's third entry is its weight. An index or a label in that place is an error."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import kerastorch as kt
from tests.data.test_streams import Flow, Samples
from tests.support.plain import Echo, assert_untouched, compiled, mlp, output_of, table, weights


def samples(x, y, third):
    return Samples(zip(x, y, third.tolist(), strict=True))


FORMS = {
    "tensors": TensorDataset,
    "dataset": samples,
    "loader": lambda *parts: DataLoader(samples(*parts), 2, shuffle=True),
    "list of batches": lambda *parts: list(DataLoader(samples(*parts), 4, shuffle=True)),
    "iterable": lambda *parts: Flow(samples(*parts)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("indices", [torch.arange(10), torch.arange(300), torch.arange(1000, 1100)])
def test_an_index_is_refused_before_any_update(form, indices):
    model = compiled(mlp(), "sgd", "cross_entropy")
    data, before = FORMS[form](*table(len(indices)), indices), weights(model.module)
    for call in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"as an index does.*\(x, \(y, index\)\)"):
            call(data, verbose=0)
    assert_untouched(model.module, before)
    assert len(model.predict(data, verbose=0)) == len(indices)


def test_the_indices_of_a_random_part_are_refused_too():
    rows, (x, y) = torch.randperm(500)[:300], table(500)
    for data in (
        Subset(samples(x, y, torch.arange(500)), rows[:9]),
        samples(x[rows], y[rows], rows),
    ):
        with pytest.raises(ValueError, match="as an index does"):
            compiled(mlp(), "sgd", "cross_entropy").fit(data, verbose=0)


class Masked(Echo):
    def forward(self, ids, mask=None):
        return super().forward(ids if mask is None else ids * mask)


WEIGHTS = {
    "counts": lambda: torch.randint(1, 9, (60,)),
    "counts in a cycle": lambda: torch.arange(60) % 3,
    "a few different counts": lambda: torch.tensor([1, 2, 3, 4]),
    "populations": lambda: torch.randperm(10**6)[:60],
    "a mask": lambda: torch.randint(2, (60,)),
    "a ramp of floats": lambda: torch.arange(60.0),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_true_weights_are_applied(form, kind):
    third = WEIGHTS[kind]()
    model, (x, y) = compiled(Masked(), "sgd", "cross_entropy"), table(len(third))
    expected = (F.cross_entropy(x, y, reduction="none") * third).mean().item()
    assert model.evaluate(FORMS[form](x, y, third), verbose=0) == pytest.approx(expected, rel=1e-5)


def test_sample_weight_may_count_the_rows():
    found = compiled(Echo(), "sgd", "mae").evaluate(
        np.ones(30), np.zeros(30), None, 0, np.arange(30)
    )
    assert found == pytest.approx(14.5)


def test_a_step_of_the_users_gets_the_index():
    class Remembering(kt.Model):
        def train_step(self, batch):
            seen.extend(batch[2].tolist())
            return super().train_step(batch[:2])

    seen, model = [], compiled(mlp(), "sgd", "cross_entropy", cls=Remembering)
    model.fit(samples(*table(40), torch.arange(40)), verbose=0)
    assert sorted(seen) == [*range(40)]


@pytest.mark.parametrize("form", ["tensors", "dataset"])
@pytest.mark.parametrize("second", [torch.ones(6, 6).tril().long(), torch.eye(6)])
def test_labels_after_a_second_input_are_refused(form, second):
    data = FORMS[form](torch.rand(6, 6), second, torch.arange(6) % 2)
    with pytest.raises(ValueError, match=r"nest the inputs: \(\(x, mask\), labels\)"):
        compiled(Masked(), "sgd", "mse").fit(data, verbose=0)


def test_targets_shaped_like_the_input_may_have_integer_weights():
    model, x, y = compiled(Masked(), "sgd", "mse"), torch.rand(6, 6), torch.rand(6, 6)
    for weight in (torch.arange(6)[:, None] % 3 + 1, torch.ones(6, 6).tril().long()):
        expected = ((output_of(model.module, x) - y).square() * weight).mean().item()
        found = model.evaluate(TensorDataset(x, y, weight.squeeze(1)), verbose=0)
        assert found == pytest.approx(expected)
