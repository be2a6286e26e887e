"""Each private name does what we take it to do, and we can do without it."""

import builtins
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

from kerastorch import Model
from kerastorch._fast import torch_private
from kerastorch._fast.compiled import compiler
from kerastorch.exceptions import PerformanceWarning
from tests.fast.compiled.compiling import (
    Compilations,
    Net,
    assert_agrees_with_eager,
    data,
    plain_loop,
)

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    def forget():
        for trial in torch_private.TRIALS:
            trial.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("private", [True, False])
def test_the_layout_check_notices_every_kind_of_difference(monkeypatch, private):
    if not private:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    tensor = torch.zeros(2, 2)
    check = torch_private.layout_check([tensor, tensor])
    assert check(tensor, torch.ones(2, 2))
    assert not check(tensor)
    others = [tensor.T, tensor[:1], tensor.double(), tensor.to("meta"), tensor.to_sparse(), None]
    for other in [*others, tensor.clone().requires_grad_()]:
        assert not check(tensor, other)


def needs_other_arguments(_):
    return lambda *, renamed: None


def does_nothing(_):
    return lambda *arguments, **options: None


def swapping(first, second):
    def change(real):
        return lambda *given, **options: real(
            *given, **options | {first: options[second], second: options[first]}
        )

    return change


def accepts_all(_):
    return lambda *arguments, **options: SimpleNamespace(check=lambda *tensors: True)


def forgets_gradients(engine):
    def run_backward(*arguments, **options):
        # Torch itself names `accumulate_grad`, and follows any change.
        return engine.run_backward(*arguments, **options) if options else None

    return SimpleNamespace(run_backward=run_backward)


def takes_keywords_only(engine):
    def run_backward(*arguments, allow_unreachable, accumulate_grad):
        return engine.run_backward(*arguments, allow_unreachable, accumulate_grad)

    return SimpleNamespace(run_backward=run_backward)


ANY_CHANGE = (None, needs_other_arguments, does_nothing)  # None removes the name.
CHANGES = {
    (torch, "_fused_adam_"): (*ANY_CHANGE, swapping("beta1", "beta2")),
    (torch, "_fused_adamw_"): (*ANY_CHANGE, swapping("lr", "weight_decay")),
    (torch, "_fused_sgd_"): (*ANY_CHANGE, swapping("momentum", "dampening")),
    (torch.autograd.Variable, "_execution_engine"): (forgets_gradients, takes_keywords_only),
    (torch._C._dynamo.guards, "TensorGuards"): (*ANY_CHANGE, accepts_all),
    (torch._C._autograd, "_top_saved_tensors_default_hooks"): ANY_CHANGE,
    (torch._C._functorch, "maybe_current_level"): ANY_CHANGE[:2],
    (torch._C, "_is_fwd_grad_enabled"): ANY_CHANGE,
    (torch.optim.Optimizer.add_param_group, "__wrapped__"): ANY_CHANGE,
    (torch.nn.modules.module, "_has_any_global_hook"): ANY_CHANGE,
}


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [(*place, change) for place, changes in CHANGES.items() for change in changes],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", "removed"),
)
def test_training_gives_the_same_weights_whatever_becomes_of_a_private_name(
    monkeypatch, owner, name, change
):
    def make():
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(*layers)

    kinds = {
        "_fused_adamw_": torch.optim.AdamW,
        "_fused_sgd_": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    }
    module, reference, kind = make(), make(), kinds.get(name, torch.optim.Adam)
    plain_loop(reference, kind(reference.parameters()), *data())
    if change is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    model, compiles = Model(module, device="cpu"), name == "_has_any_global_hook"
    # Torch's own fused step needs the kernels too.
    optimizer = kind(module.parameters()) if owner is torch else "adam"
    model.compile(optimizer, "cross_entropy", jit_compile=compiles)
    with pytest.warns(PerformanceWarning, match="eagerly") if compiles else nullcontext():
        model.fit(*data(), 8, 2, verbose=0, shuffle=False)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("kerastorch")


def hide(monkeypatch, cls, name):
    """Make an attribute fail for our code alone, as if torch had renamed it throughout."""
    real = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)

    def get(self):
        if is_ours(sys._getframe(1)):
            raise AttributeError(name)
        return vars(self)[name] if real is None else real.__get__(self)

    def put(self, value):
        vars(self).update({name: value}) if real is None else real.__set__(self, value)

    monkeypatch.setattr(cls, name, property(get, put), raising=False)


ATTRIBUTES = {
    nn.Module: "_modules _parameters _buffers _forward_hooks _forward_pre_hooks",
    torch.Tensor: "_version _base _backward_hooks _post_accumulate_grad_hooks",
    torch.optim.Adam: "_init_group",
    torch.optim.Optimizer: "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
}


