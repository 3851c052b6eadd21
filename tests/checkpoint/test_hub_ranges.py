"""`hf://` reads headers and small parts by ranges, and fetches a file of which much is wanted."""

import hashlib
import json
import os
from urllib.parse import urlsplit

import numpy as np
import pytest

import storage_core as sc
from tests.checkpoint.samples import MIB, contents, noise, write_shards
from tests.checkpoint.servers import serving
from tests.checkpoint.writers import write
from tests.support.parts import need_module

need_module("huggingface_hub")
ARRAYS = {"w": noise((2048, 512), "float32"), "n": noise((3,), "int64")}
COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path):
    """Give a Hub that redirects to `store`, a second server, which has the files of `folder`."""

    def answer(request):
        if "/api/" in request.path:
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"}
                for file in folder.iterdir()
            ]
            found = files if "/tree/" in request.path else {"id": "org/repo", "sha": COMMIT}
            return 200, {}, json.dumps(found).encode()
        file = folder / os.path.basename(urlsplit(request.path).path)
        return 302, {
            "Location": f"http://localhost:{store.server_port}/{file.name}?{hub.signature}",
            "X-Repo-Commit": COMMIT,
            "X-Linked-Etag": hashlib.sha256(file.read_bytes()).hexdigest(),
            "X-Linked-Size": file.stat().st_size,
        }

    (folder := tmp_path / "files").mkdir()
    with serving(folder) as hub, serving(folder) as store:
        hub.answer, hub.store, hub.folder, hub.token = answer, store, folder, "Bearer made-up"
        options = {"endpoint": hub.url, "cache_dir": tmp_path / "cache", "token": "made-up"}
        hub.open = lambda: sc.Checkpoint("hf://org/repo", storage_options=options)
        hub.cached = lambda: {file.name for file in tmp_path.glob("cache/*/snapshots/*/*")}
        hub.signature = "first"
        yield hub


@pytest.mark.parametrize(
    ("kind", "name"), [("safetensors", "model.safetensors"), ("torch", "m.pt"), ("gguf", "m.gguf")]
)
def test_a_dry_run_and_a_small_part_download_no_file(hub, kind, name):
    write(kind, hub.folder / name, ARRAYS)
    with hub.open() as file:
        assert file.load("meta")["w"].shape == ARRAYS["w"].shape
        assert file.load(slices={"w": np.s_[5:9]})["w"].tobytes() == ARRAYS["w"][5:9].tobytes()
        assert (hub.cached(), hub.store.sent < MIB // 4) == (set(), True)
        assert sum("/resolve/" in request for request in hub.requests) == 1
        assert contents(file.load()) == contents(ARRAYS)
    assert hub.cached() == {name}
    hub.store.requests.clear()
    with hub.open() as file:
        assert contents(file.load()) == contents(ARRAYS)
    assert not hub.store.requests


@pytest.mark.parametrize(
    "loads",
    [
        [{"names": "n", "mmap": True}],
        [{"slices": {"w": np.s_[:, :2]}}],
        [{"slices": {"w": np.s_[:400]}}] * 2,
    ],
)
def test_a_file_is_fetched_to_be_mapped_or_once_much_of_it_is_read(hub, loads):
    write("safetensors", hub.folder / "model.safetensors", ARRAYS)
    with hub.open() as file:
        for arguments in loads:
            assert not hub.cached()
            assert file.load(**arguments)["n"].tobytes() == ARRAYS["n"].tobytes()
    assert hub.cached() == {"model.safetensors"}


def test_only_the_shards_that_are_needed_are_asked_for(hub):
    index = write_shards(hub.folder, {"one": {"w": ARRAYS["w"]}, "two": {"n": ARRAYS["n"]}})
    with hub.open() as file:
        assert list(file) == ["w", "n"]
        assert contents(file.load(names="n")) == contents({"n": ARRAYS["n"]})
    assert {request.partition("?")[0] for request in hub.store.requests} == {
        f"/{index.name}",
        "/two",
    }
    assert index.name in hub.cached()


@pytest.mark.parametrize("trouble", ["expires", "ignores ranges"])
def test_a_part_loads_though_its_url_expires_or_ranges_are_not_served(hub, trouble):
    write("safetensors", hub.folder / "model.safetensors", ARRAYS)
    with hub.open() as file:
        hub.signature, hub.store.fault = "second", trouble
        hub.store.answer = lambda request: request.path.endswith("first") and (403,)
        assert file.load(slices={"w": np.s_[5:9]})["w"].tobytes() == ARRAYS["w"][5:9].tobytes()
    assert bool(hub.cached()) == (trouble != "expires")
