"""Memory passes to and from PyOpenCL with no copy."""

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_kernels, need_module

cl = need_module("pyopencl")
cl_array = need_module("pyopencl.array")
cl_tools = need_module("pyopencl.tools")

VALUES = np.arange(1024, dtype=np.float32)


@pytest.fixture
def queue(device):
    return cl.CommandQueue(sc.runtime(device))


def adopt(array, device):
    return sc.from_native(
        array.base_data,
        array.size,
        array.dtype,
        device,
        byte_offset=array.offset,
        stream=array.queue,
    )


def buffer_of(values, device, access=cl.mem_flags.READ_WRITE):
    return cl.Buffer(sc.runtime(device), access | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)


@pytest.mark.parametrize("pooled", [False, True], ids=["plain", "pooled"])
def test_an_adopted_array_shares_its_memory(device, peer, queue, pooled):
    allocator = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue)) if pooled else None
    array = cl_array.to_device(queue, VALUES, allocator=allocator)
    uploaded = sc.memory_stats(device).uploaded_bytes
    storage = adopt(array[3:7], device)
    assert sc.memory_stats(device).uploaded_bytes == uploaded
    assert storage.to(peer).tolist() == storage.to(dtype="float16").tolist() == [3, 4, 5, 6]

    storage.fill(-1)
    sc.synchronize(device)
    assert array.get()[2:8].tolist() == [2, -1, -1, -1, -1, 7]


def test_a_pooled_block_returns_to_its_pool_only_when_the_storage_is_dropped(device, queue):
    pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue))
    storage = adopt(cl_array.to_device(queue, VALUES, allocator=pool), device)
    assert storage.tolist() == VALUES.tolist()
    assert pool.active_blocks == 1
    del storage
    sc.synchronize(device)
    assert pool.active_blocks == 0


def test_an_adopted_buffer_is_never_freed(device, queue):
    array = cl_array.to_device(queue, VALUES)
    adopt(array, device)
    sc.empty_cache(device)
    assert (array.get() == VALUES).all()


def test_use_of_an_adopted_array_waits_for_its_queue(device, queue, hold):
    array = cl_array.to_device(queue, VALUES)
    gate = hold(sc.stream(device, native=queue))
    cl.enqueue_fill_buffer(queue, array.data, np.float32(7), 0, array.nbytes)
    storage = adopt(array, device)
    assert gate.is_shut
    gate.open_soon()
    assert set(storage.tolist()) == {7}


def test_pyopencl_computes_in_place_on_a_slice(device):
    need_kernels(device)
    storage = sc.asstorage(VALUES, device=device)
    with storage[3:7].native(write=True) as v:
        array = cl_array.Array(v.stream, 4, np.float32, data=v.buffer, offset=v.byte_offset)
        array *= np.float32(10)
    assert storage[2:8].tolist() == [2, 30, 40, 50, 60, 7]


@pytest.mark.parametrize("forward", [True, False])
def test_overlapping_sub_buffers_copy_as_through_a_temporary(device, forward):
    parent = buffer_of(VALUES, device)
    step = parent.context.devices[0].mem_base_addr_align // 32  # From bits to elements.
    count = len(VALUES) - step
    low, high = (
        sc.from_native(parent.get_sub_region(4 * start, 4 * count), count, "float32", device)
        for start in (0, step)
    )
    if forward:
        high.copy_from(low)
        assert high.tolist() == VALUES[:count].tolist()
    else:
        low.copy_from(high)
        assert low.tolist() == VALUES[step:].tolist()


def test_no_kernel_reads_a_write_only_buffer(device):
    buffer = buffer_of(VALUES, device, cl.mem_flags.WRITE_ONLY)
    downloaded = sc.memory_stats(device).downloaded_bytes
    converted = sc.from_native(buffer, 4, "float32", device).to(dtype="float16")
    assert sc.memory_stats(device).downloaded_bytes == downloaded + 16
    assert converted.tolist() == [0, 1, 2, 3]


def test_a_buffer_of_another_device_is_refused(device, peer):
    with pytest.raises(sc.StorageError, match="another device"):
        sc.from_native(buffer_of(VALUES, peer), 4, "float32", device)


def test_a_queue_of_another_device_is_refused(device, peer):
    queue = cl.CommandQueue(sc.runtime(peer))
    with pytest.raises(sc.StorageError, match="another device"):
        sc.from_native(buffer_of(VALUES, device), 4, "float32", device, stream=queue)


def test_a_buffer_that_is_too_small_is_refused(device):
    with pytest.raises(sc.OutOfBoundsError, match="4096 bytes"):
        sc.from_native(buffer_of(VALUES, device), 1024, "float32", device, byte_offset=4)


def test_an_array_is_refused_with_the_name_of_its_buffer(device, queue):
    with pytest.raises(sc.StorageError, match="base_data"):
        sc.from_native(cl_array.to_device(queue, VALUES), 4, "float32", device)
