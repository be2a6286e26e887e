"""The examples in Keras's idiom also run in Keras, and give its numbers."""

import re
import sys
from pathlib import Path

import pytest
from torch import nn

import kerastorch as kt
from tests.support.keras_twin import MARKS, differing, keras

pytestmark = MARKS
EXAMPLES = Path(__file__).parents[2] / "examples"


def in_keras(net):
    """Return the inputs and outputs of the same network in Keras, with the same weights."""
    x = inputs = keras.Input((net[0].in_features,))
    for layer in net:
        if isinstance(layer, nn.Linear):
            x = (dense := keras.layers.Dense(layer.out_features))(x)
            dense.set_weights([one.detach().numpy().T for one in layer.parameters()])
        else:
            x = keras.layers.Activation(type(layer).__name__.lower())(x)
    return inputs, x


@pytest.mark.parametrize("name", ["keras_built_in", "keras_callbacks", "keras_train_step"])
def test_a_script_gives_kerass_history_with_only_imports_and_network_changed(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    # Each library shuffles in its own way.
    ours = re.sub(r"(batch_size=\d+,\s+)(epochs=)", r"\1shuffle=False, \2", script(name))
    theirs = ours.replace("import kerastorch as keras", "import keras")
    theirs = theirs.replace("Model(net)", "Model(*in_keras(net))")
    found = []
    for code, library in ((theirs, keras), (ours, kt)):
        exec(code, names := {"in_keras": in_keras, "__name__": name})
        assert isinstance(names["model"], library.Model)
        logs = {
            key: values for key, values in names["history"].history.items() if "rate" not in key
        }
        found.append(logs | {"test": [names["scores"]["loss"]]})
    assert not differing(*found)


def script(name):
    return (EXAMPLES / f"{name}.py").read_text()


PACKAGES = ".callbacks .losses .metrics .models .optimizers .optimizers.schedules .regularizers"


@pytest.mark.parametrize("path", ["", ".utils", *PACKAGES.split()])
def test_each_of_kerass_names_exists_or_says_what_to_use(path):
    theirs, ours = (eval(f"library{path}", {"library": one}) for one in (keras, kt))
    messages = []
    for name in dir(theirs):
        try:
            name.startswith("_") or name == "image_dataset_from_directory" or getattr(ours, name)
        except AttributeError as error:
            messages.append(str(error))
    assert not [one for one in messages if "has no attribute" in one]
