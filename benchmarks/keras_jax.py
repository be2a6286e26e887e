"""Keras on JAX, which needs a process of its own, since Keras has one backend in each.

It cannot run a torch module. So the module is translated layer by layer, with its first weights,
and the trained weights go back into it for plain torch to score.
"""

import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

_STATE = {}  # Of the process that runs JAX.


def start():
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    import keras

    keras.utils.set_random_seed(0)


def build(module, shape, batch_size, rate):
    """Make the Keras model for rows of this shape."""
    import keras

    values, pairs = {}, []
    for node in torch.fx.symbolic_trace(module.train()).graph.nodes:
        given = [values[one] for one in node.all_input_nodes]
        if node.op == "placeholder":
            values[node] = inputs = keras.Input((*shape[1:], shape[0]))
        elif node.op == "output":
            model = keras.Model(inputs, given[0])
        else:
            part = _as_module(module, node)
            values[node], layer = _apply(keras.layers, part, given[0])
            pairs += zip(layer.weights, _weights(part), strict=True)
    for variable, tensor in pairs:
        variable.assign(tensor.numpy().copy())
    model.compile(
        keras.optimizers.Adam(rate, epsilon=1e-8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        # Inside the loop of several steps, JAX's convolutions are three times as slow on a CPU.
        steps_per_execution=32 if len(shape) == 1 else 1,
    )
    _STATE.update(model=model, module=module, pairs=pairs, batch_size=batch_size)


def _as_module(module, node):
    if node.op == "call_module":
        return module.get_submodule(node.target)
    if node.target == "view":
        return nn.Flatten()
    if node.target is F.max_pool2d:
        return nn.MaxPool2d(node.args[1])
    if node.target is F.relu:
        return nn.ReLU()
    return {F.dropout: nn.Dropout, F.dropout2d: nn.Dropout2d}[node.target](node.kwargs["p"])


def _apply(layers, part, x):
    """Return the output of Keras's equal of a torch layer, and that equal."""
    if isinstance(part, nn.Flatten) and x.ndim == 4:
        x = layers.Permute((3, 1, 2))(x)
    layer = {
        nn.Linear: lambda: layers.Dense(part.out_features),
        nn.Conv2d: lambda: layers.Conv2D(part.out_channels, part.kernel_size),
        nn.MaxPool2d: lambda: layers.MaxPooling2D(part.kernel_size, part.stride),
        nn.Dropout: lambda: layers.Dropout(part.p),
        nn.Dropout2d: lambda: layers.SpatialDropout2D(part.p),
        nn.ReLU: layers.ReLU,
        nn.Flatten: layers.Flatten,
    }[type(part)]()
    return layer(x), layer


def _weights(part):
    """Return views of a layer's tensors, in the order and the layout that Keras has them in."""
    tensors = part.state_dict().values()
    return [one.permute(*range(2, one.ndim), 1, 0) if one.ndim > 1 else one for one in tensors]


def hold(x, y):
    """Keep the data, with its channels last, so that neither sending nor reordering is timed."""
    _STATE.update(x=np.ascontiguousarray(np.moveaxis(x, 1, -1)), y=y)
    with torch.no_grad():  # Check the translation.
        expected = _STATE["module"].eval()(torch.from_numpy(x[:4]))
    np.testing.assert_allclose(_STATE["model"](_STATE["x"][:4]), expected, atol=1e-4)


def fit(epochs):
    _STATE["model"].fit(_STATE["x"], _STATE["y"], _STATE["batch_size"], epochs, verbose=0)


def trained_weights():
    for variable, tensor in _STATE["pairs"]:
        tensor.copy_(torch.from_numpy(np.array(variable.numpy())))
    return {name: one.numpy() for name, one in _STATE["module"].state_dict().items()}
