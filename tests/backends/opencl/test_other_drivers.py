"""What OpenCL lets a driver do that PoCL does not, played by wrappers around the real calls."""

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_module

cl = need_module("pyopencl")
plugin = need_module("storage_core_opencl")

MIB = 2**20


@pytest.fixture
def reads_uploads_at_once(monkeypatch):
    write = cl._cl._enqueue_write_buffer

    def eager(queue, target, source, *rest, **options):
        return write(queue, target, bytes(source), *rest, **options)

    monkeypatch.setattr(cl._cl, "_enqueue_write_buffer", eager)


def directly(source, peer):
    return source.to(peer)


def through_pinned_memory(source, peer):
    middle = sc.zeros(len(source), source.dtype, pinned_for=source.device)
    middle.copy_from(source, non_blocking=True)
    return middle.to(peer, non_blocking=True)


@pytest.mark.usefixtures("reads_uploads_at_once")
@pytest.mark.parametrize("move", [directly, through_pinned_memory])
def test_an_upload_is_queued_only_once_another_context_has_filled_its_source(
    device, peer, hold, move
):
    source, stream = sc.zeros(1024, "int32", device), sc.stream(device)
    sc.synchronize(device)
    gate = hold(stream)
    with stream:
        source.fill(7)
        target = move(source, peer)
    assert gate.is_shut
    gate.open()
    assert set(target.tolist()) == {7}


def test_an_upload_from_another_context_has_arrived_before_later_work(
    device, peer, hold, monkeypatch
):
    delayed = []

    class ArrivesWhenUnmapped:
        def __init__(self, queue, buffer, offset, nbytes, write):
            self.array, self.mapped = np.zeros(nbytes, np.uint8), cl.enqueue_marker(queue)
            self.copy = queue, buffer, self.array, offset, None, False

        def unmap(self):
            delayed.append(cl._cl._enqueue_write_buffer(*self.copy))

    source, stream = sc.zeros(1024, "int32", device), sc.stream(device)
    target = sc.zeros(1024, "int32", peer)
    sc.synchronize()
    monkeypatch.setattr(plugin.queues, "Mapping", ArrivesWhenUnmapped)
    gate = hold(stream)
    with stream:
        source.fill(7)
        target.copy_from(source, non_blocking=True)
    gate.open()
    assert set(target.tolist()) == {7}
    assert delayed


@pytest.fixture
def late_committer(device, install_backend, monkeypatch):
    """Give a device of 3 MiB whose driver takes a buffer's memory only when it is first used."""
    committed, free = {}, plugin.buffers.Handle.free

    def committing(enqueue):
        def call(queue, *arguments, **options):
            for buffer in arguments:
                if isinstance(buffer, cl.Buffer) and buffer.int_ptr not in committed:
                    if sum(committed.values()) + buffer.size > 3 * MIB:
                        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
                        raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueue", code, ""))
                    committed[buffer.int_ptr] = buffer.size
            return enqueue(queue, *arguments, **options)

        return call

    def freeing(handle):
        committed.pop(handle.native.int_ptr, None)
        free(handle)

    for name in ("enqueue_copy", "enqueue_fill_buffer"):
        monkeypatch.setattr(cl, name, committing(getattr(cl, name)))
    monkeypatch.setattr(cl._cl, "_enqueue_write_buffer", committing(cl._cl._enqueue_write_buffer))
    monkeypatch.setattr(plugin.buffers.Handle, "free", freeing)
    monkeypatch.setattr(plugin.device, "shares_host_memory", lambda native: False)
    return f"{install_backend(plugin.OpenCLBackend)}:0"


def test_a_late_commit_fails_at_the_allocation_and_is_retried_without_the_cache(late_committer):
    sc.zeros(2 * MIB, "uint8", late_committer)
    kept = sc.empty(3 * MIB, "uint8", late_committer)
    with pytest.raises(sc.OutOfMemoryError):
        sc.empty(MIB, "uint8", late_committer)
    kept.fill(7)
    assert kept[-2:].tolist() == [7, 7]


def test_a_checkpoint_too_large_for_it_is_refused_before_any_data_is_read(late_committer, tmp_path):
    path, reports = tmp_path / "model.safetensors", []
    sc.save(path, {name: np.zeros(MIB, "uint8") for name in "abcd"})
    with pytest.raises(sc.OutOfMemoryError):
        sc.load(path, late_committer, progress=lambda done, total: reports.append(done))
    assert not any(reports)
    assert sc.memory_stats(late_committer).uploaded_bytes == 0
