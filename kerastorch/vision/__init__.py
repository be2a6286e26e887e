"""Datasets of image files, labelled by their folders or by a CSV file.

Import this module explicitly, as in `from kerastorch import vision`. Its datasets can be passed
directly to `fit`, `evaluate` and `predict`, which batch them. `fit` also shuffles them. To read
the files in parallel, pass `loader_options={"num_workers": 4}`.

A model remembers the `class_names` that it was trained on, also in its saved file. `fit` and
`evaluate` match a dataset's classes to those by name, even inside a `DataLoader`, a `Subset` or a
`ConcatDataset`. So a test set may lack a class or order its classes differently, but a class that
the model has never seen is an error. The columns of `predict` are in the order of training.

The labels can be classes, sets of tags or numbers. For boxes or masks, write your own `Dataset`.
"""

from kerastorch.vision._dataset import ImageDataset
from kerastorch.vision._from_files import image_dataset_from_csv, image_dataset_from_directory

__all__ = ["ImageDataset", "image_dataset_from_csv", "image_dataset_from_directory"]
