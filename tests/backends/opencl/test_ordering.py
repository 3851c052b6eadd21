"""No call observes a half-finished copy: shown on the real runtime, by holding its work back."""

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_module
from tests.support.processes import run_python

cl = need_module("pyopencl")

N = 1024
OLD = np.arange(1, N + 1, dtype=np.int32)


@pytest.fixture
def a(device):
    return sc.stream(device)


@pytest.fixture
def b(device):
    return sc.stream(device)


def resident(values, device):
    storage = sc.asstorage(values, device=device)
    sc.synchronize(device)
    return storage


def pinned(values, device):
    storage = sc.empty(len(values), values.dtype, pinned_for=device)
    storage.copy_from(values)
    assert storage.is_pinned
    return storage


def holds(storage, values):
    return bool((storage.to_numpy() == values).all())


def test_a_finalizer_may_use_a_device_during_a_copy_from_another(device, peer):
    """The collector runs on any thread that makes an object, as the one that relays a copy does."""
    run_python("""
        import faulthandler, gc, time
        import pyopencl as cl
        import storage_core as sc

        faulthandler.dump_traceback_later(60, exit=True)
        source, target = sc.zeros(1024, "int32", "opencl:0"), sc.zeros(1024, "int32", "opencl:1")
        other, seen = sc.full(4, 7, "int32", "opencl:1"), []

        class Garbage:
            def __del__(self):
                seen.append(other.to("opencl:0").tolist())

        for value in range(10):
            gate = cl.UserEvent(sc.runtime("opencl:0"))
            cl.enqueue_barrier(sc.current_stream("opencl:0").native, wait_for=[gate])
            source.fill(value)
            target.copy_from(source, non_blocking=True)
            gc.disable()
            garbage = Garbage()
            garbage.itself = garbage
            del garbage
            gc.set_threshold(1)
            gate.set_status(0)
            gc.enable()
            time.sleep(0.05)
            gc.set_threshold(700)
            gc.collect()
            assert set(target.tolist()) == {value}
        while len(seen) < 10:
            gc.collect()
        assert seen == [[7] * 4] * 10
    """)


class TestBetweenStreams:
    def test_a_dropped_block_is_not_reused_while_a_read_is_pending(self, device, a, b, hold):
        source, target = resident(OLD, device), resident(OLD * 0, device)
        sc.empty_cache(device)
        gate = hold(a)
        with a:
            target.copy_from(source)
        del source
        with b:
            successor = sc.full(N, -1, "int32", device)
        gate.open_soon()
        assert holds(successor, -1)
        assert holds(target, OLD)

    def test_a_new_storage_does_not_wait_for_a_dropped_blocks_stream(self, device, a, b, hold):
        source, target = resident(OLD, device), resident(OLD * 0, device)
        sc.empty_cache(device)
        gate = hold(a)
        with a:
            target.copy_from(source)
        del source
        with b:
            assert holds(sc.full(N, -1, "int32", device), -1)
        assert gate.is_shut

    def test_a_read_waits_for_a_write(self, device, a, b, hold):
        storage = resident(OLD, device)
        gate = hold(a)
        with a:
            storage.fill(7)
        with b:
            clone = storage.clone()
            assert gate.is_shut
            gate.open_soon()
            assert holds(clone, 7)

    def test_a_write_waits_for_a_read(self, device, a, b, hold):
        storage = resident(OLD, device)
        gate = hold(a)
        with a:
            clone = storage.clone()
        with b:
            storage.fill(7)
        assert gate.is_shut
        gate.open_soon()
        assert holds(clone, OLD)

    def test_a_write_waits_for_a_write(self, device, a, b, hold):
        storage = resident(OLD, device)
        gate = hold(a)
        with a:
            storage.fill(7)
        with b:
            storage.fill(8)
        gate.open_soon()
        sc.synchronize(device)
        assert holds(storage, 8)

    def test_unrelated_work_passes_a_held_stream(self, device, a, b, hold):
        first, second = resident(OLD, device), resident(OLD, device)
        gate = hold(a)
        with a:
            first.fill(7)
        with b:
            second.fill(8)
            assert holds(second, 8)
        assert gate.is_shut

    def test_a_users_work_inside_native_is_ordered_with_ours(self, device, a, b, hold):
        storage = resident(OLD, device)
        gate = hold(a)
        with a, storage.native(write=True) as v:
            assert v.stream == a.native
            cl.enqueue_fill_buffer(v.stream, v.buffer, np.int32(7), v.byte_offset, v.nbytes)
        assert gate.is_shut
        gate.open_soon()
        with b:
            assert holds(storage, 7)


