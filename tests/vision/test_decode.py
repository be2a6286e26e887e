import numpy as np
import pytest
import torch
from PIL import Image

from kerastorch.vision import image_dataset_from_directory


@pytest.fixture
def read(tmp_path):
    def read(image, name="a.png", save=None, **options):
        image.save(tmp_path / name, **(save or {}))
        return image_dataset_from_directory(tmp_path, None, **{"image_size": None, **options})[0]

    return read


def test_pixels_are_channels_first_floats_from_0_to_1(read):
    pixels = np.random.randint(0, 256, (4, 6, 3), dtype=np.uint8)
    expected = torch.tensor(pixels).permute(2, 0, 1) / 255
    torch.testing.assert_close(read(Image.fromarray(pixels)), expected)


@pytest.mark.parametrize(("color_mode", "channels"), [("grayscale", 1), ("rgb", 3), ("rgba", 4)])
@pytest.mark.parametrize(
    ("mode", "name"),
    [(mode, "a.png") for mode in ("L", "LA", "P", "RGB", "RGBA")]
    + [("P", "a.gif"), ("CMYK", "a.tif"), ("RGB", "a.JPG"), ("L", "a.bmp")],
)
def test_every_pixel_format_gives_the_same_grey(read, mode, name, color_mode, channels):
    image = read(Image.new("RGB", (6, 4), (102,) * 3).convert(mode), name, color_mode=color_mode)
    expected = torch.tensor([0.4, 0.4, 0.4, 1])[:channels, None, None].expand(-1, 4, 6)
    torch.testing.assert_close(image, expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<i4")]
)
def test_16_bit_images_keep_their_depth(read, name, dtype):
    values = np.array([[0, 300, 301, 65535]], dtype=dtype)
    image = read(Image.fromarray(values), name, color_mode="rgba")
    torch.testing.assert_close(image[1], torch.tensor([[0, 300, 301, 65535]]) / 65535)
    assert image[3].eq(1).all()


def test_floating_images_keep_their_values(read):
    image = read(Image.fromarray(np.float32([[-1, 0.5, 300]])), "a.tif", color_mode="grayscale")
    assert image.tolist() == [[[-1, 0.5, 300]]]


def test_integers_beyond_16_bits_are_an_error(read):
    with pytest.raises(OSError, match="a.tif.*-5 to 9"):
        read(Image.fromarray(np.int32([[-5, 9]])), "a.tif")


def test_a_black_drawing_on_a_clear_ground_stays_visible(read):
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert read(drawing)[0].tolist() == [[0, 1]]
    assert read(drawing.quantize())[0].tolist() == [[0, 1]]
    assert read(drawing, color_mode="rgba")[3].tolist() == [[1, 0]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation_is_applied_once(read, name):
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view, so the left edge is the top.
    image = read(Image.fromarray(stored), name, save={"exif": exif})
    assert image.shape == (3, 32, 16)
    assert image[:, :16].min() > 0.9
    assert image[:, 16:].max() < 0.1


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_resizing_matches_pillow_and_takes_height_first(read, interpolation):
    source = Image.fromarray(np.random.randint(0, 256, (30, 50), dtype=np.uint8))
    image = read(source, image_size=(6, 10), interpolation=interpolation)
    expected = np.array(source.resize((10, 6), Image.Resampling[interpolation.upper()]))
    np.testing.assert_allclose(image[0] * 255, expected, atol=1.01)


def test_cropping_keeps_the_middle_and_padding_keeps_all(read):
    source = Image.fromarray(np.uint8([[51, 51, 255, 255, 51, 51]] * 2))
    assert read(source, image_size=(2, 2), crop_to_aspect_ratio=True).eq(1).all()
    padded = read(source, image_size=(6, 6), pad_to_aspect_ratio=True)
    torch.testing.assert_close(padded[0, :, 0], torch.tensor([0, 0, 0.2, 0.2, 0, 0]))


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_a_damaged_image_is_an_error_that_names_it(tmp_path, kept):
    path = tmp_path / "broken.png"
    Image.effect_noise((40, 40), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match="Cannot read the image .*broken.png"):
        image_dataset_from_directory(tmp_path, None)[0]


def test_an_image_deleted_after_listing_is_an_error_that_names_it(write):
    folder = write("cat/gone.png")
    dataset = image_dataset_from_directory(folder)
    (folder / "cat/gone.png").unlink()
    with pytest.raises(FileNotFoundError, match="gone.png"):
        dataset[0]
