"""OpenCL's out-of-memory codes become MemoryError, wherever the driver reports them."""

import numpy as np
import pytest

from storage_core.backend import BatchCopy, Convert, Fill, PeerCopy, Pinning, Streams, StridedCopy
from tests.support.parts import need_module

cl = need_module("pyopencl")


def failing_with(code):
    def fail(*args, **kwargs):
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine="clAnything", code=code, msg=""))

    return fail


@pytest.fixture
def calls(backend):
    """Give the protocol's calls by name, ready to run."""
    a, b, remote = backend.allocate(0, 64), backend.allocate(0, 64), backend.allocate(1, 64)
    host, offsets = memoryview(bytearray(64)), np.array([32, 0])

    def can(protocol):
        return backend.capability(0, protocol)

    stream = can(Streams).create()
    yield {
        "allocate": lambda: backend.allocate(0, 64),
        "pin": lambda: can(Pinning).allocate(64),
        "write": lambda: a.write(0, host, stream),
        "read": lambda: a.read(0, host, stream),
        "copy": lambda: a.copy_from(0, b, 0, 64, stream),
        "peer": lambda: can(PeerCopy).copy_peer(a, 0, remote, 0, 64, stream),
        "fill": lambda: can(Fill).fill(a, 0, 64, b"\0", stream),
        "convert": lambda: can(Convert).convert(a, 0, "float16", b, 0, "float32", 16, stream),
        "gather": lambda: can(StridedCopy).copy_strided(a, 0, (1,), b, 56, (-2,), 4, (8,), stream),
        "rectangle": lambda: can(StridedCopy).copy_strided(a, 0, (1,), b, 0, (2,), 4, (8,), stream),
        "batch": lambda: can(BatchCopy).copy_batch(a, offsets, b, offsets, 16, stream),
    }
    stream.synchronize()


@pytest.mark.parametrize(
    ("call", "entry"),
    [
        ("allocate", "Buffer"),
        ("pin", "enqueue_map_buffer"),
        ("write", "_cl._enqueue_write_buffer"),
        ("read", "_cl._enqueue_read_buffer"),
        ("copy", "enqueue_copy"),
        ("peer", "enqueue_map_buffer"),
        ("peer", "_cl._enqueue_write_buffer"),
        ("fill", "enqueue_fill_buffer"),
        ("convert", "Program"),
        ("gather", "Program"),
        ("batch", "Buffer"),
    ],
)
def test_a_call_that_ran_out_of_memory_can_be_repeated(calls, monkeypatch, call, entry):
    with monkeypatch.context() as patch:
        # An upload that must wait for another device is made later, and its error fails the queue.
        patch.setattr("storage_core_opencl.queues.Event.done", lambda e: e.synchronize() or True)
        fail = failing_with(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
        patch.setattr(f"pyopencl.{entry}", fail)
        with pytest.raises(MemoryError, match="MEM_OBJECT_ALLOCATION_FAILURE"):
            calls[call]()
    calls[call]()


def test_a_rectangular_copy_that_ran_out_of_memory_says_so(calls, monkeypatch):
    fail = failing_with(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
    monkeypatch.setattr("storage_core_opencl.kernels._enqueue_copy_buffer_rect", fail)
    with pytest.raises(MemoryError):
        calls["rectangle"]()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("OUT_OF_RESOURCES", MemoryError),
        ("OUT_OF_HOST_MEMORY", MemoryError),
        ("INVALID_VALUE", cl.RuntimeError),
    ],
)
def test_only_the_codes_for_memory_are_translated(calls, monkeypatch, code, expected):
    monkeypatch.setattr(
        cl._cl, "_enqueue_write_buffer", failing_with(getattr(cl.status_code, code))
    )
    with pytest.raises(expected, match=code):
        calls["write"]()


def test_a_size_that_the_real_driver_refuses_is_out_of_memory(backend):
    too_large = 2 * backend.devices()[0].total_bytes
    with pytest.raises(MemoryError):
        backend.allocate(0, too_large)
    with pytest.raises(MemoryError):
        backend.capability(0, Pinning).allocate(too_large)
