"""Sizes as users write and read them, and those too large for 32 bits."""

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.sizes import format_bytes, parse_bytes
from storage_core._device.registry import open_device
from tests.support.parts import need_device


@pytest.mark.parametrize(
    ("amount", "nbytes"),
    [
        (0, 0),
        (np.int64(4096), 4096),
        ("4096", 4096),
        ("12 B", 12),
        ("2GiB", 2 * 2**30),
        ("500 MB", 500_000_000),
        (" 1.5 kib ", 1536),
        ("0.1GB", 100_000_000),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_an_amount_is_read_exactly(amount, nbytes):
    assert parse_bytes(amount, "The limit") == nbytes


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536, "1.5 KiB"),
        (800 * 2**20, "800 MiB"),
        (2**64, "16 EiB"),
        (2**5000, "about 2**5000 B"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_amount_is_written_in_the_largest_unit_that_it_fills(nbytes, text):
    assert format_bytes(nbytes) == text


@pytest.mark.parametrize("count", [2.0, "2", None, True, (2.0,), np.float32(2)])
def test_a_size_is_an_integer(count):
    for attempt in (sc.empty, sc.zeros, lambda count: sc.zeros(4).slice(0, count)):
        with pytest.raises(sc.InvalidArgumentError):
            attempt(count)


def test_numpy_integers_do_not_wrap_around():
    assert sc.empty(np.uint8(200), "float64").nbytes == 1600
    assert sc.empty(300).slice(np.uint8(200), np.uint8(100)).offset == 200
    with pytest.raises(sc.OutOfBoundsError):
        sc.empty(4).slice(np.uint64(2**64 - 1), np.uint64(2))
    with pytest.raises(sc.OutOfMemoryError):
        sc.empty(np.int64(2**62), "float32")


@pytest.mark.parametrize("device", ["cpu", "opencl:0", "wgpu:0"])
def test_the_bytes_beyond_four_gibibytes_are_their_own(device):
    size = 2**32 + 16
    if size > (open_device(sc.Device(need_device(device))).info.max_allocation or size):
        with pytest.raises(sc.OutOfMemoryError, match="largest allocation"):
            sc.empty(size, "uint8", device)
        return
    # Only the two ends are touched, so this takes address space and next to no memory.
    storage = sc.empty(size, "uint8", device)
    head, tail = storage[:16], storage[-16:]
    head.fill(9)
    tail.fill(0)
    storage[-4:].copy_from([1, 2, 3, 4])
    assert (len(storage), tail.offset) == (size, 2**32)
    assert storage[-4:].tolist() == storage[-4:].clone().tolist() == [1, 2, 3, 4]
    assert sc.astensor(tail)[::-1].clone().tobytes() == bytes([4, 3, 2, 1] + [0] * 12)
    tail.view("float32").fill(1.5)
    assert tail.view("float32").to(dtype="float16").tolist() == [1.5] * 4
    assert head.tolist() == [9] * 16
    del storage, head, tail
    sc.empty_cache(device)
    sc.reset_peak(device)