class TestUsersQueues:
    def test_a_device_copy_runs_on_the_current_stream(self, device, hold):
        source, target = resident(OLD, device), resident(OLD * 0, device)
        with target.native(write=False) as v:
            buffer, onlooker = v.buffer, cl.CommandQueue(v.stream.context)

        def peek():
            seen = np.empty_like(OLD)
            cl.enqueue_copy(onlooker, seen, buffer)
            return seen

        stream = sc.stream(device, native=cl.CommandQueue(sc.runtime(device)))
        gate = hold(stream)
        with stream:
            target.copy_from(source)
        assert holds(source, OLD)  # The default stream has drained.
        assert not peek().any()
        gate.open()
        stream.native.finish()
        assert (peek() == OLD).all()

    def test_synchronize_covers_a_wrapped_queue(self, device, hold):
        gate = hold(sc.stream(device, native=cl.CommandQueue(sc.runtime(device))))
        gate.open_soon()
        sc.synchronize(device)
        assert not gate.is_shut

    def test_a_queue_of_another_device_is_refused(self, device, peer):
        with pytest.raises(sc.StorageError, match="another device"):
            sc.stream(device, native=cl.CommandQueue(sc.runtime(peer)))

    def test_an_out_of_order_queue_is_refused(self, device):
        unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        with pytest.raises(sc.StorageError, match="out of order"):
            sc.stream(device, native=cl.CommandQueue(sc.runtime(device), properties=unordered))

    def test_what_is_not_a_queue_is_refused(self, device):
        with pytest.raises(sc.StorageError, match="CommandQueue, not Context"):
            sc.stream(device, native=sc.runtime(device))

    def test_a_stream_does_not_capture_the_work_of_another_device(self, peer, a, hold):
        gate = hold(a)
        with a:
            assert holds(sc.full(N, 7, "int32", peer), 7)
        assert gate.is_shut


class TestNonBlocking:
    def test_a_pinned_upload_returns_at_once(self, device, a, hold):
        source = pinned(OLD, device)
        gate = hold(a)
        with a:
            target = source.to(device, non_blocking=True)
        assert gate.is_shut
        gate.open_soon()
        assert holds(target, OLD)

    def test_an_ndarray_may_be_overwritten_and_dropped_after_its_upload(self, device, a, hold):
        source, target = OLD.copy(), resident(OLD * 0, device)
        hold(a).open_soon()
        with a:
            target.copy_from(source, non_blocking=True)
        source[:] = -1
        del source
        assert holds(target, OLD)

    def test_a_pinned_source_may_be_overwritten_through_an_earlier_array(self, device, a, hold):
        source = pinned(OLD, device)
        array = source.numpy()
        hold(a).open_soon()
        with a:
            target = source.to(device, non_blocking=True)
        array[:] = -1
        assert holds(target, OLD)

    def test_a_pinned_upload_returns_at_once_despite_an_earlier_array(self, device, a, hold):
        source = pinned(OLD, device)
        array = source.numpy()
        gate = hold(a)
        with a:
            target = source.to(device, non_blocking=True)
        assert gate.is_shut
        array[:] = -1
        gate.open_soon()
        assert holds(target, OLD)

    @pytest.mark.parametrize(
        "overwrite",
        [lambda source: source.fill(-1), lambda source: source.numpy().fill(-1)],
        ids=["fill", "numpy"],
    )
    def test_overwriting_a_pinned_source_waits_for_its_upload(self, device, a, hold, overwrite):
        source = pinned(OLD, device)
        gate = hold(a)
        with a:
            target = source.to(device, non_blocking=True)
        gate.open_soon()
        overwrite(source)
        assert holds(target, OLD)

    def test_a_dropped_pinned_source_is_not_reused_during_its_upload(self, device, a, hold):
        sc.empty_cache()
        gate = hold(a)
        with a:
            target = pinned(OLD, device).to(device, non_blocking=True)
        gate.open_soon()
        pinned(-OLD, device)
        assert holds(target, OLD)

    @pytest.mark.parametrize("read", ["numpy", "to_numpy", "tolist"])
    def test_reading_the_target_of_a_download_waits(self, device, a, hold, read):
        source, target = resident(OLD, device), pinned(OLD * 0, device)
        gate = hold(a)
        with a:
            target.copy_from(source, non_blocking=True)
        assert gate.is_shut
        gate.open_soon()
        assert list(getattr(target, read)()) == list(OLD)

    def test_a_download_into_pageable_memory_is_complete_on_return(self, device, a, hold):
        source, array = resident(OLD, device), OLD * 0
        hold(a).open_soon()
        with a:
            sc.asstorage(array).copy_from(source, non_blocking=True)
        assert (array == OLD).all()

    def test_an_upload_waits_for_another_devices_download(self, device, peer, a, hold):
        source, middle = resident(OLD, device), pinned(OLD * 0, device)
        gate = hold(a)
        with a:
            middle.copy_from(source, non_blocking=True)
        gate.open_soon()
        assert holds(middle.to(peer, non_blocking=True), OLD)


