"""The distributions pin each other to one version, which no stranger's package can have."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.packaging.projects import PLUGINS, PROJECTS, SIBLINGS, VERSION, metadata, read

EXTRAS = metadata("storage_core")["optional-dependencies"]
PLUGIN_PINS = [text for texts in EXTRAS.values() for text in texts if "storage-core" in text]


def package_of(pin):
    return Requirement(pin).name.replace("-", "_")


def test_version_is_one_that_an_index_refuses():
    assert Version(VERSION).local


@pytest.mark.parametrize("plugin", SIBLINGS)
def test_plugin_has_the_version_of_the_core_and_pins_it(plugin):
    assert metadata(plugin)["version"] == VERSION
    assert f"storage-core=={VERSION}" in metadata(plugin)["dependencies"]


@pytest.mark.parametrize("pin", PLUGIN_PINS)
def test_extra_pins_a_plugin_and_asks_only_for_extras_that_it_has(pin):
    offered = metadata(package_of(pin)).get("optional-dependencies", {})
    assert Requirement(pin).specifier == f"=={VERSION}"
    assert Requirement(pin).extras <= offered.keys()


def test_every_plugin_has_an_extra():
    assert {package_of(pin) for pin in PLUGIN_PINS} == SIBLINGS.keys()


@pytest.mark.parametrize("extra", EXTRAS)
def test_extra_names_each_sibling_that_its_plugin_needs(extra):
    # The build hook can point pip only at the distributions that the extra itself names.
    named = {package_of(pin) for pin in EXTRAS[extra]} & SIBLINGS.keys()
    needed = {package_of(pin) for package in named for pin in metadata(package)["dependencies"]}
    assert needed & SIBLINGS.keys() <= named


def test_uv_takes_every_project_from_the_workspace():
    sources = read(".")["tool"]["uv"]["sources"]
    assert {package_of(name) for name in sources} >= PROJECTS.keys()


def test_uv_sync_installs_every_plugin():
    root = read(".")
    groups = [root["dependency-groups"][name] for name in root["tool"]["uv"]["default-groups"]]
    wanted = [Requirement(text) for group in groups for text in group if isinstance(text, str)]
    extras = [extra for pin in wanted if pin.name == "storage-core" for extra in pin.extras]
    pins = [*map(str, wanted), *(pin for extra in extras for pin in EXTRAS[extra])]
    assert {package_of(pin) for pin in pins} >= PLUGINS.keys()
