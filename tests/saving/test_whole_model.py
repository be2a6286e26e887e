import copy
import pickle
import subprocess
import sys
import types
from pathlib import Path

import h5py
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau

import kerastorch as kt
from kerastorch import LoadError, Model
from kerastorch._model import _learner
from kerastorch.schedules import WarmupCosine
from tests.saving.networks import OwnNet

X, Y = torch.linspace(-2, 2, 48).reshape(12, 4).sin(), torch.arange(12) % 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))


def train(model, seed=1, **options):
    torch.manual_seed(seed)
    return model.fit(X, Y, 4, epochs=2, verbose=0, validation_data=(X, Y), **options).history


def fitted(net=None, optimizer="adam", loss="cross_entropy", cls=Model, **options):
    model = cls(network() if net is None else net)
    model.compile(optimizer, loss, **options)
    train(model, seed=0)
    return model


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_goes_on_alike(loaded, original):
    assert_same(loaded.predict(X, verbose=0), original.predict(X, verbose=0))
    assert loaded.history.history == original.history.history
    assert train(loaded) == train(original)
    assert_same(list(loaded.module.parameters()), list(original.module.parameters()))


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, y_pred, y_true):
        return F.cross_entropy(y_pred * self.temperature, y_true)


SETTINGS = {
    "names": lambda: {"metrics": ["accuracy", "f1"], "learning_rate": 0.01, "weight_decay": 0.1},
    "objects": lambda: {
        "optimizer": torch.optim.RMSprop,
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1),
        "metrics": [kt.metrics.AUC(), torchmetrics.Accuracy("multiclass", num_classes=3)],
    },
    "factories": lambda: {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        "loss": F.cross_entropy,
        "scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=20),
    },
    "groups": lambda: {
        "learning_rate": {"0.*": 1e-4, "*": 1e-2},
        "scheduler": WarmupCosine(),
        "gradient_accumulation_steps": 2,
        "global_clipnorm": 0.1,
    },
    "plateau": lambda: {"scheduler": lambda o: ReduceLROnPlateau(o, patience=2, threshold=0.9)},
    "loss with a parameter": lambda: {"loss": LearnedLoss(), "learning_rate": 0.1},
    "lbfgs": lambda: {"optimizer": "lbfgs", "optimizer_options": {"max_iter": 2}},
    "loss scaler": lambda: {"precision": "mixed_float16", "loss": kt.losses.Focal()},
}


@pytest.mark.parametrize("way", ["new", "into an uncompiled model", "into a compiled model"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_loaded_model_trains_on_as_the_original(path, name, way):
    original = fitted(**SETTINGS[name]())
    original.save(path)
    if way == "new":
        loaded = Model.load(path)
    else:
        loaded = Model(network())
        if way == "into a compiled model":
            loaded.compile(**{"loss": "cross_entropy", **SETTINGS[name]()})
        net = loaded.module
        assert loaded.load(path) is loaded
        assert loaded.module is net
    for key in ("scalers", "progress"):
        states = [_learner(each).state_dict()["updater"][key] for each in (loaded, original)]
        assert states[0] == states[1]
    assert_goes_on_alike(loaded, original)


@pytest.mark.parametrize("into", [False, True])
def test_ties_frozen_parts_modes_and_unlisted_tensors_come_back(path, into):
    original = fitted(OwnNet(5, activation=F.gelu))
    original.freeze("first")
    original.module.head.eval()
    original.save(path)
    fresh = Model(OwnNet(5, activation=F.gelu))
    loaded = fresh.load(path) if into else kt.load_model(path)
    net = loaded.module
    assert net.tied.weight is net.mix.weight
    assert "shift" not in net.state_dict()
    for read in (
        lambda net: {name: p.requires_grad for name, p in net.named_parameters()},
        lambda net: {name: part.training for name, part in net.named_modules()},
    ):
        assert read(net) == read(original.module)
    assert_goes_on_alike(loaded, original)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.float64)]
)
def test_the_weights_keep_their_dtype(path, dtype):
    original = fitted(network().to(dtype))
    original.save(path)
    assert_goes_on_alike(Model.load(path), original)


def test_a_channels_last_network_with_a_fused_optimizer_resumes_in_another_layout(path):
    def convolutional():
        return nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten())

    net = convolutional()
    unfused = fitted(copy.deepcopy(net), learning_rate=0.1, optimizer_options={"fused": False})
    fitted(net.to(memory_format=torch.channels_last), learning_rate=0.1).save(path)
    loaded = Model(convolutional()).load(path)
    assert loaded.optimizer.param_groups[0]["fused"]
    train(loaded), train(unfused)
    torch.testing.assert_close(loaded.module.state_dict(), unfused.module.state_dict())


