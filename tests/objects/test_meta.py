"""Meta storage: sizes with no memory, which count as a real device's would."""

import copy

import numpy as np
import pytest

import storage_core as sc
from tests.support.spy import EVERYTHING, Spy


def test_meta_describes_itself_at_any_size():
    storage = sc.zeros(2**44, "float16", "meta")
    assert (len(storage), storage.nbytes, str(storage.device)) == (2**44, 2**45, "meta")
    assert (storage.is_meta, storage.is_cpu, storage.is_gpu) == (True, False, False)
    del storage
    sc.reset_peak("meta")


def test_views_and_copies_keep_their_geometry():
    storage = sc.full(8, 1, "int32", "meta")
    window = storage[2:6]
    assert (window.offset, len(window.view("uint8")), storage.ref_count) == (2, 16, 2)
    for result in (window.clone(), copy.deepcopy(window), window.to(copy=True)):
        assert (result.is_meta, len(result), result.offset, result.is_unique) == (True, 4, 0, True)
    assert window.to("meta") is window
    assert window.to(dtype="bfloat16").nbytes == 8


def test_real_data_goes_to_meta_without_being_read(install_backend):
    spy = Spy(install_backend)
    real = sc.zeros(4, device=spy.first)
    spy.moves()
    moved = real.to("meta", "float16")
    sc.empty(4, device="meta").copy_from(real)
    assert (moved.is_meta, len(moved), moved.dtype) == (True, 4, np.float16)
    assert spy.moves() == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda s: s.slice(3, 2), sc.OutOfBoundsError),
        (lambda s: s[:3].view("int16"), sc.ShapeMismatchError),
        (lambda s: s.fill(128), sc.InvalidArgumentError),
        (lambda s: s.copy_from([1, 2]), sc.ShapeMismatchError),
        (lambda s: s.copy_from(sc.empty(4, "uint8", "meta")), sc.DTypeMismatchError),
        (lambda s: s.to(dtype="complex64").to(dtype="int8"), sc.UnsupportedDTypeError),
        (lambda s: sc.empty(2**62, device="meta"), sc.OutOfMemoryError),
    ],
)
def test_meta_checks_its_arguments(call, error):
    with pytest.raises(error):
        call(sc.empty(4, "int8", "meta"))


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize(
    "read",
    [
        sc.Storage.numpy,
        sc.Storage.to_numpy,
        sc.Storage.tolist,
        sc.Storage.tobytes,
        sc.Storage.cpu,
        np.asarray,
        np.from_dlpack,
        lambda s: s.pin("cpu"),
        lambda s: s.reading().__enter__(),
        lambda s: s.writing().__enter__(),
        lambda s: s.native(write=False).__enter__(),
        lambda s: sc.asstorage(s, device="cpu"),
        lambda s: sc.empty(len(s)).copy_from(s),
    ],
)
def test_meta_has_no_values_to_read(read, count):
    with pytest.raises(sc.MetaStorageError):
        read(sc.zeros(count, device="meta"))


def test_meta_predicts_the_figures_of_a_real_device(install_backend):
    def figures(device):
        sc.reset_peak(device)
        start = sc.memory_stats(device)
        weights = [sc.asstorage(np.ones(n, "float32"), device=device) for n in (3, 5000, 70_001)]
        weights = [weight.to(dtype="bfloat16") for weight in weights]
        weights.append(weights[2][10:].clone())
        weights.append(sc.asstorage(np.ones(9000), "float16", device))
        end = sc.memory_stats(device)
        names = "allocated_bytes", "peak_bytes", "uploaded_bytes"
        return [getattr(end, name) - getattr(start, name) for name in names]

    assert figures("meta") == figures(Spy(install_backend, *EVERYTHING).first)
