"""Runs one training script many times, killing it with SIGKILL, and prints what came of it.

Each run is a real process, forked from this one so that torch is imported only once.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, CSVLogger, LambdaCallback, ModelCheckpoint

EPOCHS, STEPS, KILLS = 4, 12, 20


def script(folder, *callbacks):
    kt.set_random_seed(0)
    x, y = torch.randn(60, 4), torch.randint(3, (60,))
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    model = kt.Model(net, device="cpu")
    schedule = kt.schedules.WarmupCosine()
    model.compile("adam", "cross_entropy", ["accuracy"], learning_rate=0.05, scheduler=schedule)
    callbacks = [
        ModelCheckpoint(folder / "best.h5", save_best_only=True),
        CSVLogger(folder / "log.csv"),
        BackupAndRestore(folder / "backup", save_freq=2),
        *callbacks,
    ]
    model.fit(
        x, y, batch_size=4, epochs=EPOCHS, verbose=0, callbacks=callbacks, validation_split=0.2
    )
    model.save(folder / "final.h5")


def start(folder, batch):
    """Start the script, and return its process id once it has reached `batch` of the whole run."""
    reader, writer = os.pipe()
    if process := os.fork():
        os.close(writer)
        os.read(reader, 1)
        return process
    epochs = []

    def report(index, logs):
        if epochs[-1] * STEPS + index >= batch:
            os.write(writer, b".")

    def wait_to_be_killed(logs):
        os.write(writer, b".")
        time.sleep(60)

    watch = LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
        on_train_batch_begin=report,
        on_train_end=wait_to_be_killed,
    )
    try:
        script(folder, watch)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def unfinished(folder):
    return set(folder.rglob("*.kerastorch-unfinished"))


def stop_in_a_write(process, folder):
    """Let the process run in short bursts, until one ends while a file is being written."""
    old = unfinished(folder)
    for _ in range(2000):
        os.kill(process, signal.SIGSTOP)
        os.waitid(os.P_PID, process, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if unfinished(folder) - old:
            return
        os.kill(process, signal.SIGCONT)
        time.sleep(0.001)


def main(root):
    script(root / "unbroken")
    folder, chance = root / "killed", random.Random(0)
    report = {"killed": 0, "in_a_write": 0, "files_loaded": 0}
    for number, batch in enumerate(sorted(chance.sample(range(EPOCHS * STEPS - 2), KILLS))):
        process, old = start(folder, batch), unfinished(folder)
        time.sleep(chance.uniform(0, 0.02))
        if number % 2:
            stop_in_a_write(process, folder)
        os.kill(process, signal.SIGKILL)
        report["killed"] += os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == -signal.SIGKILL
        report["in_a_write"] += bool(unfinished(folder) - old)
        assert batch < 2 or list(folder.glob("backup/*.h5"))
        assert batch < STEPS or (folder / "best.h5").exists()
        for path in folder.rglob("*.h5"):
            kt.load_model(path, "cpu").predict(torch.zeros(2, 4), verbose=0)
            report["files_loaded"] += 1
    batches = []
    script(folder, LambdaCallback(on_train_batch_end=lambda *_: batches.append(1)))
    print(json.dumps({**report, "batches_in_last_run": len(batches)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