class TiedByView(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.encoder = nn.Linear(4, 5, device=device)
        self.decoder = self.encoder.weight.t()[1:]

    def forward(self, x):
        return F.linear(self.encoder(x).tanh(), self.decoder)


@pytest.mark.parametrize("target", [lambda _: Model, lambda device: Model(TiedByView(device))])
def test_a_view_of_a_parameter_still_passes_its_gradient_on(path, target, device):
    original = fitted(TiedByView(device))
    original.save(path)
    assert_goes_on_alike(target(device).load(path), original)


def test_a_view_that_was_taken_without_gradients_stays_plain_data(path, device):
    original = Model(TiedByView(device))
    with torch.no_grad():
        original.module.decoder = original.module.encoder.weight[:1]
    original.save(path)
    assert copy.deepcopy(Model.load(path)).module.decoder.is_leaf


def test_saving_where_no_folder_can_be_made_is_an_error_that_names_the_place(path):
    path.touch()
    with pytest.raises(OSError, match="Cannot write .*model.h5/inner.h5"):
        fitted().save(path / "inner.h5")


def test_a_model_that_was_never_compiled_loads_and_asks_for_compile(path):
    Model(network()).save(path)
    with pytest.raises(RuntimeError, match=r"Call compile\(\) first"):
        train(Model.load(path))


def test_a_compiled_child_loads_as_the_plain_module_and_back(path):
    original = fitted()
    plain = copy.deepcopy(original)
    original.module[1] = torch.compile(original.module[1], backend="eager")
    original.freeze("1")
    plain.freeze("1")
    original.save(path)
    loaded = Model.load(path)
    assert type(loaded.module[1]) is nn.BatchNorm1d
    assert_goes_on_alike(loaded, plain)
    loaded.save(path)
    wrapped = Model(torch.compile(network(), backend="eager")).load(path)
    assert_same(list(wrapped.module.parameters()), list(plain.module.parameters()))
    assert wrapped.optimizer.param_groups[0]["params"][0] is next(wrapped.module.parameters())
    wrapped.save(path)
    assert type(Model.load(path).module) is nn.Sequential


@pytest.mark.cpu_only
def test_a_child_wrapped_by_ddp_loads_as_the_plain_module_and_back(path):
    def wrapped():
        net = network()
        net[0] = nn.parallel.DistributedDataParallel(net[0])
        return Model(net)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        original = wrapped()
        original.save(path)
        plain = Model.load(path)
        assert list(plain.module.state_dict()) == list(network().state_dict())
        plain.save(path)
        assert_same(wrapped().load(path).module.state_dict(), original.module.state_dict())
        whole = nn.parallel.DistributedDataParallel(network())
        torch.save(whole.state_dict(), path.with_suffix(".pt"))
        plain.load_weights(path.with_suffix(".pt"))
        assert_same(plain.module.state_dict(), whole.module.state_dict())
        with pytest.warns(UserWarning, match="inside this DistributedDataParallel"):
            Model(whole).load(path)
        assert_same(list(whole.parameters()), list(original.module.parameters()))
    finally:
        torch.distributed.destroy_process_group()


class Gan(Model):
    def __init__(self, noise):
        parts = {"generator": nn.Linear(noise, 4), "critic": nn.Linear(4, 1)}
        super().__init__(nn.ModuleDict(parts))
        self.noise, self.steps = noise, 0
        self.critic = self.module.critic
        self.teacher = nn.Linear(4, 1, device=self.device).requires_grad_(False)

    def train_step(self, batch):
        self.steps += 1
        noise = torch.randn(len(batch), self.noise, device=self.device)
        fake = self.module.generator(noise) / self.steps
        critic_loss = (self.critic(fake.detach()) - self.critic(batch)).mean()
        self.update(critic_loss, "critic")
        loss = (self.teacher(fake) - self.critic(fake)).mean()
        self.update(loss, "generator")
        return {"loss": loss, "critic_loss": critic_loss}


@pytest.mark.parametrize("load", [Model.load, Gan.load, lambda path: Gan(2).load(path)])
def test_a_subclass_with_several_modules_and_optimizers_is_saved_whole(path, load):
    original = Gan(2)
    original.compile({"generator": "adam", "critic": "rmsprop"})
    original.fit(X, batch_size=4, verbose=0)
    original.save(path)
    loaded = load(path)
    assert type(loaded) is Gan
    assert loaded.critic is loaded.module.critic
    for model in (loaded, original):
        torch.manual_seed(1)
        model.fit(X, batch_size=4, verbose=0)
    assert loaded.history.history == original.history.history
    assert_same(loaded.module.state_dict(), original.module.state_dict())


def test_a_subclass_does_not_load_a_file_that_lacks_its_attributes(path):
    fitted().save(path)
    with pytest.raises(LoadError, match="holds a Model, not a Gan"):
        Gan.load(path)


def test_a_class_from_another_scripts_main_is_named_with_both_ways_in(path, monkeypatch):
    script = types.ModuleType("__main__")
    exec("import torch\nclass Net(torch.nn.Linear): pass", vars(script))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        original = fitted(script.Net(4, 3))
        original.save(path)
    with pytest.raises(LoadError, match=r"__main__.Net.*custom_objects.*Model\(net\).load\(path\)"):
        Model.load(path)
    for loaded in (
        Model.load(path, custom_objects={"Net": script.Net}),
        Model(script.Net(4, 3)).load(path),
    ):
        assert_goes_on_alike(loaded, copy.deepcopy(original))


def test_a_lambda_in_the_network_never_costs_the_weights(path):
    original = fitted(OwnNet(5, activation=lambda x: x * 2))
    with pytest.warns(UserWarning, match="module.activation is a lambda"):
        original.save(path)
    with pytest.raises(LoadError, match=r"activation is a lambda.*Model\(net\).load\(path\)"):
        Model.load(path)
    fresh = Model(OwnNet(5, activation=lambda x: x * 2))
    assert_goes_on_alike(fresh.load(path), original)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* (deprecated|not supported)")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_module_that_holds_code_loads_only_into_one_like_it(path, convert):
    original = fitted(convert(network()))
    with pytest.warns(UserWarning, match="module is a torch.(jit|fx)"):
        original.save(path)
    with pytest.raises(LoadError, match=r"Model\(net\).load\(path\)"):
        Model.load(path)
    assert_goes_on_alike(Model(convert(network())).load(path), original)


def test_a_log_value_that_is_not_data_costs_only_the_history(path):
    original = fitted()
    spoil = kt.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(odd=iter([])))
    train(original, callbacks=[spoil])
    with pytest.warns(UserWarning, match="odd is a builtins.list_iterator"):
        original.save(path)
    with pytest.warns(UserWarning, match="has no history"):
        loaded = Model.load(path)
    assert train(loaded) == train(original)


