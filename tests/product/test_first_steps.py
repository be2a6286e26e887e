"""What a newcomer does first: port a loop or a Keras script, and make the usual mistakes."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt


@pytest.mark.float64
def test_fit_replaces_a_textbook_loop_down_to_its_shuffling_and_dropout(device):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    net.double()  # BatchNorm on the last two rows magnifies float32's rounding.
    reference, criterion = copy.deepcopy(net).to(device), nn.CrossEntropyLoss(label_smoothing=0.1)
    data = TensorDataset(torch.randn(50, 4).double(), torch.randint(3, (50,)))
    loader = DataLoader(data, 8, shuffle=True)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        for inputs, labels in loader:
            optimizer.zero_grad()
            criterion(reference(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()

    torch.manual_seed(1)
    model = kt.Model(net)
    model.compile(torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), criterion)
    model.fit(loader, epochs=3, verbose=0)

    torch.testing.assert_close(net.state_dict(), reference.state_dict())


def test_a_keras_script_runs_with_only_its_imports_and_model_changed(tmp_path, monkeypatch):
    from sklearn.datasets import load_digits

    import kerastorch as keras

    monkeypatch.chdir(tmp_path)
    x, labels = load_digits(return_X_y=True)
    x, y = (x / 16).astype("float32"), np.eye(10)[labels]
    model = keras.Model(nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.LazyLinear(10)))

    model.summary()
    model.compile(loss="categorical_crossentropy", optimizer="adam", metrics=["accuracy"])
    callbacks = [
        keras.callbacks.ModelCheckpoint(filepath="model_at_epoch_{epoch}.keras"),
        keras.callbacks.EarlyStopping(monitor="val_loss", patience=2),
    ]
    history = model.fit(x, y, batch_size=16, epochs=5, validation_split=0.15, callbacks=callbacks)
    score = model.evaluate(x, y, verbose=0)
    model.save("final_model.keras")
    predictions = keras.load_model("final_model.keras").predict(x)

    assert len(history.history["val_accuracy"]) == 5
    assert Path("model_at_epoch_5.keras").exists()
    assert score[1] == pytest.approx(np.mean(predictions.argmax(-1) == labels))
    assert score[1] > 0.85


X, Y = np.linspace(-1, 1, 48).reshape(12, 4), np.arange(12) % 3
WITH_NAN = np.where(np.arange(12)[:, None] == 7, np.nan, X)
CONV = nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten())
MISTAKES = {
    "a softmax at the end": (
        {"net": nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))},
        "Remove the final softmax",
    ),
    "labels from 1": ({"y": Y + 1}, "Number the classes from 0"),
    "labels as text": ({"y": np.array(["a", "b", "c"])[Y]}, r"preprocessing\.Labels"),
    "channels last": ({"net": CONV, "x": np.zeros((12, 4, 4, 3))}, r"transpose\(0, 3, 1, 2\)"),
    "a wrong width": ({"net": nn.Linear(5, 3)}, "in_features"),
    "no compile": ({"loss": ...}, r"Call compile\(\) first"),
    "no loss": ({"loss": None}, "loss='cross_entropy'"),
    "a misspelt loss": ({"loss": "cross_entorpy"}, "Did you mean 'cross_entropy'"),
    "one output with cross-entropy": ({"net": nn.Linear(4, 1), "y": Y % 2}, "binary_cross_entropy"),
    "labels with a regression loss": ({"loss": "mse"}, "'cross_entropy' for class labels"),
    "missing values": ({"x": WITH_NAN}, "row 7.*SimpleImputer"),
    "no targets": ({"y": None}, "Pass y"),
    "early stopping with no validation": (
        {"callbacks": [kt.callbacks.EarlyStopping()]},
        "validation_split",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_beginners_mistake_is_told_its_fix_and_changes_no_weight(mistake):
    changes, fix = MISTAKES[mistake]
    script = {"net": nn.Linear(4, 3), "loss": "cross_entropy", "x": X, "y": Y, **changes}
    net, loss = script.pop("net"), script.pop("loss")
    before = copy.deepcopy(net.state_dict())

    def run():
        model = kt.Model(net)
        if loss is not ...:
            model.compile("adam", loss, ["accuracy"])
        model.fit(**script, batch_size=4, verbose=0)

    with pytest.raises((ValueError, TypeError, RuntimeError), match=fix):
        run()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0, check_device=False)
