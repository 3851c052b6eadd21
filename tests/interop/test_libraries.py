"""Layouts, flags and refusals that are particular to torch, JAX and Arrow."""

import numpy as np
import pytest

import storage_core as sc
from tests.interop.libraries import LIBRARIES, address_of, jax, pa, torch

MATRIX = np.arange(48, dtype="float32").reshape(3, 16)
VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[1:, 1::3],
    "column": lambda x: x[:, 2],
    "new axis": lambda x: x.T[:, None],
    "scalar": lambda x: x[1, 2],
}


@pytest.fixture
def matrix():
    return sc.astensor(MATRIX, copy=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_torch_shares_a_view_in_both_directions(matrix, view):
    exported = torch.from_dlpack(view(matrix))
    assert exported.data_ptr() == address_of(view(matrix))
    assert exported.tolist() == view(MATRIX).tolist()

    theirs = view(torch.tensor(MATRIX))
    imported = sc.from_dlpack(theirs, copy=False)
    assert address_of(imported) == theirs.data_ptr()
    assert imported.to_numpy().tolist() == view(MATRIX).tolist()


def test_torch_shares_a_broadcast_in_both_directions():
    imported = sc.from_dlpack(torch.tensor([1, 2]).expand(3, 2))
    assert (imported.strides, len(imported.storage)) == ((0, 1), 2)
    assert torch.from_dlpack(imported).stride() == (0, 1)


@pytest.mark.parametrize("name", ["NumPy", "torch", "JAX"])
def test_an_empty_tensor_keeps_its_shape_there_and_back(matrix, name):
    theirs = LIBRARIES[name].take(matrix[:0])
    assert tuple(theirs.shape) == sc.from_dlpack(theirs).shape == (0, 16)


def test_writes_are_seen_on_both_sides_of_torch():
    theirs = torch.zeros(4, dtype=torch.bfloat16)
    storage = sc.asstorage(theirs)
    storage[:2].fill(1.5)
    torch.from_dlpack(storage[1:]).add_(1)
    assert theirs.tolist() == storage.tolist() == [1.5, 2.5, 1, 1]


@pytest.mark.parametrize("view", [torch.conj, lambda x: x.conj().imag], ids=["conj", "negative"])
def test_a_sign_that_torch_holds_as_a_flag_is_applied(view):
    theirs = view(torch.tensor([1 + 2j, 3 - 4j]))
    assert theirs.is_conj() or theirs.is_neg()
    assert sc.asstorage(theirs).tolist() == theirs.tolist()
    with pytest.raises(sc.CopyRequiredError, match="resolve_"):
        sc.astensor(theirs, copy=False)


def test_torch_writes_through_the_read_only_flag_as_the_manual_warns():
    storage = sc.from_native(bytearray(2), 2, "uint8", "cpu", readonly=True)
    torch.from_dlpack(storage).fill_(7)
    assert storage.tolist() == [7, 7]


def test_read_only_memory_is_still_read_only_when_it_returns_from_torch():
    assert sc.asstorage(torch.from_dlpack(sc.asstorage(b"abcd"))[1:]).readonly


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(2).to_sparse(), sc.CopyRequiredError, "layout"),
        (lambda: torch.ones(2, device="meta"), sc.InvalidArgumentError, "meta"),
        (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), sc.UnsupportedDTypeError, "code 17"),
        (lambda: [torch.ones(2, dtype=torch.bfloat16)], sc.InvalidArgumentError, "BFloat16"),
        (lambda: jax.device_put(np.ones(2, "int4")), sc.InvalidArgumentError, "DLPack"),
        (lambda: pa.array([1, None]), sc.InvalidArgumentError, "nulls"),
        (lambda: pa.array(["text"]), sc.InvalidArgumentError, "string"),
        (lambda: pa.chunked_array([[1], [None]]), sc.InvalidArgumentError, "ChunkedArray"),
    ],
)
def test_what_a_library_cannot_share_raises_with_its_reason(make, error, words):
    data = make()
    with pytest.raises(error, match=words):
        sc.astensor(data)


@pytest.mark.parametrize("name", ["JAX", "Arrow"])
def test_an_immutable_array_is_imported_read_only(name):
    storage = sc.asstorage(LIBRARIES[name].make(MATRIX[0]), copy=False)
    with pytest.raises(sc.ReadOnlyError):
        storage.fill(0)
    assert not storage.numpy().flags.writeable


@pytest.mark.parametrize("view", [VIEWS["transposed"], VIEWS["new axis"], lambda x: x[1:]])
def test_jax_shares_packed_and_aligned_views(matrix, view):
    theirs = jax.numpy.from_dlpack(view(matrix))
    assert theirs.unsafe_buffer_pointer() == address_of(view(matrix))
    assert theirs.tolist() == view(MATRIX).tolist()


@pytest.mark.parametrize("view", [lambda x: x[0, 1:], lambda x: x[::-1]], ids=["odd", "reversed"])
def test_jax_gets_the_right_values_where_it_cannot_share(matrix, view):
    assert jax.numpy.from_dlpack(view(matrix)).tolist() == view(MATRIX).tolist()


def test_jax_gets_a_copy_of_read_only_memory():
    assert jax.numpy.from_dlpack(sc.asstorage(b"abc")).tolist() == [97, 98, 99]


def test_jax_refuses_a_view_with_gaps(matrix):
    with pytest.raises(RuntimeError, match="striding"):
        jax.numpy.from_dlpack(matrix[:, ::2])


def test_a_slice_of_an_arrow_array_starts_at_its_offset():
    theirs = pa.array([1, 2, 3, 4], "int16")
    storage = sc.asstorage(theirs[1:3], copy=False)
    assert (storage.tolist(), address_of(storage)) == ([2, 3], theirs.buffers()[1].address + 2)


def test_arrow_shares_through_dlpack_too(matrix):
    assert pa.Array.from_dlpack(matrix[1]).buffers()[1].address == address_of(matrix[1])
    back = sc.from_dlpack(pa.Tensor.from_dlpack(matrix.T))
    assert (address_of(back), back.strides) == (address_of(matrix), (1, 16))


def test_arrow_carries_any_dtype_as_a_buffer_of_bytes():
    storage = sc.full(3, 1.5, "bfloat16")
    back = sc.asstorage(pa.py_buffer(storage.view("uint8").numpy())).view("bfloat16")
    assert (address_of(back), back.tolist()) == (address_of(storage), [1.5] * 3)
