"""Code that Inductor really compiled, and resuming a compiled run."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kerastorch import Model, schedules
from kerastorch._fast import threads as one_thread
from kerastorch._fast.compiled import compiler, indices
from kerastorch._fast.compiled.updates import rule_for
from kerastorch.callbacks import BackupAndRestore, LambdaCallback
from tests.fast.compiled.compiling import Compilations, Net, assert_agrees_with_eager, data

pytestmark = pytest.mark.cpu_only

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3, affine=False)

    def forward(self, x):
        return F.max_pool2d(self.norm(self.conv(x)), 2).view(-1, 12)


@pytest.mark.slow
@needs_compiler
def test_a_compiled_convolutional_net_agrees_with_the_eager_one(monkeypatch):
    compilations = Compilations(monkeypatch, inductor=True)
    settings = {"global_clipnorm": 0.5, "scheduler": schedules.WarmupCosine()}
    x, y = torch.randn(43, 2, 6, 6), torch.randint(12, (43,))
    complaints = assert_agrees_with_eager(
        ConvNet(), x, y, optimizer="adamw", metrics=["accuracy"], **settings
    )
    assert (complaints, compilations.built, compilations.runs) == ([], 1, 9)


@pytest.mark.slow
@needs_compiler
def test_compiled_gradients_accumulate_as_eager_ones_do(monkeypatch):
    compilations = Compilations(monkeypatch, inductor=True)
    x, _ = data()
    (complaint,) = assert_agrees_with_eager(
        nn.Linear(4, 4), x, x.flip(1), loss="mse", gradient_accumulation_steps=2
    )
    assert "accumulate" in complaint
    assert (compilations.built, compilations.runs) == (1, 7)


def test_a_head_on_a_frozen_bfloat16_base_compiles_and_agrees_with_the_eager_one(monkeypatch):
    compilations, net = Compilations(monkeypatch), Net(nn.Linear(6, 6)).bfloat16()
    for layer in (net.first, net.middle):
        layer.requires_grad_(False)
    assert assert_agrees_with_eager(net, *data(), tolerance=1e-3) == []
    assert compilations.runs == 7


@pytest.mark.slow
@pytest.mark.parametrize("has_constant", [False, True])
def test_inductors_wrapper_is_skipped_only_where_it_adds_nothing(has_constant):
    table = torch.arange(20.0)

    def function(x):
        return [x + torch.tensor(table.tolist()) if has_constant else x + 1]

    x = torch.ones(20)
    run = compiler.lower(compiler.trace(function, [x]), [x])
    torch.testing.assert_close(list(run([x])), function(x))
    assert run.__qualname__.startswith("_unwrapped") != has_constant


class Killed(Exception):
    pass


def fit_with_backup(module, x, y, folder, kill_at=None):
    def kill(batch, logs):
        if next(steps) == kill_at:
            raise Killed

    steps = iter(range(1000))
    model = Model(copy.deepcopy(module), device="cpu")
    model.compile("sgd", "cross_entropy", learning_rate=0.1, jit_compile=True)
    callbacks = [BackupAndRestore(folder, save_freq=1), LambdaCallback(on_train_batch_begin=kill)]
    history = model.fit(x, y, 8, 2, 0, callbacks)
    return model.module.state_dict(), history.history


@pytest.mark.slow
@needs_compiler
def test_dropout_repeats_for_a_seed_and_resumes_exactly_and_bad_ids_raise(monkeypatch, tmp_path):
    compilations = Compilations(monkeypatch, inductor=True)
    module = nn.Sequential(nn.Embedding(5, 256), nn.Dropout(), nn.Flatten())
    x, y = torch.randint(5, (27, 4)), torch.randint(1024, (27,))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(True)  # Or two threads add up gradients in any order.
    try:
        torch.manual_seed(1)
        unbroken = fit_with_backup(module, x, y, tmp_path)
        for kill_at in (3, 5):  # The short batch, and one in mid-epoch.
            torch.manual_seed(1)
            with pytest.raises(Killed):
                fit_with_backup(module, x, y, tmp_path, kill_at)
            resumed = fit_with_backup(module, x, y, tmp_path)
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert (compilations.built, compilations.runs) == (1, 3 * 5)

        model = Model(module, device="cpu")
        model.compile("sgd", "cross_entropy", jit_compile=True)
        model.fit(x[:16], y[:16], 8, verbose=0)
        before = module[0].weight.clone()
        with pytest.raises(IndexError):
            model.fit(x[:16] + 3, y[:16], 8, verbose=0)
        assert torch.equal(module[0].weight, before)
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(6.0)
        return F.dropout(x * self.table)


def test_a_module_that_fills_a_cache_takes_the_same_paths_after_a_resume(monkeypatch, tmp_path):
    compilations = Compilations(monkeypatch)
    module = Net(nn.Sequential(nn.BatchNorm1d(6), Caching()))
    torch.manual_seed(1)
    unbroken = fit_with_backup(module, *data(), tmp_path)
    torch.manual_seed(1)
    with pytest.raises(Killed):
        fit_with_backup(module, *data(), tmp_path, kill_at=2)
    torch.testing.assert_close(fit_with_backup(module, *data(), tmp_path), unbroken, rtol=0, atol=0)
    assert compilations.runs == 2 * 7


@pytest.mark.cuda
def test_a_cuda_graph_is_replayed_and_agrees_with_the_eager_step(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    module, results = Net(), []
    for jit_compile in (False, True):
        model = Model(copy.deepcopy(module), device="cuda")
        scheduler = schedules.WarmupCosine()
        model.compile("adam", "cross_entropy", scheduler=scheduler, jit_compile=jit_compile)
        history = model.fit(*data(), 8, 2, verbose=0, shuffle=False).history
        results.append((history, model.module.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert len(replays) == 6  # After one eager step and one that warms up.


class Indexing(nn.Linear):
    def __init__(self, pick):
        super().__init__(4, 4)
        self.pick = pick

    def forward(self, x):
        return self.pick(super().forward(x[:, 1:]), x[:, 0].long())


def _assigned(rows, at):
    rows = rows.clone()
    rows[torch.arange(len(rows)), at] = 0
    return rows


PICKS = {
    "gather": lambda rows, at: rows + rows.gather(-1, index=at[:, None]),
    "take_along_dim": lambda rows, at: rows + torch.take_along_dim(rows, at[:, None], 1),
    "index_select": lambda rows, at: torch.index_select(rows, 1, at)[:, :4],
    "scatter": lambda rows, at: rows.scatter_add(1, at[:, None], rows[:, :1]),
    "brackets": lambda rows, at: rows[None, ..., at - 4 * (at < 4)][0, :, :4],
    "assignment": _assigned,
    "one_hot": lambda rows, at: rows * F.one_hot(at, 4),
    "cross_entropy": lambda rows, at: rows + F.cross_entropy(rows, at.where(at > 0, -100)),
}


@pytest.fixture
def _two_threads(monkeypatch):
    monkeypatch.setattr(one_thread, "_MOST_WEIGHTS", 0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def indexed_rows(rows=16):
    x, y = data(rows)
    return torch.cat([(torch.arange(rows) % 4)[:, None], x], 1), y


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("name", PICKS)
def test_on_several_threads_an_index_is_checked_before_compiled_code_uses_it(monkeypatch, name):
    compilations, (x, y) = Compilations(monkeypatch), indexed_rows()
    model = Model(Indexing(PICKS[name]), device="cpu")
    model.compile("sgd", "cross_entropy", jit_compile=True)
    model.fit(x, y, 8, verbose=0)
    assert compilations.runs == 1
    x[:, 0] = 4
    with pytest.raises(IndexError, match="is outside -?. to 3"):
        model.fit(x, y, 8, verbose=0)


@pytest.mark.slow
@pytest.mark.usefixtures("_two_threads")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_so_it_is_once_torch_geometric_has_replaced_index_select(monkeypatch):
    pytest.importorskip("torch_geometric")
    test_on_several_threads_an_index_is_checked_before_compiled_code_uses_it(
        monkeypatch, "index_select"
    )


@pytest.mark.usefixtures("_two_threads")
def test_the_labels_of_a_named_loss_are_not_checked_twice(monkeypatch):
    compilations = Compilations(monkeypatch)
    monkeypatch.delattr(indices, "_check")
    assert not assert_agrees_with_eager(Net(), *data())
    assert compilations.runs


@pytest.mark.slow
@needs_compiler
@pytest.mark.usefixtures("_two_threads")
def test_a_bad_index_in_a_kernel_of_two_threads_leaves_the_process_and_the_weights():
    module, (x, y) = Indexing(lambda rows, at: rows + rows.T[at, :4]), indexed_rows(8192)
    model = Model(module, device="cpu")
    model.compile("sgd", "cross_entropy", jit_compile=True)
    model.fit(x, y, 4096, verbose=0)
    x[:, 0], before = 4, module.weight.clone()
    with pytest.raises(IndexError):
        model.fit(x, y, 4096, verbose=0)
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(("eps", "size"), [(0.0, 0.0), (0.0, 1e-20), (1e-25, 1e-20)])
def test_adams_formula_with_next_to_no_epsilon_gives_torchs_result(eps, size):
    weight, gradient = nn.Parameter(torch.ones(2)), torch.tensor([size, 1.0])
    optimizer = torch.optim.Adam([weight], eps=eps, betas=(0.9, 0.5))
    (group,), ours, weight.grad = optimizer.param_groups, torch.ones(2), gradient.clone()
    rule = rule_for(optimizer, group)
    state = {"step": torch.zeros(()), "exp_avg": torch.zeros(2), "exp_avg_sq": torch.zeros(2)}
    rule.apply(torch.tensor(rule.numbers(group)), [(ours, gradient, state)], torch.float64)
    optimizer.step()
    torch.testing.assert_close(ours, weight.detach(), equal_nan=True)
