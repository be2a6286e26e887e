"""What to use for each name of the `keras` package that we leave out."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

ADVICE = {
    "layers activations": (
        "Build the network from torch.nn, and pass it to Model: Dense is nn.Linear or "
        "nn.LazyLinear, and Conv2D is nn.Conv2d."
    ),
    "Layer Operation": "Subclass torch.nn.Module, and write forward in place of call.",
    "Sequential": "Use Model(torch.nn.Sequential(...)).",
    "Input InputSpec KerasTensor Function": (
        "A torch module declares no inputs. Write its forward, and pass the module to Model. "
        "Layers such as nn.LazyLinear find their input's width by themselves."
    ),
    "initializers Initializer": "Use torch.nn.init on the layers' parameters.",
    "constraints": "Use torch.nn.utils.parametrize, or clamp the weights in a callback.",
    "ops backend random Variable": "Use torch's own functions and tensors.",
    "applications": "Use torchvision.models or timm, and pass the network to Model.",
    "datasets": "Use torchvision.datasets or sklearn.datasets.",
    "mixed_precision dtype_policies DTypePolicy FloatDTypePolicy": (
        "Use compile(precision='mixed_bfloat16') or 'mixed_float16'."
    ),
    "config legacy src name_scope StatelessScope SymbolicScope": (
        "It belongs to Keras's backends, and torch needs none. Remove the line."
    ),
    "device": "Use Model(module, device=...).",
    "export": "Use model.export(path, example).",
    "quantizers Quantizer": "Use torchao on the module.",
    "remat RematScope": "Use torch.utils.checkpoint.",
    "distillation": "Keep the teacher on a subclass of Model, and override compute_loss.",
    "tree": "Use torch.utils._pytree, or optree.",
    "visualization": "Use torchvision.utils.",
    "version": "Use kerastorch.__version__.",
    "distribution": "Use Model(module, device=[0, 1]), or start the script with torchrun.",
    "saving": "Use model.save(path) and kerastorch.load_model(path).",
    "wrappers": "The estimators are in kerastorch.sklearn.",
    "Loss": "Use kerastorch.losses.Loss.",
    "Metric": "Use kerastorch.metrics.Metric.",
    "Optimizer": "Use kerastorch.optimizers, or torch.optim.",
    "Regularizer": "Use kerastorch.regularizers.Regularizer.",
}

_UPDATE = (
    "In a train_step, self.update(loss) stands for all of Keras's lines from zero_grad and "
    "backward to optimizer.apply. With several optimizers, as in a GAN, use "
    "compile({'submodule': optimizer, ...}) and self.update(loss, 'submodule')."
)
_OF_MODELS = {
    "zero_grad trainable_variables": f"The parameters are in trainable_weights. {_UPDATE}",
    "metrics metrics_variables get_metrics_result reset_metrics compiled_metrics": (
        "Call self.compute_metrics(x, y, y_pred), and the compiled metrics reach the logs by "
        "themselves. Keep a metric of your own in an attribute, and return its result()."
    ),
    "loss losses add_loss compiled_loss": (
        "Call or override compute_loss, which includes compile(regularizers=...)."
    ),
    "weights variables non_trainable_weights non_trainable_variables": (
        "Use model.parameters() or model.get_weights()."
    ),
    "add pop add_weight add_variable call": "Build the network from torch.nn: it is model.module.",
    "build built": "A torch module is built when it is made, and a lazy layer at its first call.",
    "input inputs output outputs input_shape output_shape compute_output_shape": (
        "A torch module declares no inputs or outputs. model.summary(x[:1]) shows the shapes, and "
        "torchvision.models.feature_extraction gives inner outputs."
    ),
    "get_config to_json get_compile_config": "Use model.save(path) and load_model(path).",
    "name": "Use type(model.module).__name__, or set model.name yourself.",
    "quantize": "Use torchao on model.module.",
}
_OF_OTHERS = [
    (Optimizer, "apply apply_gradients scale_loss", _UPDATE),
    (Optimizer, "iterations", "In a callback, use self.fit_state.total_updates."),
    (Optimizer, "lr", "Use its learning_rate."),
    (nn.Parameter, "value assign_sub", _UPDATE),
    (float, "assign", "It is a plain number. Write optimizer.learning_rate = value."),
    (float, "numpy", "It is a plain number already."),
]
_BY_ATTRIBUTE = {name: text for names, text in _OF_MODELS.items() for name in names.split()}


def missing_attribute(model: Any, name: str, later_bases: Any) -> Any:
    """Be `Model.__getattr__`: raise the usual error, with what to use if the name is Keras's."""
    if hasattr(later_bases, "__getattr__"):
        return later_bases.__getattr__(name)
    found = inspect.getattr_static(type(model), name, None)
    if found is not None:
        return object.__getattribute__(model, name)  # Python has dropped a property's own error.
    advice = f". {_BY_ATTRIBUTE[name]}" if name in _BY_ATTRIBUTE else ""
    text = f"{type(model).__name__!r} object has no attribute {name!r}{advice}"
    raise AttributeError(text, name=name, obj=model)


def explain_attribute(error: BaseException) -> None:
    """Add what to use to the error of a step or a callback that asks for Keras's attributes."""
    if isinstance(error, AttributeError):
        for cls, names, advice in _OF_OTHERS:
            is_meant = isinstance(error.obj, cls) and error.name in names.split()
            if is_meant and advice not in str(error):
                error.args = (f"{error}. {advice}",)


def refuse_arguments(module: object, unknown: Mapping[str, object]) -> None:
    """Explain the ways in which Keras makes a model, which `Model` does not take."""
    if module is None or not unknown.keys().isdisjoint(["inputs", "outputs"]):
        raise TypeError(
            "Model needs a torch.nn.Module as its first argument, and has no inputs= or outputs=. "
            "Write the network as a module with a forward, and pass that: Model(net), or "
            "super().__init__(net) in a subclass. A network of Keras's own layers is one too: "
            "Model(keras.Model(inputs, outputs))."
        )
    if unknown:
        raise TypeError(
            f"Model got the unknown argument {next(iter(unknown))!r}. It takes module, device, "
            "preprocessor, target_preprocessor, sync_batch_norm and shard."
        )


def refuse_assignment(name: str, takes: str = "It cannot be set.") -> NoReturn:
    raise AttributeError(
        f"{name} is a property of Model. {takes} For a value of your own, use another name, such "
        f"as {name}_, which is also where one from an older file is found."
    )


def refuse_shape(example: object) -> None:
    """Refuse `summary((1, 4))`, whose shape would be read as data."""
    sizes = example if isinstance(example, tuple | list) else ()
    if sizes and all(size is None or type(size) is int for size in sizes):
        shape = ", ".join(str(size or 1) for size in sizes)
        raise TypeError(
            f"summary takes an example batch, but got {example}, which looks like a shape. Pass "
            f"data, such as x[:1] or torch.zeros({shape}), with the rows on the first axis."
        )
