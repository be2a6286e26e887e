import warnings

import pytest
from sklearn.exceptions import InconsistentVersionWarning


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _on_any_machine():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        warnings.filterwarnings("ignore", ".*is emulated")  # bfloat16, on some CPUs.
        yield
