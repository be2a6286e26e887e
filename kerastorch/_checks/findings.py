"""What `Model.check` returns."""

import textwrap
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Finding:
    """One mistake that `Model.check` has found.

    There are ten kinds, of which `fit` also looks for the first three:

    - `"unregistered"`: A layer gets gradients but is not registered in the module, so it is neither
      trained nor saved. It is usually in a plain list or dict, is created in `forward`, or is an
      `nn.Parameter(...).to(device)`.
    - `"mixes_samples"`: In eval mode, one sample's output depends on the other samples or on its
      position in the batch. Usual causes are a missing `batch_first=True`, a softmax over axis 0,
      and `view` in place of `transpose`. A graph counts as one sample.
    - `"channels_last"`: A convolution gets images as `(N, H, W, C)`, the layout of Keras, Pillow
      and OpenCV.
    - `"no_gradient"`: A trainable weight affects the loss, but no gradient reaches it. Look for
      `detach`, `.data`, NumPy, `no_grad`, `argmax` or `round`.
    - `"random_in_eval"`: Two passes in eval mode differ, as with `F.dropout` without `training=`. A
      model that samples on purpose, such as a variational autoencoder, gets this finding too.
    - `"sees_future"`: The labels are the next tokens, and an output depends on a later token. Usual
      causes are a missing causal mask, a bidirectional layer, and a convolution that is padded on
      both sides.
    - `"reads_padding"`: A recurrent layer is read after so much padding that the tokens no longer
      affect the output. Pad at the start of each row, or pack the sequences.
    - `"first_loss"`: The first loss is not finite, or far above that of a constant guess, as with
      large initial weights, unscaled targets or the log of 0.
    - `"input_scale"`: The first layer with weights gets values above about 20, a column above 100,
      or nothing above 0.005. Usual causes are an unscaled table, and pixels that were divided by
      255 never or twice.
    - `"cannot_fit"`: The model cannot learn two samples at any learning rate, or the batch's loss
      explodes or does not move at the compiled rate. Check the rate, the last activation, and
      whether the weights all start at 0.

    Attributes:
        kind: One of the strings above.
        where: The dotted name of the layer or parameter, or `""` for the module itself.
        message: A description of the layer, the evidence and the fix.
    """

    kind: str
    where: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Findings(list[Finding]):
    """A list that prints as advice."""

    def __repr__(self) -> str:
        lines = (textwrap.fill(str(one), 100, subsequent_indent="    ") for one in self)
        return "\n".join(lines) or "The check found nothing wrong."


def label(module: nn.Module, name: str) -> str:
    """Name one of the module's layers in a sentence."""
    kind = type(dict(module.named_modules())[name]).__name__
    return f"the layer {name!r} ({kind})" if name else f"the module ({kind})"
