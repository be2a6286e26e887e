"""When schedulers and schedules step."""

from itertools import pairwise

import pytest
import torch
from torch.optim import lr_scheduler

from kerastorch.callbacks import LambdaCallback, ReduceLROnPlateau
from kerastorch.schedules import ExponentialDecay, StepDecay, WarmupLinear
from tests.support.plain import Echo, Then, compiled

pytestmark = pytest.mark.float64


def sloped(scheduler, **options):
    """A model whose gradient is always 1, so that each update moves it by just the rate."""
    module = Then(Echo().double(), torch.mean)
    return compiled(module, "sgd", learning_rate=1, scheduler=scheduler, **options)


def moves(model, batches, **options):
    """Fit, and return the rate that each update really used."""
    path = [model.module.inner.weight.item()]

    def note(*_):
        path.append(model.module.inner.weight.item())

    callbacks = [LambdaCallback(on_train_batch_end=note, on_epoch_end=note)]
    x = [1.0] * batches if isinstance(batches, int) else batches
    size = 1 if isinstance(batches, int) else None
    model.fit(
        x, batch_size=size, verbose=0, callbacks=callbacks + options.pop("also", []), **options
    )
    return pytest.approx([a - b for a, b in pairwise(path) if a != b])


def test_step_lr_steps_once_an_epoch_and_the_log_has_the_rate_used():
    model = sloped(lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.1))
    assert moves(model, 2, epochs=3) == [1, 1, 0.1, 0.1, 0.01, 0.01]
    assert model.history.history["learning_rate"] == pytest.approx([1, 0.1, 0.01])


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1),
    ],
)
def test_cyclic_schedulers_step_once_an_update(build, accumulation):
    module = Then(Echo(), torch.mean)
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = build(optimizer)
    options = {"scheduler": scheduler, "gradient_accumulation_steps": accumulation}
    compiled(module, optimizer, **options).fit([1.0] * (9 * accumulation + 1), None, 1, 2, 0)
    assert scheduler.last_epoch == 20


def test_scheduler_interval_overrules_the_default():
    model = sloped(lambda one: lr_scheduler.StepLR(one, 1, 0.5), scheduler_interval="update")
    assert moves(model, 3) == [1, 0.5, 0.25]
    model = sloped(WarmupLinear(0), scheduler_interval="epoch")
    assert moves(model, 2, epochs=2) == [1, 1, 0.5, 0.5]


def test_a_torch_scheduler_goes_on_in_a_second_fit():
    model = sloped(lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
    assert [moves(model, 1), moves(model, 1)] == [[1], [0.5]]


def test_torchs_plateau_scheduler_watches_val_loss():
    model = sloped(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1))
    with pytest.raises(ValueError, match="validation"):
        moves(model, 1)
    # The training loss falls, and the validation loss rises.
    assert moves(model, 1, epochs=4, validation_data=[-1.0]) == [1, 1, 1, 0.1]


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 2),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1e-12, total_iters=2),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer,
            [lr_scheduler.LinearLR(optimizer, 1e-12, total_iters=2), step_lr(optimizer)],
            [5],
        ),
    ],
)
def test_a_warm_up_from_0_has_to_say_whether_it_counts_epochs(build):
    model = sloped(build)
    with pytest.raises(ValueError, match="train nothing.*scheduler_interval='update'"):
        moves(model, 3)
    assert model.module.inner.weight == 1
    for interval, batches, epochs in [("update", 3, 1), ("epoch", 1, 3)]:
        model = sloped(build, scheduler_interval=interval)
        model.fit([1.0] * batches, batch_size=1, epochs=epochs, verbose=0)
        assert model.module.inner.weight.item() == pytest.approx(1 - 0 - 0.5 - 1)


def step_lr(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def test_a_warm_up_by_epochs_from_a_real_rate_and_a_curve_that_has_ended_at_0_still_train():
    model = sloped(lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.01, total_iters=1))
    assert moves(model, 1, epochs=2) == [0.01, 1]
    model = sloped(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 1))
    assert moves(model, 1) == [1]
    assert moves(model, 1, epochs=2) == [1]


@pytest.mark.parametrize(
    ("scheduler", "interval"), [(step_lr, None), (step_lr, "epoch"), (StepDecay(1, 0.5), "epoch")]
)
def test_train_on_batch_refuses_a_scheduler_that_waits_for_epochs(scheduler, interval):
    with pytest.raises(ValueError, match="no epochs.*scheduler_interval='update'"):
        sloped(scheduler, scheduler_interval=interval).train_on_batch(torch.ones(1))
    model = sloped(scheduler, scheduler_interval="update")
    for _ in range(2):
        model.train_on_batch(torch.ones(1))
    assert model.module.inner.weight.item() == 1 - 1 - 0.5


def test_a_run_by_steps_within_one_epoch_has_to_say_what_its_scheduler_counts():
    with pytest.raises(ValueError, match="never move.*scheduler_interval='update'"):
        moves(sloped(step_lr), 3, max_steps=3)
    assert moves(sloped(step_lr, scheduler_interval="epoch"), 3, max_steps=3) == [1, 1, 1]
    assert moves(sloped(step_lr), 2, max_steps=3) == [1, 1, 0.5]


def test_our_schedules_learn_the_runs_length_and_start_again_with_each_fit():
    model = sloped(WarmupLinear(0))
    assert moves(model, 2, epochs=2) == [1, 0.75, 0.5, 0.25]
    assert model.history.history["learning_rate"] == [0.75, 0.25]
    assert moves(model, 2) == [1, 0.5]


def test_our_schedules_count_real_updates():
    model = sloped(WarmupLinear(0), gradient_accumulation_steps=2)
    assert moves(model, 3, epochs=2) == [1, 0.75, 0.5, 0.25]


