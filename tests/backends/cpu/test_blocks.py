"""Where a block's memory comes from, and when it goes back."""

import gc
import re
import sys
import weakref
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

from storage_core.backend import Adoption, HostMemory, Streams
from tests.backends.cpu.blocks import MIB, as_array

SMAPS = Path("/proc/self/smaps")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")

needs_smaps = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.fixture
def adoption(backend):
    return backend.capability(0, Adoption)


def mapping_flags(address):
    """Return the kernel's flags for the mapping around `address`, or None if there is none."""
    mapping = re.compile(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", re.MULTILINE | re.DOTALL)
    for start, end, flags in mapping.findall(SMAPS.read_text()):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    return None


def test_the_entry_point_names_the_backend(backend):
    (entry,) = entry_points(group="storage_core.backends", name="cpu")
    assert entry.load() is type(backend)


def test_a_capability_that_the_host_lacks_is_none(backend):
    assert backend.capability(0, Streams) is None


@pytest.mark.parametrize("nbytes", [1, 65, 4097, 2 * MIB - 1, 2 * MIB, 5 * MIB + 1])
def test_blocks_are_aligned_and_viewed_whole(backend, adoption, nbytes):
    block = backend.allocate(0, nbytes)
    contents = np.asarray(backend.capability(0, HostMemory).view(block))
    contents[:] = 1
    assert (block.nbytes, contents.shape, contents.dtype) == (nbytes, (nbytes,), np.uint8)
    assert adoption.locate(block) == (None, contents.ctypes.data)
    assert contents.ctypes.data % 64 == 0


@needs_smaps
@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="needs transparent huge pages")
def test_large_blocks_ask_for_huge_pages(backend):
    block = backend.allocate(0, 5 * MIB + 1)
    assert block.address % (2 * MIB) == 0
    assert "hg" in mapping_flags(block.address)


@pytest.mark.parametrize("nbytes", [2**62, 2**63 - 1, 2**70])
def test_an_impossible_size_is_a_memory_error(backend, nbytes):
    with pytest.raises(MemoryError, match=str(nbytes)):
        backend.allocate(0, nbytes)


@needs_smaps
def test_memory_goes_back_when_freed_or_dropped(backend):
    freed, dropped = backend.allocate(0, 64 * MIB), backend.allocate(0, 64 * MIB)
    addresses = [freed.address, dropped.address]
    assert all(map(mapping_flags, addresses))
    freed.free()
    del dropped
    assert not any(map(mapping_flags, addresses))


@needs_smaps
def test_a_view_delays_the_free_until_it_ends(backend):
    block = backend.allocate(0, 64 * MIB)
    address, contents = block.address, as_array(block)
    block.free()
    assert mapping_flags(address)
    del contents
    assert not mapping_flags(address)


def test_a_freed_block_refuses_work(backend):
    block = backend.allocate(0, 8)
    block.free()
    with pytest.raises(BufferError, match="freed"):
        block.write(0, memoryview(b"late"), None)


@pytest.mark.parametrize(("offset", "nbytes"), [(-1, 4), (5, 4), (0, -1), (2**62, 2**62)])
def test_a_range_outside_the_block_is_refused(backend, fill, convert, offset, nbytes):
    small, large = backend.allocate(0, 8), backend.allocate(0, 64)
    for call in [
        lambda: small.copy_from(offset, large, 0, nbytes, None),
        lambda: large.copy_from(0, small, offset, nbytes, None),
        lambda: fill(small, offset, nbytes, b"x", None),
        lambda: convert(small, offset, "float16", large, 0, "float32", nbytes, None),
        lambda: convert(large, 0, "float32", small, offset, "float16", nbytes, None),
    ]:
        with pytest.raises(IndexError):
            call()


def test_adoption_shares_the_first_bytes_at_any_address(adoption):
    array = np.zeros(9, np.uint8)
    block = adoption.adopt(memoryview(array)[1:], 4)
    block.write(1, memoryview(b"abc"), None)
    assert array.tobytes() == b"\0\0abc\0\0\0\0"
    assert adoption.locate(block) == (None, array.ctypes.data + 1)
    assert block.nbytes == 4


def test_read_only_memory_is_read_but_never_written(backend, adoption, fill):
    block, other = adoption.adopt(memoryview(b"text"), 4), backend.allocate(0, 4)
    other.copy_from(0, block, 0, 4, None)
    assert bytes(other.native) == b"text"
    assert block.native.readonly
    with pytest.raises(BufferError):
        fill(block, 0, 4, b"x", None)


@pytest.mark.parametrize(
    ("buffer", "error"),
    [
        (12345, TypeError),
        (memoryview(bytes(16))[::2], ValueError),
        (memoryview(b"abc"), IndexError),
    ],
)
def test_an_unfit_buffer_is_not_adopted(adoption, buffer, error):
    with pytest.raises(error):
        adoption.adopt(buffer, 4)


def test_adopted_memory_lives_exactly_as_long_as_its_block(adoption):
    array = np.zeros(8, np.uint8)
    alive = weakref.ref(array)
    with memoryview(array) as view:
        block = adoption.adopt(view, 8)
    del array
    assert alive() is not None
    del block
    assert alive() is None


def test_a_cycle_through_adopted_memory_is_collected(adoption):
    class Owner(bytearray):
        pass

    owner = Owner(8)
    owner.block = adoption.adopt(memoryview(owner), 8)
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None
