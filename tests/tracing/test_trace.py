"""A trace names the lines that hold memory, and writes a timeline."""

import copy
import json
import sys
import threading

import numpy as np
import pytest

import storage_core as sc
from storage_core._copy import transfers
from storage_core._placement import allocating
from tests.support.parts import need_device

MIB = 2**20


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno} "


def saved_events(trace, folder, phase):
    trace.save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    return [event for event in events if event["ph"] == phase]


def test_live_memory_is_listed_by_line_with_the_largest_first():
    with sc.trace() as trace:
        small, first = sc.empty(MIB, "uint8"), here()
        many, second = [copy.deepcopy(small) for _ in range(3)], here()
        sc.empty(9 * MIB, "uint8")
        inside = trace.report()
    heading, *rows = inside.splitlines()
    assert heading == "cpu: 4 MiB live in 4 allocations"
    assert rows[0].strip().startswith(f"3 MiB  {second}")
    assert "copy.deepcopy(small)" in rows[1]
    assert rows[2].strip().startswith(f"1 MiB  {first}")
    assert len(rows) == len(many) + 1
    assert trace.report() == inside


def test_a_trace_keeps_nothing_alive_and_sees_only_its_block():
    earlier = sc.empty(MIB, "uint8")
    before = sc.memory_stats("cpu").allocated_bytes
    with sc.trace() as trace:
        storage = earlier.clone()
    assert "1 MiB live" in trace.report()
    assert storage.is_unique
    del storage
    assert sc.memory_stats("cpu").allocated_bytes == before
    later = earlier.clone()
    assert trace.report() == "Nothing that was allocated in this trace is live."
    assert later.is_unique


def test_each_device_and_its_pinned_memory_has_a_section():
    device = need_device("opencl:0")
    with sc.trace() as trace:
        kept = [sc.empty(256, device=each) for each in ("meta", device)]
        kept.append(sc.empty(512, pinned_for=device))
    assert [line for line in trace.report().splitlines() if " live in " in line] == [
        "meta: 1 KiB live in 1 allocation",
        "opencl:0: 1 KiB live in 1 allocation",
        "pinned for opencl:0: 2 KiB live in 1 allocation",
    ]


@pytest.mark.parametrize(
    "view",
    [lambda s: s[8:12], lambda s: sc.Tensor(s, (4, MIB // 4))[:, 0]],
    ids=["slice", "column"],
)
def test_a_small_view_is_pointed_out_once_it_alone_holds_the_allocation(view):
    with sc.trace() as trace:
        whole = sc.empty(MIB)
    small, array = view(whole), whole.numpy()
    assert "small views" not in trace.report()
    del whole
    assert "small views" not in trace.report()
    del array
    assert "small views of 16 B hold 4 MiB in 1 allocation" in trace.report()
    assert small.dtype == "float32"


def test_many_small_views_that_use_the_allocation_are_not_pointed_out():
    with sc.trace() as trace:
        arena = sc.empty(MIB)
    parts = [arena.slice(n * MIB // 16, MIB // 16) for n in range(16)]
    del arena
    assert "small views" not in trace.report()
    del parts[1:]
    assert "small views of 256 KiB" in trace.report()


def test_other_threads_and_nested_traces_are_seen():
    kept = []
    with sc.trace() as outer:
        with sc.trace() as inner:
            thread, line = threading.Thread(target=lambda: kept.append(sc.empty(256))), here()
            thread.start()
            thread.join()
        kept.append(sc.empty(256))
    assert line in inner.report()
    assert "1 KiB live" in inner.report()
    assert "2 KiB live" in outer.report()


def test_a_load_is_charged_to_its_caller_and_its_uploads_are_transfers(tmp_path):
    device = need_device("opencl:0")
    sc.save(tmp_path / "w.safetensors", {"w": np.zeros(5 * MIB, np.float32)})
    with sc.trace() as trace:
        tensors, line = sc.load(tmp_path / "w.safetensors", device), here()
    assert f"20 MiB  {line}" in trace.report()
    uploads = saved_events(trace, tmp_path, "X")
    assert {event["name"] for event in uploads} == {"cpu to opencl:0"}
    assert sum(event["args"]["bytes"] for event in uploads) == tensors["w"].storage.nbytes


def test_a_spill_is_two_transfers_and_the_memory_stays_with_its_line(tmp_path):
    device = need_device("opencl:0")
    with sc.trace() as trace:
        storage, line = sc.full(MIB, 7, "uint8", device), here()
        sc.spill(storage)
        sc.prefetch(storage)
    assert f"1 MiB  {line}" in trace.report()
    copies = [
        (event["name"], event["args"]["bytes"]) for event in saved_events(trace, tmp_path, "X")
    ]
    assert copies == [("opencl:0 to cpu", MIB), ("cpu to opencl:0", MIB)]
    assert not storage.is_spilled


def test_memory_that_a_failed_call_gave_back_is_not_live(tmp_path):
    sc.save(tmp_path / "w.safetensors", {"w": [1.0]})
    with sc.trace() as trace, pytest.raises(ZeroDivisionError) as held:
        sc.load(tmp_path / "w.safetensors", progress=lambda done, total: total / done)
    assert held.traceback
    assert trace.report().startswith("Nothing")
    assert saved_events(trace, tmp_path, "C")[-1]["args"] == {"bytes": 0}


def test_the_timeline_has_each_devices_memory_and_the_transfers(tmp_path):
    device = need_device("opencl:0")
    with sc.trace() as trace:
        host = sc.zeros(MIB, "uint8")
        resident, line = host.to(device), here()
        del host
        assert len(saved_events(trace, tmp_path, "X")) == 1
    del resident
    counters = saved_events(trace, tmp_path, "C")
    for name, expected in (("cpu", [0, MIB, 0, 0]), (device, [0, MIB, MIB])):
        assert [event["args"]["bytes"] for event in counters if event["name"] == name] == expected
    [transfer] = saved_events(trace, tmp_path, "X")
    assert transfer["name"] == "cpu to opencl:0"
    assert transfer["dur"] > 0
    assert transfer["args"]["bytes"] == MIB
    assert transfer["args"]["line"].startswith(line)


def test_nothing_watches_after_a_block_that_raised():
    with pytest.raises(KeyError), sc.trace():
        raise KeyError
    assert allocating.watchers == transfers.watchers == []


def test_a_trace_records_exactly_one_block():
    trace = sc.trace()
    with pytest.raises(sc.InvalidArgumentError, match="has not begun"):
        trace.report()
    with trace, pytest.raises(sc.InvalidArgumentError, match="again"), trace:
        pass
