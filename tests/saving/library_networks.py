"""Tiny models of other libraries, each with its inputs. Importing this needs only torch."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

BOXES = [{"boxes": torch.tensor([[4.0, 4, 24, 24]]), "labels": torch.tensor([1])}]
TOKENS = torch.tensor([[1, 5, 3, 4]])
EDGES = torch.tensor([[0, 1, 2, 3], [1, 2, 0, 0]])


def outputs_and_gradients(net, inputs):
    def tensors(output):
        return [one for one in tree_leaves(output) if isinstance(one, torch.Tensor)]

    torch.manual_seed(1)
    with torch.no_grad():
        outputs = tensors(net.eval()(*inputs))
    sum(one.square().sum() for one in tensors(net.train()(*inputs))).backward()
    gradients = [one.grad for one in net.parameters() if one.grad is not None]
    assert outputs
    assert gradients
    return outputs, gradients


def detector(kind):
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils

    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8))
    backbone.out_channels = 4
    if kind == "ssd":
        anchors = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.6])
        backbone.out_channels = [4]
        net = detection.ssd.SSD(backbone, anchors, (32, 32), 2)
    else:
        net = detection.FasterRCNN(
            backbone,
            min_size=32,
            max_size=32,
            rpn_anchor_generator=anchor_utils.AnchorGenerator(((16,),), ((1.0,),)),
            box_head=detection.faster_rcnn.TwoMLPHead(4 * 49, 8),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
        )
    return net, ([torch.rand(3, 32, 32)], BOXES)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def checkpointed(reentrant=False):
    net = llama()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return net


def lora(net, **options):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(net, config)


def graph(kind):
    from torch_geometric import nn as layers

    x = torch.randn(4, 3)
    if kind == "sequence":
        steps = [(layers.SAGEConv(3, 4), "x, edges -> x"), nn.ReLU()]
        steps.append((layers.global_mean_pool, "x, graphs -> x"))
        return layers.Sequential("x, edges, graphs", steps), (x, EDGES, torch.tensor([0, 0, 1, 1]))
    return (layers.GCNConv(3, 4) if kind == "gcn" else layers.GAT(3, 4, 2)), (x, EDGES)


def timm_features():
    import timm

    return timm.create_model("test_byobnet", features_only=True), (torch.randn(2, 3, 32, 32),)


def quantization_aware():
    from torch.ao import quantization

    net = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net)


NETWORKS = {
    "faster_rcnn": lambda: detector("faster_rcnn"),
    "ssd": lambda: detector("ssd"),
    "checkpointed": lambda: (checkpointed(), (TOKENS,)),
    "lora": lambda: (lora(llama(), modules_to_save=["norm"]), (TOKENS,)),
    "lora_checkpointed": lambda: (lora(checkpointed(reentrant=True)), (TOKENS,)),
    "gcn": lambda: graph("gcn"),
    "gat": lambda: graph("gat"),
    "graph_sequence": lambda: graph("sequence"),
    "timm_features": timm_features,
    "quantization_aware": lambda: (quantization_aware(), (torch.randn(4, 3),)),
}
