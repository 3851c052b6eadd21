"""Shared memory between real processes. Each test runs in an interpreter of its own."""

import sys
import textwrap

import pytest

from tests.support.parts import need_module
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

every_method = pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])

PRELUDE = """
import multiprocessing, os, resource, signal, time
from concurrent.futures import ProcessPoolExecutor
import storage_core as sc
from tests.ipc import workers

def start(target, *args):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process

def finish(process):
    process.join()
    assert process.exitcode == 0
"""


def run(program, method="fork"):
    choice = f"context = multiprocessing.get_context({method!r})\n"
    result = run_python(PRELUDE + choice + textwrap.dedent(program), timeout=60)
    assert "Traceback" not in result.stderr
    assert "leaked" not in result.stderr


@every_method
def test_writes_show_on_both_sides_of_arguments_and_queues(method):
    run(
        """
        grid = sc.to_shared(sc.Tensor(sc.zeros(6), (2, 3)))
        requests, replies = context.Queue(), context.Queue()
        worker = start(workers.converse, grid.T[::-2], requests, replies)
        later = sc.to_shared(sc.zeros(4))
        later.fill(5)
        requests.put(later[1:3])
        assert replies.get() == [5, 5]
        theirs = replies.get()
        finish(worker)
        # The worker has gone, and neither its memory nor ours went with it.
        assert grid.storage.tolist() == [1, 0, 1, 1, 0, 1]
        assert (later.tolist(), theirs.tolist()) == ([5, 2, 2, 5], [7, 7, 7])
        """,
        method,
    )


@every_method
def test_an_executor_takes_and_returns_references(method):
    run(
        """
        with ProcessPoolExecutor(1, context) as pool:
            theirs = pool.submit(sc.to_shared, sc.zeros(2)).result()
            ours = sc.to_shared(sc.zeros(8))
            list(pool.map(workers.fill, [theirs, *(ours[n : n + 1] for n in range(8))], range(9)))
            pool.submit(workers.fill, theirs[1:], 4).result()
        assert (theirs.tolist(), ours.tolist()) == ([0, 4], list(range(1, 9)))
        """,
        method,
    )


@every_method
def test_a_worker_that_has_finished_waits_for_its_message_to_be_read(method):
    run(
        """
        sc.to_shared({})
        replies = context.Queue()
        worker = start(workers.reply, replies)
        while replies.empty():
            time.sleep(0.01)
        worker.join(0.2)
        assert replies.get().tolist() == [7, 7, 7]
        finish(worker)
        """,
        method,
    )


def test_a_message_from_an_ended_worker_is_refused_unless_the_memory_is_known():
    run("""
        from storage_core._ipc import fd_passing
        fd_passing.LINGER_SECONDS = 0.01
        ours, replies = sc.to_shared(sc.zeros(2)), context.SimpleQueue()
        finish(start(workers.reply, replies, ours[1:]))
        replies.get()[0].fill(1)
        assert ours.tolist() == [0, 1]

        finish(start(workers.reply, replies))
        try:
            replies.get()
        except sc.DeviceUnavailableError as error:
            assert "before joining" in str(error)
        else:
            raise AssertionError("memory came from nowhere")
    """)


def test_a_forked_child_and_its_parent_never_hand_out_the_same_range():
    run("""
        first = sc.to_shared(sc.zeros(3))
        replies = context.SimpleQueue()
        worker = start(workers.reply, replies)
        theirs = replies.get()
        ours = sc.to_shared(sc.full(3, 1))
        finish(worker)
        assert (theirs.tolist(), ours.tolist()) == ([7, 7, 7], [1, 1, 1])
    """)


def test_thousands_of_buffers_fit_under_a_limit_of_256_descriptors():
    run(
        """
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        storages = [sc.to_shared(sc.zeros(4)) for _ in range(2000)]
        requests = context.Queue()
        requests.put(storages[:1000])
        for storage in storages[1000:]:
            requests.put(storage)
        finish(start(workers.number_all, requests, 1000))
        assert [storage.tolist()[0] for storage in storages] == list(range(2000))
        assert len(workers.arena_descriptors()) == 2
        """,
        "spawn",
    )


def test_running_out_of_descriptors_is_a_typed_error_that_passes():
    run("""
        source, share = sc.zeros(4), sc.to_shared
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            share(source)
        except sc.BackendError as error:
            assert "ulimit -n" in str(error)
        else:
            raise AssertionError("no descriptor was free")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert share(source).tolist() == [0] * 4
    """)


def test_nothing_is_left_when_every_holder_is_killed(tmp_path):
    run(f"""
        import tempfile
        tempfile.tempdir = {str(tmp_path)!r}

        def own(pipe):
            shared = sc.to_shared(sc.zeros(2**20))
            pipe.send(shared)
            pipe.send(shared)
            signal.pause()

        def read(pipe):
            shared = pipe.recv()
            pipe.send(workers.mapping_of(shared))
            signal.pause()

        owners_end, readers_end = context.Pipe()
        holders = [start(own, owners_end), start(read, readers_end)]
        # A file with no name, in no folder, cannot outlast its holders.
        mapping = owners_end.recv()
        assert workers.ARENA in mapping and mapping.endswith(" (deleted)")
        for holder in holders:
            holder.kill()
            holder.join()
        assert not os.listdir(tempfile.tempdir)
        assert not [name for name in os.listdir("/dev/shm") if "storage_core" in name]
        try:
            readers_end.recv()
        except sc.DeviceUnavailableError:
            pass
        else:
            raise AssertionError("the memory outlived its holders")
    """)


