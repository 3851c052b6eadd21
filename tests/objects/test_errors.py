"""Each row of the table of errors: its type, its message, and that it leaves nothing behind."""

import pickle

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from tests.support.spy import Spy

BUILT_INS = {
    sc.DeviceUnavailableError: [RuntimeError],
    sc.DeviceMismatchError: [TypeError],
    sc.DTypeMismatchError: [TypeError],
    sc.UnsupportedDTypeError: [TypeError],
    sc.ShapeMismatchError: [ValueError],
    sc.OutOfBoundsError: [IndexError],
    sc.InvalidArgumentError: [ValueError],
    sc.MetaStorageError: [RuntimeError],
    sc.BorrowError: [RuntimeError],
    sc.BackendError: [RuntimeError],
    sc.ReadOnlyError: [ValueError],
    sc.CopyRequiredError: [ValueError, BufferError],
    sc.OutOfMemoryError: [MemoryError],
    sc.FileFormatError: [ValueError],
}


def fill_while_reading(storage):
    with storage.native(write=False):
        storage.fill(0)


# Each call gets six int16 on a device. The words are those that its message must hold.
REFUSALS = {
    sc.DeviceUnavailableError: {
        "unknown kind": (lambda s: s.to("cpus"), ["cpus", "'cpu'"]),
        "no such index": (lambda s: s.to(f"{s.device.kind}:7"), [":7", ":0", ":1"]),
    },
    sc.DeviceMismatchError: {
        "numpy": (lambda s: s.numpy(), [":0", "to_numpy()"]),
        "asarray": (np.asarray, [":0", "cpu()"]),
        "reading": (lambda s: s.reading().__enter__(), [":0", "native()"]),
        "writing": (lambda s: s.writing().__enter__(), [":0", "native()"]),
    },
    sc.DTypeMismatchError: {
        "copy": (lambda s: s.copy_from(np.zeros(6, "uint16")), [" int16", "uint16", "to("]),
    },
    sc.UnsupportedDTypeError: {
        "conversion": (lambda s: s.to(dtype=object), ["object"]),
        "view": (lambda s: s.view("U1"), ["U1"]),
        "source": (lambda s: s.copy_from({1, 2}), ["set"]),
    },
    sc.ShapeMismatchError: {
        "lengths": (lambda s: s.copy_from([1] * 7), ["6", "7"]),
        "size of a view": (lambda s: s.view("int64"), ["12", "int64"]),
        "offset of a view": (lambda s: s[1:5].view("int32"), ["offset 2", "int32"]),
        "reshape": (lambda s: sc.astensor(s).reshape(4, 2), ["6", "(4, 2)"]),
    },
    sc.OutOfBoundsError: {
        "slice": (lambda s: s.slice(4, 3), ["4", "3", "6"]),
        "slice of a slice": (lambda s: s[:2].slice(1, 2), ["1", "2"]),
        "negative offset": (lambda s: s.slice(-1, 1), ["-1", "6"]),
        "index": (lambda s: sc.astensor(s)[9], ["9", "6"]),
        "extent": (lambda s: sc.Tensor(s, (2, 4)), ["(2, 4)", "6"]),
    },
    sc.InvalidArgumentError: {
        "negative size": (lambda s: sc.zeros(-3, device=s.device), ["-3"]),
        "negative length": (lambda s: s.slice(2, -1), ["-1"]),
        "fractional size": (lambda s: sc.full(2.5, 0, device=s.device), ["2.5"]),
        "step": (lambda s: s[::2], ["step 1", "Tensor"]),
        "backward step": (lambda s: s[::-1], ["step 1"]),
        "zero step": (lambda s: s[::0], []),
        "fractional bound": (lambda s: s[1.5:], ["1.5"]),
        "device": (lambda s: s.to("cuda:one"), ["cuda:one"]),
        "limit": (lambda s: sc.set_limit(s.device, "lots"), ["lots", "2GiB"]),
        "fill": (lambda s: s.fill(40_000), ["40000", "32767"]),
        "full": (lambda s: sc.full(6, -1, "uint8", s.device), ["-1", "uint8"]),
        "ragged list": (lambda s: s.copy_from([[1, 2, 3, 4], [5, 6]]), []),
        "gradient": (lambda s: sc.astensor(s, copy=True, requires_grad=True), ["int16"]),
        "timeout": (lambda s: s.native(write=True, timeout=-1).__enter__(), ["-1"]),
        "constructor": (lambda s: sc.Storage(6), ["empty()"]),
    },
    sc.MetaStorageError: {
        "source": (lambda s: s.copy_from(sc.empty(6, "int16", "meta")), ["Meta"]),
        "move": (lambda s: sc.empty(6, device="meta").to(s.device), ["Meta"]),
    },
    sc.BorrowError: {"own read guard": (fill_while_reading, ["0 to 12", "read guard"])},
    sc.ReadOnlyError: {
        "target": (lambda s: sc.asstorage(bytes(12)).view("int16").copy_from(s), ["clone()"]),
    },
    sc.CopyRequiredError: {
        "device": (lambda s: sc.asstorage(s, device="cpu", copy=False), [":0", "cpu"]),
        "dtype": (lambda s: sc.asstorage(s, "int32", copy=False), ["int16", "int32"]),
    },
    sc.OutOfMemoryError: {
        "largest": (lambda s: sc.zeros(3 * 2**20, "uint8", s.device), ["3 MiB", "1 MiB"]),
    },
}


