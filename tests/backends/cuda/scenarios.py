"""Programs that go wrong if some wait is missing. test_waits.py removes the waits one by one.

Each puts slow work in front of ours, so that whatever does not wait gets ahead. To see that a call
was complete on return, they look at its memory by address, behind the library's back.
"""

import contextlib
import ctypes
import functools
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import storage_core as sc
from storage_core._copy.staging import CHUNK_BYTES, MOST_CHUNKS
from storage_core._device.plain import PlainBackend
from storage_core._interop import capsules
from tests.backends.cuda import foreign
from tests.support import plugins
from tests.support.cuda_simulator import ON_GPU, need_simulator
from tests.testing.right import QueuedBackend

N, MIB = 1024, 2**20
OLD, NEW = 1, 7

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def resident(value, nbytes=N):
    storage = sc.full(nbytes, value, "uint8", "cuda")
    sc.synchronize("cuda")
    return storage


def pinned(value):
    return sc.full(N, value, "uint8", pinned_for="cuda")


def values(storage):
    return set(storage.tolist())


@contextlib.contextmanager
def slow_stream():
    with sc.stream("cuda") as stream:
        foreign.delay(stream.native)
        yield stream


def being_filled():
    """Return device memory that holds OLD until a slow stream has written NEW."""
    storage = resident(OLD)
    with slow_stream():
        storage.fill(NEW)
    return storage


def being_downloaded():
    """Return pinned memory that holds OLD until a slow download has written NEW."""
    source, target = resident(NEW), pinned(OLD)
    with slow_stream():
        target.copy_from(source, non_blocking=True)
    return target


def spy_on(storage):
    """Return a function that reads the byte values of `storage` without waiting for our work."""
    if storage.is_cpu:
        address = storage.numpy().ctypes.data
        return lambda: set(ctypes.string_at(address, N))
    address, stream = foreign.address_of(storage), foreign.new_stream()
    return lambda: foreign.read(address, N, stream)


