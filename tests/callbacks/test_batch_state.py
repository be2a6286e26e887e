"""`fit_state.inputs`, `.targets` and `.outputs`."""

import copy
import weakref
from functools import partial

import pytest
import torch
from joblib import Parallel, delayed
from torch import nn

import kerastorch as kt
from kerastorch._fast.stacked.stack import Stack
from kerastorch.callbacks import Callback, TerminateOnNaN
from kerastorch.sklearn import TorchClassifier
from tests.fast.compiled.compiling import Compilations, Net, data
from tests.support.stacking import always_together

X, Y = data()


class Witness(Callback):
    """Holds each batch to the data, and its outputs to the weights from before the update."""

    changes_logs_or_data = False
    seen = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.before = copy.deepcopy(self.model.module)

    def on_train_batch_end(self, batch, logs=None):
        state, rows = self.fit_state, slice(8 * batch, 8 * batch + 8)
        torch.testing.assert_close((state.inputs.cpu(), state.targets.cpu()), (X[rows], Y[rows]))
        torch.testing.assert_close(state.outputs.cpu(), self.before(state.inputs).cpu())
        assert not state.outputs.requires_grad
        self.seen += 1

    on_test_batch_begin, on_test_batch_end = on_train_batch_begin, on_train_batch_end

    def on_predict_batch_end(self, batch, logs=None):
        assert torch.equal(self.fit_state.inputs.cpu(), X[8 * batch : 8 * batch + 8])
        assert self.fit_state.targets is None
        assert self.fit_state.outputs is logs["outputs"]
        self.seen += 1

    def on_epoch_end(self, epoch, logs=None):
        with pytest.raises(RuntimeError, match="only in on_train_batch_end"):
            _ = self.fit_state.inputs


class OwnStep(kt.Model):
    def train_step(self, batch):
        x, y = batch
        self.update(loss := self.compute_loss(x, y, self.module(x)))
        return {"loss": loss}


def fit(callback, kind=kt.Model, **options):
    model = kind(Net())
    model.compile("sgd", "cross_entropy", learning_rate=0.5, **options)
    model.fit(X, Y, 8, 1, 0, [callback], validation_data=(X, Y), shuffle=False)
    return model


@pytest.mark.parametrize("kind", [kt.Model, OwnStep])
def test_each_batch_end_hook_sees_its_own_batch(kind):
    fit(witness := Witness(), kind).predict(X, 8, 0, callbacks=[witness])
    assert witness.seen == 12


def test_a_hook_that_is_assigned_in_set_model_sees_its_batch_too():
    class Late(Callback):
        seen = 0

        def set_model(self, model):
            super().set_model(model)
            for name in ("on_train_batch_begin", "on_test_batch_begin"):
                setattr(self, name, partial(Witness.on_train_batch_begin, self))
            for name in ("on_train_batch_end", "on_test_batch_end"):
                setattr(self, name, partial(Witness.on_train_batch_end, self))

    fit(in_fit := Late()).evaluate(X, Y, 8, 0, callbacks=[in_evaluate := Late()])
    assert (in_fit.seen, in_evaluate.seen) == (8, 4)


@pytest.mark.cpu_only
def test_a_compiled_step_shows_its_outputs_too(monkeypatch):
    compilations = Compilations(monkeypatch)
    fit(witness := Witness(), jit_compile=True)
    assert (witness.seen, compilations.runs) == (8, 3)


@pytest.mark.cpu_only
def test_each_fit_of_a_stack_shows_its_own_outputs(monkeypatch):
    stacks, run = [], Stack.run
    monkeypatch.setattr(Stack, "run", lambda stack: stacks.append(run(stack)))
    options = {"epochs": 1, "batch_size": 8, "shuffle": False, "callbacks": [Witness()]}
    fits = [TorchClassifier(nn.Linear(4, 3), random_state=seed, **options).fit for seed in (0, 1)]
    with always_together():
        Parallel()(delayed(one)(X.numpy(), Y.numpy()) for one in fits)
    assert stacks


@pytest.mark.parametrize("callback", [TerminateOnNaN, Witness])
def test_no_output_outlives_its_batch(callback):
    outputs, model = [], kt.Model(Net())

    def note(module, inputs, output):
        if module is model.module:
            assert not any(one() is not None for one in outputs)
            outputs.append(weakref.ref(output))

    model.module.register_forward_hook(note)
    model.compile("sgd", "cross_entropy")
    model.fit(X, Y, 8, 2, 0, [callback()], validation_data=(X, Y), shuffle=False)
    assert len(outputs) == 16


def test_a_step_that_shows_no_outputs_is_told_how_to():
    class Bare(kt.Model):
        def train_step(self, batch):
            self.update(loss := self.module(batch[0]).sum())
            return {"loss": loss}

    with pytest.raises(RuntimeError, match="Call self.compute_metrics"):
        fit(Witness(), Bare)
