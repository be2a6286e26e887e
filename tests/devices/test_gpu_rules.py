"""What a CPU allows and a GPU does not. The simulator has each rule from torch's source."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import kerastorch as kt
from kerastorch import _model
from kerastorch._devices import launch, transport
from kerastorch._devices.device import Capabilities
from kerastorch._fast.compiled import compiler
from kerastorch.regularizers._penalty import Penalty
from tests import simulator
from tests.devices.twins import assert_trained_alike, on_both
from tests.support.plain import mlp

pytestmark = pytest.mark.accelerator


def trained(module, device, x, y, loss="cross_entropy", *, frozen=(), fit=None, **settings):
    model = kt.Model(module, device)
    if frozen:
        model.freeze(*frozen)
    model.compile("sgd", loss, learning_rate=0.1, **settings)
    model.fit(x, y, **{"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0, **(fit or {})})
    return model


def rows():
    return torch.randn(12, 4), torch.randint(3, (12,))


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class ClassesSecond(nn.Linear):
    """Torch's own losses want the classes of tokens on axis 1."""

    def forward(self, x):
        return super().forward(x).transpose(1, 2)


def tagger(loss):
    return (nn.Linear if loss == "name" else ClassesSecond)(4, 3)


LOSSES = {
    "name": lambda: "cross_entropy",
    "object": nn.CrossEntropyLoss,
    "summed": lambda: nn.CrossEntropyLoss(torch.rand(3), reduction="sum", label_smoothing=0.1),
    "weighted": lambda: nn.CrossEntropyLoss(torch.rand(3)),
    "function": lambda: F.cross_entropy,
    "keras": lambda: kt.losses.SparseCategoricalCrossentropy(from_logits=True, axis=1),
}


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("kind", ["tokens", "masks"])
@pytest.mark.parametrize("loss", LOSSES)
def test_cross_entropy_over_positions_can_be_deterministic(loss, kind):
    def run(device):
        if kind == "tokens":
            module, x, y = tagger(loss), torch.randn(8, 5, 4), torch.randint(3, (8, 5))
        else:
            module, x = nn.Conv2d(2, 3, 1), torch.randn(8, 2, 4, 5)
            y = torch.randint(3, (8, 4, 5))
        metrics = ["accuracy", kt.metrics.F1(), kt.metrics.IoU()]
        return trained(module, device, x, y, LOSSES[loss](), metrics=metrics)

    assert_trained_alike(*on_both(run))


@pytest.mark.usefixtures("_deterministic")
def test_ctc_can_be_deterministic():
    def run(device):
        x, y = torch.randn(8, 6, 4), torch.randint(1, 3, (8, 2))
        return trained(nn.Linear(4, 3), device, x, y, kt.losses.CTC())

    assert_trained_alike(*on_both(run))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", ["name", "object"])
def test_a_softmax_over_a_vocabulary_runs_along_the_last_axis(loss, weighted):
    is_last = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._log_softmax.default and not args[0].is_cpu:
                is_last.add(args[1] in (-1, args[0].ndim - 1))
            return func(*args, **(kwargs or {}))

    def run(device):
        x, y = torch.randn(8, 5, 4), torch.randint(3, (8, 5))
        fit = {"sample_weight": torch.rand(8, 5) if weighted else None}
        return trained(tagger(loss), device, x, y, LOSSES[loss](), fit=fit)

    with Watch():
        assert_trained_alike(*on_both(run))
    assert is_last == {True}


class NoisyLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.below, self.head = nn.Linear(4, 3), nn.Linear(3, 3)
        self.rnn = kind(3, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.head(self.rnn(self.below(x))[0][:, -1])


def sequences():
    return torch.randn(8, 2, 4), torch.randint(3, (8,))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, NoisyLSTM])
@pytest.mark.parametrize("way", ["freeze", "eval"])
def test_gradients_pass_through_a_frozen_recurrent_layer_with_its_dropout_off(kind, way):
    def run(device):
        module = Recurrent(kind)
        if way == "eval":
            module.rnn.requires_grad_(False).eval()
        return trained(module, device, *sequences(), frozen=["rnn"] * (way == "freeze"))

    on_cpu, on_device = on_both(run)
    assert_trained_alike(on_cpu, on_device)
    assert on_device.module.rnn.dropout == 0.5
    assert torch.backends.cudnn.enabled


