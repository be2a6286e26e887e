"""Each kind of network is saved here, then loaded and trained on in one fresh interpreter."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from kerastorch import Model
from tests.saving.networks import OwnNet, Recurrent, predict_and_train_on

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]


def with_small_head(make, channels):
    """Build AlexNet or VGG without their tens of millions of classifier weights."""
    with torch.device("meta"):
        net = make()
    net.avgpool = nn.AdaptiveAvgPool2d(1)
    net.classifier = nn.Sequential(nn.Dropout(), nn.Linear(channels, 3))
    for layer in net.to_empty(device="cpu").modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return net


def efficientnet():
    first = models.efficientnet.FusedMBConvConfig(1, 3, 1, 8, 8, 1)
    second = models.efficientnet.MBConvConfig(4, 3, 2, 8, 16, 2)
    norm = functools.partial(nn.BatchNorm2d, eps=1e-3)
    return models.EfficientNet([first, second], 0.2, num_classes=3, norm_layer=norm)


def regnet():
    blocks = models.regnet.BlockParams.from_init_params(4, 8, 8.0, 2.0, 8, se_ratio=0.25)
    return models.RegNet(blocks, num_classes=3)


def swin(**options):
    return models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], num_classes=3, **options)


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(24, 3))


def hugging_face(family):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=1, num_attention_heads=2, num_labels=3, **sizes
    )
    config.output_hidden_states = family == "Bert"  # Makes transformers install hooks.
    config.use_cache = False
    return getattr(transformers, f"{family}ForSequenceClassification")(config)


def hugging_face_schedule(optimizer):
    import transformers

    return transformers.get_cosine_schedule_with_warmup(optimizer, 0, 4)


IMAGES, SEQUENCES, TOKENS = (3, 32, 32), (6, 4), None
PLAIN = {"num_classes": 3, "aux_logits": False, "init_weights": False}
NETWORKS = {
    "alexnet": (lambda: with_small_head(models.alexnet, 256), (3, 63, 63)),
    "convnext": (
        lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)], 0.1, num_classes=3),
        IMAGES,
    ),
    "densenet": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=3), IMAGES),
    "efficientnet": (efficientnet, IMAGES),
    "googlenet": (lambda: models.GoogLeNet(**PLAIN), IMAGES),
    "inception": (lambda: models.Inception3(**PLAIN), (3, 75, 75)),
    "maxvit": (
        lambda: models.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 4, 0.1, num_classes=3),
        IMAGES,
    ),
    "mnasnet": (lambda: models.MNASNet(0.25, num_classes=3), IMAGES),
    "mobilenet_v2": (lambda: models.mobilenet_v2(width_mult=0.25, num_classes=3), IMAGES),
    "mobilenet_v3": (lambda: models.mobilenet_v3_small(width_mult=0.5, num_classes=3), IMAGES),
    "regnet": (regnet, IMAGES),
    "resnet": (lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 3), IMAGES),
    "resnext": (
        lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 3, groups=2, width_per_group=4),
        IMAGES,
    ),
    "shufflenet": (lambda: models.shufflenet_v2_x0_5(num_classes=3), IMAGES),
    "squeezenet": (lambda: models.squeezenet1_1(num_classes=3), IMAGES),
    "swin": (swin, IMAGES),
    "swin_v2": (lambda: swin(block=models.swin_transformer.SwinTransformerBlockV2), IMAGES),
    "vgg": (lambda: with_small_head(models.vgg11_bn, 512), IMAGES),
    "vit": (lambda: models.VisionTransformer(32, 8, 2, 2, 8, 16, num_classes=3), IMAGES),
    "lstm": (Recurrent, SEQUENCES),
    "transformer": (transformer, SEQUENCES),
    "bert": (lambda: hugging_face("Bert"), TOKENS),
    "llama": (lambda: hugging_face("Llama"), TOKENS),
    "own": (lambda: OwnNet(5, activation=F.silu), (4,)),
}

CHILD = """
import sys, pathlib, torch, kerastorch
from tests.saving.networks import predict_and_train_on
assert not {"torchvision", "transformers"} & sys.modules.keys()
for path in pathlib.Path(sys.argv[1]).glob("*.h5"):
    model = kerastorch.load_model(path, device="cpu")
    x, y, expected = torch.load(path.with_suffix(".pt"))
    try:
        torch.testing.assert_close(predict_and_train_on(model, x, y), expected, rtol=0, atol=0)
        print(path.stem, "identical")
    except AssertionError as error:
        print(path.stem, repr(error))
    if path.stem == "bert":
        print("hidden_states", len(model.module(x).hidden_states))
"""


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    torch.manual_seed(0)
    for name, (make, shape) in NETWORKS.items():
        x = torch.randint(1, 9, (2, 5)) if shape is TOKENS else torch.randn(2, *shape)
        y = torch.tensor([0, 2])
        model = Model(make(), device="cpu")
        scheduler = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
        model.compile(
            lambda parameters: torch.optim.SGD(parameters, lr=1e-3, momentum=0.9),
            "cross_entropy",
            scheduler=hugging_face_schedule if shape is TOKENS else scheduler,
        )
        model.fit(x, y, verbose=0)
        model.save(folder / f"{name}.h5")
        torch.save((x, y, predict_and_train_on(model, x, y)), folder / f"{name}.pt")
    child = subprocess.run(
        [sys.executable, "-c", CHILD, folder],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    shutil.rmtree(folder)
    assert child.returncode == 0, child.stderr
    return dict(line.split(" ", 1) for line in child.stdout.splitlines())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_predicts_and_trains_on_bit_for_bit_in_a_new_process(verdicts, name):
    assert verdicts[name] == "identical"


def test_a_loaded_hugging_face_model_still_gives_its_hidden_states(verdicts):
    assert verdicts["hidden_states"] == "2"
