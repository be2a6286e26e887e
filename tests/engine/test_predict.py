import math
import tracemalloc
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import Echo, Then, compiled, mlp, table

Pair = namedtuple("Pair", ["a", "b"])
LN3 = math.log(3)


def predict(function, x, batch_size=None):
    return kt.Model(Then(Echo(), function)).predict(x, batch_size, 0)


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("width", [1, 3])
def test_a_module_that_ends_in_squeeze_keeps_its_first_axis(rows, width):
    x = torch.randn(rows, width)
    assert np.array_equal(predict(torch.squeeze, x, 32), x.squeeze(1))


def test_a_module_that_ends_in_squeeze_trains_on_a_last_batch_of_one_row():
    x, y = table(33)
    for module, loss in [(mlp(1), "mse"), (mlp(3), "cross_entropy")]:
        model = compiled(Then(module, torch.squeeze), "sgd", loss, learning_rate=0)
        found = model.fit(x, y, verbose=0).history["loss"][0]
        assert found == pytest.approx(model.test_on_batch(x, y))


def test_the_outputs_nesting_is_kept_and_joined_leaf_by_leaf():
    def nest(p):
        return OrderedDict(pair=Pair(p, p > 1), rest=(p.long(), [None, -p]), none=None)

    x = np.arange(5, dtype="float32")
    found = predict(nest, x, 2)
    rest = (x.astype("int64"), [None, -x])
    torch.testing.assert_close(found, {"pair": Pair(x, x > 1), "rest": rest, "none": None})
    assert (type(found["pair"]), type(found["rest"])) == (Pair, tuple)


def test_a_scalar_loss_entry_is_left_out():
    assert list(predict(lambda p: {"loss": p.mean(), "logits": p}, [1.0, 2.0, 3.0], 2)) == [
        "logits"
    ]


@pytest.mark.parametrize(("rows", "layers"), [(5, 1), (4, 2)])
def test_an_lstms_state_is_an_error_that_names_the_ways_out(rows, layers):
    model = kt.Model(nn.LSTM(3, 4, layers, batch_first=True))
    x = torch.randn(rows, 6, 3)
    with pytest.raises(ValueError, match="iter_predict.*predict_step"):
        model.predict(x, 2, 0)
    outputs = np.concatenate([output for output, _ in model.iter_predict(x, 2)])
    torch.testing.assert_close(outputs, model.module(x.to(model.device))[0].numpy(force=True))


def test_lengths_that_vary_by_batch_are_an_error_that_names_the_ways_out():
    with pytest.raises(ValueError, match="iter_predict.*predict_step"):
        predict(torch.clone, iter([torch.ones(2, 3), torch.ones(2, 4)]))


def test_a_later_batch_of_a_wider_dtype_is_not_cut_to_the_first_ones():
    found = predict(lambda p: p.long() if p[0] == 0 else p, [0.0, 0.5], 1)
    assert found.tolist() == [0, 0.5]


