"""Classes for the tests that load a file in another process. Importing this needs only torch."""

import torch
import torch.nn.functional as F
from torch import nn


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class OwnNet(nn.Module):
    def __init__(self, width, *, activation):
        super().__init__()
        self.activation, self.repeats = activation, {"mix": 2}
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(4, width))
        self.mix, self.tied = nn.Linear(width, width), nn.Linear(width, width)
        self.tied.weight = self.mix.weight
        self.head = nn.Linear(width, 3)
        self.head.bias.requires_grad = False
        self.register_buffer("shift", torch.randn(width), persistent=False)
        self.scale = torch.rand(width)

    def forward(self, x):
        x = self.first(x) * self.scale + self.shift
        for _ in range(self.repeats["mix"]):
            x = F.dropout(self.activation(self.mix(x)), 0.2, self.training)
        return self.head(self.tied(x))


def predict_and_train_on(model, x, y):
    """Return what must be the same for a model and its copy from a file."""
    before = model.predict(x, verbose=0)
    torch.manual_seed(1)
    history = model.fit(x, y, batch_size=2, verbose=0).history
    return {
        "predictions": torch.from_numpy(before["logits"] if isinstance(before, dict) else before),
        "loss": history["loss"],
        "learning_rate": history["learning_rate"],
        "weights": dict(model.module.state_dict()),
    }
