"""Writing into Tensors and Storages, against NumPy doing the same."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import storage_core as sc
from storage_core import backend
from storage_core._device.plain import PlainBackend
from storage_core.testing.samples import noise
from tests.support import plugins
from tests.support.parts import need_device
from tests.support.spy import EVERYTHING, Spy
from tests.testing import right

DTYPES = ("uint8", "bfloat16", "float32", "int64", "complex128")
MIB = 2**20


class SixMethods(right.Backend):
    capability = None


class OnlyStreams(right.QueuedBackend):
    def capability(self, index, protocol):
        return super().capability(index, protocol) if protocol is backend.Streams else None


OUTSIDERS = {"bare": SixMethods, "queued": OnlyStreams, "plain": PlainBackend}


@pytest.fixture(scope="module", params=["cpu", "opencl:0", "wgpu:0", "cuda:0", *OUTSIDERS])
def device(request, tmp_path_factory):
    if request.param not in OUTSIDERS:
        yield need_device(request.param)
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield plugins.install(OUTSIDERS[request.param], tmp_path_factory.mktemp("x"), monkeypatch)


def twins(shape, dtype, device, seed=0):
    array = noise(int(np.prod(shape)), dtype, seed=seed).reshape(shape).copy()
    return sc.astensor(array, device=device, copy=True), array


def draw_views(data, tensor, array):
    order = data.draw(st.permutations(range(array.ndim)))
    tensor, array = tensor.permute(order), array.transpose(order)
    key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True, allow_ellipsis=False))
    key = (*(key if isinstance(key, tuple) else (key,)), ...)
    return tensor[key], array[key]


shapes = arrays.array_shapes(min_dims=1, max_dims=4, max_side=6)


@settings(max_examples=40)
@given(shapes, st.sampled_from(DTYPES), st.booleans(), st.data())
def test_a_write_changes_what_numpys_does(device, shape, dtype, from_host, data):
    whole, expected = twins(shape, dtype, device)
    target, model = draw_views(data, whole, expected)
    lengths = [data.draw(st.sampled_from([n, n, 1])) for n in model.shape]
    lengths = lengths[data.draw(st.integers(0, len(lengths))) :][::-1]
    source, values = twins(lengths, dtype, "cpu" if from_host else device, seed=1)
    target.copy_from(source.T, non_blocking=data.draw(st.booleans()))
    model[...] = values.T
    assert whole.tobytes() == expected.tobytes()
    target, model = draw_views(data, whole, expected)
    target.fill(3)
    model[...] = 3
    assert whole.tobytes() == expected.tobytes()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.sampled_from(DTYPES), st.data())
def test_an_overlapping_write_acts_through_a_temporary(device, lengths, dtype, data):
    whole, expected = twins([8] * len(lengths), dtype, device)

    def key():
        steps = [data.draw(st.sampled_from([1, 2, -1, -2])) for _ in lengths]
        firsts = [data.draw(st.integers(0, 1)) for _ in lengths]
        cut = tuple(
            slice(a if s > 0 else -1 - a, None, s) for a, s in zip(firsts, steps, strict=True)
        )
        return cut, tuple(map(slice, lengths))

    (to, count), (origin, _) = key(), key()
    source, values = whole.T[origin][count], expected.T[origin][count].copy()
    whole[to][count] = source
    expected[to][count] = values
    assert whole.tobytes() == expected.tobytes()


@settings(max_examples=40)
@given(shapes, st.sampled_from(DTYPES), st.sampled_from(["host", "device", "itself"]), st.data())
def test_take_and_put_move_what_numpy_moves(device, shape, dtype, origin, data):
    whole, expected = twins(shape, dtype, device)
    target, model = draw_views(data, whole, expected)
    if not model.ndim:
        return
    axis = data.draw(st.integers(-model.ndim, model.ndim - 1))
    length = model.shape[axis]
    places = data.draw(st.permutations(range(length)))[: data.draw(st.integers(0, length))]
    picks = [data.draw(st.integers(-length, length - 1)) for _ in places]
    source, values = target, model.copy()
    if origin != "itself":
        source, values = twins(model.shape, dtype, "cpu" if origin == "host" else device, seed=1)
    picked = np.take(values, np.array(picks, int), axis)
    taken = source.take(picks, axis)
    assert (taken.shape, taken.is_contiguous) == (picked.shape, True)
    assert taken.tobytes() == picked.tobytes()
    if data.draw(st.booleans()):
        target.put(places, source, axis, source_indices=np.array(picks, "int8"))
    else:
        target.put(sc.asstorage(places, "int32", device), taken, axis)
    np.moveaxis(model, axis, 0)[places] = np.moveaxis(picked, axis, 0)
    assert whole.tobytes() == expected.tobytes()


def test_pages_cross_to_the_host_and_to_another_device(device):
    cache, expected = twins((2, 9, 5), "float32", device)
    for other in ("cpu", need_device("opencl:0")):
        swap = sc.zeros((2, 6, 5), device=other)
        swap.put([5, 0, 2], cache, 1, source_indices=[8, 3, 1], non_blocking=True)
        assert swap.to_numpy()[:, [5, 0, 2]].tobytes() == expected[:, [8, 3, 1]].tobytes()
        assert not swap.to_numpy()[:, [1, 3, 4]].any()


def test_a_write_converts_only_when_asked(device):
    target = sc.zeros((3, 4), "float16", device)
    with pytest.raises(sc.DTypeMismatchError, match="convert=True"):
        target[:, 1] = np.ones(3)
    target[:, 1].copy_from(np.array([1.5, 2, 3]), convert=True)
    target[2].copy_from(sc.asstorage([7], "int8", device), convert=True)
    target.storage[:1].copy_from(np.array([9]), convert=True)
    assert target.tolist() == [[9, 1.5, 0, 0], [0, 2, 0, 0], [7] * 4]
    with pytest.raises(sc.UnsupportedDTypeError, match="imaginary"):
        target.copy_from(np.ones(4, complex), convert=True)


def test_a_conversion_over_its_own_source_reads_all_of_it_first(device):
    storage = sc.asstorage(np.arange(4000, dtype="int16"), device=device, copy=True)
    storage.view("int32").copy_from(storage[:2000], convert=True)
    assert storage.view("int32").tolist() == list(range(2000))


def test_a_slice_of_a_storage_takes_a_scalar_or_data(device):
    storage = sc.zeros(6, "int32", device)
    storage[:2], storage[2:4], storage[-1:] = np.float32(7), [1, 2], 9
    assert storage.tolist() == [7, 7, 1, 2, 0, 9]


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda t: t.copy_from([1, 2]), sc.ShapeMismatchError),
        (lambda t: t.copy_from(np.ones((2, 3, 4), "int8")), sc.ShapeMismatchError),
        (lambda t: t.fill(200), sc.InvalidArgumentError),
        (lambda t: t.__setitem__(3, 1), sc.OutOfBoundsError),
        (lambda t: t.__setitem__(0, "1"), sc.UnsupportedDTypeError),
        (lambda t: t.broadcast_to((2, 3, 4)).fill(1), sc.ReadOnlyError),
        (lambda t: t.broadcast_to((3, 4)).put([], t[:0], 0), sc.ReadOnlyError),
        (lambda t: sc.Tensor(t.storage, (2, 4), (0, 1)).fill(1), sc.InvalidArgumentError),
        (lambda t: sc.Tensor(t.storage, (2, 4), (0, 1)).copy_from(t[0]), sc.InvalidArgumentError),
        (lambda t: t.put([0, 3], t[:2], 0), sc.OutOfBoundsError),
        (lambda t: t.put([0, 2**70], t[:2], 0), sc.OutOfBoundsError),
        (lambda t: t.put(np.array([0, 2**64 - 1], "uint64"), t[:2], 0), sc.OutOfBoundsError),
        (lambda t: t.put([0, 1], t, 0, source_indices=[0, -4]), sc.OutOfBoundsError),
        (lambda t: t.put([2, -1], t[:2], 0), sc.InvalidArgumentError),
        (lambda t: t.put([True, 2], t[:2], 0), sc.InvalidArgumentError),
        (lambda t: t.put(np.array([True, False]), t[:2], 0), sc.InvalidArgumentError),
        (lambda t: t.put([0.0], t[:1], 0), sc.InvalidArgumentError),
        (lambda t: t.put([[0]], t[:1], 0), sc.InvalidArgumentError),
        (lambda t: t.put([0], t[:1], 2), sc.InvalidArgumentError),
        (lambda t: t.put([0], t[:2], 0), sc.ShapeMismatchError),
        (lambda t: t.put([0], t[:1, :3], 0), sc.ShapeMismatchError),
        (lambda t: t.put([0], t, 0, source_indices=[0, 1]), sc.ShapeMismatchError),
        (lambda t: t.put([0], np.ones((1, 4)), 0), sc.DTypeMismatchError),
        (lambda t: t.put([0], t[:1].to("meta"), 0), sc.MetaStorageError),
        (lambda t: t.take([3], 0), sc.OutOfBoundsError),
        (lambda t: t.take(1, 0), sc.InvalidArgumentError),
    ],
)
def test_a_refused_write_changes_nothing(write, error):
    tensor, array = twins((3, 4), "int8", "cpu")
    with pytest.raises(error):
        write(tensor)
    assert tensor.tobytes() == array.tobytes()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-1], np.s_[1:]], ids=["all", "back", "some"])
def test_a_large_put_from_the_host_changes_only_its_pages(device, axis, part):
    cache, expected = twins((9, 9, 8192), "float32", device)
    places = [7, 0, 3, 5, 2]
    _, values = twins(np.take(expected[part], places, axis).shape, "float32", "cpu", seed=1)
    before = sc.memory_stats(device).uploaded_bytes
    cache[part].put(places, values, axis)
    np.moveaxis(expected[part], axis, 0)[places] = np.moveaxis(values, axis, 0)
    assert cache.tobytes() == expected.tobytes()
    assert sc.memory_stats(device).uploaded_bytes - before == (device != "cpu") * values.nbytes


@pytest.mark.parametrize("case", ["alone", "no promise", "a part", "adopted", "non-blocking"])
def test_put_maps_only_a_block_that_nothing_else_can_use(install_backend, monkeypatch, case):
    spy = Spy(install_backend, backend.Streams, backend.WriteMapping, backend.Adoption)
    monkeypatch.setattr(right.Capabilities, "keeps_contents", case != "no promise")
    cache = sc.zeros((4, MIB), "uint8", spy.first)
    if case == "adopted":
        adopted = sc.from_native(np.zeros(4 * MIB, "uint8"), 4 * MIB, "uint8", spy.first)
        cache = sc.Tensor(adopted, (4, MIB))
    target, ones = cache[: 3 if case == "a part" else 4], np.ones((2, MIB), "uint8")
    target.put([2, 0], ones, 0, non_blocking=case == "non-blocking")
    assert ("map_for_writing" in spy.calls) == (case == "alone")
    assert cache.to_numpy().max(axis=1).tolist() == [1, 0, 1, 0]


def test_meta_checks_writes_and_takes_pages():
    cache = sc.zeros((4, 5), device="meta")
    cache[:, 2] = np.ones(4, "float32")
    cache.put([1], np.ones((1, 5), "float32"), 0)
    assert cache.take([0, 0, 3], 1).shape == (4, 3)
    with pytest.raises(sc.ShapeMismatchError):
        cache[:, 2] = np.ones(5, "float32")


def test_a_backend_with_the_capabilities_gets_one_call(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    cache, key = sc.zeros((8, 16, 4), device=spy.first), sc.zeros((8, 4), device=spy.first)
    spy.moves()
    cache[:, 7] = key
    assert spy.moves() == ["copy_strided"]
    cache.put([9, 2, 5], cache, 1, source_indices=[0, 3, 3])
    assert spy.moves() == ["copy_batch"]
    cache.put([9, 2, 5], np.ones((8, 3, 4), "float32"), 1)
    assert spy.moves() == ["write", "copy_batch"]
    spy.declined = {"copy_strided", "copy_batch"}
    cache.put([0, 4], cache, 1, source_indices=[2, 9])
    assert cache[3, :6, 0].tolist() == [1, 0, 1, 0, 1, 1]


def test_a_fallback_never_reads_the_target_back(install_backend):
    spy = Spy(install_backend)
    cache = sc.zeros((8, 16, 4), device=spy.first)
    before = sc.memory_stats(spy.first).uploaded_bytes
    cache[:, 7] = np.ones((8, 4), "float32")
    stats = sc.memory_stats(spy.first)
    assert (stats.uploaded_bytes - before, stats.downloaded_bytes) == (8 * 4 * 4, 0)


@pytest.mark.parametrize("capabilities", [(), EVERYTHING], ids=["bare", "complete"])
@pytest.mark.parametrize(
    "write",
    [
        lambda t, rows: t[:, : MIB // 2].copy_from(rows[:, : MIB // 2]),
        lambda t, rows: t[:, : MIB // 2].copy_from(t[:, MIB // 2 :]),
        lambda t, rows: t.put(range(79, -1, -1), rows, 0),
    ],
    ids=["from the host", "interleaved", "pages"],
)
def test_a_large_write_needs_bounded_scratch(install_backend, capabilities, write):
    device = Spy(install_backend, *capabilities).first
    target = sc.zeros((80, MIB), "uint8", device)
    target[:, MIB // 2 :] = 1
    sc.set_limit(device, (80 + 34) * MIB)
    write(target, np.ones((80, MIB), "uint8"))
    assert target[::13, :: MIB // 2 - 1].to_numpy().all()
    del target
    sc.empty_cache(device)


@pytest.mark.parametrize("make", [sc.empty, sc.zeros, lambda n: sc.full(n, 1)])
def test_a_shape_makes_a_tensor_and_an_integer_a_storage(make):
    made = [make(n) for n in ((2, 3), [2, 0], (), (np.int64(4),))]
    assert [(t.shape, t.is_contiguous) for t in made] == [
        (shape, True) for shape in ((2, 3), (2, 0), (), (4,))
    ]
    assert type(make(np.int64(4))) is sc.Storage
    for wrong in ((2, -1), (-2, -2), (2.0,), (0, 2**62, 2**62)):
        with pytest.raises(sc.InvalidArgumentError):
            make(wrong)


def test_a_tensor_describes_itself_as_numpy_does():
    tensor, array = twins((3, 4), "int16", "cpu")
    assert (len(tensor.T), tensor[:, ::2].nbytes, tensor.readonly) == (4, 12, False)
    assert (tensor.T.tolist(), tensor[1:2, 3].item()) == (array.T.tolist(), array[1, 3])
    assert tensor[0, 0].tolist() == array[0, 0]
    with pytest.raises(TypeError, match="no length"):
        len(tensor[0, 0])
    with pytest.raises(sc.ShapeMismatchError, match="one element"):
        tensor.item()


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.data())
def test_a_view_as_another_dtype_shows_what_numpys_does(shape, dtype, other, data):
    tensor, array = draw_views(data, *twins(shape, dtype, "cpu"))
    try:
        expected = array.view(other)
    except ValueError:
        with pytest.raises(sc.ShapeMismatchError):
            tensor.view(other)
        return
    size = expected.itemsize
    steps = [s for s, n in zip(expected.strides, expected.shape, strict=True) if n > 1]
    if array.size and any(n % size for n in (tensor.offset * array.itemsize, *steps)):
        with pytest.raises(sc.ShapeMismatchError):  # NumPy allows misaligned elements.
            tensor.view(other)
    elif array.size:
        viewed = tensor.view(other)
        assert (viewed.shape, viewed.tobytes()) == (expected.shape, expected.tobytes())


def test_a_broadcast_is_a_read_only_view():
    tensor = sc.astensor([[1], [2]])
    wide = tensor.broadcast_to((3, 2, 4))
    tensor[1] = 5
    assert (wide.strides, wide.readonly, wide.storage.readonly) == ((0, 1, 0), True, True)
    assert wide.tolist() == [[[1] * 4, [5] * 4]] * 3
    for shape in ((3, 1), (2,), ()):
        with pytest.raises(sc.ShapeMismatchError):
            tensor.broadcast_to(shape)


def test_a_tensors_guards_give_arrays_of_its_geometry():
    tensor = sc.zeros((3, 4), "int32")
    with tensor.T[::-2].writing() as array:
        assert array.shape == (2, 3)
        array[0] = [1, 2, 3]
    with tensor[:, 3].reading() as column:
        assert (column.tolist(), column.flags.writeable) == ([1, 2, 3], False)
        with pytest.raises(sc.BorrowError):
            tensor[1, 3] = 0


@pytest.mark.parametrize("capabilities", [(), EVERYTHING], ids=["bare", "complete"])
def test_pages_are_swapped_on_a_device_that_has_no_room_left(install_backend, capabilities):
    device = Spy(install_backend, *capabilities).first
    cache, expected = twins((2, 8, 64), "float32", device)
    swap, values = twins((2, 3, 64), "float32", "cpu", seed=1)
    sc.set_limit(device, sc.memory_stats(device).allocated_bytes)
    cache.put([6, 1, 4], swap, 1)
    cache[:, ::7, :2] = values[0, 0, :2]
    expected[:, [6, 1, 4]], expected[:, ::7, :2] = values, values[0, 0, :2]
    swap.put([2, 0], cache, 1, source_indices=[7, 3])
    assert cache.tobytes() == expected.tobytes()
    assert swap.to_numpy()[:, [2, 0]].tobytes() == expected[:, [7, 3]].tobytes()


def test_lengths_given_as_torch_takes_them_get_a_hint():
    with pytest.raises(sc.UnsupportedDTypeError, match="shape is one tuple"):
        sc.zeros(2, 3)
