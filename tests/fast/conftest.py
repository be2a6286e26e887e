import pytest

from tests.fast.compiled.compiling import Compilations


@pytest.fixture
def compilations(monkeypatch):
    return Compilations(monkeypatch)
