"""Builds every distribution as a release would, looks inside, and installs the wheels."""

import os
import sys
import tarfile
import zipfile

import pytest

from tests.packaging.environment import run
from tests.packaging.projects import PROJECTS, VERSION
from tests.support.processes import ROOT

pytestmark = pytest.mark.install

# This is compiled into the wheel, so it need not be shipped. Kernel text, in .h files, must be.
SOURCES_OF_EXTENSIONS = {".c"}


@pytest.fixture(scope="module")
def dist(checkout):
    """A folder with each project's sdist, and the wheel built from that sdist."""
    variables = {**os.environ, "STORAGE_CORE_PURE_PYTHON": "1"}  # Another test compiles the core.
    run(sys.executable, "-m", "nox", "--session=wheels", cwd=checkout, env=variables)
    return checkout / "dist"


def read_wheel(dist, package):
    (path,) = dist.glob(f"{package}-*.whl")
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


@pytest.mark.parametrize("package", PROJECTS)
def test_wheel_names_no_folder_of_the_machine_that_built_it(dist, package):
    metadata = read_wheel(dist, package)[f"{package}-{VERSION}.dist-info/METADATA"]
    headers = metadata.partition(b"\n\n")[0]
    assert b"Requires-Dist" in headers
    assert b"file://" not in headers


@pytest.mark.parametrize("package", PROJECTS)
def test_wheel_ships_its_types_kernels_and_templates(dist, checkout, package):
    (marker,) = (checkout / PROJECTS[package]).glob(f"**/{package}/py.typed")
    expected = {
        path.relative_to(marker.parents[1]).as_posix()
        for path in marker.parent.rglob("*")
        if path.is_file() and path.suffix not in SOURCES_OF_EXTENSIONS
    }
    assert expected - read_wheel(dist, package).keys() == set()


def test_cpu_wheel_serves_every_python_from_3_11(dist):
    (wheel,) = dist.glob("storage_core_cpu-*.whl")
    assert "-cp311-abi3-" in wheel.name


def test_sdist_of_the_core_leaves_the_plugins_out(dist):
    with tarfile.open(dist / f"storage_core-{VERSION}.tar.gz") as sdist:
        top_level = {name.split("/")[1] for name in sdist.getnames()}
    assert "storage_core" in top_level
    assert "backends" not in top_level


def test_wheels_install_and_each_plugin_takes_only_its_own_device_away(environment, dist):
    requirement = f"storage-core[cpu,pocl]=={VERSION}"
    assert f'pip install --find-links dist "{requirement}"' in (ROOT / "docs/index.md").read_text()
    environment.install("--find-links", dist, requirement)
    assert environment.plugins() == {"cpu", "opencl"}
    assert environment.run_quickstart() == {"cpu", "opencl"}

    environment.uninstall("storage-core-opencl")
    assert environment.plugins() == {"cpu"}
    assert environment.run_quickstart() == {"cpu"}

    environment.install("--find-links", dist, f"storage-core-opencl=={VERSION}")
    environment.uninstall("storage-core-cpu")
    assert environment.plugins() == {"opencl"}
    assert environment.run_quickstart() == {"cpu", "opencl"}
