"""Keras's arguments and defaults, as those of torch's optimizers."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

from torch import nn, optim

from kerastorch.optimizers._groups import split
from kerastorch.optimizers._muon import MuonWithAdamW, check_sized, embeddings_of
from kerastorch.optimizers._recipe import Decay, Optimizer, Rate, optimizer_args


@optimizer_args
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum. It builds `torch.optim.SGD`.

    With momentum, a change of the learning rate scales the whole velocity at once, whereas in Keras
    it takes effect gradually. With both momentum and `weight_decay`, the update is not compiled by
    `jit_compile`.

    Args:
        momentum: The share of the previous velocity that is kept in each update, such as 0.9. 0 is
            plain gradient descent.
        nesterov: Whether to use Nesterov momentum.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.optimizers import SGD
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile(SGD(0.1, momentum=0.9), "mse")
        >>> model.learning_rate
        0.1
    """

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


@optimizer_args
class RMSprop(Optimizer):
    """RMSprop, which divides each gradient by the root of a moving average of its square.

    It builds `torch.optim.RMSprop`, which adds `epsilon` after taking the root. Keras adds it
    before, and so takes smaller steps where gradients are below about 0.001. With momentum, a
    change of the learning rate acts at once, as for `SGD`. With `weight_decay`, the update is not
    compiled by `jit_compile`.

    Args:
        rho: The decay rate of the moving average. Torch calls it `alpha`.
        momentum: The share of the previous velocity that is kept in each update.
        centered: Whether to divide by an estimate of the gradient's standard deviation, instead of
            its root mean square.
    """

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


@optimizer_args
class Adam(Optimizer):
    """Adam, which scales each step by moving averages of the gradient and of its square.

    It builds `torch.optim.Adam`, which adds `epsilon` after the bias correction. Keras adds it
    before, and so takes smaller first steps where gradients are about as small as `epsilon`.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.optimizers import Adam
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> model = kt.Model(net)
        >>> model.compile(Adam({"0.*": 1e-4, "*": 1e-3}, global_clipnorm=1.0), "mse")
        >>> [group["lr"] for group in model.optimizer.param_groups]
        [0.0001, 0.001]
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


@optimizer_args
class AdamW(Adam):
    """Adam with decoupled weight decay. It builds `torch.optim.AdamW`.

    It differs from `Adam` only in the order of its arguments and in the default of `weight_decay`.
    That is Keras's 0.004, whereas `compile("adamw")` has torch's 0.01.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.optimizers import AdamW
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> model = kt.Model(net)
        >>> decay = {"*.bias": 0.0, torch.nn.LayerNorm: 0.0, "*": 0.05}
        >>> model.compile(AdamW(3e-4, weight_decay=decay), "mse")
        >>> [group["weight_decay"] for group in model.optimizer.param_groups]
        [0.0, 0.0, 0.05]
    """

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


@optimizer_args
class Adamax(_WithMoments):
    """A variant of Adam that divides by a decaying maximum of the gradient's magnitude.

    It builds `torch.optim.Adamax`.

    Args:
        beta_2: The decay rate of that maximum.
    """

    _kind = optim.Adamax


@optimizer_args
class Nadam(_WithMoments):
    """Adam with Nesterov momentum.

    It builds `torch.optim.NAdam`, with Keras's schedule for the momentum.
    """

    _kind = optim.NAdam

    def _options(self) -> dict[str, Any]:
        # Keras's momentum rises with 0.96 ** step, and torch's with 0.96 ** (step * this).
        return {**_moments(self), "momentum_decay": 1.0, "decoupled_weight_decay": True}

    def _decays_apart(self) -> bool:
        return True


@optimizer_args
class Adagrad(Optimizer):
    """Adagrad, which divides each gradient by the root of the sum of its squares so far.

    It builds `torch.optim.Adagrad`. Lazy layers must have their sizes before `compile`, so call
    `predict` on one sample first.

    Args:
        initial_accumulator_value: The value at which each sum of squares starts.
    """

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


@optimizer_args
class Adadelta(Optimizer):
    """Adadelta, which scales each gradient by the ratio of recent updates to recent gradients.

    It builds `torch.optim.Adadelta`. The default rate is Keras's 0.001. For the algorithm as it was
    published, and as torch runs it by default, pass `learning_rate=1.0`.

    Args:
        rho: The decay rate of the moving averages of the squared gradients and updates.
    """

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


@optimizer_args
class Adafactor(Optimizer):
    """Adafactor, which saves memory by tracking a matrix's squared gradients per row and column.

    It builds `torch.optim.Adafactor`. Each step is proportional to the parameter's root mean
    square, and to the smaller of `learning_rate` and `1 / sqrt(step)`.

    Args:
        beta_2_decay: The exponent in the decay rate of the moving averages, which is
            `1 - step ** beta_2_decay`.
        epsilon_1: A small number that keeps the denominator away from zero.
        epsilon_2: The least value used for a parameter's root mean square, so that a parameter
            which starts at zero still moves.
        clip_threshold: The largest root mean square that an update may have before it is scaled by
            the step size.
        relative_step: It must be `True`, since torch's class has no other mode.
    """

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


@optimizer_args
class Muon(Optimizer):
    """Muon for the weight matrices, and AdamW for all other parameters.

    Muon replaces each matrix's momentum with the nearest orthogonal matrix, approximately, before
    applying it. Parameters that do not have exactly two dimensions get AdamW, and by default so do
    embeddings. The output layer usually should too, so name it in `exclude_layers`.

    It builds a `MuonWithAdamW`. Torch orthogonalizes in bfloat16, whereas Keras uses the dtype of
    the weights. Lazy layers must have their sizes before `compile`.

    Args:
        adam_beta_1: AdamW's decay rate for the moving average of the gradient.
        adam_beta_2: AdamW's decay rate for the moving average of the squared gradient.
        adam_weight_decay: The weight decay of the parameters that get AdamW.
        epsilon: A small number that keeps AdamW's denominator away from zero.
        weight_decay: The weight decay of the matrices that get Muon. A dict by pattern, as for
            `learning_rate`, applies to every parameter that it matches.
        exclude_layers: Regular expressions. A parameter gets AdamW if one of them occurs in its
            name in `named_parameters()`. One that matches nothing is an error.
        exclude_embeddings: Whether `Embedding` and `EmbeddingBag` layers get AdamW.
        muon_a: The first coefficient of the Newton-Schulz iteration that orthogonalizes.
        muon_b: The second coefficient of that iteration.
        muon_c: The third coefficient of that iteration.
        adam_lr_ratio: AdamW's learning rate, as a multiple of `learning_rate`. It cannot be
            combined with a dict of rates.
        momentum: Muon's momentum.
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Whether Muon uses Nesterov momentum.
        rms_rate: The factor that matches the size of Muon's updates to AdamW's. It must be 0.2, the
            only value that torch has.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.optimizers import Muon
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> model = kt.Model(net)
        >>> model.compile(Muon(exclude_layers=["^2"]), "mse")
        >>> muon = [group for group in model.optimizer.param_groups if group["use_muon"]]
        >>> [parameter.shape for group in muon for parameter in group["params"]]
        [torch.Size([8, 4])]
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
        if scale and len(rest) == len(named) and isinstance(self._rate, Real):
            # A scale that all groups share is passed over, as it may have been applied already.
            scale["lr"] = float(self._rate) * self.adam_lr_ratio
        return split(groups, rest, use_muon=False, **scale)
