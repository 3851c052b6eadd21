"""Offsets that do not fit in 32 bits. PoCL commits only the pages that a test touches."""

import numpy as np
import pytest

import storage_core as sc

FAR = 2**32


@pytest.fixture
def huge(device):
    """Give 4 GiB and 16 bytes, with zeros at the end and where a wrapped offset would land."""
    (native,) = sc.runtime(device).devices
    if native.max_mem_alloc_size < FAR + 16:
        pytest.skip(f"{device} allocates at most {native.max_mem_alloc_size} bytes")
    storage = sc.empty(FAR + 16, "uint8", device)
    storage[:16].fill(0)
    storage[FAR:].fill(0)
    return storage


def test_bytes_beyond_4_gib_are_written_filled_copied_and_read(huge, peer):
    huge[-4:].copy_from(b"\1\2\3\4")
    huge[-6:-4].fill(9)
    huge[FAR : FAR + 6].copy_from(huge[-6:])
    expected = [9, 9, 1, 2, 3, 4, 0, 0, 0, 0, 9, 9, 1, 2, 3, 4]
    assert huge[FAR:].tolist() == huge[FAR:].to(peer).tolist() == expected
    assert huge[:16].tolist() == [0] * 16


def test_kernels_reach_beyond_4_gib(huge):
    floats = huge[FAR:].view("float32")
    floats.copy_from([1, 2, 3, 4])
    assert floats.to(dtype="float16").tolist() == [1, 2, 3, 4]

    ends = sc.Tensor(huge, (2, 4), (FAR, 1))[::-1].contiguous()
    assert ends.tobytes() == np.array([1, 0], "float32").tobytes()
