"""DLPack on a device whose streams are objects, and whose consumers share no default stream."""

import ctypes

import pytest

import storage_core as sc
from storage_core._interop import capsules
from tests.testing import exporting


@pytest.fixture
def pending(install_backend):
    """Give four zeros on such a device, with a fill of sevens still queued."""
    storage = sc.zeros(4, "uint8", install_backend(exporting.ObjectBackend))
    sc.synchronize(storage.device)
    storage.fill(7)
    return storage


def seen_through(capsule):
    contents, _owner = capsules.consume(capsule)
    return list(ctypes.string_at(contents.address, 4))


@pytest.mark.parametrize("copy", [None, True])
def test_the_host_waits_for_a_consumer_that_names_no_stream(pending, copy):
    assert seen_through(pending.__dlpack__(copy=copy)) == [7] * 4


def test_a_named_stream_waits_and_the_host_does_not(pending):
    consumer = sc.stream(pending.device).native
    capsule = pending.__dlpack__(stream=consumer)
    assert seen_through(pending.__dlpack__(stream=-1)) == [0] * 4
    consumer.synchronize()
    assert seen_through(capsule) == [7] * 4


@pytest.mark.parametrize("stream", [1, "default", 1.5, object()])
def test_anything_else_as_a_stream_is_refused(pending, stream):
    with pytest.raises(sc.InvalidArgumentError, match="not a stream of this device"):
        pending.__dlpack__(stream=stream)


def test_a_producer_is_given_our_current_stream_as_an_object(pending):
    given = []

    class Producer:
        __dlpack_device__ = pending.__dlpack_device__

        def __dlpack__(self, *, stream, **options):
            given.append(stream)
            return pending.__dlpack__(stream=stream, **options)

    with sc.stream(pending.device) as ours:
        assert sc.asstorage(Producer()).tolist() == [7] * 4
    assert given == [ours.native]


def test_without_stream_objects_dlpack_still_needs_its_numbers(install_backend):
    backend = type("Backend", (exporting.NumberedBackend,), {"exchange": exporting.Exchange})
    with pytest.raises(sc.DeviceUnavailableError, match="lacks stream_number, numbered_stream"):
        sc.empty(1, device=install_backend(backend))
