"""What `to_shared` returns, and how long its memory lasts, seen from one process."""

import gc
import os
import pickle
import sys
import threading
import time
from collections import namedtuple
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import storage_core as sc
from storage_core._base.dtypes import NAMES
from tests.ipc.workers import arena_descriptors, mapping_of
from tests.support.parts import need_module
from tests.support.processes import run_python
from tests.testing import right

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

MIB = 2**20


def sent(value):
    """Take a value through the pickler of multiprocessing, and back into this process."""
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.fixture
def before():
    gc.collect()
    return arena_descriptors()


def test_every_dtype_is_copied_from_any_device_to_aligned_host_memory(device):
    noise = sc.asstorage(np.random.default_rng(0).bytes(48), device=device)
    shared = sc.to_shared({name: noise.view(name) for name in NAMES})
    assert list(shared) == list(NAMES)
    for name, storage in sent(shared).items():
        assert (storage.is_cpu, storage.dtype.name) == (True, name)
        assert storage.tobytes() == noise.tobytes()
        assert storage.numpy().ctypes.data % 64 == 0


def test_a_tensor_becomes_a_packed_writable_copy():
    array = np.arange(6.0).reshape(2, 3)
    array.flags.writeable = False
    shared = sc.to_shared(sc.astensor(array, requires_grad=True).T)
    assert (shared.is_contiguous, shared.requires_grad) == (True, True)
    np.testing.assert_array_equal(shared.numpy(), array.T)
    shared.storage.fill(9)
    assert array[0, 0] == 0


def test_shared_memory_is_neither_unique_nor_counted_nor_shared_again():
    source = sc.zeros(100)
    allocated = sc.memory_stats("cpu").allocated_bytes
    shared = sc.to_shared(source)
    assert (shared.ref_count, shared.is_unique, shared.offset) == (1, False, 0)
    assert sc.memory_stats("cpu").allocated_bytes == allocated
    view = shared[2:]
    assert sc.to_shared(view) is view
    assert sc.to_shared({"old": view, "new": source})["old"] is view


def test_one_tensor_under_two_names_stays_one():
    weight = sc.astensor([1, 2])
    shared = sent(sc.to_shared({"embedding": weight, "head": weight[:], "other": weight.clone()}))
    shared["embedding"].storage.fill(0)
    assert [shared[name].storage.tolist() for name in ("head", "other")] == [[0, 0], [1, 2]]


