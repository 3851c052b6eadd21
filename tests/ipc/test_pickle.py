"""Pickles carry an object's own bytes and nothing else, and copy them as seldom as they can."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from storage_core._base.dtypes import NAMES
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.testing import right

both_protocols = pytest.mark.parametrize("protocol", [4, 5])


def again(value, protocol=5):
    return pickle.loads(pickle.dumps(value, protocol))


def out_of_band(value):
    buffers = []
    return pickle.dumps(value, 5, buffer_callback=buffers.append), buffers


def frozen(values):
    array = np.array(values, "float32")
    array.flags.writeable = False
    return sc.asstorage(array)


@both_protocols
def test_every_dtype_comes_back_bit_for_bit_on_its_device(device, protocol):
    noise = sc.asstorage(np.random.default_rng(0).bytes(112), device=device)
    for name in NAMES:
        storage = noise[16:].view(name)
        back = again(storage, protocol)
        assert (type(back), back.dtype, back.device) == (sc.Storage, storage.dtype, storage.device)
        assert (back.offset, back.tobytes()) == (0, storage.tobytes())


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_an_independent_writable_result(protocol):
    original = sc.astensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    back = again(original, protocol)
    assert (back.requires_grad, back.to_numpy().tolist()) == (True, [[1, 2], [3, 4]])
    back.storage.fill(0)
    assert original.storage.tolist() == [1, 2, 3, 4]
    assert again(sc.Device("XPU:3"), protocol) == sc.Device("opencl:3")


@both_protocols
def test_empty_and_scalar_objects_come_back(device, protocol):
    assert again(sc.empty(0, "bfloat16", device), protocol).tolist() == []
    assert again(sc.Tensor(sc.empty(9, device=device), (3, 0, 2)), protocol).shape == (3, 0, 2)
    scalar = again(sc.astensor([4, 5], device=device)[1], protocol)
    assert (scalar.shape, scalar.to_numpy()) == ((), 5)


@both_protocols
def test_meta_keeps_its_size_and_carries_no_bytes(protocol):
    tensor = sc.Tensor(sc.empty(2**40, "bfloat16", "meta"), (2**20, 2**20)).T
    data = pickle.dumps(tensor, protocol)
    back = pickle.loads(data)
    assert len(data) < 256
    assert (back.shape, back.strides, back.dtype) == (tensor.shape, tensor.strides, tensor.dtype)
    assert back.storage.is_meta


@both_protocols
def test_four_elements_of_a_large_buffer_make_a_small_pickle(device, protocol):
    storage = sc.zeros(2**20, device=device)
    before = sc.memory_stats(device).downloaded_bytes
    for view in storage[500:504], sc.Tensor(storage, (4, 2**18))[:, 7]:
        assert len(pickle.dumps(view, protocol)) < 1024
    assert sc.memory_stats(device).downloaded_bytes - before <= 32


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=4), st.booleans())
def test_any_layout_keeps_its_values_and_sends_no_other_elements(axes, on_device):
    storage = sc.asstorage(np.arange(200, dtype="int16"))
    storage = storage.to(need_device("opencl:0")) if on_device else storage
    tensor = sc.Tensor(storage, [n for n, _ in axes], [step for _, step in axes], 100)
    back = again(tensor)
    np.testing.assert_array_equal(back.to_numpy(), tensor.to_numpy(), strict=True)
    assert set(back.storage.tolist()) == set(tensor.to_numpy().flat)
    assert len(back.storage) <= tensor.size


def test_a_repeated_row_travels_once():
    tensor = sc.Tensor(sc.asstorage([1, 2, 3, 4, 5]), (10**9, 3), (0, 2))
    back = again(tensor)
    assert (len(back.storage), back[-1].to_numpy().tolist()) == (3, [1, 3, 5])


@pytest.mark.parametrize("view", [lambda t: t[1:], lambda t: t.T, lambda t: t[::-1].T])
def test_an_out_of_band_round_trip_on_cpu_copies_nothing(view):
    tensor = view(sc.Tensor(sc.full(2**16, 3, "bfloat16"), (256, 256)))
    data, buffers = out_of_band(tensor)
    back = pickle.loads(data, buffers=buffers)
    assert len(data) < 256
    assert back.numpy().__array_interface__ == tensor.numpy().__array_interface__


def test_a_buffer_keeps_its_memory_from_the_pool():
    data, buffers = out_of_band(sc.full(1000, 7))
    sc.zeros(1000)
    assert set(pickle.loads(data, buffers=buffers).tolist()) == {7}


@pytest.mark.parametrize("carry", [bytes, lambda raw: memoryview(bytearray(b"." + raw))[1:]])
def test_a_read_only_or_misaligned_buffer_gives_a_usable_copy(carry):
    data, (buffer,) = out_of_band(sc.asstorage([1.5, 2.5]))
    back = pickle.loads(data, buffers=[carry(bytes(buffer))])
    back[:1].fill(9)
    assert (back.tolist(), back.numpy().flags.aligned) == ([9, 2.5], True)


def test_read_only_stays_read_only():
    data, (buffer,) = out_of_band(frozen([1, 2]))
    backs = [again(frozen([1, 2]), protocol) for protocol in (4, 5)]
    for back in [*backs, pickle.loads(data, buffers=[bytearray(buffer)])]:
        assert back.tolist() == [1, 2]
        with pytest.raises(sc.ReadOnlyError):
            back.fill(0)


def test_pinned_memory_comes_back_ordinary_once_its_download_has_ended():
    device = need_device("cuda:0")
    pinned = sc.zeros(64, pinned_for=device)
    pinned.copy_from(sc.full(64, 5, device=device), non_blocking=True)
    back = again(pinned)
    assert (back.is_pinned, set(back.tolist())) == (False, {5})


def test_a_writer_is_kept_out_until_the_pickler_has_read_the_bytes():
    storage, refusals = sc.zeros(2**18), []

    def intrude():
        try:
            with storage.writing(timeout=0):
                pass
        except sc.BorrowError as error:
            refusals.append(error)

    class File(io.BytesIO):
        def write(self, chunk):
            if memoryview(chunk).nbytes >= storage.nbytes:
                thread = threading.Thread(target=intrude)
                thread.start()
                thread.join()
            return super().write(chunk)

    pickle.dump(storage, File(), 5)
    assert len(refusals) == 1
    storage.fill(1)


def test_a_pickler_that_fails_leaves_no_guard_behind():
    def refuse(buffer):
        raise OSError("the disk is full")

    storage = sc.zeros(8)
    with pytest.raises(OSError, match="full") as held:
        pickle.dumps(storage, 5, buffer_callback=refuse)
    storage.fill(1)
    assert held.value.__traceback__ is not None


def test_a_missing_device_is_refused_on_the_receiving_side(install_backend):
    kind = install_backend(right.Backend)
    data = pickle.dumps(sc.zeros(4, device=kind))
    program = f"""
        import pickle, storage_core as sc
        try:
            pickle.loads({data!r})
        except sc.DeviceUnavailableError as error:
            print(error)
    """
    assert f"no device kind {kind!r}" in run_python(program).stdout


def test_a_buffer_of_the_wrong_size_is_refused():
    data, _ = out_of_band(sc.zeros(4))
    with pytest.raises(sc.FileFormatError, match="16 bytes, but its buffer has 12"):
        pickle.loads(data, buffers=[bytes(12)])


def test_errors_cross_with_their_details():
    with pytest.raises(sc.DTypeMismatchError) as caught:
        sc.zeros(1).numpy("int8")
    back = again(caught.value)
    assert (str(back), back.expected, back.got) == (str(caught.value), "int8", "float32")


def test_a_device_can_be_copied_without_existing():
    assert copy.deepcopy(sc.Device("nowhere:2")) == sc.Device("nowhere:2")


def test_a_sliding_window_travels_as_the_elements_beneath_it():
    window = np.lib.stride_tricks.sliding_window_view(np.arange(2000, dtype="float32"), 100)
    data = pickle.dumps(sc.astensor(window), 5)
    assert len(data) < 9000
    assert np.array_equal(pickle.loads(data).numpy(), window)


@pytest.mark.parametrize("fields", [["cpu"], ["cpu", "uint8", 1, False, None]])
def test_a_damaged_pickle_is_refused(fields):
    with pytest.raises(sc.FileFormatError, match="damaged"):
        sc.pickles.rebuild(1, "storage", *fields)
