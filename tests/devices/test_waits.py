"""A default training step only queues work: the host never stands still for the device."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch.callbacks import Callback
from tests.simulator import count_waits
from tests.support.plain import compiled, mlp, table

pytestmark = pytest.mark.simulator


class Counting(Callback):
    """Counts over ten whole steps, with their fetching, once the first batch has been checked."""

    def __init__(self, stack):
        self.stack, self.waits, self.finished = stack, None, False

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            self.waits = self.stack.enter_context(count_waits())
        elif batch == 12:
            self.stack.close()
            self.finished = True


def waits_in_steps(model, route="arrays"):
    x, y = table(56)
    data = {"x": x, "y": y, "batch_size": 4}
    if route == "loader":
        data = {"x": DataLoader(TensorDataset(x, y), 4)}
    with ExitStack() as stack:
        counting = Counting(stack)
        model.fit(**data, callbacks=[counting], verbose=0)
    assert counting.finished
    assert model.device.type == "sim"
    return counting.waits


def classifier(optimizer="adam", **options):
    module = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
    return compiled(module, optimizer, "cross_entropy", ["accuracy"], **options)


@pytest.mark.parametrize("route", ["arrays", "loader"])
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_a_default_step_with_adam_waits_for_no_result(precision, route):
    assert waits_in_steps(classifier(precision=precision), route).for_results == []


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adamw", "scheduler": kt.schedules.WarmupCosine()},
        {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2},
        {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2, "precision": "mixed_float16"},
        {
            "precision": "mixed_float16",
            "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "scheduler_interval": "epoch",
        },
    ],
    ids=["sgd", "schedule", "clipping", "float16 clipping", "float16 epoch schedule"],
)
def test_schedules_clipping_and_accumulation_add_no_wait(options):
    assert waits_in_steps(classifier(**options)).for_results == []


@pytest.mark.simulator("cuda")
@pytest.mark.parametrize("route", ["arrays", "loader"])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_with_pinned_memory_no_copy_to_the_device_blocks(precision, route):
    assert waits_in_steps(classifier(precision=precision), route).uploads == []


def test_the_count_notices_a_metric_that_reads_each_batch():
    model = compiled(mlp(), "sgd", "cross_entropy", [lambda y_pred, y_true: y_pred.max().item()])
    assert len(waits_in_steps(model).for_results) == 10
