"""What a user of NumPy or torch tries first: printing, copying, and asking what is there."""

import copy
import operator
import pickle
import threading

import importlib_metadata
import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_device
from tests.support.spy import Spy

CUBE = np.arange(24_000, dtype="float32").reshape(40, 3, 200) / 8


@pytest.fixture(params=["cpu", "opencl:0", "wgpu:0", "cuda:0"])
def device(request):
    return need_device(request.param)


def test_the_version_is_that_of_the_distribution():
    assert sc.__version__ == importlib_metadata.version("storage-core")


def test_a_device_is_available_only_with_its_kind_driver_and_index(install_backend):
    def without_driver():
        raise RuntimeError("no driver")

    assert all(map(sc.is_available, ["cpu", "meta", sc.Device(Spy(install_backend).second)]))
    assert not any(map(sc.is_available, ["nowhere", "cpu:1", install_backend(without_driver)]))
    with pytest.raises(sc.InvalidArgumentError):
        sc.is_available("cuda:first")


@pytest.mark.parametrize("dtype", ["float16", "float8_e5m2", np.float16, np.dtype("int8")])
def test_a_dtype_in_place_of_a_device_names_the_keyword(dtype):
    with pytest.raises(sc.StorageError, match="dtype="):
        sc.zeros(4).to(dtype)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T[::-2],
        lambda x: x[:7, :, :50],
        lambda x: x[3, :, 5:9],
        lambda x: x[1, 2, 3, ...],
        lambda x: x[:0],
    ],
)
def test_str_is_numpys(device, view):
    assert str(view(sc.astensor(CUBE, device=device))) == str(view(CUBE))


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float8_e4m3fn", "complex128"])
@pytest.mark.parametrize("options", [{}, {"threshold": 4, "edgeitems": 1, "precision": 2}])
def test_str_follows_the_dtype_and_the_print_options(dtype, options):
    storage = sc.asstorage(np.arange(9) / 3, dtype)
    with np.printoptions(**options):
        assert str(storage) == str(storage.numpy())


def test_str_downloads_only_what_it_shows():
    device = need_device("opencl:0")
    tensor = sc.astensor(CUBE, device=device)
    before = sc.memory_stats(device).downloaded_bytes
    assert "..." in str(tensor)
    assert "shape" in repr(tensor)
    assert sc.memory_stats(device).downloaded_bytes - before == 6 * 3 * 6 * 4


def test_str_is_repr_on_meta_and_on_a_failed_device(install_backend):
    meta = sc.empty(4, device="meta")
    assert str(meta) == repr(meta)
    spy = Spy(install_backend)
    storage = sc.asstorage([1, 2], device=spy.first)
    with spy.failing(RuntimeError("lost"), only="read"):
        assert str(storage) == repr(storage)
    assert str(storage) == "[1 2]"


def test_str_is_repr_under_another_threads_write_guard():
    storage, texts = sc.asstorage([1, 2]), []
    with storage[1:].writing():
        thread = threading.Thread(target=lambda: texts.extend([str(storage), str(storage[:1])]))
        thread.start()
        thread.join(20)
    assert texts == [repr(storage), "[1]"]


def test_str_waits_neither_for_a_write_nor_behind_other_work():
    device = need_device("opencl:0")
    from tests.backends.opencl.gates import Gate

    pending, idle = sc.empty(2, "int64", device), sc.asstorage([1, 2], device=device)
    with pending.native(write=True) as view:
        gate = Gate(view.stream)
    try:
        assert (str(pending), str(idle), gate.is_shut) == (repr(pending), "[1 2]", True)
    finally:
        gate.open()


class Labelled(sc.Tensor):
    __slots__ = ("__dict__", "axes")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_a_subclass_and_its_attributes(duplicate):
    original = Labelled(sc.asstorage([1.0, 2.0]), 2, requires_grad=True)
    original.axes, original.itself = ["time"], original
    result = duplicate(original)
    assert (type(result), result.axes, result.requires_grad) == (Labelled, ["time"], True)
    original.storage.fill(0)
    original.axes.clear()
    if duplicate is copy.deepcopy:
        assert (result.storage.tolist(), result.axes) == ([1, 2], ["time"])
        assert result.itself is result
    else:
        assert (result.storage.tolist(), result.axes) == ([0, 0], [])


@pytest.mark.parametrize("make", [sc.astensor, sc.asstorage])
@pytest.mark.parametrize(
    "other", [1, 1.0, np.float32(1), [1], b"1", np.ones(1), sc.asstorage(np.ones(1))]
)
def test_comparing_with_data_is_refused(make, other):
    ours = make([1])
    for compare in operator.eq, operator.ne:
        with pytest.raises(TypeError, match="to_numpy") as raised:
            compare(ours, other)
        assert isinstance(raised.value, sc.StorageError)


@pytest.mark.parametrize("make", [sc.astensor, sc.asstorage])
def test_an_object_equals_itself_and_hashes(make):
    ours = make([1])
    assert [ours == other for other in (ours, None, "auto")] == [True, False, False]
    assert {ours: 1, make([1]): 2}[ours] == 1


def test_float_and_int_take_a_real_tensor_with_no_axes(device):
    values = sc.astensor([2.5, -1.5], "bfloat16", device)
    assert (float(values[0]), int(values[1])) == (2.5, -1)
    assert int(sc.astensor(2**62 + 1, device=device)) == 2**62 + 1
    for refused in values, values[:1], sc.astensor(1j):
        for convert in float, int:
            with pytest.raises(TypeError, match="item"):
                convert(refused)


@pytest.mark.parametrize(
    "use", [sc.Tensor.clone, sc.Tensor.numpy, sc.Tensor.__dlpack__, sc.astensor, pickle.dumps]
)
def test_a_subclass_that_skips_init_raises_and_does_not_crash(use):
    class Careless(sc.Tensor):
        def __init__(self):
            pass

    with pytest.raises(AttributeError):
        use(Careless())
