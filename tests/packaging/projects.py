"""The distributions of this repository."""

import tomllib

from tests.support.processes import ROOT

PLUGINS = {
    f"storage_core_{path.parent.name}": path.parent.relative_to(ROOT)
    for path in sorted(ROOT.glob("backends/*/pyproject.toml"))
}
PROJECTS = {"storage_core": ".", **PLUGINS}


def metadata(package):
    return tomllib.loads((ROOT / PROJECTS[package] / "pyproject.toml").read_text())["project"]


VERSION = metadata("storage_core")["version"]
