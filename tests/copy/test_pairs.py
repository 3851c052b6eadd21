"""Every kind of transfer between each pair of devices, real or with any set of capabilities."""

import itertools

import numpy as np
import pytest

import storage_core as sc
from storage_core import backend
from storage_core._copy.staging import CHUNK_BYTES
from storage_core.testing.samples import noise
from tests.support import plugins
from tests.support.parts import need_device
from tests.support.spy import EVERYTHING, Spy

REAL = ["cpu", "opencl:0", "opencl:1", "cuda:0", "cuda:1", "wgpu:0"]
PROFILES = {
    "bare": (),
    "queued": (backend.Streams,),
    "visible": (backend.HostMemory,),
    "queued and visible": (backend.Streams, backend.HostMemory),
    "complete": EVERYTHING,
}
PAIRS = [
    *itertools.product(REAL, repeat=2),
    *itertools.product(PROFILES, repeat=2),
    *itertools.product(PROFILES, ["cpu"]),
    *itertools.product(["cpu"], PROFILES),
]


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fakes")
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield {
            name: Spy(lambda factory: plugins.install(factory, folder, monkeypatch), *abilities)
            for name, abilities in PROFILES.items()
        }
        sc.empty_cache()


@pytest.fixture(params=PAIRS, ids=" to ".join)
def pair(request, fakes):
    source, target = request.param
    return (
        fakes[source].first if source in fakes else need_device(source),
        fakes[target].second if target in fakes else need_device(target),
    )


def test_a_window_is_copied_and_its_neighbours_are_spared(pair):
    data, expected = noise(1000), noise(1000, seed=1)
    source = sc.asstorage(data, device=pair[0], copy=True)
    target = sc.asstorage(expected, device=pair[1], copy=True)
    target[5:902].copy_from(source[3:900])
    source.fill(0)
    expected[5:902] = data[3:900]
    assert target.tobytes() == expected.tobytes()


def test_a_window_of_several_chunks_arrives_whole(pair):
    data = noise(CHUNK_BYTES + 4099)
    moved = sc.asstorage(data, device=pair[0])[1:].to(pair[1], copy=True)
    assert (moved.device, moved.offset) == (sc.Device(pair[1]), 0)
    assert np.array_equal(moved.to_numpy(), data[1:])


def test_a_move_converts_and_packs_on_the_way(pair):
    data = np.linspace(-9, 9, 35, dtype="float32").reshape(5, 7)
    tensor = sc.astensor(data, device=pair[0])
    assert tensor[1:].to(pair[1], "float16").tobytes() == data[1:].astype("float16").tobytes()
    assert tensor.T[::-2].to(pair[1], "int8").tobytes() == data.T[::-2].astype("int8").tobytes()
    assert tensor.T.to(pair[1], copy=True).tobytes() == data.T.tobytes()


def test_a_copy_is_ordered_with_other_streams_on_both_ends(pair):
    source, target = (sc.empty(64, "int32", device) for device in pair)
    with sc.stream(pair[0]), sc.stream(pair[1]):
        source.fill(1)
        target.fill(2)
    with sc.stream(pair[0]), sc.stream(pair[1]):
        target[1:].copy_from(source[1:], non_blocking=True)
    source.fill(3)
    assert (source.tolist(), target.tolist()) == ([3] * 64, [2] + [1] * 63)