@functools.cache
def device_of(backend):
    """Open a device of another backend."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        device = f"{plugins.install(backend, Path(folder), monkeypatch)}:0"
        sc.memory_stats(device)
    return device


# Between streams


@scenario
def a_read_follows_a_write():
    assert values(being_filled().clone()) == {NEW}


@scenario
def a_write_follows_a_read():
    storage = resident(OLD)
    with slow_stream():
        clone = storage.clone()
    storage.fill(NEW)
    assert (values(storage), values(clone)) == ({NEW}, {OLD})


@scenario
def our_work_follows_a_users_kernel():
    storage = resident(OLD)
    with sc.stream("cuda"), storage.native(write=True) as view:
        foreign.set_slowly(view.buffer, N, NEW, view.stream)
    assert values(storage) == {NEW}


@scenario
def our_work_inside_a_native_block_follows_the_kernel_before_it():
    storage = resident(OLD)
    with storage.native(write=True) as view:
        foreign.set_slowly(view.buffer, N, NEW, view.stream)
        with sc.stream("cuda"):
            assert values(storage) == {NEW}


@scenario
def a_kernel_follows_our_work_inside_its_native_block():
    storage = resident(OLD)
    with storage.native(write=True) as view:
        with slow_stream():
            storage.fill(NEW)
        assert foreign.read(view.buffer, N, view.stream) == {NEW}


@scenario
def a_users_kernel_follows_our_work():
    with being_filled().native(write=False) as view:
        assert foreign.read(view.buffer, N, view.stream) == {NEW}


@scenario
def a_users_write_follows_our_read():
    storage = resident(OLD)
    with slow_stream():
        clone = storage.clone()
    with storage.native(write=True) as view:
        foreign.runtime().memsetAsync(view.buffer, NEW, N, view.stream.ptr)
    assert (values(storage), values(clone)) == ({NEW}, {OLD})


@scenario
def our_write_follows_a_users_read():
    storage, copy = resident(OLD), foreign.Buffer(N)
    with slow_stream() as stream, storage.native(write=False) as view:
        copy.copy_from(view.buffer, view.stream)
    storage.fill(NEW)
    assert (values(storage), foreign.read(copy.address, N, stream.native)) == ({NEW}, {OLD})


@scenario
def a_kernel_follows_our_read_inside_its_native_block():
    storage = resident(OLD)
    with storage.native(write=True) as view:
        with slow_stream():
            clone = storage.clone()
        foreign.runtime().memsetAsync(view.buffer, NEW, N, view.stream.ptr)
    assert (values(storage), values(clone)) == ({NEW}, {OLD})


@scenario
def a_kernel_follows_a_native_block_inside_its_own():
    storage = resident(OLD)
    with storage.native(write=True) as outer:
        with sc.stream("cuda"), storage.native(write=True) as inner:
            foreign.set_slowly(inner.buffer, N, NEW, inner.stream)
        assert foreign.read(outer.buffer, N, outer.stream) == {NEW}


@scenario
def synchronize_waits_for_the_stream_or_the_device():
    for finish in (sc.Stream.synchronize, lambda stream: sc.synchronize(stream.device)):
        storage = resident(OLD)
        look = spy_on(storage)
        with slow_stream() as stream:
            storage.fill(NEW)
        finish(stream)
        assert look() == {NEW}


# With the host


def copy_is_complete_on_return(target, source):
    look = spy_on(target)
    with slow_stream():
        target.copy_from(source)
    assert look() == {NEW}


@scenario
def a_blocking_copy_is_complete_on_return():
    for make in (pinned, lambda value: sc.full(N, value, "uint8")):
        copy_is_complete_on_return(resident(OLD), make(NEW))
        copy_is_complete_on_return(make(OLD), resident(NEW))


@scenario
def the_target_of_a_download_is_read_after_it():
    assert set(being_downloaded().numpy()) == {NEW}


@scenario
def a_download_into_exported_memory_is_complete_on_return():
    source, target = resident(NEW), pinned(OLD)
    array = target.numpy()
    with slow_stream():
        target.copy_from(source, non_blocking=True)
    assert set(array) == {NEW}


def exported_as_the_copy_starts(target, source):
    """Return an array of the pinned end, taken when only another thread could take it."""
    from storage_core_gpu.runtime.memory import CudaHandle

    host, method = (source, "write") if source.is_cpu else (target, "read")
    arrays, copy = [], getattr(CudaHandle, method)

    def export_and_copy(*arguments):
        arrays.append(host.numpy())
        copy(*arguments)

    with slow_stream(), mock.patch.object(CudaHandle, method, export_and_copy):
        target.copy_from(source, non_blocking=True)
    return arrays.pop()


@scenario
def a_copy_ends_if_its_pinned_end_is_exported_as_it_starts():
    assert set(exported_as_the_copy_starts(pinned(OLD), resident(NEW))) == {NEW}
    target = resident(0)
    exported_as_the_copy_starts(target, pinned(OLD))[:] = NEW
    assert values(target) == {OLD}


@scenario
def a_blocking_download_that_raises_leaves_nothing_running():
    simulator, source, array = need_simulator(), resident(NEW), np.full(N, OLD, np.uint8)
    with slow_stream(), simulator.failing(only="eventRecord"), pytest.raises(sc.BackendError):
        sc.asstorage(array).copy_from(source)
    assert set(array) == {NEW}


@scenario
def an_overlapping_host_copy_follows_a_download_into_either_end():
    for window, expected in ((slice(0, 1), [NEW, NEW, OLD]), (slice(2, 3), [OLD, OLD, OLD])):
        source, host = resident(NEW, 1), pinned(OLD)[:3]
        with slow_stream():
            host[window].copy_from(source, non_blocking=True)
        host[1:].copy_from(host[:2])
        assert host.tolist() == expected


@scenario
def a_download_that_failed_is_never_read_as_if_it_had_not():
    simulator, target = need_simulator(), being_downloaded()
    for _ in range(2):
        with simulator.failing(only="eventSynchronize"), pytest.raises(sc.BackendError):
            target.tolist()


@scenario
def a_download_whose_wait_raises_is_not_left_running():
    simulator, source, target = need_simulator(), resident(NEW), pinned(OLD)
    look = spy_on(target)
    with slow_stream():
        target.copy_from(source, non_blocking=True)
    with simulator.failing(only="eventSynchronize"), pytest.raises(sc.BackendError):
        target.tolist()
    assert look() == {NEW}


@scenario
def another_backends_stream_follows_a_download():
    device = device_of(QueuedBackend)
    assert values(being_downloaded().to(device)) == {NEW}


# With other libraries


@scenario
def a_dlpack_consumer_follows_our_work():
    storage, consumer = resident(OLD), foreign.new_stream()
    address = foreign.address_of(storage)
    with slow_stream():
        storage.fill(NEW)
    storage.__dlpack__(stream=consumer.ptr)
    assert foreign.read(address, N, consumer) == {NEW}


@scenario
def the_stream_in_our_array_interface_follows_our_work():
    storage = being_filled()
    address, _ = storage.__cuda_array_interface__["data"]
    assert foreign.read(address, N, foreign.seam.load().Stream.null) == {NEW}


@scenario
def an_import_follows_its_producer():
    for take in (
        lambda buffer, stream: sc.asstorage(foreign.Array(buffer, stream=stream.ptr)),
        lambda buffer, stream: sc.from_native(buffer.address, N, "uint8", "cuda", stream=stream),
    ):
        buffer, producer = foreign.Buffer(N, OLD), foreign.new_stream()
        foreign.set_slowly(buffer.address, N, NEW, producer)
        assert values(take(buffer, producer)) == {NEW}


@scenario
def an_owner_outlives_our_work_on_its_memory():
    buffer = foreign.Buffer(N, OLD)
    owner, storage = (
        weakref.ref(buffer),
        sc.from_native(buffer.address, N, "uint8", "cuda", owner=buffer),
    )
    with slow_stream():
        clone = storage.clone()
    del buffer, storage
    assert owner() is not None
    assert values(clone) == {OLD}


@scenario
def foreign_memory_outlives_our_work_on_it():
    buffer = foreign.Buffer(N, OLD)
    owner, storage = weakref.ref(buffer), sc.asstorage(foreign.Array(buffer))
    with slow_stream():
        clone = storage.clone()
    del buffer, storage
    assert owner()
    assert values(clone) == {OLD}


# Events and spilling


@scenario
def a_stream_follows_an_event_and_so_does_the_host():
    for on_host in (False, True):
        buffer, first, second = foreign.Buffer(N, OLD), sc.stream("cuda"), sc.stream("cuda")
        foreign.set_slowly(buffer.address, N, NEW, first.native)
        event = first.record()
        if on_host:
            event.synchronize()
        else:
            second.wait(event)
        assert foreign.read(buffer.address, N, second.native) == {NEW}


@scenario
def a_device_without_streams_waits_for_an_event_on_the_host():
    buffer, stream = foreign.Buffer(N, OLD), sc.stream("cuda")
    foreign.set_slowly(buffer.address, N, NEW, stream.native)
    sc.current_stream("cpu").wait(stream.record())
    assert foreign.read(buffer.address, N, foreign.new_stream()) == {NEW}


@scenario
def an_event_that_failed_is_never_taken_for_done():
    simulator = need_simulator()
    with slow_stream() as stream:
        event = stream.record()
    for ask in (event.synchronize, event.done):
        with simulator.failing(only="eventSynchronize"), pytest.raises(sc.BackendError):
            ask()


@scenario
def a_spill_follows_our_work_and_later_work_follows_its_return():
    storage = being_filled()
    sc.spill(storage)
    resident(OLD)
    with slow_stream():
        sc.prefetch(storage)
    assert values(storage.clone()) == {NEW}


@scenario
def a_spill_is_complete_on_return():
    storage = resident(NEW)
    with slow_stream():
        sc.spill(storage)
    assert set(storage._view.allocation.residency.backing.host_copy.memory()) == {NEW}


@scenario
def a_spill_follows_the_kernel_of_a_consumer_that_has_let_go():
    storage, consumer = resident(OLD), foreign.new_stream()
    address = foreign.address_of(storage)
    storage.__dlpack__(stream=consumer.ptr)
    foreign.set_slowly(address, N, NEW, consumer)
    sc.spill(storage)
    assert values(storage) == {NEW}


@scenario
def a_consumer_that_asks_for_no_ordering_finds_spilled_memory_back():
    storage = resident(NEW)
    sc.spill(storage)
    sc.empty_cache("cuda")
    with slow_stream():
        capsule = storage.__dlpack__(stream=-1)
    address = capsules.consume(capsule)[0].address
    assert foreign.read(address, N, foreign.new_stream()) == {NEW}


# Blocks that were dropped


@scenario
def a_block_is_not_reused_while_a_read_is_pending():
    storage = resident(OLD)
    address = foreign.address_of(storage)
    with slow_stream():
        clone = storage.clone()
    del storage
    fresh = sc.full(N, NEW, "uint8", "cuda")
    # The values alone cannot tell: work on a block also follows that of its last owner.
    assert ON_GPU or foreign.address_of(fresh) != address
    assert (values(fresh), values(clone)) == ({NEW}, {OLD})


@scenario
def an_exported_block_is_not_reused_under_its_consumers_kernel():
    storage, consumer, copy = resident(OLD), foreign.new_stream(), foreign.Buffer(N)
    address = foreign.address_of(storage)
    assert values(storage) == {OLD}
    storage.__dlpack__(stream=consumer.ptr)
    foreign.delay(consumer)
    copy.copy_from(address, consumer)
    del storage
    assert values(sc.full(N, NEW, "uint8", "cuda")) == {NEW}
    assert foreign.read(copy.address, N, consumer) == {OLD}


@scenario
def exported_blocks_do_not_pile_up():
    sc.reset_peak("cuda")
    size = sc.memory_stats("cuda").allocated_bytes + N
    for _ in range(40):
        sc.empty(size, "uint8", "cuda").__dlpack__()
    stats = sc.memory_stats("cuda")
    assert stats.cached_bytes <= 12 * stats.peak_bytes  # That many share a wait.
    sc.empty_cache("cuda")


@scenario
def exported_pinned_memory_is_not_reused_under_its_consumers_upload():
    consumer = foreign.new_stream()
    foreign.delay(consumer)
    copy = foreign.upload_like_torch(pinned(OLD).numpy(), consumer)
    pinned(NEW)
    assert foreign.read(copy.address, N, consumer) == {OLD}


@scenario
def empty_cache_frees_a_block_after_its_work():
    being_filled()
    sc.empty_cache("cuda")
    assert sc.memory_stats("cuda").cached_bytes == 0


def busy_block_stays_cached(size):
    need_simulator()  # On a GPU the work may have ended by the time we look.
    with slow_stream():
        sc.empty(size, "uint8", "cuda")[:N].fill(NEW)
    sc.reset_peak("cuda")
    assert sc.memory_stats("cuda").cached_bytes >= size


@scenario
def a_cache_beyond_its_bound_keeps_a_block_that_has_work():
    busy_block_stays_cached(sc.memory_stats("cuda").allocated_bytes + N)


# The slower ones


@scenario
def a_copy_with_another_backend_is_complete_on_return():
    near = sc.full(N, NEW, "uint8", device_of(PlainBackend))
    copy_is_complete_on_return(resident(OLD), near)
    near.fill(OLD)
    source = resident(NEW)
    with near.native(write=False) as view:
        memory = view.buffer
    with slow_stream():
        near.copy_from(source)
    assert set(bytes(memory)[:N]) == {NEW}


@scenario
def a_staged_upload_is_complete_on_return():
    source, stream = np.full(N, NEW, np.uint8), foreign.new_stream()
    sc.asstorage(source - 1, device="cuda", pinned=True)  # Pinning a slot may wait for the device.
    with slow_stream():
        storage = sc.asstorage(source, device="cuda", pinned=True)
        assert foreign.read(foreign.address_of(storage), N, stream) == {NEW}


@scenario
def staging_stays_bounded_while_uploads_outrun_the_device():
    source, target = np.empty(CHUNK_BYTES, np.uint8), resident(OLD, CHUNK_BYTES)
    before = sc.memory_stats("cuda").pinned_bytes
    with slow_stream():
        for value in range(MOST_CHUNKS + 2):
            source[:] = value
            target.copy_from(source, non_blocking=True)
    assert sc.memory_stats("cuda").pinned_bytes - before <= 64 * MIB
    assert values(target[:N]) == {MOST_CHUNKS + 1}


@scenario
def a_block_too_large_to_cache_is_kept_while_it_has_work():
    busy_block_stays_cached(foreign.runtime().getDeviceProperties(0)["totalGlobalMem"] // 7)
