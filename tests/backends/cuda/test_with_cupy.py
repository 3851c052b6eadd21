"""Real CuPy as the other side, with nothing between it and the plugin.

With no GPU, one test runs the others in a new process, where the simulator lies beneath CuPy.
"""

import numpy as np
import pytest

import storage_core as sc
from tests.backends.cuda import foreign
from tests.support.cuda_simulator import ON_GPU
from tests.support.parts import need_module
from tests.support.processes import run_python

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def kernels_and_copies_go_through_cupy(cupy):
    for device in map("cuda:{}".format, range(cupy.cuda.runtime.getDeviceCount())):
        with sc.stream(device):
            matrix = sc.astensor(VALUES).storage.pin(device).to(device, non_blocking=True)
            matrix[1:3].fill(1.5)
            halves = sc.Tensor(matrix, (3, 4)).T.to(dtype="float16")
        expected = VALUES.copy()
        expected[0, 1:3] = 1.5
        assert halves.to("cuda:0").to_numpy().tolist() == expected.T.tolist()


def cupy_imports_our_memory_in_stream_order(cupy):
    for take in (cupy.from_dlpack, cupy.asarray):
        storage = sc.zeros(4, "int32", "cuda")
        with sc.stream("cuda") as producer:
            foreign.delay(producer.native)
            storage.fill(7)
        with cupy.cuda.Stream(non_blocking=True):
            array = take(storage[1:])
            assert array.get().tolist() == [7, 7, 7]
        with storage.native(write=False) as view:
            assert array.data.ptr == view.buffer + view.byte_offset + 4


def cupy_takes_strides_and_outlives_our_tensor(cupy):
    array = cupy.from_dlpack(sc.astensor(VALUES, device="cuda").T)
    sc.zeros(VALUES.size, device="cuda")
    assert array.strides == (4, 16)
    assert array.T.get().tolist() == VALUES.tolist()


def we_import_cupy_memory_in_stream_order(cupy):
    class InterfaceOnly:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    for take in (sc.from_dlpack, lambda array: sc.astensor(InterfaceOnly(array))):
        with cupy.cuda.Stream(non_blocking=True) as producer:
            array = cupy.zeros((2, 3), "uint8")
            foreign.set_slowly(array.data.ptr, array.nbytes, 7, producer)
            tensor = take(array.T)
        assert tensor.to_numpy().tolist() == [[7, 7]] * 3
        assert tensor.__cuda_array_interface__["data"][0] == array.data.ptr
    assert sc.asstorage(InterfaceOnly(cupy.empty(0))).tolist() == []


def native_wraps_as_a_cupy_array(cupy):
    storage = sc.zeros(6, "float32", "cuda")
    with sc.stream("cuda"), storage[2:5].native(write=True) as view:
        memory = cupy.cuda.UnownedMemory(view.buffer, view.byte_offset + view.nbytes, storage, 0)
        array = cupy.ndarray(3, "float32", cupy.cuda.MemoryPointer(memory, view.byte_offset))
        source = cupy.asarray(VALUES[1, :3])
        cupy.cuda.Stream.null.synchronize()
        foreign.delay(view.stream)
        with view.stream:
            array.data.copy_from_device_async(source.data, view.nbytes)
    assert storage.tolist() == [0, 0, 4, 5, 6, 0]


def current_stream_is_left_as_found(cupy):
    with cupy.cuda.Stream() as theirs:
        with sc.stream("cuda") as ours:
            assert isinstance(ours.native, cupy.cuda.Stream)
            assert sc.full(2, 1.5, device="cuda").tolist() == [1.5, 1.5]
            assert cupy.cuda.get_current_stream() is theirs
        assert sc.stream("cuda", native=theirs).native is theirs


def wrapping_a_foreign_stream_does_not_destroy_it(cupy):
    theirs = foreign.Stream(cupy.cuda.Stream(non_blocking=True))
    assert sc.stream("cuda", native=theirs).native.ptr == theirs.native.ptr
    sc.synchronize()
    theirs.native.synchronize()


def cupy_gets_the_dtypes_that_the_array_interface_cannot_name(cupy):
    for dtype in ("bfloat16", "float8_e4m3fn"):
        array = cupy.asarray(sc.full(4, 1.5, dtype, "cuda"))
        assert (array.dtype.name, array.get().tolist()) == (dtype, [1.5] * 4)


def we_import_from_a_gpu_that_is_not_current(cupy):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        array, producer = cupy.zeros(6, "uint8"), foreign.new_stream(last)
        cupy.cuda.Stream.null.synchronize()
        producer.use()
        foreign.delay(producer, last)
        cupy.cuda.runtime.memsetAsync(array.data.ptr, 7, 6, producer.ptr)
    assert sc.from_dlpack(array).to_numpy().tolist() == [7] * 6
    assert cupy.cuda.runtime.getDevice() == 0
    with cupy.cuda.Device(last):
        cupy.cuda.Stream.null.use()


CHECKS = [
    cupy_gets_the_dtypes_that_the_array_interface_cannot_name,
    we_import_from_a_gpu_that_is_not_current,
    kernels_and_copies_go_through_cupy,
    cupy_imports_our_memory_in_stream_order,
    cupy_takes_strides_and_outlives_our_tensor,
    we_import_cupy_memory_in_stream_order,
    native_wraps_as_a_cupy_array,
    current_stream_is_left_as_found,
    wrapping_a_foreign_stream_does_not_destroy_it,
]


if ON_GPU:

    @pytest.mark.parametrize("check", CHECKS)
    def test_on_the_gpu(check):
        check(need_module("cupy"))

else:

    def test_on_the_simulator_beneath_cupy():
        version = need_module("cupy").__version__
        if tuple(map(int, version.split(".")[:2])) < (14, 3):
            pytest.skip(f"CuPy {version} has CUDA linked in, so nothing can be put beneath it")
        result = run_python(
            """
            import os

            from tests.support.cuda_simulator import Violation, beneath_cupy

            beneath_cupy.install()

            import cupy
            from tests.backends.cuda.test_with_cupy import CHECKS

            for check in CHECKS:
                check(cupy)
            assert not Violation.seen
            # CuPy unloads its modules after Python can no longer answer for the driver.
            os._exit(0)
            """
        )
        assert not result.stderr
