"""Several outputs, and modules that compute their own loss."""

import copy
from collections import namedtuple

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from tests.support.plain import Echo, Then, assert_same_weights, compiled, mlp, plain_loop, table

Pair = namedtuple("Pair", ["a", "b"])
X, A, B = torch.zeros(3), torch.tensor([1.0, 1, 4]), torch.tensor([0.0, 0, 3])


def two(pack):
    return Then(Echo(), lambda p: pack(p, p + 0))


def as_dict(a, b):
    return {"a": a, "b": b}


def report(model, y, weight=None):
    return model.evaluate(X, y, 2, 0, weight, return_dict=True)


def test_lists_follow_the_order_of_a_tuple_of_outputs():
    options = {"loss_weights": [1, 10], "metrics": [["mse"], ["mae", "rmse"]]}
    model = compiled(two(lambda *both: both), "sgd", ["mae", "mse"], **options)
    assert report(model, [A, B]) == pytest.approx(
        {
            "loss": 32,
            "output_1_loss": 2,
            "output_2_loss": 3,
            "output_1_mse": 6,
            "output_2_mae": 1,
            "output_2_rmse": 3**0.5,
        }
    )


@pytest.mark.parametrize("pack", [as_dict, Pair])
def test_dicts_follow_the_names_of_the_outputs(pack):
    model = compiled(
        two(pack), "sgd", {"b": "mse", "a": "mae"}, {"a": "mse"}, loss_weights={"b": 2}
    )
    assert report(model, as_dict(A, B)) == {"loss": 8, "a_loss": 2, "b_loss": 3, "a_mse": 6}


def test_each_output_may_have_weights_of_its_own():
    model = compiled(two(as_dict), "sgd", {"a": "mae", "b": "mae"})
    assert report(model, as_dict(A, B), {"b": [1, 1, 5]}) == {"loss": 7, "a_loss": 2, "b_loss": 5}
    assert report(model, as_dict(A, B), [0, 0, 3]) == {"loss": 7, "a_loss": 4, "b_loss": 3}


def test_weights_for_an_output_that_does_not_exist_are_an_error():
    model = compiled(two(as_dict), "sgd", {"a": "mae", "b": "mae"})
    with pytest.raises(ValueError, match="sample_weight.*'B'"):
        report(model, as_dict(A, B), {"B": [1, 1, 5]})


def test_none_skips_an_output():
    model = compiled(two(lambda *both: both), "sgd", ["mae", None], ["mse"])
    assert report(model, A) == {"loss": 2, "output_1_loss": 2, "output_1_mse": 6}


def test_a_function_gets_all_outputs_and_targets():
    model = compiled(two(Pair), "sgd", lambda p, y: (y[0] - p.a) + (y[1] - p.b))
    assert report(model, (A, B)) == {"loss": 3}


