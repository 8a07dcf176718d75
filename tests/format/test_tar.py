import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcap.format.shard import tar


@given(st.text("abcxyz0189._-", min_size=1, max_size=230), st.binary(max_size=1500))
def test_tarfile_reads_a_member_of_any_name_and_size(member, content):
    name = f"validation-00000-000000000.{member}"
    written = tar.member_header(name, len(content)) + content + tar.padding(len(content))
    with tarfile.open(fileobj=io.BytesIO(written + tar.END_OF_ARCHIVE)) as archive:
        assert [(info.name, archive.extractfile(info).read()) for info in archive] == [(name, content)]
    assert tar.stored_bytes(member, len(content)) == len(written)


@pytest.mark.parametrize("size", [8**11 - 1, 8**11])
def test_a_member_may_be_larger_than_ustar_can_say(size):
    with tarfile.open(fileobj=io.BytesIO(tar.member_header("a.npy", size)), mode="r|") as archive:
        assert archive.next().size == size


@pytest.mark.parametrize("dtype", ["<f4", "<f2", "<u2", "i1", "u1", "<i4"])
def test_numpy_reads_our_header(dtype):
    array = np.arange(15).astype(dtype).reshape(5, 3)
    loaded = np.load(io.BytesIO(tar.npy_header(array.dtype, array.shape) + array.tobytes()))
    assert loaded.dtype == array.dtype
    np.testing.assert_array_equal(loaded, array)
