"""Fixtures that keep builds and installs away from the real checkout."""

import shutil

import pytest

from tests.packaging.environment import Environment, run
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree, less what git ignores."""
    copy = tmp_path_factory.mktemp("checkout")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "user")
    # pytest keeps its folders for several runs, and this one holds hundreds of megabytes.
    shutil.rmtree(tmp_path / "user")
