import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch.callbacks import CSVLogger, LambdaCallback
from kerastorch.schedules import WarmupCosine
from tests.support.plain import Echo, assert_untouched, compiled, mlp, table, weights


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("as_dict", [False, True])
def test_the_printed_line_the_history_and_the_return_value_agree(batch_size, as_dict, capsys):
    class Sum(Echo):
        def forward(self, a, b=0):
            return super().forward(a + b)

    model, y = compiled(Sum(), "sgd", "mse"), [0, 0, 3]
    x = {"a": torch.zeros(3), "b": torch.zeros(3)} if as_dict else torch.zeros(3)
    logs = model.fit(x, y, batch_size, validation_data=(x, y)).history
    assert logs["loss"] == logs["val_loss"] == [model.evaluate(x, y, batch_size)] == [3]
    fitted, evaluated = capsys.readouterr().out.splitlines()
    assert " loss: 3.0000 - val_loss: 3.0000" in fitted
    assert evaluated.endswith(" loss: 3.0000")


def test_a_second_fit_goes_on_from_the_weights_and_the_optimizers_state():
    module, data = mlp(), table()
    whole, halves = (compiled(m, "adam", "cross_entropy") for m in (copy.deepcopy(module), module))
    whole.fit(*data, 6, 2, 0, shuffle=False)
    for _ in range(2):
        halves.fit(*data, 6, 1, 0, shuffle=False)
    assert_untouched(module, whole.module)


def test_validation_freq_may_list_epochs_and_validation_has_its_own_batch_size():
    model, sizes = compiled(mlp(), "sgd", "cross_entropy"), []
    model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    options = {"validation_freq": [1, 3], "validation_batch_size": 4, "validation_steps": 2}
    model.fit(*table(), epochs=3, verbose=0, validation_data=table(), **options)
    assert sizes == [20, 4, 4, 20, 20, 4, 4]


def modes(module):
    return [part.training for part in module.modules()]


def test_a_part_that_arrives_in_eval_mode_trains_and_every_mode_is_put_back():
    model = compiled(mlp(3, nn.Dropout()), "sgd", "cross_entropy")
    model.module[1].eval()
    before, during, (x, y) = modes(model.module), [], table()
    model.module[1].register_forward_pre_hook(lambda part, _: during.append(part.training))
    peek = LambdaCallback(on_train_batch_end=lambda *_: model.predict(x, verbose=0))
    model.fit(x, y, 10, verbose=0, callbacks=[peek], validation_data=(x[:5], y[:5]))
    assert during == [True, False, True, False, False]
    model.evaluate(x, y, verbose=0)
    assert modes(model.module) == before


def test_evaluate_and_predict_change_no_statistics_and_record_no_graph():
    model, (x, y) = compiled(mlp(3, nn.BatchNorm1d(8)), "sgd", "cross_entropy"), table()
    before, recorded = weights(model.module), []
    model.module.register_forward_hook(lambda _, __, out: recorded.append(out.requires_grad))
    model.evaluate(x, y, verbose=0)
    model.predict(x, verbose=0)
    assert_untouched(model.module, before)
    assert recorded == [False, False]


def test_ctrl_c_in_epoch_2_leaves_epoch_1_and_a_model_that_works(tmp_path):
    model = compiled(mlp().eval(), "adam", "cross_entropy", gradient_accumulation_steps=2)
    data = table()

    def interrupt(batch, logs):
        if model.history.epoch:
            raise KeyboardInterrupt

    callbacks = [CSVLogger(tmp_path / "log.csv"), LambdaCallback(on_batch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, 5, 3, 0, callbacks, shuffle=False)
    assert model.history.epoch == [0]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 2
    assert not any(modes(model.module))

    # Half of an update had been gathered. It must not enter the next fit.
    untroubled = compiled(copy.deepcopy(model.module), "adam", "cross_entropy")
    untroubled.optimizer.load_state_dict(copy.deepcopy(model.optimizer.state_dict()))
    untroubled.fit(*data, 10, verbose=0, shuffle=False)
    model.fit(*data, 5, verbose=0, shuffle=False)
    torch.testing.assert_close(model.get_weights(), untroubled.get_weights())


class ReadBacks(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    WAITING = "item tolist numpy cpu nonzero unique __bool__ __float__ __int__ __index__ __array__"
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.WAITING.split()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("cross_entropy", {}),
        (nn.CrossEntropyLoss(torch.ones(3)), {"gradient_accumulation_steps": 2}),
        ("focal", {"global_clipnorm": 1, "scheduler": WarmupCosine()}),
    ],
)
def test_nothing_is_read_back_for_each_batch(loss, options):
    x, y = table(60)
    y[0], counts = -100, []
    for batch_size in (10, 2):
        model = compiled(mlp(), "adam", loss, ["accuracy", "f1", "top_2_accuracy"], **options)
        with ReadBacks() as reads:
            model.fit(x, y, batch_size, verbose=0, validation_data=(x, y), class_weight={1: 2})
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


def test_data_in_memory_is_sliced_without_a_data_loader(monkeypatch):
    monkeypatch.setattr(DataLoader, "__iter__", None)
    model, data = compiled(mlp(), "sgd", "cross_entropy"), table()
    history = model.fit(*data, verbose=0, validation_data=TensorDataset(*data))
    assert history.history["val_loss"] == [model.test_on_batch(*data)]


def test_the_same_seed_gives_the_same_run_and_another_seed_another():
    data, runs = table(), []
    for seed in (1, 1, 2):
        kt.set_random_seed(seed)
        model = compiled(mlp(3, nn.Dropout()), "adam", "cross_entropy")
        runs.append(model.fit(*data, 4, 2, 0).history)
    assert runs[0] == runs[1] != runs[2]


def test_validation_data_of_another_length_is_rehearsed_without_a_trace():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = mlp(), 0

        def forward(self, a, b):
            self.calls += 1
            return self.net((a + b + torch.rand(())).mean(1))

    def run(length):
        torch.manual_seed(0)
        model, x = compiled(Pooled(), "sgd", "cross_entropy"), torch.randn(6, 5, 4)
        held_out = [[x[:, :length], x[:, :length]], torch.arange(6) % 3]  # As Keras users write it.
        assert "val_loss" in model.fit([x, x], held_out[1], 2, 1, 0, None, 0, held_out).history
        return model.module

    same, shorter = run(5), run(2)
    assert same.calls == shorter.calls == 6
    assert_untouched(shorter, weights(same))
