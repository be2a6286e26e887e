"""The simulated device computes what the CPU does, under an accelerator's rules."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

pytestmark = pytest.mark.simulator


def test_it_is_torchs_accelerator(device):
    assert torch.accelerator.current_accelerator(check_available=True).type == device.type
    assert torch.accelerator.device_count() == 1
    assert type(torch.ones(1, device=device)) is torch.Tensor


@pytest.mark.parametrize(
    "mix",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.tensor(1.0).add_(there[0]),
        lambda there: torch.stack([there[0], torch.tensor(1.0)]),
        lambda there: nn.Linear(2, 1)(there),
        lambda there: torch.ones(2)[there.long()],
        lambda there: there.index_select(0, torch.tensor(0)),
        lambda there: torch._foreach_mul_([there], [torch.ones(2)]),
    ],
)
def test_devices_do_not_mix(mix, device):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, device=device))


def test_a_cpu_number_or_index_may_meet_the_device(device):
    there = torch.arange(3.0, device=device)
    assert (there * torch.tensor(2.0))[torch.tensor([2, 0])].tolist() == [4, 0]


def test_a_python_number_keeps_the_tensors_dtype(device):
    there = torch.arange(1, 4, device=device, dtype=torch.int32)
    torch.testing.assert_close((there % 2 + 7 % there).cpu(), torch.tensor([1, 1, 2]).int())


def test_numpy_cannot_see_it(device):
    with pytest.raises(TypeError, match="to numpy"):
        torch.ones(1, device=device).numpy()


def test_views_share_memory_and_copies_do_not(device):
    here = torch.zeros(2, 2)
    there = here.to(device)
    there.T[0].add_(1)
    there.cpu().add_(5)
    assert (there.tolist(), here.sum()) == ([[1, 0], [1, 0]], 0)


def test_an_out_argument_is_resized(device):
    out = torch.empty(0, device=device)
    assert torch.add(torch.ones(3, device=device), 1, out=out) is out
    assert out.tolist() == [2, 2, 2]


@pytest.mark.parametrize("change", [torch.Tensor.mul_, lambda t, n: torch._foreach_mul_([t], n)])
def test_autograd_notices_a_change_in_place(change, device):
    result = torch.ones(2, device=device, requires_grad=True).exp()
    with torch.no_grad():
        change(result, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_moving_a_module_keeps_its_parameters(device):
    module = nn.Linear(1, 1)
    weight = module.weight
    assert module.to(device).weight is weight
    assert module.cpu().weight is weight


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_duplicate_is_on_the_device_and_independent(duplicate, device):
    original = torch.arange(6.0, device=device).view(2, 3).T[1:]
    copied = duplicate(original)
    original.zero_()
    assert (copied.device, copied.tolist()) == (device, [[1, 4], [2, 5]])


def test_torch_load_maps_locations(device):
    assert through_a_file(torch.ones(2, device=device), map_location="cpu").is_cpu
    assert through_a_file(torch.ones(2), map_location=device).device == device


class Packed(nn.GRU):
    def forward(self, x):
        return super().forward(pack_padded_sequence(x, torch.tensor([3, 2, 2, 1])))[1]


class Attending(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, src_key_padding_mask=(x[..., 0] > 9).T)


class Lookup(nn.Embedding):
    def forward(self, x):
        return super().forward((x > 0).long())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2), nn.MaxPool1d(2)),
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.GELU()),
        lambda: nn.LSTM(6, 2, num_layers=2, bidirectional=True),
        lambda: nn.GRU(6, 2, bias=False),
        lambda: Packed(6, 2),
        lambda: Attending(6, 2, 8, dropout=0),
        lambda: Lookup(3, 2),
        lambda: Lookup(3, 2, sparse=True),
    ],
)
def test_a_layer_trains_as_on_the_cpu(build, device):
    here, x = build(), torch.randn(3, 4, 6)
    there = copy.deepcopy(here).to(device)
    results = []
    for module, batch in ((here, x), (there, x.to(device))):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            output = module(batch)
            (output[0] - 1).square().mean().backward()
            optimizer.step()
        with torch.inference_mode():
            results.append((module.state_dict(), module.eval()(batch)))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


def test_sparse_adam_matches_the_cpu(device):
    here = nn.Embedding(5, 2, sparse=True)
    there = copy.deepcopy(here).to(device)
    for module in (here, there):
        module(torch.tensor([1, 1, 3], device=module.weight.device)).square().sum().backward()
        assert module.weight.grad.is_sparse
        torch.optim.SparseAdam(module.parameters()).step()
    torch.testing.assert_close(there.weight.cpu(), here.weight)


def test_it_has_random_numbers_of_its_own(device):
    backend, host = torch.get_device_module(device), torch.get_rng_state()
    state = backend.get_rng_state(device)
    first = functional.dropout(torch.ones(50, device=device))
    assert not first.equal(functional.dropout(torch.ones(50, device=device)))
    backend.set_rng_state(state, device)
    assert first.equal(functional.dropout(torch.ones(50, device=device)))
    assert torch.get_rng_state().equal(host)


def test_a_generator_belongs_to_one_device(device):
    generator = copy.deepcopy(torch.Generator(device).manual_seed(3))
    torch.manual_seed(3)
    assert generator.device == device
    assert torch.rand(4, device=device, generator=generator).equal(torch.rand(4, device=device))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device=device, generator=torch.Generator())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_narrows_products_and_widens_reductions(half, device):
    layer, x = nn.Linear(2, 2).to(device), torch.ones(3, 2, device=device)
    with torch.autocast(device.type, half):
        output = layer(x)
        found = [output, output.relu(), output.softmax(1), output.sum(), output[0].dot(x[0])]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(output.sigmoid(), x)
    assert [tensor.dtype for tensor in found] == [half] * 2 + [torch.float32] * 3
    found[3].backward()
    assert layer.weight.grad.tolist() == [[3, 3], [3, 3]]


def test_too_large_a_tensor_is_out_of_memory(device):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**55, device=device)
