import io
import json
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import (
    BackupAndRestore,
    LambdaCallback,
    LearningRateScheduler,
    TensorBoard,
)


@pytest.fixture
def data():
    return torch.randn(12, 3), torch.randint(2, (12,))


def build(net=None):
    torch.manual_seed(1)
    net = net or nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model = kt.Model(net)
    model.compile("sgd", "cross_entropy", ["accuracy"], learning_rate=0.1)
    return model


def read(folder):
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def scalars(folder, tag):
    return {event.step: event.value for event in read(folder).Scalars(tag)}


def test_tensorboards_own_reader_finds_every_value_of_the_history(tmp_path, data):
    callbacks = [LearningRateScheduler(lambda epoch: 0.5**epoch), TensorBoard(tmp_path)]
    history = build().fit(*data, 4, 5, 0, callbacks, 0.25, initial_epoch=1, validation_freq=2)
    assert len(history.history) == 5
    for key, values in history.history.items():
        run, epochs = (
            ("validation", [1, 3, 4]) if key.startswith("val_") else ("train", [1, 2, 3, 4])
        )
        found = scalars(tmp_path / run, f"epoch_{key.removeprefix('val_')}")
        assert found == pytest.approx(dict(zip(epochs, values, strict=True)))


def test_batch_values_count_on_through_a_second_fit(tmp_path, data):
    model, losses = build(), []
    board = TensorBoard(tmp_path, update_freq=2, write_steps_per_second=True)
    look = LambdaCallback(on_train_batch_end=lambda batch, logs: losses.append(logs["loss"]))
    for epoch in range(2):
        model.fit(*data, 4, epoch + 1, 0, [board, look], initial_epoch=epoch)
    expected = {step: losses[step - 1] for step in (2, 4, 6)}
    assert scalars(tmp_path / "train", "batch_loss") == pytest.approx(expected)
    assert scalars(tmp_path / "train", "batch_learning_rate")[6] == pytest.approx(0.1)
    assert set(scalars(tmp_path / "train", "epoch_steps_per_second")) == {0, 1}
    assert not (tmp_path / "validation").exists()


def test_evaluate_is_written_at_the_number_of_batches_trained(tmp_path, data):
    model = build()
    model.fit(*data, 4, verbose=0)
    loss, _ = model.evaluate(*data, verbose=0, callbacks=[TensorBoard(tmp_path)])
    found = scalars(tmp_path / "validation", "evaluation_loss_vs_iterations")
    assert found == pytest.approx({3: loss})


def test_histograms_and_the_graph_are_written_and_change_nothing(tmp_path, data):
    def run(*callbacks):
        model = build()
        model.fit(*data, 4, 3, 0, callbacks)
        return model.module

    net = run(TensorBoard(tmp_path, histogram_freq=2, write_graph=True))
    torch.testing.assert_close(net.state_dict(), run().state_dict(), rtol=0, atol=0)
    events = read(tmp_path / "train")
    first, last = events.Histograms("3/weight")
    assert (first.step, last.step, last.histogram_value.num) == (0, 2, 8)
    assert last.histogram_value.sum == pytest.approx(net[3].weight.sum().item(), abs=1e-6)
    assert any("BatchNorm1d" in node.name for node in events.Graph().node)


class Keywords(nn.Module):
    def __init__(self, traceable=True):
        super().__init__()
        self.linear, self.traceable = nn.Linear(3, 2), traceable

    def forward(self, a, b):
        if not self.traceable and torch.jit.is_tracing():
            raise RuntimeError("not like this")
        return {"logits": self.linear(a + b), "extra": None}


def test_the_graph_of_a_module_that_takes_keywords_and_gives_a_mapping(tmp_path, data):
    x, y = data
    build(Keywords()).fit(
        {"a": x, "b": x}, y, verbose=0, callbacks=[TensorBoard(tmp_path, 0, True)]
    )
    assert any("Linear[linear]" in node.name for node in read(tmp_path / "train").Graph().node)


def test_a_module_that_cannot_be_traced_costs_only_a_warning(tmp_path, data, capsys):
    x, y = data
    with pytest.warns(UserWarning, match="no graph.*not like this"):
        build(Keywords(False)).fit((x, x), y, 4, 2, 0, [TensorBoard(tmp_path, write_graph=True)])
    assert list(scalars(tmp_path / "train", "epoch_loss")) == [0, 1]
    assert not capsys.readouterr().out


