"""`native` over several buffers, events, and the current stream."""

import functools
import sys

import pytest

import storage_core as sc
from storage_core.testing.threads import together
from tests.memory.holders import held_elsewhere, require_unguarded, start
from tests.support.spy import EVERYTHING, Spy


def enter(block):
    with block as views:
        return views


def test_the_views_come_with_the_read_ones_first(device):
    x, y = sc.zeros(8, device=device), sc.zeros((3, 4), "int16", device)
    with sc.native(write=[y[1:], x[:1]], read=(x[2:],)) as views:
        assert [(v.byte_offset, v.nbytes) for v in views] == [(8, 24), (8, 16), (0, 4)]
        assert all(view.stream == sc.current_stream(device).native for view in views)


def test_a_strided_tensor_must_be_asked_for():
    column = sc.zeros((3, 4))[::-1, 1]
    for refused in (lambda: sc.native(read=[column]), lambda: column.native(write=False)):
        with pytest.raises(sc.InvalidArgumentError, match="strided=True"):
            enter(refused())
    (view,) = enter(sc.native(read=[column], strided=True))
    alone = enter(column.native(write=True, strided=True))
    assert (view.byte_offset, view.nbytes) == (alone.byte_offset, alone.nbytes) == (36, 12)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (lambda t: {}, sc.InvalidArgumentError),
        (lambda t: {"read": t}, sc.InvalidArgumentError),
        (lambda t: {"read": [t], "write": [t.numpy()]}, sc.InvalidArgumentError),
        (lambda t: {"read": [t], "timeout": -1}, sc.InvalidArgumentError),
        (lambda t: {"read": [t], "write": [t.to("meta")]}, sc.DeviceMismatchError),
        (lambda t: {"read": [t.to("meta")]}, sc.MetaStorageError),
        (lambda t: {"write": [t, t.broadcast_to((2, 2))]}, sc.ReadOnlyError),
    ],
)
def test_a_refused_launch_holds_nothing(arguments, error):
    tensor = sc.zeros((2, 2))
    with pytest.raises(error):
        enter(sc.native(**arguments(tensor)))
    require_unguarded(tensor)


def test_bytes_on_both_sides_count_as_written():
    storage = sc.zeros(8)
    with sc.native(read=[storage], write=[storage[:4]]):
        storage[:4].fill(1)
        with pytest.raises(sc.BorrowError):
            storage[3:5].fill(1)
        assert isinstance(
            start(lambda: enter(storage[:1].reading(timeout=0))).exception(), sc.BorrowError
        )
        assert start(storage[4:].tolist).result() == [0] * 4


def test_a_launch_that_times_out_takes_none_of_its_guards():
    busy, free = sc.zeros(4), sc.zeros(4)
    with held_elsewhere(busy.writing()):
        with pytest.raises(sc.BorrowError):
            enter(sc.native(read=[busy], write=[free], timeout=0.01))
        require_unguarded(free)


def test_opposite_orders_of_arguments_cannot_deadlock():
    first, second = sc.zeros(1, "int64"), sc.zeros(1, "int64")

    def count(*storages):
        for _ in range(300):
            with sc.native(write=storages) as views:
                for view in views:
                    view.buffer.view("int64")[0] += 1

    together(functools.partial(count, first, second), functools.partial(count, second, first))
    assert first.tolist() == second.tolist() == [600]


def test_a_launch_records_one_event_for_all_its_buffers_or_none(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    x, weight, y = (sc.zeros(4, device=spy.first) for _ in range(3))
    for expected in ([], ["stream.record"]):
        spy.calls.clear()
        enter(sc.native(read=[x, weight], write=[y]))
        assert spy.calls == expected
        sc.stream(spy.first)


def test_the_current_stream_is_the_innermost_of_this_thread(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    default = sc.current_stream(spy.first)
    with sc.stream(spy.first) as outer:
        assert sc.current_stream(spy.first) is outer
        in_a_thread = start(lambda: sc.current_stream(spy.first)).result()
        inherits = getattr(sys.flags, "thread_inherit_context", False)
        assert in_a_thread is (sc.current_stream(spy.first) if inherits else default)
        with default:
            assert sc.current_stream(spy.first) is default
    assert sc.current_stream(spy.first) is default
    assert sc.current_stream(spy.second).device == sc.Device(spy.second)


def test_without_streams_an_event_is_done_at_once():
    stream = sc.current_stream("cpu")
    event = stream.record()
    stream.wait(event)
    event.synchronize()
    assert event.done()
    for wrong in (sc.Event, lambda: stream.wait(stream)):
        with pytest.raises(sc.InvalidArgumentError, match="record"):
            wrong()


@pytest.mark.parametrize("waiter", ["sibling", "other backend", "cpu"])
def test_only_another_backend_waits_for_an_event_on_the_host(install_backend, waiter):
    spy = Spy(install_backend, *EVERYTHING)
    devices = {"sibling": spy.second, "other backend": Spy(install_backend, *EVERYTHING).first}
    stream = sc.stream(devices.get(waiter, "cpu"))
    for _ in range(5):
        sc.zeros(4, device=spy.first)
    event = sc.current_stream(spy.first).record()
    spy.calls.clear()
    stream.wait(event)
    assert ("event.synchronize" in spy.calls) == (waiter != "sibling")
    assert ("stream.wait" in spy.calls) == (waiter == "sibling")


def test_an_event_whose_work_failed_keeps_raising(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    for _ in range(5):
        sc.zeros(4, device=spy.first)
    event = sc.current_stream(spy.first).record()
    for ask in (event.synchronize, event.done):
        with spy.failing(OSError("lost"), only="event.synchronize"), pytest.raises(sc.BackendError):
            ask()
