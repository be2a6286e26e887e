"""Optimizers and schedulers of other libraries act as in those libraries' own loops."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint
from kerastorch.schedules import WarmupCosine, WarmupLinear
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table


def fail_at(batch, epoch):
    epochs = []

    def check(index, logs):
        if (epochs[-1], index) == (epoch, batch):
            raise KeyError

    return LambdaCallback(lambda epoch, logs: epochs.append(epoch), on_train_batch_begin=check)


class Repeats(kt.Model):
    """Makes `count(batch's number)` updates a batch, and notes the rate of each."""

    def __init__(self, count, schedule):
        super().__init__(mlp())
        self.count, self.batches, self.rates = count, 0, []
        self.compile("sgd", "cross_entropy", learning_rate=1e-3, scheduler=schedule)
        self.optimizer.register_step_pre_hook(
            lambda one, *_: self.rates.append(one.param_groups[0]["lr"] * 1e3)
        )

    def train_step(self, batch):
        for _ in range(self.count(self.batches)):
            self.update(self.compute_loss(*batch, self.module(batch[0])))
        self.batches += 1
        return {"loss": 0.0}


def test_a_schedule_spans_a_run_of_four_updates_a_batch_and_whole_numbers_count_updates():
    schedule = WarmupCosine(warmup=6)
    model = Repeats(lambda _: 4, schedule)
    model.fit(*table(), 5, 8, 0)
    assert model.rates == pytest.approx([schedule.factor(step, 128) for step in range(128)])


def test_a_share_of_the_run_is_exact_from_the_end_of_the_first_batch():
    schedule = WarmupCosine(warmup=0.25)
    model = Repeats(lambda _: 4, schedule)
    model.fit(*table(), 5, 8, 0)
    assert model.rates[3:] == pytest.approx([schedule.factor(step, 128) for step in range(3, 128)])
    assert max(model.rates[:3]) <= model.rates[3] * 1.001


def test_a_schedule_spans_a_run_that_updates_at_every_fourth_batch():
    model = Repeats(lambda batch: batch % 4 == 3, WarmupLinear(0))
    model.fit(*table(), 5, 8, 0)
    assert model.rates == pytest.approx([1 - step / 8 for step in range(8)], abs=0.05)


def test_total_steps_counts_updates():
    model = Repeats(lambda _: 2, WarmupLinear(0, total_steps=4))
    model.fit(*table(), 10, 1, 0)
    assert model.rates == pytest.approx([1, 0.75, 0.5, 0.25])


def test_several_updates_a_batch_go_on_along_the_curve_at_initial_epoch():
    model = Repeats(lambda _: 4, WarmupLinear(0))
    model.fit(*table(), 5, 4, 0, initial_epoch=2)
    assert model.rates[3:] == pytest.approx([1 - step / 64 for step in range(35, 64)])
    assert all(a >= b for a, b in pairwise(model.rates[3:]))


@pytest.mark.cpu_only
def test_a_hugging_face_warm_up_steps_with_each_update():
    get_schedule = pytest.importorskip("transformers.optimization").get_linear_schedule_with_warmup
    module, (x, y) = mlp(), table()
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    after = get_schedule(optimizer, 3, 8).step
    plain_loop(
        reference,
        optimizer,
        lambda r: F.cross_entropy(reference(x[r]), y[r]),
        20,
        5,
        2,
        None,
        after,
    )
    options = {"learning_rate": 0.5, "scheduler": lambda one: get_schedule(one, 3, 8)}
    compiled(module, "sgd", "cross_entropy", **options).fit(x, y, 5, 2, 0, shuffle=False)
    assert_same_weights(module, reference)


@pytest.mark.cpu_only
@pytest.mark.parametrize("by_epochs", [True, False])
def test_a_timm_model_with_mixup_and_layer_wise_rates_equals_timms_own_loop(by_epochs, tmp_path):
    timm = pytest.importorskip("timm")
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy
    from timm.optim import create_optimizer_v2
    from timm.scheduler import create_scheduler_v2

    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
    net = timm.create_model("vit_tiny_patch16_224", num_classes=3, **sizes)
    reference, mixup = copy.deepcopy(net), Mixup(0.8, 1.0, num_classes=3)
    batches = [mixup(torch.randn(4, 3, 8, 8), torch.randint(3, (4,))) for _ in range(3)]

    def recipe(module):
        optimizer = create_optimizer_v2(module, "sgd", 0.3, weight_decay=0.05, layer_decay=0.7)
        lengths = {"num_epochs": 4, "warmup_epochs": 1, "updates_per_epoch": 3}
        return optimizer, create_scheduler_v2(optimizer, step_on_epochs=by_epochs, **lengths)[0]

    optimizer, scheduler = recipe(reference)
    for epoch in range(4):
        for index, (x, y) in enumerate(batches):
            optimizer.zero_grad()
            SoftTargetCrossEntropy()(reference(x), y).backward()
            optimizer.step()
            scheduler.step_update(3 * epoch + index + 1)
        scheduler.step(epoch + 1)

    optimizer, scheduler = recipe(net)
    model = compiled(net, optimizer, "cross_entropy", scheduler=scheduler)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    model.fit(loader, epochs=2, verbose=0)
    model.save(tmp_path / "model.h5")
    for one in (kt.load_model(tmp_path / "model.h5"), copy.deepcopy(model), model):
        one.fit(loader, epochs=4, initial_epoch=2, verbose=0)
        assert_same_weights(one.module, reference)


@pytest.mark.parametrize(
    "scheduler",
    [
        None,
        WarmupLinear(0),
        lambda one: torch.optim.lr_scheduler.LambdaLR(one, lambda epoch: 0.5**epoch),
        lambda one: torch.optim.lr_scheduler.OneCycleLR(one, 0.2, 8),
    ],
)
def test_lr_scale_acts_under_any_scheduler_and_only_once(scheduler):
    module, ratios = mlp(), []
    groups = [{"params": module[0].parameters(), "lr_scale": 0.25}]
    optimizer = torch.optim.SGD([*groups, {"params": module[2].parameters()}], 0.1)
    optimizer.register_step_pre_hook(
        lambda one, *_: ratios.append(one.param_groups[0]["lr"] / one.param_groups[1]["lr"])
    )
    compiled(module, optimizer, "cross_entropy", scheduler=scheduler).fit(*table(), 10, 2, 0)
    compiled(module, optimizer, "cross_entropy").fit(*table(), 10, 1, 0)
    assert ratios == pytest.approx([0.25] * 6)


def schedule_free_loop(module, x, y, epochs):
    """Return the weights to use after each epoch, which has one update of 16 rows and one of 4."""
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(module.parameters(), 0.05)
    found = []
    for _ in range(epochs):
        optimizer.train()
        plain_loop(module, optimizer, lambda r: F.cross_entropy(module(x[r]), y[r]), 20, 16)
        optimizer.eval()
        found.append(copy.deepcopy(module))
    return found


def schedule_free_model(module):
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    options = {"learning_rate": 0.05, "gradient_accumulation_steps": 2}
    return compiled(copy.deepcopy(module), kind, "cross_entropy", **options)


def test_validation_and_files_see_the_averaged_weights_of_a_schedule_free_optimizer(tmp_path):
    module, (x, y) = mlp(), table()
    model = schedule_free_model(module)
    expected = schedule_free_loop(module, x, y, 4)
    callbacks = [ModelCheckpoint(tmp_path / "{epoch}.h5")]
    history = model.fit(x, y, 8, 3, 0, callbacks, validation_data=(x, y), shuffle=False)

    losses = [F.cross_entropy(one(x), y).item() for one in expected[:3]]
    assert history.history["val_loss"] == pytest.approx(losses, rel=1e-4)
    assert_same_weights(model.module, expected[2], rtol=1e-4, atol=1e-5)
    loaded = kt.load_model(tmp_path / "2.h5")
    assert_same_weights(loaded.module, expected[1], rtol=1e-4, atol=1e-5)
    loaded.fit(x, y, 8, 2, 0, shuffle=False)
    assert_same_weights(loaded.module, expected[3], rtol=1e-4, atol=1e-5)


def test_a_schedule_free_run_resumes_from_the_middle_of_an_epoch(tmp_path):
    module, (x, y) = mlp(), table()
    stopped, resumed = schedule_free_model(module), schedule_free_model(module)
    with pytest.raises(KeyError):
        stopped.fit(x, y, 8, 3, 0, [BackupAndRestore(tmp_path, 2), fail_at(2, 1)], shuffle=False)
    resumed.fit(x, y, 8, 3, 0, [BackupAndRestore(tmp_path, 2)], shuffle=False)
    expected = schedule_free_loop(module, x, y, 3)[-1]
    assert_same_weights(resumed.module, expected, rtol=1e-4, atol=1e-5)


def test_an_optimizer_keeps_a_learning_rate_attribute_of_its_own():
    class Own(torch.optim.SGD):
        learning_rate = "its own"

    model = compiled(nn.Linear(4, 3), Own, "cross_entropy", learning_rate=0.1)
    model.fit(*table(), verbose=0)
    assert (model.optimizer.learning_rate, model.learning_rate) == ("its own", 0.1)


def test_timms_warm_up_from_0_has_to_say_that_it_counts_epochs():
    from timm.scheduler import CosineLRScheduler

    def fit(interval=None, **options):
        model = kt.Model(nn.Linear(2, 1))
        model.compile(
            "adam",
            "mse",
            scheduler=lambda optimizer: CosineLRScheduler(optimizer, 9, warmup_t=2, **options),
            scheduler_interval=interval,
        )
        history = model.fit(torch.ones(4, 2), torch.ones(4, 1), 2, verbose=0)
        return history.history["learning_rate"]

    with pytest.raises(ValueError, match="train nothing.*t_in_epochs=False"):
        fit()
    assert (fit(t_in_epochs=False), fit("epoch")) == ([0.0005], [0])
