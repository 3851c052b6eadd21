"""The message for a missing plugin ends with a command that fits how the core was installed.

tests/packaging runs such commands.
"""

import json
import shlex
import sys

import importlib_metadata
import pytest

import storage_core as sc
from storage_core._device.plugins import choose


@pytest.fixture
def message(tmp_path, monkeypatch):
    """Give a function that records an origin for the core, and asks for a missing plugin."""
    core = importlib_metadata.Distribution.at(tmp_path)
    monkeypatch.setattr(importlib_metadata, "distribution", lambda name: core)

    def message(origin, installer="pip"):
        (tmp_path / "INSTALLER").write_text(f"{installer}\n")
        if origin is not None:
            text = origin if isinstance(origin, str) else json.dumps(origin)
            (tmp_path / "direct_url.json").write_text(text)
        with pytest.raises(sc.DeviceUnavailableError) as error:
            choose("wgpu", {})
        return str(error.value)

    return message


def command_in(message):
    return shlex.split(message.rpartition("un: ")[2].replace("\\", "\\\\"))  # Windows' paths.


@pytest.mark.parametrize(("editable", "flags"), [(False, []), (True, ["-e"])])
def test_an_install_from_a_folder_names_it(message, tmp_path, editable, flags):
    folder = tmp_path / "my clone"
    folder.mkdir()
    command = command_in(message({"url": folder.as_uri(), "dir_info": {"editable": editable}}))
    assert command == [sys.executable, "-m", "pip", "install", *flags, f"{folder}[wgpu]"]


def test_an_install_from_git_names_the_same_commit(message):
    origin = {"url": "https://example.com/sc.git", "vcs_info": {"vcs": "git", "commit_id": "a1"}}
    requirement = "storage-core[wgpu] @ git+https://example.com/sc.git@a1"
    assert command_in(message(origin))[-1] == requirement


def test_an_install_by_uv_is_extended_with_uv(message):
    command = command_in(message(None, "uv"))
    assert command == ["uv", "pip", "install", "--python", sys.executable, ".[wgpu]"]


@pytest.mark.parametrize(
    "origin",
    [
        pytest.param(None, id="by name"),
        pytest.param({"url": "file:///dist/core.whl", "archive_info": {}}, id="wheel"),
        pytest.param({"url": "file:///no/such/folder", "dir_info": {}}, id="deleted checkout"),
        pytest.param("{", id="damaged record"),
    ],
)
def test_any_other_install_is_sent_to_a_checkout(message, origin):
    text = message(origin)
    assert "In a checkout of the project" in text
    assert command_in(text)[-1] == ".[wgpu]"
