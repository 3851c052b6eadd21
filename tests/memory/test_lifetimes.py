"""Who keeps an allocation alive, and what dropping the last owner does."""

import gc
import weakref

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.locks import lock
from storage_core.testing.threads import together
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.support.spy import EVERYTHING, Spy


def kept_after(block):
    with block as array:
        return array


@pytest.mark.parametrize(
    "keep",
    [
        lambda s: s.numpy(),
        lambda s: kept_after(s.reading()),
        lambda s: kept_after(s.writing()),
        lambda s: kept_after(s.native(write=False)).buffer.view("int32"),
    ],
    ids=["numpy", "reading", "writing", "native"],
)
def test_an_array_keeps_its_block_out_of_the_pool(keep):
    array = keep(sc.full(1024, 7, "int32"))[:1024]
    others = [sc.zeros(1024, "int32") for _ in range(8)]
    sc.empty_cache("cpu")
    assert not any(np.shares_memory(array, other.numpy()) for other in others)
    assert array.tolist() == [7] * 1024


def test_an_allocation_never_moves():
    storage = sc.zeros(1024)
    address = storage.numpy().ctypes.data
    storage.copy_from(np.ones(1024, "float32"))
    storage.fill(2)
    sc.empty_cache()
    assert storage.numpy().ctypes.data == address


def test_dropping_a_storage_calls_no_driver_and_takes_no_lock(install_backend):
    spy = Spy(install_backend, *EVERYTHING, total_bytes=8)
    storages = [sc.zeros(64, device=spy.first), sc.zeros(64, pinned_for=spy.first)]
    storages[0].copy_from(storages[1], non_blocking=True)
    spy.calls.clear()
    with lock:
        together(storages.clear)
    assert spy.calls == []


@pytest.mark.parametrize(
    "drain",
    [sc.memory_stats, sc.synchronize, sc.empty_cache, lambda device: sc.empty(1, device=device)],
    ids=["memory_stats", "synchronize", "empty_cache", "allocation"],
)
def test_the_next_call_frees_what_a_finalizer_left(install_backend, drain):
    spy = Spy(install_backend, total_bytes=8 * 1024)
    sc.empty(4096, "uint8", spy.first)
    assert spy.calls == ["allocate"]
    drain(spy.first)
    assert spy.calls.count("free") == 1


def adopt(device):
    """Return adopted memory, and a weak reference to its owner."""
    owner = np.zeros(1)
    buffer = np.zeros(16, "uint8")
    return sc.from_native(buffer, 4, "int32", device, owner=owner), weakref.ref(owner)


def test_an_idle_foreign_owner_is_released_at_once(install_backend):
    storage, owner = adopt(Spy(install_backend, *EVERYTHING).first)
    storage.fill(3)
    assert storage.tolist() == [3] * 4
    assert owner() is not None
    del storage
    assert owner() is None


def test_a_foreign_owner_outlives_the_work_on_its_memory(install_backend):
    device = Spy(install_backend, *EVERYTHING).first
    storage, owner = adopt(device)
    storage.fill(3)
    del storage
    assert owner() is not None
    sc.synchronize(device)
    assert owner() is None


@pytest.mark.parametrize("non_blocking", [False, True])
def test_an_upload_does_not_keep_its_array(install_backend, non_blocking):
    target = sc.empty(4, "int64", Spy(install_backend, *EVERYTHING).first)
    data = np.arange(4)
    alive = weakref.ref(data)
    target.copy_from(data, non_blocking=non_blocking)
    del data
    assert alive() is None
    assert target.tolist() == [0, 1, 2, 3]


def test_the_interpreter_exits_quietly_with_storages_and_guards_alive():
    result = run_python("""
        import storage_core as sc

        def reader(storage):
            with storage.reading() as array:
                yield array

        cycle = [sc.zeros(1000), sc.zeros(1000, device="meta"), reader(sc.zeros(1000))]
        cycle += [next(cycle[-1]), cycle]
    """)
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("call", "error"),
    [("allocate", sc.OutOfMemoryError), ("stream", sc.InvalidArgumentError), ("load", EOFError)],
)
def test_an_error_does_not_keep_its_callers_storages(install_backend, tmp_path, call, error):
    spy, path = Spy(install_backend, *EVERYTHING), tmp_path / "model.safetensors"
    sc.save(path, {name: sc.zeros(2**22) for name in "abc"})
    spy.room = 2**10

    def give_up(done, total):
        if done:
            raise EOFError

    calls = {
        "allocate": lambda: sc.empty(spy.room, device=spy.first),
        "stream": lambda: sc.stream(need_device("opencl:0"), native="no queue"),
        "load": lambda: sc.load(path, progress=give_up),
    }

    def caller():
        storage = sc.zeros(4)
        with pytest.raises(error):
            calls[call]()
        return weakref.ref(storage)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