def own_function(y_pred, y_true):
    return F.cross_entropy(y_pred, y_true, reduction="none")


@pytest.mark.parametrize("options", [{"loss": own_function}, {"metrics": [own_function]}])
def test_a_missing_loss_or_metric_still_predicts_and_says_what_fit_needs(path, options):
    original = fitted(**options, precision="mixed_float16")
    original.save(path)
    needs = "custom_objects={'own_function': own_function}"
    with pytest.warns(UserWarning, match=needs):
        loaded = Model.load(path)
    assert_same(loaded.predict(X, verbose=0), original.predict(X, verbose=0))
    with pytest.raises(RuntimeError, match=needs):
        train(loaded)
    assert_goes_on_alike(Model.load(path, custom_objects=[own_function]), copy.deepcopy(original))

    loaded.save(path)  # Even so, the optimizer's state is not lost, nor is the lack forgotten.
    with pytest.warns(UserWarning, match=needs):
        loaded = Model.load(path)
    loaded.compile(**{"loss": "cross_entropy", **options}, precision="mixed_float16")
    assert_goes_on_alike(loaded.load(path), original)


def test_a_scheduler_that_holds_a_lambda_goes_on_in_a_model_compiled_alike(path):
    options = {"scheduler": lambda optimizer: LambdaLR(optimizer, lambda epoch: 0.5**epoch)}
    original = fitted(**options)
    with pytest.warns(UserWarning, match="is a lambda.*compile it as now"):
        original.save(path)
    with pytest.warns(UserWarning, match="can predict"):
        loaded = Model.load(path)
    loaded.compile("adam", "cross_entropy", **options)
    assert_goes_on_alike(loaded.load(path), original)


def test_loading_into_a_model_with_another_optimizer_takes_the_files_and_says_so(path):
    original = fitted()
    original.save(path)
    other = fitted(optimizer="sgd")
    earlier = other.history
    kept = copy.deepcopy(earlier.history)
    with pytest.warns(UserWarning, match="compiled as the saved one.*Adam.*SGD.*load_weights"):
        other.load(path)
    assert earlier.history == kept
    assert_goes_on_alike(other, original)


@pytest.mark.parametrize("fault", ["weights", "training state"])
def test_a_load_that_fails_leaves_the_model_as_it_was(path, fault):
    if fault == "weights":
        fitted(network().append(nn.Linear(3, 3))).save(path)
    else:
        with pytest.warns(UserWarning, match="lambda"):
            fitted(optimizer="sgd", scheduler=lambda o: LambdaLR(o, lambda _: 1)).save(path)
    model = fitted()
    untouched = copy.deepcopy(model)
    with pytest.raises(LoadError, match="not fit this model"):
        model.load(path)
    assert_goes_on_alike(model, untouched)


