"""One image file to one tensor of the asked size and colours."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import ExifTags, Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from kerastorch._base.messages import check_choice

_PILLOW_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
_INTERPOLATIONS = {
    "bilinear": InterpolationMode.BILINEAR,
    "bicubic": InterpolationMode.BICUBIC,
    "nearest": InterpolationMode.NEAREST_EXACT,
}

_TURNS = {  # By the value of EXIF's orientation tag.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageReader:
    """Reads files as float32 `(channels, height, width)` tensors, black 0 and white 1."""

    color_mode: str
    image_size: tuple[int, int] | None
    interpolation: str
    crop_to_aspect_ratio: bool
    pad_to_aspect_ratio: bool

    def __post_init__(self) -> None:
        check_choice("color_mode", self.color_mode, _PILLOW_MODES)
        check_choice("interpolation", self.interpolation, _INTERPOLATIONS)
        size = self.image_size
        if size is not None and not (
            isinstance(size, tuple | list)
            and len(size) == 2
            and all(isinstance(side, int | np.integer) and side > 0 for side in size)
        ):
            raise ValueError(
                f"image_size is {size!r}. Use (height, width) in pixels, such as (224, 224), "
                "or None to keep each image's size. color_mode sets the channels."
            )
        if self.crop_to_aspect_ratio and self.pad_to_aspect_ratio:
            raise ValueError("crop_to_aspect_ratio and pad_to_aspect_ratio are both set. Pick one.")

    def __call__(self, path: str) -> torch.Tensor:
        try:
            with Image.open(path) as file:
                pixels = _pixels(_upright(file), _PILLOW_MODES[self.color_mode])
        except FileNotFoundError:
            raise
        # Pillow's decoders raise many kinds of error, and most leave out the file's name.
        except Exception as error:
            raise OSError(
                f"Cannot read the image '{path}': {error}. Replace the file or remove it."
            ) from error
        if self.image_size is not None:
            pixels = self._resized(pixels, *map(int, self.image_size))
        scaled: torch.Tensor = F.to_dtype(pixels, torch.float32, scale=True)
        return scaled.contiguous()

    def _resized(self, pixels: torch.Tensor, height: int, width: int) -> torch.Tensor:
        size = [height, width]
        if self.crop_to_aspect_ratio or self.pad_to_aspect_ratio:
            pick = max if self.crop_to_aspect_ratio else min
            scale = pick(height / pixels.shape[1], width / pixels.shape[2])
            size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        source = pixels
        pixels = F.resize(pixels, size, _INTERPOLATIONS[self.interpolation], antialias=True)
        if source.is_floating_point() and self.interpolation == "bicubic":
            # It overshoots at edges, and torch clips that only for 8-bit pixels.
            low, high = source.nan_to_num().aminmax()
            pixels = pixels.clamp(low.clamp(max=0), high.clamp(min=1))
        # center_crop pads with zeros where the image is the smaller.
        pixels = F.center_crop(pixels, [height, width])
        return pixels


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags back, and fails on any that is mistyped."""
    image.load()  # First, since a TIFF turns itself and drops its tag.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show such a picture as it is stored.
        return image
    return image if turn is None else image.transpose(turn)


def _pixels(image: Image.Image, mode: str) -> torch.Tensor:
    if image.mode.startswith(("I", "F")):
        return _deep_grey_pixels(image, mode)
    if image.has_transparency_data and mode != "RGBA":
        # Dropping the alpha channel would turn a black drawing on a clear ground all black.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    pixels: torch.Tensor = F.pil_to_tensor(image.convert(mode))
    return pixels


def _deep_grey_pixels(image: Image.Image, mode: str) -> torch.Tensor:
    """Read 16-bit and floating images, which Pillow's `convert` would clip at 255."""
    grey = torch.from_numpy(np.array(image, dtype=np.float32))
    if image.mode != "F":
        if grey.min() < 0 or grey.max() > 65535:
            raise ValueError(
                f"its values run from {grey.min():.0f} to {grey.max():.0f}, "
                "outside the 0 to 65535 of a 16-bit image"
            )
        grey /= 65535
    return torch.stack([torch.ones_like(grey) if band == "A" else grey for band in mode])
