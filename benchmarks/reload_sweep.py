"""Save a model of each family, load it in a new process with no help, and compare the outputs.

    python benchmarks/reload_sweep.py [PATTERN ...]

Weights are random. Each load is in a fork of an interpreter that has imported none of the
libraries, so no model gains from another's imports; --together shares one process, for speed.
It fails if an output differs, or if `save` warns for other models than those that do not load.

--check also runs `model.check` and one step of `fit` on two samples, and fails on a refusal or on
a finding about the network's structure. --check-only does that alone, in this one process.
"""

import argparse
import fnmatch
import functools
import importlib
import multiprocessing
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import kerastorch as kt

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
    inception_v3:299 maxvit_t:224 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18
    resnext50_32x4d wide_resnet50_2 shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11
    vit_b_32:224 fasterrcnn_mobilenet_v3_large_320_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn
    maskrcnn_resnet50_fpn retinanet_resnet50_fpn ssd300_vgg16 ssdlite320_mobilenet_v3_large
    deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large raft_small:128
    r3d_18 mc3_18 r2plus1d_18 s3d:224 mvit_v2_s:224 swin3d_t quantized_mobilenet_v2"""
TIMM = """test_vit:160 test_byobnet test_convnext test_efficientnet test_mambaout test_nfnet
    test_resnet coat_lite_tiny:224 convit_tiny:224 crossvit_9_240:240 cs3darknet_focus_s
    dla46_c edgenext_xx_small efficientformerv2_s0:224 efficientvit_b0 eva02_tiny_patch14_224:224
    fastvit_t8 ghostnet_050 hrnet_w18_small levit_128s:224 maxvit_pico_rw_256:256
    mobilenetv4_conv_small_050 mobileone_s0 mobilevit_xxs pit_ti_224:224 poolformer_s12 pvt_v2_b0
    regnetx_002 repvit_m0_9 resnest14d rexnet_100 tiny_vit_5m_224:224 tf_mixnet_s
    xcit_nano_12_p16_224"""
TRANSFORMERS = {
    "AutoModelForCausalLM": """gpt2 llama mistral mixtral qwen2 qwen3 gemma gemma2 phi phi3 gpt_neox
        opt bloom falcon olmo2 mamba""",
    "AutoModelForSequenceClassification": "bert roberta distilbert albert electra deberta-v2 "
    "modernbert",
    "AutoModelForSeq2SeqLM": "t5 bart",
    "AutoModelForImageClassification": "vit dinov2 beit swin convnext resnet",
    "AutoModelForCTC": "wav2vec2",
}
TINY = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 64, "pad_token_id": 0, "d_ff": 32,
    "ffn_dim": 32, "word_embed_proj_dim": 32, "decoder_layers": 2, "decoder_attention_heads": 2,
    "num_decoder_layers": 2, "pooler_hidden_size": 32,
}  # fmt: skip
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 16, 16], "embed_dim": 12}


# These say nothing of a network's structure, and the weights and targets here are random.
OF_THE_NUMBERS = ("first_loss", "input_scale")


def from_torchvision(name, side):
    models = importlib.import_module("torchvision.models")
    builder = models.get_model_builder(name)
    kind = builder.__module__.split(".")[2]
    options = {"weights_backbone": None} if kind in ("detection", "segmentation") else {}
    if kind == "detection" and not name.startswith("ssd"):
        options |= {"min_size": side, "max_size": side, "num_classes": 2}
        options |= {"box_detections_per_img": 2} if "rcnn" in name else {"score_thresh": 0.0}
        if "rcnn" in name:  # Training would take 512 regions of each image through the heads.
            options |= {"box_batch_size_per_image": 4, "rpn_post_nms_top_n_test": 16}
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": False}
    x = torch.rand(1, 3, *[16] * (kind == "video"), side, side)
    inputs = {"detection": ([x[0]],), "optical_flow": (x, x.flip(3))}.get(kind, (x,))
    return builder(weights=None, **options), inputs, {}


def from_timm(name, side):
    return importlib.import_module("timm").create_model(name), (torch.rand(1, 3, side, side),), {}


def from_transformers(name, task):
    library = importlib.import_module("transformers")
    default = library.AutoConfig.for_model(name)
    sizes = STAGES if hasattr(default, "depths") else TINY
    settable = [
        key
        for key in sizes
        if hasattr(default, key) and not isinstance(getattr(type(default), key, 0), property)
    ]
    config = library.AutoConfig.for_model(name, **{key: sizes[key] for key in settable})
    inputs = {"input_ids": torch.randint(3, 60, (1, 6))}
    if "Seq2Seq" in task:
        inputs["decoder_input_ids"], config.decoder_start_token_id = inputs["input_ids"], 0
    elif "Image" in task:
        inputs = {"pixel_values": torch.rand(1, 3, 224, 224)}
    elif "CTC" in task:
        inputs = {"input_values": torch.randn(1, 4000)}
    return getattr(library, task).from_config(config), (), inputs


def cases():
    lists = {"torchvision": (from_torchvision, TORCHVISION), "timm": (from_timm, TIMM)}
    for library, (build, names) in lists.items():
        for name, _, side in (entry.partition(":") for entry in names.split()):
            yield f"{library}/{name}", functools.partial(build, name, int(side or 64))
    for task, names in TRANSFORMERS.items():
        for name in names.split():
            yield f"transformers/{name}", functools.partial(from_transformers, name, task)


def outputs(net, args, kwargs):
    with torch.no_grad():
        return [one for one in tree_leaves(net.eval()(*args, **kwargs)) if torch.is_tensor(one)]


def reload(folder):
    """Return why the model in `folder` does not load, or None. A wrong output raises."""
    warnings.simplefilter("ignore")
    args, kwargs, expected = torch.load(folder / "expected.pt")
    try:
        net = kt.Model.load(folder / "model.h5", device="cpu").module
    except kt.LoadError as error:
        return str(error)
    torch.testing.assert_close(outputs(net, args, kwargs), expected, rtol=0, atol=0)
    return None


def built(build):
    torch.manual_seed(0)
    net, args, kwargs = build()
    for parameter in net.parameters():  # A head of zeros would hide all that lies before it.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    return net, args, kwargs


def all_outputs(y_pred, y_true):
    return sum(one.square().mean() for one in tree_leaves(y_pred))


def training_data(net, args, kwargs):
    """Return x, y and the loss, for two samples like the one that is given."""

    def two(one):
        if one.is_floating_point():
            return torch.cat([one, torch.rand_like(one)])
        return torch.cat([one, one.flip(1)])

    if kwargs:
        x = {key: two(one) for key, one in kwargs.items() if key != "decoder_input_ids"}
        is_labelled = "Classification" in type(net).__name__
        labels = (
            torch.tensor([0, 1]) if is_labelled else x.get("input_ids", torch.tensor([[3], [4]]))
        )
        return x | {"labels": labels}, None, None
    if isinstance(args[0], list):
        box = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
        box |= {"masks": torch.ones(1, 64, 64, dtype=torch.uint8)}
        box |= {"keypoints": torch.tensor([20.0, 20, 1]).repeat(1, 17, 1)}
        return list(two(args[0][0][None])), [box, box], None
    return tuple(map(two, args)), torch.zeros(2), all_outputs


def train(net, args, kwargs):
    x, y, loss = training_data(net, args, kwargs)
    model = kt.Model(net.train(), device="cpu")
    model.compile("sgd", loss, learning_rate=1e-3)
    findings = [one for one in model.check(x, y, overfit=False) if one.kind not in OF_THE_NUMBERS]
    assert not findings, findings
    model.fit(x, y, verbose=0)
    return "sound", ""


def save_and_load(net, args, kwargs, folder, pool):
    expected = outputs(net, args, kwargs)
    assert any(one.numel() for one in expected), "there is no output to compare"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kt.Model(net, device="cpu").save(folder / "model.h5")
    torch.save((args, kwargs, expected), folder / "expected.pt")
    refusal = pool.submit(reload, folder).result()
    warned = [str(one.message) for one in caught if "saved" in str(one.message)]
    assert bool(warned) == bool(refusal), f"save said {warned}, and load said {refusal}"
    return ("needs help", warned[0]) if warned else ("equal", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm/*'")
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--check-only", action="store_true")
    warnings.simplefilter("ignore")
    options, counts = parser.parse_args(), Counter()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kerastorch", "torch._dynamo"])
    each = None if options.together else 1
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=each) as pool,
    ):
        for name, build in cases():
            if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
                try:
                    case, results = built(build), []
                    if not options.check_only:
                        results.append(save_and_load(*case, Path(folder), pool))
                    if options.check or options.check_only:
                        results.append(train(*case))
                    verdict, reason = ", ".join(one[0] for one in results), results[0][1]
                except Exception as error:
                    verdict, reason = "FAILED", repr(error)
                counts[name.partition("/")[0], verdict] += 1
                print(f"{name:52} {verdict} {reason:.400}", flush=True)
    for (library, verdict), count in sorted(counts.items()):
        print(f"{library}: {count} {verdict}")
    raise SystemExit(any(verdict == "FAILED" for _, verdict in counts))


if __name__ == "__main__":
    main()
