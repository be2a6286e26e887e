"""Forecast the next value of a CSV file's column from the 24 rows before it, in its own units."""

import argparse
import subprocess
import sys

import numpy as np
import pandas as pd
from torch import nn

import kerastorch as kt
from kerastorch.preprocessing import Standardize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="oldest row first; without one, demand.csv is made up")
parser.add_argument("--target", default="megawatts", help="the column to forecast")
parser.add_argument("--quick", action="store_true", help="train for five epochs only")
args = parser.parse_args()
kt.set_random_seed(0)
if not args.csv:
    heat = 15 + 8 * np.sin(np.arange(2000) * np.pi / 12) + np.random.normal(0, 0.5, 2000)
    pd.DataFrame({"heat": heat, "megawatts": 50_000 - 600 * heat}).to_csv("demand.csv", index=False)
table = pd.read_csv(path := args.csv or "demand.csv").select_dtypes("number")

windows = kt.utils.timeseries_dataset_from_array
following, cut = table[args.target][24:], len(table) * 4 // 5  # The last fifth is for validation.
train = windows(table, following, 24, batch_size=32, shuffle=True, end_index=cut - 1)
net = nn.Sequential(nn.Flatten(), nn.Linear(24 * table.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))
model = kt.Model(net, preprocessor=Standardize(), target_preprocessor=Standardize())
model.compile("adam", "mse", ["mae"])  # fit() finds the scales. The mae is in the target's units.
later = windows(table, following, 24, start_index=cut - 24)
history = model.fit(train, epochs=5 if args.quick else 20, validation_data=later)
model.save("forecast.h5")

ASK = """import sys, kerastorch as kt, pandas as pd  # In a new process, which knows no scales.
latest = pd.read_csv(sys.argv[1]).select_dtypes("number").tail(24).to_numpy()
print("Next:", kt.load_model("forecast.h5").predict(latest[None], verbose=0).item())"""
subprocess.run([sys.executable, "-c", ASK, path], check=True)
