"""Where the driver's own commands stand in for a kernel, and what keeps a kernel from running."""

import numpy as np
import pytest

import storage_core as sc
from tests.backends.gpu.rig import Rig, noise
from tests.support.parts import need_kernels, need_module
from tests.support.processes import run_python

cl = need_module("pyopencl")


@pytest.fixture
def rig(backend):
    rig = Rig(backend)
    yield rig
    rig.close()


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr("storage_core_opencl.compiler.Compiler.build", lambda *_: None)


@pytest.mark.parametrize(
    ("shape", "strides", "source_strides"),
    [
        ((8, 64), (512 * 64, 1), (64, 1)),
        ((3, 5, 7), (90, 9, 1), (35, 7, 1)),
        ((5, 3, 7), (9, 90, 1), (7, 35, 1)),
        ((9,), (-3,), (-1,)),
    ],
)
def test_a_small_rectangle_is_copied_with_no_kernel_and_no_buffer(
    rig, monkeypatch, shape, strides, source_strides
):
    monkeypatch.delattr("storage_core_opencl.launcher.Launcher.launch")
    rig.check_strided(4, shape, strides, source_strides, skips=(5, 70))


@pytest.mark.usefixtures("no_compiler")
def test_with_no_compiler_any_rectangle_is_copied_and_the_rest_declined(rig):
    rig.check_strided(4, (5000,), (3,), (1,))
    target, source = rig.empty(64), rig.empty(64)
    outcome = rig.kernels.copy_strided(target, 0, (1,), source, 0, (0,), 4, (8,), rig.stream)
    assert outcome is NotImplemented


@pytest.mark.parametrize("source_step", [1, 2])
def test_rows_that_interleave_in_one_buffer_are_copied(device, rig, source_step):
    need_kernels(device)
    expected = noise(16 * 4 * 8).reshape(16, 4, 8)
    block, strides = rig.upload(expected), (32 * source_step, 1)
    assert (
        rig.kernels.copy_strided(block, 8, (32, 1), block, 0, strides, 1, (8, 8), rig.stream)
        is None
    )
    expected[:8, 1] = expected[::source_step, 0][:8]
    assert rig.download(block).tobytes() == expected.tobytes()


@pytest.mark.usefixtures("no_compiler")
def test_the_driver_is_never_asked_to_fill_2_gib(rig, monkeypatch):
    fills = []
    monkeypatch.setattr(cl, "enqueue_fill_buffer", lambda *arguments: fills.append(arguments[3:]))
    rig.kernels.fill(rig.empty(64), 16, 2**31 + 4, b"abcd", rig.stream)
    assert fills == [(16, 2**30), (16 + 2**30, 2**30), (16 + 2**31, 4)]


def test_a_long_fill_is_a_kernel(device, monkeypatch):
    monkeypatch.delattr(cl, "enqueue_fill_buffer")
    assert (sc.full(2**24 + 1, 1.5, "float32", need_kernels(device)).to_numpy() == 1.5).all()


def test_a_buffer_over_misaligned_host_memory_converts(device):
    room = np.arange(128, dtype="float32")
    values = room[-room.ctypes.data % 16 // 4 + 1 :][:64]
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    buffer = cl.Buffer(sc.runtime(device), flags, hostbuf=values)
    storage = sc.from_native(buffer, 64, "float32", device, owner=buffer)
    assert storage.to(dtype="float16").tolist() == values.tolist()


def test_a_driver_with_no_cache_of_its_own_compiles_once(device, tmp_path, monkeypatch):
    compiler = need_module("storage_core_opencl.compiler")
    context, text = sc.runtime(need_kernels(device)), "kernel void one(global int *a) { *a = 1; }"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "has_src_build_cache", lambda device: False)
    compiler.Compiler(context).build(text)
    monkeypatch.delattr(compiler.Compiler, "_compile")
    assert compiler.Compiler(context).build(text).kernel_names == "one"


def test_kernels_run_when_the_users_cache_folder_is_unusable(device, tmp_path):
    need_kernels(device)
    (tmp_path / "file").touch()
    program = """
        import storage_core as sc
        assert sc.full(2, 3, "float32", "opencl").to(dtype="float16").tolist() == [3, 3]
        assert sc.memory_stats("opencl").downloaded_bytes == 4
    """
    folders = {"XDG_CACHE_HOME": tmp_path / "file", "POCL_CACHE_DIR": tmp_path / "pocl"}
    run_python(program, env={name: str(folder) for name, folder in folders.items()})
