"""Memory that other libraries use on streams that we never see, or on another GPU."""

import itertools
from functools import partial

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.interrupts import interrupt_at
from tests.support.parts import need_module

pytestmark = pytest.mark.usefixtures("cuda")

N = 256


@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray])
@pytest.mark.parametrize("device", [0, 1])
def test_exported_pinned_memory_is_not_reused_before_a_foreign_upload(cuda, export, device):
    if device >= cuda.runtime.getDeviceCount():
        pytest.skip("needs two GPUs")
    sc.synchronize(f"cuda:{device}")
    stream, targets = foreign.new_stream(device), []
    for batch in range(30):
        if batch % 10 == 0:
            foreign.delay(stream, device)
        array = export(sc.full(N, batch, "uint8", pinned_for="cuda:0"))
        targets.append(foreign.upload_like_torch(array, stream, device))
        del array
    with foreign.current_device(device):
        arrived = [foreign.read(target.address, N, stream) for target in targets]
    assert arrived == [{batch} for batch in range(30)]


@pytest.mark.parametrize("nbytes", [N, 8 << 20])
@pytest.mark.parametrize(
    ("where", "export"),
    [
        ({"device": "cuda"}, lambda batch: batch.__dlpack__()),
        ({"device": "cuda"}, lambda batch: hasattr(batch, "__cuda_array_interface__")),
        ({"pinned_for": "cuda"}, np.from_dlpack),
    ],
    ids=["dlpack", "hasattr", "pinned"],
)
def test_exported_blocks_wait_together_for_one_device_sync(
    install_backend, simulator, where, export, nbytes
):
    kind = install_backend(need_module("storage_core_cuda").CudaBackend)  # Its peak is still zero.
    before = simulator.calls.copy()
    for _ in range(100):
        export(sc.empty(nbytes, "uint8", **dict.fromkeys(where, kind)))
    calls = simulator.calls - before
    sc.empty_cache(kind)
    assert calls["malloc"] + calls["mallocAsync"] + calls["hostAlloc"] <= 12
    assert calls["deviceSynchronize"] <= 9


@pytest.mark.usefixtures("two_devices")
def test_dlpack_is_asked_with_the_arrays_gpu_current():
    class Torch:
        def __init__(self):
            self.storage = sc.full(N, 7, "uint8", "cuda:1")
            self.__dlpack_device__ = self.storage.__dlpack_device__

        def __dlpack__(self, **options):
            if foreign.runtime().getDevice() != 1:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return self.storage.__dlpack__(**options)

    assert set(sc.from_dlpack(Torch()).to_numpy()) == {7}
    assert foreign.runtime().getDevice() == 0


@pytest.mark.usefixtures("two_devices")
def test_the_array_interface_is_read_with_the_arrays_gpu_current():
    buffer, producer = foreign.Buffer(N, device=1), foreign.new_stream(1)

    class CuPy:
        @property
        def __cuda_array_interface__(self):
            """It names the current stream of the current device, whichever that is."""
            stream = producer.ptr if foreign.runtime().getDevice() == 1 else 1
            return foreign.Array(buffer, stream=stream).__cuda_array_interface__

    with foreign.current_device(1):
        foreign.delay(producer, 1)
        foreign.runtime().memsetAsync(buffer.address, 7, N, producer.ptr)
    assert set(sc.asstorage(CuPy()).tolist()) == {7}
    assert foreign.runtime().getDevice() == 0


@pytest.mark.pure_python
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_does_not_hand_out_pinned_memory_that_another_library_still_reads(cuda):
    def pinned(value):
        return sc.full(256, value, "uint8", pinned_for="cuda:0")

    for nth in itertools.count(1):
        sc.synchronize()
        sc.empty_cache()
        stream = foreign.new_stream(0)
        foreign.delay(stream, 0)
        target = foreign.upload_like_torch(np.from_dlpack(pinned(1)), stream, 0)
        place = interrupt_at(nth, partial(sc.empty, 256, "uint8", pinned_for="cuda:0"))
        pinned(2)
        assert foreign.read(target.address, 256, stream) == {1}, place
        if place is None:
            break
    assert nth > 30
