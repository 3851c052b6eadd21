"""Bad input and a failing driver give a typed error, and leak nothing."""

import contextlib
import gc
import itertools

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.cuda_simulator.errors import OUT_OF_MEMORY, CudaError

pytestmark = pytest.mark.usefixtures("cuda")

MIB = 2**20
VALUES = np.arange(64, dtype=np.float32)


@contextlib.contextmanager
def leaks_nothing(simulator):
    def in_use():
        sc.synchronize()
        sc.empty_cache()
        stats = [sc.memory_stats(device) for device in ("cuda:0", "cuda:1")]
        return simulator.live_allocations(), [(s.reserved_bytes, s.pinned_bytes) for s in stats]

    before = in_use()
    yield
    assert in_use() == before


def test_wrong_index_is_refused(cuda):
    device = f"cuda:{cuda.runtime.getDeviceCount()}"
    with pytest.raises(sc.DeviceUnavailableError, match=device):
        sc.empty(1, device=device)


def test_full_device_raises_and_then_works_again():
    total = foreign.runtime().getDeviceProperties(0)["totalGlobalMem"]
    kept = sc.asstorage(VALUES, device="cuda")
    with pytest.raises(sc.OutOfMemoryError):
        sc.empty(total, "uint8", "cuda")
    assert kept.to(dtype="float16").tolist() == VALUES.tolist()


def test_cache_gives_way_when_the_driver_is_out_of_memory(simulator):
    with leaks_nothing(simulator), simulator.room(0, 3 * MIB):
        simulator.delay()
        sc.zeros(2 * MIB, "uint8", "cuda")
        assert len(sc.empty(3 * MIB, "uint8", "cuda")) == 3 * MIB
        with pytest.raises(sc.OutOfMemoryError, match="cuda:0"):
            sc.empty(4 * MIB, "uint8", "cuda")


def test_exhausted_pinned_memory_raises_and_then_works_again(simulator):
    with leaks_nothing(simulator), simulator.room("pinned", MIB):
        with pytest.raises(sc.OutOfMemoryError):
            sc.empty(2 * MIB, "uint8", pinned_for="cuda")
        assert sc.empty(MIB, "uint8", pinned_for="cuda").is_pinned


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize(
    "make",
    [
        lambda cuda: foreign.new_stream(1),
        lambda cuda: sc.stream("cuda:1").native,
        lambda cuda: foreign.Stream(foreign.new_stream(1), 1),
        lambda cuda: cuda.Stream.from_external(foreign.new_stream(1)),
        lambda cuda: foreign.Stream(cuda.Stream.null, 1),
    ],
    ids=["cupy", "ours", "torch", "external", "torch's default"],
)
def test_stream_of_another_device_is_refused(cuda, make):
    native = make(cuda)
    with pytest.raises(sc.InvalidArgumentError, match="cuda:1"):
        sc.stream("cuda:0", native=native)
    assert cuda.runtime.getDevice() == 0
    sc.stream("cuda:1", native=native).synchronize()


@pytest.mark.parametrize("answer", [(1, 0), (0, -1), (0, "1"), 7])
def test_malformed_stream_is_refused(answer):
    native = type("Malformed", (), {"__cuda_stream__": lambda self: answer})()
    with pytest.raises(sc.InvalidArgumentError, match="handle"):
        sc.stream("cuda", native=native)


def test_bare_handle_is_not_taken_for_a_stream():
    with pytest.raises(sc.StorageError, match="__cuda_stream__"):
        sc.stream("cuda", native=1)


@pytest.mark.usefixtures("two_devices")
def test_address_of_another_device_is_refused():
    buffer = foreign.Buffer(16, device=1)
    with pytest.raises(sc.InvalidArgumentError, match="cuda:1"):
        sc.from_native(buffer.address, 16, "uint8", "cuda:0")


def test_address_outside_device_memory_is_refused():
    pinned = sc.empty(16, "uint8", pinned_for="cuda")
    for address in (VALUES.ctypes.data, pinned.numpy().ctypes.data, 0, -8, 2**64):
        with pytest.raises(sc.InvalidArgumentError, match="not in the memory of any CUDA device"):
            sc.from_native(address, 4, "uint8", "cuda")


@pytest.mark.parametrize("buffer", [True, 1.0, "0x10", VALUES])
def test_buffer_that_is_no_address_is_refused(buffer):
    with pytest.raises(sc.StorageError, match="int address"):
        sc.from_native(buffer, 4, "uint8", "cuda")


def test_extent_beyond_device_memory_is_refused():
    buffer = foreign.Buffer(16)
    with pytest.raises(sc.OutOfBoundsError):
        sc.from_native(buffer.address, 2**50, "uint8", "cuda")


def on_two_streams():
    with sc.stream("cuda:1"):
        written = sc.asstorage(VALUES, device="cuda:1")
        written[:1].fill(0)
    return written.clone()


def transposed_twice():
    matrix = sc.astensor(VALUES.reshape(8, 8), device="cuda")
    return matrix.T.contiguous().T.to(dtype="bfloat16").storage


def pinned_round_trip():
    resident = sc.asstorage(VALUES).pin("cuda").to("cuda", non_blocking=True)
    target = sc.empty(len(VALUES), pinned_for="cuda")
    target.copy_from(resident, non_blocking=True)
    return target


WORKLOADS = {
    "plain": lambda: sc.asstorage(VALUES, device="cuda"),
    "staged": lambda: sc.asstorage(VALUES, device="cuda", pinned=True),
    "peer": lambda: sc.asstorage(VALUES, device="cuda").to("cuda:1"),
    "exchange": lambda: sc.from_dlpack(sc.asstorage(VALUES, device="cuda")).storage,
    "streams": on_two_streams,
    "kernels": transposed_twice,
    "pinned": pinned_round_trip,
}


@pytest.mark.parametrize("status", [999, OUT_OF_MEMORY], ids=["error", "out of memory"])
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_failure_of_each_driver_call_in_turn_is_typed_and_leaks_nothing(
    simulator, workload, status
):
    for nth in itertools.count(1):
        with leaks_nothing(simulator):
            with simulator.failing(nth, status=status) as failure:
                error = attempt(workload)
            assert simulator.runtime.getDevice() == 0
        if not failure.happened:
            break
        if status != OUT_OF_MEMORY:
            assert isinstance(error, sc.BackendError), failure.happened
            assert isinstance(error.__cause__, CudaError), failure.happened
        del error
        gc.collect(0)
    assert nth > 2


def attempt(workload):
    """Return the workload's typed error, or None if it gave the right values."""
    try:
        values = workload().tolist()
    except sc.StorageError as error:
        return error.with_traceback(None)
    assert values == VALUES.tolist()
    return None
