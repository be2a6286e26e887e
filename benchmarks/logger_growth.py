"""Whether logging each step slows down as a run grows. Ten times is linear, and 11 is the limit.

MLflow writes to a folder and W&B is offline, so nothing leaves the machine.
"""

import argparse
import os
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from loop import ratio

import kerastorch as kt
from kerastorch.callbacks import CSVLogger, Logger, MLflow, TensorBoard, WandB

LIMIT = 11
EACH = kt.Every(steps=1)


class Discarding(Logger):
    def log_values(self, values, step):
        pass


LOGGERS = {
    "Logger": lambda _: Discarding(log_freq=EACH),
    "CSVLogger": lambda folder: CSVLogger(f"{folder}/log.csv", log_freq=EACH),
    "CSVLogger at a URL": lambda folder: CSVLogger(f"memory:/{folder}/log.csv", log_freq=EACH),
    "TensorBoard": lambda folder: TensorBoard(folder, update_freq=EACH),
    "TensorBoard at a URL": lambda folder: TensorBoard(f"memory:/{folder}", update_freq=EACH),
    "MLflow": lambda folder: MLflow(tracking_uri=Path(folder, "runs").as_uri(), log_freq=EACH),
    "WandB": lambda folder: WandB(dir=folder, log_freq=EACH),
}


def seconds(make, steps):
    model = kt.Model(torch.nn.Linear(4, 1), device="cpu")
    model.compile("adam", "mse", ["mae"], learning_rate=1e-3)
    x, y = torch.randn(320, 4), torch.randn(320, 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        callbacks = [make(folder)]
        start = time.perf_counter()
        model.fit(x, y, 16, max_steps=steps, callbacks=callbacks, verbose=0)
        return time.perf_counter() - start


def keep_trackers_local(folder):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        os.environ[name] = "true"
    wandb = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    wandb |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), folder)
    wandb |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "DISABLE_GIT"), "true")
    os.environ.update({f"WANDB_{name}": value for name, value in wandb.items()})


def main(steps, rounds):
    packages = {"MLflow": "mlflow", "WandB": "wandb", "TensorBoard": "tensorboard"}
    loggers = {k: v for k, v in LOGGERS.items() if find_spec(packages.get(k.split()[0], "torch"))}
    long, short = ({name: [] for name in loggers} for _ in range(2))
    for make in loggers.values():
        seconds(make, 3)
    for _ in range(rounds):
        for name, make in loggers.items():  # Short runs on both sides of the long one.
            times = [seconds(make, count) for count in (steps, 10 * steps, steps)]
            long[name].append(times.pop(1))
            short[name].append(statistics.mean(times))
    medians = []
    for name in loggers:
        each = statistics.median(long[name]) / (10 * steps)
        print(f"{name}: {ratio(long[name], short[name])} the time, {each * 1e3:.2f} ms a step")
        medians.append(statistics.median(map(float.__truediv__, long[name], short[name])))
    return max(medians) <= LIMIT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of the short run")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        keep_trackers_local(scratch)
        if not main(**vars(parser.parse_args())):
            raise SystemExit(f"A logger took more than {LIMIT} times as long.")
