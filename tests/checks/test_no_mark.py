"""A seeded fit gives the same bits with and without a check before it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import kerastorch as kt
from kerastorch import preprocessing as prep
from tests.checks import networks
from tests.checks.networks import case, labels, stack, table
from tests.support.plain import assert_untouched


class Noisy(Dataset):
    def __init__(self):
        self.x, self.y, self.noise = table(), labels(), np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.noise.normal() + np.random.rand() + torch.rand(()), self.y[row]


def regularised():
    return stack(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout())


def arrays(**options):
    return case(regularised(), table(), **options)


def loader(**options):
    generator = torch.Generator().manual_seed(1)
    return arrays()[0], DataLoader(Noisy(), 8, True, generator=generator, **options), None


def lazy():
    return case(nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(3)), table())


def trained(build=arrays, **options):
    model, x, y = build(**options)
    model.fit(x, y, verbose=0)
    return model, x, y


def preprocessed():
    options = {"preprocessor": prep.Standardize(), "target_preprocessor": prep.Standardize()}
    return case(regularised(), 9 * table(), 9 * table()[:, :3], "mse", options)


def with_a_teacher_that_keeps_statistics():
    teachers = [nn.BatchNorm1d(6, affine=False)]

    def middle(m, h):
        m.teachers[0](h.detach())
        return h - m.teachers[0].running_mean

    return case(networks.between(middle, teachers=teachers), table())


CASES = {
    "arrays": arrays,
    "loader": loader,
    "lazy": lazy,
    "trained": trained,
    "preprocessors": preprocessed,
    "accumulation": lambda: arrays(gradient_accumulation_steps=3, regularizers={"*": "l2"}),
    "schedule": lambda: arrays(scheduler=kt.schedules.WarmupCosine()),
    "float16": lambda: arrays(precision="mixed_float16"),
    "half weights": lambda: case(regularised().bfloat16(), table()),
    "teacher": with_a_teacher_that_keeps_statistics,
    "a finding": lambda: networks.a_detach(fixed=False),
    "as many steps as rows": networks.a_transpose_and_as_many_steps_as_rows,
    "lasting workers": lambda: trained(loader, num_workers=1, persistent_workers=True),
}


@pytest.mark.filterwarnings("ignore::kerastorch.exceptions.PerformanceWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.cpu_only] * ("workers" in k)) for k in CASES]
)
def test_a_fit_is_the_same_after_a_check(name):
    def run(checks):
        kt.set_random_seed(3)
        model, x, y = CASES[name]()
        if checks:
            model.check(x, y)
        options = {} if y is None else {"batch_size": 8, "validation_split": 0.25}
        history = model.fit(x, y, epochs=2, verbose=0, **options).history
        return model.module, history, torch.rand(3).tolist(), np.random.rand()

    (checked, *after), (plain, *expected) = run(True), run(False)
    assert after == expected
    assert_untouched(checked, plain)


def test_fits_own_checks_change_no_bit():
    def run(check_module):
        kt.set_random_seed(3)
        model, x, y = networks.a_transformer_with_a_transpose()
        model.fit(x, y, batch_size=8, verbose=0, check_module=check_module)
        return model.module

    assert_untouched(run(True), run(False))


def test_a_check_leaves_modes_gradients_hooks_and_the_data_alone():
    model, x, y = networks.a_module_that_scales_its_pixels_in_place()
    model.module.eval()
    given, head = x.clone(), model.module.net[-1]
    head.weight.grad = torch.ones_like(head.weight)
    model.check(x, y)
    assert torch.equal(x, given)
    assert model.history is None
    assert not any(part.training or part._forward_hooks for part in model.module.modules())
    assert (head.weight.grad.tolist(), head.bias.grad) == (torch.ones(3, 6).tolist(), None)
    assert type(model.module.net[0]) is nn.LazyConv2d
