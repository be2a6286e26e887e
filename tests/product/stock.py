"""Tiny stock models, their data, and what a new process does with their files.

`python -m tests.product.stock FOLDER` loads each model there, and writes what it makes of its data.
"""

import multiprocessing
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import kerastorch as kt
from kerastorch._devices import launch

SIZES = {
    "vocab_size": 12,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def sentences(lengths=(2, 9, 3, 7, 2, 8, 4, 6)):
    return [{"input_ids": torch.randint(3, 12, (length,))} for length in lengths]


def pad(samples):
    ids = pad_sequence([one["input_ids"] for one in samples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def words(ids):
    return [" ".join(f"w{one}" for one in row if one > 2) for row in ids.tolist()]


class Translator(kt.Model):
    def predict_step(self, batch):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        return words(self.module.generate(**inputs, max_new_tokens=4))

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        if self.module.training:
            return {}
        return super().compute_metrics(x, words(y), self.predict_step(x))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(2, 4)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + self.training * torch.randn_like(mean) * (log_variance / 2).exp()
        output = self.decoder(code)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return {"output": output, "error": (output - x).square().mean(), "kl": divergence.mean()}


def detector(kind):
    from torchvision.models import detection

    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8))
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 32, "max_size": 40}
    if kind == "retinanet":
        net = detection.RetinaNet(backbone, 3, anchor_generator=anchors, score_thresh=0, **sizes)
        for layer in net.head.classification_head.modules():
            if isinstance(layer, nn.Conv2d):  # Else rounding would rank the scores.
                nn.init.kaiming_normal_(layer.weight)
        return net
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_head=detection.faster_rcnn.TwoMLPHead(4 * 49, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        **sizes,
    )


def pictures(count=5):
    """Return images of two sizes, with no, one or two objects."""
    boxes, labels = torch.tensor([[0.0, 0, 17, 17], [8, 8, 25, 25]]), torch.tensor([1, 2])
    return [torch.rand(3, 32 + 8 * (index % 2), 32) for index in range(count)], [
        {"boxes": boxes[: index % 3], "labels": labels[: index % 3], "image_id": index}
        for index in range(count)
    ]


def graphs(by_node=False):
    from torch_geometric.data import Data

    def graph(nodes):
        y = torch.arange(nodes) % 2 if by_node else torch.tensor([nodes % 2])
        return Data(torch.randn(nodes, 3), torch.randint(nodes, (2, 6)), y=y)

    return [graph(nodes) for nodes in (3, 9, 4, 6, 7)]


def graph_classifier():
    from torch_geometric import nn as layers

    steps = [(layers.GCNConv(3, 4), "x, edge_index -> x"), nn.ReLU()]
    steps += [(layers.global_mean_pool, "x, batch -> x"), nn.Linear(4, 2)]
    return layers.Sequential("x, edge_index, batch", steps)


def use(model, data, options):
    """Evaluate, predict, and go on training."""
    scores = model.evaluate(*data, verbose=0, return_dict=True, **options)
    outputs = model.predict(data[0], verbose=0, pad_value=0, **options)
    torch.manual_seed(0)
    model.fit(*data, verbose=0, **options)
    return scores, outputs, {key: one.cpu() for key, one in model.module.state_dict().items()}


def main(folder):
    for path in sorted(folder.glob("*.h5")):
        model = kt.Model.load(path, "cpu", custom_objects=[Translator, VAE])
        data, options = torch.load(path.with_suffix(".data"), weights_only=False)
        if path.stem == "workers":
            # Forked, since a fresh worker would spend many seconds on its imports.
            launch.get_context = lambda _: multiprocessing.get_context("fork")
            model.to(["cpu", "cpu"]).fit(*data, verbose=0, **options)
            results = model.module.state_dict()
        else:
            results = use(model, data, options)
        torch.save(results, path.with_suffix(".results"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
