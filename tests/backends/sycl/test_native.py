"""dpctl's own memory and queues, in and out."""

import numpy as np
import pytest

import storage_core as sc
from storage_core._device.registry import open_device
from tests.backends.sycl.busy import is_idle, pending

pytestmark = [pytest.mark.sycl, pytest.mark.usefixtures("dpctl")]


def test_native_gives_device_usm_and_an_in_order_queue(dpctl):
    with sc.full(8, 5, "uint8", "sycl:0")[2:].native(write=False) as view:
        assert isinstance(view.buffer, dpctl.memory.MemoryUSMDevice)
        assert view.stream.is_in_order
        assert view.stream.sycl_context == sc.runtime("sycl:0")
        view.stream.wait()
        assert view.buffer.tobytes()[view.byte_offset :][: view.nbytes] == b"\5" * 6


@pytest.mark.parametrize("kind", ["MemoryUSMDevice", "MemoryUSMShared", "MemoryUSMHost"])
@pytest.mark.parametrize("by_address", [False, True])
def test_any_usm_can_be_adopted(dpctl, queue, kind, by_address):
    memory = getattr(dpctl.memory, kind)(6, queue=queue)
    memory.copy_from_host(bytes(range(6)))
    buffer = memory.__sycl_usm_array_interface__["data"][0] if by_address else memory
    storage = sc.from_native(buffer, 4, "uint8", "sycl:0", byte_offset=2, stream=queue)
    assert storage.tolist() == [2, 3, 4, 5]
    storage[2:].fill(9)
    sc.synchronize("sycl:0")
    assert list(memory.tobytes()) == [0, 1, 2, 3, 9, 9]


def test_the_data_of_a_dpnp_slice_starts_at_the_slice(dpnp):
    array = dpnp.arange(8, dtype="int32")[5:]
    array.sycl_queue.wait()
    assert sc.from_native(array.data, 3, "int32", "sycl:0").tolist() == [5, 6, 7]
    with pytest.raises(sc.OutOfBoundsError):
        sc.from_native(array.data, 4, "int32", "sycl:0")


def test_what_the_device_cannot_use_is_refused(dpctl, dpnp, queue):
    foreign = dpctl.SyclQueue(dpctl.SyclContext([queue.sycl_device]), queue.sycl_device)
    host = np.zeros(8, "uint8")
    elsewhere = dpctl.memory.MemoryUSMDevice(8, queue=foreign)
    for buffer in (host, host.ctypes.data, 0, -8, 2**70, True, dpnp.zeros(8), elsewhere):
        with pytest.raises(sc.InvalidArgumentError):
            sc.from_native(buffer, 8, "uint8", "sycl:0")
    for native, message in [(dpnp.empty(1).sycl_queue, "out of order"), (foreign, "context")]:
        with pytest.raises(sc.InvalidArgumentError, match=message):
            sc.stream("sycl:0", native=native)
    with pytest.raises(sc.InvalidArgumentError, match=r"dpctl\.SyclQueue, not int"):
        sc.zeros(1, device="sycl:0").__dlpack__(stream=1)


def test_work_goes_to_the_users_queue_without_waiting(queue):
    with sc.stream("sycl:0", native=queue):
        storage = pending(3)
    assert not is_idle(queue)
    assert storage[-2:].tolist() == [3, 3]


def test_synchronize_waits_for_a_stream_that_was_dropped(dpctl):
    streams = open_device(sc.Device("sycl:0")).streams
    stream = streams.create()
    queue = stream.native
    source, target = (dpctl.memory.MemoryUSMDevice(2**25, queue=queue) for _ in range(2))
    for _ in range(40):
        queue.memcpy_async(target, source, 2**25)
    del stream
    streams.create()
    assert not is_idle(queue)
    streams.synchronize()
    assert is_idle(queue)


def test_pinned_memory_is_host_usm(dpctl):
    pinned = sc.asstorage(np.arange(100, dtype="uint8")).pin("sycl:0")
    as_usm = sc.from_native(pinned.numpy().ctypes.data, 100, "uint8", "sycl:0", owner=pinned)
    assert as_usm.tolist() == pinned.to("sycl:0", non_blocking=True).tolist() == list(range(100))


@pytest.mark.parametrize("nbytes", [2**50, 2**63])
def test_too_much_is_a_memory_error(nbytes):
    context = open_device(sc.Device("sycl:0"))
    for allocate in (context.allocate, context.pinning.allocate):
        with pytest.raises(MemoryError):
            allocate(nbytes)
