"""`Checkpoint`, and what every format has in common."""

import io
import os
import pickle
import threading

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import (
    MIB,
    contents,
    leaks_nothing,
    noise,
    oracle,
    pack,
    write_shards,
)
from tests.checkpoint.writers import KINDS, bytes_read, write
from tests.support.parts import need_module
from tests.support.processes import run_python

ARRAYS = {
    "w": noise((5, 7), "float32"),
    "n": noise((3,), "int64"),
    "h": noise((2, 3, 4), "float16"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_format_is_known_by_its_content_and_loads_on_every_device(device, tmp_path, kind):
    path = write(kind, tmp_path / "file", ARRAYS).rename(tmp_path / "misnamed.json")
    with leaks_nothing(device), sc.Checkpoint(path) as file:
        assert file.format == KINDS[kind]
        assert dict(file) == {
            name: sc.TensorInfo(array.shape, array.dtype, array.nbytes, None)
            for name, array in ARRAYS.items()
        }
        assert contents(file.load(device)) == contents(sc.load(path, device)) == contents(ARRAYS)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_loads_mapped_and_from_an_open_file(tmp_path, kind):
    path = write(kind, tmp_path / "file", ARRAYS)
    mapped = sc.load(path, mmap=True)
    assert contents(mapped) == contents(ARRAYS)
    assert all(tensor.storage.readonly for tensor in mapped.values())
    if kind in ("safetensors", "gguf", "torch"):  # The others do not align their tensors.
        assert not any(tensor.storage.is_unique for tensor in mapped.values())
    with open(path, "rb") as opened:
        opened.read(3)
        assert contents(sc.load(opened)) == contents(ARRAYS)
        assert not opened.closed
    assert contents(sc.load(io.BytesIO(path.read_bytes()))) == contents(ARRAYS)


def test_a_file_object_that_cannot_serve_is_refused(tmp_path):
    index = write_shards(tmp_path, {"shard": ARRAYS})
    reader, writer = os.pipe()
    with open(index) as text, open(reader, "rb") as pipe, open(writer, "wb") as output:
        for unusable in (text, pipe, output):
            with pytest.raises(sc.InvalidArgumentError, match="binary and seekable"):
                sc.load(unusable)
    with pytest.raises(sc.FileFormatError, match="Pass the path"):
        sc.load(io.BytesIO(index.read_bytes()))
    with pytest.raises(sc.InvalidArgumentError, match="local file"):
        sc.load(io.BytesIO((tmp_path / "shard").read_bytes()), mmap=True)


def test_the_metadata_that_save_wrote_is_read_back(path):
    sc.save(path, ARRAYS, metadata={"auteur": "Zoë"})
    with sc.Checkpoint(path) as file:
        assert file.metadata == {"auteur": "Zoë"}
    sc.save(path, ARRAYS)
    with sc.Checkpoint(path) as file:
        assert file.metadata == {}


def test_shards_have_the_metadata_of_the_first(tmp_path):
    index = write_shards(tmp_path, {"2": {"w": ARRAYS["w"]}, "1": {"n": ARRAYS["n"]}})
    sc.save(tmp_path / "1", {"n": ARRAYS["n"]}, metadata={"shard": "1"})
    with sc.Checkpoint(index) as file:
        assert (list(file), file.metadata) == (["w", "n"], {"shard": "1"})


def test_a_closed_checkpoint_keeps_its_descriptions_and_refuses_to_load(path):
    sc.save(path, ARRAYS)
    with sc.Checkpoint(path) as file:
        loaded, mapped = file.load(), file.load(mmap=True)
    file.close()
    assert contents(loaded) == contents(mapped) == contents(ARRAYS)
    assert (len(file), "w" in file, 3 in file, file.get("x")) == (3, True, False, None)
    assert pickle.loads(pickle.dumps(file["w"])).shape == (5, 7)
    with pytest.raises(sc.InvalidArgumentError, match="closed"):
        file.load()


def test_closing_during_a_load_lets_it_finish(path):
    sc.save(path, ARRAYS)
    with leaks_nothing():
        file = sc.Checkpoint(path)
        assert contents(file.load(progress=lambda *_: file.close())) == contents(ARRAYS)


@pytest.mark.posix("to replace an open file")
def test_an_open_checkpoint_stays_one_version(path):
    sc.save(path, ARRAYS)
    with sc.Checkpoint(path) as file:
        sc.save(path, {"w": [1]})
        assert contents(file.load()) == contents(ARRAYS)
    with sc.Checkpoint(path) as file:
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        with pytest.raises(sc.FileFormatError, match="changed"):
            file.load()


@pytest.mark.parametrize("kind", KINDS)
def test_threads_may_load_from_one_checkpoint(tmp_path, kind):
    arrays, results = {name: noise((MIB // 8,), "int32", ord(name)) for name in "abc"}, []
    with sc.Checkpoint(write(kind, tmp_path / "file", arrays)) as file:
        threads = [threading.Thread(target=lambda: results.append(file.load())) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [contents(result) == contents(arrays) for result in results] == [True] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.posix("/proc")
def test_opening_reads_only_the_header(tmp_path, kind):
    path = write(kind, tmp_path / "file", {"w": noise((2 * MIB,), "int8")})
    sc.Checkpoint(path).close()
    before = bytes_read()
    sc.Checkpoint(path).close()
    assert bytes_read() - before < MIB // 8


def test_the_newer_float8_dtypes_cross_with_torch_and_scales_are_never_converted(path):
    torch, theirs = need_module("torch"), need_module("safetensors.torch")
    names = ("float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz")
    bits = torch.arange(256, dtype=torch.uint8)
    theirs.save_file({name: bits.clone().view(getattr(torch, name)) for name in names}, path)
    sc.save(path, sc.load(path))
    for name, tensor in theirs.load_file(path).items():
        assert tensor.dtype == getattr(torch, name)
        assert torch.equal(tensor.view(torch.uint8), bits)
    converted = sc.load(path, dtype="float32")
    assert [converted[name].dtype.name for name in names] == [names[0], "float32", "float32"]


def test_f4_and_f6_load_as_bytes_and_an_unknown_dtype_blocks_no_other(path):
    described = [("F4", [2, 4], 4), ("F6_E2M3", [2, 4], 6), ("F4", [4, 3], 6), ("F5", [8], 5)]
    header, end = {}, 0
    for name, (code, shape, size) in zip("abcd", described, strict=True):
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + size]}
    path.write_bytes(pack(header, bytes(range(end))))
    with sc.Checkpoint(path) as file:
        assert file["b"] == sc.TensorInfo((2, 4), None, 6, "F6_E2M3")
        assert file["d"].encoding == "F5"
        tensors = file.load(dtype="float32", names=list("abc"))
        assert [(t.dtype, t.shape) for t in tensors.values()] == [
            ("uint8", shape) for shape in ((2, 2), (2, 3), (6,))
        ]
        assert b"".join(tensor.tobytes() for tensor in tensors.values()) == bytes(range(16))
        rows = file.load(names=["b", "c"], slices={"b": 1, "c": np.s_[2:]})
        assert [tensor.tobytes() for tensor in rows.values()] == [b"\7\10\11", b"\15\16\17"]
        for slices in ({"a": np.s_[:, :2]}, {"c": 1}):
            with pytest.raises(sc.InvalidArgumentError, match=r"last axis|cut a byte"):
                file.load(names=list(slices), slices=slices)
        with pytest.raises(sc.DTypeMismatchError):
            file.load(into={"a": np.zeros((2, 4), np.float32)})


@pytest.mark.posix("a limit on descriptors")
def test_1000_shards_load_with_256_descriptors(tmp_path):
    write_shards(tmp_path, {f"{n}.safetensors": {f"t{n}": np.full(2, n)} for n in range(1000)})
    run_python(f"""
        import resource, pytest, storage_core as sc
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for mmap in (False, True):
            tensors = sc.load({str(tmp_path)!r}, mmap=mmap)
            assert [t.numpy()[1] for t in tensors.values()] == list(range(1000))
        with sc.Checkpoint({str(tmp_path)!r}) as file:
            sc.save({str(tmp_path / "999.safetensors")!r}, {{"t999": [7, 7]}})
            with pytest.raises(sc.FileFormatError, match="999.safetensors: .* changed"):
                file.load()
    """)


@pytest.mark.posix("preadv")
def test_thousands_of_tiny_tensors_are_read_together(path, monkeypatch):
    arrays = {str(n): np.full(3, n, np.int32) for n in range(5000)}
    oracle.save_file(arrays, path)
    calls, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: calls.append(1) or preadv(*call))
    assert contents(sc.load(path)) == contents(arrays)
    assert 0 < len(calls) < 30
