"""Streams and guards belong to an asyncio task, and an event can be awaited."""

import asyncio

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_device


def together(*coroutines):
    async def main():
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return asyncio.run(main())


def test_each_task_has_its_own_current_stream():
    device = need_device("opencl:0")
    storage = sc.zeros(4, device=device)

    async def launch_on(stream):
        with stream:
            await asyncio.sleep(0)
            with storage.native(write=False) as view:
                return view.stream

    streams = [sc.stream(device), sc.stream(device)]
    assert together(*map(launch_on, streams)) == [stream.native for stream in streams]
    assert sc.current_stream(device) not in streams


@pytest.mark.parametrize("second", ["writing", "reading", "clone"])
def test_a_task_that_meets_the_guard_of_another_is_refused(second):
    counter = sc.zeros(2)

    async def add_one():
        with counter[:1].writing() as array:
            value = counter[:1].tolist()[0]  # It passes its own guard.
            await asyncio.sleep(0)
            array[0] = value + 1

    async def intrude():
        counter[1:].fill(5)
        with getattr(counter, second)():
            pass

    first, refusal = together(add_one(), intrude())
    assert (first, type(refusal), counter.tolist()) == (None, sc.BorrowError, [1, 5])
    assert "task" in str(refusal)


def test_tasks_share_reads_and_pass_a_guard_from_outside_the_loop():
    storage = sc.full(1, 3)

    async def read():
        with storage.reading() as array:
            await asyncio.sleep(0)
            return array[0]

    with storage.writing():
        assert together(read(), read()) == [3, 3]


def test_awaiting_an_event_leaves_the_loop_free():
    device = need_device("opencl:0")
    from tests.backends.opencl.gates import Gate

    stream, storage = sc.stream(device), sc.zeros(4, device=device)
    gate = Gate(stream.native)
    with stream:
        storage.fill(2)
    event = stream.record()

    async def wait():
        await event
        return event.done()

    async def open_the_gate():
        await asyncio.sleep(0.01)
        was_done = event.done()
        gate.open()
        return was_done

    assert together(wait(), open_the_gate()) == [True, False]
    assert np.array_equal(storage.to_numpy(), [2] * 4)
