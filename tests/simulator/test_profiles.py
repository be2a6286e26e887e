"""Each profile answers, through torch's public API, as the device that it is named after."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.utils.data import DataLoader

from tests.simulator import count_waits, cuda_checks

pytestmark = pytest.mark.simulator
like_cuda, like_mps = pytest.mark.simulator("cuda"), pytest.mark.simulator("mps")


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD, pytest.param(Adagrad, marks=like_cuda)])
def test_a_fused_optimizer_skips_an_overflow_without_a_wait(kind, device):
    here = nn.Linear(2, 1)
    there = copy.deepcopy(here).to(device)
    here(torch.ones(2)).sum().backward()
    kind(here.parameters(), lr=0.1).step()

    optimizer, scaler = kind(there.parameters(), lr=0.1, fused=True), torch.GradScaler(device.type)
    with count_waits() as waits:
        for value in (torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(there(torch.full((2,), value, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (waits.for_results, scaler.get_scale()) == ([], 2**15)
    torch.testing.assert_close(there.state_dict(), here.state_dict(), check_device=False)


@like_cuda
def test_cuda_refuses_to_add_a_cpu_scalar_tensor_to_a_list(device):
    steps, one = [torch.zeros((), device=device)], torch.ones(())
    with pytest.raises(RuntimeError, match=r"scalar tensor .*expected to be on .* but is on cpu"):
        torch._foreach_add_(steps, one, alpha=1)
    torch._foreach_add_(steps, one.to(device), alpha=1)
    torch._foreach_add_(steps, 1)
    torch._foreach_mul_(steps, one * 3)
    assert steps[0].item() == 6


def adam_call(weight, gradient):
    state = [torch.zeros_like(weight)]
    arguments = ([weight], [gradient], state, state, [], [weight.new_ones(())])
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    options |= {"amsgrad": False, "maximize": False}
    return torch.ops.aten._fused_adam_.default, arguments, options


def add_call(tensor, scalar):
    return torch.ops.aten._foreach_add_.Tensor, ([tensor], scalar), {"alpha": 1}


@like_cuda
@pytest.mark.parametrize("judge", [cuda_checks.ask_real_kernel, cuda_checks.apply_restated_rules])
@pytest.mark.parametrize(
    ("call", "refusal"),
    [
        (lambda x: add_call(x, x[0, 0]), None),
        (lambda x: add_call(x, torch.ones(())), "but is on cpu"),
        (lambda x: add_call(x, torch.ones(()).double()), None),
        (lambda x: adam_call(x, x), None),
        (lambda x: adam_call(x, x.T), "same dtype, device, and layout"),
        (lambda x: adam_call(x, x.half()), "same dtype, device, and layout"),
        (lambda x: adam_call(x[:, 0], x[:, 0]), "same dtype, device, and layout"),
    ],
)
def test_the_restated_rules_are_the_real_kernels(judge, call, refusal, device):
    if judge is cuda_checks.ask_real_kernel and not cuda_checks.has_real_kernels():
        pytest.skip("needs a CUDA build of torch and no GPU")
    made = call(torch.ones(2, 2, device=device))
    if refusal is None:
        judge(*made)
    else:
        with pytest.raises(RuntimeError, match=refusal):
            judge(*made)


@like_cuda
def test_cuda_copies_pinned_memory_on_a_side_stream_without_a_wait(device):
    backend = torch.get_device_module(device)
    side, main = backend.Stream(device), backend.current_stream(device)
    with count_waits() as waits:
        with backend.stream(side):
            moved = torch.ones(2).pin_memory().to(device, non_blocking=True)
        main.wait_stream(side)
        moved.record_stream(main)
    assert (waits.for_results, waits.uploads, moved.tolist()) == ([], [], [1, 1])


@like_cuda
def test_cuda_pins_batches_but_not_an_expanded_tensor():
    assert not torch.ones(2).is_pinned()
    assert next(iter(DataLoader(torch.ones(4), 2, pin_memory=True)))[1:].is_pinned()
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.ones(1).expand(3).pin_memory()


@like_cuda
def test_cuda_has_float64_and_reports_its_memory(device):
    assert torch.ones(1, device=device).double().dtype == torch.float64
    free, total = torch.get_device_module(device).mem_get_info(device)
    assert 0 < free <= total


@like_mps
@pytest.mark.parametrize(
    "widen",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: torch.ones(1).double().to(x.device),
        lambda x: x.new_zeros(1, dtype=torch.float64),
    ],
)
def test_mps_has_no_float64(widen, device):
    x = torch.ones(2).double().to(device, torch.float32)
    with pytest.raises(TypeError, match="float64"):
        widen(x)


def test_a_scaler_unscales_with_or_without_float64(device):
    weight = torch.ones((), device=device, requires_grad=True)
    scaler = torch.GradScaler(device.type)
    scaler.scale(weight * 3).backward()
    scaler.unscale_(SGD([weight]))
    assert weight.grad.item() == 3


@like_mps
def test_mps_has_no_pinning_streams_or_memory_report(device):
    assert not {"Stream", "mem_get_info"} & set(dir(torch.get_device_module(device)))
    with pytest.raises(RuntimeError, match="no pinned memory"):
        torch.ones(1).pin_memory()


@like_mps
def test_mps_garbles_a_non_blocking_copy_whose_source_is_freed_before_a_wait(device):
    source = torch.ones(2)
    kept, lost = source.to(device, non_blocking=True), (source + 1).to(device, non_blocking=True)
    torch.accelerator.synchronize()
    del source
    assert kept.tolist() == [1, 1]
    assert lost.isnan().all()