class TestPeerCopies:
    def test_only_the_window_moves_and_not_through_the_host(self, device, peer):
        source, target = resident(OLD, device), resident(OLD * 0, peer)
        before = sc.memory_stats(device).downloaded_bytes, sc.memory_stats(peer).uploaded_bytes
        target[1:4].copy_from(source[5:8])
        after = sc.memory_stats(device).downloaded_bytes, sc.memory_stats(peer).uploaded_bytes
        assert after == before
        assert target[:5].tolist() == [0, 6, 7, 8, 0]

    def test_the_copy_waits_for_its_source_but_the_caller_does_not(self, device, peer, a, hold):
        source = resident(OLD, device)
        gate = hold(a)
        with a:
            source.fill(7)
        target = source.to(peer)
        assert gate.is_shut
        gate.open_soon()
        assert holds(target, 7)

    def test_a_write_to_the_source_waits_for_the_copy(self, device, peer, hold):
        source, stream = resident(OLD, device), sc.stream(peer)
        gate = hold(stream)
        with stream:
            target = source.to(peer)
        source.fill(-1)
        assert gate.is_shut
        gate.open_soon()
        assert holds(target, OLD)

    def test_a_dropped_source_is_not_reused_during_the_copy(self, device, peer, hold):
        sc.empty_cache(device)
        stream = sc.stream(peer)
        gate = hold(stream)
        with stream:
            target = resident(OLD, device).to(peer)
        successor = sc.full(N, -1, "int32", device)
        gate.open_soon()
        assert holds(successor, -1)
        assert holds(target, OLD)

    def test_a_held_copy_does_not_delay_one_on_another_stream(self, device, peer, hold):
        first, second, stream = resident(OLD, device), resident(-OLD, device), sc.stream(peer)
        gate = hold(stream)
        with stream:
            held = first.to(peer)
        assert holds(second.to(peer), -OLD)
        assert gate.is_shut
        gate.open()
        assert holds(held, OLD)


@pytest.mark.parametrize("second", ["source", "sub_buffer"])
def test_two_threads_may_copy_the_same_bytes_to_another_device_at_once(device, peer, second):
    """The second copy runs while the first is held with its mapping open, which crashed PoCL."""
    run_python(f"""
        import numpy as np
        import storage_core as sc
        from storage_core.testing.threads import together
        from storage_core_opencl import peer
        from tests.backends.opencl.gates import Gate

        values = np.arange(2**16, dtype="int32")
        whole = sc.asstorage(np.tile(values, 2), device="opencl:0")
        source, held, mapping = whole[values.size :], sc.stream("opencl:1"), peer.Mapping
        with source.native(write=False) as view:
            part = view.buffer.get_sub_region(view.byte_offset, view.nbytes)
        sub_buffer = sc.from_native(part, values.size, "int32", "opencl:0")

        def copy_on_another_stream():
            with sc.stream("opencl:1"):
                assert ({second}.to("opencl:1").to_numpy() == values).all()

        def with_a_second_copy(*arguments, **options):
            peer.Mapping, first = mapping, mapping(*arguments, **options)
            together(copy_on_another_stream)
            return first

        for _ in range(20):
            sc.synchronize()
            gate, peer.Mapping = Gate(held.native), with_a_second_copy
            with held:
                target = source.to("opencl:1", non_blocking=True)
            gate.open()
            assert peer.Mapping is mapping and (target.to_numpy() == values).all()
    """)