def test_results_of_200_short_lived_workers_fit_under_a_limit_of_128_descriptors():
    run("""
        workers.share_number(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with context.Pool(2, maxtasksperchild=1) as pool:
            results = pool.map_async(workers.share_number, range(200), chunksize=1).get(45)
            assert [each.tolist() for each in results] == [[n] * 3 for n in range(200)]
            pool.apply(workers.fill, (results[0], 9))
            assert results[0].tolist() == [9] * 3
            try:
                pool.apply(workers.fill, (results[-1], 9))
            except sc.BackendError as error:
                assert "to_shared(x.clone())" in str(error)
            else:
                raise AssertionError("it was sent without a descriptor")
            pool.apply(workers.fill, (sc.to_shared(results[-1].clone()), 9))
        # It is shared all the same: a forked child writes to it.
        finish(start(workers.fill, results[-1], 5))
        assert results[-1].tolist() == [5] * 3
    """)


def test_a_gap_among_the_low_descriptors_is_not_taken_for_plenty():
    run("""
        workers.share_number(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        replies, results = context.SimpleQueue(), []
        low = [os.open(os.devnull, os.O_RDONLY) for _ in range(60)]
        for _ in range(30):
            worker = start(workers.reply, replies)
            # A Pool leaves such a gap whenever it has closed the pipes of a finished worker.
            os.close(low.pop())
            os.close(low.pop())
            results.append(replies.get())
            low[:0] = [os.open(os.devnull, os.O_RDONLY) for _ in range(2)]
            finish(worker)
        assert [each.tolist() for each in results] == [[7] * 3] * 30
        assert len(os.listdir("/proc/self/fd")) < 100
    """)


def test_a_pool_result_that_cannot_be_received_raises_on_use_and_the_pool_goes_on():
    run("""
        workers.share_number(0)
        with context.Pool(1, maxtasksperchild=1) as pool:
            later = context.Event()
            initial = multiprocessing.active_children()
            # The callback keeps the Pool from reading until the next worker has come and gone.
            pool.apply_async(int, callback=lambda _: later.wait(20))
            lost = pool.apply_async(workers.share_and_die)
            while not (second := set(multiprocessing.active_children()) - set(initial)):
                time.sleep(0.01)
            while second & set(multiprocessing.active_children()):
                time.sleep(0.01)
            later.set()
            for result in lost.get(10).values():
                try:
                    result.tobytes()
                except sc.DeviceUnavailableError as error:
                    assert "has ended" in str(error)
                else:
                    raise AssertionError("memory came from nowhere")
            assert pool.apply(workers.share_number, (4,)).tolist() == [4] * 3
    """)


def test_a_worker_waits_only_for_the_queues_that_it_has_not_given_up_on():
    run("""
        workers.share_number(0)
        replies, abandoned = context.Queue(), context.Queue()
        worker = start(workers.reply_and_give_up, replies, abandoned)
        worker.join(0.5)
        assert replies.get().tolist() == [7, 7, 7]
        worker.join(3)
        assert worker.exitcode == 0
    """)


def test_the_workers_of_a_data_loader_that_is_left_early_end_at_once():
    need_module("torch")
    run("""
        from torch.utils.data import DataLoader
        loader = DataLoader(
            range(100), None, num_workers=2, collate_fn=workers.share_number,
            multiprocessing_context=context,
        )
        batches = iter(loader)
        first = next(batches)
        time.sleep(0.3)  # The workers send batches that nobody will read.
        children, began = multiprocessing.active_children(), time.monotonic()
        del batches
        assert time.monotonic() - began < 4
        assert [child.exitcode for child in children] == [0, 0]
        assert first.tolist() == [0] * 3
    """)


def test_keeping_the_labels_of_some_batches_keeps_only_their_pages():
    run("""
        labels = []
        with ProcessPoolExecutor(2, context) as pool:
            for number in range(200):
                batch = pool.submit(workers.batch, number).result()
                assert (batch["x"].numpy() == number).all()
                if number % 20 == 0:
                    labels.append(batch["label"])
            assert 2**20 <= sc.memory_stats("cpu").shared_bytes < 4 * 2**20
        del batch
        assert sc.memory_stats("cpu").shared_bytes <= 10 * resource.getpagesize()
        assert [each.tolist() for each in labels] == [[n] * 8 for n in range(0, 200, 20)]
    """)


@every_method
def test_what_only_a_child_holds_lasts_until_it_is_killed(method):
    run(
        """
        kept, given = sc.to_shared([sc.full(1, 1), sc.full(2**20, 2)])
        ours, theirs = context.Pipe()
        child = start(workers.hold_until_killed, theirs, given)
        del given
        assert sc.memory_stats("cpu").shared_bytes >= 4 * 2**20
        ours.send("dropped")
        seen, received = ours.recv()
        assert seen == [2] and sc.memory_stats("cpu").shared_bytes >= 8 * 2**20
        child.kill()
        child.join()
        deadline = time.monotonic() + 20
        # No call of ours is needed. The second page is where the next object would start.
        while max(workers.arena_descriptors()) > 2 * resource.getpagesize():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert (kept.tolist(), received.tolist()) == ([1], [3])
        """,
        method,
    )


def test_a_forked_child_that_drops_its_copy_leaves_the_parent_its_own():
    run("""
        held = [sc.to_shared(sc.full(2**16, 2))]
        finish(start(held.clear))
        assert sc.memory_stats("cpu").shared_bytes == 2**18
        assert (held[0].numpy() == 2).all()
    """)
