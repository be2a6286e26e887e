"""What to use for each name of the `keras` package that we leave out."""

ADVICE = {
    "layers activations": (
        "Build the network from torch.nn, and pass it to Model: Dense is nn.Linear or "
        "nn.LazyLinear, and Conv2D is nn.Conv2d."
    ),
    "Layer": "Subclass torch.nn.Module, and write forward in place of call.",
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
    "mixed_precision DTypePolicy": "Use compile(precision='mixed_bfloat16') or 'mixed_float16'.",
    "distribution": "Use Model(module, device=[0, 1]), or start the script with torchrun.",
    "saving": "Use model.save(path) and kerastorch.load_model(path).",
    "wrappers": "The estimators are in kerastorch.sklearn.",
    "Loss": "Use kerastorch.losses.",
    "Metric": "Use kerastorch.metrics.Metric.",
    "Optimizer": "Use kerastorch.optimizers, or torch.optim.",
    "Regularizer": "Use kerastorch.regularizers.Regularizer.",
}
