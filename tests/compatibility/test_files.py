"""Files that the release saved still load."""

import pytest

import storage_core as sc
from tests.compatibility import originals
from tests.compatibility.unpickling import SAMPLES


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_file_loads_bit_for_bit_in_every_dtype(mmap):
    def facts(tensors):
        return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()}

    loaded = sc.load(SAMPLES / "every_dtype.safetensors", mmap=mmap)
    assert facts(loaded) == facts(originals.arrays())


def test_a_saved_file_without_tensors_loads():
    assert sc.load(SAMPLES / "nothing.safetensors") == {}
