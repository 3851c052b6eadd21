"""Where the build hook points the pin of a plugin."""

import pytest

from tests.packaging.environment import commit_everything, run
from tests.support.parts import need_module

locate = need_module("hatch_build").locate

PIN = "storage-core-opencl[pocl]==1+local"


def make_root(folder):
    (folder / "backends/opencl").mkdir(parents=True)
    return folder


def test_pin_points_at_the_folder_and_keeps_its_extras(tmp_path):
    reference = locate(PIN, make_root(tmp_path / "my clone"))
    url = f"{tmp_path.as_uri()}/my%20clone/backends/opencl"
    assert reference == f"storage-core-opencl[pocl] @ {url}"


@pytest.mark.parametrize("requirement", ["storage-core-cpu==1+local", "opencl>=2"])
def test_absent_plugin_and_other_requirements_stay_as_they_are(tmp_path, requirement):
    assert locate(requirement, make_root(tmp_path)) == requirement


@pytest.mark.parametrize("clone", ["pip-req-build-x", "pip-install-x/core", "pip-wheel-x/core"])
@pytest.mark.parametrize(
    ("origin", "public"),
    [
        ("https://me:secret@example.com:8443/core.git", "https://example.com:8443/core.git"),
        ("https://token@example.com/core.git", "https://example.com/core.git"),
        ("ssh://git:secret@example.com/core.git", "ssh://git@example.com/core.git"),
        ("file:///srv/core", "file://localhost/srv/core"),
    ],
)
def test_pips_clone_points_at_its_origin_without_credentials(tmp_path, clone, origin, public):
    root = make_root(tmp_path / clone)
    commit = commit_everything(root)
    run("git", "remote", "add", "origin", origin, cwd=root)

    url = f"git+{public}@{commit}#subdirectory=backends/opencl"
    assert locate(PIN, root) == f"storage-core-opencl[pocl] @ {url}"


def test_archive_that_pip_unpacked_points_at_the_folder(tmp_path):
    root = make_root(tmp_path / "pip-req-build-x")
    assert locate(PIN, root).endswith(f"@ {root.as_uri()}/backends/opencl")
