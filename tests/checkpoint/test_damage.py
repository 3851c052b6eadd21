"""Seeded properties of every parser: a damaged file loads or is refused, and nothing else.

`nox -s soak` tries many more changes to each file.
"""

import argparse
import collections
import io
import itertools
import pickletools
import random
import warnings

import ml_dtypes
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
    # A legacy file has no CRC, so the damage reaches the unpickler.
    for protocol in (2, 5):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
        torch.save(objects(torch), path, **options)
        files[f"objects {protocol}"] = path.read_bytes()
    return files


class FromXla:
    def __reduce__(self):
        torch = need_module("torch")
        rebuild = torch._utils._rebuild_device_tensor_from_numpy
        return rebuild, (ARRAYS["a"], torch.bfloat16, "xla:0", False)


def objects(torch):
    tagged, loop = torch.ones(1), argparse.Namespace()
    tagged.note, loop.loop = torch.ones(1), [loop, tagged]
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(tagged, 1, 0, torch.qint8)
    return {
        "arrays": [ARRAYS["a"].T, np.ones((1, 2, 2), ">i2").swapaxes(1, 2), np.array([None])],
        "odd": [quantized, tagged.to_sparse(), tagged.to("meta"), FromXla()],
        "containers": [collections.deque([loop]), collections.defaultdict(int, {tagged: {(1, 2)}})],
        "scalars": [np.str_("a"), ml_dtypes.bfloat16(1), bytearray(b"a")],
        "module": torch.nn.PReLU(),
    }


NAMES = [*KINDS, "npy", "rich gguf", "rich torch 2", "rich torch 4", "objects 2", "objects 5"]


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
            held = {
                name: info for name, info in file.items() if info.dtype or file.format != "torch"
            }
            tensors = file.load(names=held)
            file.load("meta", names=held, nested=True)
            assert isinstance(file.metadata, dict)
            assert [t.storage.nbytes for t in tensors.values()] == [i.nbytes for i in held.values()]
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
    padding, step = 32 if "gguf" in name else 0, 97 if "objects" in name else 7
    assert not any(
        loads(samples[name][:size]) for size in range(0, len(samples[name]) - padding, step)
    )


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("count", [300, pytest.param(30_000, marks=pytest.mark.soak)])
def test_any_value_in_the_wrong_place_is_refused_or_harmless(samples, protocol, count):
    """Swap whole opcodes, which leaves more of a pickle readable than changing bytes does."""
    chance, data = random.Random(count), samples[f"objects {protocol}"]
    file = io.BytesIO(data)
    *_, ends = ([at for _, _, at in pickletools.genops(file)] for _ in range(4))
    steps = [data[start:end] for start, end in itertools.pairwise(ends)]
    outcomes = set()
    for _ in range(count):
        changed = steps.copy()
        for _ in range(chance.choice([1, 1, 3])):
            # POP and then another step put a different value on top of the stack.
            changed[chance.randrange(len(steps))] += chance.choice([b"", b"0"]) + chance.choice(
                steps
            )
        outcomes.add(loads(data[: ends[0]] + b"".join(changed) + data[ends[-1] :]))
    assert outcomes == {True, False}


shapes = st.lists(st.integers(0, 4), min_size=1, max_size=4).map(tuple)
arrays = st.builds(noise, shapes, st.sampled_from(["int8", "float16", "int32", "float64"]))


@given(
    st.sampled_from(list(KINDS)), st.dictionaries(st.text("aé. 0", min_size=1), arrays, max_size=4)
)
def test_what_a_formats_own_library_wrote_loads(path, kind, checkpoint):
    assert contents(sc.load(write(kind, path, checkpoint))) == contents(checkpoint)
