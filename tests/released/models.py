"""The models that were pickled and saved, and what is asked of each once it is open again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch
from sklearn import metrics as sklearn_metrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torchmetrics import MetricCollection, classification

import kerastorch as kt
from kerastorch import losses, metrics, optimizers, schedules
from tests.released import data, keras_named, users


@dataclass
class Case:
    network: Callable[[], nn.Module] = users.mlp
    rows: tuple[Any, Any] = data.CLASSES
    # Arguments of compile, or a function that makes them where they hold state.
    options: Any = field(default_factory=dict)
    cls: type = kt.Model
    epochs: int = 2
    frozen: tuple[str, ...] = ()
    loose_batches: int = 0  # Calls of train_on_batch, before the model is kept and after.
    compiled: bool = True

    def build(self):
        kt.set_random_seed(0)
        model = self.cls(self.network(), "cpu")
        if self.frozen:
            model.freeze(*self.frozen)
        return self.compile(model) if self.compiled else model

    def compile(self, model):
        options = {"optimizer": "sgd", "loss": "cross_entropy", "learning_rate": 0.1}
        options |= self.options() if callable(self.options) else self.options
        if options["optimizer"] == "sgd":
            options.setdefault("optimizer_options", {"momentum": 0.5})
        model.compile(**options)
        return model

    def fit(self, model, epochs, **options):
        x, y = self.rows
        held_out = None if y is None or isinstance(y, str) else self.rows
        return model.fit(x, y, 4, epochs, 0, validation_data=held_out, **options)

    def trained(self):
        model = self.build()
        if self.epochs:
            self.fit(model, self.epochs)
        for _ in range(self.loose_batches):
            model.train_on_batch(*self.rows)
        return model

    def observe(self, model):
        """Use a model as its owner would, and return every result."""
        kt.set_random_seed(1)
        x, y = self.rows
        seen = {
            "class": type(model).__name__,
            "history": model.history and model.history.history,
            "modes": [part.training for part in model.module.modules()],
            "predictions": model.predict(x, verbose=0),
        }
        if not self.compiled:
            self.compile(model)
        seen["rates"] = {
            name: [float(group["lr"]) for group in optimizer.param_groups]
            for name, optimizer in model.optimizers.items()
        }
        seen["evaluation"] = model.evaluate(x, y, 4, 0, return_dict=True)
        seen["batches"] = [model.train_on_batch(x, y) for _ in range(self.loose_batches)]
        seen["next epoch"] = self.fit(model, self.epochs + 1, initial_epoch=self.epochs).history
        seen["weights"] = weights(model)
        if self.frozen:
            model.unfreeze()
        seen["new fit"] = self.fit(model, 1).history
        return seen


def weights(model):
    return [array.ravel() for array in model.get_weights()]


def case(rows=data.CLASSES, network=users.mlp, **options):
    return Case(network, rows, options)


def with_torchmetrics():
    collection = MetricCollection(
        {"p": classification.MulticlassPrecision(3), "r": classification.MulticlassRecall(3)}
    )
    listed = [classification.MulticlassAccuracy(3), classification.MulticlassAUROC(3), collection]
    return {"metrics": listed}


def chained(kind, **options):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.8)]
        return kind(optimizer=optimizer, schedulers=parts, **options)

    return make


class ReadyMade(Case):
    """The optimizer and scheduler are objects, and the optimizer holds one layer alone."""

    def compile(self, model):
        optimizer = torch.optim.Adam(model.module[2].parameters(), 0.05, amsgrad=True)
        model.compile(optimizer, "cross_entropy", scheduler=lr_scheduler.StepLR(optimizer, 1, 0.5))
        return model


class WithRateSet(Case):
    def trained(self):
        model = super().trained()
        model.learning_rate = 0.03
        return model


class Jitted(Case):
    """Compiling takes many seconds, so it trains on with a step that stays eager.

    The warning about that shows that the setting has lasted.
    """

    def observe(self, model):
        model.train_step = partial(kt.Model.train_step, model)
        with pytest.warns(Warning, match="jit_compile=True"):
            return super().observe(model)


ADAM = {"optimizer": "adam", "learning_rate": 0.02, "metrics": ["accuracy"]}
GAN = {
    "optimizer": {"generator": users.quick_adam, "critic": users.quick_adam},
    "loss": None,
    "learning_rate": None,
}
HEADS = {
    "loss": {"kind": "cross_entropy", "size": "mse"},
    "metrics": {"kind": ["accuracy"], "size": ["mae"]},
    "loss_weights": {"size": 0.3},
}
DICT_ROWS = ({"left": data.X, "right": data.X.flip(0)}, data.LABELS)
KEYED_ROWS = ({**DICT_ROWS[0], "answer": data.LABELS}, "answer")

MODELS = {
    "uncompiled": Case(users.normed, epochs=0, compiled=False),
    "unfitted": Case(users.normed, options=ADAM, epochs=0),
    "fitted": Case(users.normed, options=ADAM),
    "subclass": Case(options=ADAM, cls=users.Distiller),
    "penalty": Case(options=ADAM, cls=users.Penalised),
    "gan": Case(users.gan_parts, data.UNLABELLED, GAN, users.GAN),
    "gan with schedules": Case(
        users.gan_parts,
        data.UNLABELLED,
        {**GAN, "scheduler": {"generator": schedules.Noam(3), "critic": schedules.StepDecay(5)}},
        users.GAN,
    ),
    "ready-made optimizer": ReadyMade(),
    "rates by pattern": case(
        optimizer="adamw",
        learning_rate={"0.*": 0.01, "*": 0.03},
        weight_decay=0.1,
        scheduler=schedules.WarmupCosine(2, 0.2),
    ),
    "rate set by hand": WithRateSet(options={"scheduler": schedules.ExponentialDecay(8, 0.5)}),
    "frozen": Case(users.normed, options=ADAM, frozen=("0", "1", "3")),
    "accumulation": case(gradient_accumulation_steps=3),
    "half a window": Case(options={"gradient_accumulation_steps": 3}, loose_batches=4),
    "clipping": case(global_clipnorm=0.3, clipvalue=0.1),
    "mixed_float16": case(precision="mixed_float16"),
    "mixed_bfloat16": case(precision="mixed_bfloat16"),
    "float64": case(network=lambda: users.mlp().double()),
    "convolutions": case(data.IMAGES, users.conv_net),
    "padded tokens": case(
        data.PADDED, users.tagger, metrics=["accuracy"], class_axis=-1, ignore_index=-100
    ),
    "outputs by name": case(data.BY_NAME, users.TwoHeads, **HEADS),
    "named tuple": case(data.BY_NAME, partial(users.TwoHeads, "named"), **HEADS),
    "outputs by position": case(
        data.BY_POSITION,
        partial(users.TwoHeads, "tuple"),
        loss=["cross_entropy", "huber"],
        metrics=[["accuracy"], ["r2"]],
        loss_weights=[1, 0.5],
        gradient_accumulation_steps=2,
    ),
    "output without a loss": case(
        data.BY_NAME,
        users.TwoHeads,
        loss={"kind": "cross_entropy", "size": None},
        metrics={"size": ["mae"]},
    ),
    "inputs by name": case(DICT_ROWS, users.TwoInputs),
    "target by key": case(KEYED_ROWS, users.TwoInputs),
    "module's own loss": case(network=users.WithOwnLoss, loss=None, metrics=["accuracy"]),
    "probabilities": case(network=lambda: users.mlp(3, nn.Softmax(1)), from_logits=False),
    "optimizer rmsprop": case(optimizer="rmsprop", learning_rate=0.01),
    "optimizer class": case(optimizer=torch.optim.Adagrad),
    "schedule by epoch": case(scheduler=schedules.StepDecay(1, 0.5), scheduler_interval="epoch"),
    "scheduler by update": case(
        scheduler=partial(lr_scheduler.ExponentialLR, gamma=0.9), scheduler_interval="update"
    ),
    "loss with parameters": Case(rows=data.NUMBERS, options=lambda: {"loss": users.LearnedScale()}),
    "torchmetrics": Case(options=with_torchmetrics),
}

SCHEDULES = [
    schedules.WarmupCosine(0.25, 0.1),
    schedules.WarmupLinear(2, total_steps=20),
    schedules.OneCycle(),
    schedules.StepDecay(5, 0.5),
    schedules.ExponentialDecay(),
    schedules.Noam(3),
    users.Harmonic(2.0),
]
MODELS |= {f"schedule {type(one).__name__}": case(scheduler=one) for one in SCHEDULES}

SCHEDULERS = {
    "StepLR": {"step_size": 1, "gamma": 0.5},
    "MultiStepLR": {"milestones": [1, 3]},
    "ConstantLR": {"total_iters": 3},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.8},
    "PolynomialLR": {},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "LambdaLR": {"lr_lambda": users.shrinking},
    "MultiplicativeLR": {"lr_lambda": users.shrinking},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 5},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 20},
    "ReduceLROnPlateau": {"factor": 0.5, "patience": 1, "threshold": 0.9},
}
MODELS |= {
    f"scheduler {name}": case(scheduler=partial(getattr(lr_scheduler, name), **options))
    for name, options in SCHEDULERS.items()
}
MODELS["scheduler SequentialLR"] = case(
    scheduler=chained(lr_scheduler.SequentialLR, milestones=[3])
)
MODELS["scheduler ChainedScheduler"] = case(scheduler=chained(lr_scheduler.ChainedScheduler))

NAMED_LOSSES = [
    (data.CLASSES, "cross_entropy kl_divergence categorical_hinge focal"),
    (data.CLASSES, "categorical_focal_crossentropy"),
    (data.FLAGS, "bce hinge squared_hinge binary_focal_crossentropy dice"),
    (data.NUMBERS, "mse mae huber smooth_l1 msle log_cosh poisson cosine"),
]
MODELS |= {
    f"loss {name}": case(rows, loss=name) for rows, names in NAMED_LOSSES for name in names.split()
}
MODELS |= {
    "loss mape": case(data.NUMBERS, loss="mape", learning_rate=0.001),
    "loss nll": case(network=lambda: users.mlp(3, nn.LogSoftmax(1)), loss="nll"),
    "loss Focal object": case(loss=losses.Focal(1.5, 0.3)),
    "loss Dice object": case(loss=losses.Dice(0.5)),
    "loss Focal subclass": case(loss=users.SharperFocal()),
    "loss torch object": case(
        loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1)
    ),
    "loss torch binary": case(data.FLAGS, loss=nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))),
    "loss torch sum": case(data.NUMBERS, loss=nn.MSELoss(reduction="sum"), learning_rate=0.01),
    "loss torch function": case(data.NUMBERS, loss=F.l1_loss),
    "loss torch partial": case(loss=partial(F.cross_entropy, label_smoothing=0.2)),
    "loss function": case(data.NUMBERS, loss=users.error_per_sample),
    "loss partial": case(data.NUMBERS, loss=partial(users.error_per_sample, power=1.5)),
    "loss target first": case(data.NUMBERS, loss=users.lopsided_error),
}

OF_CLASSES = "accuracy categorical_accuracy top_2_accuracy precision recall f1 iou mean_iou auc"
OF_FLAGS = "binary_accuracy precision recall dice iou auc average_precision mse dice_loss hinge"
OF_NUMBERS = "mse rmse mae mape r2 cosine_similarity huber log_cosh"


def metric_objects():
    return [
        metrics.Accuracy(name="hits"),
        metrics.TopKAccuracy(2),
        metrics.Precision("micro"),
        metrics.Recall("weighted"),
        metrics.F1("macro"),
        metrics.IoU(),
        metrics.AUC("weighted"),
        metrics.AveragePrecision(),
        users.LargestOutput(),
    ]


def regression_metric_objects():
    return [metrics.MSE(), metrics.RMSE(), metrics.MAE(), metrics.MAPE(), metrics.R2()]


MODELS |= {
    "metrics of classes": case(
        metrics=[*OF_CLASSES.split(), "average_precision", "kl_divergence"],
        weighted_metrics=["accuracy"],
    ),
    "metrics of flags": case(data.FLAGS, loss="bce", metrics=OF_FLAGS.split()),
    "metrics of numbers": case(data.NUMBERS, loss="mse", metrics=OF_NUMBERS.split()),
    "metric objects": Case(options=lambda: {"metrics": metric_objects()}),
    "metric objects of numbers": Case(
        rows=data.NUMBERS, options=lambda: {"loss": "mse", "metrics": regression_metric_objects()}
    ),
    "metric functions": case(
        metrics=[
            users.label_logit,
            sklearn_metrics.balanced_accuracy_score,
            sklearn_metrics.log_loss,
            partial(sklearn_metrics.f1_score, average="macro"),
            losses.Focal(),
            nn.CrossEntropyLoss(),
        ]
    ),
    "jit_compile unfitted": Jitted(options={**ADAM, "jit_compile": True}, epochs=0),
    "jit_compile": Jitted(options={**ADAM, "jit_compile": True}),
}


class WithKerasNames(Case):
    """Holds attributes with the names of properties and methods of `Model`."""

    def trained(self):
        model = super().trained()
        vars(model).update(layers=[4, 3], get_layer="last", trainable=False)
        return model

    def observe(self, model):
        held = [model.layers_, model.get_layer_]
        return {"attributes": held, **super().observe(model)}


class WithEveryClass(Case):
    """Holds an object of each class in attributes, so that a file names them all."""

    def trained(self):
        model = super().trained()
        model.all_losses = keras_named.all_losses()
        model.all_schedules = keras_named.made(keras_named.SCHEDULES)
        model.all_regularizers = keras_named.made(keras_named.REGULARIZERS)
        return model

    def observe(self, model):
        return [
            keras_named.use_losses(model.all_losses),
            keras_named.use_schedules(model.all_schedules),
            keras_named.use_regularizers(model.all_regularizers),
            super().observe(model),
        ]


def keras_optimizer(make):
    return Case(options=lambda: {"optimizer": make(), "learning_rate": None})


def keras_schedule(make):
    return keras_optimizer(lambda: optimizers.SGD(make()))


def keras_case(rows, ending, loss, pair):
    """The module gives probabilities, as a Keras model does."""
    network = partial(users.mlp, 3, *ending)
    return Case(network, rows, lambda: {"loss": loss, "metrics": keras_named.metrics_of(pair)})


def with_regularizers():
    found = keras_named.made(keras_named.REGULARIZERS)
    chosen = {"0.weight": "OrthogonalRegularizer", "0.bias": "L1L2", "2.weight": "subclass"}
    return {"regularizers": {key: found[name] for key, name in chosen.items()} | {"2.bias": "l2"}}


def with_later_metrics():
    return {
        "metrics": [metrics.Perplexity(), metrics.F1("macro")],
        "validation_metrics": ["auc"],
        "label_smoothing": 0.1,
    }


SINCE_FORMAT_2 = {
    **{f"keras {k}": keras_optimizer(make) for k, make in keras_named.OPTIMIZERS.items()},
    **{
        f"keras schedule {name}": keras_schedule(keras_named.SCHEDULES[name])
        for name in ("CosineDecay", "PiecewiseConstantDecay", "subclass")
    },
    "keras flags": keras_case(data.FLAGS, [nn.Sigmoid()], losses.BinaryCrossentropy(), "flags"),
    "keras one-hot": keras_case(
        data.ONE_HOT, [nn.Softmax(1)], losses.CategoricalFocalCrossentropy(), "one_hot"
    ),
    "keras labels": keras_case(
        data.CLASSES, [nn.Softmax(1)], losses.SparseCategoricalCrossentropy(), "labels"
    ),
    "keras numbers": keras_case(data.NUMBERS, [nn.Softplus()], losses.Huber(0.3), "numbers"),
    "keras logits": case(
        loss=losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    ),
    "keras loss function": case(data.NUMBERS, loss=losses.log_cosh),
    "keras loss subclass": case(data.NUMBERS, loss=users.CubedError(), learning_rate=0.01),
    "loss Sum": case(loss=losses.Sum("cross_entropy", losses.Dice(0.5), weights=[1, 0.5])),
    "loss Quantile": case((data.X, data.SIZES), loss=losses.Quantile([0.1, 0.5, 0.9])),
    "metric Rescaled": Case(
        rows=data.NUMBERS,
        options=lambda: {"loss": "mse", "metrics": [metrics.Rescaled("mae", 2.0, 1.0)]},
    ),
    "perplexity and validation metrics": Case(options=with_later_metrics),
    "optimizer muon in bfloat16": case(optimizer="muon", learning_rate=0.002),
    "regularizers": Case(options=with_regularizers),
    "metrics in attributes": Case(cls=users.Tracking),
    "attributes with keras names": WithKerasNames(cls=users.Holder),
    "every class in attributes": WithEveryClass(cls=users.Holder),
}
MODELS |= SINCE_FORMAT_2

# Format 1 could not train on from a pickle of this one.
LBFGS = case(optimizer="lbfgs", optimizer_options={"max_iter": 2})

# These were also written with `save`.
SAVED = [
    "uncompiled",
    "unfitted",
    "subclass",
    "gan with schedules",
    "ready-made optimizer",
    "rates by pattern",
    "rate set by hand",
    "frozen",
    "half a window",
    "clipping",
    "mixed_float16",
    "convolutions",
    "padded tokens",
    "outputs by name",
    "target by key",
    "module's own loss",
    "schedule Harmonic",
    "scheduler OneCycleLR",
    "scheduler ReduceLROnPlateau",
    "scheduler SequentialLR",
    "loss with parameters",
    "loss torch object",
    "metric functions",
    "torchmetrics",
    "jit_compile",
    "metric objects",
    "metric objects of numbers",
    "metrics of flags",
    "loss Dice object",
    "loss Focal subclass",
    "schedule OneCycle",
    *SINCE_FORMAT_2,
]
CUSTOM_OBJECTS = [
    losses.log_cosh,
    losses.mean_absolute_error,
    users.Counter,
    users.mlp,
    users.Harmonic,
    users.label_logit,
    users.quick_adam,
    sklearn_metrics.balanced_accuracy_score,
    sklearn_metrics.log_loss,
    sklearn_metrics.f1_score,
]
