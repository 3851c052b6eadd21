"""Memory stays valid for finalizers: in a dead reference cycle, and at interpreter exit."""

import gc
import itertools

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_device
from tests.support.processes import run_python
from tests.support.spy import EVERYTHING, Spy

COUNT = 1024
SEVENS = [7] * COUNT


@pytest.fixture(params=["cpu", "opencl:0", "wgpu:0", "cuda:0"])
def device(request):
    return need_device(request.param)


class Cycle:
    """Calls `last_words` with the storage when the collector finalizes it."""

    def __init__(self, storage, last_words):
        self.storage, self.last_words, self.itself = storage, last_words, self

    def __del__(self):
        self.last_words(self.storage)


def read_after_reuse(storage):
    other = sc.zeros(COUNT, "int32", storage.device)
    assert not any(other.tolist())
    return storage.tolist()


def test_del_in_a_dead_cycle_reads_its_values(device):
    seen = []
    sc.empty_cache(device)
    Cycle(sc.full(COUNT, 7, "int32", device), lambda s: seen.append(read_after_reuse(s)))
    gc.collect()
    assert seen == [SEVENS]


def test_finally_of_a_generator_in_a_dead_cycle_reads_its_values():
    def generator(storage, cycle):
        try:
            yield
        finally:
            seen.append(read_after_reuse(storage))

    seen, cycle = [], []
    cycle.append(generator(sc.full(COUNT, 7, "int32"), cycle))
    next(cycle[0])
    del cycle
    gc.collect()
    assert seen == [SEVENS]


def test_a_storage_that_a_finalizer_keeps_has_its_block_until_it_is_dropped():
    kept = []
    gc.collect()
    before = sc.memory_stats("cpu").allocated_bytes
    Cycle(sc.full(COUNT, 7, "int32"), kept.append)
    gc.collect()
    assert read_after_reuse(kept[0]) == SEVENS
    assert sc.memory_stats("cpu").allocated_bytes == before + 4 * COUNT
    kept.clear()
    assert sc.memory_stats("cpu").allocated_bytes == before


def test_an_owner_is_finalized_after_the_finalizers_that_use_its_memory():
    class Owner:
        def __del__(self):
            memory.fill(-1)

    seen, memory = [], np.full(COUNT, 7, "int32")
    Cycle(
        sc.from_native(memory, COUNT, "int32", "cpu", owner=Owner()),
        lambda s: seen.append(s.tolist()),
    )
    gc.collect()
    assert seen == [SEVENS]
    assert memory[0] == -1


def test_an_adopted_buffer_outlives_the_finalizers_that_use_it():
    class Buffer(bytearray):
        def __del__(self):
            self[:] = bytes(len(self))

    seen = []
    Cycle(sc.from_native(Buffer(b"ab"), 2, "uint8", "cpu"), lambda s: seen.append(s.tobytes()))
    gc.collect()
    assert seen == [b"ab"]


def test_a_block_waits_for_the_kernel_of_a_generator_abandoned_inside_native():
    device = need_device("opencl:0")
    from tests.backends.opencl.gates import Gate, cl

    def generator(storage, cycle):
        with storage.native(write=True) as view:
            gate = Gate(view.stream)
            cl.enqueue_fill_buffer(view.stream, view.buffer, np.int32(-1), 0, view.nbytes)
            yield gate, view.buffer.int_ptr

    busy, other, cycle = sc.stream(device), sc.stream(device), []
    gc.collect()
    sc.empty_cache(device)
    # A collection in between could change the order of the finalizers: the storage's comes first.
    gc.disable()
    try:
        cycle.append(generator(sc.empty(COUNT, "int32", device), cycle))
        with busy:
            gate, in_use = next(cycle[0])
        del cycle
        gc.collect()
    finally:
        gc.enable()
    try:
        with other, sc.empty(COUNT, "int32", device).native(write=False) as view:
            assert view.buffer.int_ptr != in_use
    finally:
        gate.open()


@pytest.mark.parametrize("device", ["cpu", "opencl:0", "cuda:0"])
def test_del_at_interpreter_exit_reads_its_values(device):
    result = run_python(f"""
        import storage_core as sc
        from tests.support import cuda_simulator

        cuda_simulator.install_unless_on_gpu()

        class Reporter:
            def __del__(self):
                print(self.storage.tolist(), self.storage[1:].pin({device!r}).tobytes())
                print(self.storage[1:].clone().tobytes())

        reporter = Reporter()
        reporter.storage = sc.full(3, 97, "uint8", {need_device(device)!r})
    """)
    assert result.stdout == "[97, 97, 97] b'aa'\nb'aa'\n", result.stderr


class Wrapper:
    """Owns some memory, and holds the Storage that shows it."""

    def __init__(self, memory, last_words=len):
        self.memory, self.last_words = memory, last_words
        self.parts = {"all": sc.from_native(memory, COUNT, "int32", "cpu", owner=self)}

    def __del__(self):
        self.last_words(self.parts["all"])
        self.memory.fill(-1)


@pytest.mark.parametrize(
    "hold", [lambda s: s[1:], lambda s: sc.astensor(s)[::2], lambda s: s.numpy(), np.from_dlpack]
)
def test_an_owner_that_holds_its_storage_is_collected_with_the_last_user(hold):
    memory = np.full(COUNT, 7, "int32")
    user = hold(Wrapper(memory).parts["all"])
    gc.collect()
    assert set(user.tolist()) == {7}
    del user
    gc.collect()
    assert memory[0] == -1


def test_such_an_owner_outlives_an_open_block_and_queued_work(install_backend):
    memory = np.full(COUNT, 7, "int32")
    with Wrapper(memory).parts["all"].native(write=False):
        gc.collect()
        assert memory[0] == 7
    spy = Spy(install_backend, *EVERYTHING)
    memory = np.full(4 * COUNT, 7, "uint8")
    owner = Cycle(None, lambda _: memory.fill(0))
    owner.storage = sc.from_native(memory, memory.size, "uint8", spy.first, owner=owner)
    copy = owner.storage.clone()
    del owner
    gc.collect()
    assert set(copy.tolist()) == {7}
    sc.synchronize(spy.first)
    gc.collect()
    assert memory[0] == 0


def test_a_finalizer_in_the_cycle_of_an_owner_gets_a_typed_error():
    def read(storage):
        with pytest.raises(sc.BorrowError, match="owner") as caught:
            storage.tolist()
        seen.append(caught.type)

    seen = []
    Wrapper(np.full(COUNT, 7, "int32"), read)
    gc.collect()
    assert seen == [sc.BorrowError]


def test_a_finalizer_may_allocate_while_the_pool_looks_through_its_cache(monkeypatch):
    def with_a_finalizer(bucket, count):
        iterator = itertools.islice(bucket, count)
        monkeypatch.undo()
        taken.append(sc.empty(COUNT, "uint8", "meta"))
        return iterator

    sc.empty_cache("meta")
    taken = [sc.empty(COUNT, "uint8", "meta") for _ in range(3)]
    taken.clear()
    monkeypatch.setattr("storage_core._memory.pool.islice", with_a_finalizer)
    sc.empty_cache("meta")
    assert (len(taken), sc.memory_stats("meta").cached_bytes) == (1, 0)
