"""What waits, and what is kept, while a stream is far behind the host."""

import gc
import statistics
import threading
import tracemalloc

import pytest

import storage_core as sc
from tests.memory.stalling import StallingDevice, count_calls
from tests.support.parts import need_device

KIB, MIB = 2**10, 2**20


@pytest.fixture
def device(install_backend):
    device = StallingDevice(install_backend)
    sc.synchronize(device.name)
    yield device
    device.resume()
    sc.synchronize(device.name)
    sc.empty_cache(device.name)


def make_and_drop_growing_zeros(device):
    device.moves_bytes = False
    for step in range(40):
        sc.zeros(int(8 * MIB * 1.04**step), "uint8", device.name)


def test_reserved_stays_within_three_times_the_peak_behind_a_busy_stream(device):
    threading.Timer(0.5, device.stall(patience=10).end).start()
    make_and_drop_growing_zeros(device)
    assert device.most_reserved / sc.memory_stats(device.name).peak_bytes <= 3


def test_allocation_gives_up_waiting_for_a_stream_that_stands_still(device):
    # A second's wait for each allocation, and not just once, would outlast this.
    stall = device.stall(patience=10)
    timer = threading.Timer(10, stall.end)
    timer.start()
    make_and_drop_growing_zeros(device)
    timer.cancel()
    assert not stall.done()


def test_at_the_limit_an_idle_block_is_freed_before_a_busy_one_is_awaited(device):
    sc.set_limit(device.name, MIB)
    idle, busy = (sc.empty(size, "uint8", device.name) for size in (768 * KIB, 4 * KIB))
    stall = device.stall()
    busy.fill(1)
    del busy, idle
    storage = sc.empty(512 * KIB, "uint8", device.name)
    assert not stall.was_waited_for
    assert device.reserved == storage.nbytes + 4 * KIB


@pytest.mark.parametrize("busy_pages", [20, 200])
def test_a_page_between_busy_pages_is_read_without_waiting(device, busy_pages):
    storage = sc.zeros(2 * busy_pages * 64, "uint8", device.name)
    pages = [storage[start : start + 64] for start in range(0, len(storage), 64)]
    sc.synchronize(device.name)
    with sc.stream(device.name) as side:
        stall = device.stall(side)
        for page in pages[::2]:
            page.fill(1)
    assert {page.tobytes() for page in pages[1::2]} == {bytes(64)}
    assert not stall.was_waited_for
    assert {page.tobytes() for page in pages[::2]} == {b"\1" * 64}


def test_a_pinned_slot_uploads_in_place_while_another_slot_has_an_array(device):
    ring = sc.full(2 * KIB, 1, "uint8", pinned_for=device.name)
    array, stall = ring[:KIB].numpy(), device.stall()
    resident = ring[KIB:].to(device.name, non_blocking=True)
    assert device.last_upload == array.ctypes.data + KIB, "the upload was staged"
    array[:] = 2
    assert not stall.was_waited_for
    assert resident.tobytes() == b"\1" * KIB


@pytest.mark.parametrize("reach", ["one shared byte", "the buffer of native()"])
def test_an_array_that_reaches_the_slot_cannot_change_its_upload(device, reach):
    ring = sc.full(2 * KIB, 1, "uint8", pinned_for=device.name)
    if reach == "one shared byte":
        array = ring[: KIB + 1].numpy()
    else:
        with ring[:KIB].native(write=True) as view:
            array = view.buffer
    device.stall()
    resident = ring[KIB:].to(device.name, non_blocking=True)
    array[:] = 2
    assert resident.tobytes() == b"\1" * KIB


def upload_new_pinned(target):
    source = sc.empty(target.nbytes, "uint8", pinned_for=target.device)
    target.copy_from(source, non_blocking=True)


def test_an_upload_costs_the_same_however_many_are_pending(device):
    device.moves_bytes = False
    target = sc.empty(MIB, "uint8", device.name)
    device.stall()
    costs = [count_calls(lambda: upload_new_pinned(target)) for _ in range(400)]
    # Both samples lie beyond 64 MiB, which is what the cache of pinned memory may always keep.
    assert statistics.median(costs[-50:]) <= 1.25 * statistics.median(costs[80:130])


@pytest.mark.parametrize("source", ["one pinned storage", "a new one each time"])
def test_uploads_that_have_finished_leave_nothing_behind(device, source):
    device.moves_bytes = False
    target = sc.empty(512, "uint8", device.name)
    pinned = sc.empty(512, "uint8", pinned_for=device.name)

    def pile_up_and_finish(count):
        stall = device.stall()
        for _ in range(count):
            if source == "one pinned storage":
                target.copy_from(pinned, non_blocking=True)
            else:
                upload_new_pinned(target)
        stall.end()
        sc.synchronize(device.name)
        sc.empty_cache(device.name)

    pile_up_and_finish(10)
    gc.collect()
    tracemalloc.start()
    try:
        pile_up_and_finish(2000)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(device.events) <= 2
    # Hash tables that once held every block may keep their size.
    assert kept / 2000 < 300


def test_finished_opencl_uploads_are_let_go_though_nobody_synchronizes():
    device = need_device("opencl:0")
    target, pinned = sc.empty(512, "uint8", device), sc.zeros(512, "uint8", pinned_for=device)
    with target.native(write=False) as view:
        queue = view.stream

    def upload(batches):
        for _ in range(batches):
            for _ in range(50):
                target.copy_from(pinned, non_blocking=True)
            queue.finish()  # The driver's own call, of which neither core nor plugin hears.

    upload(1)
    tracemalloc.start()
    try:
        upload(60)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        sc.synchronize(device)
    assert kept / 3000 < 50
