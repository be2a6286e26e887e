"""`group_column`, and one-hot label columns."""

import numpy as np
import pytest
from torch import nn
from torch.utils.data import Subset

import kerastorch as kt
from kerastorch.vision import image_dataset_from_csv

pytestmark = pytest.mark.cpu_only

# Twelve patients with 1 to 4 images, in no order. Four are ill, though not on each image.
PATIENTS = np.random.RandomState(0).permutation(np.repeat(np.arange(12), [1, 2, 3, 4] * 3))
FIRSTS = np.unique(PATIENTS, return_index=True)[1]
ILL = np.isin(np.arange(30), FIRSTS[:4]) | (PATIENTS == 3)


@pytest.fixture
def load(write):
    folder = write(*(f"{row}.png" for row in range(30)))

    def load(ids=PATIENTS, ill=ILL, **options):
        rows = (f"{row},{ids[row]},{int(not ILL[row])},{ill[row]:d}\n" for row in range(30))
        (folder / "scans.csv").write_text("filename,Patient ID,well,ill\n" + "".join(rows))
        given = {
            "label_column": ["well", "ill"],
            "group_column": "patient_id",
            "image_size": (2, 2),
        }
        return image_dataset_from_csv(folder / "scans.csv", **given | options)

    return load


def patients(paths):
    return {PATIENTS[int(path.rpartition("/")[2].removesuffix(".png"))] for path in paths}


@pytest.mark.parametrize("spelling", ["{}", "00{}", "{}.0"])
def test_a_patient_is_on_one_side_and_each_class_on_both(load, spelling):
    ids = [spelling.format(one) if row % 2 else one for row, one in enumerate(PATIENTS)]
    for seed in range(10):
        train, held_out = load(ids, validation_split=0.3, subset="both", seed=seed)
        assert not patients(train.file_paths) & patients(held_out.file_paths)
        assert (len(train) + len(held_out), abs(len(held_out) - 9) <= 2) == (30, True)
        assert set(train.targets) == set(held_out.targets) == {0, 1}


def test_the_split_of_fit_keeps_patients_whole_too(load):
    dataset, seen = load(), {True: [], False: []}
    model = kt.Model(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))
    model.compile("sgd", "cross_entropy")
    read, phase = dataset.read, []
    dataset.read = lambda path: (phase and seen[phase[-1]].append(path), read(path))[1]
    hooks = kt.callbacks.LambdaCallback(
        on_train_begin=lambda logs: phase.append(True),
        on_test_begin=lambda logs: phase.append(False),
    )
    model.fit(dataset, validation_split=0.3, verbose=0, callbacks=[hooks])
    assert len(seen[True]) + len(seen[False]) == 30
    assert not patients(seen[True]) & patients(seen[False])
    with pytest.raises(ValueError, match="cannot keep the groups"):
        model.fit(Subset(dataset, range(20)), validation_split=0.3)


def test_a_row_with_no_patient_and_a_single_patient_are_errors(load):
    with pytest.raises(ValueError, match=r"Line 31 .* has no group \('NaN'\)"):
        load([*PATIENTS[:-1], "NaN"])
    with pytest.raises(ValueError, match="groups stay whole"):
        load(["A"] * 30, validation_split=0.3, subset="both")


def test_one_hot_columns_give_one_class_an_image(load):
    assert (load().class_names, load().targets) == (["well", "ill"], ILL.tolist())
    assert load(label_mode="categorical")[FIRSTS[0]][1].tolist() == [0, 1]
    for ill, count in [([1] * 30, 2), ([0] * 30, 0)]:
        with pytest.raises(ValueError, match=f"has a 1 in {count} of the columns"):
            load(ill=ill)
