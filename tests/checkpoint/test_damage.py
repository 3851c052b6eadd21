"""Seeded properties of every parser: a damaged file loads or is refused, and nothing else.

`nox -s soak` tries many more changes to each file.
"""

import io
import random
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import storage_core as sc
from tests.checkpoint.samples import contents, noise
from tests.checkpoint.writers import KINDS, write, write_gguf
from tests.support.parts import need_module

ARRAYS = {"a": noise((2, 3), "float32"), "b": noise((40,), "int16"), "c": noise((1,), "int8")}
EXTREMES = [bytes([byte]) * size for byte in (0, 1, 0x7F, 0x80, 0xFF) for size in (1, 2, 4, 8)]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    torch, path = need_module("torch"), tmp_path_factory.mktemp("samples") / "file"
    files = {kind: write(kind, path, ARRAYS).read_bytes() for kind in KINDS}
    np.save(buffer := io.BytesIO(), ARRAYS["a"].T.astype(">f4"))
    files["npy"] = buffer.getvalue()
    metadata = {"text": "é", "list": ["a", "b"], "nested": [[1], [2]]}
    blocks = {"q": (noise((2, 34), "uint8"), "Q8_0")}
    files["rich gguf"] = write_gguf(path, blocks, metadata, alignment=8).read_bytes()
    z = torch.ones(2, 3, dtype=torch.complex64)
    plain = [b"x", {1}, np.float32(1), torch.Size([1]), torch.device("cpu"), torch.int8]
    state = {"views": [z.conj().T, z[1], torch.ones(1, dtype=torch.uint16)], "plain": plain}
    for protocol in (2, 4):
        torch.save(state, path, pickle_protocol=protocol)
        files[f"rich torch {protocol}"] = path.read_bytes()
    return files


NAMES = [*KINDS, "npy", "rich gguf", "rich torch 2", "rich torch 4"]


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        place, other = chance.randrange(len(data)), chance.randrange(len(data))
        piece = chance.choice([chance.randbytes(1), chance.choice(EXTREMES), data[other:][:9]])
        data[place : place + (len(piece) if chance.random() < 0.9 else 0)] = piece
    return bytes(data)


def loads(data):
    try:
        with warnings.catch_warnings(action="ignore"), sc.Checkpoint(io.BytesIO(data)) as file:
            tensors = file.load()
            assert isinstance(file.metadata, dict)
            assert [t.storage.nbytes for t in tensors.values()] == [i.nbytes for i in file.values()]
    except sc.FileFormatError as error:
        message = str(error)
    else:
        return True
    assert message.startswith("<BytesIO>: ")
    assert message.isprintable()
    assert len(message) < 2000
    return False


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.soak)])
def test_any_damage_is_refused_or_harmless(samples, name, count):
    chance = random.Random(count)
    assert loads(samples[name])
    assert not all([loads(damaged(samples[name], chance)) for _ in range(count)])  # noqa: C419


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_cut_anywhere_is_refused(samples, name):
    padding = 32 if "gguf" in name else 0
    assert not any(
        loads(samples[name][:size]) for size in range(0, len(samples[name]) - padding, 7)
    )


shapes = st.lists(st.integers(0, 4), min_size=1, max_size=4).map(tuple)
arrays = st.builds(noise, shapes, st.sampled_from(["int8", "float16", "int32", "float64"]))


@given(
    st.sampled_from(list(KINDS)), st.dictionaries(st.text("aé. 0", min_size=1), arrays, max_size=4)
)
def test_what_a_formats_own_library_wrote_loads(path, kind, checkpoint):
    assert contents(sc.load(write(kind, path, checkpoint))) == contents(checkpoint)
