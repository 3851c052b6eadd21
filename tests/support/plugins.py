"""Installs backends for tests, through real entry points."""

import itertools
import sys
import types

_numbers = itertools.count()


def write_distribution(folder, name, entry_points):
    """Make `folder` hold an installed distribution whose entry_points.txt has the given text."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)


def install(factory, folder, monkeypatch):
    """Install `factory` as the backend of a new kind until the test ends, and return the kind."""
    kind = f"fake{next(_numbers)}"
    module = types.ModuleType(f"{kind}_plugin")
    module.Backend = factory
    monkeypatch.setitem(sys.modules, module.__name__, module)
    entry_points = f"[storage_core.backends]\n{kind} = {module.__name__}:Backend\n"
    write_distribution(folder / kind, f"storage-core-{kind}", entry_points)
    monkeypatch.syspath_prepend(folder / kind)
    return kind
