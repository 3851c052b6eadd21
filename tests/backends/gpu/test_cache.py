"""Compiled kernels are kept on disk, and nothing that happens to them there is an error."""

import pytest

from tests.support.parts import need_module

cached = need_module("storage_core_gpu.cache").cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "storage-core/kernels"


def test_an_image_is_compiled_once_for_each_key(folder):
    assert cached(("a", 1), lambda: b"first") == b"first"
    assert cached(("a", 1), lambda: b"second") == b"first"
    assert cached(("a", 2), lambda: b"third") == b"third"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_image_is_compiled_again_and_replaced(folder, damage):
    cached(("a",), lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached(("a",), lambda: b"second") == b"second"
    assert cached(("a",), lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.parent.write_text("a file, where a folder should be")
    assert cached(("a",), lambda: b"first") == b"first"
    assert cached(("a",), lambda: b"second") == b"second"
