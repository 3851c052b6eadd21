import pytest

from tests.support.parts import need_device


@pytest.fixture(params=["cpu", "opencl:1", "cuda:0", "wgpu:0"])
def device(request):
    return need_device(request.param)