def test_any_array_in_any_tree_is_shared():
    torch = need_module("torch")
    weight, pair = torch.ones(2, 2, dtype=torch.bfloat16), namedtuple("Pair", "flat name")
    tree = {
        "tied": (weight, weight.detach()),
        "more": [{"a": np.arange(3)}, pair(sc.zeros(1), "x")],
    }
    shared = sc.to_shared({**tree, "step": 3, "none": None})
    sent(shared["tied"])[0].fill(5)
    sent(shared["more"][0])["a"][0] = 9
    assert (type(shared["tied"]), shared["tied"][1].tolist()) == (tuple, [[5, 5], [5, 5]])
    assert (shared["more"][0]["a"].tolist(), shared["step"], shared["none"]) == ([9, 1, 2], 3, None)
    assert (type(shared["more"][1].flat), shared["more"][1].name) == (sc.Storage, "x")
    assert sc.to_shared(weight).tolist() == weight.tolist() == [[1, 1], [1, 1]]
    assert sc.to_shared(np.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_dropping_one_object_frees_its_pages_and_spares_its_neighbours(before):
    sizes = [1, 5000, 64, MIB, 4096, 3, MIB + 1, 100]
    shared = sc.to_shared([sc.full(size, 7, "uint8") for size in sizes])
    assert sc.memory_stats("cpu").shared_bytes > 2 * MIB
    assert sc.memory_stats("meta").shared_bytes == 0
    export = shared[4].numpy()
    for index in 6, 4, 3, 1:
        del shared[index]
    assert max(arena_descriptors()) <= max(before, default=0) + 5 * os.sysconf("SC_PAGE_SIZE")
    assert all((array == 7).all() for array in (export, *(each.numpy() for each in shared)))


def test_a_message_that_is_read_again_never_gives_freed_memory():
    kept, message = sc.to_shared(sc.zeros(1)), ForkingPickler.dumps(sc.to_shared(sc.full(MIB, 5)))
    assert pickle.loads(message)[-1:].tolist() == [5]
    deadline = time.monotonic() + 30
    while sc.memory_stats("cpu").shared_bytes > MIB:
        assert time.monotonic() < deadline, "the memory outlived its last user"
    with pytest.raises(sc.DeviceUnavailableError, match="read before"):
        pickle.loads(message)
    assert kept.tolist() == [0]


def test_empty_objects_need_no_memory(before):
    shared = sent(sc.to_shared({"flat": sc.empty(0), "grid": sc.Tensor(sc.empty(0), (0, 3))}))
    assert (len(shared["flat"]), shared["grid"].shape, sc.to_shared({})) == (0, (0, 3), {})
    assert arena_descriptors() == before


def test_views_cross_with_their_geometry_and_share_guards():
    whole = sc.to_shared(sc.astensor(np.arange(24.0).reshape(4, 6), requires_grad=True))
    view, raw = sent(whole.T[::-2, 1:]), sent(whole.storage[2:4].view("uint8"))
    assert view.numpy().__array_interface__ == whole.T[::-2, 1:].numpy().__array_interface__
    assert (view.requires_grad, raw.offset, len(raw)) == (True, 16, 16)
    with whole.storage.reading(), pytest.raises(sc.BorrowError):
        raw.fill(0)


def test_a_subclass_crosses_by_reference():
    shared = sc.to_shared(sc.zeros(2))

    class Parameter(sc.Tensor):
        pass

    sent(Parameter(shared, (2,))).fill(4)
    assert shared.tolist() == [4, 4]


def test_a_read_only_view_crosses_read_only():
    shared = sc.to_shared(sc.zeros(4))
    with shared.reading() as array:
        view = sent(sc.asstorage(array))
    shared.fill(3)
    assert (view.readonly, view.tolist()) == (True, [3] * 4)


def test_ordinary_pickle_and_ordinary_objects_go_by_value():
    shared, private = sc.to_shared(sc.zeros(2)), sc.astensor([0.0, 0.0])
    for copy in pickle.loads(pickle.dumps(shared)), sent(shared.clone()), sent(private).storage:
        copy.fill(1)
    assert shared.tolist() == private.storage.tolist() == [0, 0]


def test_a_message_keeps_the_memory_until_it_is_read(before):
    message = ForkingPickler.dumps(sc.to_shared(sc.full(MIB, 5)))
    array = pickle.loads(message).numpy()
    assert len(message) < 1024
    assert (array == 5).all()
    del array
    # The sender's thread lets go of the memory just after it has handed it over.
    deadline = time.monotonic() + 30
    while arena_descriptors() != before:
        assert time.monotonic() < deadline, "the memory outlived its last user"
        time.sleep(0.001)
    with pytest.raises(sc.DeviceUnavailableError, match="read before"):
        pickle.loads(message)


def test_a_loop_that_shares_and_drops_does_not_grow(before):
    source = sc.zeros(MIB)
    for _ in range(40):
        shared = sc.to_shared(source)
        assert max(arena_descriptors()) <= 64 * MIB
    del shared
    assert arena_descriptors() == before


def test_threads_get_ranges_of_their_own():
    results = {}

    def share(number):
        results[number] = [sent(sc.to_shared(sc.full(20, number))) for _ in range(25)]

    threads = [threading.Thread(target=share, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [{x for s in results[n] for x in s.tolist()} for n in range(4)] == [{0}, {1}, {2}, {3}]


def test_a_default_socket_timeout_does_not_break_sending():
    run_python("""
        import pickle, socket, storage_core as sc
        from multiprocessing.reduction import ForkingPickler
        socket.setdefaulttimeout(0)
        assert pickle.loads(ForkingPickler.dumps(sc.to_shared(sc.full(1, 3)))).tolist() == [3]
    """)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: [1, 2], sc.InvalidArgumentError, "list holds no array"),
        (lambda: {"a": sc.zeros(1), "b": [object()]}, sc.UnsupportedDTypeError, "not data"),
        (lambda: {"a": sc.zeros(1), "b": sc.empty(1, device="meta")}, sc.MetaStorageError, "Meta"),
        (lambda: sc.Tensor(sc.zeros(1), 2**50, 0), sc.OutOfMemoryError, "4 PiB"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_anything_is_made(before, make, error, words):
    with pytest.raises(error, match=words):
        sc.to_shared(make())
    assert arena_descriptors() == before


def test_a_failed_download_gives_its_pages_back(install_backend, monkeypatch, before):
    def fail(*arguments):
        raise OSError("the bus is down")

    remote = sc.zeros(MIB, device=install_backend(right.Backend))
    monkeypatch.setattr(right.Handle, "read", fail)
    with pytest.raises(sc.BackendError, match="bus") as held:
        sc.to_shared({"first": sc.zeros(MIB), "second": remote})
    assert held.value.__traceback__ is not None
    assert sum(arena_descriptors()) <= sum(before) + 4 * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="every other test shows it here")
def test_a_python_without_memfd_still_leaves_no_name(monkeypatch, before):
    monkeypatch.delattr(os, "memfd_create")
    shared = sc.to_shared(sc.full(65 * MIB, 1, "uint8"))
    sent(shared[-1:]).fill(2)
    assert shared[-2:].tolist() == [1, 2]
    assert mapping_of(shared).endswith(" (deleted)")
    assert arena_descriptors() == before


def test_other_systems_get_a_clear_error(monkeypatch):
    source = sc.zeros(1)
    share = sc.to_shared
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(sc.DeviceUnavailableError, match="needs Linux, and this is darwin"):
        share(source)
