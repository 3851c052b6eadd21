import pytest

from tests.support.parts import need_device


@pytest.fixture(scope="module", params=["cpu", "opencl:0", "wgpu:0", "cuda:0"])
def device(request):
    return need_device(request.param)
