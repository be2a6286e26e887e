"""Datasets of image files, labelled by their folders or by a CSV file."""

from kerastorch.vision._dataset import ImageDataset
from kerastorch.vision._from_files import image_dataset_from_csv, image_dataset_from_directory

__all__ = ["ImageDataset", "image_dataset_from_csv", "image_dataset_from_directory"]
