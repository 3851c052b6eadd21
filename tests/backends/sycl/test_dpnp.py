"""DLPack with dpnp: shared memory both ways, in the right order."""

import gc
import re
from contextlib import nullcontext

import numpy as np
import pytest

import storage_core as sc
from tests.backends.sycl.busy import COUNT, is_idle, pending
from tests.support.processes import ROOT, run_python

pytestmark = [pytest.mark.sycl, pytest.mark.usefixtures("dpnp")]

DTYPES = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"


def count_up(array, steps=60):
    for _ in range(steps):
        array += 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_memory_is_shared_both_ways(dpnp, dtype):
    values = np.arange(12).astype(dtype).reshape(3, 4)
    ours = sc.astensor(values, device="sycl:0")
    theirs = dpnp.from_dlpack(ours[1:, ::2])
    np.testing.assert_array_equal(theirs.asnumpy(), values[1:, ::2], strict=True)
    theirs[...] = values[1:, ::2] = 0
    theirs.sycl_queue.wait()
    np.testing.assert_array_equal(ours.to_numpy(), values)

    theirs = dpnp.asarray(values)
    ours = sc.from_dlpack(theirs[::-1, 1:].T, copy=False)
    np.testing.assert_array_equal(ours.to_numpy(), values[::-1, 1:].T, strict=True)
    sc.asstorage(theirs[2], copy=False).fill(1)
    sc.synchronize("sycl:0")
    assert theirs[2].asnumpy().tolist() == [1] * 4


@pytest.mark.parametrize("own_stream", [False, True])
def test_dpnp_never_reads_stale_values(dpnp, own_stream):
    for value in range(1, 11):
        with sc.stream("sycl:0") if own_stream else nullcontext():
            ours = pending(value)
        assert int(dpnp.from_dlpack(ours)[-1]) == value


def test_dpnp_reads_stale_values_if_nothing_waits(dpnp):
    """This is the control: the work above is slow enough for the wait to matter."""

    class Unordered:
        def __init__(self, storage):
            self.__dlpack_device__ = storage.__dlpack_device__
            self.__dlpack__ = lambda **options: storage.__dlpack__(stream=-1, **options)

    assert 0 in (int(dpnp.from_dlpack(Unordered(pending(5)))[-1]) for _ in range(10))


def test_a_named_queue_waits_even_out_of_order_and_the_host_does_not(dpnp):
    ours = pending(1)
    theirs = dpnp.from_dlpack(ours)
    assert not theirs.sycl_queue.is_in_order
    for _ in range(80):
        ours.fill(1)
    ours.fill(2)
    ours.__dlpack__(stream=theirs.sycl_queue)
    assert not is_idle(theirs.sycl_queue)
    assert int(theirs[-1]) == 2


def test_our_stream_waits_for_dpnp_and_the_host_does_not(dpnp):
    theirs = dpnp.zeros(COUNT, dtype="int32")
    count_up(theirs)
    ours = sc.from_dlpack(theirs)
    assert not is_idle(theirs.sycl_queue)
    with sc.stream("sycl:0"):
        assert ours[-4:].to_numpy().tolist() == [60] * 4


def test_a_dropped_export_is_not_reused_under_dpnps_work(dpnp):
    count_up(dpnp.from_dlpack(sc.zeros(COUNT, "int32", "sycl:0")))
    fresh = [sc.zeros(COUNT, "int32", "sycl:0") for _ in range(3)]
    sc.synchronize("sycl:0")
    assert is_idle(dpnp.empty(1).sycl_queue)
    assert not any(storage.to_numpy().any() for storage in fresh)


def test_each_side_keeps_the_others_memory_alive(dpnp):
    theirs = dpnp.from_dlpack(sc.full(1000, 3, "int32", "sycl:0"))
    ours = sc.asstorage(dpnp.full(1000, 4, dtype="int32"))
    gc.collect()
    sc.empty_cache("sycl:0")
    for _ in range(4):
        sc.zeros(1000, "int32", "sycl:0"), dpnp.zeros(1000, dtype="int32")
    assert (theirs.asnumpy().tolist(), ours.tolist()) == ([3] * 1000, [4] * 1000)


def test_the_read_only_flag_crosses_and_an_empty_array_is_imported(dpnp):
    theirs = dpnp.ones(3)
    theirs.flags.writable = False
    ours = sc.from_dlpack(theirs)
    with pytest.raises(sc.ReadOnlyError):
        sc.asstorage(ours).fill(0)
    assert not dpnp.from_dlpack(ours).flags.writable
    assert sc.from_dlpack(dpnp.empty((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_an_import_opens_the_device_itself(usm_type):
    run_python(f"""
        import dpnp, storage_core as sc
        ours = sc.asstorage(dpnp.arange(3, usm_type={usm_type!r}))
        assert (str(ours.device), ours.tolist()) == ("sycl:0", [0, 1, 2])
    """)


def test_the_readme_runs():
    readme = (ROOT / "backends/sycl/README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    run_python(example)


def test_the_suite_fails_this_backend_without_its_host_wait():
    result = run_python("""
        from storage_core._cli import main
        from storage_core.backend import HostWait
        from storage_core_sycl import SyclBackend
        from storage_core_sycl.exchange import Exchange

        declared = SyclBackend.capability
        SyclBackend.capability = lambda *asked: None if HostWait in asked else declared(*asked)
        named = Exchange.named_stream
        Exchange.named_stream = lambda self, queue: named(self, queue or self._queue)
        # The fault is a race, which a busy machine can hide from one run.
        assert any(main(["check", "sycl", "-k", "export"]) == 1 for _ in range(10))
    """)
    assert "declare HostWait" in result.stdout.partition("FAILS")[2]
