"""Files as people really have them load like clean ones."""

import json
import os

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import contents, every_dtype, layout, oracle, pack, write_shards

ARRAYS = {"a": np.arange(6, dtype=np.float32), "b": np.arange(3), "c": np.ones(5, np.uint8)}
SHARDS = {
    "model-00001-of-00002.safetensors": {"a": ARRAYS["a"], "c": ARRAYS["c"]},
    "model-00002-of-00002.safetensors": {"b": ARRAYS["b"]},
}


@pytest.mark.parametrize("name", ["M.SafeTensors", "mon modèle (1).safetensors"])
def test_a_file_loads_by_any_spelling_of_its_path_or_folder(tmp_path, monkeypatch, name):
    folder = tmp_path / "Téléchargements [2]"
    folder.mkdir()
    oracle.save_file(ARRAYS, folder / name)
    (folder / f"._{name}").write_bytes(b"what macOS leaves on other file systems")
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for path in (folder / name, os.fsencode(name), f"~/{folder.name}/{name}", f"{folder}/", "."):
        assert contents(sc.load(path)) == contents(ARRAYS)


@pytest.mark.parametrize("padding", [b"", b" ", b" " * 4099, b"\n", b"\0\0\0"])
@pytest.mark.parametrize("mmap", [False, True])
def test_any_header_length_and_listing_order_give_aligned_tensors(path, padding, mmap):
    header, body = layout(every_dtype())
    path.write_bytes(pack(json.dumps(dict(reversed(header.items()))).encode() + padding, body))
    tensors = sc.load(path, mmap=mmap)
    assert contents(tensors) == contents(every_dtype())
    for tensor in tensors.values():
        assert not tensor.size or tensor.numpy().ctypes.data % (1 if mmap else 64) == 0
        assert tensor.numpy().flags.aligned


def test_a_header_whose_length_looks_like_a_pickle_loads(path):
    header, body = layout(ARRAYS)
    path.write_bytes(pack(json.dumps(header).encode().ljust(0x010280), body))
    assert contents(sc.load(path)) == contents(ARRAYS)


def test_names_and_metadata_may_hold_anything(path):
    names = ["poids é 重み 😀", "", 'a"[[\\', "\x1b[2J\n", "{" * 99]
    arrays = {name: np.array([n]) for n, name in enumerate(names)}
    oracle.save_file(arrays, path, metadata={"config": '{"a": ' + "[" * 200 + '\\"\\'})
    assert contents(sc.load(path)) == contents(arrays)


@pytest.mark.parametrize("header", [{}, {"__metadata__": None}])
def test_a_file_without_tensors_is_an_empty_dict(path, header):
    path.write_bytes(pack(header))
    assert sc.load(path) == sc.load(path, mmap=True) == {}


def test_shards_load_by_their_index_or_folder(device, tmp_path):
    index = write_shards(tmp_path, SHARDS, "Model.SAFETENSORS.Index.JSON")
    oracle.save_file({"other": ARRAYS["a"]}, tmp_path / "consolidated.safetensors")
    assert contents(sc.load(index, device)) == contents(ARRAYS)
    assert contents(sc.load(tmp_path, device)) == contents(ARRAYS)


def test_an_index_may_have_a_bom_crlf_and_subfolders(tmp_path):
    index = write_shards(tmp_path, {f"parts é/{name}": arrays for name, arrays in SHARDS.items()})
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert contents(sc.load(index)) == contents(ARRAYS)


@pytest.mark.posix("symbolic links")
def test_links_to_blobs_load_as_in_the_hugging_face_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    write_shards(snapshot, SHARDS)
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert contents(sc.load(snapshot, mmap=True)) == contents(ARRAYS)
    assert list(sc.load(tmp_path / "blobs" / "1")) == ["b"]


def test_names_needs_only_the_shards_that_hold_them(tmp_path):
    write_shards(tmp_path, SHARDS)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    assert contents(sc.load(tmp_path, names=["b"])) == contents({"b": ARRAYS["b"]})


def test_the_index_decides_between_shards_that_hold_one_name(tmp_path):
    write_shards(
        tmp_path, {"old.safetensors": {**ARRAYS, "b": np.zeros(3)}, "new": {"b": ARRAYS["b"]}}
    )
    assert contents(sc.load(tmp_path)) == contents(ARRAYS)


def test_of_several_files_in_a_folder_model_is_the_one(tmp_path, path):
    oracle.save_file(ARRAYS, path)
    oracle.save_file({}, tmp_path / "adapter.safetensors")
    assert contents(sc.load(tmp_path)) == contents(ARRAYS)
