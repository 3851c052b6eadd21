"""The distributions pin each other to one version, which no stranger's package can have."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.packaging.projects import PLUGINS, VERSION, metadata

EXTRAS = metadata("storage_core")["optional-dependencies"]
PLUGIN_PINS = [text for texts in EXTRAS.values() for text in texts if "storage-core" in text]


def package_of(pin):
    return Requirement(pin).name.replace("-", "_")


def test_version_is_one_that_an_index_refuses():
    assert Version(VERSION).local


@pytest.mark.parametrize("plugin", PLUGINS)
def test_plugin_has_the_version_of_the_core_and_pins_it(plugin):
    assert metadata(plugin)["version"] == VERSION
    assert f"storage-core=={VERSION}" in metadata(plugin)["dependencies"]


@pytest.mark.parametrize("pin", PLUGIN_PINS)
def test_extra_pins_a_plugin_and_asks_only_for_extras_that_it_has(pin):
    offered = metadata(package_of(pin)).get("optional-dependencies", {})
    assert Requirement(pin).specifier == f"=={VERSION}"
    assert Requirement(pin).extras <= offered.keys()


def test_every_plugin_has_an_extra():
    assert {package_of(pin) for pin in PLUGIN_PINS} == PLUGINS.keys()