def test_check_finds_the_same_in_a_frozen_recurrent_layer():
    def run(device):
        model = kt.Model(Recurrent(), device)
        model.freeze("rnn")
        model.compile("adam", "cross_entropy", learning_rate=0.1)
        return [finding.kind for finding in model.check(*sequences(), overfit=False)]

    on_cpu, on_device = on_both(run)
    assert on_device == on_cpu


class Silent(kt.callbacks.Logger):
    def log_values(self, *arguments, **options):
        pass


def test_looking_at_a_run_leaves_the_dropout_of_a_recurrent_layer_as_it_is():
    def run(**fit):
        kt.set_random_seed(0)
        x, y = sequences()
        data = {"validation_data": (x, y)} if "validation_freq" in fit else {}
        return trained(Recurrent(), "auto", x, y, fit=fit | data).get_weights()

    plain = run()
    np.testing.assert_equal(run(callbacks=[Silent(log_freq=1)]), plain)
    np.testing.assert_equal(run(validation_freq=kt.Every(steps=1)), plain)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.bfloat16))

    def forward(self, logits, labels):
        return F.cross_entropy(logits * self.scale, labels)


@pytest.mark.parametrize("case", ["all", "head", "loss"])
def test_bfloat16_weights_train_under_float16_autocast(case):
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.LayerNorm(16), nn.Linear(16, 3)
    module, (x, y) = nn.Sequential(*layers).bfloat16(), rows()
    model = kt.Model(module)
    if case == "head":
        model.freeze("0", "1", "2")
    loss = Tempered() if case == "loss" else "cross_entropy"
    model.compile("adam", loss, learning_rate=0.05, precision="mixed_float16")
    before = model.evaluate(x, y, verbose=0)
    model.fit(x, y, epochs=15, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.9 * before
    assert (module[0].weight.dtype is torch.bfloat16) == (case == "head")


@pytest.mark.simulator("mps")
@pytest.mark.parametrize("call", ["predict", "few_rows", "iter_predict", "evaluate", "fit"])
def test_threads_take_turns_on_a_device_with_one_queue(call):
    x, y = rows()
    first, second = (trained(mlp(), "auto", x, y, metrics=["accuracy"]) for _ in range(2))
    expected, quiet = first.predict(x, verbose=0), {"batch_size": 2, "verbose": 0}
    other = {
        "predict": partial(first.predict, x, **quiet),
        "few_rows": lambda: [second.predict_on_batch(x) for _ in range(5)],
        "iter_predict": lambda: list(second.iter_predict(x, batch_size=2)),
        "evaluate": partial(second.evaluate, x, y, **quiet),
        "fit": partial(second.fit, x, y, epochs=2, **quiet),
    }[call]
    with simulator.count_clashes() as clashes, ThreadPoolExecutor(1) as pool:
        running = pool.submit(other)
        while not running.done():
            np.testing.assert_allclose(first.predict(x, **quiet), expected, atol=1e-6)
        running.result()
    assert not clashes


@pytest.mark.simulator("mps")
def test_a_step_may_call_a_model_that_another_thread_is_waiting_to_change():
    teacher, (x, y), is_waiting = kt.Model(mlp()), rows(), threading.Event()
    lock = _model._learner(teacher).lock

    def change():
        with lock._room:
            is_waiting.set()
            return teacher.get_weights()

    class Student(kt.Model):
        def train_step(self, batch):
            changes.append(pool.submit(change))
            assert is_waiting.wait(60)
            return super().train_step((batch[0], teacher(batch[0]).argmax(1)))

    student, changes = Student(mlp()), []
    student.compile("sgd", "cross_entropy")
    with ThreadPoolExecutor(1) as pool:
        student.train_on_batch(x, y)
    assert changes[0].result()


def test_a_step_with_an_operator_on_the_cpu_is_not_replayed_as_a_graph(device):
    def suits(function):
        return compiler.suits_cuda_graph(compiler.trace(function, [torch.ones(2, device=device)]))

    assert suits(lambda x: x * torch.rand((), device=x.device))
    assert not suits(lambda x: x * torch.rand(()))


@pytest.mark.simulator("cuda")
def test_nothing_touches_the_current_device_in_place_of_the_models(device):
    simulator.uses_of_current_device.clear()
    assert Capabilities(device).pinning
    trained(mlp(), "auto", iter([rows()]), None, fit={"batch_size": None, "epochs": 1})
    assert not simulator.uses_of_current_device


def test_a_model_for_sharding_workers_reaches_them_on_the_host(device, monkeypatch):
    def places(model):
        state = [one["exp_avg"] for one in model.optimizer.state.values()]
        return {tensor.device.type for tensor in [*model.module.parameters(), *state]}

    def run_workers(folder, devices):
        seen.append(places(transport.unpack(folder / "job")._model) | places(model))
        raise InterruptedError

    monkeypatch.setattr(_model, "resolve_devices", lambda *_: [device, device])
    monkeypatch.setattr(launch, "run_workers", run_workers)
    module, (x, y), seen = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), rows(), []
    expected = copy.deepcopy(module).eval()(x).detach()
    model = kt.Model(module, shard=True)
    model.compile("adam", "cross_entropy")
    assert places(model) == {"cpu"}
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
    model.train_on_batch(x, y)
    assert places(model) == {device.type}
    with pytest.raises(InterruptedError):
        model.fit(x, y, verbose=0)
    assert seen == [{"cpu"}]


