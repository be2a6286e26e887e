"""A Keras script, with only its imports and its network changed: a `train_step` of one's own.

The step trains on digits that are changed to fool the network, and keeps two metrics itself.
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as keras

cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class AdversarialModel(keras.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.clean_loss = keras.metrics.Mean(name="clean_loss")
        self.clean_accuracy = keras.metrics.SparseCategoricalAccuracy(name="clean_accuracy")

    def train_step(self, data):
        x, y = data
        x = x.clone().requires_grad_()
        logits = self(x, training=False)
        loss = cross_entropy(y, logits)
        self.clean_loss.update_state(loss)
        self.clean_accuracy.update_state(y, logits)

        (slope,) = torch.autograd.grad(loss, x)
        logs = super().train_step((x.detach() + 0.05 * slope.sign(), y))
        return {**logs, **{m.name: m.result() for m in (self.clean_loss, self.clean_accuracy)}}


keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split((x / 16).astype("float32"), y, random_state=0)

net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
model = AdversarialModel(net)
model.compile(
    optimizer=keras.optimizers.SGD(learning_rate=0.1, momentum=0.9),
    loss=cross_entropy,
    metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
)
history = model.fit(
    x_train, y_train, batch_size=128, epochs=2 if "--quick" in sys.argv else 20, verbose=2
)

scores = model.evaluate(x_test, y_test, batch_size=128, verbose=0, return_dict=True)
print(f"Test accuracy: {scores['accuracy']:.1%}")
