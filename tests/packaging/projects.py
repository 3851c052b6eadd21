"""The distributions of this repository."""

import tomllib

from tests.support.processes import ROOT


def read(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def metadata(package):
    return read(PROJECTS[package])["project"]


# Every distribution in backends/: the plugins, and any library that they share.
SIBLINGS = {
    read(path.parent)["project"]["name"].replace("-", "_"): path.parent.relative_to(ROOT)
    for path in sorted(ROOT.glob("backends/*/pyproject.toml"))
}
PROJECTS = {"storage_core": ".", **SIBLINGS}
PLUGINS = {name: folder for name, folder in SIBLINGS.items() if "entry-points" in metadata(name)}
VERSION = metadata("storage_core")["version"]
