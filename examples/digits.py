"""Train a small network on scikit-learn's handwritten digits. Nothing is downloaded."""

import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt
from kerastorch.schedules import WarmupCosine

kt.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)

net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
model = kt.Model(net)
model.compile("adamw", "cross_entropy", ["accuracy"], learning_rate=5e-3, scheduler=WarmupCosine())
model.fit(x_train, y_train, epochs=2 if "--quick" in sys.argv else 30, validation_split=0.1)

loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.1%}")
