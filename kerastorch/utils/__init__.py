"""Helpers for labels, sequences, time series and folders of files, as in `keras.utils`.

The dataset functions return a torch `DataLoader` or `Dataset`, which `fit`, `evaluate` and
`predict` accept directly. Using a name from `keras.utils` that is not here raises an error that
says what to use instead.
"""

from typing import TYPE_CHECKING, Any

from kerastorch._base.missing_names import explain_missing
from kerastorch._base.random import set_random_seed
from kerastorch.utils._categorical import to_categorical
from kerastorch.utils._sequences import pad_sequences, timeseries_dataset_from_array
from kerastorch.utils._text_files import text_dataset_from_directory

__all__ = [
    "image_dataset_from_directory",
    "pad_sequences",
    "set_random_seed",
    "text_dataset_from_directory",
    "timeseries_dataset_from_array",
    "to_categorical",
]

_missing = explain_missing(
    __name__,
    {
        "PyDataset Sequence": "Subclass torch.utils.data.Dataset, whose items are single samples.",
        "plot_model model_to_dot": "Use model.summary(), or TensorBoard(write_graph=True).",
        "get_file": "Use torch.hub.download_url_to_file, or torchvision.datasets.",
        "load_img img_to_array array_to_img save_img": "Use torchvision.io, or Pillow.",
        "normalize": "Use sklearn.preprocessing.normalize.",
        "split_dataset": "Use torch.utils.data.random_split.",
        """register_keras_serializable custom_object_scope CustomObjectScope get_custom_objects
        get_registered_name get_registered_object serialize_keras_object
        deserialize_keras_object""": "Model.save stores objects. Pass load_model custom_objects=.",
        "audio_dataset_from_directory": "Use torchvision.datasets.DatasetFolder with your loader.",
        "FeatureSpace": "Use kerastorch.sklearn.TabularClassifier, or a ColumnTransformer.",
        "bounding_boxes": "Use torchvision.ops.",
        "Config": "Use a dict, or types.SimpleNamespace.",
        "clear_session": "There is no global state. Remove the line: del frees a model.",
        """enable_interactive_logging disable_interactive_logging
        is_interactive_logging_enabled""": "Pass verbose=0, 1 or 2 to each call.",
        "pack_x_y_sample_weight unpack_x_y_sample_weight": (
            "A batch is x, (x, y) or (x, y, sample_weight): write x, y, *weights = batch."
        ),
        "get_source_inputs is_keras_tensor standardize_dtype legacy": (
            "There are no symbolic tensors. Use torch's own tensors and dtypes."
        ),
        "Progbar": "Use tqdm.",
    },
)

if TYPE_CHECKING:
    from kerastorch.vision import image_dataset_from_directory
else:

    def __getattr__(name: str) -> Any:
        if name != "image_dataset_from_directory":
            return _missing(name)
        # Only now, since importing torchvision takes seconds.
        from kerastorch.vision import image_dataset_from_directory

        return image_dataset_from_directory
