"""What to use for each name of the `keras` package that we leave out."""

from typing import Any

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
    "Loss": "Use kerastorch.losses.",
    "Metric": "Use kerastorch.metrics.Metric.",
    "Optimizer": "Use kerastorch.optimizers, or torch.optim.",
    "Regularizer": "Use kerastorch.regularizers.Regularizer.",
}

_UPDATE = (
    "In a train_step, self.update(loss) stands for all of Keras's lines from zero_grad and "
    "backward to optimizer.apply."
)
_OF_MODELS = {
    "zero_grad trainable_variables": _UPDATE,
    "metrics get_metrics_result reset_metrics compiled_metrics": (
        "Call self.compute_metrics(x, y, y_pred), and the compiled metrics reach the logs by "
        "themselves. Keep a metric of your own in an attribute, and return its result()."
    ),
    "losses add_loss compiled_loss": (
        "Call or override compute_loss, which includes compile(regularizers=...)."
    ),
    "weights variables non_trainable_weights": "Use model.parameters() or model.get_weights().",
}
_OF_TORCH = {Optimizer: "apply apply_gradients scale_loss", nn.Parameter: "value assign_sub"}


def explain_attribute(error: BaseException, model: Any) -> None:
    """Add what to use to the error for an attribute that a step written for Keras asks for."""
    if not isinstance(error, AttributeError):
        return
    if error.obj is model:
        advice = _OF_MODELS
    else:
        advice = {names: _UPDATE for cls, names in _OF_TORCH.items() if isinstance(error.obj, cls)}
    for names, text in advice.items():
        if error.name in names.split() and text not in str(error):
            error.args = (f"{error}. {text}",)