def test_initial_epoch_takes_our_schedules_up_where_that_epoch_begins():
    assert moves(sloped(WarmupLinear(0)), 2, epochs=2, initial_epoch=1) == [0.5, 0.25]


def test_a_rate_set_between_fits_is_the_next_fits_peak():
    model = sloped(ExponentialDecay(1, 0.5))
    moves(model, 2)
    model.learning_rate = 0.1
    assert moves(model, 2) == [0.1, 0.05]


def test_a_stream_with_no_length_needs_total_steps_or_steps_per_epoch():
    def stream():
        return iter([torch.ones(1)] * 2)

    model = sloped(WarmupLinear(0))
    with pytest.raises(ValueError, match="steps_per_epoch.*total_steps"):
        moves(model, stream())
    assert moves(model, stream(), steps_per_epoch=2) == [1, 0.5]
    assert moves(sloped(WarmupLinear(0, total_steps=4)), stream()) == [1, 0.75]


def test_train_on_batch_moves_the_schedule():
    model = sloped(WarmupLinear(0, total_steps=4))
    assert [model.train_on_batch([1.0]) for _ in range(4)] == [1, 0, -0.75, -1.25]


@pytest.mark.parametrize("interval", ["update", "epoch"])
def test_reduce_lr_on_plateau_scales_the_rest_of_our_schedule(interval):
    model = sloped(ExponentialDecay(1, 0.5), scheduler_interval=interval)
    cut = ReduceLROnPlateau("loss", patience=2, min_delta=99)
    assert moves(model, 1, epochs=5, also=[cut]) == [1, 0.5, 0.25, 0.0125, 0.00625]


def test_reduce_lr_on_plateau_is_refused_beside_a_scheduler_that_would_undo_its_cut():
    cut = ReduceLROnPlateau("loss", patience=1, min_delta=99)
    with pytest.raises(ValueError, match="would set it again"):
        moves(sloped(lambda one: lr_scheduler.LambdaLR(one, lambda _: 1)), 1, also=[cut])
    model = sloped(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert moves(model, 1, epochs=3, also=[cut]) == [1, 0.5, 0.025]


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (ReduceLROnPlateau(), "callbacks="),
        (ReduceLROnPlateau, "callbacks="),
        (lambda optimizer: ReduceLROnPlateau(optimizer), "callbacks="),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max"), "monitor="),
        (WarmupLinear, r"WarmupLinear\(\)"),
        ("cosine", "kerastorch.schedules"),
        (lambda optimizer: 0.1, "must be a torch scheduler"),
        (lr_scheduler.StepLR(torch.optim.SGD(Echo().parameters()), 1), "another optimizer"),
    ],
)
def test_what_is_no_scheduler_of_this_optimizer_is_refused(scheduler, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sloped(scheduler)


def rates(model, **options):
    return model.fit([1.0], verbose=0, **options).history["learning_rate"]


def test_a_rate_set_before_a_longer_second_stage_is_its_peak():
    model = sloped(WarmupLinear(0, final_factor=1e-6))
    rates(model, epochs=2)
    model.learning_rate = 0.1
    assert rates(model, initial_epoch=2, epochs=4) == pytest.approx([0.05, 0.025], rel=1e-4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [(WarmupLinear(0, total_steps=4), [0.05, 0.025]), (StepDecay(2, 0.1), [0.01, 0.01])],
)
def test_a_rate_set_in_a_pause_of_one_schedule_scales_the_rest_of_it(schedule, expected):
    model = sloped(schedule)
    rates(model, epochs=2)
    model.learning_rate /= 10
    assert rates(model, initial_epoch=2, epochs=4) == pytest.approx(expected)


@pytest.mark.parametrize(("scheduler", "expected"), [(WarmupLinear(0), [1, 0.5]), (None, [1, 1])])
def test_an_optimizer_that_a_schedule_left_at_zero_is_compiled_at_its_peak(scheduler, expected):
    model = sloped(WarmupLinear(0))
    rates(model, epochs=2)
    assert model.learning_rate == 0
    model.compile(model.optimizer, scheduler=scheduler)
    assert rates(model, epochs=2) == expected


def test_a_rate_that_a_torch_scheduler_would_undo_is_refused():
    model = sloped(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch))
    with pytest.raises(ValueError, match="LambdaLR would undo"):
        model.learning_rate = 0.05
    model.optimizer.learning_rate = 0.05
    with pytest.raises(ValueError, match="LambdaLR would undo"):
        moves(model, 1)
    assert moves(model, 1, epochs=2) == [1, 0.5]


def test_a_rate_lasts_under_a_chain_of_schedulers_that_work_from_the_current_rate():
    model = sloped(lambda one: lr_scheduler.ChainedScheduler([step_lr(one), step_lr(one)]))
    model.learning_rate = 4
    assert moves(model, 1, epochs=2) == [4, 1]


def test_a_one_cycle_that_forgets_the_short_last_batch_is_refused_before_training():
    def fit(steps):
        model = sloped(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=steps))
        return model.fit([1.0] * 9, batch_size=2, epochs=3, verbose=0)

    with pytest.raises(ValueError, match="total_steps=15"):
        fit(3 * 4)
    assert len(fit(15).epoch) == 3


def test_a_schedule_counts_real_updates_through_fits_whose_epochs_differ_in_length():
    model, used = sloped(WarmupLinear(0, total_steps=10)), []
    for epoch, batches in enumerate([1, 1, 4, 1]):
        used += moves(model, batches, initial_epoch=epoch, epochs=epoch + 1).expected
    assert used == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4])
