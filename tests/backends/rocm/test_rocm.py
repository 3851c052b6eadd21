"""What ROCm does differently from CUDA, on the simulator. The conformance suite covers the rest."""

import numpy as np
import pytest

import storage_core as sc
from storage_core.backend import Streams
from tests.backends.gpu.rig import Rig
from tests.support.cuda_simulator import Violation, need_simulator
from tests.support.parts import need_device, need_module
from tests.support.processes import run_python

RocmBackend = need_module("storage_core_rocm").RocmBackend


@pytest.fixture(autouse=True)
def hip():
    simulator = need_simulator(hip=True)
    need_device("rocm:0")
    Violation.seen.clear()
    yield simulator
    assert not Violation.seen


class Foreign:
    """Another library's array, which notes the stream that it is asked for."""

    def __init__(self, storage):
        self.storage, self.__dlpack_device__ = storage, storage.__dlpack_device__

    def __dlpack__(self, **options):
        self.stream = options["stream"]
        return self.storage.__dlpack__(**options)


def test_memory_crosses_dlpack_as_rocms_with_stream_zero():
    theirs = Foreign(sc.full(3, 7, "int32", "rocm:1"))
    assert theirs.__dlpack_device__() == (10, 1)
    ours = sc.from_dlpack(theirs)
    assert (str(ours.device), ours.to_numpy().tolist(), theirs.stream) == ("rocm:1", [7] * 3, 0)


@pytest.mark.parametrize("number", [1, 2])
def test_cudas_default_streams_are_refused(number):
    with pytest.raises(sc.InvalidArgumentError, match="ROCm stream: use 0"):
        sc.zeros(4, device="rocm").__dlpack__(stream=number)


def test_there_is_no_cuda_array_interface():
    assert not hasattr(sc.zeros(4, device="rocm"), "__cuda_array_interface__")


def test_a_stream_of_another_gpu_is_refused():
    with pytest.raises(sc.InvalidArgumentError, match="rocm:1"):
        sc.stream("rocm:0", native=sc.stream("rocm:1").native)


def test_the_current_device_is_put_back(hip):
    assert sc.full(2, 1.5, device="rocm:1").to(dtype="float16").tolist() == [1.5, 1.5]
    assert hip.runtime.getDevice() == 0


def test_a_batchs_table_is_reused_only_in_order(hip):
    rig = Rig(RocmBackend())
    other = rig.backend.capability(0, Streams).create()
    source, target = rig.upload(np.arange(4, dtype="uint8")), rig.empty(4)
    rig.stream.synchronize()
    live = hip.live_allocations()
    with hip.hold(rig.stream.native):
        for place, stream in enumerate([rig.stream, rig.stream, other, other]):
            rig.kernels.copy_batch(
                target, np.array([place]), source, np.array([3 - place]), 1, stream
            )
        other.synchronize()
    assert rig.download(target).tolist() == [3, 2, 1, 0]
    assert hip.live_allocations() == live + 2
    rig.close()


NO_GPU = """
class Error(RuntimeError):
    status = 100
class runtime:
    is_hip, CUDARuntimeError = True, Error
    def getDeviceCount(): raise Error
"""


@pytest.mark.parametrize(
    ("module", "kind", "reason"),
    [
        (NO_GPU, "rocm", "no AMD GPU, or no driver for it"),
        (
            "raise ImportError('=====\\nlibamdhip64.so.7:\\n missing')",
            "rocm",
            "(libamdhip64.so.7: ",
        ),
        ("class runtime: is_hip = False", "rocm", "built for CUDA; uninstall it"),
        (NO_GPU, "cuda", "built for ROCm; uninstall it"),
    ],
    ids=["no driver", "no ROCm", "CuPy for CUDA", "CuPy for ROCm"],
)
def test_what_is_missing_is_said_in_one_line(tmp_path, module, kind, reason):
    (tmp_path / "cupy").mkdir()
    (tmp_path / "cupy/__init__.py").touch()
    (tmp_path / "cupy/cuda.py").write_text(module)
    program = f"import storage_core as sc; sc.zeros(1, device={kind!r})"
    program = f"try: {program}\nexcept sc.DeviceUnavailableError as error: print(error)"
    (line,) = run_python(program, path=[tmp_path]).stdout.splitlines()
    assert reason in line
