"""Seeded sequences of runs in one folder, which improve, worsen, diverge, die and are edited."""

import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch._base.files import as_path, list_folder
from kerastorch._saving.backups import read_run
from kerastorch.callbacks import BackupAndRestore, Callback, ModelCheckpoint
from tests.callbacks.test_backup import BACKUP, assert_same_run

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]

X = torch.linspace(-9, 9, 32).reshape(8, 4).sin()
Y = X.sum(1, keepdim=True)
STEPS = 8  # Four epochs of two batches.


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.scale = 1.0

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.1, self.training)) * self.scale


@dataclass(frozen=True)
class Script:
    rate: float = 0.05
    shift: float = 0.0  # Of the validation data.
    scale: float = 1.0
    frozen: bool = False

    def set_up(self, model):
        model.module.scale = self.scale
        model.module.bias.requires_grad_(not self.frozen)


class Events(Callback):
    """Brings what is planned for each step, and notes each model that the checkpoint has held."""

    hook_order = 0.5

    def __init__(self, plan, checkpoint):
        self.plan, self.checkpoint, self.held = plan, checkpoint, []

    def on_train_batch_begin(self, batch, logs=None):
        event = self.plan.get(self.fit_state.step)
        if event == "kill":
            raise KeyboardInterrupt
        if event == "diverge":
            self.model.module.weight.data.fill_(math.nan)

    def on_epoch_end(self, epoch, logs=None):
        if self.checkpoint.best == logs["val_loss"]:
            self.held.append((logs["val_loss"], self.model.module.weight.tolist()))


class Stages(Callback):
    """Makes each edit in an unbroken run, at the very moment of the backup that it followed."""

    def __init__(self, scripts, by_epoch):
        self.scripts, self.by_epoch = scripts, by_epoch

    def on_epoch_begin(self, epoch, logs=None):
        if self.by_epoch and self.fit_state.step in self.scripts:
            self.scripts[self.fit_state.step].set_up(self.model)

    def on_train_batch_end(self, batch, logs=None):
        if not self.by_epoch and self.fit_state.step in self.scripts:
            self.scripts[self.fit_state.step].set_up(self.model)


def run(script, *callbacks):
    kt.set_random_seed(0)
    model = kt.Model(Net())
    model.compile("sgd", "mse", learning_rate=script.rate)
    script.set_up(model)
    model.fit(X, Y, 4, STEPS // 2, 0, list(callbacks), validation_data=(X + script.shift, Y))
    return model


def weights_in(folder):
    found = []
    for path in list_folder(folder):
        if path.name != "backup":
            model = kt.Model(Net())
            model.load_weights(path)
            found.append(model.module.weight.tolist())
    return found


EDITS = {
    "improve": lambda script: replace(script, rate=min(script.rate * 2, 0.2)),
    "worsen": lambda script: replace(script, rate=script.rate / 4),
    "other data": lambda script: replace(script, shift=0.5 - script.shift),
    "a number": lambda script: replace(script, scale=2.5 - script.scale),
    "freeze": lambda script: replace(script, frozen=not script.frozen),
    "run again": lambda script: script,
}
SETUPS = [
    ("best.h5", None, "epoch"),
    ("best.pt", None, 1),
    ("best.safetensors", None, 3),
    ("{epoch}.h5", 1, 3),
    ("{epoch}.pt", 2, "epoch"),
]


@pytest.mark.parametrize("seed", range(5))
def test_the_best_model_is_never_lost_and_a_resume_is_exact_or_refused(tmp_path, memory_url, seed):
    chance, folder = random.Random(seed), as_path(memory_url if seed % 2 else tmp_path)
    name, keep, save_freq = SETUPS[seed % len(SETUPS)]
    backup_file, script = folder / "backup" / BACKUP, Script()
    best = {}  # For each set of validation data, since scores on two do not compare.
    stages = {}  # The scripts behind the backup, by the step at which each took over.
    for _ in range(12):
        earlier, script = script, chance.choice([*EDITS.values(), EDITS["run again"]])(script)
        reached = 0
        if backup_file.exists():
            reached = steps_in(backup_file)
        else:
            stages = {}
        fate = chance.choice(["kill", "kill", "diverge", None])
        plan = {chance.randrange(reached, STEPS): fate} if reached < STEPS else {}
        only = not name.endswith(".h5")
        checkpoint = ModelCheckpoint(f"{folder}/{name}", "val_loss", 0, True, only, keep=keep)
        events, backup = Events(plan, checkpoint), BackupAndRestore(folder / "backup", save_freq)
        first = stages.get(0, script)
        if (first.rate, first.shift) != (script.rate, script.shift):
            saved = backup_file.read_bytes()
            with pytest.raises(ValueError, match="lr" if first.rate != script.rate else "val_loss"):
                run(script, checkpoint, events, backup)
            assert backup_file.read_bytes() == saved
            script = earlier
            continue
        stages = {step: one for step, one in stages.items() if step < reached} | {reached: script}
        try:
            model = run(script, checkpoint, events, backup)
        except KeyboardInterrupt:
            pass
        else:
            if fate is None:
                assert_same_run(model, run(stages[0], Stages(stages, save_freq == "epoch")))
                assert not backup_file.exists()
        if fate is not None and reached:
            assert steps_in(backup_file) >= reached
        for score, weight in events.held:
            best[script.shift] = min(best.get(script.shift, (math.inf,)), (score, weight))
        on_disk = weights_in(folder)
        assert all(weight in on_disk for _, weight in best.values())
        assert torch.tensor(on_disk).isfinite().all()
    assert best


def steps_in(backup_file):
    assert kt.load_model(backup_file).module.weight.isfinite().all()
    place = read_run(backup_file)
    return 2 * place["epoch"] + place["batches_done"]