def test_a_second_save_that_fails_halfway_leaves_the_first_file(path):
    resource = pytest.importorskip("resource")
    original = fitted()
    original.save(path)
    other, limits = fitted(optimizer="rmsprop"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (0, 3000, path.stat().st_size // 2):  # As if the disk filled up at these points.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                other.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert_goes_on_alike(Model.load(path), original)


LAST_WORDS = """
import atexit, resource, sys, threading, torch, kerastorch

def save(name):
    model.save(f"{sys.argv[1]}/{name}.h5")
    loaded = kerastorch.load_model(f"{sys.argv[1]}/{name}.h5", "cpu")
    print(name, torch.equal(loaded.module.weight, model.module.weight))

model = kerastorch.Model(torch.nn.Linear(300, 300), "cpu")
atexit.register(save, "atexit")
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
save("first")
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
try:
    save("full")
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
threading.Thread(target=lambda: (threading.main_thread().join(), save("thread"))).start()
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_process_saves_after_a_full_disk_and_while_it_exits_and_ends_cleanly(tmp_path):
    pytest.importorskip("resource")
    child = subprocess.run([sys.executable, "-c", LAST_WORDS, tmp_path], capture_output=True)
    assert (child.returncode, child.stderr) == (0, b"")
    assert child.stdout.decode().splitlines() == ["first True", "thread True", "atexit True"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_training_a_copy_moves_its_weights_and_not_the_originals(duplicate):
    original = fitted()
    before = copy.deepcopy(original.module.state_dict())
    twin = duplicate(original)
    train(twin)
    assert_same(original.module.state_dict(), before)
    assert not torch.equal(twin.module[0].weight, before["0.weight"])
    train(original)
    assert_same(twin.module.state_dict(), original.module.state_dict())


def test_a_keras_name_gets_the_same_hdf5_file(tmp_path):
    original = fitted()
    original.save(tmp_path / "m.keras")
    assert h5py.is_hdf5(tmp_path / "m.keras")
    assert_goes_on_alike(Model.load(tmp_path / "m.keras"), original)


def test_save_to_a_torch_name_suggests_h5_or_save_weights(tmp_path):
    with pytest.raises(ValueError, match=r"\.h5.*save_weights"):
        Model(network()).save(tmp_path / "m.pt")


def test_load_weights_takes_a_whole_models_file_and_needs_none_of_its_classes(path):
    class Local(nn.Linear):
        pass

    original, fresh = fitted(Local(4, 3), loss=own_function), Model(nn.Linear(4, 3))
    original.save(str(path))
    assert fresh.load_weights(str(path)) == []
    assert_same(fresh.module.state_dict(), original.module.state_dict())


def test_a_file_holds_none_of_the_rows_that_a_metric_gathered(path):
    fitted(metrics=[kt.metrics.AUC()]).save(path)
    with h5py.File(path) as file:
        assert [name for name, data in file["state"].items() if len(X) in data.shape] == []


def test_the_version_1_file_still_opens_and_trains_on():
    # Never regenerate this file: it stands for the files that users already have.
    model = Model.load(Path(__file__).with_name("version_1.h5"))
    assert model.history.history["loss"] == pytest.approx([1.21449, 1.198059])
    output = model.predict(X[:1], verbose=0)[0].tolist()
    assert output == pytest.approx([-0.025842, -0.080759, -0.202149], abs=1e-5)
    logs = model.fit(X, Y, batch_size=12, shuffle=False, epochs=2, verbose=0).history
    assert list(logs) == ["loss", "accuracy", "f1", "learning_rate"]
    assert logs["learning_rate"] == pytest.approx([0.0125, 0.00625])
    assert logs["loss"] == pytest.approx([1.184713, 1.176439], rel=1e-4)


@pytest.mark.accelerator
def test_a_model_moves_between_devices_with_its_optimizer_and_loose_tensors(path, device):
    original = Model(OwnNet(5, activation=F.gelu), device=device)
    original.module.scale = original.module.scale.to(device)
    original.compile("adam", "cross_entropy", precision="mixed_float16")
    train(original)
    original.save(path)
    assert_goes_on_alike(Model.load(path, device=device), original)
    on_cpu = Model.load(path, device="cpu")
    train(on_cpu)
    assert all(t.is_cpu for state in on_cpu.optimizer.state.values() for t in state.values())


@pytest.mark.accelerator
def test_a_model_saved_on_the_cpu_trains_on_a_gpu(path, device):
    fitted(cls=lambda net: Model(net, "cpu")).save(path)
    loaded = Model.load(path, device=device)
    train(loaded)
    assert all(state["exp_avg"].device == device for state in loaded.optimizer.state.values())
