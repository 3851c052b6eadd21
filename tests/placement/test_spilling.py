"""Allocations that leave their device and come back."""

import contextlib
import functools
import gc
import itertools
import pickle
import random
import sys
import threading

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from storage_core._base.locks import lock
from storage_core._memory.garbage import collect_garbage
from storage_core._placement import spilling
from storage_core._placement.devices import host_context
from storage_core._placement.tiers import tiers
from storage_core.testing.samples import noise
from storage_core.testing.threads import together
from tests.memory.holders import (
    PATIENCE_SECONDS,
    held_elsewhere,
    require_unguarded,
    start,
    wait_until,
    waiters,
)
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.support.spy import EVERYTHING, Spy
from tests.testing import right

KIB = 1024
PROFILES = {"bare": (), "queued": (backend.Streams,), "complete": EVERYTHING}


@pytest.fixture(params=PROFILES)
def spy(install_backend, request):
    return Spy(install_backend, *PROFILES[request.param])


@pytest.fixture(params=["opencl:0", "wgpu:0", "cuda:0"])
def device(request):
    gc.collect()
    yield need_device(request.param)
    sc.set_limit(request.param, None)


def layers_on(device, count, nbytes=4 * KIB):
    return [sc.full(nbytes, number, "uint8", device) for number in range(count)]


@contextlib.contextmanager
def full_host():
    gc.collect()
    sc.set_limit("cpu", tiers[host_context()].in_use())  # With what all devices have pinned.
    try:
        yield
    finally:
        sc.set_limit("cpu", None)


@contextlib.contextmanager
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def use(storage, write=False):
    with storage.native(write=write):
        pass


def test_a_sleeping_model_leaves_the_device_empty_and_wakes_with_its_values(spy):
    data = noise(1000, "int16")
    flat = sc.asstorage(data, device=spy.first)
    model = {"flat": flat[5:], "matrix": sc.Tensor(flat, (10, 100)).T, "none": flat[:0].clone()}
    sc.spill(model)
    sc.empty_cache(spy.first)
    stats = sc.memory_stats(spy.first)
    assert (stats.reserved_bytes, stats.spilled_bytes) == (0, 2048)
    assert (flat.is_spilled, flat.device, flat.ref_count) == (True, sc.Device(spy.first), 3)
    assert model["matrix"].clone().tobytes() == data.reshape(10, 100).T.tobytes()
    assert (flat.is_spilled, sc.memory_stats(spy.first).spilled_bytes) == (False, 0)


@pytest.mark.parametrize(
    "read",
    [
        lambda s: s.clone(),
        lambda s: s.to(dtype="int32"),
        lambda s: sc.astensor(s).take(range(len(s)), 0),
        lambda s: pickle.loads(pickle.dumps(s)),
        lambda s: s.to("opencl:1"),
        lambda s: sc.prefetch(s) or s,
        lambda s: s[:1].fill(0) or s,
        lambda s: use(s) or s,
    ],
)
def test_any_later_use_gives_the_right_values(device, read):
    storage = sc.asstorage(range(100), "uint8", device)
    sc.spill(storage)
    sc.full(100, 255, "uint8", device)  # This takes the block that it had.
    assert read(storage).tolist() == list(range(100))


def test_the_host_reads_spilled_bytes_where_they_are(spy, tmp_path):
    matrix = sc.astensor(np.arange(6).reshape(2, 3), device=spy.first)
    sc.spill(matrix)
    sc.set_limit(spy.first, 0)
    sc.save(tmp_path / "file", {"w": matrix.T})
    assert sc.load(tmp_path / "file")["w"].tolist() == matrix.T.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (str(matrix[1]), matrix.is_spilled) == ("[3 4 5]", True)


