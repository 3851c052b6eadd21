"""Bad input and a failing driver give a typed error, and leak nothing."""

import contextlib
import itertools
import weakref

import numpy as np
import pytest

import storage_core as sc
from storage_core._copy.staging import MOST_CHUNKS
from tests.backends.cuda import foreign
from tests.support.cuda_simulator.errors import OUT_OF_MEMORY, UNKNOWN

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


@pytest.mark.parametrize(
    "use",
    [
        lambda device: sc.empty(1, device=device),
        lambda device: sc.empty(1, pinned_for=device),
        lambda device: sc.asstorage(VALUES).pin(device),
        lambda device: sc.zeros(1, device="cuda").to(device),
        sc.stream,
        sc.synchronize,
    ],
    ids=["empty", "pinned_for", "pin", "to", "stream", "synchronize"],
)
def test_wrong_index_is_refused(cuda, use):
    device = f"cuda:{cuda.runtime.getDeviceCount()}"
    with pytest.raises(sc.DeviceUnavailableError, match=device):
        use(device)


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


def test_staging_without_pinned_memory_raises_and_gives_back_its_slot(simulator):
    with leaks_nothing(simulator):
        with simulator.room("pinned", 0):
            for _ in range(MOST_CHUNKS + 1):
                with pytest.raises(sc.OutOfMemoryError, match="Pinned memory for cuda:0"):
                    sc.asstorage(VALUES, device="cuda", pinned=True)
        assert sc.asstorage(VALUES, device="cuda", pinned=True).tolist() == VALUES.tolist()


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


def test_small_number_never_reaches_the_driver_as_a_stream():
    with pytest.raises(sc.InvalidArgumentError, match="3 is not the handle"):
        sc.zeros(4, device="cuda").__dlpack__(stream=3)


@pytest.mark.usefixtures("two_devices")
def test_our_stream_of_another_device_is_refused_and_keeps_no_owner():
    buffer, elsewhere = foreign.Buffer(16), sc.stream("cuda:1")
    with pytest.raises(sc.InvalidArgumentError, match="cuda:1"):
        sc.from_native(buffer.address, 16, "uint8", "cuda:0", owner=buffer, stream=elsewhere)
    owner = weakref.ref(buffer)
    del buffer
    assert not owner()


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


def on_another_stream(resident):
    with sc.stream("cuda"):
        return resident.clone()


def transposed_as_bfloat16(resident):
    return sc.Tensor(resident, (8, 8)).T.to(dtype="bfloat16").T


# Where each operation's input starts, and the operation.
OPERATIONS = {
    "upload": ("cpu", lambda host: host.to("cuda")),
    "staged upload": ("cpu", lambda host: sc.asstorage(host, device="cuda", pinned=True)),
    "pin": ("cuda", lambda resident: resident.pin("cuda")),
    "background upload": ("cpu", lambda host: host.to("cuda", non_blocking=True)),
    "download": ("cuda", lambda resident: resident.cpu()),
    "peer": ("cuda", lambda resident: resident.to("cuda:1")),
    "exchange": ("cuda", lambda resident: sc.from_dlpack(resident, copy=True)),
    "stream": ("cuda", on_another_stream),
    "kernels": ("cuda", transposed_as_bfloat16),
}


@pytest.mark.parametrize("status", [UNKNOWN, OUT_OF_MEMORY], ids=["error", "out of memory"])
@pytest.mark.parametrize(("device", "operation"), OPERATIONS.values(), ids=OPERATIONS)
def test_failure_of_each_driver_call_in_turn_is_typed_and_leaks_nothing_while_it_is_held(
    cuda, simulator, device, operation, status
):
    source = sc.asstorage(VALUES, device=device)
    causes = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, MemoryError
    for nth in itertools.count(1):
        with leaks_nothing(simulator):
            if source.is_gpu:
                source[:1].fill(0)  # Leaves work for the operation to follow.
            failure, error = attempt(simulator.failing(nth, status=status), operation, source)
        assert simulator.runtime.getDevice() == 0
        if not failure.happened:
            break
        if status == UNKNOWN:
            assert isinstance(error, sc.BackendError), failure.happened
        if error:
            assert isinstance(error.__cause__, causes), failure.happened
    assert nth > 2


def attempt(failing, operation, source):
    """Return the failure and the operation's typed error, or None if it gave the right values."""
    with failing as failure:
        try:
            result = operation(source)
        except sc.StorageError as error:
            return failure, error
    assert result.to_numpy().ravel().tolist() == VALUES.tolist()
    return failure, None


def test_target_of_a_failed_download_gives_no_array_while_the_driver_still_fails(simulator):
    source, target = sc.asstorage(VALUES, device="cuda"), sc.zeros(64, pinned_for="cuda")
    simulator.delay()
    target.copy_from(source, non_blocking=True)
    for _ in range(2):
        with simulator.failing(only="eventSynchronize"), pytest.raises(sc.BackendError):
            target.numpy()
