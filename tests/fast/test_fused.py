import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from kerastorch import Model
from kerastorch._fast.fused import FusedUpdate
from kerastorch.optimizers._stepping import align_state, fused_options, prepare_step


class Stepper:
    """Steps an optimizer as the engine does on the CPU."""

    def __init__(self, optimizer):
        self.optimizer, self.shortcut = optimizer, FusedUpdate(optimizer)

    def prepare(self):
        prepare_step(self.optimizer)

    def step(self):
        if not self.shortcut():
            self.prepare()
            self.optimizer.step()


pytestmark = pytest.mark.cpu_only

SETTINGS = [
    (Adam, {}),
    (Adam, {"fused": True}),
    (Adam, {"fused": True, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (AdamW, {"fused": True, "betas": (0.8, 0.9)}),
    (SGD, {}),
    (SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "nesterov": True, "fused": True}),
    (RMSprop, {}),
]


def conv_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))


def backward(module):
    module.zero_grad()
    x = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(1))
    module(x.to(module[0].weight.dtype)).square().mean().backward()


def train(optimizer_class, options, change, *, reference):
    torch.manual_seed(0)
    module = conv_net()
    module[3].bias.requires_grad_(False)
    if reference:
        options = {key: value for key, value in options.items() if key != "fused"}
    optimizer = optimizer_class(list(module.parameters())[::-1][:3], lr=0.01, **options)
    optimizer.add_param_group({"params": [module[0].weight], "lr": 0.02})
    step = optimizer.step if reference else Stepper(optimizer).step
    for index in range(6):
        if index == 3:
            change(module, optimizer)
            if not options.get("fused"):  # Without it, a new dtype is an error in torch too.
                align_state(optimizer)
        backward(module)
        step()
    return module.state_dict(), optimizer.state_dict()["state"]


