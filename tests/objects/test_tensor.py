"""A Tensor's members, what it shares with its storage, and the input that it refuses."""

import copy
import itertools

import numpy as np
import pytest

import storage_core as sc
from storage_core._placement.devices import get_context


@pytest.fixture
def matrix():
    return sc.Tensor(sc.asstorage(range(12), "float32"), (3, 4))


def test_offset_counts_from_the_start_of_the_given_storage():
    tensor = sc.Tensor(sc.asstorage(range(12))[2:], (2, 2), (-4, 1), 5)
    assert (tensor.offset, tensor.strides, len(tensor.storage)) == (5, (-4, 1), 10)
    assert tensor.to_numpy().tolist() == [[7, 8], [3, 4]]
    assert tensor[1, 1].offset == 2


def test_each_view_holds_the_storage_and_sees_its_changes(matrix):
    views = [matrix.T, matrix[1], matrix.permute((1, 0)), matrix.reshape(-1), copy.copy(matrix)]
    assert matrix.storage.ref_count == 1 + len(views)
    matrix.storage.fill(7)
    assert all((view.numpy() == 7).all() for view in views)
    del views
    assert matrix.storage.is_unique


@pytest.mark.parametrize(
    "duplicate",
    [
        sc.Tensor.clone,
        copy.deepcopy,
        lambda tensor: tensor.to(copy=True),
        lambda tensor: tensor.reshape(2, 2, copy=True),
        lambda tensor: tensor.contiguous(),
    ],
)
def test_a_copy_is_packed_writable_and_holds_only_its_elements(duplicate):
    view = sc.astensor(b"abcdefgh").reshape(2, 4)[:, ::2]
    result = duplicate(view)
    assert (view.storage.readonly, result.storage.readonly) == (True, False)
    assert (result.storage.tobytes(), result.storage.is_unique) == (b"aceg", True)


def test_nothing_is_copied_when_nothing_changes(matrix):
    transposed = matrix.T
    assert matrix.contiguous() is matrix
    assert transposed.to("cpu", "float32") is transposed.cpu() is transposed


def test_views_and_copies_keep_requires_grad(matrix):
    tensor = sc.astensor(matrix, requires_grad=True)
    assert tensor.T[1:].reshape(-1).clone().to(dtype="complex64").requires_grad
    assert not matrix.requires_grad


def test_iteration_gives_the_rows(matrix):
    assert [row.to_numpy().tolist() for row in matrix] == matrix.to_numpy().tolist()


def test_numpy_integers_serve_as_indices_and_lengths(matrix):
    assert matrix.reshape(np.array([2, 6]))[np.int8(-1), np.uint64(2)].to_numpy() == 8


def test_slice_bounds_of_any_size_are_clamped(matrix):
    assert matrix[-(10**30) : 10**30, :: -(10**30)].numpy().tolist() == [[3], [7], [11]]


def test_the_most_axes_work_on_every_device(device):
    array = np.arange(8, dtype="int16").reshape((2, 2, 2) + (1,) * 61)
    tensor = sc.astensor(array, device=device).T
    exported = np.from_dlpack(tensor.contiguous(), device="cpu")
    assert exported.tobytes() == tensor.tobytes() == array.T.copy().tobytes()


def test_a_meta_tensor_has_geometry_and_no_values(matrix):
    tensor = matrix.to("meta").T[1:].reshape(-1).to(dtype="bfloat16")
    assert (tensor.shape, tensor.dtype.name, str(tensor.device)) == ((9,), "bfloat16", "meta")
    for read in (tensor.numpy, tensor.to_numpy, tensor.tobytes, tensor.cpu):
        with pytest.raises(sc.MetaStorageError):
            read()


def test_repr_describes_the_tensor_without_calling_its_driver(device, monkeypatch):
    tensor = sc.Tensor(sc.zeros(6, "bfloat16", device), (2, 3), requires_grad=True)
    monkeypatch.setattr(get_context(device), "inherited", True)  # Now every driver call raises.
    assert repr(tensor.T) == (
        f"Tensor(shape=(3, 2), dtype=bfloat16, device='{device}', requires_grad=True)"
    )
    assert repr(tensor.storage) == f"Storage(len=6, dtype=bfloat16, device='{device}')"