@pytest.mark.parametrize(
    ("cls", "name"), [(cls, name) for cls, names in ATTRIBUTES.items() for name in names.split()]
)
def test_training_gives_the_same_weights_without_a_private_attribute(monkeypatch, cls, name):
    def make():
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(*layers)

    (x, y), reference = data(), make()
    plain_loop(reference, torch.optim.Adam(reference.parameters()), x, y, epochs=3)
    hide(monkeypatch, cls, name)
    model = Model(make(), device="cpu")
    model.compile("adam", "cross_entropy", ["accuracy"])
    model.fit(x, y, 8, verbose=0, shuffle=False, validation_data=(x, y))
    model.fit(DataLoader(TensorDataset(x, y), 8), verbose=0)
    for batch in zip(x.split(8), y.split(8), strict=True):
        model.train_on_batch(*batch)
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict())


def names_of_the_compiler():
    """Read them from the source, so that a new one is tried too."""
    text = "".join(file.read_text() for file in Path(compiler.__file__).parent.glob("*.py"))
    imported = re.findall(r"from (torch\._[\w.]+) import ([\w, ]+)", text)
    found = {(module, name) for module, names in imported for name in names.split(", ")}
    found |= set(re.findall(r"(?<!from )\b(torch(?:\._\w+)(?:\.\w+)*)\.(\w+)", text))
    # These are reached only on CUDA, or after the C++ compiler has run.
    return sorted(one for one in found if not re.search("cudagraph|_aoti", "".join(one)))


@pytest.mark.slow
@pytest.mark.parametrize(("module", "name"), names_of_the_compiler())
def test_jit_compile_trains_rightly_without_a_private_name(monkeypatch, module, name):
    def importing(source, scope=None, local=None, names=(), level=0):
        if source == module and name in (names or ()) and is_ours(sys._getframe(1)):
            raise ImportError(name)
        return real(source, scope, local, names, level)

    owner = pkgutil.resolve_name(module)

    class Hiding(type(owner)):
        def __getattribute__(self, asked):
            if asked == name and is_ours(sys._getframe(1)):
                raise AttributeError(name)
            return super().__getattribute__(asked)

    Compilations(monkeypatch, inductor=module.startswith(("torch._inductor", "torch._functorch")))
    real, before = builtins.__import__, type(owner)
    monkeypatch.setattr(builtins, "__import__", importing)
    owner.__class__ = Hiding
    try:
        assert_agrees_with_eager(Net(), *data())
    finally:
        owner.__class__ = before


def test_a_layout_check_that_has_ceased_to_look_is_not_used(monkeypatch):
    monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", accepts_all(None))
    assert not torch_private.layout_check([torch.zeros(2, 2)])(torch.zeros(2, 2).T)


def test_step_hooks_run_if_torch_keeps_them_elsewhere(monkeypatch):
    monkeypatch.setattr(torch_private, "_OPTIMIZER_GLOBALS", defaultdict(dict))
    model, steps = Model(Net(), device="cpu"), []
    model.compile("sgd", "cross_entropy")
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        model.fit(*data(), 8, verbose=0)
    assert len(steps) == 4


def test_a_compiler_that_has_ceased_to_report_side_effects_is_not_used(monkeypatch):
    class Counting(nn.Tanh):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    Compilations(monkeypatch)
    monkeypatch.setattr(compiler, "_refuse_side_effects", lambda allowed: None)
    (complaint,) = assert_agrees_with_eager(Net(Counting()), *data())
    assert "release of torch" in complaint


def test_every_private_name_passes_its_trial_in_this_torch():
    assert all(trial() for trial in torch_private.TRIALS)


def test_no_private_module_of_torch_or_scikit_learn_is_imported_with_the_package():
    at_the_top = re.compile(r"^(?:from|import) (?:torch|sklearn)\b.*[ .](_\w+)", re.MULTILINE)
    files = Path(torch_private.__file__).parents[1].rglob("*.py")
    found = {name for file in files for name in at_the_top.findall(file.read_text())}
    assert found == {"_safe_indexing"}  # It is in scikit-learn's public API, despite its name.


def test_a_change_inside_the_compiler_leaves_training_eager_with_a_warning(monkeypatch):
    from torch.fx.experimental import proxy_tensor

    monkeypatch.delattr(proxy_tensor, "make_fx")
    (complaint,) = assert_agrees_with_eager(Net(), *data())
    assert "make_fx" in complaint


@pytest.mark.slow
def test_a_default_fit_and_its_backups_do_not_import_the_compiler(tmp_path):
    script = """
import sys, torch, kerastorch
model = kerastorch.Model(torch.nn.Linear(2, 2), device="cpu")
model.compile("adam", "mse")
model.fit(torch.ones(64, 2), torch.ones(64, 2), verbose=0)
backup = kerastorch.callbacks.BackupAndRestore(sys.argv[1], delete_checkpoint=False)
for epochs in (1, 2):
    model.fit(torch.ones(64, 2), torch.ones(64, 2), epochs=epochs, callbacks=[backup], verbose=0)
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)
