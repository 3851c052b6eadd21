"""The shared kernels on each runtime that can run them here."""

import functools

import pytest

from tests.support.parts import need_device, need_kernels, need_module


@functools.cache
def opencl():
    """The kernels alone, without the driver's commands that the plugin puts before them."""
    need_kernels("opencl:0")
    from tests.backends.gpu.rig import opencl_rig

    return opencl_rig()


@functools.cache
def cuda():
    from tests.backends.gpu.rig import Rig

    need_device("cuda:0")
    return Rig(need_module("storage_core_cuda").CudaBackend())


@pytest.fixture(params=[opencl, cuda], ids=lambda make: make.__name__)
def rig(request):
    need_module("storage_core_gpu")
    rig = request.param()
    yield rig
    rig.close()


@pytest.fixture
def set_plans(monkeypatch):
    """Give a function that changes a constant of the plans for this test."""
    plans = need_module("storage_core_gpu.plans")

    def forget():
        for plan in (plans.fill, plans.convert, plans.copy_strided):
            plan.cache_clear()

    def set_plans(name, value):
        monkeypatch.setattr(plans, name, value)
        forget()

    yield set_plans
    forget()
