"""A bad file gets an error that names it and the cause, before anything is allocated."""

import gzip
import io
import json
import os
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, leaks_nothing, oracle, pack, write_shards
from tests.support.processes import run_python

W = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:5af571\nsize 269060552\n"
HTML = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
ONE = {"w": np.ones(2)}


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/notes.txt", "hello")
    return buffer.getvalue()


def with_w(**changes):
    return pack({"w": {**W, **changes}}, bytes(8))


BAD = {
    "empty": (b"", "is empty"),
    "cut in the length": (b"\x10\0\0", "truncated"),
    "cut in the header": (with_w()[:20], "truncated"),
    "cut in the body": (with_w()[:-1], "'w'.*truncated"),
    "lfs": (LFS, "Git LFS pointer"),
    "html": (HTML, "HTML page"),
    "html with a bom": (b"\xef\xbb\xbf<HTML>", "HTML page"),
    "server's reply": (b"Entry not found", "text.*'Entry not found'"),
    "another zip": (zipped(), "neither torch's nor NumPy's.*notes.txt"),
    "old pickle": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "truncated"),
    "new pickle": (pickle.dumps({}, 5), "pickle"),
    "gguf": (b"GGUF\1\0\0\0" + bytes(40), "GGUF version 1"),
    "ggml": (b"tjgg\3\0\0\0" + bytes(40), "GGML"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
    "onnx": (b"\x08\x07\x12\x07pytorch" + bytes(40), "ONNX"),
    "gzip": (gzip.compress(with_w()), "compressed"),
    "zeros": (bytes(999), "not a JSON object"),
    "header too large": ((10**8 + 1).to_bytes(8, "little") + b"{}", "100 MB"),
    "deep lists": (pack(b"[" * 10**5), "nested"),
    "deep objects": (pack(b'{"a":' * 999 + b"1" + b"}" * 999), "nested"),
    "not json": (pack(b'{"w": }'), "not valid JSON"),
    "not utf-8": (pack(b'{"\xff": 1}'), "UTF-8"),
    "endless number": (pack(b'{"w": ' + b"9" * 10**5 + b"}"), "not valid JSON"),
    "a list": (pack([1]), "not a JSON object"),
    "surrogate": (pack({"\ud800": W}, bytes(8)), "not valid Unicode"),
    "name twice": (pack(json.dumps({"w": W, "v": W}).replace("v", "w").encode()), "duplicate"),
    "metadata": (pack({"__metadata__": {"a": 1}}), "__metadata__ must map strings"),
    "no description": (pack({"w": 3}), "'w' needs a dtype"),
    "no shape": (pack({"w": {"dtype": "F32"}}), "'w' needs a dtype, a shape"),
    "dtype": (with_w(dtype="F5"), "'w' has the unsupported dtype 'F5'"),
    "dtype a list": (with_w(dtype=[]), "unsupported dtype"),
    "negative length": (with_w(shape=[-1, -2]), "'w' has the shape"),
    "float length": (with_w(shape=[2.0]), "'w' has the shape"),
    "bool length": (with_w(shape=[True, 2]), "'w' has the shape"),
    "too many axes": (with_w(shape=[2] + [1] * 64), "up to 64"),
    "empty but vast": (with_w(shape=[0, 2**40, 2**40], data_offsets=[0, 0]), "too large"),
    "size": (with_w(shape=[3]), "'w' has a size that disagrees with its shape"),
    "backwards": (with_w(data_offsets=[8, 0]), "'w' has the data_offsets"),
    "negative offset": (with_w(data_offsets=[-8, 0]), "out of range"),
    "far offset": (with_w(shape=[2**40], data_offsets=[0, 2**42]), "'w' has offsets out of range"),
    "overlap": (
        pack({"v": W, "w": {**W, "data_offsets": [4, 12]}}, bytes(12)),
        "'v' and 'w' overlap",
    ),
    "gap": (with_w(data_offsets=[4, 12]) + bytes(4), "gap of 4 bytes before tensor 'w'"),
    "trailing": (with_w() + b"x", "1 trailing bytes"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause(path, data, cause):
    path.write_bytes(data)
    before = sc.memory_stats("cpu")
    for device in ("cpu", "meta"):
        with leaks_nothing(), pytest.raises(sc.FileFormatError) as held:
            sc.load(path, device)
        name, _, reason = str(held.value).partition(": ")
        assert name == str(path)
        assert re.search(cause, reason)
    after = sc.memory_stats("cpu")
    assert (after.hits, after.misses) == (before.hits, before.misses)


@pytest.mark.parametrize(("length", "opening"), [(10**8 + 1, b"{"), (10**8, b"\1")])
def test_a_huge_header_is_refused_unread(path, length, opening):
    path.write_bytes(length.to_bytes(8, "little") + opening)
    os.truncate(path, 2 * 10**8)
    load = sc.load
    tracemalloc.start()
    try:
        with pytest.raises(sc.FileFormatError, match="header"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_deep_nesting_is_refused_under_any_recursion_limit(path):
    path.write_bytes(pack(b'{"a":' + b"[" * 10**6))
    program = f"""
        import sys, storage_core as sc
        sys.setrecursionlimit(10**8)
        try:
            sc.load({str(path)!r})
        except sc.FileFormatError as error:
            print(error)
    """
    assert "nested" in run_python(program).stdout


@pytest.mark.posix("control characters in a file name")
def test_a_message_is_short_and_has_no_control_characters(tmp_path):
    path = tmp_path / "\x1b[31m.safetensors"
    path.write_bytes(pack({"\x1b[2J\x9b\n" + "w" * 10**5: {**W, "dtype": "\a"}}))
    with pytest.raises(sc.FileFormatError) as held:
        sc.load(path)
    assert str(held.value).isprintable()
    assert len(str(held.value)) < 700


def test_a_missing_file_raises_the_usual_error(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        sc.load(path)


@pytest.mark.posix("mkfifo")
def test_a_named_pipe_is_refused_without_waiting(path):
    os.mkfifo(path)
    with pytest.raises(sc.FileFormatError, match="not a regular file"):
        sc.load(path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["tf_model.h5"], "holds no .*tf_model.h5"),
        (["a.safetensors", "b.safetensors"], "several checkpoints"),
        (["model-00001-of-00002.safetensors"], "index is missing"),
    ],
)
def test_a_folder_without_one_whole_checkpoint_is_refused(tmp_path, names, cause):
    for name in names:
        oracle.save_file(ONE, tmp_path / name)
    with pytest.raises(sc.FileFormatError, match=cause):
        sc.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LFS, "Git LFS pointer"),
        (HTML, "HTML page"),
        (b'{"weight_map": {"w": ', "not valid JSON"),
        (b'{"hidden_size": 576}', "no weight_map"),
        (b'{"weight_map": {"w": []}}', "not a file name"),
        (b'{"weight_map": {"w": "a\\u0000"}}', "not a file name"),
        (b'{"weight_map": {"w": "one", "v": "two"}}', "shard 'two'.*'v', is missing"),
        (b'{"weight_map": {"v": "one"}}', "'v' is missing from its shard 'one'"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, text, cause):
    index = write_shards(tmp_path, {"one": ONE})
    index.write_bytes(text)
    with leaks_nothing(), pytest.raises(sc.FileFormatError, match=cause) as held:
        sc.load(tmp_path)
    assert str(index) in str(held.value)


def test_a_bad_shard_is_named(tmp_path):
    write_shards(tmp_path, {"one": ONE, "two": {"v": np.ones(1)}})
    (tmp_path / "two").write_bytes(LFS)
    with leaks_nothing(), pytest.raises(sc.FileFormatError, match="two: this is a Git LFS"):
        sc.load(tmp_path)


@pytest.mark.parametrize("shard", ["../outside", "a/../../outside", "..\\outside", "{}/outside"])
def test_a_shard_name_may_not_leave_the_folder(tmp_path, shard):
    oracle.save_file(ONE, tmp_path / "outside")
    (tmp_path / "model" / "a").mkdir(parents=True)
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": shard.format(tmp_path)}}))
    with pytest.raises(sc.FileFormatError, match="leaves the folder"):
        sc.load(index)


def test_a_folder_with_a_model_that_its_index_does_not_list_is_refused(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    sc.save(tmp_path / "old.safetensors", {"w": [1]})
    sc.save(tmp_path / "model.safetensors", {"w": [2]})
    index.write_text('{"weight_map": {"w": "old.safetensors"}}')
    with pytest.raises(sc.FileFormatError, match="several checkpoints"):
        sc.load(tmp_path)
    assert sc.load(index)["w"].storage.tolist() == [1]

    index.write_text('{"weight_map": {"w": "model.safetensors"}}')
    assert sc.load(tmp_path)["w"].storage.tolist() == [2]


@pytest.mark.posix("symbolic links")
def test_a_link_to_nothing_is_no_rival_of_the_index(tmp_path):
    sc.save(tmp_path / "shard.safetensors", {"w": [1]})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "shard.safetensors"}}')
    (tmp_path / "model.safetensors").symlink_to("deleted")
    assert sc.load(tmp_path)["w"].tolist() == [1]