@pytest.mark.parametrize(
    ("pack", "loss", "y", "message"),
    [
        (Pair, "mse", (A, B), "one loss an output"),
        (Pair, ["mse"] * 3, (A, B), "2 outputs.*3 entries"),
        (Pair, ["mse"] * 2, (A, B, B), "3 targets.*2"),
        (as_dict, {"a": "mse", "c": "mse"}, {"a": A, "c": B}, r"'c'.*\['a', 'b'\]"),
        (as_dict, {"a": "mse", "b": "mse"}, {"a": A}, r"'b'.*\['a'\]"),
        (as_dict, {"b": "mse", "a": "mse"}, [A, B], r"alphabetical.*y=\{'b': ..., 'a': ...\}"),
        (as_dict, None, None, r"no loss.*\['a', 'b'\]"),
    ],
)
def test_outputs_that_do_not_match_the_losses_are_an_error(pack, loss, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        report(compiled(two(pack), "sgd", loss), y)


def test_a_single_loss_and_the_metrics_read_the_logits_entry():
    module, (x, y) = mlp(), table()
    expected = compiled(module, "sgd", "cross_entropy", ["acc"]).evaluate(x, y, verbose=0)
    wrapped = Then(module, lambda p: {"hidden": 2 * p, "logits": p, "attentions": None})
    assert compiled(wrapped, "sgd", "cross_entropy", ["acc"]).evaluate(x, y, verbose=0) == expected


def test_a_scalar_output_is_the_loss_and_is_averaged_by_batch_size():
    model = compiled(Then(Echo(), torch.mean), "sgd", learning_rate=0)
    assert model.fit([0.0, 0.0, 3.0], batch_size=2, verbose=0).history["loss"] == [1]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def bert(transformers, task, **options):
    config = transformers.BertConfig(
        vocab_size=11,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.5,
        **options,
    )
    return getattr(transformers, f"BertFor{task}")(config)


@pytest.mark.parametrize("given", ["y", "key", "inside", "named loss"])
def test_a_hugging_face_classifier_trains_as_in_a_plain_loop(transformers, given):
    module = bert(transformers, "SequenceClassification", num_labels=3).eval()
    ids, y = torch.randint(11, (10, 5)), torch.arange(10) % 3
    mask = (torch.arange(5) < torch.randint(2, 6, (10, 1))).long()
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    torch.manual_seed(1)
    plain_loop(reference, optimizer, lambda r: reference(ids[r], mask[r], labels=y[r]).loss, 10, 4)

    x = transformers.BatchEncoding({"input_ids": ids.tolist(), "attention_mask": mask.tolist()})
    data = {"key": ({**x, "label": y}, "label"), "inside": ({**x, "labels": y},)}.get(given, (x, y))
    loss = "cross_entropy" if given == "named loss" else None
    model = compiled(module, "sgd", loss, ["accuracy", "auc"], learning_rate=0.1)
    torch.manual_seed(1)
    model.fit(*data, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(module, reference)

    with torch.no_grad():
        output = reference.eval()(ids, mask, labels=y)
    accuracy = (output.logits.argmax(1) == y).float().mean().item()
    auc = roc_auc_score(y, output.logits.softmax(1), multi_class="ovr")
    found = model.evaluate(*data, batch_size=4, verbose=0)
    assert found == pytest.approx([output.loss.item(), accuracy, auc], rel=1e-4)
    torch.testing.assert_close(model.predict(data[0], 4, 0), {"logits": output.logits.numpy()})
    found = model.predict_proba(x, verbose=0, activation="softmax")
    torch.testing.assert_close(found, output.logits.softmax(1).numpy())


def test_a_module_with_its_own_loss_gets_labels_in_a_dtype_that_it_can_use(transformers):
    model = compiled(bert(transformers, "SequenceClassification", num_labels=3), "sgd")
    ids, y = torch.randint(11, (4, 5)), torch.tensor([0, 1, 2, 0])
    assert model.test_on_batch(ids, y.int()) == model.test_on_batch(ids, y)


def test_metrics_of_a_token_classifier_skip_padding(transformers):
    module = bert(transformers, "TokenClassification", num_labels=3).eval()
    ids, y = torch.randint(11, (6, 5)), torch.randint(3, (6, 5))
    y[:3, 2:] = -100
    expected = (module(ids).logits.argmax(2) == y)[y >= 0].float().mean().item()
    found = compiled(module, "sgd", None, ["accuracy"]).evaluate(ids, y, 4, 0)[1]
    assert found == pytest.approx(expected)


def test_metrics_of_a_causal_language_model_compare_with_the_next_token(transformers):
    tokens = {"vocab_size": 7, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, **tokens)
    module, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(7, (8, 6))
    expected = (module(ids).logits.argmax(2)[:, :-1] == ids[:, 1:]).float().mean().item()
    found = compiled(module, "sgd", None, ["accuracy"]).evaluate(ids, ids, 3, 0)[1]
    assert found == pytest.approx(expected)


def test_a_target_that_the_modules_own_loss_cannot_take_is_still_read_by_metrics():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            logits = self.net(x)
            return {"loss": logits.square().mean(), "logits": logits}

    module, (x, y) = Own(), table()
    logits = module.net(x).detach()
    expected = [logits.square().mean().item(), (logits.argmax(1) == y).float().mean().item()]
    assert compiled(module, "sgd", None, ["acc"]).evaluate(x, y, 8, 0) == pytest.approx(expected)


class SlotsAndIntent(Echo):
    def forward(self, slots, intent):
        return {"slots": slots * self.weight, "intent": intent * self.weight}


def test_each_output_may_have_its_own_padding_label_axis_and_scale():
    x = (torch.randn(6, 3, 3), torch.randn(6, 3).softmax(1))
    y = {"slots": torch.randint(3, (6, 3)), "intent": torch.arange(6) % 3}
    losses = dict.fromkeys(y, "cross_entropy")
    options = {"class_axis": {"slots": -1}, "from_logits": {"intent": False}}
    model = compiled(SlotsAndIntent(), "sgd", losses, ignore_index={"slots": 0}, **options)
    logs = model.evaluate(x, y, 4, verbose=0, return_dict=True)
    slots = nn.functional.cross_entropy(x[0].transpose(1, 2), y["slots"], ignore_index=0)
    assert logs["slots_loss"] == pytest.approx(slots.item())
    assert logs["intent_loss"] == pytest.approx(-x[1][range(6), y["intent"]].log().mean().item())

    model.compile("sgd", losses, ignore_index=0, **options)
    with pytest.raises(ValueError, match=r"class 0 of 'intent'.*ignore_index=\{"):
        model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="ignore_index names the output 'slot'"):
        model.compile("sgd", losses, ignore_index={"slot": 0})
