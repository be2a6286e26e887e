"""A Keras script, with only its imports and its network changed: callbacks of one's own."""

import sys

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale
from torch import nn

import kerastorch as keras


class HalveRate(keras.callbacks.Callback):
    """Halves the learning rate at the start of the given epochs."""

    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def on_epoch_begin(self, epoch, logs=None):
        if epoch in self.epochs:
            rate = float(self.model.optimizer.learning_rate) / 2
            self.model.optimizer.learning_rate = rate
            print(f"Epoch {epoch}: the learning rate is now {rate:.4f}.")


class StopAtBest(keras.callbacks.Callback):
    """Stops once the validation loss has not fallen for a while, and goes back to its best."""

    def __init__(self, patience):
        super().__init__()
        self.patience = patience

    def on_train_begin(self, logs=None):
        self.best, self.waited = np.inf, 0

    def on_epoch_end(self, epoch, logs=None):
        if logs["val_loss"] < self.best:
            self.best, self.waited = logs["val_loss"], 0
            self.best_weights = self.model.get_weights()
        else:
            self.waited += 1
            self.model.stop_training = self.waited >= self.patience

    def on_train_end(self, logs=None):
        self.model.set_weights(self.best_weights)


class BatchLosses(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])


keras.utils.set_random_seed(0)
x, y = load_diabetes(return_X_y=True)
x, y = scale(x).astype("float32"), scale(y).astype("float32").reshape(-1, 1)

net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
model = keras.Model(net)
model.compile(
    optimizer=keras.optimizers.SGD(learning_rate=0.2),
    loss=keras.losses.Huber(delta=1.5),
    metrics=[keras.metrics.RootMeanSquaredError(name="rmse"), keras.metrics.R2Score()],
)
batches = BatchLosses()
history = model.fit(
    x[:352],
    y[:352],
    batch_size=88,
    epochs=4 if "--quick" in sys.argv else 100,
    validation_data=(x[352:], y[352:]),
    callbacks=[HalveRate(epochs=(2, 6, 12)), StopAtBest(patience=8), batches],
    verbose=0,
)

scores = model.evaluate(x[352:], y[352:], verbose=0, return_dict=True)
print(f"After {len(batches.losses)} batches, R² on held-out patients is {scores['r2_score']:.2f}.")
