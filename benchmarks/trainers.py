"""Each library behind the same two calls, with its optional extras switched off.

All of them train the very module they are given with Adam at its usual rate and cross-entropy,
shuffle, and show no progress.
"""

import copy
import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import keras_jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

RATE = 1e-3


class Trainer:
    def __init__(self, module: nn.Module, batch_size: int) -> None:
        self.module, self.batch_size = module, batch_size

    def fit(self, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
        raise NotImplementedError

    def predict(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def loss(self, x: np.ndarray, y: np.ndarray) -> float:
        """Score the trained module with plain torch, so that no library marks its own work."""
        with torch.no_grad():
            loss = F.cross_entropy(self.module.eval()(torch.from_numpy(x)), torch.from_numpy(y))
        self.module.train()
        return loss.item()

    def loader(self, x: np.ndarray, y: np.ndarray) -> DataLoader:
        rows = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
        return DataLoader(rows, self.batch_size, shuffle=True)


class Kerastorch(Trainer):
    jit_compile = False

    def __init__(self, module, batch_size):
        import kerastorch

        super().__init__(module, batch_size)
        self.model = kerastorch.Model(module, device="cpu")
        self.model.compile("adam", "cross_entropy", jit_compile=self.jit_compile)

    def fit(self, x, y, epochs):
        self.model.fit(x, y, self.batch_size, epochs, verbose=0)

    def predict(self, x):
        return self.model.predict(x, verbose=0)


class KerastorchCompiled(Kerastorch):
    jit_compile = True

    def fit(self, x, y, epochs):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "jit_compile")  # A fallback is not what we measure.
            super().fit(x, y, epochs)


class Keras(Trainer):
    def __init__(self, module, batch_size):
        os.environ["KERAS_BACKEND"] = "torch"
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
        import keras

        super().__init__(module, batch_size)
        self.model = keras.Sequential([keras.layers.TorchModuleWrapper(module)])
        self.model.compile(
            keras.optimizers.Adam(RATE, epsilon=1e-8),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    def fit(self, x, y, epochs):
        self.model.fit(x, y, self.batch_size, epochs, verbose=0)

    def predict(self, x):
        return self.model.predict(x, verbose=0)


class KerasOnJax(Trainer):
    """It builds its network and compiles in its first `fit`."""

    def __init__(self, module, batch_size):
        super().__init__(module, batch_size)
        self.process, self.x = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), None
        self.call(keras_jax.start)

    def call(self, function, *arguments):
        return self.process.submit(function, *arguments).result()

    def fit(self, x, y, epochs):
        if self.x is None:
            module = copy.deepcopy(self.module)  # Sending it moves its weights to shared memory.
            self.call(keras_jax.build, module, x.shape[1:], self.batch_size, RATE)
        if x is not self.x:
            self.call(keras_jax.hold, x, y)
            self.x = x
        self.call(keras_jax.fit, epochs)

    def loss(self, x, y):
        weights = self.call(keras_jax.trained_weights)
        self.module.load_state_dict({name: torch.from_numpy(one) for name, one in weights.items()})
        return super().loss(x, y)


class Skorch(Trainer):
    def __init__(self, module, batch_size):
        from skorch import NeuralNet

        super().__init__(module, batch_size)
        self.net = NeuralNet(
            module,
            nn.CrossEntropyLoss,
            torch.optim.Adam,
            lr=RATE,
            iterator_train__batch_size=batch_size,
            iterator_train__shuffle=True,
            train_split=None,
            callbacks="disable",
            predict_nonlinearity=None,
            verbose=0,
        ).initialize()

    def fit(self, x, y, epochs):
        self.net.partial_fit(x, y, epochs=epochs)

    def predict(self, x):
        return self.net.predict(x)


class Poutyne(Trainer):
    def __init__(self, module, batch_size):
        import poutyne

        super().__init__(module, batch_size)
        optimizer = torch.optim.Adam(module.parameters(), RATE)
        self.model = poutyne.Model(module, optimizer, nn.CrossEntropyLoss())

    def fit(self, x, y, epochs):
        self.model.fit(
            x,
            y,
            batch_size=self.batch_size,
            epochs=epochs,
            verbose=False,
            dataloader_kwargs={"shuffle": True},
        )

    def predict(self, x):
        return self.model.predict(x, verbose=False)


class Lightning(Trainer):
    def __init__(self, module, batch_size):
        import lightning

        class Wrapper(lightning.LightningModule):
            def forward(self, x):
                return self.inner(x)

            def training_step(self, batch):
                return F.cross_entropy(self.inner(batch[0]), batch[1])

            def configure_optimizers(self):
                return optimizer

        super().__init__(module, batch_size)
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        optimizer = torch.optim.Adam(module.parameters(), RATE)
        self.wrapper = Wrapper()
        self.wrapper.inner = module
        self.trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=0)

    def fit(self, x, y, epochs):
        self.trainer.fit_loop.max_epochs += epochs
        self.trainer.fit(self.wrapper, self.loader(x, y))

    def predict(self, x):
        # Lightning has no batch size of its own, so it gets the largest of the others': skorch's.
        batches = self.trainer.predict(self.wrapper, DataLoader(torch.from_numpy(x), 128))
        return torch.cat(batches).numpy()


class Textbook(Trainer):
    def __init__(self, module, batch_size):
        super().__init__(module, batch_size)
        self.optimizer = torch.optim.Adam(module.parameters(), RATE)

    def fit(self, x, y, epochs):
        loader = self.loader(x, y)
        for _ in range(epochs):
            for inputs, labels in loader:
                self.optimizer.zero_grad()
                F.cross_entropy(self.module(inputs), labels).backward()
                self.optimizer.step()


class ScikitLearn(Trainer):
    """scikit-learn's own MLP, with the module's widths but its own first weights."""

    def __init__(self, module, batch_size):
        from sklearn.neural_network import MLPClassifier

        super().__init__(module, batch_size)
        widths = [layer.out_features for layer in module if isinstance(layer, nn.Linear)]
        self.classes = np.arange(widths.pop())
        self.net = MLPClassifier(widths, alpha=0, batch_size=batch_size, learning_rate_init=RATE)
        self.net.set_params(random_state=np.random.RandomState(0))

    def fit(self, x, y, epochs):
        for _ in range(epochs):
            self.net.partial_fit(x, y, classes=self.classes)

    def loss(self, x, y):
        return float(-np.log(self.net.predict_proba(x)[np.arange(len(y)), y]).mean())


DEFAULT, COMPILED, JAX = "kerastorch", "kerastorch, jit_compile=True", "Keras on JAX"
PEERS = {"Keras": Keras, "skorch": Skorch, "Poutyne": Poutyne, "Lightning": Lightning}
TRAINERS = {
    DEFAULT: Kerastorch,
    COMPILED: KerastorchCompiled,
    **PEERS,
    JAX: KerasOnJax,
    "textbook loop": Textbook,
    "scikit-learn": ScikitLearn,
}