def test_bytes_that_were_not_written_are_not_downloaded_again(spy):
    (storage,) = layers_on(spy.first, 1)

    def downloads(step):
        sc.prefetch(storage)
        step()
        before = sc.memory_stats(spy.first).downloaded_bytes
        sc.spill(storage)
        return sc.memory_stats(spy.first).downloaded_bytes > before

    assert downloads(storage.clone)
    assert not downloads(storage.clone)
    assert downloads(lambda: use(storage[:1], write=True))
    assert downloads(lambda: sc.empty_cache(spy.first))
    assert downloads(lambda: sc.empty_cache("cpu"))


def test_prefetch_does_not_wait(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    layers = layers_on(spy.first, 3)
    sc.spill(layers)
    spy.calls.clear()
    with sc.stream(spy.first):
        sc.prefetch(tuple(layers))
    assert spy.calls.count("write") == 3
    assert not [name for name in spy.calls if name.endswith("synchronize")]
    assert [layer.clone()[:1].tolist() for layer in layers] == [[0], [1], [2]]


@pytest.mark.parametrize("name", ["cpu", "opencl:0"])
def test_discarded_bytes_come_back_as_zeros(name):
    cache = sc.full((10, 25), 7, device=need_device(name))
    for part in (cache[1:], cache[:, ::2], cache.storage[:-1]):
        with pytest.raises(sc.InvalidArgumentError, match="whole allocation"):
            sc.spill([cache, part], discard=True)
    with pytest.raises(sc.ReadOnlyError):
        sc.spill(cache.broadcast_to((10, 25)), discard=True)
    assert cache.to_numpy().all()
    before = sc.memory_stats(name).downloaded_bytes
    sc.spill(cache.T, discard=True)
    assert (cache.is_spilled, sc.memory_stats(name).downloaded_bytes) == (name != "cpu", before)
    assert not cache.to_numpy().any()


def test_on_cpu_and_meta_nothing_moves():
    storages = [sc.zeros(4), sc.asstorage(np.ones(4)), sc.zeros(4, device="meta")]
    sc.spill(storages)
    sc.prefetch(storages)
    assert not any(storage.is_spilled for storage in storages)
    array = storages[0].numpy()
    for held in storages[:2]:
        with pytest.raises(sc.BorrowError):
            sc.spill(held, discard=True)
    del array
    sc.spill(storages[0], discard=True)


@pytest.mark.parametrize("x", [None, np.ones(2), [1], {"a": "b"}])
def test_anything_but_storages_and_tensors_is_refused(x):
    for call in (sc.spill, sc.prefetch):
        with pytest.raises(sc.InvalidArgumentError, match="Storage"):
            call(x)


def test_memory_whose_address_is_out_is_refused_before_any_moves(install_backend):
    device = Spy(install_backend, *EVERYTHING).first
    idle, busy = layers_on(device, 2)
    adopted = sc.from_native(np.zeros(4, "uint8"), 4, "uint8", device)
    with pytest.raises(sc.BorrowError, match="adopted"):
        sc.spill([idle, adopted])
    for hold in (lambda guard: guard, held_elsewhere):
        with hold(busy[:1].native(write=False)), pytest.raises(sc.BorrowError, match="native"):
            sc.spill([idle, busy[1:]])
    assert not idle.is_spilled


def test_an_export_holds_its_memory_in_place_and_counts_as_a_write():
    storage = sc.full(64, 1, "uint8", need_device("cuda:0"))
    sc.spill(storage)
    capsule = storage.__dlpack__()
    assert not storage.is_spilled
    with pytest.raises(sc.BorrowError, match="another library"):
        sc.spill(storage)
    del capsule
    before = sc.memory_stats("cuda").downloaded_bytes
    sc.spill(storage)
    assert sc.memory_stats("cuda").downloaded_bytes == before + 64
    assert storage.__cuda_array_interface__["shape"] == (64,)
    with pytest.raises(sc.BorrowError, match="array interface"):
        sc.spill(storage)


def test_a_limit_spills_down_at_once_and_each_call_sets_spill_anew(spy):
    layers = layers_on(spy.first, 4)
    with layers[0].native(write=False):
        sc.set_limit(spy.first, 4 * KIB, spill=True)
        assert [layer.is_spilled for layer in layers] == [False, True, True, True]
        assert sc.memory_stats(spy.first).reserved_bytes == 4 * KIB
        with pytest.raises(sc.OutOfMemoryError):
            use(layers[1])
    use(layers[1])
    with pytest.raises(sc.OutOfMemoryError):
        sc.empty(5 * KIB, "uint8", spy.first)
    assert not layers[1].is_spilled  # Spilling it could not have helped.
    sc.set_limit(spy.first, 4 * KIB)
    with pytest.raises(sc.OutOfMemoryError):
        use(layers[2])
    assert [set(layer.tolist()) for layer in layers] == [{0}, {1}, {2}, {3}]


def test_a_full_device_spills_too(install_backend):
    spy = Spy(install_backend)
    spy.room = 12 * KIB
    sc.set_limit(spy.first, None, spill=True)
    layers = layers_on(spy.first, 10)
    assert [set(layer.clone().tolist()) for layer in layers] == [{n} for n in range(10)]


@pytest.mark.parametrize("habit", ["plain", "twice", "prefetching"])
def test_a_model_that_is_read_in_a_loop_keeps_part_of_itself_on_the_device(install_backend, habit):
    spy = Spy(install_backend)
    sc.set_limit(spy.first, 21 * 4 * KIB, spill=True)
    layers, activation = layers_on(spy.first, 40), sc.zeros(KIB, device=spy.first)

    def uploads_in_one_pass():
        spy.calls.clear()
        for number, layer in enumerate(layers):
            if habit == "prefetching":
                sc.prefetch(layers[(number + 1) % len(layers)])
            for _ in range(2 if habit == "twice" else 1):
                with sc.native(read=[layer], write=[activation]):
                    pass
        return spy.calls.count("write")

    counts = [uploads_in_one_pass() for _ in range(14)]
    # Least recently used would upload all 40, and no rule could manage with fewer than 20.
    assert max(counts[4:]) <= 25
    assert "read" not in spy.calls


def test_tiny_weights_stay_while_large_ones_take_turns(install_backend):
    device = Spy(install_backend).first
    sc.set_limit(device, 3000 * KIB, spill=True)
    model = [sc.zeros(size, "uint8", device) for size in [256 * KIB, 64] * 30]
    for _ in range(6):
        missed = []
        for weight in model:
            missed += [weight.nbytes] * weight.is_spilled
            with sc.native(read=[weight]):
                pass
    assert set(missed) == {256 * KIB}


def test_a_model_that_is_no_longer_used_gives_way(install_backend):
    spy = Spy(install_backend)
    sc.set_limit(spy.first, 12 * 4 * KIB, spill=True)
    old, new = layers_on(spy.first, 20), layers_on(spy.first, 10)
    for layer in old * 5 + new * 40:
        use(layer)
    assert not any(layer.is_spilled for layer in new)


def test_a_full_host_loses_no_value(install_backend):
    (storage,) = layers_on(Spy(install_backend).first, 1, 64 * KIB)
    storage.fill(9)
    with full_host(), pytest.raises(sc.OutOfMemoryError):
        sc.spill(storage)
    assert (storage.is_spilled, set(storage.tolist())) == (False, {9})


def test_dropping_a_spilled_storage_frees_its_host_copy(install_backend):
    gc.collect()
    device = Spy(install_backend).first
    before = sc.memory_stats("cpu").allocated_bytes
    layers = layers_on(device, 2)
    sc.spill(layers)
    assert sc.memory_stats("cpu").allocated_bytes == before + 8 * KIB
    del layers
    assert sc.memory_stats("cpu").allocated_bytes == before
    assert sc.memory_stats(device).spilled_bytes == 0


@pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("late", [False, True])
def test_a_failure_at_any_step_loses_no_value(spy, error, late):
    sc.set_limit(spy.first, 8 * KIB, spill=True)
    for nth in itertools.count(1):
        layers = layers_on(spy.first, 4)
        with spy.failing(error("injected"), nth=nth, late=late) as fault:
            try:
                sc.spill(layers[3])
                sc.prefetch(layers[0])
                layers[1].clone()
            except (sc.StorageError, KeyboardInterrupt):
                assert fault.hit
        require_unguarded(*layers)
        assert [set(layer.clone().tolist()) for layer in layers] == [{0}, {1}, {2}, {3}], fault.hit
        del layers, fault.error  # Its frames hold the storages.
        gc.collect(0)
        sc.empty_cache(spy.first)
        if spy.live:
            collect_garbage()
            sc.empty_cache(spy.first)
        assert not spy.live, fault.hit
        if not fault.hit:
            break
    assert nth > 4


def test_threads_and_streams_work_on_four_times_the_limit(device):
    threads, size = 4, 16 * KIB
    limit = sc.memory_stats(device).allocated_bytes + 12 * size
    sc.set_limit(device, limit, spill=True)
    shared = layers_on(device, 8, size)

    def work(seed):
        choices, own, values = random.Random(seed), layers_on(device, 10, size), list(range(10))
        with sc.stream(device):
            for _ in range(60):
                to, origin = choices.randrange(10), choices.randrange(8)
                match choices.randrange(5):
                    case 0:
                        own[to].copy_from(shared[origin])
                        values[to] = origin
                    case 1:
                        values[to] = choices.randrange(256)
                        own[to].fill(values[to])
                    case 2:
                        own[to] = own[to].clone()
                    case 3:
                        sc.prefetch(own[to])
                    case 4:
                        sc.spill(own[to])
                assert sc.memory_stats(device).reserved_bytes <= limit
                assert (own[to].to_numpy() == values[to]).all()

    together(*(functools.partial(work, seed) for seed in range(threads)))
    assert [set(layer.tolist()) for layer in shared] == [{n} for n in range(8)]


def test_a_trace_counts_an_allocation_once_however_often_it_returns(install_backend):
    device = Spy(install_backend).first
    with sc.trace() as trace:
        (storage,) = layers_on(device, 1)
        for _ in range(3):
            sc.spill(storage)
            use(storage)
    assert f"{device}: 4 KiB live in 1 allocation" in trace.report()


def test_a_load_larger_than_the_limit_uploads_each_byte_once(install_backend, tmp_path):
    device = Spy(install_backend, backend.Fill).first
    sc.save(tmp_path / "model", {str(n): np.full(16 * KIB, n, "uint8") for n in range(16)})
    sc.set_limit(device, 64 * KIB, spill=True)
    model = sc.load(tmp_path / "model", device)
    assert sc.memory_stats(device).uploaded_bytes == 256 * KIB
    assert [set(tensor.tolist()) for tensor in model.values()] == [{n} for n in range(16)]


def test_threads_whose_launches_fit_only_one_at_a_time_all_succeed(install_backend):
    device = Spy(install_backend).first
    sc.set_limit(device, 16 * KIB, spill=True)
    entering = threading.Barrier(2)

    def launch_often(buffers):
        for _ in range(100):
            entering.wait(30)
            with sc.native(read=buffers[:2], write=buffers[2:]):
                pass
        assert [set(buffer.tolist()) for buffer in buffers] == [{0}, {1}, {2}]

    with eager_switching():
        together(*(functools.partial(launch_often, layers_on(device, 3)) for _ in range(2)))


def test_a_kept_host_copy_gives_way_when_the_host_is_full(install_backend):
    first, second = layers_on(Spy(install_backend).first, 2, 64 * KIB)
    sc.spill(first)
    use(first)
    with full_host():
        sc.spill(second)
    assert (second.is_spilled, set(first.tolist()), set(second.tolist())) == (True, {0}, {1})


def test_a_held_refusal_keeps_no_storage_alive(install_backend):
    device = Spy(install_backend).first
    layers = layers_on(device, 4, 64 * KIB)
    sc.set_limit(device, 256 * KIB, spill=True)
    with full_host(), pytest.raises(sc.OutOfMemoryError) as held:
        sc.empty(64 * KIB, "uint8", device)
    del layers
    assert sc.memory_stats(device).allocated_bytes == 0, held


def test_a_spilled_source_reaches_another_device_without_coming_back(spy):
    (storage,) = layers_on(spy.first, 1)
    storage.fill(5)
    sc.spill(storage)
    assert (set(storage.to(spy.second).tolist()), len(storage.to("meta"))) == ({5}, 4 * KIB)
    assert storage.is_spilled


def test_threads_that_allocate_most_of_the_limit_are_never_refused(install_backend):
    device = Spy(install_backend).first
    sc.set_limit(device, 100 * KIB, spill=True)

    def allocate_often():
        for step in range(200):
            sc.empty((60 + step % 8 * 4) * KIB, "uint8", device)
        assert sc.memory_stats(device).reserved_bytes <= 100 * KIB

    with eager_switching():
        together(*[allocate_often] * 3)


def test_room_that_a_collection_frees_and_another_takes_is_made_again(install_backend):
    device, taken = Spy(install_backend).first, []
    sc.set_limit(device, 100 * KIB, spill=True)
    busy = sc.zeros(80 * KIB, "uint8", device)

    class Garbage:
        def __init__(self):
            self.block, self.itself = busy.native(write=True), self
            self.block.__enter__()

        def __del__(self):
            self.block.__exit__(None, None, None)
            taken.append(sc.full(80 * KIB, 7, "uint8", device))  # As another thread might.

    gc.disable()
    try:
        Garbage()
        wanted = sc.empty(80 * KIB, "uint8", device)
    finally:
        gc.enable()
    assert (wanted.is_spilled, taken[0].is_spilled) == (False, True)
    assert set(taken[0].tolist()) == {7}


def test_any_tree_is_spilled_and_prefetched(spy):
    layers = layers_on(spy.first, 2)
    tree = {"layers": [{"w": layers[0]}, (layers[1],)]}
    sc.spill(tree)
    assert all(layer.is_spilled for layer in layers)
    sc.prefetch(tree)
    assert not any(layer.is_spilled for layer in layers)


def test_a_write_that_lands_in_the_middle_of_a_spill_is_kept(install_backend, monkeypatch):
    """A finalizer or a signal handler can run between any two steps of the same thread."""
    device = Spy(install_backend).first
    (storage,) = layers_on(device, 1)
    read, writes = right.Handle.read, [7]

    def read_and_then_write(*arguments):
        read(*arguments)
        while writes:
            storage.fill(writes.pop())

    monkeypatch.setattr(right.Handle, "read", read_and_then_write)
    sc.set_limit(device, 4 * KIB, spill=True)
    other = sc.empty(4 * KIB, "uint8", device)
    assert (writes, storage.is_spilled, other.is_spilled) == ([], True, False)
    assert set(storage.tolist()) == {7}


@pytest.mark.parametrize("way", ["put", "strided"])
def test_a_scattered_download_into_pinned_memory_does_not_wait(install_backend, way):
    spy = Spy(install_backend, *EVERYTHING)
    data = noise(2 * 8 * 6, "int16").reshape(2, 8, 6)
    cache, expected = sc.astensor(data, device=spy.first), np.zeros_like(data)
    pinned = sc.zeros(data.shape, "int16", pinned_for=spy.first)
    spy.calls.clear()
    if way == "put":
        pinned.put([0, 7], cache, 1, source_indices=[5, 2], non_blocking=True)
        expected[:, [0, 7]] = data[:, [5, 2]]
    else:
        pinned[:, ::2, 1:].copy_from(cache[:, 4:, :5], non_blocking=True)
        expected[:, ::2, 1:] = data[:, 4:, :5]
    assert not [name for name in spy.calls if name.endswith("synchronize")]
    assert pinned.tobytes() == expected.tobytes()


def test_a_finalizer_in_the_middle_of_a_move_can_read_what_spill_is_waiting_for(install_backend):
    device = Spy(install_backend).first
    (storage,) = layers_on(device, 1)
    sc.set_limit(device, 4 * KIB, spill=True)
    tier = tiers[storage._view.allocation.context]
    back_up, spiller = tier.back_up, threading.Thread(target=sc.spill, args=(storage,), daemon=True)

    def with_a_finalizer(allocations):
        if spiller.ident is None:
            spiller.start()
            spiller.join(0.05)
            with storage.native(write=False, timeout=2):
                pass
        return back_up(allocations)

    tier.back_up = with_a_finalizer
    spilling.evict(tier, 1)
    spiller.join()
    assert (storage.is_spilled, set(storage.tolist())) == (True, {0})


def test_a_move_keeps_no_other_thread_waiting(install_backend):
    device = Spy(install_backend).first
    (storage,) = layers_on(device, 1)
    sc.set_limit(device, 4 * KIB, spill=True)
    tier = tiers[storage._view.allocation.context]
    back_up, unused = tier.back_up, [storage]

    def while_another_thread_writes(allocations):
        while unused:
            require_unguarded(unused.pop())
        return back_up(allocations)

    tier.back_up = while_another_thread_writes
    sc.empty(4 * KIB, "uint8", device)
    assert (unused, storage.is_spilled) == ([], True)


def test_a_finalizer_in_the_middle_of_a_return_can_wait_for_the_thread_that_is_next(
    install_backend, monkeypatch
):
    first, second, held = layers_on(Spy(install_backend).first, 3)
    sc.spill([first, second])
    write, others, seen = right.Handle.write, [], []

    def bring_back_the_second():
        with held.native(write=True):
            use(second)

    def with_a_finalizer(*arguments):
        monkeypatch.setattr(right.Handle, "write", write)
        others.append(start(bring_back_the_second))
        wait_until(waiters)
        with held.native(write=False, timeout=PATIENCE_SECONDS):
            seen.extend(held.clone().tolist())
        write(*arguments)

    monkeypatch.setattr(right.Handle, "write", with_a_finalizer)
    use(first)
    others[0].result(PATIENCE_SECONDS)
    assert [set(first.tolist()), set(second.tolist()), set(seen)] == [{0}, {1}, {2}]


def test_a_finalizer_under_the_lock_does_not_wait_for_a_thread_that_needs_it():
    storage = sc.zeros(1)
    with held_elsewhere(storage.writing()), lock, pytest.raises(sc.BorrowError, match="finalizer"):
        storage.reading(timeout=PATIENCE_SECONDS).__enter__()


@pytest.mark.pure_python
@pytest.mark.posix("fork")
def test_a_child_is_refused_a_storage_wherever_its_spill_was_at_the_fork():
    run_python(f"""
        import storage_core as sc
        from tests.ipc.forking import assert_refused, fork_at_every_line

        storage = sc.full(1024, 3, device={need_device("opencl:0")!r})
        sc.spill(storage.clone())

        def work():
            sc.spill(storage)
            sc.spill(storage, discard=True)

        assert fork_at_every_line(work, lambda: assert_refused(storage.tolist, storage.cpu)) > 100
    """)


def test_scratch_that_can_never_fit_spills_nothing(device):
    sc.set_limit(device, sc.memory_stats(device).allocated_bytes + 2**20, spill=True)
    table, others = sc.full((16, 1024), 3, "float32", device), sc.zeros(1024, device=device)
    rows, target = np.random.default_rng(0).integers(0, 16, 1000), sc.zeros((1000, 1024))
    target.put(np.arange(1000), table, 0, source_indices=rows)
    assert (target.numpy() == 3).all()
    assert not others.is_spilled
