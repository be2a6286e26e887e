"""Exporting with more free axes than the batch, and with integer features."""

import numpy as np
import pytest
import torch
from torch import nn

from kerastorch import Model

pytestmark = pytest.mark.cpu_only


def program(path):
    with path.open("rb") as file:
        return torch.export.load(file).module()


@pytest.mark.slow
def test_bert_exported_at_one_length_runs_at_another(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9}
    net = BertForSequenceClassification(
        BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    ).eval()

    def batch(rows, length):
        mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
        return {"input_ids": torch.randint(9, (rows, length)), "attention_mask": mask}

    Model(net).export(tmp_path / "m.pt2", batch(2, 5), dynamic_axes=[1])
    x = batch(3, 7)
    torch.testing.assert_close(program(tmp_path / "m.pt2")(**x)["logits"], net(**x).logits)


def test_integer_features_export_to_onnx_with_a_named_axis(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), Model(nn.Sequential(nn.Linear(3, 2)))
    axes = {"input": {1: "length"}}
    model.export(tmp_path / "m.onnx", np.ones((2, 4, 3), np.int64), dynamic_axes=axes)
    session, x = runtime.InferenceSession(tmp_path / "m.onnx"), np.arange(90).reshape(5, 6, 3)
    assert session.get_inputs()[0].shape == ["batch", "length", 3]
    (found,) = session.run(None, {"input": x})
    np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=1e-4)


@pytest.mark.parametrize(
    ("axes", "message"),
    [({"x": [1]}, r"inputs are \['input'\]"), ([3], "the axis 3"), (1, "size of 2 or more")],
)
def test_an_axis_that_the_example_cannot_free_is_refused(tmp_path, axes, message):
    with pytest.raises(ValueError, match=message):
        Model(nn.Linear(3, 2)).export(tmp_path / "m.pt2", torch.ones(2, 1, 3), dynamic_axes=axes)
