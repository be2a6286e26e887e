import pytest
import torch

from tests.simulator import Waits, count_waits

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("reads", lambda x: x[0].item()),
        ("reads", lambda x: bool(x.any())),
        ("reads", lambda x: x.tolist()),
        ("reads", lambda x: x.equal(x)),
        ("reads", lambda x: torch.empty(3).copy_(x)),
        ("shapes", lambda x: x[x > 0]),
        ("shapes", lambda x: x.nonzero()),
        ("shapes", lambda x: x.unique()),
        ("shapes", lambda x: x.long().bincount()),
        ("synchronizations", lambda x: torch.accelerator.synchronize()),
        ("synchronizations", lambda x: torch.get_device_module(x.device).synchronize()),
        ("uploads", lambda x: torch.tensor([1.0], device=x.device)),
        ("uploads", lambda x: x.copy_(torch.ones(3))),
        ("uploads", lambda x: x[[0, 1]]),
    ],
)
def test_each_wait_is_counted_once_with_its_line(kind, action, device):
    x = torch.ones(3, device=device)
    with count_waits() as waits:
        action(x)
    action(x)
    assert {name: len(getattr(waits, name)) for name in Waits.__slots__} == {
        name: int(name == kind) for name in Waits.__slots__
    }
    assert f"{__file__}:" in getattr(waits, kind)[0]


def test_a_plain_training_step_does_not_wait(device):
    module = torch.nn.Linear(3, 3).to(device)
    optimizer, x = torch.optim.Adam(module.parameters()), torch.ones(2, 3, device=device)
    with count_waits() as waits:
        x[x > 2] = 0
        torch.nn.functional.cross_entropy(module(x), x.argmax(1)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
    assert waits.for_results + waits.uploads == []


def test_a_wait_in_a_backward_pass_is_counted(device):
    x = torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda gradient: gradient * gradient.sum().item())
    with count_waits() as waits:
        x.sum().backward()
    assert len(waits.reads) == 1


def test_a_non_blocking_read_is_garbage_until_the_next_wait(device):
    arriving = torch.ones(2, device=device).to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.accelerator.synchronize()
    assert arriving.tolist() == [1, 1]
