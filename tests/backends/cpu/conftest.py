"""Fixtures that give the tuned backend with a chosen kernel set."""

import platform

import pytest

from storage_core.backend import BatchCopy, Convert, Fill, StridedCopy
from tests.support.parts import need_module

FASTEST = "neon" if platform.machine().lower() in ("aarch64", "arm64") else "avx2"


@pytest.fixture
def native():
    return need_module("storage_core_cpu._native")


@pytest.fixture
def backend(native):
    """Give the backend with three threads, which split a job unevenly on any machine."""
    plugin = need_module("storage_core_cpu")
    backend = plugin.CpuBackend()
    native.set_threads(3)
    yield backend
    native.set_threads(plugin.machine.thread_count(native.MAX_THREADS))


@pytest.fixture(params=[FASTEST, "portable"])
def kernels(request, native):
    if request.param not in native.kernel_sets():
        pytest.skip(f"this processor cannot run the {request.param} kernels")
    native.use_kernels(request.param)
    yield
    native.use_kernels(native.kernel_sets()[0])


@pytest.fixture
def fill(backend):
    return backend.capability(0, Fill).fill


@pytest.fixture
def convert(backend):
    return backend.capability(0, Convert).convert


@pytest.fixture
def copy_strided(backend):
    return backend.capability(0, StridedCopy).copy_strided


@pytest.fixture
def copy_batch(backend):
    return backend.capability(0, BatchCopy).copy_batch
