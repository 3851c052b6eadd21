"""Chooses between the compiled hot modules and their Python sources.

The build compiles a few modules with Cython into the folder `_compiled`, and lists there the
checksum of every file that it read. Compiled modules use each other's C layout, so they are used
all together or not at all. In a checkout, that is only if no source has changed since.
"""

from __future__ import annotations

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location

PURE_PYTHON_VARIABLE = "STORAGE_CORE_PURE_PYTHON"

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDER = os.path.join(_PACKAGE, "_compiled")
_IS_CHECKOUT = os.path.exists(os.path.join(os.path.dirname(_PACKAGE), "hatch_compile.py"))


def _survey() -> tuple[dict[str, str], str]:
    """Return the file of each compiled module to use, and a description for people."""
    if os.environ.get(PURE_PYTHON_VARIABLE, "0") not in ("", "0"):
        return {}, f"pure Python, as {PURE_PYTHON_VARIABLE} asks"
    modules = {}
    try:
        with open(os.path.join(_FOLDER, "sources.txt"), encoding="utf-8") as listing:
            entries = [line.split() for line in listing]
        for name, checksum in entries:
            if _IS_CHECKOUT:
                with open(os.path.join(_PACKAGE, name), "rb") as source:
                    if str(zlib.crc32(source.read())) != checksum:
                        return {}, f"pure Python, since {name} has changed: reinstall to compile it"
            if name.endswith(".py"):
                stem = name.removesuffix(".py")
                path = os.path.join(_FOLDER, stem + EXTENSION_SUFFIXES[0])
                os.stat(path)  # Another version of Python may have built them.
                modules[f"storage_core.{stem.replace('/', '.')}"] = path
    except (OSError, ValueError):
        return {}, "pure Python, since it was not compiled: reinstall with a C compiler"
    return modules, "compiled"


_modules, DESCRIPTION = _survey()
IS_COMPILED = bool(_modules)


class _Finder:
    """Tells the import system where the compiled modules are."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, _modules[name]) if name in _modules else None


if IS_COMPILED:
    sys.meta_path.insert(0, _Finder)
