"""Shared memory outlives whichever side is dropped first, and is then freed."""

import threading
import weakref

import numpy as np
import pytest

import storage_core as sc
from tests.interop.libraries import LIBRARIES, jax, pa, torch

COUNT = 1024
SEVENS = [7] * COUNT
TAKERS = {
    **{name: library.take for name, library in LIBRARIES.items()},
    "NumPy by DLPack": np.from_dlpack,
    "Arrow by DLPack": pa.Array.from_dlpack,
    "memoryview": lambda storage: memoryview(storage.numpy()),
}
WRAPPERS = {
    "NumPy": lambda array: array[:],
    "torch": torch.from_numpy,
    "Arrow": pa.array,
    "memoryview": memoryview,
}
every_taker = pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)


def churn():
    return [sc.zeros(COUNT, "int32") for _ in range(8)]


@every_taker
def test_an_export_outlives_its_storage_and_then_frees_it(take, allocated):
    export = take(sc.full(COUNT, 7, "int32"))
    churn()
    assert export.tolist() == SEVENS
    assert allocated() == 4 * COUNT
    del export
    assert allocated() == 0


@every_taker
def test_an_export_counts_as_a_reference_until_it_is_dropped(take):
    storage = sc.full(COUNT, 7, "int32")
    export = take(storage)
    assert (storage.ref_count, storage.is_unique) == (2, False)
    del export
    churn()
    assert storage.is_unique
    assert storage.tolist() == SEVENS


@every_taker
def test_importing_our_own_export_gives_a_view_with_the_same_guards(take):
    storage = sc.zeros(COUNT, "int32")
    back = sc.asstorage(take(storage[16:]))
    assert back.offset == 16
    with back.reading(), pytest.raises(sc.BorrowError):
        storage.fill(1)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_import_keeps_its_producer_until_the_last_view_and_export_are_dropped(wrap, allocated):
    array = np.full(COUNT, 7, "int32")
    memory, tensor = weakref.ref(array), sc.astensor(wrap(array))
    assert not tensor.storage.is_unique
    export = torch.from_dlpack(tensor[1:])
    del array, tensor
    assert memory() is not None
    assert export.tolist() == SEVENS[1:]
    del export
    assert memory() is None
    assert allocated() == 0


def test_an_import_outlives_a_deleted_jax_array():
    array = LIBRARIES["JAX"].make(np.full(COUNT, 7, "int32")) + 0
    storage = sc.asstorage(array)
    array.delete()
    jax.block_until_ready([jax.numpy.zeros(COUNT, "int32") for _ in range(8)])
    assert storage.tolist() == SEVENS


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_that_nobody_consumes_frees_the_memory(version, allocated):
    capsule = sc.zeros(COUNT).__dlpack__(max_version=version)
    assert allocated() == 4 * COUNT
    del capsule
    assert allocated() == 0


def test_an_export_can_be_dropped_by_another_thread(allocated):
    exports = [torch.from_dlpack(sc.zeros(COUNT, "bfloat16"))]
    thread = threading.Thread(target=exports.clear)
    thread.start()
    thread.join()
    assert allocated() == 0


def test_a_copy_does_not_hold_its_source():
    array = np.zeros(COUNT)
    memory, copy = weakref.ref(array), sc.from_dlpack(array, copy=True)
    del array
    assert memory() is None
    assert copy.storage.is_unique


def test_exports_are_told_apart_among_many_living_and_dead():
    storages = [sc.full(64, number, "int32") for number in range(300)]
    exports = [torch.from_dlpack(storage) for storage in storages]
    del storages[::2], exports[::2]
    storages += [sc.full(64, -number, "int32") for number in range(300)]
    exports += [torch.from_dlpack(storage) for storage in storages[150:]]
    for storage, export in zip(storages, exports, strict=True):
        back = sc.asstorage(export[3:])
        assert (back.offset, storage.ref_count) == (3, 3)
