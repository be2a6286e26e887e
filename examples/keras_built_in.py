"""A Keras script, with only its imports and its network changed: compile, fit, save and load."""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as keras

keras.utils.set_random_seed(0)
x, labels = load_digits(return_X_y=True)
x, y = (x / 16).astype("float32"), keras.utils.to_categorical(labels, 10)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)

net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10), nn.Softmax(-1))
model = keras.Model(net)
model.summary()

schedule = keras.optimizers.schedules.ExponentialDecay(1.0, decay_steps=100, decay_rate=0.7)
model.compile(
    optimizer=keras.optimizers.SGD(learning_rate=schedule, clipnorm=1.0),
    loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.05),
    metrics=[
        keras.metrics.CategoricalAccuracy(name="acc"),
        keras.metrics.TopKCategoricalAccuracy(k=2, name="top_2"),
        keras.metrics.F1Score(average="macro"),
    ],
)
history = model.fit(
    x_train,
    y_train,
    batch_size=128,
    epochs=2 if "--quick" in sys.argv else 30,
    validation_split=0.2,
    class_weight={digit: 2.0 if digit == 8 else 1.0 for digit in range(10)},
    callbacks=[
        keras.callbacks.EarlyStopping(monitor="val_loss", patience=3),
        keras.callbacks.ModelCheckpoint(filepath="best.keras", save_best_only=True),
    ],
    verbose=2,
)

best = keras.models.load_model("best.keras")
scores = best.evaluate(x_test, y_test, batch_size=128, verbose=0, return_dict=True)
predictions = best.predict(x_test[:5], verbose=0)
print(f"Test accuracy: {scores['acc']:.1%}. First digits: {np.argmax(predictions, axis=-1)}")
