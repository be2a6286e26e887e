"""Which argument of a user's function is the target."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.plain import Echo, assert_untouched, compiled, mlp, score, table, weights

OUTPUT, TARGET = torch.tensor([[2.0], [8.0]]), torch.tensor([[1.0], [2.0]])


def relative_error(first, second, target_first):
    target, output = (first, second) if target_first else (second, first)
    return ((target - output).abs() / target.abs()).mean()


def with_names(names, target_first):
    return eval(f"lambda {names}: relative_error({names}, {target_first})")


@pytest.mark.parametrize(
    ("target", "output"),
    [
        *[("y", name) for name in ("y_hat", "yPred", "output", "LOGITS", "preds", "x_recon")],
        *[(name, "y") for name in ("y_true", "yTrue", "YTRUE", "labels", "gt", "GroundTruth")],
        ("mask", "pred_mask"),
        ("t", "out"),
        ("true_probs", "probs"),
        ("labels", "pred_labels"),
        ("teacher_logits", "logits"),
        ("target", "input"),
    ],
)
def test_one_clear_name_gives_the_order(target, output):
    first, last = with_names(f"{target}, {output}", True), with_names(f"{output}, {target}", False)
    assert score(OUTPUT, TARGET, first, [last]) == [2, 2]
    assert score(OUTPUT, TARGET, last, [first]) == [2, 2]


def test_names_are_read_through_modules_and_partials():
    def scaled(scale: float, labels, guess):
        return scale * (guess - labels).mean()

    class Signed(nn.Module):
        def forward(self, gt, x):
            return (x - gt).mean()

    for loss in (partial(scaled, 1.0), Signed(), Signed().forward):
        assert score(OUTPUT, TARGET, loss) == 3.5


@pytest.mark.parametrize(
    "loss",
    [
        with_names("a, b", True),
        with_names("y, t", True),
        with_names("p, mask", False),
        with_names("labels, observed", True),
        lambda *pair: relative_error(*pair, True),
        lambda a, b: (a - b.detach()).square().mean(),  # Only the gradient differs.
        lambda a, b: (a - b).square()[a != -100].mean(),  # Only on a padded batch.
        lambda a, b: (a - b).square() * (1 + (a > 10)),  # Only on larger values.
    ],
)
def test_with_no_clear_name_an_order_that_matters_is_an_error(loss):
    model = compiled(Echo(), "sgd", loss)
    before = weights(model.module)
    with pytest.raises(TypeError, match="Name its parameters y_true and y_pred"):
        model.fit(TARGET, TARGET, verbose=0)  # On these values, both orders give 0.
    assert_untouched(model.module, before)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: (a - b).abs().mean(),
        lambda a, b: (a**2 - 2 * a * b + b**2).mean(),
        lambda a, b: torch.where(a > b, a - b, b - a).mean(),
        lambda a, b: F.huber_loss(a, b) + (a.log() - b.log()).square().mean(),
        lambda a, b: 1 - F.cosine_similarity(a, b).mean(),
    ],
)
def test_an_order_that_does_not_matter_needs_no_names(loss):
    output, y = torch.rand(5, 3), torch.rand(5, 3)
    assert score(output, y, loss, [loss]) == pytest.approx([loss(output, y).item()] * 2)


def test_the_one_order_that_runs_is_taken():
    output, y = torch.randn(5, 3), torch.arange(5) % 3
    expected = pytest.approx(F.cross_entropy(output, y).item())
    assert score(output, y, lambda a, b: F.cross_entropy(a, b)) == expected
    assert score(output, y, lambda a, b: F.cross_entropy(b, a)) == expected
    assert score(OUTPUT, TARGET[:, 0], lambda a, b: (b.squeeze(1) / a).mean()) == 3


def test_a_function_that_runs_in_neither_order_shows_its_own_error():
    with pytest.raises(AttributeError, match="no_such_method"):
        score(OUTPUT, TARGET, lambda a, b: a.no_such_method(b))


def test_trying_a_function_leaves_its_state_and_the_random_state_alone():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def error(self, a, b):
            self.calls += 1
            noise = torch.rand((), device=a.device) + np.random.rand() + random.random()
            return (a - b).square().mean() * noise / self.calls

    class Named(Noisy):
        def forward(self, y_pred, y_true):
            return self.error(y_pred, y_true)

    class Unnamed(Noisy):
        forward = Noisy.error

    def history(loss):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        model, (x, _) = compiled(mlp(1), "sgd", loss), table(8)
        return model.fit(x, x[:, :1], batch_size=4, epochs=2, verbose=0).history["loss"]

    unnamed = Unnamed()
    assert history(unnamed) == history(Named())
    assert unnamed.calls == 4


CALLS, STEP = [], 0


def note(rows):
    CALLS.append(rows)


def annealed(a, b):
    global STEP
    STEP += 1
    note(len(a))
    return F.cross_entropy(a.mT, b) * STEP


@pytest.mark.parametrize("loss", [annealed, partial(annealed)])
def test_the_globals_of_a_function_see_only_the_real_batches(loss):
    step, calls = STEP, len(CALLS)
    score(torch.randn(3, 5, 4), torch.randint(4, (3, 5)), loss)
    assert (STEP - step, CALLS[calls:]) == (1, [3])


def test_a_function_may_read_a_large_module_and_a_tensor_of_the_last_batch():
    class Penalized(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.calls = nn.Embedding(300, 300), 0
            self.last = self.table.weight.sum()

        def forward(self, a, b):
            self.calls += 1
            return (a - b).square().mean() + 0 * self.table.weight.sum()

    loss = Penalized()
    assert (score(OUTPUT, TARGET, loss), loss.calls) == (18.5, 1)


def test_what_a_function_closes_over_sees_only_the_real_batches():
    seen, count = [], 0

    def loss(a, b):
        nonlocal count
        count += 1
        seen.append(len(a))
        return (a - b).square().mean()

    score(OUTPUT, TARGET[:, 0], loss)
    assert (seen, count) == ([2], 1)
