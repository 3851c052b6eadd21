"""Seeded properties: we agree with the safetensors package on good files and on damaged ones."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import storage_core as sc
from tests.checkpoint.samples import (
    CODES,
    contents,
    layout,
    noise,
    oracle_contents,
    pack,
    safetensors,
)

shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
arrays = st.builds(noise, shapes, st.sampled_from(list(CODES)), st.integers(0, 99))
checkpoints = st.dictionaries(st.text(max_size=5), arrays, max_size=5)
leaves = st.none() | st.booleans() | st.floats() | st.integers(-2, 40) | st.integers() | st.text()
values = st.recursive(leaves | st.sampled_from(list(CODES.values())), st.lists, max_leaves=4)
SMALL = {"a": noise((2, 3), "float32"), "b": noise((4,), "int16"), "c": noise((), "uint8")}


def assert_refused_or_right(path):
    """We accept a few files that the package refuses, and it dtypes that we lack."""
    try:
        theirs = oracle_contents(path)
    except safetensors.SafetensorError:
        theirs = None
    try:
        ours = contents(sc.load(path))
    except sc.FileFormatError:
        assert theirs is None
    else:
        assert theirs in (None, ours)
        assert sum(len(data) for *_, data in ours.values()) <= path.stat().st_size


@given(checkpoints, st.booleans())
def test_any_checkpoint_loads_and_saves_like_the_oracle(path, checkpoint, mmap):
    path.unlink(missing_ok=True)
    path.write_bytes(pack(*layout(checkpoint)))
    tensors = sc.load(path, mmap=mmap and os.name != "nt")  # Windows cannot replace a mapped file.
    assert contents(tensors) == oracle_contents(path) == contents(checkpoint)
    sc.save(path, {name: tensor.T for name, tensor in tensors.items()})
    assert oracle_contents(path) == contents({k: np.transpose(v) for k, v in checkpoint.items()})


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 220), st.integers(0, 2), st.binary(max_size=2)), max_size=3)
)
def test_any_damage_to_the_bytes_is_refused_or_harmless(path, edits):
    data = bytearray(pack(*layout(SMALL)))
    for position, length, replacement in edits:
        data[position : position + length] = replacement
    path.write_bytes(data)
    assert_refused_or_right(path)


@pytest.mark.parametrize("field", ["dtype", "shape", "data_offsets"])
@given(name=st.sampled_from(list(SMALL)), value=values)
def test_any_value_in_a_field_is_refused_or_harmless(path, field, name, value):
    header, body = layout(SMALL)
    header[name][field] = value
    path.write_bytes(pack(header, body))
    assert_refused_or_right(path)
