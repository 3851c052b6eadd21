"""Which route a transfer takes, seen from the backend, and how much memory it needs."""

import itertools

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from storage_core._copy.staging import CHUNK_BYTES, MOST_CHUNKS
from storage_core.testing.samples import noise
from tests.support.spy import EVERYTHING, FAST_PATHS, Spy

DATA = np.arange(100, dtype="float32")


def traffic(device):
    stats = sc.memory_stats(device)
    return stats.uploaded_bytes, stats.downloaded_bytes


def window_on(spy):
    """Return 40 bytes of a storage of 400 on the first device, with the spy's log cleared."""
    window = sc.asstorage(DATA, device=spy.first)[10:20]
    spy.moves()
    return window


@pytest.mark.parametrize(
    ("operation", "moves"),
    [
        (sc.Storage.clone, ["copy_from"]),
        (lambda s: s.fill(1), ["fill"]),
        (lambda s: s.to(dtype="int8"), ["convert"]),
        (lambda s: sc.astensor(s)[::2].clone(), ["copy_strided"]),
        (lambda s: sc.astensor(s)[::2].to(dtype="int8"), ["copy_strided", "convert"]),
        (lambda s: s[1:].copy_from(s[:-1]), ["copy_from"] * 2),
        (lambda s: s.copy_from(s), []),
        (lambda s: s.to(f"{s.device.kind}:1"), ["copy_peer"]),
        (lambda s: s.to(f"{s.device.kind}:1", "int8"), ["copy_peer", "convert"]),
    ],
)
def test_device_work_neither_crosses_to_the_host_nor_waits(install_backend, operation, moves):
    spy = Spy(install_backend, *EVERYTHING)
    operation(window_on(spy))
    assert not [name for name in spy.calls if name.endswith("synchronize")]
    assert spy.moves() == moves
    assert (traffic(spy.first), traffic(spy.second)) == ((400, 0), (0, 0))


def test_a_declined_peer_copy_goes_through_the_host(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    spy.declined.add("copy_peer")
    moved = window_on(spy).to(spy.second)
    assert spy.moves() == ["copy_peer", "read", "write"]
    assert (traffic(spy.first), traffic(spy.second)) == ((400, 40), (40, 0))
    assert moved.tobytes() == DATA[10:20].tobytes()


def test_a_peer_copy_is_never_offered_another_backends_memory(install_backend):
    origin, to = Spy(install_backend, *EVERYTHING), Spy(install_backend, *EVERYTHING)
    window_on(origin).to(to.first)
    assert (origin.moves(), to.moves()) == (["read"], ["write"])


@pytest.mark.parametrize("visible_source", [True, False])
def test_memory_that_the_host_can_see_needs_no_staging(install_backend, visible_source):
    visible, bare = Spy(install_backend, backend.HostMemory), Spy(install_backend)
    origin, to = (visible, bare) if visible_source else (bare, visible)
    assert window_on(origin).to(to.first).nbytes == 40
    assert (visible.moves(), bare.moves()) == ([], ["write" if visible_source else "read"])


def test_a_host_copy_is_one_direct_call(install_backend):
    spy = Spy(install_backend, *EVERYTHING)
    sc.asstorage(noise(CHUNK_BYTES + 1), device=spy.first).cpu()
    assert spy.moves() == ["write", "read"]
    assert sc.memory_stats(spy.first).pinned_bytes == 0


@pytest.mark.parametrize("nbytes", [1, CHUNK_BYTES // 2, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
def test_a_backend_can_ask_for_host_copies_to_be_staged(install_backend, nbytes):
    spy, data = Spy(install_backend, *EVERYTHING, stage_from=1), noise(nbytes)
    assert np.array_equal(sc.asstorage(data, device=spy.first).to_numpy(), data)
    assert traffic(spy.first) == (nbytes, nbytes)
    assert sc.memory_stats(spy.first).pinned_bytes > 0


def test_staging_between_devices_is_bounded_and_overlapped(install_backend):
    origin, to = Spy(install_backend), Spy(install_backend, *EVERYTHING)
    data = noise((MOST_CHUNKS + 2) * CHUNK_BYTES + 5)
    moved = sc.asstorage(data, device=origin.first).to(to.first)
    unhindered = itertools.takewhile(lambda name: not name.endswith("synchronize"), to.calls)
    assert list(unhindered).count("write") > 1
    assert to.calls.count("pinned.allocate") <= MOST_CHUNKS
    assert sc.memory_stats(to.first).pinned_bytes <= MOST_CHUNKS * CHUNK_BYTES
    assert np.array_equal(moved.to_numpy(), data)
    del moved
    sc.empty_cache()


@pytest.mark.parametrize("streams", [(), (backend.Streams,)], ids=["synchronous", "queued"])
@pytest.mark.parametrize("host", [(), (backend.HostMemory,)], ids=["hidden", "visible"])
def test_fast_paths_that_decline_give_way_to_the_fallbacks(install_backend, streams, host):
    spy = Spy(install_backend, *streams, *host, *FAST_PATHS)
    spy.declined = {"fill", "convert", "copy_strided", "copy_peer"}
    count = CHUNK_BYTES // 16 + 77
    expected = np.arange(count).astype("complex128")
    storage = sc.asstorage(expected, device=spy.first)
    storage[3:-5000].fill(1 - 2j)
    expected[3:-5000] = 1 - 2j
    moved = sc.astensor(storage)[::-1].clone().to(dtype="complex64").to(spy.second)
    assert np.array_equal(moved.to_numpy(), expected[::-1].astype("complex64"))
    assert spy.declined <= set(spy.moves())


@pytest.mark.parametrize("shift", [1, CHUNK_BYTES - 1, CHUNK_BYTES + 1])
@pytest.mark.parametrize("forwards", [True, False])
def test_an_overlap_of_several_chunks_needs_one_chunk_of_scratch(install_backend, forwards, shift):
    spy, data = Spy(install_backend, backend.Streams), noise(CHUNK_BYTES + 9 + shift)
    target, source = slice(shift, None), slice(-shift)
    if not forwards:
        target, source = source, target
    storage = sc.asstorage(data, device=spy.first)
    alone = sc.memory_stats(spy.first).peak_bytes
    storage[target].copy_from(storage[source])
    data[target] = data[source]
    assert np.array_equal(storage.to_numpy(), data)
    assert sc.memory_stats(spy.first).peak_bytes <= alone + CHUNK_BYTES
    del storage
    sc.empty_cache(spy.first)


def test_a_sparse_view_downloads_little_more_than_its_elements(install_backend):
    spy, data = Spy(install_backend), noise(2**20).reshape(16, -1)
    column = sc.astensor(data, device=spy.first)[:, 5]
    assert np.array_equal(column.to_numpy(), data[:, 5])
    assert traffic(spy.first)[1] <= data.nbytes // 50
