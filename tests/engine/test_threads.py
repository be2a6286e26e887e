"""Calls from several threads give what they give one at a time, and spoil nothing."""

import copy
import threading
import time
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from kerastorch.metrics import _sums
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.support.plain import (
    assert_same_weights,
    assert_untouched,
    compiled,
    output_of,
    plain_loop,
    table,
    weights,
)

DEADLOCK = 20  # Seconds after which a thread counts as stuck.
# How long a paused call waits for another, which may rightly be waiting for it in turn.
# The results must be the same whether or not this runs out.
COURTESY = 0.2
_this_thread = threading.local()


class Gate(nn.Module):
    """Lets other threads run in mid-pass, and does what its thread has planned, once."""

    def forward(self, x):
        vars(_this_thread).pop("at_gate", lambda: time.sleep(0))()
        return x


def network(n_outputs=3):
    middle = [Gate(), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh()]
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, n_outputs))


def fresh_model():
    return compiled(network(), "sgd", "cross_entropy", ["accuracy", "auc"], learning_rate=0.1)


def fitted_model():
    model = fresh_model()
    model.fit(*table(), verbose=0)
    return model


def modes(module):
    return [part.training for part in module.modules()]


def plain_output(module, x):
    with torch.no_grad():
        return output_of(copy.deepcopy(module).eval(), x).numpy()


def start(function):
    """Run a function in a daemon thread, so that a deadlock fails a test and does not hang it."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def overlap(first, second):
    """Begin `second` in the middle of `first`'s forward pass, and let `first` end before it."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def run(function, arrived, awaited):
        _this_thread.at_gate = lambda: (arrived.set(), awaited.wait(COURTESY))
        return function()

    one = start(partial(run, first, first_in, second_in))
    one.add_done_callback(lambda _: first_out.set())
    assert first_in.wait(DEADLOCK)
    other = start(partial(run, second, second_in, first_out))
    return one.result(DEADLOCK), other.result(DEADLOCK)


CALLS = {
    "predict": lambda model, x, y: model.predict(x, verbose=0),
    "predict in batches": lambda model, x, y: model.predict(x, 5, verbose=0),
    "predict_proba": lambda model, x, y: model.predict_proba(x, verbose=0),
    "predict_on_batch": lambda model, x, y: model.predict_on_batch(x),
    "iter_predict": lambda model, x, y: np.concatenate(list(model.iter_predict(x, 5))),
    "evaluate": lambda model, x, y: model.evaluate(x, y, 5, verbose=0),
    "test_on_batch": lambda model, x, y: model.test_on_batch(x, y),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_overlapping_calls_each_give_the_single_thread_result(call):
    model = fitted_model()
    before, modes_before = weights(model.module), modes(model.module)
    calls = [partial(call, model, *table(rows)) for rows in (10, 15)]
    expected = [one() for one in calls]

    torch.testing.assert_close(list(overlap(*calls)), expected)
    assert_untouched(model.module, before)
    assert modes(model.module) == modes_before


def test_a_metric_keeps_its_rows_while_an_overlapping_call_copies_it(monkeypatch):
    metric, read, meanwhile = kt.metrics.MeanAbsoluteError(), _sums._read, []
    metric.update_state(torch.tensor([[1.0], [2.0]]), torch.tensor([[0.0], [0.0]]))

    def read_after_a_switch_of_threads(values):
        monkeypatch.undo()
        meanwhile.append(metric.result())
        return read(values)

    monkeypatch.setattr(_sums, "_read", read_after_a_switch_of_threads)
    copied = copy.deepcopy(metric)

    assert meanwhile == [1.5, 1.5]  # As the total is read, and as the count is.
    assert metric.result() == copied.result() == 1.5


def test_predict_from_eight_threads_is_always_right_and_leaves_the_model_alone():
    model, inputs = fitted_model(), torch.randn(8, 6, 4)
    before, modes_before = weights(model.module), modes(model.module)
    expected = [plain_output(model.module, x) for x in inputs]
    together = threading.Barrier(len(inputs), timeout=DEADLOCK)

    def serve(x):
        together.wait()
        return [model.predict(x, verbose=0) for _ in range(40)]

    for future, right in zip([start(partial(serve, x)) for x in inputs], expected, strict=True):
        torch.testing.assert_close(future.result(DEADLOCK), [right] * 40)
    assert_untouched(model.module, before)
    assert modes(model.module) == modes_before


@pytest.mark.parametrize(
    ("cls", "method"), [(TorchClassifier, "predict_proba"), (TorchRegressor, "predict")]
)
def test_an_estimator_serves_overlapping_calls(cls, method):
    x, y = (part.numpy() for part in table())
    estimator = cls(network, epochs=1, device="cpu", random_state=0).fit(x, y)
    before = weights(estimator.model_.module)
    calls = [partial(getattr(estimator, method), rows) for rows in (x[:8], x[8:])]
    expected = [one() for one in calls]

    torch.testing.assert_close(list(overlap(*calls)), expected)
    assert_untouched(estimator.model_.module, before)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential], ids=["whole", "as a part"])
