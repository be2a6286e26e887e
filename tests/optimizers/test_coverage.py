"""Parameters that an optimizer would not train: forgotten ones, and sparse embeddings."""

import ast
import copy
import re

import pytest
import torch
from torch import nn

import kerastorch as kt


class Student(nn.Module):
    def __init__(self, teacher_has_gradients=False):
        super().__init__()
        self.student, self.teacher = nn.Linear(2, 1), nn.Linear(2, 1)
        self.teacher_has_gradients = teacher_has_gradients

    def forward(self, x):
        with torch.set_grad_enabled(self.teacher_has_gradients):
            taught = self.teacher(x)
        return self.student(x) + taught


def changed_by_fit(model, x):
    before = copy.deepcopy(model.module.state_dict())
    model.fit(x, torch.full((len(x), 1), 9.0), verbose=0)
    return {k for k, v in model.module.state_dict().items() if not torch.equal(v, before[k])}


def compiled(module, optimizer, loss="mse", **options):
    model = kt.Model(module)
    model.compile(optimizer, loss, **options)
    return model


def test_a_submodule_with_no_optimizer_is_refused_only_if_it_would_get_a_gradient():
    x, trained = torch.ones(4, 2), {"student.weight", "student.bias"}
    assert changed_by_fit(compiled(Student(), {"student": "adam"}), x) == trained
    model = compiled(Student(teacher_has_gradients=True), {"student": "adam"})
    with pytest.raises(ValueError, match="No optimizer holds the parameter 'teacher.weight'"):
        changed_by_fit(model, x)
    model.freeze("teacher")
    assert changed_by_fit(model, x) == trained


def test_a_built_optimizer_may_hold_a_part_but_not_a_layer_that_has_been_replaced():
    x, module = torch.ones(4, 2), Student(teacher_has_gradients=True)
    part, whole = (torch.optim.SGD(one.parameters(), 0.1) for one in (module.student, module))
    assert changed_by_fit(compiled(module, part), x) == {"student.weight", "student.bias"}
    module.teacher = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="No optimizer holds the parameter 'teacher.weight'"):
        changed_by_fit(compiled(module, whole), x)


def test_a_parameter_of_the_loss_that_a_built_optimizer_lacks_is_refused():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, y_pred, y_true):
            return (self.scale * y_pred - y_true).square().mean()

    module = nn.Linear(2, 1)
    model = compiled(module, torch.optim.SGD(module.parameters(), 0.1), Scaled())
    with pytest.raises(ValueError, match="No optimizer holds a parameter of the loss"):
        changed_by_fit(model, torch.ones(4, 2))


def embedder(sparse=True):
    body = nn.Sequential(nn.Embedding(5, 2, sparse=sparse), nn.Flatten(), nn.Linear(2, 2))
    return nn.Sequential(body, nn.Linear(2, 1))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # From torch's Adagrad.
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        *((name, {}) for name in ("adam", "adamw", "rmsprop", "sparseadam", "muon")),
        ("sgd", {"weight_decay": 0.1}),
        (kt.optimizers.Adam(), {}),
    ],
)
def test_all_the_advice_on_sparse_embeddings_works(optimizer, options):
    x, everything = torch.tensor([[0], [3]]), set(embedder().state_dict())
    model = compiled(embedder(), optimizer, **options)
    before = copy.deepcopy(model.module.state_dict())
    with pytest.raises(ValueError, match="sparse=False and pass optimizer='adam'") as caught:
        changed_by_fit(model, x)
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)

    dense, *others = map(ast.literal_eval, re.findall(r"optimizer=('\w+'|{.*})", str(caught.value)))
    assert changed_by_fit(compiled(embedder(sparse=False), dense), x) == everything
    assert len(others) == 2
    for advised in others:
        assert changed_by_fit(compiled(embedder(), advised), x) == everything


@pytest.mark.cpu_only
def test_a_sparse_embedding_that_is_frozen_or_tied_trains_with_adam():
    x, frozen = torch.tensor([[0], [3]]), embedder()
    frozen[0][0].requires_grad_(False)
    assert len(changed_by_fit(compiled(frozen, "adam"), x)) == 4
    tied = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 5), nn.Flatten())
    tied[1].weight = tied[0].weight
    assert "0.weight" in changed_by_fit(compiled(tied.append(nn.Linear(5, 1)), "adam"), x)
