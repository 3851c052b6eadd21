"""Where the host can reach a device's memory, a load copies each byte once."""

import os

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend as protocols
from storage_core._copy import staging
from tests.checkpoint.samples import MIB, contents, leaks_nothing, noise
from tests.support.parts import need_device
from tests.testing import right

ARRAYS = {"long": noise((4 * MIB + 1,), "int16"), "square": noise((600, 600), "float32")}


class Declining(right.Capabilities):
    def map_for_writing(self, target, offset, nbytes, stream):
        return NotImplemented


class DecliningBackend(right.QueuedBackend):
    capabilities = Declining


class HostBackend(right.Backend):
    def capability(self, index, protocol):
        return self.capabilities() if protocol is protocols.HostMemory else None


@pytest.fixture
def staged(monkeypatch):
    """List the size of each staging buffer that is taken."""
    sizes, take = [], staging.host_buffer
    monkeypatch.setattr(
        staging, "host_buffer", lambda on, size: sizes.append(size) or take(on, size)
    )
    return sizes


@pytest.mark.parametrize("backend", ["opencl", right.QueuedBackend, HostBackend, DecliningBackend])
def test_large_tensors_skip_staging_unless_the_backend_declines(
    path, install_backend, staged, backend
):
    device = need_device(backend if backend == "opencl" else install_backend(backend))
    sc.save(path, ARRAYS)
    # The load takes these blocks from the cache, with their work still queued.
    for array in ARRAYS.values():
        sc.full(array.nbytes, 7, "uint8", device)
    staged.clear()
    before = sc.memory_stats(device).uploaded_bytes
    tensors = sc.load(path, device)
    assert bool(staged) == (backend is DecliningBackend)
    assert sc.memory_stats(device).uploaded_bytes - before == sum(a.nbytes for a in ARRAYS.values())
    assert contents(tensors) == contents(ARRAYS)


def test_memory_that_others_may_use_is_never_mapped(path, staged):
    target = sc.zeros(360_000, device=need_device("opencl:0"))
    sc.save(path, ARRAYS)
    sc.load(path, into={"square": target})
    assert staged
    assert target.tobytes() == ARRAYS["square"].tobytes()


def test_a_failed_read_unmaps_its_range(path, install_backend, monkeypatch):
    device, unmapped = install_backend(right.QueuedBackend), []
    monkeypatch.setattr(right.Capabilities, "unmap_written", lambda *call: unmapped.append(call))
    sc.save(path, {"w": np.ones(MIB // 4)})
    with leaks_nothing(device), pytest.raises(sc.FileFormatError, match="truncated"):
        sc.load(path, device, progress=lambda *_: os.truncate(path, 999))
    assert len(unmapped) == 1
