"""Models of transformers, also inside peft's wrappers or a module of the user's."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torch import nn

from kerastorch._families.plain import Family, Pass
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss, is_tokens

# In these tables of transformers, a model with no encoder predicts each next token.
_CAUSAL = (
    *("CAUSAL_LM", "CAUSAL_IMAGE_MODELING", "IMAGE_TEXT_TO_TEXT"),
    *("MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"),
)
# The causal table also has the decoders of these, which take labels that are shifted already.
_WITH_ENCODERS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_UNSHIFTED = ("cpmant", "musicgen_decoder", "musicgen_melody_decoder", "trocr", "xlm", "xlnet")
_UNLISTED = ("GPT2DoubleHeadsModel", "OpenAIGPTDoubleHeadsModel", "BlipTextLMHeadModel")


def pretrained_in(module: nn.Module) -> nn.Module | None:
    return next((part for part in module.modules() if hasattr(type(part), "config_class")), None)


class Pretrained(Family):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._model: Any = pretrained_in(module)
        self._config = getattr(self._model, "config", None)
        self._has_encoder = bool(getattr(self._config, "is_encoder_decoder", False))

    def labels_for(self, x: Any, y: Any, purpose: Pass) -> Any:
        decodes = self._has_encoder and self.takes_labels and hasattr(self._model, "generate")
        # Without them, BART would decode its own input.
        if decodes and is_tokens(y) and not (isinstance(x, Mapping) and "decoder_input_ids" in x):
            return y
        return super().labels_for(x, y, purpose)

    def describe_loss(self, head: Head) -> None:
        super().describe_loss(head)
        if getattr(self._config, "problem_type", None) == "multi_label_classification":
            head.spec.kind = "binary"
        is_ctc = any("ForCTC" in kind.__name__ for kind in type(self._model).__mro__)
        if is_ctc and isinstance(head.loss, ModuleLoss):
            head.loss.summed = getattr(self._config, "ctc_loss_reduction", None) == "sum"

    def predicts_next_token(self) -> bool | None:
        # A bare backbone has no loss. The module round it has, and may shift or not.
        if "labels" not in inspect.signature(self._model.forward).parameters:
            return None
        if self._has_encoder:
            return False
        classes = {kind.__name__ for kind in type(self._model).__mro__}
        kind = getattr(self._config, "model_type", None)
        whole = {name for table in _WITH_ENCODERS for name in _classes(table, kind)}
        if kind in _UNSHIFTED or (whole and classes.isdisjoint(whole)):
            return False
        listed = {name for table in _CAUSAL for name in _classes(table)}.union(_UNLISTED)
        # A model whose code comes from the hub is in no table, but transformers names its loss.
        has_causal_loss = getattr(self._model, "loss_type", None) == "ForCausalLM"
        return has_causal_loss or not classes.isdisjoint(listed)


def _classes(table: str, model_type: str | None = None) -> list[str]:
    """Return the names in one of transformers' tables: all, or those for one type of model."""
    tables = import_module("transformers.models.auto.modeling_auto")
    found = getattr(tables, f"MODEL_FOR_{table}_MAPPING_NAMES", {})
    entries = found.values() if model_type is None else [found.get(model_type, ())]
    return [name for one in entries for name in ([one] if isinstance(one, str) else one)]
