"""Without the Hub, `hf://` loads what it would with it, or nothing."""

import json
import time
from types import SimpleNamespace

import pytest

import storage_core as sc
from tests.checkpoint.servers import serving
from tests.support.parts import need_module

need_module("huggingface_hub")
COMMIT = "1" * 40
SIDE_FILES = ["model.fp16.safetensors", "adapter_model.safetensors", "pytorch_model.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Give a Hub that lists `files` and serves none, or answers with `status` if that is set."""

    def answer(request):
        if server.status or "/api/" not in request.path:
            return (server.status or 400,)
        files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in server.files]
        found = files if "/tree/" in request.path else {"id": "org/repo", "sha": COMMIT}
        return 200, {}, json.dumps(found).encode()

    def cache(name):
        sc.save(snapshot / name, {name: [1]})

    def load(url="hf://org/repo", variant=None, **options):
        options |= {"endpoint": server.url, "cache_dir": tmp_path, "token": False}
        return list(sc.load(url, variant=variant, storage_options=options))

    clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    monkeypatch.setattr("storage_core._checkpoint.sources.client.PAUSES_SECONDS", (0.001,) * 3)
    snapshot = tmp_path / "models--org--repo/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (tmp_path / "models--org--repo/refs").mkdir()
    (tmp_path / "models--org--repo/refs/main").write_text(COMMIT)
    with serving(tmp_path) as server:
        server.answer, server.status, server.cache, server.load = answer, None, cache, load
        yield server


@pytest.mark.parametrize("name", SIDE_FILES)
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("status", [None, 503])
def test_a_cached_side_file_is_not_taken_for_the_model(hub, name, is_listed, status):
    hub.files = ["model.safetensors", name]
    hub.cache(name)
    if is_listed:
        assert hub.load(f"hf://org/repo/{name}") == [name]
    hub.status = status
    with pytest.raises(OSError, match=r"model\.safetensors"):
        hub.load(local_files_only=not status)
    assert hub.load(f"hf://org/repo/{name}", local_files_only=not status) == [name]


@pytest.mark.parametrize("status", [429, 503])
def test_the_only_checkpoint_of_a_repository_loads_again_while_the_hub_is_busy(hub, status):
    hub.files = ["adapter_model.safetensors"]
    hub.cache(hub.files[0])
    assert hub.load("hf://models/org/repo") == hub.files
    hub.status = status
    assert hub.load() == hub.files


def test_a_model_that_another_program_cached_loads_offline(hub):
    for name in ("model.safetensors", *SIDE_FILES):
        hub.cache(name)
    assert hub.load(local_files_only=True) == ["model.safetensors"]
    assert hub.load(variant="fp16", local_files_only=True) == ["model.fp16.safetensors"]
    assert not hub.requests


@pytest.mark.parametrize("status", [429, 503])
def test_a_model_that_another_program_cached_loads_while_the_hub_is_busy(hub, status):
    hub.cache("model.safetensors")
    hub.status = status
    assert hub.load() == ["model.safetensors"]
