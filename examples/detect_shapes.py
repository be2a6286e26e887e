"""Train torchvision's Faster R-CNN on drawn shapes, until its mean average precision passes 0.5."""

import argparse
import random

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.transforms.functional import to_tensor

import kerastorch as kt

SHAPES = {1: "rectangle", 2: "ellipse"}  # Class 0 is the background.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train on a few pictures, once")
args = parser.parse_args()


def picture():
    """Draw one to three shapes, each in its own quarter, and return the image and its target."""
    image, boxes, labels = Image.new("RGB", (64, 64)), [], []
    for corner in random.sample([(0, 0), (32, 0), (0, 32), (32, 32)], random.randint(1, 3)):
        width, height, label = random.randint(14, 30), random.randint(14, 30), random.randint(1, 2)
        x, y = corner[0] + random.randint(0, 32 - width), corner[1] + random.randint(0, 32 - height)
        draw = getattr(ImageDraw.Draw(image), SHAPES[label])
        draw([x, y, x + width - 1, y + height - 1], tuple(random.choices(range(80, 256), k=3)))
        boxes.append([x, y, x + width, y + height])
        labels.append(label)
    return to_tensor(image), {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


def block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class StopWhenGood(kt.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        print(f"Epoch {epoch + 1}: loss {logs['loss']:.3f}, val_map {logs['val_map']:.3f}")
        self.model.stop_training = logs["val_map"] > 0.5


kt.set_random_seed(0)
counts = (8, 2, 2) if args.quick else (400, 100, 100)
training, validation, test = ([picture() for _ in range(count)] for count in counts)

backbone = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 32, 1), block(32, 32, 1))
backbone.out_channels = 32
net = FasterRCNN(
    backbone,
    min_size=64,
    max_size=64,
    rpn_anchor_generator=AnchorGenerator(sizes=((22,),), aspect_ratios=((1.0,),)),
    rpn_post_nms_top_n_train=32,
    rpn_post_nms_top_n_test=16,
    box_head=TwoMLPHead(32 * 7 * 7, 128),
    box_predictor=FastRCNNPredictor(128, len(SHAPES) + 1),
)

model = kt.Model(net)
model.compile("adamw", learning_rate=2e-3, validation_metrics=[MeanAveragePrecision()])
history = model.fit(
    training,
    batch_size=8,
    epochs=1 if args.quick else 20,
    validation_data=validation,
    callbacks=[StopWhenGood()],
    verbose=0,
)
model.save("detector.h5")

model = kt.Model.load("detector.h5")
scores = model.evaluate(test, verbose=0, return_dict=True)
print(f"On new pictures: mAP {scores['map']:.3f}, and {scores['map_50']:.3f} at an overlap of 0.5")
(found,) = model.predict([test[0][0]], verbose=0)
for box, label, score in zip(found["boxes"], found["labels"], found["scores"], strict=True):
    if score > 0.5:
        print(f"{SHAPES[label]} at {box.round().tolist()} ({score:.0%})")
