"""The plugin's streams and events, called as the core calls them."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from storage_core.backend import Streams
from tests.support.parts import need_module
from tests.support.processes import run_python

cl = need_module("pyopencl")


@pytest.fixture
def streams(backend):
    return backend.capability(0, Streams)


@pytest.fixture
def handle(backend, streams):
    """Give a block that holds the bytes 1, 2, 3, 4."""
    handle, stream = backend.allocate(0, 4), streams.create()
    handle.write(0, memoryview(bytes([1, 2, 3, 4])), stream)
    stream.synchronize()
    return handle


def poll(event):
    while not event.done():
        pass


@pytest.mark.parametrize(
    "see_it_end",
    [
        pytest.param(lambda streams, stream, event: poll(event), id="Event.done"),
        pytest.param(lambda streams, stream, event: event.synchronize(), id="Event.synchronize"),
        pytest.param(lambda streams, stream, event: stream.synchronize(), id="Stream.synchronize"),
        pytest.param(lambda streams, stream, event: streams.synchronize(), id="device"),
    ],
)
@pytest.mark.parametrize("method", ["read", "write"])
def test_a_host_buffer_is_kept_until_its_copy_is_seen_to_end(
    streams, handle, hold, method, see_it_end
):
    stream, array = streams.create(), np.zeros(4, np.uint8)
    alive = weakref.ref(array)
    gate = hold(stream)
    getattr(handle, method)(0, array.data, stream)
    event = stream.record()
    del array
    assert not event.done()
    assert alive() is not None

    gate.open()
    see_it_end(streams, stream, event)
    assert alive() is None


def test_an_event_does_not_wait_for_later_copies(streams, handle, hold):
    stream = streams.create()
    event = stream.record()
    gate = hold(stream)
    handle.read(0, memoryview(bytearray(4)), stream)
    event.synchronize()
    assert gate.is_shut


@pytest.mark.parametrize("wrapped", [False, True], ids=["created", "wrapped"])
def test_a_dropped_stream_neither_blocks_nor_escapes_synchronize(streams, handle, hold, wrapped):
    stream = streams.wrap(cl.CommandQueue(handle.native.context)) if wrapped else streams.create()
    target = bytearray(4)
    gate = hold(stream)
    handle.read(0, memoryview(target), stream)
    del stream
    streams.create()  # A moment at which dropped streams are forgotten.
    assert gate.is_shut

    gate.open_soon()
    streams.synchronize()
    assert list(target) == [1, 2, 3, 4]


def test_dropped_streams_do_not_pile_up(streams):
    queues = [weakref.ref(streams.create().queue) for _ in range(20)]
    streams.synchronize()
    assert not any(queue() for queue in queues)


@pytest.mark.filterwarnings("error")
def test_a_wrapped_queue_outlives_its_with_block(streams, handle):
    with cl.CommandQueue(handle.native.context) as queue:
        stream = streams.wrap(queue)
    target = bytearray(4)
    handle.read(0, memoryview(target), stream)
    stream.synchronize()
    assert list(target) == [1, 2, 3, 4]


@pytest.mark.parametrize("index", [0, 1], ids=["same device", "other device"])
def test_waiting_for_an_event_holds_the_stream_but_not_the_host(backend, streams, hold, index):
    first, second = backend.capability(index, Streams).create(), streams.create()
    gate = hold(first)
    second.wait(first.record())
    assert gate.is_shut

    gate.open_soon()
    second.synchronize()
    assert not gate.is_shut


def test_two_devices_may_wait_for_each_other_in_turn(backend, streams, hold):
    first, second = streams.create(), backend.capability(1, Streams).create()
    gate = hold(first)
    for _ in range(50):
        second.wait(first.record())
        first.wait(second.record())
    assert gate.is_shut

    gate.open_soon()
    second.synchronize()
    assert not gate.is_shut


def test_a_failed_copy_is_reported_to_all_who_wait_for_it(
    backend, streams, handle, hold, monkeypatch
):
    # PoCL aborts the process when a real event fails.
    def refuse():
        raise RuntimeError("the copy ended with status -5")

    failed = SimpleNamespace(command_execution_status=cl.status_code.OUT_OF_RESOURCES, wait=refuse)
    monkeypatch.setattr(cl._cl, "_enqueue_read_buffer", lambda *args, **kwargs: failed)
    stream, second_follower = streams.create(), streams.create()
    follower, earlier_follower = (backend.capability(1, Streams).create() for _ in range(2))
    gate = hold(stream)
    earlier = stream.record()
    handle.read(0, memoryview(bytearray(4)), stream)
    event = stream.record()
    earlier_follower.wait(earlier)
    follower.wait(event)
    second_follower.wait(follower.record())
    gate.open()
    earlier_follower.synchronize()
    followers = [second_follower.synchronize, follower.synchronize]
    for wait in [*followers, event.synchronize, event.done, stream.synchronize]:
        with pytest.raises(RuntimeError, match="ended with status -5"):
            wait()
    streams.create().synchronize()


def test_copies_between_devices_finish_while_the_interpreter_exits(device, peer):
    program = f"""
        import atexit, queue, threading, time
        import pyopencl as cl
        import storage_core as sc

        def move_while_held(value):
            source = sc.full(4, value, "int32", "{device}")
            with source.native(write=True) as v:
                gate = cl.UserEvent(v.stream.context)
                cl.enqueue_barrier(v.stream, wait_for=[gate])
            requests.put(gate)
            return source.to("{peer}")

        def open_gates():
            while True:
                gate = requests.get()
                time.sleep(0.2)
                gate.set_status(cl.command_execution_status.COMPLETE)

        requests = queue.Queue()
        threading.Thread(target=open_gates, daemon=True).start()
        before_exit = move_while_held(1)
        atexit.register(lambda: print(before_exit.tolist(), move_while_held(2).tolist()))
    """
    assert run_python(program).stdout == "[1, 1, 1, 1] [2, 2, 2, 2]\n"


@pytest.mark.parametrize("call", ["read", "write"])
def test_ctrl_c_finds_no_moment_to_drop_the_event_of_a_host_copy(streams, handle, call):
    """Dropping it waits with the GIL held: for ever, if a thread has yet to open a gate."""
    stream, returned, previous = streams.create(), [], sys.getprofile()
    sys.setprofile(lambda frame, event, value: returned.append(type(value)))
    try:
        getattr(handle, call)(0, memoryview(bytearray(4)), stream)
    finally:
        sys.setprofile(previous)
    stream.synchronize()
    assert cl.NannyEvent not in returned
