"""What Keras scripts take from `keras.utils`."""

from typing import TYPE_CHECKING, Any

from kerastorch._base.left_out import explain_missing
from kerastorch._base.random import set_random_seed
from kerastorch.utils._categorical import to_categorical

__all__ = ["image_dataset_from_directory", "set_random_seed", "to_categorical"]

_missing = explain_missing(
    __name__,
    {
        "PyDataset Sequence": "Subclass torch.utils.data.Dataset, whose items are single samples.",
        "plot_model model_to_dot": "Use model.summary(), or TensorBoard(write_graph=True).",
        "get_file": "Use torch.hub.download_url_to_file, or torchvision.datasets.",
        "load_img img_to_array array_to_img save_img": "Use torchvision.io, or Pillow.",
        "pad_sequences": "Use torch.nn.utils.rnn.pad_sequence(..., batch_first=True).",
        "normalize": "Use sklearn.preprocessing.normalize.",
        "split_dataset": "Use torch.utils.data.random_split.",
        "timeseries_dataset_from_array": "Cut windows with Tensor.unfold, and pass them to fit().",
        "register_keras_serializable custom_object_scope": "Pass custom_objects= to load_model.",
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
