"""`storage-core new-backend`, and the project that it writes."""

import errno
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

from storage_core._cli import main
from tests.packaging.environment import Environment
from tests.packaging.projects import SIBLINGS
from tests.support import plugins
from tests.support.parts import MINILM, need_checkpoint, need_module
from tests.support.processes import ROOT

LOAD_CHECKPOINT = """
import sys
import storage_core as sc

expected, loaded = sc.load(sys.argv[1]), sc.load(sys.argv[1], "my_npu:0")
assert loaded.keys() == expected.keys()
for name, tensor in loaded.items():
    assert tensor.device == sc.Device("my_npu:0")
    assert tensor.tobytes() == expected[name].tobytes(), name
print(len(loaded))
"""


def generate(kind, folder):
    return main(["new-backend", "--dir", str(folder), "--", kind])


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    assert generate("my_npu", tmp_path / "new" / "folder") == 0
    return tmp_path / "new" / "folder" / "storage-core-my_npu"


def test_the_project_has_a_short_backend_a_test_and_a_readme(project):
    assert files_in(project) == {
        "README.md",
        "pyproject.toml",
        "storage_core_my_npu/__init__.py",
        "storage_core_my_npu/py.typed",
        "tests/test_my_npu.py",
    }
    assert len((project / "storage_core_my_npu/__init__.py").read_text().splitlines()) < 80


def test_the_project_pins_this_very_core(project):
    metadata = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    assert metadata["dependencies"] == [f"storage-core=={version('storage-core')}"]
    assert metadata["entry-points"] == {
        "storage_core.backends": {"my_npu": "storage_core_my_npu:MyNpuBackend"}
    }


@pytest.mark.install
@pytest.mark.parametrize("command", [["mypy", "--strict"], ["ruff", "check"]], ids=" ".join)
def test_the_project_is_typed_and_clean(project, command):
    need_module(command[0])
    result = subprocess.run(
        [sys.executable, "-m", *command, "storage_core_my_npu"],
        cwd=project,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_default_folder_is_the_current_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new-backend", "npu"]) == 0
    assert (tmp_path / "storage-core-npu" / "pyproject.toml").is_file()
    assert "storage-core check npu:0" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind", ["", "Npu", "9pu", "my-npu", "my npu", "npu:0", "npu_", "../npu", "npü", "npu\n"]
)
def test_a_bad_name_is_refused(kind, tmp_path, capsys):
    assert generate(kind, tmp_path) != 0
    assert f"{kind!r} cannot name a kind" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["meta", "xpu", *(folder.name for folder in SIBLINGS.values())])
def test_our_own_kinds_are_taken(kind, tmp_path, capsys):
    assert generate(kind, tmp_path) != 0
    assert "is taken by storage-core." in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_installed_kind_is_taken(tmp_path, monkeypatch, capsys):
    entry_points = "[storage_core.backends]\nnpu = never_imported:Backend\n"
    plugins.write_distribution(tmp_path / "site", "acme-npu", entry_points)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert generate("npu", tmp_path / "out") != 0
    assert "'npu' is taken by acme-npu" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_strangers_malformed_entry_points_do_not_stop_it(tmp_path, monkeypatch):
    plugins.write_distribution(tmp_path / "site", "stranger", "[console_scripts]\nno equals sign\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert generate("npu", tmp_path / "out") == 0


def test_an_existing_folder_is_left_alone(tmp_path, capsys):
    readme = tmp_path / "storage-core-npu" / "README.md"
    readme.parent.mkdir()
    readme.write_text("mine")
    assert generate("npu", tmp_path) != 0
    assert "already exists" in capsys.readouterr().err
    assert files_in(readme.parent) == {"README.md"}
    assert readme.read_text() == "mine"


def test_a_failed_write_leaves_no_half_project(tmp_path, monkeypatch, capsys):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail)
    assert generate("npu", tmp_path) != 0
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.install
def test_an_author_gets_from_a_checkout_to_a_real_checkpoint(tmp_path):
    checkpoint = need_checkpoint(MINILM)
    author = Environment(tmp_path / "author")
    author.install(ROOT)
    author.run("storage-core", "new-backend", "my_npu")
    author.install("pytest", "-e", "./storage-core-my_npu")

    verdict = author.run("storage-core", "check", "my_npu:0")
    assert verdict.endswith("my_npu:0 passes the conformance suite.\n")
    assert "my_npu:0 lacks Streams" in author.run("pytest", "storage-core-my_npu")
    assert author.run("python", "-c", LOAD_CHECKPOINT, checkpoint) == "104\n"
