"""Which classes and functions a file may name, and where they are looked up."""

import dataclasses
import enum
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from kerastorch._base.files import LoadError

CustomObjects = Mapping[str, Any] | Iterable[Any] | None

# Where libraries define their networks. A plain class from here, such as a detector's box coder,
# is as much a part of a network as a layer is.
_NETWORKS = re.compile(
    r"(torchvision\.(models|ops|transforms)|timm\.(models|layers)|torch_geometric\.nn"
    r"|peft\.(tuners|config|peft_model|mixed_model)|torchmetrics\.detection)(\.(?!__)\w+)*"
    r"|transformers\.models\.\w+\.(modeling|configuration)_\w+"
)
# Narrower than the packages, since importing some of their modules runs a program.
_IMPORTABLE = re.compile(
    rf"{_NETWORKS.pattern}"
    r"|(torch\.(nn|optim|ao\.nn)|timm\.(loss|optim|scheduler)|torchmetrics|schedulefree|kerastorch)"
    r"(\.(?!__)\w+)*"
    r"|transformers\.(generation\.)?(modeling|configuration)_\w+"
    r"|transformers\.(activations|optimization|pytorch_utils|backbone_utils|loss\.loss_\w+)"
    r"|peft\.utils\.(other|peft_types)|torch_geometric\.utils\._trim_to_layer"
    r"|torch\.utils\.checkpoint"
)
# These functions only compute. Others beside the networks also download and open files.
_MATHS = re.compile(
    r"(torchvision\.ops|timm\.layers|torch_geometric\.nn\.pool)\.(?!_)\w+:\w+"
    r"|transformers\.(activations|modeling_rope_utils|loss\.loss_\w+):\w+"
    r"|transformers\.models\.\w+\.modeling_\w+:apply_rotary_pos_emb"  # Attention layers hold it.
)
_LIBRARIES = (
    "torch", "torchvision", "transformers", "timm", "peft", "torch_geometric", "kerastorch"
)  # fmt: skip
# Wrappers keep these methods of the module inside them. Others could save, load or upload.
METHODS = ("prepare_inputs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation")
# Their modules hold code as data, or talk to other processes.
_NEVER_REBUILT = re.compile(r"torch\.(_|fx|jit|export|package|distributed|nn\.parallel)|keras\.")

_FUNCTIONS = {
    "torch": """abs add amax amin argmax cat clamp cos div erf exp flatten log log1p log_softmax
        logsumexp matmul max maximum mean min minimum mul neg norm pow relu relu_ sigmoid sign sin
        softmax sqrt square squeeze stack sub sum tanh unsqueeze""",
    "torch.nn.functional": """celu elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish
        hardtanh leaky_relu log_softmax logsigmoid mish relu relu6 rrelu selu sigmoid silu softmax
        softmin softplus softshrink softsign tanh tanhshrink threshold
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d
        max_pool2d max_pool3d conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d linear alpha_dropout dropout dropout1d dropout2d dropout3d batch_norm
        group_norm instance_norm layer_norm rms_norm normalize cosine_similarity pairwise_distance
        interpolate one_hot pad pixel_shuffle scaled_dot_product_attention
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
        ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
        multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
        triplet_margin_loss""",
    "torch.nn.init": """constant_ kaiming_normal_ kaiming_uniform_ normal_ ones_ orthogonal_
        trunc_normal_ uniform_ xavier_normal_ xavier_uniform_ zeros_""",
    "torch.optim.lr_scheduler": """CyclicLR._exp_range_scale_fn CyclicLR._triangular2_scale_fn
        CyclicLR._triangular_scale_fn""",
    "torchvision.models.optical_flow.raft": "_pass_through_h",
    "torch.utils.checkpoint": "checkpoint",
    "torch.optim.swa_utils": "SWALR._cosine_anneal SWALR._linear_anneal",
    "transformers.optimization": """_get_constant_lambda _get_wsd_scheduler_lambda
        _get_constant_schedule_with_warmup_lr_lambda _get_cosine_schedule_with_warmup_lr_lambda
        _get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda
        _get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda
        _get_inverse_sqrt_schedule_lr_lambda _get_linear_schedule_with_warmup_lr_lambda
        _get_polynomial_decay_schedule_with_warmup_lr_lambda""",
    "torchmetrics.metric": "jit_distributed_available",
    "torchmetrics.utilities.data": """dim_zero_cat dim_zero_max dim_zero_mean dim_zero_min
        dim_zero_sum""",
}

