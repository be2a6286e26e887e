"""One file for each way in which a module is called, and its output read."""

from torch import nn

from kerastorch._families.detection import Detector, is_detector
from kerastorch._families.graphs import GraphNetwork
from kerastorch._families.hugging_face import Pretrained, pretrained_in
from kerastorch._families.keras_layers import KerasLayers, keras_layers_in
from kerastorch._families.plain import Family, Pass

__all__ = ["Family", "GraphNetwork", "Pass", "family_of"]


def family_of(module: nn.Module) -> Family:
    """Choose by the module. Only a batch can show that it is a `GraphNetwork`."""
    plain = Family(module)
    if keras_layers_in(module):
        return KerasLayers(module)
    if is_detector(plain.signature):
        return Detector(module)
    return plain if pretrained_in(module) is None else Pretrained(module)
