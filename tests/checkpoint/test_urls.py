"""URLs load by byte ranges, and `hf://` through the Hub's cache."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, contents, noise, oracle_contents, write_shards
from tests.checkpoint.servers import serving
from tests.checkpoint.writers import KINDS, write
from tests.support.parts import MINILM, need_checkpoint, need_module
from tests.support.processes import run_python

need_module("aiohttp")
ARRAYS = {"w": noise((2048, 256), "float32"), "n": noise((3,), "int64")}


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_loads_from_a_web_server(server, tmp_path, kind):
    write(kind, tmp_path / "mon modèle", ARRAYS)
    url = f"{server.url}/mon%20mod%C3%A8le?download=true"
    assert contents(sc.load(url)) == contents(ARRAYS)
    server.sent = 0
    rows = sc.load(url, names="w", slices={"w": np.s_[1000:1100]})["w"]
    assert rows.tobytes() == ARRAYS["w"][1000:1100].tobytes()
    assert "compressed" in kind or server.sent < 100 * 1024 + MIB // 8


def test_shards_load_by_their_index_or_folder_with_the_options(device, server, tmp_path):
    index = write_shards(tmp_path, {"a #1": {"w": ARRAYS["w"]}, "sub/b": {"n": ARRAYS["n"]}})
    server.token = "Bearer made-up"
    options = {"headers": {"Authorization": server.token}}
    for url in (f"{server.url}/{index.name}", f"{server.url}/"):
        assert contents(sc.load(url, device, storage_options=options)) == contents(ARRAYS)
    with pytest.raises(OSError, match="401"):
        sc.load(f"{server.url}/{index.name}")


def test_a_missing_file_is_named_without_the_secrets_in_its_url(server):
    url = server.url.replace("://", "://user:secret@")
    server.token = "Basic dXNlcjpzZWNyZXQ="
    with pytest.raises(FileNotFoundError, match=f"{server.url}/absent cannot") as held:
        sc.load(f"{url}/absent?signature=secret")
    assert "secret" not in str(held.value)


def test_a_shard_name_cannot_leave_the_folder_by_quoting(server, tmp_path):
    write("safetensors", tmp_path / "outside", ARRAYS)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/index.json").write_text(json.dumps({"weight_map": {"n": "%2e%2e/outside"}}))
    with pytest.raises(sc.FileFormatError, match="is missing"):
        sc.load(f"{server.url}/model/index.json")
    assert all(request.startswith("/model/") for request in server.requests)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_the_advice_for_a_server_without_ranges_works(server, tmp_path, cache):
    write("torch", tmp_path / "model", ARRAYS)
    server.fault = "ignores ranges"
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    tensors = sc.load(f"{cache}::{server.url}/model", storage_options=options)
    assert contents(tensors) == contents(ARRAYS)


def test_a_file_that_the_server_changes_midway_is_refused(server, path):
    sc.save(path, ARRAYS)

    def replace(done, total):
        sc.save(path, {name: array[::-1] for name, array in ARRAYS.items()})

    with pytest.raises(sc.FileFormatError, match="changed while"):
        sc.load(f"{server.url}/{path.name}", progress=replace)


def test_other_file_systems_of_fsspec_serve_too(tmp_path, path):
    memory = need_module("fsspec").filesystem("memory")
    memory.pipe(f"{tmp_path}/m.gguf", write("gguf", tmp_path / "m", ARRAYS).read_bytes())
    assert contents(sc.load(f"memory://{tmp_path}")) == contents(ARRAYS)
    with pytest.raises(sc.InvalidArgumentError, match="local file"):
        sc.load(f"memory://{tmp_path}", mmap=True)
    memory.rm(str(tmp_path), recursive=True)
    sc.save(path, ARRAYS)
    assert contents(sc.load(path.as_uri(), mmap=True)) == contents(ARRAYS)


@pytest.mark.parametrize("spell", [str, os.fsencode, Path])
def test_a_url_is_never_a_local_path(tmp_path, monkeypatch, spell):
    monkeypatch.chdir(tmp_path)
    os.makedirs("memory://bucket")
    url = spell("memory://bucket/a.safetensors?signature=secret")
    if spell is Path:
        with pytest.raises(sc.InvalidArgumentError, match="URL") as held:
            sc.save(url, {"w": [1]})
        assert "secret" not in str(held.value)
    else:
        sc.save(url, {"w": [1]})
        need_module("fsspec").filesystem("memory").rm_file(os.fsdecode(url))
    assert not os.listdir("memory://bucket")
    sc.save(tmp_path / "memory:/bucket/a.safetensors", {"w": [1]})
    with pytest.raises(sc.InvalidArgumentError if spell is Path else FileNotFoundError):
        sc.load(spell("memory://bucket/a.safetensors"))


def test_a_file_url_is_local_and_needs_no_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    path = tmp_path / "mon modèle.safetensors"
    sc.save(path.as_uri(), ARRAYS)
    assert contents(sc.load(path)) == contents(sc.load(path.as_uri())) == contents(ARRAYS)


def test_a_file_that_fsspec_replaces_by_one_of_its_size_is_refused(tmp_path, path):
    memory, url = need_module("fsspec").filesystem("memory"), f"memory://{tmp_path}/m"

    def upload(*_):
        sc.save(path, {"w": np.frombuffer(os.urandom(8), np.uint8)})
        memory.pipe(url, path.read_bytes())

    upload()
    with pytest.raises(sc.FileFormatError, match="changed while"):
        sc.load(url, progress=upload)
    memory.rm(url)


def test_a_handle_on_another_version_is_refused_though_the_look_ups_agree(path):
    fsspec = need_module("fsspec")

    class Replicas(fsspec.AbstractFileSystem):
        def info(self, name):
            return {"type": "file", "size": path.stat().st_size, "ETag": "new"}

        def open(self, name, mode, **_):
            file = io.BytesIO(path.read_bytes())
            file.details = {**self.info(name), "ETag": "old"}
            return file

    sc.save(path, ARRAYS)
    fsspec.register_implementation("replicas", Replicas, clobber=True)
    with pytest.raises(sc.FileFormatError, match="changed while"):
        sc.load("replicas://bucket/model")


@pytest.mark.parametrize(
    ("module", "url", "extra"),
    [
        ("fsspec", "memory://model", "remote"),
        ("urllib3", "http://127.0.0.1/m", "remote"),
        ("huggingface_hub", f"hf://{MINILM}", "hub"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, url, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sc.InvalidArgumentError, match=rf"storage-core\[{extra}\]"):
        sc.load(url)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("hf://lonely", None, "not of the form"),
        ("hf://org/repo/../other", None, "not of the form"),
        ("hf://org/repo", {"tokn": ""}, "tokn"),
        ("http://127.0.0.1:port/model", None, "host and port"),
        ("http://127.0.0.1/model", {"header": {}}, "not .*header"),
        ("http://127.0.0.1/model", {"headers": {"A": "b\r\nC: d"}}, "end of a line"),
        ("http://127.0.0.1/model", {"headers": 3}, "are dicts"),
        ("nonesuch://model", None, "nonesuch"),
        ("model.safetensors", {"anon": True}, "is for URLs"),
    ],
)
def test_a_wrong_address_or_option_is_refused(url, options, message):
    with pytest.raises(sc.InvalidArgumentError, match=message):
        sc.load(url, storage_options=options)


def test_the_hub_gives_a_repository_or_a_file_at_a_commit():
    file = need_checkpoint(MINILM)
    commit = os.path.basename(os.path.dirname(file))
    assert contents(sc.load(f"hf://{MINILM}", mmap=True)) == oracle_contents(file)
    with sc.Checkpoint(f"hf://{MINILM}@{commit}/model.safetensors") as opened:
        assert (len(opened), opened.format) == (104, "safetensors")
    with pytest.raises(FileNotFoundError, match="No such file in the repository"):
        sc.load(f"hf://{MINILM}/absent.safetensors")
    with pytest.raises(sc.FileFormatError, match=r"1_Pooling: the folder holds no .*config\.json"):
        sc.load(f"hf://{MINILM}/1_Pooling")


def test_the_hub_is_not_needed_for_what_is_cached():
    need_checkpoint(MINILM)
    program = f"import storage_core as sc; print(len(sc.load('hf://{MINILM}', 'meta')))"
    assert run_python(program, env={"HF_HUB_OFFLINE": "1"}).stdout.split() == ["104"]
