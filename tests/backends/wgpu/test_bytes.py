"""Ranges of bytes that WebGPU's own copies cannot express."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.support.parts import need_module

ranges = need_module("storage_core_wgpu.ranges")

SIZE = 2200
offsets = st.integers(0, 1100)
lengths = st.integers(1, 9) | st.integers(1, 1100)


@given(st.lists(st.tuples(st.sampled_from("wcsf"), offsets, offsets, lengths), min_size=1))
def test_any_edits_across_chunks_match_numpy(device, monkeypatch, edits):
    monkeypatch.setattr(ranges, "CHUNK", 400)
    model, other = np.random.default_rng(0).integers(256, size=(2, SIZE), dtype="uint8")
    storage, donor = sc.asstorage(model, device=device), sc.asstorage(other, device=device)
    for edit, offset, start, count in edits:
        target, source = slice(offset, offset + count), slice(start, start + count)
        if edit == "f":
            storage[target].fill(start % 3)
            model[target] = start % 3
        else:
            storage[target].copy_from({"w": other, "c": donor, "s": storage}[edit][source])
            model[target] = (model if edit == "s" else other)[source].copy()
    assert storage[1:].tobytes() == model[1:].tobytes()


def test_a_shifted_copy_can_be_larger_than_one_binding(device):
    count = sc.runtime(device).limits["max-storage-buffer-binding-size"] + 1001
    if count > 2**29:
        pytest.skip("this adapter's bindings are too large to exceed cheaply")
    storage = sc.full(count, 7, "uint8", device)
    storage[-3:].copy_from([1, 2, 3])
    assert storage[1:].clone()[-5:].tolist() == [7, 7, 1, 2, 3]
    del storage
    sc.empty_cache(device)


def test_odd_ranges_never_visit_the_host(device, monkeypatch):
    storage = sc.asstorage(np.arange(1, 12, dtype="uint8"), device=device)
    with monkeypatch.context() as patch:
        patch.setattr(type(sc.runtime(device).queue), "read_buffer", None)
        storage[1:4].copy_from(storage[6:9])
        storage[5:7].fill(99)
        storage[9:10].copy_from([42])
        clone = storage[1:].clone()
    assert clone.tolist() == [7, 8, 9, 5, 99, 99, 8, 9, 42, 11]
