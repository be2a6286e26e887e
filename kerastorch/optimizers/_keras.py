"""Keras's arguments and defaults, as those of torch's optimizers."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn, optim

from kerastorch.optimizers._groups import split
from kerastorch.optimizers._muon import MuonWithAdamW, check_sized, embeddings_of
from kerastorch.optimizers._recipe import Decay, Optimizer, Rate


class SGD(Optimizer):
    """Gradient descent, with momentum if you ask for it."""

    _kind = optim.SGD

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.momentum, self.nesterov = momentum, nesterov
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        # Without momentum the two forms are one, and torch refuses Nesterov's.
        return {"momentum": self.momentum, "nesterov": bool(self.nesterov and self.momentum)}

    def _decays_apart(self) -> bool:
        return not self.momentum


class RMSprop(Optimizer):
    """Divides each gradient by the root of a running mean of its square."""

    _kind = optim.RMSprop

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.rho, self.momentum, self.epsilon, self.centered = rho, momentum, epsilon, centered
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        same = {"momentum": self.momentum, "centered": self.centered}
        return {"alpha": self.rho, "eps": self.epsilon, **same}


class Adam(Optimizer):
    """Adam.

    Example:
        >>> Adam(3e-4, clipnorm=1.0).learning_rate
        0.0003
    """

    _kind: ClassVar[type[optim.Optimizer]] = optim.Adam

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.beta_1, self.beta_2, self.epsilon, self.amsgrad = beta_1, beta_2, epsilon, amsgrad
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        apart = {"decoupled_weight_decay": True} if self._kind is optim.Adam else {}
        return {**_moments(self), "amsgrad": self.amsgrad, **apart}

    def _decays_apart(self) -> bool:
        return True


class AdamW(Adam):
    """Adam, with a weight decay of 0.004 unless you give another."""

    _kind = optim.AdamW

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        weight_decay: Decay = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, **common)


class _WithMoments(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        return _moments(self)


def _moments(recipe: Adam | _WithMoments) -> dict[str, Any]:
    return {"betas": (float(recipe.beta_1), float(recipe.beta_2)), "eps": recipe.epsilon}


class Adamax(_WithMoments):
    """Adam, with a running maximum in place of the mean square."""

    _kind = optim.Adamax


class Nadam(_WithMoments):
    """Adam with Nesterov's momentum."""

    _kind = optim.NAdam

    def _options(self) -> dict[str, Any]:
        # Keras's momentum rises with 0.96 ** step, and torch's with 0.96 ** (step * this).
        return {**_moments(self), "momentum_decay": 1.0, "decoupled_weight_decay": True}

    def _decays_apart(self) -> bool:
        return True


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far."""

    _kind = optim.Adagrad

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.initial_accumulator_value, self.epsilon = initial_accumulator_value, epsilon
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        # Keras adds epsilon under the root, which is the same as starting the sum with it.
        return {
            "initial_accumulator_value": self.initial_accumulator_value + self.epsilon,
            "eps": 0,
        }


class Adadelta(Optimizer):
    """Scales each step by the ratio of recent steps to recent gradients."""

    _kind = optim.Adadelta

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        self.rho, self.epsilon = rho, epsilon
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        return {"rho": self.rho, "eps": self.epsilon}


class Adafactor(Optimizer):
    """Keeps a matrix's mean squares by row and by column only, to save memory."""

    _kind = optim.Adafactor

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        weight_decay: Decay = None,
        **common: Any,
    ) -> None:
        if not relative_step:
            raise ValueError(
                "Torch's Adafactor always keeps the rate below 1 / sqrt(step). Leave relative_step "
                "out, or use transformers.Adafactor."
            )
        self.beta_2_decay, self.epsilon_1, self.epsilon_2 = beta_2_decay, epsilon_1, epsilon_2
        self.clip_threshold, self.relative_step = clip_threshold, relative_step
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        epsilons = (math.sqrt(self.epsilon_1), self.epsilon_2)  # Torch squares the first.
        return {"beta2_decay": self.beta_2_decay, "eps": epsilons, "d": self.clip_threshold}


class Muon(Optimizer):
    """Muon for the matrices, and AdamW for other shapes, embeddings and `exclude_layers`.

    `exclude_layers` holds regular expressions, which are looked for in the parameters' names.
    """

    _kind = MuonWithAdamW

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        adam_weight_decay: float | None = 0.004,
        epsilon: float = 1e-7,
        weight_decay: Decay = 0.004,
        *,
        exclude_layers: Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float = 3.4445,
        muon_b: float = -4.775,
        muon_c: float = 2.0315,
        adam_lr_ratio: float = 1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        **common: Any,
    ) -> None:
        if rms_rate != 0.2:
            raise ValueError(
                f"rms_rate={rms_rate}, but torch's Muon has only 0.2. Leave it out, and change "
                "learning_rate and adam_lr_ratio instead."
            )
        if adam_lr_ratio != 1 and isinstance(learning_rate, Mapping):
            raise ValueError("adam_lr_ratio cannot go with rates by pattern. Keep one of the two.")
        self.adam_beta_1, self.adam_beta_2, self.epsilon = adam_beta_1, adam_beta_2, epsilon
        self.adam_weight_decay, self.adam_lr_ratio = adam_weight_decay, adam_lr_ratio
        self.exclude_layers, self.exclude_embeddings = exclude_layers, exclude_embeddings
        self.muon_a, self.muon_b, self.muon_c, self.rms_rate = muon_a, muon_b, muon_c, rms_rate
        self.momentum, self.ns_steps, self.nesterov = momentum, ns_steps, nesterov
        super().__init__(learning_rate, weight_decay, **common)

    def _options(self) -> dict[str, Any]:
        return {
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "ns_steps": self.ns_steps,
            "ns_coefficients": (self.muon_a, self.muon_b, self.muon_c),
            "adjust_lr_fn": "match_rms_adamw",
            "adamw_options": {
                "betas": (self.adam_beta_1, self.adam_beta_2),
                "eps": self.epsilon,
                "weight_decay": self.adam_weight_decay or 0.0,
            },
        }

    def _decays_apart(self) -> bool:
        return True

    def _arrange(self, groups: list[Any], module: nn.Module) -> list[Any]:
        named = dict(module.named_parameters())
        check_sized(named.values(), "Muon")
        rest = embeddings_of(module) if self.exclude_embeddings else set()
        rest |= {id(parameter) for parameter in named.values() if parameter.ndim != 2}
        for expression in self.exclude_layers or ():
            if not (found := {id(p) for name, p in named.items() if re.search(expression, name)}):
                raise ValueError(
                    f"exclude_layers: {expression!r} is in no parameter's name. They have torch's "
                    f"names, such as {list(named)[:2]}."
                )
            rest |= found
        scale = {} if self.adam_lr_ratio == 1 else {"lr_scale": self.adam_lr_ratio}
        return split(groups, rest, use_muon=False, **scale)