def test_a_run_that_diverges_is_still_written(tmp_path, data):
    model = build()
    model.module[0].weight.data[0] = torch.nan
    model.fit(*data, verbose=0, callbacks=[TensorBoard(tmp_path, histogram_freq=1)])
    assert str(scalars(tmp_path / "train", "epoch_loss")) == "{0: nan}"


def test_an_interrupted_run_leaves_nothing_open_and_resumes_at_its_step(tmp_path, data):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    before, board = set(threading.enumerate()), TensorBoard(tmp_path, update_freq="batch")
    callbacks = [board, BackupAndRestore(tmp_path / "backup")]
    with pytest.raises(KeyboardInterrupt):
        build().fit(*data, 4, 2, 0, [*callbacks, LambdaCallback(on_epoch_begin=interrupt)])
    assert list(scalars(tmp_path / "train", "batch_loss")) == [1, 2, 3]
    assert not [t for t in set(threading.enumerate()) - before if "Writer" in type(t).__name__]

    losses = build().fit(*data, 4, 2, 0, pickle.loads(pickle.dumps(callbacks))).history["loss"]
    assert sorted(scalars(tmp_path / "train", "batch_loss")) == [1, 2, 3, 4, 5, 6]
    assert scalars(tmp_path / "train", "epoch_loss") == pytest.approx(dict(enumerate(losses)))


def test_a_missing_package_is_an_error_before_training(tmp_path, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    model = build()
    with pytest.raises(ImportError, match="pip install tensorboard"):
        model.fit(*data, verbose=0, callbacks=[TensorBoard(tmp_path)])
    assert model.history.epoch == []


@pytest.mark.parametrize("options", [{"update_freq": "step"}, {"histogram_freq": -1}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TensorBoard(**options)


def test_write_images_draws_each_weight_from_black_to_white(tmp_path, data):
    model = build()
    model.fit(*data, verbose=0, callbacks=[TensorBoard(tmp_path, 1, False, True)])
    [event] = read(tmp_path / "train").Images("0/weight/image")
    drawn = np.array(Image.open(io.BytesIO(event.encoded_image_string)).convert("L"))
    weight = model.module[0].weight.numpy(force=True)
    np.testing.assert_allclose(drawn, 255 * (weight - weight.min()) / np.ptp(weight), atol=1)


def test_embeddings_reach_the_projector_with_their_labels(tmp_path):
    (tmp_path / "words").write_text("a\nb\nc\n")
    model = build(nn.Sequential(nn.Embedding(3, 2), nn.Flatten()))
    board = TensorBoard(tmp_path, embeddings_freq=2, embeddings_metadata={"0": tmp_path / "words"})
    model.fit([[0], [2]], [0, 1], epochs=3, verbose=0, callbacks=[board])
    assert sorted(path.name for path in tmp_path.glob("train/0*")) == ["00000", "00002"]
    last = tmp_path / "train" / "00002" / "0"
    np.testing.assert_allclose(np.loadtxt(last / "tensors.tsv"), model.get_weights()[0], 1e-6)
    assert (last / "metadata.tsv").read_text().split() == ["a", "b", "c"]


@pytest.mark.parametrize(("name", "message"), [("0", "2 lines.*3 rows"), ("1", r"are \['0'\]")])
def test_labels_that_fit_no_embedding_are_refused_before_training(tmp_path, name, message):
    (tmp_path / "words").write_text("a\nb\n")
    model = build(nn.Sequential(nn.Embedding(3, 2), nn.Flatten()))
    before = model.get_weights()
    board = TensorBoard(tmp_path, embeddings_freq=1, embeddings_metadata={name: tmp_path / "words"})
    with pytest.raises(ValueError, match=message):
        model.fit([[0], [2]], [0, 1], verbose=0, callbacks=[board])
    np.testing.assert_array_equal(model.get_weights(), before)


@pytest.mark.parametrize(("batches", "traced"), [(2, 1), ((2, 3), 2), ((3, 99), 2)])
def test_profile_batch_traces_just_those_batches(tmp_path, data, batches, traced):
    board = TensorBoard(tmp_path, profile_batch=batches)
    build(nn.Linear(3, 2)).fit(*data, 6, epochs=2, verbose=0, callbacks=[board])
    [trace] = (tmp_path / "train").glob("*.pt.trace.json")
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("aten::linear") == traced
