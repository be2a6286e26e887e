import io

import h5py
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kerastorch._saving import container
from kerastorch._saving.draft import Draft

pytestmark = pytest.mark.cpu_only


@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(1, 9_000)), min_size=1))
def test_a_draft_holds_what_a_file_would(writes):
    draft, reference, copied = Draft(), io.BytesIO(), io.BytesIO()
    for value, (offset, size) in enumerate(writes):
        for file in (draft, reference):
            file.seek(offset)
            file.write(bytes((value + index) % 251 for index in range(size)))
    size = draft.seek(0, io.SEEK_END)
    draft.seek(1)
    assert draft.read(size - 1) == reference.getvalue()[1:]
    draft.copy_to(copied)
    assert copied.getvalue() == reference.getvalue()


def test_a_directory_too_large_for_hdf5s_cache_is_written_whole(tmp_path):
    tensors = {f"weights/{index}": torch.tensor([index]) for index in range(20_000)}
    container.write(tmp_path / "many.h5", {}, tensors, {})
    with h5py.File(tmp_path / "many.h5") as file:
        assert len(file["weights"]) == 20_000
        assert [file[f"weights/{index}"][0] for index in (0, 777, 19_999)] == [0, 777, 19_999]
