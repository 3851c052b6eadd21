"""The real parts, imported only by the tests that run, since CI has none of them."""

import pytest

from tests.support.parts import need_device, need_module


@pytest.fixture
def dpctl():
    need_device("sycl:0")
    return need_module("dpctl")


@pytest.fixture
def dpnp(dpctl):
    return need_module("dpnp")


@pytest.fixture
def queue(dpctl):
    """An in-order queue of the user's own on sycl:0."""
    import storage_core as sc

    device = sc.stream("sycl:0").native.sycl_device
    return dpctl.SyclQueue(sc.runtime("sycl:0"), device, property="in_order")
