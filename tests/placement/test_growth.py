"""The work of a call does not grow with the number of allocations. It is counted, not timed."""

import sys

import pytest

import storage_core as sc
from tests.support.spy import EVERYTHING, Spy

pytestmark = pytest.mark.pure_python


def lines_run_by(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_globals["__name__"].startswith("storage_core.") else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def growth(install_backend, prepare):
    few, many = (
        lines_run_by(prepare(Spy(install_backend, *EVERYTHING).first, n)) for n in (30, 300)
    )
    return many / few


def test_allocations_and_a_pass_under_a_limit_take_linear_work(install_backend):
    def prepare(device, count):
        sc.set_limit(device, count // 3 * 64, spill=True)

        def work():
            for layer in [sc.zeros(16, device=device) for _ in range(count)] * 2:
                with layer.native(write=False):
                    pass

        return work

    assert growth(install_backend, prepare) < 11


def test_a_load_under_a_limit_takes_linear_work(install_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("STORAGE_CORE_NUM_THREADS", "1")  # Only this thread's lines are counted.

    def prepare(device, count):
        path = tmp_path / f"{count}.safetensors"
        sc.save(path, {f"{n}": sc.zeros(16) for n in range(count)})
        sc.set_limit(device, count // 3 * 64, spill=True)
        return lambda: sc.load(path, device)

    assert growth(install_backend, prepare) < 11


def test_a_launch_on_tensors_that_were_spilled_takes_linear_work(install_backend):
    def prepare(device, count):
        layers = [sc.zeros(16, device=device) for _ in range(count)]
        sc.spill(layers)
        sc.prefetch(layers)

        def work():
            with sc.native(read=layers[::2], write=layers[1::2]):
                pass

        return work

    assert growth(install_backend, prepare) < 11


def test_statistics_take_constant_work(install_backend):
    def prepare(device, count):
        layers = [sc.zeros(16, device=device) for _ in range(count)]
        sc.spill(layers)
        sc.empty_cache()
        assert sc.memory_stats(device).spilled_bytes == 64 * count
        return lambda: sc.memory_stats(layers[0].device)

    assert growth(install_backend, prepare) < 1.5


def test_an_upload_takes_constant_work_however_many_arrays_show_the_block(install_backend):
    def prepare(device, count):
        pinned, target = sc.zeros(count + 1, pinned_for=device), sc.zeros(1, device=device)
        arrays = [pinned[n : n + 1].numpy() for n in range(count)]
        return lambda: target.copy_from(pinned[len(arrays) :], non_blocking=True)

    assert growth(install_backend, prepare) < 1.5
