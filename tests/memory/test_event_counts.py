"""A call records an event only where another stream or the host could need one."""

import numpy as np
import pytest

import storage_core as sc
from tests.memory.stalling import StallingDevice
from tests.support.spy import EVERYTHING, Spy


def open_native(storage, write):
    with storage.native(write=write):
        pass


CALLS = {
    "zeros": lambda a, b: sc.zeros(16, device=a.device),
    "fill": lambda a, b: a.fill(3),
    "clone": lambda a, b: a.clone(),
    "copy_from": lambda a, b: a.copy_from(b),
    "convert": lambda a, b: a.to(dtype="float16"),
    "contiguous": lambda a, b: sc.Tensor(a, (4, 4)).T.contiguous(),
    "native write": lambda a, b: open_native(a, True),
    "native read": lambda a, b: open_native(a, False),
    "blocking upload": lambda a, b: a.copy_from(np.ones(16, "float32")),
    "blocking download": lambda a, b: a.to_numpy(),
}


def events_in_each_of_many(spy, call):
    """Repeat the call, so that it also meets pending work and reused blocks."""
    a, b = sc.full(16, 1, device=spy.first), sc.full(16, 2, device=spy.first)
    counts = set()
    for _ in range(40):
        spy.calls.clear()
        call(a, b)
        counts.add(spy.calls.count("stream.record"))
    return counts


@pytest.mark.parametrize("name", CALLS)
def test_with_only_the_default_stream_a_call_records_no_event(install_backend, name):
    assert events_in_each_of_many(Spy(install_backend, *EVERYTHING), CALLS[name]) == {0}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_entered", [False, True])
def test_with_a_second_stream_a_call_records_at_most_one_event(install_backend, name, is_entered):
    spy = Spy(install_backend, *EVERYTHING)
    second = sc.stream(spy.first)
    if is_entered:
        with second:
            assert events_in_each_of_many(spy, CALLS[name]) <= {0, 1}
    else:
        assert events_in_each_of_many(spy, CALLS[name]) <= {0, 1}


@pytest.mark.parametrize("route", ["pinned upload", "pageable upload", "pinned download"])
def test_a_non_blocking_copy_always_records_an_event(install_backend, route):
    spy = Spy(install_backend, *EVERYTHING)
    host = sc.zeros(16, pinned_for=spy.first if "pinned" in route else None)

    def copy(resident, _):
        target, source = (resident, host) if "upload" in route else (host, resident)
        target.copy_from(source, non_blocking=True)

    assert 0 not in events_in_each_of_many(spy, copy)


def test_work_from_before_the_second_stream_existed_is_still_waited_for(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    storage = sc.full(4, 7, device=spy.first)
    with sc.stream(spy.first):
        assert storage.clone().tolist() == [7] * 4


def test_a_second_stream_does_not_wait_for_unrelated_later_work(install_backend):
    device = StallingDevice(install_backend)
    second = sc.stream(device.name)
    storage = sc.full(4, 7, device=device.name)
    stall = device.stall()
    with second:
        assert storage.tolist() == [7] * 4
    assert not stall.was_waited_for
    device.resume()