@pytest.mark.parametrize(
    ("geometry", "error"),
    [
        (((13,),), sc.OutOfBoundsError),
        (((3, 4), None, 1), sc.OutOfBoundsError),
        (((2,), (-1,)), sc.OutOfBoundsError),
        (((), (), 12), sc.OutOfBoundsError),
        (((), (), -1), sc.OutOfBoundsError),
        (((0,), None, 13), sc.OutOfBoundsError),
        (((5,), (2**62,)), sc.OutOfBoundsError),
        (((2**32, 2**32),), sc.OutOfBoundsError),
        (((3, 4), (1,)), sc.ShapeMismatchError),
        (((-1,),), sc.InvalidArgumentError),
        (((2.0,),), sc.InvalidArgumentError),
        ((None,), sc.InvalidArgumentError),
        (((2,), None, 1.0), sc.InvalidArgumentError),
        (((1,) * 65,), sc.InvalidArgumentError),
        ((itertools.repeat(1),), sc.InvalidArgumentError),
        (((2**40, 2**40), (0, 0)), sc.InvalidArgumentError),
        (((1,), (2**64,)), sc.InvalidArgumentError),
    ],
)
def test_a_geometry_that_does_not_fit_is_refused(geometry, error):
    storage = sc.zeros(12)
    with pytest.raises(error) as caught:
        sc.Tensor(storage, *geometry)
    assert storage.is_unique, caught


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (3, sc.OutOfBoundsError),
        ((0, -5), sc.OutOfBoundsError),
        (2**64, sc.OutOfBoundsError),
        ((0, 0, 0), sc.OutOfBoundsError),
        (1.0, sc.InvalidArgumentError),
        (True, sc.InvalidArgumentError),
        ([0, 1], sc.InvalidArgumentError),
        (np.array([True, False, True]), sc.InvalidArgumentError),
        ((..., ...), sc.InvalidArgumentError),
        (slice(None, None, 0), sc.InvalidArgumentError),
        (slice(0.5), sc.InvalidArgumentError),
        ((None,) * 63, sc.InvalidArgumentError),
    ],
)
def test_an_index_that_is_not_basic_or_not_in_range_is_refused(matrix, key, error):
    with pytest.raises(error):
        matrix[key]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t: t.permute(0), sc.InvalidArgumentError),
        (lambda t: t.permute(0, -2), sc.InvalidArgumentError),
        (lambda t: t.permute(0, 2), sc.InvalidArgumentError),
        (lambda t: t.reshape(5, -1), sc.ShapeMismatchError),
        (lambda t: t.reshape(-1, -1), sc.ShapeMismatchError),
        (lambda t: t.reshape(-3, -4), sc.ShapeMismatchError),
        (lambda t: t[:0].reshape(0, -1), sc.ShapeMismatchError),
        (lambda t: t[:0].reshape(0, 2**64), sc.InvalidArgumentError),
        (lambda t: t.reshape(12, copy="never"), sc.InvalidArgumentError),
        (lambda t: list(t[0, 0]), sc.InvalidArgumentError),
        (lambda t: sc.Tensor(t, (3, 4)), sc.InvalidArgumentError),
        (lambda t: sc.Tensor(sc.zeros(1, "int8"), 1, requires_grad=True), sc.InvalidArgumentError),
        (lambda t: sc.astensor(t, "bool", requires_grad=True), sc.InvalidArgumentError),
        (lambda t: sc.Tensor(t.storage, 2**58, 0).contiguous(), sc.OutOfMemoryError),
        (lambda t: sc.Tensor(t.storage, 2**58, 0).to_numpy(), sc.OutOfMemoryError),
    ],
)
def test_a_call_that_cannot_succeed_raises_a_typed_error(matrix, call, error):
    with pytest.raises(error):
        call(matrix)


@pytest.mark.parametrize("question", [bool, lambda tensor: 0.0 in tensor])
def test_questions_about_values_are_refused(question):
    with pytest.raises(sc.InvalidArgumentError, match="to_numpy"):
        question(sc.astensor([0.0]))