def test_iter_predict_streams_and_leaves_the_callers_modes_alone():
    model = kt.Model(nn.Sequential(Echo(), nn.Dropout()))
    stream = (torch.full((2,), float(n)) for n in range(9))
    batches = model.iter_predict(stream)
    assert [next(batches).tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    assert model.module.training
    assert torch.is_grad_enabled()
    assert next(stream)[0] == 2


def test_predictions_share_no_memory_with_the_input_or_the_weights():
    class Constant(Echo):
        def forward(self, x):
            return self.weight.expand(len(x))

    x = np.zeros(2, "float32")
    for module in (nn.Identity(), Constant()):
        model = kt.Model(module)
        for found in (model.predict(x, verbose=0), model.predict_on_batch(x)):
            found += 5
    assert (x.tolist(), module.weight.item()) == ([0, 0], 1)


def test_predict_needs_the_memory_of_its_result_and_a_batch():
    model, x = kt.Model(nn.Linear(1, 256)), torch.ones(4000, 1)
    model.predict(x[:1], verbose=0)
    tracemalloc.start()  # It sees NumPy's arrays.
    try:
        found = model.predict(x, 100, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.nbytes <= peak < 1.2 * found.nbytes


def batch_sizes(model, call):
    sizes = []
    with model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        call(model)
    return sizes


def test_plain_tables_get_larger_batches_where_the_result_cannot_depend_on_it():
    x, y = table(100)
    model = compiled(mlp(), "sgd", "cross_entropy", ["f1"])
    assert batch_sizes(model, lambda m: m.predict(x, verbose=0)) == [100]
    assert batch_sizes(model, lambda m: m.evaluate(x, y, verbose=0)) == [100]
    assert batch_sizes(model, lambda m: m.predict(x, verbose=0, steps=2)) == [32, 32]
    assert batch_sizes(model, lambda m: m.predict(x[:, None], verbose=0)) == [32, 32, 32, 4]
    model.compile("sgd", lambda pred, y: pred.max())
    assert batch_sizes(model, lambda m: m.evaluate(x, y, verbose=0)) == [32, 32, 32, 4]


@pytest.mark.parametrize(
    ("output", "activation", "loss", "options"),
    [
        ([0, LN3], torch.clone, "cross_entropy", {}),
        ([0, LN3], torch.clone, nn.CrossEntropyLoss(), {}),
        ([0, LN3], torch.clone, "focal", {}),
        ([0, LN3], nn.LogSoftmax(1), "nll", {}),
        ([0, LN3], nn.Softmax(1), "cross_entropy", {"from_logits": False}),
        ([LN3], torch.clone, "binary_cross_entropy", {}),
        ([LN3], torch.squeeze, nn.BCEWithLogitsLoss(), {}),
        ([LN3], torch.sigmoid, nn.BCELoss(), {}),
    ],
)
def test_predict_proba_learns_from_the_loss_what_the_output_means(
    output, activation, loss, options
):
    model = compiled(Then(Echo(), activation), "sgd", loss, **options)
    if loss == "focal":  # Its targets tell whether it is binary.
        model.test_on_batch([output], [1])
    assert model.predict_proba([output] * 3, 2, 0) == pytest.approx(np.array([[0.25, 0.75]] * 3))


def test_predict_proba_of_several_labels_is_a_sigmoid_each():
    found = compiled(Echo(), "sgd", "bce").predict_proba([[0, LN3, 0]], verbose=0)
    assert found == pytest.approx(np.array([[0.5, 0.75, 0.5]]))


def test_predict_proba_of_sequences_uses_the_class_axis_that_training_found():
    model, x = compiled(Echo(), "sgd", "cross_entropy"), torch.randn(2, 5, 3)
    with pytest.raises(ValueError, match="class_axis"):
        model.predict_proba(x, verbose=0)
    model.test_on_batch(x, torch.randint(3, (2, 5)))
    torch.testing.assert_close(model.predict_proba(x, verbose=0), x.softmax(2).numpy())


@pytest.mark.parametrize("loss", ["not compiled", None, "mse", "hinge", lambda p, y: p - y])
def test_predict_proba_needs_activation_where_the_loss_does_not_tell(loss):
    model = kt.Model(Echo()) if loss == "not compiled" else compiled(Echo(), "sgd", loss)
    with pytest.raises(ValueError, match="activation="):
        model.predict_proba([[0, LN3]], verbose=0)
    found = model.predict_proba([[0, LN3]], verbose=0, activation="softmax")
    assert found == pytest.approx(np.array([[0.25, 0.75]]))


def test_predict_proba_never_applies_a_second_softmax():
    model = compiled(nn.Sequential(Echo(), nn.Softmax(1)), "sgd", "cross_entropy")
    with pytest.raises(ValueError, match="from_logits=False"):
        model.predict_proba([[0, LN3]], verbose=0)


def test_predict_proba_of_several_outputs_gives_those_that_classify():
    module = Then(Echo(), lambda p: {"kind": p, "size": p[:, 0]})
    model = compiled(module, "sgd", {"kind": "cross_entropy", "size": "mse"})
    found = model.predict_proba([[0, LN3]], verbose=0)
    torch.testing.assert_close(found, {"kind": np.array([[0.25, 0.75]], "float32")})