def test_two_models_that_share_a_module_serve_overlapping_calls(wrap):
    one, (x, _) = fitted_model(), table()
    other = kt.Model(wrap(one.module), one.device)
    before, modes_before = weights(one.module), modes(one.module)
    expected = plain_output(one.module, x)

    results = overlap(*(partial(model.predict, x, verbose=0) for model in (one, other)))

    torch.testing.assert_close(results, (expected, expected))
    assert_untouched(one.module, before)
    assert modes(one.module) == modes_before


def train_plainly(module, x, y, probe):
    """Return a copy after two epochs, and its eval-mode output before and after each step."""
    module = copy.deepcopy(module)
    outputs = [plain_output(module, probe)]
    x, y = (part.to(next(module.parameters()).device) for part in (x, y))
    torch.manual_seed(1)
    plain_loop(
        module,
        torch.optim.SGD(module.parameters(), 0.1),
        lambda rows: F.cross_entropy(module(x[rows]), y[rows]),
        len(x),
        5,
        epochs=2,
        after=lambda: outputs.append(plain_output(module, probe)),
    )
    return module, outputs


def train(model, x, y, **options):
    torch.manual_seed(1)
    return model.fit(x, y, 5, epochs=2, shuffle=False, verbose=0, **options).history


def is_among(output, outputs):
    return any(np.allclose(output, one, atol=1e-5) for one in outputs)


@pytest.mark.parametrize("fit_is_first", [True, False])
@pytest.mark.parametrize("by_another_model", [False, True])
def test_predict_during_fit_spoils_neither(fit_is_first, by_another_model):
    model, (x, y), probe = fresh_model(), table(), torch.randn(6, 4)
    reference, outputs = train_plainly(model.module, x, y, probe)
    server = kt.Model(model.module, model.device) if by_another_model else model
    fit, predict = partial(train, model, x, y), partial(server.predict, probe, verbose=0)

    output = overlap(fit, predict)[1] if fit_is_first else overlap(predict, fit)[0]

    assert_same_weights(model.module, reference)
    assert is_among(output, outputs)
    assert all(modes(model.module))


def test_a_thread_that_predicts_all_through_fit_sees_only_whole_steps():
    model, (x, y), probe = fresh_model(), table(), torch.randn(6, 4)
    reference, outputs = train_plainly(model.module, x, y, probe)
    fitting = start(partial(train, model, x, y))

    def serve():
        served = []
        while not fitting.done():
            served.append(model.predict(probe, verbose=0))
        return served

    served = start(serve).result(DEADLOCK)
    fitting.result(DEADLOCK)
    assert_same_weights(model.module, reference)
    assert all(is_among(output, outputs) for output in served)


def test_evaluate_during_fit_leaves_the_weights_and_logs_of_fit_alone():
    model, (x, y), other_rows = fresh_model(), table(), table(9)
    alone = copy.deepcopy(model)
    expected = train(alone, x, y)

    history, _ = overlap(partial(train, model, x, y), lambda: model.evaluate(*other_rows, 3, 0))

    assert_same_weights(model.module, alone.module)
    torch.testing.assert_close(history, expected)


class Counting(kt.Model):
    """Keeps a metric of its own, as Keras's guide to custom steps does."""

    def __init__(self, module):
        super().__init__(module)
        self.rows = kt.metrics.Sum(name="rows")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.rows.update_state(len(x))
        return {"rows": self.rows.result()}


def test_overlapping_evaluations_keep_a_subclasss_own_metric_apart():
    model = compiled(network(), "sgd", "cross_entropy", cls=Counting, learning_rate=0.1)
    calls = [partial(model.evaluate, *table(rows), 5, 0, return_dict=True) for rows in (10, 15)]
    assert [logs["rows"] for logs in overlap(*calls)] == [10, 15]


def test_a_fit_never_logs_its_own_metric_while_another_thread_evaluates_with_it():
    model = compiled(network(), "sgd", "cross_entropy", cls=Counting, learning_rate=0.1)
    (x, y), inside, others = table(), threading.Event(), []
    linger = LambdaCallback(on_test_batch_end=lambda *_: (inside.set(), time.sleep(COURTESY)))

    def read(batch, logs):
        others.append(start(partial(model.evaluate, x[:3], y[:3], verbose=0, callbacks=[linger])))
        assert inside.wait(DEADLOCK)
        assert logs["rows"] == len(x)

    model.fit(x, y, len(x), verbose=0, callbacks=[LambdaCallback(on_train_batch_end=read)])
    assert others[0].result(DEADLOCK)[1] == 3


