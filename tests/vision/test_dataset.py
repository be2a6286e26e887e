import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.transforms import v2

import kerastorch as kt
from kerastorch.vision import image_dataset_from_directory


@pytest.fixture
def load(write):
    sizes = {"cat": 20, "dog": 10, "emu": 5, "fox": 1}
    folder = write(*(f"{name}/{i}.png" for name, size in sizes.items() for i in range(size)))
    return lambda **options: image_dataset_from_directory(folder, image_size=None, **options)


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_stratified_complete_and_trains_on_every_class(load, seed):
    training, validation = load(validation_split=0.2, subset="both", seed=seed)
    assert Counter(validation.targets) == {0: 4, 1: 2, 2: 1}
    assert sorted(training.file_paths + validation.file_paths) == sorted(load().file_paths)
    assert validation.class_names == training.class_names == ["cat", "dog", "emu", "fox"]
    for part in (training, validation):
        for path, target in zip(part.file_paths, part.targets, strict=True):
            assert path.replace("\\", "/").split("/")[-2] == part.class_names[target]


@pytest.mark.parametrize("seed", [None, 3])
def test_separate_calls_split_alike_and_another_seed_differs(load, seed):
    training = load(validation_split=0.3, subset="training", seed=seed).file_paths
    validation = load(validation_split=0.3, subset="validation", seed=seed).file_paths
    assert not set(training) & set(validation)
    assert validation != load(validation_split=0.3, subset="validation", seed=4).file_paths


def test_validation_gets_the_transform_but_no_augmentation(load):
    plain = load()[0][0]
    training, validation = load(
        validation_split=0.2,
        subset="both",
        augmentation=v2.RandomHorizontalFlip(p=1),
        transform=v2.Normalize([0.5], [0.25]),
    )
    assert not torch.equal(plain, plain.flip(-1))
    torch.testing.assert_close(training[0][0], (plain.flip(-1) - 0.5) / 0.25)
    torch.testing.assert_close(validation[0][0], (plain - 0.5) / 0.25)


def test_a_random_transform_on_validation_is_an_error_and_the_random_state_is_spared(load):
    before, split = torch.get_rng_state(), {"validation_split": 0.2, "subset": "both"}
    with pytest.raises(ValueError, match="augmentation="):
        load(transform=v2.RandomHorizontalFlip(), **split)
    load(transform=v2.RandomHorizontalFlip(p=0), **split)
    load(transform=v2.RandomHorizontalFlip(), labels=None, **split)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(36))])
def test_the_split_of_fit_takes_from_each_class_and_augments_only_training(load, wrap):
    class Watched(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight, training):
            seen[training].update(zip(y.tolist(), (x.amin((1, 2, 3)) > 5).tolist(), strict=True))
            return super().compute_loss(x, y, y_pred, sample_weight)

    seen, model = (
        {True: Counter(), False: Counter()},
        Watched(nn.Sequential(nn.Flatten(), nn.Linear(72, 4))),
    )
    model.compile("sgd", "cross_entropy")
    model.fit(wrap(load(augmentation=lambda image: image + 9)), validation_split=7 / 36, verbose=0)
    assert seen[True] == {(0, True): 16, (1, True): 8, (2, True): 4, (3, True): 1}
    assert seen[False] == {(0, False): 4, (1, False): 2, (2, False): 1}


@pytest.mark.parametrize("transform", [transforms.ToTensor(), [v2.Identity()]])
def test_a_transform_that_cannot_take_a_tensor_gets_the_fix(load, transform):
    with pytest.raises(TypeError, match="Compose.*leave out ToTensor"):
        load(transform=transform)[0]


@pytest.mark.parametrize(
    ("label_mode", "expected"), [("int", 1), ("categorical", [0.0, 1.0]), ("binary", [1.0])]
)
def test_label_modes_batch_as_in_keras(load, label_mode, expected):
    dataset = load(label_mode=label_mode, class_names=["fox", "emu"])
    _, labels = next(iter(DataLoader(dataset, batch_size=2)))
    torch.testing.assert_close(labels[1], torch.tensor(expected))


def test_a_dataset_survives_pickling_and_a_loader_worker(load):
    dataset = load(transform=v2.Normalize([0.5], [0.25]))
    copy = pickle.loads(pickle.dumps(dataset))
    [(images, labels)] = DataLoader(copy, batch_size=36, num_workers=1)
    assert labels.tolist() == dataset.targets
    torch.testing.assert_close(images[7], dataset[7][0])
    assert repr(copy) == "<ImageDataset of 36 images in 4 classes>"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_split": 0.2}, "subset='both'"),
        ({"validation_split": 0.2, "subset": "val"}, "subset is 'val'"),
        ({"subset": "training"}, "validation_split is None"),
        ({"validation_split": 20, "subset": "both"}, "between 0 and 1"),
        ({"validation_split": 0.001, "subset": "both"}, "hold out 0 of 36"),
        ({"validation_split": 0.99, "subset": "both"}, "at most 32"),
    ],
)
def test_an_impossible_split_is_an_error(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)


def test_batch_size_gives_loaders_as_in_keras_and_only_training_is_shuffled(load):
    def labels(loader):
        return [label for _, batch in loader for label in batch.tolist()]

    plain = load(validation_split=0.25, subset="both")
    training, validation = load(validation_split=0.25, subset="both", batch_size=8)
    assert next(iter(training))[0].shape == (8, 3, 4, 6)
    assert (training.class_names, training.file_paths) == (
        plain[0].class_names,
        plain[0].file_paths,
    )
    assert labels(training) != plain[0].targets == sorted(labels(training))
    assert labels(validation) == plain[1].targets
    assert (
        labels(load(validation_split=0.25, subset="validation", batch_size=8)) == plain[1].targets
    )
    assert labels(load(batch_size=8, shuffle=False)) == load().targets