# By name, so that no package is imported just to be compared with.
TORCH_HOOKS = (
    "torch.nn.utils.prune:BasePruningMethod",
    "torch.nn.utils.spectral_norm:SpectralNorm",
    "torch.nn.utils.weight_norm:WeightNorm",
)
_BASES = (
    "argparse:Namespace",
    "types:SimpleNamespace",
    "torch.nn:Module",
    "torch.optim:Optimizer",
    "torch.optim.lr_scheduler:LRScheduler",
    *TORCH_HOOKS,
    "torch.ao.quantization.observer:_PartialWrapper",
    "timm.scheduler.scheduler:Scheduler",
    "kerastorch:Model",
    "kerastorch.metrics:Metric",
    "kerastorch.preprocessing:Preprocessor",
    "kerastorch.regularizers:Regularizer",
    "kerastorch.schedules:Schedule",
    "transformers.configuration_utils:PretrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
)


class MissingObjectError(LoadError):
    """A sound file needs a class, function or value that this process does not have."""


def imported(name: str) -> Any:
    """Return the object `module:qualified.name` if it is loaded, importing and running nothing."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's __getattr__ may import.
    return found.__func__ if isinstance(found, staticmethod) else found


def versions() -> dict[str, str]:
    """Return the release of each library that is imported."""
    found = {name: imported(f"{name}:__version__") for name in _LIBRARIES}
    return {name: str(version) for name, version in found.items() if version}


def derives_from(cls: type, *bases: str) -> bool:
    """Tell whether `cls` is a subclass of a class given by name."""
    return any(imported(base) in cls.__mro__ for base in bases)


def name_of(value: Any) -> str:
    """Return the name under which a class or function is stored."""
    module = getattr(value, "__module__", None) or "builtins"
    module = "__main__" if module == "__mp_main__" else module
    public = f"{module.partition('._')[0]}:{value.__qualname__}"
    # Our private modules may move between releases, and files must not depend on them.
    if module.startswith("kerastorch.") and imported(public) is value:
        return public
    return f"{module}:{value.__qualname__}"


def function_table() -> dict[str, Callable[..., Any]]:
    """Return the functions that a file may name without `custom_objects`."""
    names = (f"{module}:{name}" for module, text in _FUNCTIONS.items() for name in text.split())
    return {name: function for name in names if (function := imported(name))}


def holds_code(cls: type) -> bool:
    """Tell whether `cls` is a module that cannot be rebuilt from attributes, like a traced one."""
    return issubclass(cls, torch.nn.Module) and any(
        _NEVER_REBUILT.match(base.__module__) for base in cls.__mro__
    )


def is_model(cls: type) -> bool:
    return derives_from(cls, "kerastorch:Model")


def copies_itself(cls: type) -> bool:
    """Tell whether `deepcopy` would run code that is neither Python's nor a known library's."""
    hooks = {"__new__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"}
    known = (*_LIBRARIES, "torchmetrics", "builtins", "types", "typing")
    return any(
        base.__module__.partition(".")[0] not in known and not hooks.isdisjoint(vars(base))
        for base in cls.__mro__
    )


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_allowed(cls: Any) -> bool:
    """Tell whether `cls` is a class that a file may name without `custom_objects`."""
    if not isinstance(cls, type):
        return False
    if derives_from(cls, *_BASES):
        return True
    if _is_network_helper(cls):
        return True
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum) or is_named_tuple(cls)
    # A record that can be called, or that acts when it is freed, is a function in disguise.
    acts = any(name in vars(base) for base in cls.__mro__ for name in ("__call__", "__del__"))
    return is_record and not acts


def _is_network_helper(cls: type) -> bool:
    bases = [base for base in cls.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    return bool(bases) and all(
        _NETWORKS.fullmatch(base.__module__) and "__del__" not in vars(base) for base in bases
    )


def _library_function(name: str) -> Any:
    """Return a function that a file may name, if its module is imported."""
    module, _, qualified = name.partition(":")
    found = imported(name)
    if qualified in _FUNCTIONS.get(module, "").split():
        return found
    # It must be defined there, and not merely imported.
    is_maths = _MATHS.fullmatch(name) and inspect.isfunction(found)
    return found if is_maths and name_of(found) == name else None


def needs_custom_object(name: str, value: Any) -> bool:
    """Tell whether only `custom_objects` could give back what is stored under `name`."""
    if isinstance(value, type):
        return imported(name) is not value or not is_allowed(value)
    return _library_function(name) is not value


def package_to_import(name: str) -> str | None:
    """Return the installed package that defines a class, if a file cannot have it imported."""
    module = name.partition(":")[0]
    package, file = module.partition(".")[0], str(imported(f"{module}:__file__"))
    # transformers imports `kernels` itself, and a pretrained model holds one of its flags.
    known = package in (*_LIBRARIES, "kernels") or _IMPORTABLE.fullmatch(module)
    return module if not known and re.search(r"(site|dist)-packages", file) else None


def by_name(custom_objects: CustomObjects) -> dict[str, Any]:
    if isinstance(custom_objects, Mapping | None):
        return dict(custom_objects or {})
    if isinstance(custom_objects, list | tuple | set) and all(
        hasattr(value, "__name__") for value in custom_objects
    ):
        return {value.__name__: value for value in custom_objects}
    raise TypeError(
        f"custom_objects is {custom_objects!r}. Pass a dict such as {{'Net': Net}}, or a list of "
        "classes and functions."
    )


class Resolver:
    """Finds the classes and functions that one file names."""

    def __init__(self, custom_objects: CustomObjects = None) -> None:
        self._custom = by_name(custom_objects)
        self._served: dict[str, str] = {}

    def function(self, name: str) -> Any:
        module = name.partition(":")[0]
        if module in _FUNCTIONS or _MATHS.fullmatch(name):
            self._import(name)
        found = _library_function(name) or self._from_custom(name)
        if found is None:
            raise self._refusal(name, "function", "is not one of the functions a file may name")
        return found

    def _import(self, name: str) -> None:
        module = name.partition(":")[0]
        if module not in sys.modules and _IMPORTABLE.fullmatch(module):
            try:
                importlib.import_module(module)
            except ImportError as error:
                if self._from_custom(name) is None:
                    raise MissingObjectError(
                        f"it needs {module}, which cannot be imported ({error}). Install it"
                    ) from error

    def class_(self, name: str) -> type:
        self._import(name)
        module, found = name.partition(":")[0], imported(name)
        allowed = is_allowed(found)
        # A user's own "ResNet" in custom_objects must not stand in for torchvision's.
        if not (allowed and module.partition(".")[0] in _LIBRARIES):
            if (custom := self._from_custom(name)) is not None:
                found = custom
            elif found is None:
                raise self._refusal(name, "class", "is not imported")
            elif not allowed:
                raise self._refusal(name, "class", "is not of a kind that a file may name")
        if not isinstance(found, type):
            raise LoadError(f"custom_objects must give a class for {name}, but gives {found!r}")
        if holds_code(found):
            raise LoadError(f"it names {name}, a kind of module that is never rebuilt from a file")
        return found

    def _from_custom(self, name: str) -> Any:
        full = name.replace(":", ".")
        for key in (full, name.partition(":")[2], full.rpartition(".")[2]):
            if key in self._custom:
                if (other := self._served.setdefault(key, full)) != full:
                    raise LoadError(
                        f"custom_objects[{key!r}] could mean {other} or {full}. Use these full "
                        "names as keys"
                    )
                return self._custom[key]
        return None

    @staticmethod
    def _refusal(name: str, kind: str, why: str) -> LoadError:
        full = name.replace(":", ".")
        short = full.rpartition(".")[2]
        if full.partition(".")[0] in sys.stdlib_module_names:
            return LoadError(f"it names {full}, which is outside the set that a file may name")
        return MissingObjectError(
            f"it needs the {kind} {full}, which {why}. Pass custom_objects={{{short!r}: {short}}}"
        )
