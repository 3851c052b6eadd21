import pytest

from tests.support.parts import need_device


@pytest.fixture
def device():
    return need_device("wgpu:0")
