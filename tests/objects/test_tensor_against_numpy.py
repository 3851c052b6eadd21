"""Any geometry, and any chain of views on it, shows the elements that NumPy shows."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import storage_core as sc
from storage_core._base import layout
from storage_core.testing.samples import noise

ONE_OF_EACH_SIZE = ["uint8", "bfloat16", "float32", "int64", "complex128"]
# Few lengths are 0, or most examples would be empty.
shapes = st.lists(st.sampled_from([3, 2, 4, 6, 1, 5, 2, 3, 4, 1, 0]), max_size=4).map(tuple)


@st.composite
def geometries(draw):
    """Return a shape, strides and an offset, with the length of a storage that holds them."""
    shape = draw(shapes)
    packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    wild = st.sampled_from([0, 1, -1, 2, -3, 7, 24, -150])
    strides = draw(st.just(packed) | st.tuples(*[wild] * len(shape)))
    reaches = [stride * max(length - 1, 0) for length, stride in zip(shape, strides, strict=True)]
    offset = draw(st.integers(0, 3)) - sum(reach for reach in reaches if reach < 0)
    return shape, strides, offset, offset + sum(reach for reach in reaches if reach > 0) + 1


def build(geometry, values, device):
    shape, strides, offset, _ = geometry
    steps = [stride * values.itemsize for stride in strides]
    array = np.ndarray(shape, values.dtype, values.view("uint8"), offset * values.itemsize, steps)
    padded = sc.asstorage(np.concatenate([values[:1], values]), device=device)
    return sc.Tensor(padded[1:], shape, strides, offset), array


@st.composite
def shapes_of_size(draw, size):
    lengths = []
    for _ in range(draw(st.integers(0, 3))):
        lengths.append(draw(st.sampled_from([n for n in range(1, 13) if size % n == 0])))
        size //= lengths[-1]
    return tuple(draw(st.permutations([*lengths, draw(st.sampled_from([size, -1]))])))


def view_both(draw, tensor, array):
    step = draw(st.sampled_from(["index", "permute", "T", "reshape"]))
    if step == "index":
        key = draw(arrays.basic_indices(array.shape, allow_newaxis=True))
        parts = key if isinstance(key, tuple) else (key,)
        # With `...`, NumPy too gives a view and never a scalar.
        return tensor[key], array[parts if ... in parts else (*parts, ...)]
    if step == "permute":
        order = draw(st.permutations(range(array.ndim)))
        axes = [axis - array.ndim * draw(st.booleans()) for axis in order]
        return tensor.permute(*axes), array.transpose(axes)
    if step == "T":
        return tensor.T, array.T
    shape = draw(shapes_of_size(array.size))
    return tensor.reshape(shape), array.reshape(shape)


def assert_same(tensor, array):
    assert (tensor.shape, tensor.ndim, tensor.size) == (array.shape, array.ndim, array.size)
    assert (tensor.dtype, tensor.tobytes()) == (array.dtype, array.tobytes())


@given(geometries(), st.sampled_from(ONE_OF_EACH_SIZE), st.data())
def test_a_chain_of_views_holds_what_numpys_does(device, geometry, dtype, data):
    tensor, array = build(geometry, noise(geometry[-1], dtype), device)
    for _ in range(3):
        assert_same(tensor, array)
        tensor, array = view_both(data.draw, tensor, array)
        assert tensor.is_contiguous == array.flags.c_contiguous
    packed = tensor.contiguous()
    assert (packed.is_contiguous, packed.device) == (True, sc.Device(device))
    assert_same(packed, array)
    assert_same(tensor.cpu(), array)


@settings(max_examples=30)
@given(geometries(), st.sampled_from(["float16", "float64", "int16"]))
def test_any_geometry_converts_and_moves_in_logical_order(device, geometry, dtype):
    values = np.arange(geometry[-1], dtype="float32")
    for origin, target in ((device, device), (device, "cpu"), ("cpu", device)):
        tensor, array = build(geometry, values, origin)
        assert_same(tensor.to(target, dtype), array.astype(dtype))


@settings(max_examples=30)
@given(geometries())
def test_a_tensor_can_be_copied_over_its_own_storage(device, geometry):
    size = math.prod(geometry[0])
    tensor, array = build(geometry, noise(max(size, geometry[-1]), "int16"), device)
    tensor.storage[:size].copy_from(tensor)
    assert tensor.storage[:size].tobytes() == array.tobytes()


@settings(max_examples=200)
@given(geometries(), st.data())
def test_reshape_gives_a_view_exactly_where_numpy_does(geometry, data):
    tensor, array = build(geometry, np.arange(geometry[-1]), "cpu")
    shape = data.draw(shapes_of_size(array.size))
    try:
        expected = array.reshape(shape, copy=False)
    except ValueError:
        with pytest.raises(sc.CopyRequiredError):
            tensor.reshape(shape, copy=False)
    else:
        view = tensor.reshape(shape, copy=False)
        assert_same(view, expected)
        assert view.storage.ref_count == 2


@given(geometries())
def test_any_geometry_crosses_numpy_and_dlpack_in_both_directions(geometry):
    tensor, array = build(geometry, np.arange(geometry[-1]), "cpu")
    for ours in (sc.astensor(array, copy=False), sc.from_dlpack(array, copy=False)):
        assert_same(ours, array)
        assert np.shares_memory(ours.numpy(), array) == bool(array.size)
    for theirs in (tensor.numpy(), np.from_dlpack(tensor)):
        assert_same(theirs, array)


@given(geometries(), st.integers(1, 30))
def test_pieces_cover_a_layout_in_order_within_their_bound(geometry, most):
    tensor, array = build(geometry, np.arange(geometry[-1]), "cpu")
    pieces = [
        tensor[tuple(slice(first, first + n) for first, n in zip(index, shape, strict=True))]
        for index, shape in layout.pieces(tensor.shape, most)
    ]
    assert max(piece.size for piece in pieces) <= most
    assert b"".join(piece.tobytes() for piece in pieces) == array.tobytes()
