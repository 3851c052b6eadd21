"""The wheel's build hook, which has two steps.

It points the extras of a wheel built from a checkout at the plugins of that same checkout. They are
on no index, so `pip install ".[cpu]"` must be told where they are. The sdist leaves them out: a
wheel built from it keeps the version pins and holds no path.

`hatch_compile.py` then compiles the hot modules. With no C compiler, the wheel is pure Python.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.requirements import Requirement

COMPILED = "storage_core/_compiled"
NO_COMPILER = 77  # The exit status of hatch_compile.py, which only its own process imports.
PLUGIN_PREFIX = "storage-core-"
PIP_FOLDER_PREFIXES = ("pip-install-", "pip-wheel-", "pip-req-build-")


class WheelHook(BuildHookInterface[Any]):
    """A build hook, because a metadata hook would write the paths into the sdist too."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for requirements in self.metadata.core.optional_dependencies.values():
            requirements[:] = [locate(text, Path(self.root)) for text in requirements]
        self._scratch = Path(tempfile.mkdtemp())
        is_editable = version == "editable"
        folder = Path(self.root, COMPILED) if is_editable else self._scratch
        if wants_compiling() and self._compile(folder) and not is_editable:
            build_data["force_include"][str(folder)] = COMPILED
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _compile(self, folder: Path) -> bool:
        script = Path(self.root, "hatch_compile.py")
        status = subprocess.run([sys.executable, script, folder]).returncode
        if status == NO_COMPILER:
            self.app.display_warning("There is no C compiler, so the core will run as pure Python.")
        elif status:
            shutil.rmtree(self._scratch, ignore_errors=True)
            raise RuntimeError(
                "The core could not be compiled: see the error above. Python's headers may be "
                "missing. To install it as pure Python, which is slower, set "
                "STORAGE_CORE_PURE_PYTHON=1."
            )
        return not status


def wants_compiling() -> bool:
    """The compiled modules rely on the GIL, so a free-threaded Python runs their sources."""
    is_declined = os.environ.get("STORAGE_CORE_PURE_PYTHON", "0") not in ("", "0")
    return not is_declined and not sysconfig.get_config_var("Py_GIL_DISABLED")


def locate(text: str, root: Path) -> str:
    """Turn the pin of a plugin that lies under `root` into a direct reference. Keep any other."""
    requirement = Requirement(text)
    folder = f"backends/{requirement.name.removeprefix(PLUGIN_PREFIX)}"
    if not requirement.name.startswith(PLUGIN_PREFIX) or not (root / folder).is_dir():
        return text
    if _is_pips_clone(root):
        # pip caches the wheel and deletes the clone, so a folder would fail the second install.
        url = f"git+{_origin(root)}@{_git(root, 'rev-parse', 'HEAD')}#subdirectory={folder}"
    else:
        url = (root / folder).as_uri()
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras} @ {url}"


def _is_pips_clone(root: Path) -> bool:
    is_temporary = any(path.name.startswith(PIP_FOLDER_PREFIXES) for path in (root, root.parent))
    return is_temporary and (root / ".git").exists()


def _origin(root: Path) -> str:
    """Return the clone's origin without credentials, which must not reach a wheel."""
    url = urlsplit(_git(root, "config", "remote.origin.url"))
    # pip 23 takes a file URL only if it has a host.
    host = url.netloc.rpartition("@")[2] or "localhost"
    if url.scheme == "ssh" and url.username:
        host = f"{url.username}@{host}"
    return url._replace(netloc=host).geturl()


def _git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()
