"""Installs from a folder and from a git URL, where the extras must find the sibling plugins."""

import pytest

from tests.packaging.environment import commit_everything

pytestmark = pytest.mark.install


def test_core_alone_installs_and_works_with_no_compiler(environment, checkout):
    environment.variables |= {"PATH": str(environment.tools), "CC": "no-such-compiler"}
    environment.install(checkout)

    assert environment.plugins() == set()
    assert environment.run_quickstart() == {"cpu"}

    environment.follow_advice_for_opencl()
    assert environment.plugins() == {"opencl"}


def test_extras_install_the_plugins_of_the_same_folder(environment, checkout):
    environment.install(f"{checkout}[cpu,pocl]")

    assert environment.plugins() == {"cpu", "opencl"}
    assert environment.run_quickstart() == {"cpu", "opencl"}


def test_git_url_installs_again_after_pip_deleted_its_clone(environment, checkout):
    commit = commit_everything(checkout)
    requirement = f"storage-core[cpu,pocl] @ git+file://localhost{checkout}@{commit}"
    environment.install(requirement)
    environment.uninstall("storage-core", *(f"storage-core-{x}" for x in ("cpu", "gpu", "opencl")))

    assert "Using cached storage_core-" in environment.install(requirement)
    assert environment.plugins() == {"cpu", "opencl"}
    assert environment.run_quickstart() == {"cpu", "opencl"}

    environment.uninstall("storage-core-opencl")
    environment.follow_advice_for_opencl()
    assert environment.plugins() == {"cpu", "opencl"}
