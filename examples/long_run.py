"""A job for a scheduler with a time limit. Submit it again and again, and it goes on each time.

python long_run.py --seconds 2                   # Pauses after two seconds.
sbatch --time 4:00:00 --array 1-10%1 --wrap "python long_run.py --seconds 14000"
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, CSVLogger, ModelCheckpoint, TimeLimit

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=3600, help="how long this job may run")
parser.add_argument("--quick", action="store_true")
arguments = parser.parse_args()
limit = TimeLimit(seconds=arguments.seconds)  # It counts from here, so loading the data counts too.
steps = 4 if arguments.quick else 20_000

kt.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x, x_val, y, y_val = train_test_split(x / 16, y, stratify=y, random_state=0)

model = kt.Model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)))
model.compile("adamw", "cross_entropy", ["accuracy"], scheduler=kt.schedules.WarmupCosine(0.05))
best = ModelCheckpoint("run/{step}.h5", save_best_only=True, keep=3)
history = model.fit(
    x,
    y,
    max_steps=steps,
    steps_per_epoch=steps // 2,
    validation_data=(x_val, y_val),
    validation_freq=kt.Every(steps=max(1, steps // 20)),
    callbacks=[
        best,
        CSVLogger("run/log.csv"),
        # The backup stays, so a job that starts after the last one has nothing left to train.
        BackupAndRestore("run/backup", kt.Every(minutes=10), delete_checkpoint=False),
        limit,
    ],
)
if not history.paused:
    print(f"Finished. The best model is {best.best_path}, with a val_loss of {best.best:.4f}.")
