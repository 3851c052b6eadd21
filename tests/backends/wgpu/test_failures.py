"""A full device, and Python code that runs in the middle of a call to wgpu."""

import signal
import threading
import time

import pytest

import storage_core as sc
from tests.support.parts import need_module
from tests.support.processes import run_python

wgpu = need_module("wgpu")

# What wgpu 0.33 raises when the driver has no memory for a buffer.
FULL = "Validation Error\n\nCaused by:\n  In wgpuDeviceCreateBuffer\n    Not enough memory left."


def fail(monkeypatch, owner, method, *messages):
    """Make the next calls of a method raise validation errors, and return those still to come."""
    original, pending = getattr(type(owner), method), list(messages)

    def failing(*arguments, **options):
        if pending:
            raise wgpu.GPUValidationError(pending.pop(0))
        return original(*arguments, **options)

    monkeypatch.setattr(type(owner), method, failing)
    return pending


def test_a_really_full_device_empties_the_cache_and_then_raises_out_of_memory(device):
    if "llvmpipe" not in sc.runtime(device).adapter.info["device"]:
        pytest.skip("only a software device's memory counts towards the process's limit")
    run_python(f"""
        import resource
        from pathlib import Path
        import pytest
        import storage_core as sc

        MIB = 2**20
        kept = sc.full(4, 7, "uint8", "{device}")
        assert kept.tolist() == [7] * 4
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 512 * MIB, resource.RLIM_INFINITY))
        sc.empty(MIB, "uint8", "{device}")
        assert sc.memory_stats("{device}").reserved_bytes > MIB
        with pytest.raises(sc.OutOfMemoryError):
            sc.empty(1024 * MIB, "uint8", "{device}")
        assert sc.memory_stats("{device}").reserved_bytes < MIB
        assert kept.tolist() == [7] * 4
    """)


@pytest.mark.parametrize("method", ["write_buffer", "read_buffer"])
def test_a_transfer_without_staging_memory_is_repeated_once(device, monkeypatch, method):
    queue = sc.runtime(device).queue

    def round_trip():
        return sc.asstorage(b"abcd", device=device).tobytes()

    pending = fail(monkeypatch, queue, method, FULL)
    assert round_trip() == b"abcd"
    assert not pending
    pending += [FULL, FULL]
    with pytest.raises(sc.OutOfMemoryError):
        round_trip()


def test_other_validation_errors_are_not_out_of_memory(device, monkeypatch):
    storage = sc.zeros(4, "uint8", device)
    fail(monkeypatch, sc.runtime(device).queue, "read_buffer", "Parent device is lost")
    with pytest.raises(sc.BackendError, match="device is lost"):
        storage.tolist()


def test_a_signal_handler_reads_a_storage_that_another_thread_is_writing(device):
    run_python(
        f"""
        import signal
        import threading
        import storage_core as sc

        ours, watched = (sc.full(9, 7, "uint8", "{device}") for _ in range(2))
        seen = []

        def look(*_):
            try:
                seen.append(watched.tolist())
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0.002 if len(seen) < 50 else 0)

        def write():
            while len(seen) < 50:
                watched.fill(7)
                ours.tolist()

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        signal.signal(signal.SIGALRM, look)
        look()
        while len(seen) < 50:
            assert ours[1:].clone().tolist() == [7] * 8
        writer.join()
        assert seen == [[7] * 9] * 50
        """,
        timeout=60,
    )


def test_an_interrupted_call_is_over_when_the_interrupt_arrives(device, monkeypatch):
    storage, queue = sc.zeros(4, "uint8", device), type(sc.runtime(device).queue)
    write, written = queue.write_buffer, []

    def interrupted_write(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.1)
        written.append(write(*arguments))

    monkeypatch.setattr(queue, "write_buffer", interrupted_write)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            storage.copy_from(b"abcd")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert written
    assert storage.tobytes() == b"abcd"


def test_finalizers_get_their_values_or_an_error_and_never_hang(device):
    result = run_python(
        f"""
        import atexit
        import storage_core as sc
        from storage_core_wgpu import WgpuBackend

        class Reader:
            def __del__(self):
                try:
                    print(storage.tobytes().decode(), flush=True)
                except sc.BackendError as error:
                    print(error, flush=True)

        def drop_a_reader_inside(owner, method):
            original, readers = getattr(owner, method), [Reader()]
            setattr(owner, method, lambda *arguments: (readers.clear(), original(*arguments))[1])
            sc.zeros(4, "uint8", "{device}")
            setattr(owner, method, original)

        atexit.register(Reader)
        storage = sc.asstorage(b"abcd", device="{device}")
        context = sc.runtime("{device}")
        drop_a_reader_inside(type(context.queue), "submit")
        drop_a_reader_inside(context._poller, "_poll_func")

        class LastReader:
            def __del__(self):
                print(self.storage[1:].clone().to(dtype="int16").tolist(), flush=True)
                try:
                    self.unopened.allocate(0, 4)
                except RuntimeError as error:
                    print(error, flush=True)

        last = LastReader()
        last.storage, last.unopened = storage, WgpuBackend()
        """,
        timeout=60,
    )
    in_our_thread, in_wgpus_thread, at_exit, after_exit, opening = result.stdout.splitlines()
    assert "inside a call to wgpu" in in_our_thread
    assert "inside a call to wgpu" in in_wgpus_thread
    assert at_exit == "abcd"
    assert after_exit == "[98, 99, 100]"
    assert "Python is exiting" in opening