def test_evaluations_that_start_at_the_same_moment_do_not_share_metrics():
    model, together = fitted_model(), threading.Barrier(2, timeout=DEADLOCK)

    class InStep(kt.callbacks.Callback):
        def set_model(self, model):
            together.wait()

        def on_test_batch_end(self, batch, logs=None):
            together.wait()

    calls = [partial(model.evaluate, *table(rows), 20, 0) for rows in (10, 15)]
    expected = [one() for one in calls]
    futures = [start(partial(one, callbacks=[InStep()])) for one in calls]
    torch.testing.assert_close([future.result(DEADLOCK) for future in futures], expected)


@pytest.mark.parametrize("way", ["get_weights", "save", "save_weights"])
def test_a_thread_that_saves_during_fit_gets_a_whole_step(way, tmp_path):
    model, other, (x, y) = fresh_model(), fresh_model(), table()

    def copy_weights():
        if way == "get_weights":
            return other.set_weights(model.get_weights())
        getattr(model, way)(tmp_path / "model.h5")
        other.load_weights(tmp_path / "model.h5")

    copy_weights()  # So that no import holds the thread up.
    overlap(partial(model.fit, x, y, len(x), verbose=0), copy_weights)
    assert_same_weights(other.module, model.module)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_begin",
        "on_epoch_begin",
        "on_train_batch_begin",
        "on_train_batch_end",
        "on_test_begin",
        "on_test_batch_end",
        "on_epoch_end",
        "on_train_end",
    ],
)
def test_a_callback_may_wait_for_a_thread_that_predicts(hook):
    model, (x, y), probe = fresh_model(), table(), torch.randn(6, 4)
    reference, _ = train_plainly(model.module, x, y, probe)
    pairs = []

    def ask(*_):
        output = start(partial(model.predict, probe, verbose=0)).result(DEADLOCK)
        pairs.append((output, plain_output(model.module, probe)))

    train(model, x, y, validation_data=(x, y), callbacks=[LambdaCallback(**{hook: ask})])

    torch.testing.assert_close(*zip(*pairs, strict=True))
    assert_same_weights(model.module, reference)


def test_a_callback_of_predict_may_wait_for_a_thread_that_predicts():
    model, (x, _), outputs = fitted_model(), table(), []

    def ask(*_):
        outputs.append(start(partial(model.predict, x, verbose=0)).result(DEADLOCK))

    outputs.append(model.predict(x, 10, 0, callbacks=[LambdaCallback(on_predict_batch_end=ask)]))
    torch.testing.assert_close(outputs, [plain_output(model.module, x)] * 3)


def test_a_generator_of_batches_may_wait_for_a_thread_that_predicts():
    model, (x, y) = fresh_model(), table()
    reference, _ = train_plainly(model.module, x, y, x)

    def batches():
        for rows in [*torch.arange(len(x)).split(5)] * 2:
            start(partial(model.predict, x, verbose=0)).result(DEADLOCK)
            yield x[rows], y[rows]

    torch.manual_seed(1)
    model.fit(batches(), epochs=2, steps_per_epoch=4, verbose=0)
    assert_same_weights(model.module, reference)


def test_a_half_read_iter_predict_holds_up_no_other_thread():
    model, (x, y) = fresh_model(), table()
    reference, outputs = train_plainly(model.module, x, y, x)
    batches = model.iter_predict(x, 5)
    next(batches)
    assert all(modes(model.module))
    assert torch.is_grad_enabled()

    start(partial(train, model, x, y)).result(DEADLOCK)

    assert_same_weights(model.module, reference)
    torch.testing.assert_close(start(partial(next, batches)).result(DEADLOCK), outputs[-1][5:10])
    start(batches.close).result(DEADLOCK)
    assert all(modes(model.module))


@pytest.mark.parametrize("method", ["predict", "evaluate", "fit"])
def test_an_error_in_the_module_holds_up_no_other_thread(method):
    model, (x, y) = fitted_model(), table()
    expected = plain_output(model.module, x)

    def fail():
        _this_thread.at_gate = lambda: 1 / 0
        getattr(model, method)(*([x] if method == "predict" else [x, y]), verbose=0)

    with pytest.raises(ZeroDivisionError):
        start(fail).result(DEADLOCK)
    torch.testing.assert_close(
        start(lambda: model.predict(x, verbose=0)).result(DEADLOCK), expected
    )
    start(partial(train, model, x, y)).result(DEADLOCK)
