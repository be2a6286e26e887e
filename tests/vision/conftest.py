import pytest
from PIL import Image


@pytest.fixture
def write(tmp_path):
    """Write small grey images under tmp_path, and return that folder."""

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.linear_gradient("L").rotate(90).resize((6, 4)).save(tmp_path / name, "PNG")
        return tmp_path

    return write
