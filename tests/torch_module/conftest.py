import gc

import pytest

import storage_core as sc


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def limit():
    """Give a function that leaves so many bytes on cpu for what the test goes on to load."""
    gc.collect()
    before = sc.memory_stats("cpu").allocated_bytes

    def set_limit(nbytes):
        sc.set_limit("cpu", before + nbytes, spill=True)
        sc.reset_peak("cpu")

    yield set_limit
    sc.set_limit("cpu", None)