@pytest.mark.parametrize("error", BUILT_INS)
def test_an_error_derives_from_ours_and_from_the_built_in(error):
    assert all(issubclass(error, base) for base in [sc.StorageError, *BUILT_INS[error]])
    restored = pickle.loads(pickle.dumps(error("why")))
    assert (type(restored), str(restored)) == (error, "why")
    assert type(error.__new__(error)) is error


@pytest.mark.parametrize(
    ("error", "call", "words"),
    [
        pytest.param(error, *row, id=f"{error.__name__}-{name}")
        for error, rows in REFUSALS.items()
        for name, row in rows.items()
    ],
)
def test_a_refusal_names_its_values_and_changes_nothing(install_backend, error, call, words):
    spy = Spy(install_backend, max_allocation=2**20)
    storage = sc.asstorage(range(6), "int16", spy.first)
    before = sc.memory_stats(spy.first)
    spy.calls.clear()
    with pytest.raises(error) as caught:
        call(storage)
    assert [word for word in words if word not in str(caught.value)] == []
    assert spy.calls == []
    assert sc.memory_stats(spy.first) == before
    with storage.native(write=True, timeout=0):
        assert storage.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("call", "expected", "got"),
    [
        (lambda s: s.numpy("float32"), "float32", "int8"),
        (lambda s: s.copy_from(sc.zeros(2, "float32")), "int8", "float32"),
    ],
)
def test_a_dtype_mismatch_carries_both_dtypes(call, expected, got):
    with pytest.raises(sc.DTypeMismatchError) as caught:
        call(sc.zeros(2, "int8"))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.expected, error.got) == (np.dtype(expected), np.dtype(got))


@pytest.mark.parametrize("streams", [(), (backend.Streams,)], ids=["synchronous", "queued"])
@pytest.mark.parametrize("method", ["to_numpy", "tolist", "tobytes", "cpu"])
def test_a_failed_download_raises_with_its_cause_and_never_gives_zeros(
    install_backend, streams, method
):
    spy = Spy(install_backend, *streams)
    storage, failure = sc.full(4, 1, device=spy.first), OSError("the bus is down")
    with spy.failing(failure, only="read"), pytest.raises(sc.BackendError) as caught:
        getattr(storage, method)()
    assert caught.value.__cause__ is failure
    assert spy.first in str(caught.value)
    assert "the bus is down" in str(caught.value)
    assert storage.tolist() == [1] * 4


def test_native_has_no_default_for_write():
    with pytest.raises(TypeError, match="write"):
        sc.empty(1).native()
