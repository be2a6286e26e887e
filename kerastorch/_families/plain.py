"""Any module: fitting a batch's inputs to the parameters of `forward`.

The other families subclass this one, and each overrides only where its library differs.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from kerastorch._base.layers import parts_of
from kerastorch._base.tree import describe
from kerastorch.losses._heads import Head
from kerastorch.losses._own import entry, is_tokens

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Pass(NamedTuple):
    """What the module is being run for."""

    training: bool
    module_loss: bool  # `compile` was given no loss, so the module computes it.
    custom_loss: bool  # The model overrides `compute_loss`.
    ignored: tuple[int, ...]  # The labels that do not count.


class Family:
    takes_samples = False  # A list of images is one input.
    adds_losses = False  # `with_losses` does something.
    is_built = True  # Every weight exists, if only as a lazy one.

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.signature = self._signature()
        parameters = self.signature.parameters
        self.names_labels = "labels" in parameters
        self.takes_labels = self.names_labels or any(
            p.kind is p.VAR_KEYWORD for p in parameters.values()
        )
        self._forms: dict[Any, str] = {}
        self._told = [part for part in parts_of(module) if _place_of_mode(part) is not None]
        # Why `in_mode` has work to do, which a captured graph would leave out.
        self.why_eager = "a forward has a `training` parameter." if self._told else None

    def _signature(self) -> inspect.Signature:
        # torch.compile's wrapper has one child, and a forward that takes anything.
        inner = dict(self.module.named_children()).get("_orig_mod", self.module)
        try:
            return inspect.signature(inner.forward)
        except (TypeError, ValueError):  # A traced module shows none.
            return inspect.signature(lambda *inputs, **keywords: None)

    def run(self, x: Any, labels: Any = None) -> Any:
        """Run the module. `labels` is for one that needs them, as `labels_for` says."""
        if labels is None and isinstance(x, Tensor) and None in self._forms and not self.why_eager:
            return self.module(x)
        inputs, keywords = self.bind(x, labels)
        if self.why_eager:
            return self.in_mode(self.module.training, lambda: self.module(*inputs, **keywords))
        return self.module(*inputs, **keywords)

    def in_mode(self, training: bool, function: Callable[[], T]) -> T:
        """Call `function`, during which a layer that takes `training=` is told its mode."""
        with ExitStack() as undo:
            for part in self._told:
                undo.enter_context(part.register_forward_pre_hook(_tell_mode, with_kwargs=True))
            return function()

    def bind(self, x: Any, labels: Any = None) -> Arguments:
        extra = {} if labels is None else {"labels": labels}
        key: Any = None
        if isinstance(x, Mapping):
            key = tuple(x)
        elif isinstance(x, list | tuple) and not isinstance(x, nn.utils.rnn.PackedSequence):
            key = len(x)
        cached = key if labels is None else (key, "labels")
        if cached not in self._forms:
            self._forms[cached] = self._form(x, key, extra)
        form = self._forms[cached]
        if form == "keywords":
            return (), {**x, **extra}
        return tuple(x) if form == "several" else (x[key[0]] if form == "value" else x,), extra

    def _fits(self, *inputs: Any, **keywords: Any) -> bool:
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError:
            return False
        return True

    def _form(self, x: Any, key: Any, extra: dict[str, Any]) -> str:
        takes = f"forward takes ({', '.join(self.signature.parameters)})"
        if self._told[:1] == [self.module] and not (isinstance(key, tuple) and "training" in key):
            extra = {**extra, "training": False}  # It may have no default.
        if isinstance(key, tuple):
            if all(isinstance(name, str) for name in key) and self._fits(**{**x, **extra}):
                return "keywords"
            if self._fits(x, **extra) and not set(key) & set(self.signature.parameters):
                return "value" if len(key) == 1 else "whole"
            raise TypeError(
                f"The input is {describe(x)}, but {takes}. Rename the keys to match. "
                "If one of them is the target, name it: y='label'."
            )
        if self._fits(*(x if isinstance(key, int) else [x]), **extra):
            return "several" if isinstance(key, int) else "whole"
        if key is None:
            raise TypeError(
                f"The input is {describe(x)}, but {takes}. Pass several inputs as a tuple, "
                "x=(a, b), or as batches of ((a, b), y)."
            )
        if all(isinstance(one, str) for one in x):
            raise TypeError(
                "The input is a batch of text, but a network needs numbers. For sentences, pass "
                "Model(net, preprocessor=preprocessing.Text())."
            )
        raise TypeError(
            f"The input is {describe(x)}, which means {key} inputs, but {takes}. If they are one "
            "input's samples, join them with numpy.stack. If forward takes the list itself, wrap "
            "it: x=(inputs,). If they are inputs and targets, pass them apart: fit(x, y)."
        )

    def labels_for(self, x: Any, y: Any, purpose: Pass) -> Any:
        """Return the targets if the module needs them, and else None."""
        # An override of compute_loss may want the labels itself, and forward not at all.
        takes = self.names_labels if purpose.custom_loss else self.takes_labels
        return y if purpose.module_loss and takes else None

    def read(self, x: Any, y: Any, y_pred: Any, purpose: Pass) -> tuple[Any, Any]:
        """Return the targets and the output as `compute_loss` gets them."""
        if y is None and purpose.module_loss and isinstance(x, Mapping):
            return x.get("labels"), y_pred
        return y, y_pred

    def scored(self, x: Any, y: Any, y_pred: Any, weight: Any, purpose: Pass) -> tuple[Any, ...]:
        """Return the targets, the output and the weights that losses and metrics are to see."""
        return y, y_pred, weight

    def predicted(self, x: Any, output: Any, size: int) -> tuple[Any, int]:
        """Return the part of the output that `predict` gives, and its number of rows."""
        return output, size

    def has_loss(self, purpose: Pass, y_pred: Any = None) -> bool:
        """Say whether such a pass gives a loss, going by its output once there is one."""
        return True

    def has_scores(self, purpose: Pass, y: Any) -> bool:
        """Say whether such a pass gives the metrics an output."""
        return True

    def describe_loss(self, head: Head) -> None:
        """Tell the head of the module's own loss what is known of that loss."""
        head.is_given_labels = self.names_labels

    def count(self, x: Any, y: Any, y_pred: Any) -> Tensor | None:
        """Return what the module's own loss is the mean over, if that is not its labels or rows."""
        mask = x.get("attention_mask") if isinstance(x, Mapping) else None
        if mask is None or not is_tokens(y):
            return None
        # One logit for each token, as in ELECTRA, where padding has labels too.
        if not mask.shape == y.shape == getattr(entry(y_pred, "logits"), "shape", None):
            return None
        count: Tensor = (mask.bool() & (y != -100)).sum()
        return count

    def predicts_next_token(self) -> bool | None:
        """Say whether each position predicts the next label. `None` if the module does not tell."""
        return None

    def with_losses(self, loss: Tensor) -> Tensor:
        """Add the losses that the layers have kept during the forward pass."""
        return loss

    def after_update(self) -> None:
        pass

    def set_frozen(self, patterns: Sequence[str], on: bool) -> Sequence[str]:
        """Freeze or thaw what only the library knows by name, and return the other patterns."""
        return patterns or ["*"]

    def sync_weights(self, frozen_by_us: bool = False) -> None:
        """Agree with the library on which weights exist and train."""

    def weights_apart(self) -> list[nn.Parameter]:
        """Return the weights that a pickle of the module would not share with its optimizer."""
        return []

    def take_weights(self, weights: list[nn.Parameter]) -> None:
        """Put those into the unpickled module."""


def _place_of_mode(layer: nn.Module) -> int | None:
    """Return how many arguments of `forward` come before `training`, if it has that parameter."""
    kind: Any = type(layer)
    return _place_in_class(kind)


@functools.lru_cache(256)
def _place_in_class(kind: Any) -> int | None:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError):  # As for a scripted module.
        return None
    for place, one in enumerate(parameters):
        if one.name == "training":
            return 2**31 if one.kind is one.KEYWORD_ONLY else place
    return None


def _tell_mode(layer: nn.Module, inputs: tuple[Any, ...], keywords: Any = None) -> Arguments | None:
    # There are no keywords if another thread has just removed this hook. Ours is there as well.
    if keywords is None or "training" in keywords or len(inputs) > (_place_of_mode(layer) or 0):
        return None
    return inputs, {**keywords, "training": layer.training}
