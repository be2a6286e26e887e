"""Keras's loss and metric classes in files, in backups and on the accelerator."""

import pickle

import pytest

import kerastorch as kt
from tests.support import keras_classes
from tests.support.keras_classes import data, fit, model


@pytest.fixture(scope="module")
def unbroken():
    return (made := model()), fit(made)


def test_each_class_is_among_them():
    words = " ".join(one for pair in keras_classes.OUTPUTS.values() for one in pair)
    used = {word.partition("(")[0] for word in words.split()}
    for package in (kt.losses, kt.metrics):
        classes = (name for name, one in vars(package).items() if isinstance(one, type))
        of_keras = {name for name in classes if "_keras" in getattr(package, name).__module__}
        assert of_keras - used <= {"Loss"}


@pytest.mark.accelerator
def test_the_accelerator_gives_the_cpus_history(unbroken):
    expected = fit(model("cpu"))
    assert unbroken[1] == {key: pytest.approx(one, rel=1e-4) for key, one in expected.items()}


def test_a_file_and_a_pickle_give_the_same_scores_and_train_on_alike(unbroken, tmp_path):
    unbroken[0].save(tmp_path / "model.keras")
    loaded = kt.load_model(tmp_path / "model.keras", custom_objects=[keras_classes.Heads])
    found = []
    for one in (loaded, pickle.loads(pickle.dumps(unbroken[0])), unbroken[0]):
        one.train_on_batch(*data())
        found.append(one.test_on_batch(*data(), return_dict=True))
    assert found[0] == found[1] == found[2]


def test_a_run_resumes_in_mid_epoch_to_the_unbroken_history(unbroken, tmp_path):
    def fail(batch, logs):
        if batch == 2 and broken.history.epoch:
            raise KeyboardInterrupt

    def backup():
        return kt.callbacks.BackupAndRestore(tmp_path, save_freq=5)

    with pytest.raises(KeyboardInterrupt):
        fit(broken := model(), [backup(), kt.callbacks.LambdaCallback(on_train_batch_begin=fail)])
    seen = []
    count = kt.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, _: seen.append(batch))
    assert fit(model(), [backup(), count]) == unbroken[1]
    assert seen == [2]
