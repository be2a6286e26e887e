"""The core is right by itself, and the package has the shape that the architecture page gives."""

import copy
import pickletools
import re
import subprocess
import sys
from pathlib import Path
from pickle import dumps, loads

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import kerastorch as kt
from kerastorch import _checks, _fast
from kerastorch._engine.protocols import Checks
from kerastorch.optimizers._building import construct_plainly
from kerastorch.sklearn import TorchClassifier
from tests.support.plain import assert_untouched, compiled, mlp, plain_loop, table

PACKAGE = Path(kt.__file__).parent


@pytest.mark.cpu_only
def test_without_shortcuts_and_checks_training_is_a_plain_loop_bit_for_bit(monkeypatch):
    for package in (_checks, _fast):
        for name in package.__all__:
            monkeypatch.setattr(package, name, lambda *arguments, **options: None)
    monkeypatch.setattr(_fast, "new_optimizer", construct_plainly)
    monkeypatch.setattr(_checks, "checks_for", lambda *_: (Checks(), ()))
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    x, y, reference = torch.randn(20, 1, 4, 4), torch.arange(20) % 3, copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    plain_loop(
        reference, optimizer, lambda rows: F.cross_entropy(reference(x[rows]), y[rows]), 20, 8, 2
    )

    called, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename).parent.name))
    try:
        options = {"learning_rate": 0.1, "optimizer_options": {"momentum": 0.9}}
        model = compiled(net, "sgd", "cross_entropy", ["accuracy"], **options)
        model.fit(x, y, 8, 2, 0, shuffle=False, validation_data=(x, y))
    finally:
        sys.setprofile(before)

    assert "_engine" in called
    assert called.isdisjoint({"_fast", "_checks", "compiled"})
    assert_untouched(net, reference)


def test_the_root_has_at_most_twelve_files():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 12


def test_the_adapters_train_only_through_the_public_model():
    for path in [*PACKAGE.glob("sklearn/*.py"), *PACKAGE.glob("vision/*.py")]:
        for name in re.findall(r"(?:from|import) kerastorch\.([\w.]+)", path.read_text()):
            assert not name.startswith(("_model", "_assembly", "_engine", "_families")), path


def test_our_callbacks_use_nothing_private_of_the_model_or_the_fit_state():
    for path in PACKAGE.glob("callbacks/*.py"):
        assert not re.search(r"\b(model|fit_state|state)\._[a-z]", path.read_text()), path


def fitted_model():
    metrics = ["accuracy", kt.metrics.F1(), kt.metrics.AUC()]
    model = compiled(mlp(), "adam", kt.losses.Focal(), metrics, scheduler=kt.schedules.Noam())
    stop = kt.callbacks.EarlyStopping()
    model.fit(*table(), verbose=0, validation_split=0.2, callbacks=[stop])
    return model, stop


@pytest.mark.parametrize(
    "make", [fitted_model, lambda: TorchClassifier(epochs=1).fit(*(p.numpy() for p in table()))]
)
def test_a_new_pickle_names_only_public_classes(make):
    operations = pickletools.genops(dumps(make(), protocol=2))
    named = {
        name.split()[1]
        for op, name, _ in operations
        if op.name == "GLOBAL" and "kerastorch" in name
    }
    packages = (kt, kt.callbacks, kt.losses, kt.metrics, kt.schedules, kt.sklearn)
    packages += (kt.preprocessing,)
    assert "Model" in named
    assert named <= {name for package in packages for name in package.__all__}


class Guarded(kt.Model):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "file"}

    def __setstate__(self, state):
        vars(self).update(state, file=None)

    def see(self, *call):
        pass


def test_a_pickle_opens_through_a_subclasss_own_setstate_and_from_a_module_that_holds_its_model():
    model, (x, y) = compiled(mlp(), "adam", "cross_entropy", cls=Guarded), table()
    model.file = sys.stdout
    model.module.register_forward_hook(model.see)
    model.fit(x, y, verbose=0)
    (hook,) = loads(dumps(model.module))._forward_hooks.values()
    for one in (model, hook.__self__):
        one.fit(x, y, verbose=0, shuffle=False)
    assert_untouched(hook.__self__.module, model.module)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_type_checker_takes_real_arguments_and_refuses_wrong_ones(tmp_path):
    lines = [
        "import numpy as np, torch, kerastorch as kt",
        "model, x = kt.Model(torch.nn.Linear(1, 1), [0, 1]), np.zeros((4, 1))",
        "model.compile(torch.optim.SGD, {'a': torch.nn.MSELoss()}, ['mae', kt.metrics.R2()])",
        "model.fit((x, torch.zeros(4)), [1.0], callbacks=[kt.callbacks.EarlyStopping()])",
        "model.predict(torch.utils.data.TensorDataset(torch.zeros(4)))",
        "kt.Model.load('model.h5').evaluate(iter([x]), verbose=int('1'))",
        "kt.callbacks.Callback().set_model(model)",
        "model.compile(3)",
        "model.compile('adam', 3)",
        "model.fit(3)",
        "kt.Model.load(3)",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    # With an option of its own, this could not share its cache with `make lint`.
    command = [sys.executable, "-m", "mypy", tmp_path / "script.py"]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert re.findall(r"script.py:(\d+): error", done.stdout) == ["8", "9", "10", "11"], done.stdout
