"""Which of two arguments is the target: in a user's function, and in a direct call of ours."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from kerastorch._base.messages import plain_name
from kerastorch.losses._trials import Trial, agree_when_swapped

# How clearly a word names the target (above 0) or the prediction (below). A word for the role
# outweighs a word for the content, as in `pred_labels` and `target_probs`.
_WORDS = {
    2: "true truth groundtruth gt gold target tgt targ teacher desired ideal yt",
    1: "label lbl actual real observed obs expected correct reference ref",
    -1: "output out logit prob proba probability probabilities logprob score",
    -2: "pred predict predicted prediction hat estimate estimated est forecast recon "
    "reconstruction reconstructed student yp yh",
}
_PATTERNS = {n: re.compile(f"[xy]?({'|'.join(words.split())})s?") for n, words in _WORDS.items()}

Method = TypeVar("Method", bound=Callable[..., Any])


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _clarity(name: str) -> int:
    words = [plain_name(name), *re.split(r"[_\d]+", snake_case(name))]
    found = {n for n, pattern in _PATTERNS.items() if any(map(pattern.fullmatch, words))}
    strongest = max(map(abs, found), default=0)
    return sum(n for n in found if abs(n) == strongest)


def _positional_names(function: Any) -> list[str]:
    function = getattr(function, "_orig_mod", function)  # Under torch.compile.
    if isinstance(function, nn.Module) and type(function).__call__ is nn.Module.__call__:
        function = function.forward
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        return [one.name for one in function.schema.arguments if one.name != "self"]  # type: ignore[union-attr]
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def target_first_by_name(function: Any) -> bool | None:
    """Say whether a callable takes the target first. `None` if its parameters do not tell."""
    source = getattr(getattr(function, "forward", function), "__module__", None) or ""
    if source.startswith(("torch.nn.", "torch._C._nn")):
        return False
    first, second, *_ = [*map(_clarity, _positional_names(function)), 0, 0]
    return None if first == second else first > second


def target_first(
    function: Callable[..., Any],
    y_true: Any,
    y_pred: Any,
    *,
    through: Callable[[Any, Any], Any] | None = None,
    gradient: bool = False,
) -> bool:
    """Say whether a user's callable takes the target first, or raise if nothing shows it.

    Where the names do not tell, copies of the callable are tried in both orders, so keep the
    answer. The random state and the callable's own state stay as they were.

    Args:
        function: The callable, whose first two parameters are read.
        y_true: The targets of one batch.
        y_pred: The output for that batch.
        through: What to try in place of a callable that returns nothing. For `update_state` it
            is a `partial` over the metric, which resets it, updates it and returns its result.
        gradient: Whether the two orders must also agree in the gradient, as for a loss.
    """
    if (named := target_first_by_name(function)) is not None:
        return named
    trials = [Trial(through or function, is_first, y_true, y_pred) for is_first in (False, True)]
    return chosen_trial(function, trials, gradient).target_first


def chosen_trial(function: Any, trials: list[Trial], gradient: bool) -> Trial:
    """Return the one order that runs, or the first of two that give the same."""
    usual, swapped = trials
    if usual.fault != swapped.fault:
        return min(trials, key=lambda trial: trial.fault)
    if usual.fails:
        usual.function(usual.y_pred, usual.y_true)  # So that the user sees its own error.
    elif agree_when_swapped(usual, swapped, gradient):
        return usual
    title = getattr(function, "__qualname__", type(function).__name__).split("<locals>.")[-1]
    names = ", ".join(_positional_names(function)[:2]) or "*args"
    raise TypeError(
        f"{title} takes ({names}), which does not say which is the target, and the order changes "
        "its result. Name its parameters y_true and y_pred, in either order. If it is not yours, "
        "wrap it in a function that does."
    )


def checks_order(method: Method) -> Method:
    """Make a method call `self._check_order(first, second)` where both come by position."""

    @wraps(method)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 1:
            self._check_order(*arguments[:2])
        return method(self, *arguments, **keywords)

    return cast(Method, checked)


def check_call_order(
    user: str,
    y_true: Any,
    y_pred: Any,
    *,
    of_classes: bool,
    ignored: int = -100,
    bounds: tuple[float, float] | None = None,
) -> None:
    """Refuse a direct call by position whose first argument is evidently the prediction.

    Args:
        user: What was called, for the message.
        y_true: The first argument.
        y_pred: The second.
        of_classes: Whether targets are labels, or shares from 0 to 1.
        ignored: The label that marks padding.
        bounds: What a target of the prediction's size lies within, if it cannot be class indices.
    """
    if not isinstance(y_true, Tensor) or not isinstance(y_pred, Tensor) or y_pred.requires_grad:
        return
    if y_true.requires_grad:
        reason: str | None = "has a gradient, and the second has none"
    else:
        reason = _why_not_classes(y_true, y_pred, ignored, bounds) if of_classes else None
    if reason is not None:
        raise ValueError(
            f"{user} takes (y_true, y_pred), but its first argument {reason}, so it seems to be "
            "the prediction. Swap the two. If the order is right, pass them by keyword."
        )


def keywords_needed(user: str) -> TypeError:
    """Return the error for a call by position, where values cannot show a mistaken order."""
    return TypeError(
        f"{user} gives another number if its arguments are swapped, and their values cannot show "
        f"which is which. Pass them by keyword: {user}(y_true=..., y_pred=...)."
    )


def value_range(values: Tensor) -> tuple[float, float] | None:
    """Return the least and the greatest value, or `None` where they cannot be read."""
    if torch.compiler.is_compiling() or not values.numel() or values.is_complex():
        return None
    try:
        low, high = torch.stack(values.detach().float().aminmax()).tolist()
    except RuntimeError:  # Under vmap, or on the meta device.
        return None
    return low, high


def check_probabilities(user: str, y_pred: Tensor) -> None:
    """Refuse values outside 0 to 1 in a direct call that takes probabilities."""
    low, high = value_range(y_pred) or (0, 1)
    if low < -1e-4 or high > 1 + 1e-4:
        raise ValueError(
            f"{user} takes probabilities, but y_pred holds values from {low:.3g} to {high:.3g}. "
            "If they are logits, give it from_logits=True."
        )


def _why_not_classes(
    y_true: Tensor, y_pred: Tensor, ignored: int, bounds: tuple[float, float] | None
) -> str | None:
    target = y_true.float()
    target = target.masked_fill(target == ignored, 0)
    if (found := value_range(target)) is None:
        return None
    has_fractions = bool(target.frac().abs().gt(0).any())
    is_larger = target.numel() > y_pred.numel()
    is_bounded = has_fractions or is_larger or (bounds and target.numel() == y_pred.numel())
    low, high = bounds or (0, 1)
    if is_bounded and (found[0] < low or found[1] > high):
        return f"holds values from {found[0]:.3g} to {found[1]:.3g}, as no target does"
    if not has_fractions:
        return None
    is_hard = set(y_pred.unique().tolist()) - {ignored} == {0, 1}
    if is_hard or is_larger or not y_pred.is_floating_point():
        return "holds fractions, and the second holds labels"
    return None
