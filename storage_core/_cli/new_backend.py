"""Write a working plugin project for a new kind of device."""

from __future__ import annotations

import argparse
import re
import shlex
import shutil
import sys
from pathlib import Path
from string import Template

from storage_core._device import plugins
from storage_core.errors import InvalidArgumentError

_TEMPLATES = Path(__file__).with_name("templates")

# Each file of the project, and the template that it is made from.
_FILES = {
    "README.md": "README.md.in",
    "pyproject.toml": "pyproject.toml.in",
    "storage_core_$kind/__init__.py": "backend.py.in",
    "storage_core_$kind/py.typed": "py.typed.in",
    "tests/test_$kind.py": "test.py.in",
}

# The kind must also work in the name of a module and of a distribution.
_KIND = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
# The class generated for "storage" would hide StorageHandle.
_OWN_KINDS = ("cpu", "cuda", "gpu", "meta", "opencl", "rocm", "storage", "sycl", "wgpu", "xpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", metavar="KIND", help="the new kind of device, such as npu")
    parser.add_argument(
        "--dir", type=Path, default=Path(), help="where to put storage-core-KIND (default: here)"
    )


def run(arguments: argparse.Namespace) -> int:
    kind = arguments.kind
    _check_kind(kind)
    project = arguments.dir.expanduser() / f"storage-core-{kind}"
    _write_project(project, _render(kind))
    print(f"Wrote {project}. To install and check it:\n")
    folder = str(project.absolute())
    quoted = f'"{folder}"' if sys.platform == "win32" else shlex.quote(folder)
    print(f"  pip install pytest -e {quoted}")
    print(f"  storage-core check {kind}:0")
    return 0


def _check_kind(kind: str) -> None:
    if not _KIND.fullmatch(kind):
        raise InvalidArgumentError(
            f"{kind!r} cannot name a kind of device. Start with a letter, and use lower-case "
            "letters, digits and inner underscores, as in 'my_npu'."
        )
    owners = {name: claims[0].distribution() for name, claims in plugins.installed().items()}
    owners |= dict.fromkeys(_OWN_KINDS, "storage-core")
    if kind in owners:
        raise InvalidArgumentError(
            f"The kind {kind!r} is taken by {owners[kind]}. Choose another name."
        )


def _render(kind: str) -> dict[str, str]:
    """Return the text of each file by its path in the project."""
    from importlib_metadata import version

    fields = {
        "kind": kind,
        "Kind": kind.title().replace("_", ""),
        "core_version": version("storage-core"),
    }
    texts = {path: (_TEMPLATES / name).read_text("utf-8") for path, name in _FILES.items()}
    return {
        Template(path).substitute(fields): Template(text).substitute(fields)
        for path, text in texts.items()
    }


def _write_project(project: Path, files: dict[str, str]) -> None:
    try:
        project.mkdir(parents=True)
    except FileExistsError:
        raise InvalidArgumentError(
            f"{project} already exists. Remove it, or choose another kind or --dir."
        ) from None
    try:
        for name, text in files.items():
            path = project / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, "utf-8")
    except BaseException:
        shutil.rmtree(project, ignore_errors=True)
        raise