def test_a_generator_may_refill_one_pinned_buffer(device):
    if not kt.device_capabilities(device).pinning:
        pytest.skip("The device has no pinned memory.")

    def run(place):
        x, y = rows()

        def batches():
            buffer = torch.zeros(4, 4).pin_memory()
            for part, labels in zip(x.split(4), y.split(4), strict=True):
                buffer.numpy()[:] = part
                yield buffer, labels

        return trained(mlp(), place, batches(), None, fit={"batch_size": None, "epochs": 1})

    assert_trained_alike(*on_both(run))


def dispatched(module, places, **options):
    import accelerate

    return accelerate.dispatch_model(module, places, **options)


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))


@pytest.mark.parametrize("first", ["cpu", "device"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2, "ignore_index": 0},
        {"regularizers": {"*.weight": kt.regularizers.L2(0.1)}},
    ],
)
def test_a_module_with_a_device_map_trains_where_it_is(device, first, settings):
    places = ["cpu", str(device)][:: 1 if first == "cpu" else -1]

    def run(place):
        base = two_layers()
        if place == "auto":
            dispatched(base, dict(zip("01", places, strict=True)), main_device="cpu")
        return trained(nn.Sequential(base, nn.Linear(3, 3)), place, *rows(), **settings)

    on_cpu, mapped = on_both(run)
    assert [str(layer.weight.device) for layer in mapped.module[0]] == places
    torch.testing.assert_close(mapped.get_weights(), on_cpu.get_weights())
    with pytest.raises(ValueError, match="device_map"):
        mapped.to(places[1])


def test_the_penalty_of_a_layer_on_another_device_is_brought_to_the_loss(device):
    """Torch would add a number on the CPU to one on a GPU, but not those of two GPUs."""
    layer = nn.Linear(4, 3).to(device)
    loss = Penalty({"weight": kt.regularizers.L2(0.1)}, layer).added_to(torch.zeros(()))
    assert loss.is_cpu
    torch.testing.assert_close(loss, 0.1 * layer.weight.cpu().square().sum())


def test_offloaded_layers_run_but_are_refused_training(tmp_path):
    def run(place):
        base = two_layers()
        if place == "auto":
            dispatched(base, {"0": "disk", "1": "cpu"}, offload_dir=tmp_path)
        model = trained(base, place, *rows(), frozen=["0"])
        return model, model.predict(torch.ones(2, 4), verbose=0)

    (_, expected), (model, predicted) = on_both(run)
    np.testing.assert_allclose(predicted, expected, atol=1e-6)
    model.unfreeze()
    model.compile("sgd", "cross_entropy")
    with pytest.raises(ValueError, match="offloaded"):
        model.fit(*rows(), verbose=0)
