"""What to use for each name of the `keras` package that we leave out."""

import inspect
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kerastorch._tools.attributes import Offered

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
    "preprocessing": "Use torchvision.transforms.v2, sklearn.preprocessing or kerastorch.vision.",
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
    if found is not None and not isinstance(found, Offered):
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
