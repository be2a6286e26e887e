"""Optimizers with the arguments and defaults of Keras's, built on those of torch.

Pass one to `compile`, which builds the matching torch optimizer for the module's parameters and
stores it as `model.optimizer`. A name such as `compile("adam")` gives torch's class with torch's
defaults instead. From the same initial weights, training closely follows Keras's, and each class
notes where its arithmetic differs. Keras's learning-rate schedules are in
`kerastorch.optimizers.schedules`.

Example:
    >>> import torch, kerastorch as kt
    >>> model = kt.Model(torch.nn.Linear(8, 2))
    >>> rate = kt.optimizers.schedules.CosineDecay(1e-2, decay_steps=100)
    >>> optimizer = kt.optimizers.Adam(rate, weight_decay=1e-2, clipnorm=1.0)
    >>> model.compile(optimizer, "cross_entropy")
    >>> isinstance(model.optimizer, torch.optim.Adam)
    True

**Sparse embeddings.** An embedding with `sparse=True` has sparse gradients, which most optimizers
cannot use. `"sgd"` and `"adagrad"` can, without weight decay. For Adam, give each submodule its own
optimizer, as in `compile({"embedding": "sparseadam", "head": "adam"})`. Any other combination
raises an error before the first update, which shows that dict for your module.

**Other libraries.** `compile` also takes their optimizers and schedulers:

- A Hugging Face scheduler, such as that of `get_linear_schedule_with_warmup`, is stepped after each
  update.
- A timm scheduler is stepped after each epoch or each update, as its `t_in_epochs` says.
- The `lr_scale` that timm's `layer_decay` gives to parameter groups is applied with any scheduler,
  or with none. Groups whose rates already differ are left alone, except by timm's and Keras's
  schedules.
- A schedule-free optimizer has its `train()` and `eval()` called at the right times, so callbacks,
  validation, `predict` and saved files see the averaged weights. BatchNorm still gathers its
  statistics at the training weights, and a thread that predicts during `fit` may see those weights.
"""

from typing import TYPE_CHECKING

from kerastorch._base.missing_names import explain_missing
from kerastorch.optimizers import schedules
from kerastorch.optimizers._keras import (
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    Nadam,
    RMSprop,
)
from kerastorch.optimizers._muon import MuonWithAdamW
from kerastorch.optimizers._recipe import Optimizer

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "MuonWithAdamW",
    "Nadam",
    "Optimizer",
    "RMSprop",
    "schedules",
]

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = explain_missing(
        __name__,
        {
            "Lamb Lion": "Torch has none. Pass the class in timm.optim to compile().",
            "Ftrl": "Torch has none. Adagrad with regularizers={'*': L1()} is the nearest.",
            "LossScaleOptimizer": "compile(precision='mixed_float16') scales the loss by itself.",
            "ScheduleFreeAdamW": "Pass schedulefree.AdamWScheduleFree to compile().",
            "MultiOptimizer OptimizerMap": "Pass a dict by submodule: compile({'head': Adam()}).",
            "legacy": "Use the classes of kerastorch.optimizers itself.",
            "get serialize deserialize": "compile() takes names, and save() keeps the optimizer.",
        },
    )
