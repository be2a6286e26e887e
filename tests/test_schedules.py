import pytest
import torch
from torch.optim import lr_scheduler as theirs

import kerastorch as kt  # noqa: F401 (The calls that are evaluated use it.)
from kerastorch import schedules as ours


def torch_rates(build, steps):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    scheduler, rates = build(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def factors(schedule, total):
    return [schedule.factor(step, total) for step in range(total)]


@pytest.mark.parametrize(
    ("schedule", "build"),
    [
        (ours.OneCycle(), lambda one: theirs.OneCycleLR(one, 1, 25)),
        (
            ours.OneCycle(0.5, 0.1, 0.01),
            lambda one: theirs.OneCycleLR(
                one, 1, 25, pct_start=0.5, div_factor=10, final_div_factor=10
            ),
        ),
        (ours.WarmupCosine(0, 0.1), lambda one: theirs.CosineAnnealingLR(one, 25, 0.1)),
        (ours.WarmupLinear(0, 0.1), lambda one: theirs.LinearLR(one, 1, 0.1, 25)),
        (ours.StepDecay(4, 0.5), lambda one: theirs.StepLR(one, 4, 0.5)),
        (ours.StepDecay(0.4), lambda one: theirs.StepLR(one, 10)),
        (ours.ExponentialDecay(2, 0.81), lambda one: theirs.ExponentialLR(one, 0.9)),
        (ours.ExponentialDecay(), lambda one: theirs.ExponentialLR(one, 0.1 ** (1 / 25))),
    ],
)
def test_a_schedule_gives_the_rates_of_torchs_counterpart(schedule, build):
    assert factors(schedule, 25) == pytest.approx(torch_rates(build, 25))


@pytest.mark.parametrize("cls", [ours.WarmupCosine, ours.WarmupLinear])
@pytest.mark.parametrize("warmup", [4, 0.2])
def test_warm_up_rises_in_equal_steps_and_then_the_decay_begins(cls, warmup):
    expected = [0.25, 0.5, 0.75, 1, *factors(cls(0), 16)]
    assert factors(cls(warmup), 20) == pytest.approx(expected)


def test_noam_is_the_transformer_papers_formula_scaled_to_peak_at_1():
    expected = [min(n**-0.5, n * 5**-1.5) / 5**-0.5 for n in range(1, 21)]
    assert [ours.Noam(5).factor(step, None) for step in range(20)] == pytest.approx(expected)


@pytest.mark.parametrize("schedule", [ours.WarmupCosine(), ours.WarmupLinear(), ours.OneCycle()])
@pytest.mark.parametrize("total", [1, 2, 3, 50])
def test_every_update_of_a_run_trains_and_none_after_it_rises_again(schedule, total):
    assert all(0 < factor <= 1 for factor in factors(schedule, total))
    assert schedule.factor(total + 9, total) == pytest.approx(schedule.final_factor)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (ours.WarmupCosine, {"warmup": -1}),
        (ours.WarmupCosine, {"warmup": 1.5}),
        (ours.WarmupLinear, {"total_steps": 0}),
        (ours.OneCycle, {"final_factor": -1}),
        (ours.StepDecay, {"decay_steps": 0}),
        (ours.ExponentialDecay, {"decay_rate": 0}),
        (ours.Noam, {"warmup": 0}),
    ],
)
def test_a_bad_value_is_an_error_that_names_it(cls, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cls(**options)


@pytest.mark.parametrize(
    "call",
    [
        "ExponentialDecay(0.01, 1000)",
        "ExponentialDecay(1.0, 1000)",
        "ExponentialDecay(0.01, 1000, 0.9)",
        "ExponentialDecay(initial_learning_rate=0.01, decay_steps=1000, decay_rate=0.9)",
        "ExponentialDecay(0.01, decay_steps=1000, decay_rate=0.9)",
        "StepDecay(0.01, 1000)",
        "WarmupCosine(0.01, 1000)",
        "OneCycle(0.01, 1000)",
        "CosineDecay(0.01, 1000)",
    ],
)
def test_a_call_in_keras_style_is_sent_to_keras_schedules(call):
    with pytest.raises((AttributeError, TypeError, ValueError), match=r"optimizers\.schedules"):
        eval(f"kt.schedules.{call}")


@pytest.mark.parametrize(
    "call", ["ExponentialDecay(1000, 0.5)", "ExponentialDecay(decay_rate=0.5)", "WarmupCosine()"]
)
def test_a_call_with_no_rate_is_sent_to_the_schedules_that_are_factors(call):
    assert eval(f"kt.schedules.{call}").factor(0, 10) == 1
    with pytest.raises((AttributeError, TypeError), match=r"are in kerastorch\.schedules"):
        eval(f"kt.optimizers.schedules.{call}")