def reload_scaled_state(module, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    for entry in state["state"].values():
        for value in entry.values():
            value.mul_(2)
    optimizer.load_state_dict(state)


def add_group(module, optimizer):
    module.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": module[-1].parameters()})


CHANGES = {
    "nothing": lambda module, optimizer: None,
    "layout": lambda module, optimizer: module.to(memory_format=torch.channels_last),
    "dtype": lambda module, optimizer: module.double(),
    "freeze": lambda module, optimizer: module[0].requires_grad_(False),
    "thaw": lambda module, optimizer: module.requires_grad_(True),
    "rate": lambda module, optimizer: optimizer.param_groups[0].update(lr=0.1),
    "reload": reload_scaled_state,
    "add_group": add_group,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("optimizer_class", "options"), SETTINGS)
def test_stepping_matches_the_unfused_optimizer_across_a_change(optimizer_class, options, change):
    ours = train(optimizer_class, options, CHANGES[change], reference=False)
    theirs = train(optimizer_class, options, CHANGES[change], reference=True)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (Adam, 0),
        (functools.partial(AdamW, fused=True), 0),
        (functools.partial(SGD, momentum=0.9), 1),
        (SGD, 0),
        (functools.partial(Adam, fused=False), 4),
        (functools.partial(Adam, foreach=True), 4),
        (type("Subclass", (Adam,), {}), 4),
    ],
)
def test_the_optimizers_own_step_runs_only_where_it_must(make, calls):
    module = conv_net()
    stepper = Stepper(make(module.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(stepper.optimizer, 1)
    prepared = []
    stepper.prepare = lambda: prepared.append(True)
    for _ in range(4):
        backward(module)
        stepper.step()
        scheduler.step()  # Warns, and so fails, if it takes the optimizer not to have stepped.
    assert len(prepared) == calls


@pytest.mark.parametrize("scheduled_first", [False, True])
def test_step_hooks_and_a_replaced_step_still_run(scheduled_first):
    module, seen = conv_net(), []
    optimizer = SGD(module.parameters())
    stepper = Stepper(optimizer)
    backward(module)
    with optimizer.register_step_post_hook(lambda *_: seen.append("hook")):
        stepper.step()
    if scheduled_first:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step = functools.wraps(optimizer.step)(lambda: seen.append("replaced"))
    stepper.step()
    assert seen == ["hook", "replaced"]


@pytest.mark.parametrize("odd", ["parameter", "gradient"])
def test_odd_strides_are_updated_element_by_element(odd):
    weight = torch.randn(4, 6)[:, ::2] if odd == "parameter" else torch.randn(4, 3)
    ours, theirs = nn.Parameter(weight), nn.Parameter(weight.clone())
    stepper, reference = Stepper(Adam([ours], fused=True)), Adam([theirs])
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(3, 4).T
        stepper.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_sparse_gradients_take_the_unfused_step(options):
    table = nn.Embedding(5, 2, sparse=True)
    expected = table.weight.detach().clone()
    expected[1] -= 2
    stepper = Stepper(SGD(table.parameters(), lr=1, **options))
    table(torch.tensor([1, 1])).sum().backward()
    stepper.step()
    torch.testing.assert_close(table.weight.detach(), expected)


def test_a_scaler_can_step_an_optimizer_that_had_to_stop_fusing():
    weight = nn.Parameter(torch.zeros(4, 6)[:, ::2])
    stepper, scaler = Stepper(Adam([weight], lr=1, fused=True)), torch.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    stepper.prepare()
    scaler.step(stepper.optimizer)
    torch.testing.assert_close(weight.detach(), -torch.ones(4, 3))


def test_a_resized_parameter_is_an_error_and_not_a_write_out_of_bounds():
    weight = nn.Parameter(torch.zeros(2))
    stepper = Stepper(Adam([weight], fused=True))
    for _ in range(2):
        weight.grad = torch.ones(2)
        stepper.step()
    weight.data = torch.zeros(9)
    weight.grad = torch.ones(9)
    with pytest.raises(RuntimeError, match="call compile"):
        stepper.step()


def test_autograd_notices_a_backward_pass_through_updated_weights():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    loss = weight.square().sum()
    Stepper(SGD([weight])).step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_moves_only_the_copied_weights(duplicate):
    model, data = Model(conv_net()), (torch.randn(5, 3, 4, 4), torch.randn(5, 2))
    model.compile("adam", "mse")
    model.fit(*data, epochs=2, verbose=0)
    before, other = model.module[0].weight.clone(), duplicate(model)
    other.fit(*data, verbose=0)
    assert torch.equal(model.module[0].weight, before)
    assert not torch.equal(other.module[0].weight, before)


@pytest.mark.parametrize(
    ("optimizer_class", "module", "options", "fused"),
    [
        (AdamW, nn.Linear(2, 2), {"weight_decay": 0.1}, True),
        (Adam, nn.LazyLinear(2), {}, True),
        (Adam, nn.Linear(2, 2), {"foreach": True}, False),
        (Adam, nn.Linear(2, 2), {"fused": False}, False),
        (Adam, nn.Linear(2, 2), {"differentiable": True}, False),
        (Adam, nn.Linear(2, 2, dtype=torch.complex64), {}, False),
        (RMSprop, nn.Linear(2, 2), {}, False),
    ],
)
def test_fusing_is_asked_for_only_where_it_works(optimizer_class, module, options, fused):
    assert fused_options(optimizer_class, module.parameters(), options) == (
        {"fused": True} if fused else {}
    )


def test_aligned_state_keeps_its_values_and_takes_its_parameters_layout():
    module = conv_net()
    optimizer = Adam(module.parameters())
    backward(module)
    optimizer.step()
    state = optimizer.state[module[0].weight]
    before = state["exp_avg"].double()
    module.to(torch.float64, memory_format=torch.channels_last)
    align_state(optimizer)
    torch.testing.assert_close(state["exp_avg"], before, rtol=0, atol=0)
    assert state["exp_avg"].stride() == module[0].weight.stride() != before.stride()
    assert state["step"].dtype == torch.float32
