"""Training a sharded module: what cannot, and the step for what can."""

from functools import partial

import torch
from torch.optim import LBFGS, Adafactor, Muon, Optimizer, Rprop

from kerastorch._data.batch import Batch
from kerastorch._devices.blocks import check_shardable
from kerastorch._devices.fsdp import Sharded
from kerastorch._engine.learner import Learner
from kerastorch._engine.step import Step
from kerastorch.optimizers._muon import MuonWithAdamW
from kerastorch.optimizers._stepping import prepare_step

_NEED_WHOLE_WEIGHTS = (LBFGS, Adafactor, Muon, MuonWithAdamW, Rprop)


def check_settings(learner: Learner) -> None:
    """Refuse what would go wrong if this model is sharded, or its workers will shard it."""
    if not (isinstance(learner.strategy, Sharded) or (learner.shard and len(learner.devices) > 1)):
        return
    check_shardable(learner.module)
    setup = learner.compiled()
    refused = {
        "float16, whose overflows each worker would judge by its own slice. Pass "
        "precision='mixed_bfloat16'": learner.strategy.precision.dtype is torch.float16,
        "jit_compile=True. Leave that out": setup.settings.jit_compile,
    }
    for optimizer in setup.updater.optimizers.values():
        text = "whose step needs whole weights. Pass another optimizer, such as 'adamw'"
        refused[f"{type(optimizer).__name__}, {text}"] = isinstance(optimizer, _NEED_WHOLE_WEIGHTS)
    for text in (text for text, applies in refused.items() if applies):
        raise ValueError(f"A sharded model cannot train with {text}, or train without sharding.")


class ShardedStep(Step):
    strategy: Sharded

    def set_up_updates(self) -> None:
        updater = self.updater
        updater.shortcuts = {name: partial(_step, one) for name, one in updater.optimizers.items()}
        updater.measure_every_norm()  # It takes all workers, and one alone may ask for it later.

    def take(self, batch: Batch) -> None:
        with self.strategy.units.stepping():
            super().take(batch)


def _step(optimizer: Optimizer) -> bool:
    from torch.distributed.tensor.experimental import implicit_replication

    prepare_step(optimizer)
    with implicit_replication():  # Some parameters stay whole, and one kernel may get both kinds.
        optimizer.step()
    return True
