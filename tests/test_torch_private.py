"""Each private name does what we take it to do, and we can do without it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from kerastorch import Model
from kerastorch._fast import torch_private
from tests.steps.compiling import Net, assert_agrees_with_eager, data, plain_loop

pytestmark = pytest.mark.cpu_only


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


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "_fused_adam_"),
        (torch._C._dynamo.guards, "TensorGuards"),
        (torch._C._autograd, "_top_saved_tensors_default_hooks"),
        (torch._C, "_is_fwd_grad_enabled"),
        (torch.optim.Optimizer.add_param_group, "__wrapped__"),
    ],
)
def test_training_gives_the_same_weights_without_a_private_name(monkeypatch, owner, name):
    def make():
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(*layers)

    module, reference = make(), make()
    plain_loop(reference, torch.optim.Adam(reference.parameters()), *data())
    monkeypatch.delattr(owner, name)
    model = Model(module, device="cpu")
    # Torch's own fused step needs the kernel too.
    optimizer = torch.optim.Adam(module.parameters()) if "fused" in name else "adam"
    model.compile(optimizer, "cross_entropy")
    model.fit(*data(), 8, 2, verbose=0, shuffle=False)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_a_change_inside_the_compiler_leaves_training_eager_with_a_warning(monkeypatch):
    from torch.fx.experimental import proxy_tensor

    monkeypatch.delattr(proxy_tensor, "make_fx")
    (complaint,) = assert_agrees_with_eager(Net(), *data())
    assert "make_fx" in complaint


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
