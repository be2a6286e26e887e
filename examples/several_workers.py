"""One script for one process or several.

python several_workers.py                        # Starts two workers of its own.
torchrun --nproc-per-node 2 several_workers.py   # Uses the launcher's.
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt

# Each worker imports this file, so the training must not start on import.
if __name__ == "__main__":
    kt.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)

    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = kt.Model(net, device=[0, 1] if torch.cuda.device_count() > 1 else ["cpu", "cpu"])
    model.compile("adam", "cross_entropy", ["accuracy"], learning_rate=5e-3)
    # 64 is the whole batch. Each of two workers takes 32 rows of it.
    model.fit(x_train, y_train, batch_size=64, epochs=1 if "--quick" in sys.argv else 15)
    model.evaluate(x_test, y_test)
