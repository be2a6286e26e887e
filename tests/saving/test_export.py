import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn

from kerastorch import Model

Outputs = namedtuple("Outputs", "scores total")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))

    def forward(self, series, offset):
        scores = self.head(self.lstm(series)[0][:, -1]) + offset
        return Outputs(scores, scores.sum(1))


def inputs(rows):
    return {"series": torch.randn(rows, 5, 3), "offset": torch.randn(rows, 2)}


CHILD = """
import sys
sys.modules["kerastorch"] = sys.modules["tests"] = None  # Importing either now fails.
import onnxruntime, torch
program, session = torch.export.load("m.pt2").module(), onnxruntime.InferenceSession("m.onnx")
assert [value.shape[0] for value in session.get_inputs()] == ["batch", "batch"]
results = []
for x in torch.load("inputs.pt"):
    arrays = session.run(None, {name: value.numpy() for name, value in x.items()})
    results.append([program(**x), [torch.from_numpy(array) for array in arrays]])
torch.save(results, "results.pt")
"""


@pytest.mark.slow
@pytest.mark.sweep
def test_exported_files_predict_any_batch_size_without_the_class_or_kerastorch(tmp_path):
    model = Model(TwoInputs())
    for name in ("m.pt2", "m.onnx"):
        model.export(tmp_path / name, inputs(1))
    assert all(part.training for part in model.module.modules())
    batches = [inputs(1), inputs(7)]
    torch.save(batches, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", CHILD], cwd=tmp_path, check=True)
    for x, (pt2, onnx) in zip(batches, torch.load(tmp_path / "results.pt"), strict=True):
        expected = tuple(model.module.cpu().eval()(**x))
        torch.testing.assert_close(pt2, expected, rtol=0, atol=0)
        torch.testing.assert_close(onnx, expected)


def test_the_example_may_be_float64_numpy_and_is_not_written_to_the_file(tmp_path):
    model = Model(nn.Linear(3, 2))
    x = torch.randn(4, 3)
    model.export(tmp_path / "m.pt2", x.double().numpy())
    assert x[0].numpy().tobytes() not in (tmp_path / "m.pt2").read_bytes()
    with (tmp_path / "m.pt2").open("rb") as file:
        assert torch.equal(torch.export.load(file).module()(x), model.module.cpu()(x))


class Branches(nn.Module):
    def forward(self, x):
        return x if len(x) == 2 else -x


def test_a_forward_that_depends_on_the_batch_size_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be exported for any batch size"):
        Model(Branches()).export(tmp_path / "m.pt2", torch.zeros(2, 3))
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_extension_or_a_missing_package_is_an_error_with_the_fix(tmp_path, monkeypatch):
    model = Model(nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"\.pt2 or \.onnx"):
        model.export(tmp_path / "m.h5", torch.zeros(2, 3))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="pip install onnx onnxscript"):
        model.export(tmp_path / "m.onnx", torch.zeros(2, 3))
